"""Reading Megatron's token files."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.fields import IDS
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import Found, find_files
from pipeline.util.integers import Ints
from pipeline.util.memo import Recent
from stages.files.file_set import Files, FileSet, Shard
from stages.files.footers import Footer, Format, decode_schema, encode_schema, sample_digest
from stages.files.foreign import BadFileError, diagnosis
from stages.files.source import FileSource
from stages.files.streams import GROUP_BYTES
from stages.files.token_file import TokenFile

_SUFFIX = re.compile(r"\.(bin|idx)$")


class ReadTokens(FileSource):
    """The `input_ids` of each document in Megatron's `.bin` and `.idx` files.

    A path is a folder, a glob, either file of a pair, or what their names have in common. `Pack`
    takes the documents' lengths from the index. Options as `ReadParquet`.
    """

    def _format(self) -> Format:
        return _Tokens()

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        return _TokenFiles(shards, self._format(), self.columns, types)


class _TokenFiles(FileSet):
    def row_bytes(self, names: Collection[str] | None) -> int:
        """By the exact number of tokens. A default window, and so the order, depends on it."""
        tokens = sum((file.size or 0) // footer.offsets[0] for file, footer, _ in self.shards)
        types = [decode_schema(text).types[0] for text in {s.footer.schema for s in self.shards}]
        width: int = max(kind.value_type.byte_width for kind in types)
        return max(tokens * width // max(sum(self.sizes()), 1), 1)


class _Tokens(Format):
    """A shard is a `.bin` file, with its `.idx` beside it. `Footer.offsets` has a token's bytes."""

    name = "a token file"
    reader = "ReadTokens"
    all_partition_keys = False
    typed_when_empty = True

    def __init__(self) -> None:
        self._opened = Recent(2**20)

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        return [found for pattern in patterns for found in _paired(pattern, options)]

    def footer(self, file: File) -> Footer:
        if not _SUFFIX.search(file.path):
            raise diagnosis(file, self.name, self.reader, "its name has no .bin or .idx")
        if file.beside is None:
            lacking = ".idx" if file.path.endswith(".bin") else ".bin"
            raise BadFileError(f"{file.name} has no {lacking} beside it")
        tokens = _token_file(file)
        rows = max(GROUP_BYTES * tokens.size // max(file.size or 0, 1), 1)
        sizes = [min(tokens.size - start, rows) for start in range(0, tokens.size, rows)]
        kind = pa.list_(pa.from_numpy_dtype(np.result_type(np.int32, tokens.dtype)))
        mark = sample_digest(file.beside, sample_digest(file))
        return Footer(
            sizes, [0], encode_schema(pa.schema({IDS: kind})), mark, [tokens.dtype.itemsize]
        )

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        yield _piece(*self._opened(_token_file, file).read(*_documents(footer, group)))

    def lengths(self, file: File, footer: Footer, group: int) -> Any:
        bounds = self._opened(_token_file, file).bounds(*_documents(footer, group))
        return np.diff(bounds) // footer.offsets[0]

    def can_take(self, file: File, footer: Footer) -> bool:
        return True

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        yield _piece(*self._opened(_token_file, file).take(np.array(rows)))


def _paired(pattern: str, options: Mapping[str, Any]) -> list[Found]:
    """The files that a path means. Two whose names differ only in the suffix are one shard."""
    files, pairs = list[Found](), dict[str, Found]()
    for suffix in (".bin", ".idx"):
        with contextlib.suppress(FileNotFoundError):
            files += find_files([_SUFFIX.sub("", pattern) + suffix], options)
    for found in files or find_files([pattern], options):
        first = pairs.setdefault(stem := _SUFFIX.sub("", found.file.path), found)
        if first is not found:
            pairs[stem] = first._replace(file=dataclasses.replace(first.file, beside=found.file))
    return list(pairs.values())


def _token_file(file: File) -> TokenFile:
    assert file.beside is not None
    return TokenFile(index=file.beside, tokens=dataclasses.replace(file, beside=None))


def _documents(footer: Footer, group: int) -> tuple[int, int]:
    """The first document of a block, and the one after its last."""
    start = group * footer.groups[0]
    return start, start + footer.groups[group]


def _piece(tokens: np.ndarray, lengths: Ints) -> Piece:
    ids = tokens.astype(np.result_type(np.int32, tokens.dtype), copy=False)
    return {IDS: columns.as_lists(ids, lengths)}
