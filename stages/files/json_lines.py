"""Finding the lines in JSON Lines, and parsing them without changing a value."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json as pa_json

from pipeline.data.columns import unchunked
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.util.integers import Ints
from pipeline.util.sizes import SIZES
from stages.files.foreign import BadFileError
from stages.files.streams import pooled

BLANK = b"\xef\xbb\xbf \t\r\n"  # with a byte-order mark

_MOST_LINE_BYTES = 2**27
_NEWLINE = re.compile(b"\n")
_PARSED_BYTES = 2**17  # at a time, so that Arrow's parser reuses its memory
_CACHED_BYTES = 2**20  # compared at a time, so that the answers stay in the processor's cache
_EXACT_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
_VALUES = msgspec.json.Decoder(dict[str, Any])
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Lines(NamedTuple):
    """Some whole lines of a file, and where those that are not blank begin and end in them."""

    file: File
    content: memoryview
    first: int  # the number of the first line
    following: int  # and that of the line after the last
    starts: Ints
    stops: Ints
    braced: bool  # whether each of those has a brace for its first byte

    @classmethod
    def of(cls, file: File, content: memoryview, first: int) -> Lines:
        """The lines in some bytes, the first of which has a given number."""
        letters = np.frombuffer(content, np.uint8)
        edges = np.concatenate([[0], _newlines(letters[:-1]) + 1, [len(letters)]])
        starts, stops = edges[:-1], edges[1:]
        braced = letters[starts] == ord("{")
        if not braced.all():
            filled = braced.copy()
            for at in np.flatnonzero(~braced).tolist():
                filled[at] = bool(bytes(content[starts[at] : stops[at]]).strip(BLANK))
            starts, stops, braced = starts[filled], stops[filled], braced[filled]
        return cls(file, content, first, first + len(edges) - 1, starts, stops, bool(braced.all()))

    def columns(self, names: Collection[str]) -> Piece:
        """Arrow reads text and integers exactly, and without the GIL. It would change the rest."""
        types = {n: _EXACT_TYPES.get(type(row.get(n))) for row in self.rows(0, 1) for n in names}
        # Arrow takes a line of `null` for a row, or in version 21 crashes on it.
        if self.braced and types and all(types.values()):
            longest = int(np.diff(self.stops, prepend=0).max())
            reading = pa_json.ReadOptions(use_threads=False, block_size=longest + _PARSED_BYTES)
            parsing = pa_json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
            with contextlib.suppress(pa.ArrowInvalid):  # a later line has another type
                table = pa_json.read_json(pa.BufferReader(self.content), reading, parsing)
                table.validate(full=True)
                if len(table) == len(self.starts):
                    return dict(zip(table.column_names, map(unchunked, table.columns), strict=True))
        return by_key(self._decoded(_VALUES), names)

    def new_keys(self, known: Collection[str]) -> list[str]:
        """The keys of all the lines, unless each is known. The values are checked, but not made."""
        try:
            str(self.content, "utf-8")  # which msgspec does not check in what it skips
            rows = self._decoded(_KEYS)
        except UnicodeDecodeError:
            rows = self.rows()
        return [key for row in rows for key in row] if set().union(*rows) - {*known} else []

    def rows(self, start: int = 0, stop: int | None = None) -> list[dict[str, Any]]:
        """A slice of the rows, parsed one by one."""
        rows = []
        for begin, end in zip(self.starts[start:stop], self.stops[start:stop], strict=True):
            try:
                rows.append(parse(bytes(self.content[begin:end])))
            except (ValueError, RecursionError) as error:
                line = self.first + bytes(self.content[:begin]).count(b"\n")
                raise _bad_line(self.file, line, error) from None
        return rows

    def last(self) -> Lines:
        """The last line that is not blank, in memory of its own."""
        start, stop = self.starts[-1:], self.stops[-1:]
        tail = bytes(self.content[start[0] :])
        first = self.following - 1 - tail.count(b"\n", 0, -1)
        return self._replace(
            content=memoryview(tail),
            first=first,
            starts=start * 0,
            stops=stop - start,
            braced=tail.startswith(b"{"),
        )

    def _decoded(self, decoder: msgspec.json.Decoder[Any]) -> list[dict[str, Any]]:
        """msgspec is the quicker. `json` also takes NaN, and says which line is broken."""
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            if len(rows := decoder.decode_lines(self.content)) == len(self.starts):
                return rows
        return self.rows()


def chunks(file: File, stream: Any, least: int = 1) -> Iterator[Lines]:
    """A stream's lines, at `least` so many bytes at a time. Each chunk overwrites the last."""
    line, room = 1, pooled(least + 2 * SIZES.json_step_bytes)
    while end := stream.readinto(room[:least]):
        end += stream.readinto(room[end : _end_of_last_step(room[:end])])
        rest = b"" if room[end - 1] == ord("\n") else stream.readline(_MOST_LINE_BYTES)
        if len(rest) == _MOST_LINE_BYTES:
            line += bytes(room[:end]).count(b"\n")
            raise _bad_line(file, line, "it is longer than 128 MiB")
        if end + len(rest) > len(room):
            room = memoryview(bytearray(room[:end]) + rest)
        room[end : end + len(rest)] = rest
        yield (lines := Lines.of(file, room[: end + len(rest)], line))
        line = lines.following


def _end_of_last_step(content: memoryview) -> int:
    """A chunk is made of steps, each with the rest of its line. A shuffle's order depends on it."""
    start = 0
    while found := _NEWLINE.search(content, start + SIZES.json_step_bytes - 1):
        start = found.end()
    return start if start == len(content) else start + SIZES.json_step_bytes


def parse(line: bytes) -> dict[str, Any]:
    """The object in one line."""
    row = json.loads(line.decode().removeprefix("\ufeff"))
    if not isinstance(row, dict):
        raise ValueError("it holds no object")
    return row


def by_key(rows: list[dict[str, Any]], names: Collection[str]) -> Piece:
    """Some keys' values, with None where a row lacks one."""
    return {name: [row.get(name) for row in rows] for name in names}


def _newlines(letters: np.ndarray) -> Ints:
    """They are rare, so it is quicker to look for them among bits than among bytes."""
    parts = np.split(letters, range(_CACHED_BYTES, len(letters), _CACHED_BYTES))
    bits = np.concatenate([np.packbits(part == ord("\n"), bitorder="little") for part in parts])
    eights = np.flatnonzero(bits != 0)
    places = np.flatnonzero(np.unpackbits(bits[eights], bitorder="little").view(bool))
    return np.asarray(eights[places >> 3] << 3 | places & 7)


def _bad_line(file: File, line: int, error: object) -> BadFileError:
    if isinstance(error, json.JSONDecodeError) and error.doc[error.pos - 1 :].startswith("\r{"):
        error = "lines end in a carriage return alone. Save it with LF or CRLF"
    elif isinstance(error, json.JSONDecodeError):
        error = f"it is not one whole JSON object ({error.msg}, at character {error.pos + 1})"
    elif isinstance(error, UnicodeDecodeError):
        error = f"it is not UTF-8 (at byte {error.start + 1})"
    return BadFileError(f"{file.name} is broken in line {line}: {error}")
