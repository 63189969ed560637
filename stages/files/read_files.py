"""Reading a folder in which each file is a row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.planning.layout import piece_rows
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import BESIDE_ANY, Found, find_files
from pipeline.storage.retry import unsigned
from pipeline.util import jobs
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from stages.files.foreign import BadFileError
from stages.files.paths import PathSource

_SCHEMA = pa.schema({"path": pa.string(), "folder": pa.string(), "bytes": pa.large_binary()})
_BLOCK_FILES = 16  # few, since a folder's neighbours tend to have one label
_SHARD_BLOCKS = 256


class ReadFiles(PathSource):
    """A row for each file: its `path` below the folder searched, its `folder`'s name, its `bytes`.

    Hidden files are left out. A link to nothing is a bad file. Options as `ReadParquet`.
    """

    def sizes(self) -> Sequence[int]:
        count = len(self._listing)
        return [min(count - start, _BLOCK_FILES) for start in range(0, count, _BLOCK_FILES)]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        found = self._listing[block * _BLOCK_FILES : (block + 1) * _BLOCK_FILES]
        step = piece_rows(max(each.file.size or 0 for each in found))
        for start in range(0, len(found), step):
            yield _rows(found[start : start + step], columns)

    def take(self, rows: Ints) -> pa.RecordBatch:
        return _rows([self._listing[row] for row in rows.tolist()], None)

    def version(self, block: int) -> str:
        first = (block - block % _SHARD_BLOCKS) * _BLOCK_FILES
        found = self._listing[first : first + _SHARD_BLOCKS * _BLOCK_FILES]
        return digest([each.file.content_mark for each in found])

    def describe(self) -> Mapping[str, Any]:
        found, blocks = self._listing, len(self.sizes())
        remote = any(each.file.system.remote for each in found)
        edges = [*range(0, blocks, _SHARD_BLOCKS), blocks]
        return {
            "schema": _SCHEMA,
            "row_bytes": sum(each.file.size or 0 for each in found) // len(found) + 64,
            "files": [(None, stop - start) for start, stop in itertools.pairwise(edges)],
            "file_of": self._name_of,
            "contents": [
                (_path(each), digest(f"{_path(each)} {each.file.size}".encode())) for each in found
            ],
            "remote": remote,
            "take": not remote,
        }

    def _name_of(self, row: int) -> str:
        return self._listing[row].file.name

    @lazy
    def _listing(self) -> list[Found]:
        found = find_files(self._patterns(), self.storage_options or {}, BESIDE_ANY, True)
        results = [
            BadFileError(f"{each.file.name} is a broken link") if each.file.size is None else each
            for each in found
        ]
        return [found[at] for at in self._sift(results)]


def _path(found: Found) -> str:
    """Below the folder that was searched. Bytes that are not UTF-8 are spelt out."""
    path = found.file.path.encode(errors="surrogateescape").decode(errors="backslashreplace")
    if found.root is None:
        return unsigned(path).rpartition("/")[2]
    return path.removeprefix(found.root).lstrip("/")


def _content(found: Found) -> bytes:
    file = found.file
    content = file.system.read(file, 0, file.size) if file.size else b""
    file.system.check(file)
    return content


def _rows(found: Sequence[Found], columns: Sequence[str] | None) -> pa.RecordBatch:
    paths = list(map(_path, found))
    parents = [f"/{each.file.path}".split("/")[-2] for each in found]
    folders = [
        path.split("/")[-2] if "/" in path else own
        for path, own in zip(paths, parents, strict=True)
    ]
    fields: dict[str, Any] = {"path": paths, "folder": folders}
    if columns is None or "bytes" in columns:
        remote = any(each.file.system.remote for each in found)
        fields["bytes"] = jobs.concurrently(_content, found, threads=remote)
    return pa.record_batch(fields, pa.schema(map(_SCHEMA.field, fields)))
