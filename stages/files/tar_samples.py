"""The samples that a tar's members make, and their bytes as columns."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.spans import take_runs
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.util.integers import offsets
from stages.files.foreign import BadFileError
from stages.files.tar_members import members

KEY = "__key__"

_UNPACKED_BYTES = 2**20  # of a compressed file at a time

_Bytes = bytes | bytearray
_Place = tuple[int, int]  # where a member's content is, and its size
Sample = tuple[str, int, dict[str, _Place]]  # its key, its first byte, and its extensions' places


def samples_in(file: File, stream: Any, at: int = 0, whole: bool = False) -> Iterator[Sample]:
    """Hidden files and those without an extension belong to none. Arguments as `members`."""
    key, first, places = "", at, dict[str, _Place]()
    for start, name, content, size, is_link in members(stream, at, whole):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        if not stem or not extension:
            continue
        if (own := folder + slash + stem) != key:
            if places:
                yield key, first, places
            key, first, places = own, start, {}
        if is_link:
            raise BadFileError(
                f"{file.name} has no content for {name}. Make it with tar -h --hard-dereference"
            )
        if (extension := extension.lower()) in places:
            raise BadFileError(f"{file.name} has two members of one name in the sample {key}")
        places[extension] = content, size
    if places:
        yield key, first, places


def piece_of(part: _Bytes, samples: list[Sample], names: Collection[str], at: int = 0) -> Piece:
    """Some samples, from the part of an archive that begins `at` some byte."""
    return {
        name: pa.array([key for key, _, _ in samples], pa.string())
        if name == KEY
        else _contents(part, at, [places.get(name) for _, _, places in samples])
        for name in names
    }


def pieces_in(file: File, stream: Any, names: Collection[str]) -> Iterator[Piece]:
    """All the samples of a stream that cannot seek, a few at a time."""
    passed, at, samples = _Recording(stream), 0, []
    for sample in samples_in(file, passed):  # which has read no content of the next one yet
        samples.append(sample)
        if len(passed.content) >= _UNPACKED_BYTES:
            piece = piece_of(passed.content, samples, names, at)
            at, passed.content, samples = at + len(passed.content), bytearray(), []
            yield piece
    yield piece_of(passed.content, samples, names, at)


class _Recording:
    """A stream that keeps what is read from it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.seekable, self.content = stream, stream.seekable, bytearray()

    def read(self, size: int) -> bytes:
        content: bytes = self._stream.read(size)
        self.content += content
        return content


def _contents(part: _Bytes, at: int, places: list[_Place | None]) -> pa.Array:
    """The bytes are copied once, and without the GIL."""
    numbers = itertools.chain.from_iterable(place or (at, 0) for place in places)
    starts, sizes = np.fromiter(numbers, np.int64).reshape(-1, 2).T
    if (starts + sizes > at + len(part)).any():
        raise pa.ArrowInvalid("it ends within a member")
    joined = take_runs(np.frombuffer(part, np.uint8), starts - at, sizes)
    present = pa.array(map(bool, places), pa.bool_()).buffers()[1] if None in places else None
    buffers = [present, pa.py_buffer(offsets(sizes)), pa.py_buffer(joined)]
    return pa.Array.from_buffers(pa.large_binary(), len(places), buffers)
