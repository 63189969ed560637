"""A local disk and a remote store behind one small interface."""

from __future__ import annotations

import dataclasses
import os
import stat
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import fsspec
import pyarrow as pa

from pipeline.storage.blocks import BlockReader
from pipeline.storage.downloads import Downloads
from pipeline.storage.fingerprint import digest
from pipeline.storage.retry import FileChangedError, redact, retrying, unsigned

T = TypeVar("T")

# What stores call the mark that changes with a file's content, the most telling first.
_VERSION_FIELDS = (
    "generation",  # gcsfs' ETag also changes with an object's metadata
    "ETag",
    "etag",
    "blob_id",
    "md5Hash",
    "Content-MD5",
    "Digest",
    "Last-Modified",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)
_FORMER_VERSION_FIELDS = ("ETag", "etag", *_VERSION_FIELDS)


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file or folder as it was when it was listed."""

    system: System
    path: str = dataclasses.field(repr=False)
    is_folder: bool
    size: int | None
    version: str | None  # None where the store gives no way to tell that it changed
    stamp: str = ""  # also changes when the content may not have
    former_version: str | None = None  # where version 1 went by another mark

    @property
    def name(self) -> str:
        """The path, fit to be shown."""
        return self.system.show(self.path)

    @property
    def identity(self) -> str:
        """A hash that changes whenever the content may have. Copies of its bytes go by this."""
        return self._hash(unsigned(self.system.address(self.path)), self.version, self.stamp)

    @property
    def content_mark(self) -> str:
        """The same without a local file's time of change, which also moves with its permissions.

        What is costly to make again goes by this, together with a hash of the file's footer.
        """
        stamp = self.stamp if self.system.remote else ""
        return self._hash(redact(self.system.address(self.path)), self.version, stamp)

    @property
    def former_identity(self) -> str:
        """`identity` as it is in the keys of version 1."""
        version = self.former_version or self.version
        return self._hash(self.system.address(self.path), version, self.stamp)

    def _hash(self, place: str, version: str | None, stamp: str) -> str:
        return digest(f"{place}\0{self.size}\0{version}\0{stamp}".encode(errors="replace"))

    def check(self, now: File | None) -> None:
        """Raise unless the file is still the same."""
        if now is None:
            raise FileNotFoundError(f"{self.name} has been deleted since its rows were counted.")
        if (now.size, now.version) != (self.size, self.version):
            raise FileChangedError(
                f"{self.name} has changed since its rows were counted. Build the recipe again to "
                "read the new file."
            )


class System:
    """The local file system. `Remote` overrides every method."""

    remote = False

    def address(self, path: str) -> str:
        """A path in full."""
        return path

    def show(self, path: str) -> str:
        """A path in full, without credentials."""
        return path

    def info(self, path: str, stop: threading.Event | None = None) -> File | None:
        """What is at a path, if anything."""
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_folder = stat.S_ISDIR(found.st_mode)
        return File(
            self, path, is_folder, found.st_size, str(found.st_mtime_ns), str(found.st_ctime_ns)
        )

    def children(self, path: str) -> list[File]:
        """What is in a folder. A broken link counts as a file, so that opening it complains."""
        with os.scandir(path) as entries:
            return [self.info(e.path) or File(self, e.path, False, None, None) for e in entries]

    def read(self, file: File, start: int, end: int, stop: threading.Event | None = None) -> bytes:
        """A range of a file's bytes."""
        with open(file.path, "rb", buffering=0) as handle:
            handle.seek(start)
            return handle.read(end - start)

    def open(
        self, file: File, stop: threading.Event, ranges: Sequence[tuple[int, int]] | None = None
    ) -> Any:
        """A file for pyarrow. `ranges` are the bytes that will be read, each from its start."""
        return pa.memory_map(file.path) if ranges is None else pa.OSFile(file.path)

    def check(self, file: File) -> None:
        """Raise if what has just been read may be from another version of the file."""
        file.check(self.info(file.path))


class Remote(System):
    """Anything that fsspec can reach. Calls are retried, and fetched bytes are kept on disk."""

    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, {"use_listings_cache": False, **options}
        if url.startswith(("s3://", "s3a://")):
            # Some S3 servers send the whole object's checksum with a range, which botocore rejects.
            config = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
            self._options["config_kwargs"] = {
                "response_checksum_validation": "when_required",
                **config,
            }
        self._downloads = Downloads()
        self._run = uuid.uuid4().hex

    def __repr__(self) -> str:
        return f"Remote({redact(self._url)!r})"

    @property
    def is_web(self) -> bool:
        """Whether paths are whole URLs, in which `?` begins a query."""
        return self._url.startswith(("http://", "https://"))

    def connect(self) -> tuple[Any, str]:
        """The client and the URL's path. fsspec makes a new client in a forked process."""
        return fsspec.url_to_fs(self._url, **self._options)  # type: ignore[no-any-return]

    def call(self, path: str, call: Callable[[Any], T], stop: threading.Event | None = None) -> T:
        """Call the client about a path."""
        return retrying(lambda: call(self.connect()[0]), self.show(path), self._options, stop)

    def address(self, path: str) -> str:
        if self.is_web:
            return path
        _, chained, outer = self._url.partition("::")
        return f"{self._url.partition('://')[0]}://{path}{chained}{outer}"

    def show(self, path: str) -> str:
        return redact(self.address(path))

    def info(self, path: str, stop: threading.Event | None = None) -> File | None:
        try:
            return self._file({**self.call(path, lambda fs: fs.info(path), stop), "name": path})
        except FileNotFoundError:
            return None

    def children(self, path: str) -> list[File]:
        entries = self.call(path, lambda fs: fs.ls(path + "/" * self.is_web, detail=True))
        found = [self._file(entry) for entry in entries]
        return [file for file in found if file.path.rpartition("/")[0] == path.rstrip("/")]

    def read(self, file: File, start: int, end: int, stop: threading.Event | None = None) -> bytes:
        def request(fs: Any) -> bytes:
            content = bytes(fs.cat_file(file.path, start=start, end=end))
            if len(content) == file.size:  # a server that ignores ranges sends it all
                return content[start:end]
            if len(content) != end - start:
                file.check(self._file(fs.info(file.path)))
                raise ConnectionError(f"got {len(content)} bytes instead of {end - start}")
            return content

        def fetch() -> bytes:
            content = self.call(file.path, request, stop)
            # Asked after the bytes, so that a change in between cannot pass for the old file.
            file.check(self.info(file.path, stop))
            return content

        return self._downloads.get(f"{file.identity}-{start}-{end}", fetch, stop)

    def open(
        self, file: File, stop: threading.Event, ranges: Sequence[tuple[int, int]] | None = None
    ) -> Any:
        size = file.size or 0
        return BlockReader(
            lambda a, b: self.read(file, a, b, stop), size, ranges or [(0, size)], stop
        )

    def check(self, file: File) -> None:
        """Each block was checked when it was fetched."""

    def _file(self, info: Mapping[str, Any]) -> File:
        version, former = (_mark(info, each) for each in (_VERSION_FIELDS, _FORMER_VERSION_FIELDS))
        path, is_folder = info["name"].rstrip("/"), info["type"] == "directory"
        stamp = "" if version else self._run  # what has no version is remembered for this run only
        return File(self, path, is_folder, info.get("size"), version, stamp, former)


def _mark(info: Mapping[str, Any], fields: Sequence[str]) -> str | None:
    mark = next((info[field] for field in fields if info.get(field)), None)
    # A listing and a look at one file may give the same mark in two forms.
    return mark and str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"')


def locate(url: str, options: Mapping[str, Any] | None = None) -> tuple[System, str]:
    """The system that a path or URL is on, and the path there."""
    if "://" not in url or url.startswith("file://"):
        return _LOCAL, os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    remote = Remote(url, options or {})
    return remote, retrying(remote.connect, redact(url), options or {})[1]


_LOCAL = System()
