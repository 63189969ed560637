"""Files in buckets and on servers, through fsspec. Calls are retried, and bytes kept on disk."""

from __future__ import annotations

import contextlib
import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
from fsspec.asyn import sync

from pipeline.storage.blocks import BlockReader
from pipeline.storage.downloads import Downloads
from pipeline.storage.files import File, System
from pipeline.storage.retry import redact, retrying
from pipeline.util.memo import Guard

T = TypeVar("T")

# What stores call the mark that changes with a file's content, the most telling first. In Google's
# buckets the ETag also changes with an object's metadata.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "md5Hash", "Content-MD5", "Digest"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "created"),
)


class Remote(System):
    """Anything that fsspec can reach."""

    remote = True
    is_web = False
    """Whether paths are whole URLs, in which `?` begins a query."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, {"use_listings_cache": False, **options}
        self._downloads = Downloads()
        self._run = uuid.uuid4().hex

    def __repr__(self) -> str:
        return f"{type(self).__name__}({redact(self._url)!r})"

    def connect(self) -> tuple[Any, str]:
        """The client and the URL's path. fsspec makes a new client in a forked process."""
        return fsspec.url_to_fs(self._url, **self._options)  # type: ignore[no-any-return]

    def call(self, path: str, call: Callable[[Any], T], stop: threading.Event | None = None) -> T:
        """Call the client about a path."""
        return retrying(lambda: call(self.connect()[0]), self.show(path), self._options, stop)

    def address(self, path: str) -> str:
        _, chained, outer = self._url.partition("::")
        return f"{self._url.partition('://')[0]}://{path}{chained}{outer}"

    def show(self, path: str) -> str:
        return redact(self.address(path))

    def info(self, path: str, stop: threading.Event | None = None) -> File | None:
        try:
            return self._file(self.call(path, lambda fs: fs.info(self._sent(path)), stop), path)
        except FileNotFoundError:
            return None

    def children(self, path: str) -> list[File]:
        entries = self.call(
            path, lambda fs: fs.ls(self._sent(path + "/" * self.is_web), detail=True)
        )
        folder, found = self._sent(path).rstrip("/"), []
        for entry in entries:
            parent, _, name = entry["name"].rstrip("/").rpartition("/")
            if parent == folder:
                found.append(self._file(entry, f"{path.rstrip('/')}/{name}"))
        return found

    def read(self, file: File, start: int, end: int, stop: threading.Event | None = None) -> bytes:
        key = f"{file.identity}-{start}-{end}"
        return self._downloads.get(
            key, end - start, lambda: self._fetch(file, start, end, stop), stop
        )

    def open(
        self, file: File, stop: threading.Event, ranges: Sequence[tuple[int, int]] | None = None
    ) -> Any:
        size = file.size or 0
        return BlockReader(
            lambda a, b: self.read(file, a, b, stop), size, ranges or [(0, size)], stop
        )

    def check(self, file: File) -> None:
        """Each block was checked when it was fetched."""

    def _sent(self, path: str) -> str:
        """A path as the client is given it."""
        return path

    def _fetch(self, file: File, start: int, end: int, stop: threading.Event | None) -> bytes:
        content = self._request(file, start, end, stop)
        return content if len(content) == end - start else content[start:end]

    def _request(self, file: File, start: int, end: int, stop: threading.Event | None) -> bytes:
        """A range of a file, or all of it from a server that ignores ranges."""

        def request(fs: Any) -> tuple[bytes, str | None]:
            content, version = self._get(fs, file, start, end)
            if len(content) not in (end - start, file.size):
                file.check(self._file(fs.info(self._sent(file.path)), file.path))
                raise ConnectionError(f"got {len(content)} bytes instead of {end - start}")
            return content, version

        content, version = self.call(file.path, request, stop)
        if version is None or version != file.version:
            # Asked after the bytes, so that a change in between cannot pass for the old file.
            file.check(self.info(file.path, stop))
        return content

    def _get(self, fs: Any, file: File, start: int, end: int) -> tuple[bytes, str | None]:
        """One request for a range, and the file's version if the answer tells it."""
        return bytes(fs.cat_file(self._sent(file.path), start=start, end=end)), None

    def _file(self, info: Mapping[str, Any], path: str) -> File:
        version, etag = _mark(info, _VERSION_FIELDS), _mark(info, ("ETag", "etag"))
        stamp = "" if version else self._run  # what has no version is remembered for this run only
        path = path if "?" in path else path.rstrip("/")
        return File(self, path, info["type"] == "directory", info.get("size"), version, stamp, etag)


def _mark(info: Mapping[str, Any], fields: Sequence[str]) -> str | None:
    mark = next((info[field] for field in fields if info.get(field)), None)
    # A listing and a look at one file may give the same mark in two forms.
    return mark and str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"')


class Web(Remote):
    """A web server. A signature covers a URL byte for byte, so nothing in it is encoded anew."""

    is_web = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        client = {"requote_redirect_url": False, **(options.get("client_kwargs") or {})}
        # Of a response that is compressed on the way, a range would count the compressed bytes.
        headers = {"Accept-Encoding": "identity", **(options.get("headers") or {})}
        own = {"client_kwargs": client, "headers": headers}
        super().__init__(url, {"encoded": True, **options, **own})
        self._has_ranges = False

    def connect(self) -> tuple[Any, str]:
        return fsspec.filesystem("http", **self._options), self._url

    def address(self, path: str) -> str:
        return path

    def _sent(self, path: str) -> str:
        """With only those characters escaped that no URL may hold, such as spaces."""
        return quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", path), safe="%:/?#[]@!$&'()*+,;=|^{}")

    def _get(self, fs: Any, file: File, start: int, end: int) -> tuple[bytes, str | None]:
        """fsspec's `cat_file` keeps the answer's headers to itself."""
        headers = {**fs.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}"}
        url, options = fs.encode_url(self._sent(file.path)), {**fs.kwargs, "headers": headers}

        async def get() -> tuple[bytes, str | None]:
            async with (await fs.set_session()).get(url, **options) as answer:
                content = await answer.read()
                answer.raise_for_status()
                return content, _mark(answer.headers, ["ETag"])

        return sync(fs.loop, get)  # type: ignore[no-any-return]

    def _fetch(self, file: File, start: int, end: int, stop: threading.Event | None) -> bytes:
        if self._has_ranges or end - start == file.size:
            return super()._fetch(file, start, end, stop)
        # Until the server is known to heed ranges, a file is asked for by one thread at a time.
        with self._downloads.claim(file.identity, stop):
            if (kept := self._downloads.part_of(file.identity, start, end)) is not None:
                return kept
            if not self._has_ranges:
                content = self._request(file, start, end, stop)
                if len(content) == end - start:
                    self._has_ranges = True
                    return content
                self._downloads.keep_whole(file.identity, content)
                return content[start:end]
        return super()._fetch(file, start, end, stop)


class Amazon(Remote):
    """S3, and stores that speak its protocol."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        # Some S3 servers send the whole object's checksum with a range, which botocore rejects.
        config = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
        lenient = {"response_checksum_validation": "when_required"}
        super().__init__(url, {**options, "config_kwargs": {**lenient, **config}})

    def _get(self, fs: Any, file: File, start: int, end: int) -> tuple[bytes, str | None]:
        """s3fs's `cat_file` keeps the answer's ETag to itself."""
        bucket, key, version = fs.split_path(file.path)
        if version:
            return super()._get(fs, file, start, end)
        wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}", **fs.req_kw}
        answer = fs.call_s3("get_object", **wanted)

        async def read() -> bytes:
            with contextlib.closing(answer["Body"]) as body:
                return bytes(await body.read())

        return sync(fs.loop, read), _mark(answer, ["ETag"])


class Google(Remote):
    """Google's buckets, over HTTP alone: gcsfs may use gRPC, which does not survive a fork."""

    def connect(self) -> tuple[Any, str]:
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**self._options), GCSFileSystem._strip_protocol(self._url)


class Hub(Remote):
    """A repository on the Hugging Face hub, as it was at the commit that was current at first.

    Nothing changes within a commit, so one client with its listings serves all threads, and bytes
    need no second look at their file.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {**options, "use_listings_cache": True})
        self._clients: dict[str, Any] = {}
        self._roots: tuple[str, str] | None = None  # as given, and with the commit
        self._guard = Guard()

    def connect(self) -> tuple[Any, str]:
        with self._guard:
            if not self._clients:
                self._clients["fs"], self._clients["path"] = super().connect()
            if self._roots is None:
                self._roots = self._pinned(self._clients["fs"], self._clients["path"])
        return self._clients["fs"], self._clients["path"]

    def info(self, path: str, stop: threading.Event | None = None) -> File | None:
        with self._guard:  # or each thread would list the folder
            return super().info(path, stop)

    def _pinned(self, fs: Any, path: str) -> tuple[str, str]:
        from huggingface_hub import HfApi

        found = fs.resolve_path(path)
        hub = HfApi(endpoint=fs.endpoint, token=fs.token)
        commit = hub.repo_info(
            found.repo_id, repo_type=found.repo_type, revision=found.revision
        ).sha
        given = path.removesuffix(found.path_in_repo).rstrip("/")
        return given, f"{given.partition('@')[0]}@{commit}"

    def _sent(self, path: str) -> str:
        given, pinned = self._roots or ("", "")
        return pinned + path.removeprefix(given)

    def _request(self, file: File, start: int, end: int, stop: threading.Event | None) -> bytes:
        def request(fs: Any) -> bytes:
            # Without a cache: the client's own would read megabytes ahead.
            with fs.open(self._sent(file.path), "rb", cache_type="none", size=file.size) as handle:
                handle.seek(start)
                content = bytes(handle.read(end - start))
            if len(content) not in (end - start, file.size):
                raise ConnectionError(f"got {len(content)} bytes instead of {end - start}")
            return content

        return self.call(file.path, request, stop)
