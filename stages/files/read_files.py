"""Reading a folder in which each file is a row."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.data.rows import require_columns
from pipeline.planning.layout import piece_rows
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import BESIDE_ANY, Found, find_files
from pipeline.storage.retry import unsigned
from pipeline.util import jobs
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints
from pipeline.util.sizes import SIZES
from stages.files.file_set import Files, Shard
from stages.files.footers import Format
from stages.files.foreign import BadFileError
from stages.files.source import FileSource

_TYPES = {"path": pa.string(), "folder": pa.string(), "bytes": pa.large_binary()}
_SHARD_BLOCKS = 256


class ReadFiles(FileSource):
    """A row for each file: its `path` below the folder searched, its `folder`'s name, its `bytes`.

    Hidden files are left out. A link to nothing is a bad file. Options as `ReadParquet`.
    """

    def _format(self) -> Format:
        return _AnyFile()

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        every, names = {**types, **_TYPES}, self.columns or _TYPES
        require_columns(self, names, every)
        keys = [shard.constants for shard in shards]
        return _Folder(found, keys, pa.schema({name: every[name] for name in names}))


class _AnyFile(Format):
    """A file is one row, so it needs no footer."""

    name = "any file"
    all_partition_keys = False
    typed_when_empty = True

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        return find_files(patterns, options, BESIDE_ANY, broken_links=True)

    def examine(self, files: Sequence[File], store: Any, team: Team) -> Sequence[Any]:
        return [
            BadFileError(f"{file.name} is a broken link") if file.size is None else None
            for file in files
        ]


class _Folder(Files):
    """A block is a few files, and a shard is many blocks. `keys` are each file's partition keys."""

    def __init__(
        self, found: list[Found], keys: list[Mapping[str, Any]], schema: pa.Schema
    ) -> None:
        self._found, self._keys, self._schema = found, keys, schema
        self._remote = any(each.file.system.remote for each in found)
        self.constant_names = set(schema.names) - {"bytes"}

    def sizes(self) -> Sequence[int]:
        count = len(self._found)
        return [
            min(count - start, SIZES.block_files) for start in range(0, count, SIZES.block_files)
        ]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        rows = range(len(self._found))[block * SIZES.block_files : (block + 1) * SIZES.block_files]
        step = piece_rows(max(self._found[row].file.size or 0 for row in rows))
        for start in range(0, len(rows), step):
            yield self._rows(rows[start : start + step], columns)

    def take(self, rows: Ints) -> pa.RecordBatch:
        return self._rows(rows.tolist(), None)

    def version(self, block: int) -> str:
        return self.identity(block // _SHARD_BLOCKS)

    def identity(self, number: int) -> str:
        files = [[each.file.content_mark, _path(each)] for each in self.in_shard(number)]
        return digest([files, str(self._schema)])

    def in_shard(self, number: int) -> list[Found]:
        """The files that make a shard."""
        size = _SHARD_BLOCKS * SIZES.block_files
        return self._found[number * size : (number + 1) * size]

    def describe(self) -> Mapping[str, Any]:
        found, blocks = self._found, len(self.sizes())
        edges = [*range(0, blocks, _SHARD_BLOCKS), blocks]
        content = sum(each.file.size or 0 for each in found) * ("bytes" in self._schema.names)
        return {
            "schema": self._schema,
            "row_bytes": content // len(found) + 64,
            "files": [(None, stop - start) for start, stop in itertools.pairwise(edges)],
            "file_of": self._name_of,
            "contents": [
                (_path(each), digest(f"{_path(each)} {each.file.size}".encode())) for each in found
            ],
            "remote": self._remote,
            "take": not self._remote,
        }

    def _name_of(self, row: int) -> str:
        return self._found[row].file.name

    def _rows(self, rows: Iterable[int], columns: Sequence[str] | None) -> pa.RecordBatch:
        schema = pa.schema(f for f in self._schema if columns is None or f.name in columns)
        found, fields = [self._found[row] for row in rows], dict[str, Any]()
        for name in schema.names:
            if name in _TYPES:
                helpers = jobs.REQUESTS * (self._remote and name == "bytes")
                value_of = {"path": _path, "folder": _folder, "bytes": _content}[name]
                fields[name] = list(jobs.mapped(value_of, found, helpers))
            else:
                fields[name] = [self._keys[row].get(name) for row in rows]
        return pa.record_batch(fields, schema)


def _path(found: Found) -> str:
    """Below the folder that was searched. Bytes that are not UTF-8 are spelt out."""
    path = found.file.path.encode(errors="surrogateescape").decode(errors="backslashreplace")
    if found.root is None:
        return unsigned(path).rpartition("/")[2]
    return path.removeprefix(found.root).lstrip("/")


def _folder(found: Found) -> str:
    path = _path(found)
    return (path if "/" in path else f"/{found.file.path}").split("/")[-2]


def _content(found: Found) -> bytes:
    file = found.file
    content = file.system.read(file, 0, file.size) if file.size else b""
    file.system.check(file)
    return content
