"""JSON that is not in lines: one array of objects, or lines that end in a carriage return alone.

Such a file is held in memory whole, and turned into JSON Lines there.
"""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from pipeline.storage.files import File
from pipeline.util.integers import Ints
from stages.files.foreign import BadFileError
from stages.files.json_lines import BLANK
from stages.files.streams import opened

MOST_BYTES = 2**30

_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # within a string, both would be escaped


class _Unseekable(io.RawIOBase):
    """The lines that a file was turned into. A place in them is no place in that file."""

    def __init__(self, lines: Any) -> None:
        self._lines = lines

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        return int(self._lines.readinto(room))


@contextlib.contextmanager
def opened_as_lines(file: File) -> Iterator[tuple[Any, Ints | None]]:
    """A stream of JSON Lines, and for an array that is not compressed, the places of `as_lines`."""
    with opened(file) as stream:
        head = stream.peek(1)
        is_array = head.lstrip(BLANK).startswith(b"[")
        if not is_array and (b"\n" in head or not re.search(rb"\}\s*\r\s*\{", head)):
            yield stream, None
            return
        is_plain = stream.seekable()
        if (is_plain and (file.size or 0) > MOST_BYTES) or len(
            whole := _all_of(stream)
        ) > MOST_BYTES:
            what = "holds one JSON array" if is_array else "ends its lines in carriage returns"
            raise BadFileError(
                f"{file.name} {what}, and such a file may have at most {MOST_BYTES:,} bytes. "
                "Convert it to JSON Lines, as with jq -c" + " '.[]'" * is_array
            )
    lines, places = as_lines(file, whole) if is_array else (whole.replace(b"\r", b"\n"), None)
    del whole
    with tempfile.TemporaryFile() as spare:  # not in memory: a shuffle has many files open at once
        spare.write(lines)
        del lines
        spare.seek(0)
        yield io.BufferedReader(_Unseekable(spare)), places if is_plain else None


def _all_of(stream: Any) -> bytearray:
    """A stream's bytes, or enough of them to show that there are too many."""
    content = bytearray()
    while len(content) <= MOST_BYTES and (part := stream.read(2**22)):
        content += part
    return content


def as_lines(file: File, array: Any) -> tuple[Any, Ints]:
    """An array's objects, each on a line. Also where each begins, and then where the last ends."""
    strict, at = array, array.index(b"[") + 1
    for word in (b"NaN", b"Infinity"):  # which Python writes, and which the lines' parser takes
        strict = strict.replace(word, b"0".ljust(len(word))) if word in strict else strict
    try:
        objects = msgspec.json.decode(memoryview(strict)[at - 1 :], type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        raise BadFileError(f"{file.name} is not one whole JSON array: {error}") from None
    lines, starts = bytearray(), []
    for number, raw in enumerate(objects):
        if memoryview(raw)[0] != ord("{"):
            raise BadFileError(f"{file.name} holds a JSON array whose item {number} is no object")
        starts.append(array.index(b"{", at))
        at = starts[-1] + len(raw)
        lines += array[starts[-1] : at].translate(_ON_ONE_LINE) + b"\n"
    return lines, np.array([*starts, at])
