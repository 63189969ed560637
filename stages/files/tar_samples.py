"""The samples that a tar's members make, and their bytes as columns."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator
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

_NOTES = re.compile(r"__[^/]*__(/|$)")  # as in `__meta__/`, which webdataset passes over too
_UNPACKED_BYTES = 2**20  # of a compressed file at a time

_Bytes = bytes | bytearray
_Place = tuple[int, int]  # where a member's content is, and its size
Sample = tuple[str, int, dict[str, _Place]]  # its key, its first byte, and its extensions' places


def samples_in(
    file: File,
    stream: Any,
    at: int = 0,
    whole: bool = False,
    keep: Callable[[str, int], int] | None = None,
) -> Iterator[Sample]:
    """Hidden files and those without an extension belong to none. `at` and `whole` as `members`.

    `keep` gets the extension and size of a member that the stream is about to pass, and says where
    its content will be.
    """
    key, first, places = "", at, dict[str, _Place]()
    for start, name, content, size, is_incomplete in members(stream, at, whole):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        if not stem or not extension or (name[:2] == "__" and _NOTES.match(name)):
            continue
        if (own := folder + slash + stem) != key:
            if places:
                yield key, first, places
            key, first, places = own, start, {}
        if is_incomplete:
            raise BadFileError(
                f"{file.name} has {name} as a link or a sparse file. Make it with "
                "tar -h --hard-dereference, and without --sparse"
            )
        if (extension := extension.lower()) in places or extension == KEY:
            raise BadFileError(f"{file.name} has two members of one name in the sample {key}")
        places[extension] = keep(extension, size) if keep else content, size
    if places:
        yield key, first, places


def piece_of(part: _Bytes, samples: list[Sample], names: Collection[str]) -> Piece:
    """Some samples, from the bytes that their places refer to."""
    return {
        name: pa.array([key for key, _, _ in samples], pa.string())
        if name == KEY
        else _contents(part, [places.get(name) for _, _, places in samples])
        for name in names
    }


def pieces_in(file: File, stream: Any, names: Collection[str]) -> Iterator[Piece]:
    """All the samples of a stream that cannot seek, a few at a time."""
    passed, samples = _Recording(stream, names), []
    for sample in samples_in(file, passed, keep=passed.keep):  # nothing of the next is kept yet
        samples.append(sample)
        if passed.count >= _UNPACKED_BYTES:
            yield piece_of(passed.content, samples, names)
            passed.content, passed.count, samples = bytearray(), 0, []
    yield piece_of(passed.content, samples, names)


class _Recording:
    """A stream that counts the bytes which are read from it, and keeps the wanted members'."""

    def __init__(self, stream: Any, extensions: Collection[str]) -> None:
        self._stream, self.seekable, self._wanted = stream, stream.seekable, 0
        self._extensions, self.content, self.count = set(extensions), bytearray(), 0

    def keep(self, extension: str, size: int) -> int:
        self._wanted = size if extension in self._extensions else 0
        return len(self.content)

    def read(self, size: int) -> bytes:
        content: bytes = self._stream.read(size)
        self.content += memoryview(content)[: self._wanted]
        self._wanted = max(self._wanted - len(content), 0)
        self.count += len(content)
        return content


def _contents(part: _Bytes, places: list[_Place | None]) -> pa.Array:
    """The bytes are copied once, and without the GIL."""
    numbers = itertools.chain.from_iterable(place or (0, 0) for place in places)
    starts, sizes = np.fromiter(numbers, np.int64).reshape(-1, 2).T
    if (starts + sizes > len(part)).any():
        raise pa.ArrowInvalid("it ends within a member")
    joined = take_runs(np.frombuffer(part, np.uint8), starts, sizes)
    present = pa.array(map(bool, places), pa.bool_()).buffers()[1] if None in places else None
    buffers = [present, pa.py_buffer(offsets(sizes)), pa.py_buffer(joined)]
    return pa.Array.from_buffers(pa.large_binary(), len(places), buffers)
