"""Reading Megatron's token files."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.fields import IDS
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import find_files
from pipeline.util import jobs
from pipeline.util.integers import Ints, ceil_div, find, groups, offsets, span
from pipeline.util.memo import lazy
from stages.files.footers import sample_digest
from stages.files.foreign import BadFileError, diagnosis
from stages.files.paths import PathSource
from stages.files.token_file import TokenFile

_SUFFIX = re.compile(r"\.(bin|idx)$")


class ReadTokens(PathSource):
    """The `input_ids` of each document in Megatron's `.bin` and `.idx` files.

    A path is a folder, a glob, either file of a pair, or what their names have in common. `Pack`
    takes the documents' lengths from the index. Options as `ReadParquet`.
    """

    def sizes(self) -> Sequence[int]:
        return [
            min(file.size - start, file.block_rows)
            for file in self._listing
            for start in range(0, file.size, file.block_rows)
        ]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        file, start, stop = self._locate(block)
        yield self._rows(*file.read(start, stop))

    def lengths(self, block: int, column: str) -> Any:
        file, start, stop = self._locate(block)
        return np.diff(file.bounds(start, stop)) // file.dtype.itemsize

    def take(self, rows: Ints) -> pa.RecordBatch:
        numbers, within = find(offsets([file.size for file in self._listing]), rows)
        parts = [self._rows(*self._listing[n].take(within[at])) for n, at in groups(numbers)]
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts)

    def version(self, block: int) -> str:
        file = self._locate(block)[0]
        return digest([file.index.content_mark, file.tokens.content_mark])

    def describe(self) -> Mapping[str, Any]:
        files = self._listing
        remote = any(file.tokens.system.remote for file in files)
        tokens = sum((file.tokens.size or 0) // file.dtype.itemsize for file in files)
        marks = jobs.concurrently(_mark, files, threads=remote)
        names = [file.tokens.name for file in files]
        return {
            "schema": pa.schema({IDS: pa.list_(pa.from_numpy_dtype(self._dtype))}),
            "row_bytes": tokens * self._dtype.itemsize // max(sum(file.size for file in files), 1),
            "files": list(zip(names, np.diff(self._first_blocks).tolist(), strict=True)),
            "contents": list(zip(names, marks, strict=True)),
            "remote": remote,
            "take": not remote,
        }

    def _rows(self, tokens: np.ndarray, lengths: Ints) -> pa.RecordBatch:
        ids = pa.array(tokens).cast(pa.from_numpy_dtype(self._dtype))
        return pa.record_batch({IDS: columns.as_lists(ids, lengths)})

    def _locate(self, block: int) -> tuple[TokenFile, int, int]:
        number, within = (int(each[0]) for each in find(self._first_blocks, span(block, block + 1)))
        file = self._listing[number]
        return file, within * file.block_rows, min((within + 1) * file.block_rows, file.size)

    @lazy
    def _first_blocks(self) -> Ints:
        return offsets([ceil_div(file.size, file.block_rows) for file in self._listing])

    @lazy
    def _dtype(self) -> np.dtype:
        return np.result_type(np.int32, *{file.dtype for file in self._listing})

    @lazy
    def _listing(self) -> list[TokenFile]:
        pairs = [pair for pattern in self._patterns() for pair in self._pairs(pattern)]
        results: list[Any] = jobs.concurrently(_examine, pairs, pairs[0][0].system.remote)
        return [results[at] for at in self._sift(results)]

    def _pairs(self, pattern: str) -> list[list[File]]:
        """The files that a path means, grouped by their names without the suffix."""
        options, files = self.storage_options or {}, []
        for suffix in (".bin", ".idx"):
            with contextlib.suppress(FileNotFoundError):
                files += find_files([_SUFFIX.sub("", pattern) + suffix], options)
        pairs: dict[str, list[File]] = {}
        for found in files or find_files([pattern], options):
            pairs.setdefault(_SUFFIX.sub("", found.file.path), []).append(found.file)
        return list(pairs.values())


def _examine(files: list[File]) -> TokenFile | BadFileError:
    if not _SUFFIX.search(files[0].path):
        return diagnosis(files[0], "a token file", "ReadTokens", "its name has no .bin or .idx")
    if len(files) != 2:
        lacking = ".idx" if files[0].path.endswith(".bin") else ".bin"
        return BadFileError(f"{files[0].name} has no {lacking} beside it")
    try:
        return TokenFile(index=files[1], tokens=files[0])
    except BadFileError as error:
        return error


def _mark(file: TokenFile) -> str:
    return sample_digest(file.index, sample_digest(file.tokens))
