"""What a shard says about itself, and remembering that between runs."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import threading
from collections.abc import Collection, Generator, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from pipeline.storage.downloads import local_root
from pipeline.storage.fingerprint import digest
from pipeline.storage.folder import Folder
from pipeline.storage.systems import File
from pipeline.util.jobs import concurrently

FORMAT = 1

_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"<": "it is an HTML or XML page, perhaps the error page of a failed download",
    b"{": "it is JSON or JSON Lines; use FromDataset(datasets.load_dataset('json', ...))",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"PK\x03\x04": "it is a zip archive; unpack it",
    b"PARE": "it is an encrypted Parquet file",
    b"PAR1": "it is Parquet; read it with ReadParquet",
    b"ARROW1": "it is an Arrow file; read it with ReadArrow",
    b"\xff\xff\xff\xff": "it is an Arrow stream; read it with ReadArrow",
}


class BadFileError(ValueError):
    """A file's content is not what it should be. A fault in reaching the file is never one."""


class Footer(NamedTuple):
    """JSON values that describe one shard."""

    groups: list[int]  # the rows in each row group
    weights: list[int]  # about how many bytes a row takes in each column, decoded
    schema: str
    digest: str  # tells this content from other content, wherever the file is
    offsets: list[int]  # where the groups begin, in formats that have no index of their own


class Format(Protocol):
    """How to read one kind of file."""

    name: str
    magic: tuple[bytes, ...]

    def footer(self, file: File) -> Footer:
        """Describe a file, or raise one of pyarrow's errors."""

    def batches(
        self,
        file: File,
        footer: Footer,
        group: int,
        names: Collection[str],
        rows: int,
        stop: threading.Event,
    ) -> Generator[pa.RecordBatch, None, None]:
        """At least the named columns of a row group, at most `rows` at a time."""


def encode_schema(schema: pa.Schema) -> str:
    """A schema as text, without its writer's notes."""
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


@functools.lru_cache(64)
def decode_schema(text: str) -> pa.Schema:
    """The inverse of `encode_schema`."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def is_damage(error: Exception) -> bool:
    """Whether an error is about a file's content. pyarrow raises a bare OSError for some."""
    if type(error) is OSError:
        return error.errno is None
    return isinstance(error, pa.ArrowException) and not isinstance(error, MemoryError)


def read_footers(files: Sequence[File], kind: Format, label: Any) -> list[Footer | BadFileError]:
    """Each file's footer, or what is wrong with the file. `label` names the set between runs."""
    folder = Folder.at(local_root() / f"footers-v{FORMAT}")
    name = f"{digest([kind.name, label])}.json"
    known = _recall(folder, name)
    identities = [file.identity for file in files]
    named = dict(zip(identities, files, strict=True))
    new = {identity: file for identity, file in named.items() if identity not in known}
    remote = any(file.system.remote for file in new.values())
    found = concurrently(functools.partial(_examine, kind), list(new.values()), threads=remote)
    results: dict[str, Footer | BadFileError] = {**known, **dict(zip(new, found, strict=True))}
    if any(isinstance(result, Footer) for result in found):
        current = {identity: results[identity] for identity in identities}
        _remember(folder, name, {k: v for k, v in current.items() if isinstance(v, Footer)})
    return [results[identity] for identity in identities]


def _examine(kind: Format, file: File) -> Footer | BadFileError:
    try:
        return kind.footer(file)
    except Exception as error:
        if not is_damage(error):
            raise
        head = file.system.read(file, 0, min(file.size, 64)) if file.size else b""
        start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
        if not head:
            cause = "it is empty, as a failed download or write leaves it"
        elif head.startswith(kind.magic):
            cause = f"it is cut short or damaged, as by an unfinished download or write ({error})"
        else:
            causes = (cause for magic, cause in _LOOKALIKES.items() if start.startswith(magic))
            cause = next(causes, f"it is in another format, and begins with {head[:16]!r}")
        return BadFileError(f"{file.name} cannot be read as {kind.name}: {cause}")


def _recall(folder: Folder, name: str) -> dict[str, Footer]:
    try:
        stored = json.loads(folder.read(name) or "")
        return {
            identity: Footer(groups, weights, stored["schemas"][schema], *rest)
            for identity, (groups, weights, schema, *rest) in stored["files"].items()
        }
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _remember(folder: Folder, name: str, footers: dict[str, Footer]) -> None:
    schemas: dict[str, int] = {}
    files = {
        identity: [*footer[:2], schemas.setdefault(footer.schema, len(schemas)), *footer[3:]]
        for identity, footer in footers.items()
    }
    with contextlib.suppress(OSError):  # they are only read again
        folder.write(name, json.dumps({"schemas": list(schemas), "files": files}).encode())
