"""One of Megatron's token files: a `.bin` of ids, and the `.idx` that says where they lie.

The index is little-endian. After its header come each sequence's length (int32), each sequence's
first byte in the `.bin` (int64), and each document's first sequence, then their count (int64). If
that last list has only one entry, as in Pythia's files, each sequence counts as a document.
"""

from __future__ import annotations

import struct

import numpy as np

from pipeline.data.spans import take_runs
from pipeline.storage.files import File
from pipeline.util.integers import Ints, runs
from stages.files.foreign import BadFileError, diagnosis
from stages.files.maps import mapped
from stages.files.streams import head_of

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenFile:
    """Making one checks that the two files belong together, and that neither is cut."""

    def __init__(self, index: File, tokens: File) -> None:
        self.index, self.tokens = index, tokens
        head = head_of(index).ljust(_HEADER.size, b"\0")
        magic, version, code, self._sequences, edges = _HEADER.unpack_from(head)
        self._pointers = _HEADER.size + 4 * self._sequences
        self._documents = self._pointers + 8 * self._sequences
        if magic != b"MMIDIDX\0\0" or not edges or (index.size or 0) < self._documents + 8 * edges:
            raise diagnosis(index, "a token file's index", "ReadTokens", "it is too short")
        if version != 1 or code not in _TYPES:
            raise BadFileError(
                f"{index.name} is not of integers, or is too new: {version=}, {code=}"
            )
        self.dtype, self._has_documents = np.dtype(_TYPES[code]), edges > 1
        self.size = edges - 1 if self._has_documents else self._sequences
        ends = [self._firsts(at, at + 1)[0] for at in (0, self.size)]
        if ends != [0, self._sequences]:
            raise BadFileError(f"{index.name} has sequences that are in no document")
        last = max(self._sequences - 1, 0), self._sequences
        end = self._read("<i8", self._pointers, *last).sum()
        end += self._read("<i4", _HEADER.size, *last).sum() * self.dtype.itemsize
        if end != tokens.size:
            raise BadFileError(
                f"{tokens.name} has {tokens.size} bytes, and its index says {end}. It is cut "
                "short, or belongs to another index"
            )

    def bounds(self, start: int, stop: int) -> Ints:
        """Where each of some neighbouring documents begins, then where the last ends, in bytes."""
        firsts = self._firsts(start, stop + 1)
        self._require_ascending(firsts, self._sequences)
        pointers = self._read(
            "<i8", self._pointers, firsts[0], min(firsts[-1] + 1, self._sequences)
        )
        pointers = np.append(pointers, self.tokens.size or 0)[: firsts[-1] - firsts[0] + 1]
        lengths = self._read("<i4", _HEADER.size, firsts[0], firsts[-1])
        self._require_agreement(np.diff(pointers), lengths)
        return self._require_ascending(pointers[firsts - firsts[0]], self.tokens.size or 0)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, Ints]:
        """The tokens of some neighbouring documents, and each one's number of them."""
        bounds = self.bounds(start, stop)
        first, last = int(bounds[0]), int(bounds[-1])
        content = self.tokens.system.read(self.tokens, first, last) if last > first else b""
        self._check()
        return np.frombuffer(content, self.dtype), np.diff(bounds) // self.dtype.itemsize

    def take(self, documents: Ints) -> tuple[np.ndarray, Ints]:
        """The same for any ascending documents of a local file."""
        self._check()  # touching the map of a file that has been cut kills the process
        index, tokens = mapped(self.index), mapped(self.tokens)
        pointers = np.frombuffer(index, "<i8", self._sequences, self._pointers)
        edges = np.add.outer(documents, [0, 1]).ravel()
        if self._has_documents:
            edges = np.frombuffer(index, "<i8", self.size + 1, self._documents)[edges]
        self._require_ascending(edges, self._sequences)

        def places(sequences: Ints) -> Ints:
            found, inside = np.full(len(sequences), len(tokens)), sequences < self._sequences
            found[inside] = pointers[sequences[inside]]
            return found

        within = runs(edges[::2], edges[1::2] - edges[::2])
        lengths = np.frombuffer(index, "<i4", self._sequences, _HEADER.size)[within]
        self._require_agreement(places(within + 1) - pointers[within], lengths)
        bounds = self._require_ascending(places(edges), len(tokens))
        starts, stops = bounds.reshape(-1, 2).T // self.dtype.itemsize
        return take_runs(np.frombuffer(tokens, self.dtype), starts, stops - starts), stops - starts

    def _firsts(self, start: int, stop: int) -> Ints:
        """The first sequence of some documents."""
        if self._has_documents:
            return self._read("<i8", self._documents, start, stop)
        return np.arange(start, stop)

    def _read(self, dtype: str, offset: int, start: int, stop: int) -> np.ndarray:
        first, last = (int(offset + np.dtype(dtype).itemsize * n) for n in (start, stop))
        content = self.index.system.read(self.index, first, last) if last > first else b""
        if len(content) < last - first:
            self._check()
        return np.frombuffer(content, dtype)

    def _require_agreement(self, sizes: Ints, lengths: np.ndarray) -> None:
        """Raise unless the bytes between some sequences' places are those of their lengths."""
        if (sizes != lengths.astype(np.int64) * self.dtype.itemsize).any() or (sizes < 0).any():
            raise BadFileError(f"{self.index.name} is damaged: its lengths and places disagree.")

    def _require_ascending(self, values: Ints, most: int) -> Ints:
        if (np.diff(values, prepend=0, append=most) < 0).any():
            raise BadFileError(f"{self.index.name} is damaged: its documents are out of order.")
        return values

    def _check(self) -> None:
        for file in (self.index, self.tokens):
            file.system.check(file)
