"""A file that is token ids end to end. Nothing about it is guessed.

- datatrove: a `.ds` has no header. Its `.ds.index` has where each document ends, in tokens, as
  uint64. The first line of its `.ds.metadata` ends in `|` and the bytes of a token.
- numpy: a `.npy` has a header. Those of Dolma and OLMo have none, despite their name.
- llm.c: a `.bin` begins with 256 int32, of which the first tells the type and the third the count.
- nanoGPT: a `.bin` has no header.
"""

from __future__ import annotations

import dataclasses
import io
import math
import re
from typing import Any

import numpy as np

from pipeline.data.spans import take_runs
from pipeline.storage.files import File
from pipeline.util.integers import Ints, ceil_div, span
from stages.files.foreign import BadFileError, diagnosis
from stages.files.maps import mapped
from stages.files.streams import head_of

MOST_ROW_BYTES = 2**30

_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024
_FOREIGN = re.compile(rb"version https://git-lfs|PK\x03\x04|PAR1|ARROW1|MMIDIDX|LITPKDS|<!DOCTYPE")
_OTHER_NAMES = re.compile(r"\.(gz|zst|bz2|xz|tar|arrow|jsonl?|[ct]sv|pt|pth|npz|safetensors)$")


def require_options(file: File, told: Any, dtype: str | None, length: int | None) -> None:
    """Raise if the options contradict a file that has an index, and tells a type or None."""
    if told is not None and dtype is not None and np.dtype(dtype) != told:
        raise ValueError(f"{file.name} holds tokens of {told}, and ReadTokens has dtype={dtype!r}.")
    if length:
        raise ValueError(
            f"{file.name} has an index, so a row is a document. Leave length out of ReadTokens, "
            f"and add Pack({length})."
        )


class FlatFile:
    """It has the methods of a `TokenFile`. Making one checks that the file is whole."""

    def __init__(self, file: File, dtype: str | None, length: int | None) -> None:
        self._file, companions = dataclasses.replace(file, beside=None), {}
        while file.beside:
            file = file.beside
            companions[file.path.rpartition(".")[2]] = dataclasses.replace(file, beside=None)
        file, self._index = self._file, companions.get("index")
        told, self._start, count, width = _header(file, companions.get("metadata"))
        require_options(file, told, dtype, length if self._index else None)
        self._length = length or width or 0
        if needed := ["dtype"] * (told is None and not dtype) + ["length"] * (
            not (self._index or self._length)
        ):
            lacking = ".idx" if file.path.endswith(".bin") else "index"
            raise BadFileError(
                f"{file.name} has no {lacking} beside it, and does not tell its {needed[0]}. If "
                f"it is tokens end to end, give ReadTokens their {' and '.join(needed)}"
                if not self._index
                else f"{file.name} has no .metadata beside it. Give ReadTokens its dtype"
            )
        self.dtype: np.dtype = np.dtype(dtype) if told is None else told
        self._tokens, rest = divmod((file.size or 0) - self._start, self.dtype.itemsize)
        self.size = ceil_div(self._tokens, self._length or 1)
        if self._index:
            self.size, odd = divmod(self._index.size or 0, 8)
            count = -1 if odd else int(self._ends(self.size, self.size)[0])
        if rest or count not in (None, self._tokens):
            raise BadFileError(
                f"{file.name} has {file.size} bytes, which do not fit "
                f"{'its header or index, for ' * (count is not None)}tokens of {self.dtype}. It is "
                "cut short, or of another dtype"
            )
        self._require_small(min(self._length, self._tokens) * self.dtype.itemsize)

    def bounds(self, start: int, stop: int) -> Ints:
        """Where each of some neighbouring rows begins, then where the last ends, in bytes."""
        if self._index:
            ends = self._checked(self._ends(start, stop))
        else:
            ends = np.minimum(span(start, stop + 1) * self._length, self._tokens)
        return np.asarray(self._start + ends * self.dtype.itemsize)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, Ints]:
        """The tokens of some neighbouring rows, and each one's number of them."""
        bounds, file = self.bounds(start, stop), self._file
        first, last = int(bounds[0]), int(bounds[-1])
        self._require_small(last - first)
        content = file.system.read(file, first, last) if last > first else b""
        file.system.check(file)
        return np.frombuffer(content, self.dtype), np.diff(bounds) // self.dtype.itemsize

    def take(self, rows: Ints) -> tuple[np.ndarray, Ints]:
        """The same for any ascending rows of a local file."""
        for file in filter(None, (self._file, self._index)):
            file.system.check(
                file
            )  # touching the map of a file that has been cut kills the process
        edges = np.add.outer(rows, [0, 1]).ravel()
        if self._index:
            ends = np.frombuffer(mapped(self._index), "<i8")[edges - 1]
            edges = self._checked(np.where(edges > 0, ends, 0))
        else:
            edges = np.minimum(edges * self._length, self._tokens)
        starts, lengths = edges[::2], edges[1::2] - edges[::2]
        tokens = np.frombuffer(mapped(self._file), self.dtype, offset=self._start)
        return take_runs(tokens, starts, lengths), lengths

    def _ends(self, start: int, stop: int) -> Ints:
        """The tokens before each document from `start` up to and with `stop`."""
        index: Any = self._index
        content = index.system.read(index, 8 * max(start - 1, 0), 8 * stop) if stop else b""
        index.system.check(index)
        return np.append(np.zeros(int(not start), np.int64), np.frombuffer(content, "<i8"))

    def _checked(self, edges: Ints) -> Ints:
        if (np.diff(edges, prepend=0, append=self._tokens) < 0).any():
            raise BadFileError(f"The index of {self._file.name} is damaged: it is out of order.")
        return edges

    def _require_small(self, size: int) -> None:
        if size > MOST_ROW_BYTES:
            raise BadFileError(
                f"{self._file.name} would be read {size:,} bytes at a time, and the limit is "
                f"{MOST_ROW_BYTES:,}. Its rows are too long"
            )


def _header(file: File, metadata: File | None) -> tuple[Any, int, int | None, int | None]:
    """As far as a file tells: its dtype, its header's bytes, its tokens, and those in a row."""
    head = head_of(file, 4096)
    if _FOREIGN.match(head) or _OTHER_NAMES.search(file.path):
        raise diagnosis(file, "a token file", "ReadTokens", "it does not begin with tokens")
    if head.startswith(b"\x93NUMPY"):
        return _numpy_header(file, io.BytesIO(head))
    words = np.frombuffer(head[:_LLM_C_HEADER].ljust(_LLM_C_HEADER, b"\xff"), "<i4")
    if 20_000_000 < words[0] < 21_000_000 and not words[16:].any():  # a date, and much room
        if int(words[0]) not in _LLM_C_TYPES:
            raise BadFileError(f"{file.name} has a header of an unknown kind, {words[0]}")
        return np.dtype(_LLM_C_TYPES[int(words[0])]), _LLM_C_HEADER, int(words[2]), None
    width = metadata and re.match(rb".*\|([24])\s*(\n|$)", head_of(metadata, 4096))
    return np.dtype(f"<u{int(width[1])}") if width else None, 0, None, None


def _numpy_header(file: File, head: io.BytesIO) -> tuple[Any, int, int, int | None]:
    try:
        is_first = np.lib.format.read_magic(head) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        shape, by_column, dtype = read(head)
    except ValueError as error:
        raise BadFileError(f"{file.name} has a damaged header: {error}") from None
    if dtype.kind not in "iu" or dtype == np.uint64 or len(shape) not in (1, 2) or by_column:
        raise BadFileError(f"{file.name} holds {dtype} of shape {shape}, and not rows of token ids")
    return dtype, head.tell(), math.prod(shape), shape[1] if shape[1:] else None
