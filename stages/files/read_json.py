"""Reading JSON Lines."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json as pa_json

from pipeline.data.columns import unchunked
from pipeline.data.datatypes import OBJECTS
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import BESIDE_JSON
from pipeline.util.integers import Ints, find, groups, offsets
from pipeline.util.memo import Recent
from stages.files.footers import Footer, Format, encode_schema, sample_digest
from stages.files.foreign import BadFileError
from stages.files.schemas import union
from stages.files.source import FileSource
from stages.files.streams import GROUP_BYTES, opened

_CHUNK_BYTES = 2**19  # small enough to stay in a processor's cache while its lines are found
_MOST_LINE_BYTES = 2**27
_MOST_KEYS = 10_000
_BLANK = b"\xef\xbb\xbf \t\r\n"  # with a byte-order mark
_EXACT_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
_DECODER = msgspec.json.Decoder(dict[str, Any])


class ReadJson(FileSource):
    """The rows of JSON Lines files: plain, gzip or zstd. Options as `ReadParquet`.

    A key that a line lacks is null, and values come as they were written. Each file is indexed
    once. With `columns` that only looks for the ends of lines; without, it parses them all to find
    every key. A line may have up to 128 MiB.
    """

    def _format(self) -> Format:
        return _JsonLines(self.columns)


class _Lines(NamedTuple):
    """Some whole lines of a file, and where those that are not blank begin and end in them."""

    content: bytes
    first: int  # the number of the first line
    starts: Ints
    stops: Ints
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, content: bytes, first: int) -> _Lines:
        letters = np.frombuffer(content, np.uint8)
        stops = np.flatnonzero(letters == ord("\n")) + 1
        stops = stops if content.endswith(b"\n") else np.append(stops, len(content))
        starts = np.append(0, stops[:-1])
        filled = letters[starts] == ord("{")
        for at in np.flatnonzero(~filled).tolist():
            filled[at] = bool(content[starts[at] : stops[at]].strip(_BLANK))
        return cls(content, first, starts[filled], stops[filled], len(stops))

    def columns(self, file: File, names: Collection[str]) -> Piece:
        """Arrow reads text and integers exactly, and without the GIL. It would change the rest."""
        types = {
            name: _EXACT_TYPES.get(type(row.get(name)))
            for row in self.one_by_one(file, 1)
            for name in names
        }
        if types and all(types.values()):
            reading = pa_json.ReadOptions(use_threads=False, block_size=len(self.content) + 1)
            parsing = pa_json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
            with contextlib.suppress(pa.ArrowInvalid):  # a later line has another type
                table = pa_json.read_json(pa.BufferReader(self.content), reading, parsing)
                table.validate(full=True)
                if len(table) == len(self.starts):
                    return dict(zip(table.column_names, map(unchunked, table.columns), strict=True))
        return _columns(self.parsed(file), names)

    def parsed(self, file: File) -> list[dict[str, Any]]:
        """msgspec is the quicker. `json` also takes NaN, and says which line is broken."""
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            if len(rows := _DECODER.decode_lines(self.content)) == len(self.starts):
                return rows
        return self.one_by_one(file)

    def one_by_one(self, file: File, most: int | None = None) -> list[dict[str, Any]]:
        rows = []
        for start, stop in zip(self.starts[:most].tolist(), self.stops.tolist(), strict=False):
            try:
                rows.append(_parse(self.content[start:stop]))
            except (ValueError, RecursionError) as error:
                raise _bad_line(
                    file, self.first + self.content.count(b"\n", 0, start), error
                ) from None
        return rows


class _JsonLines(Format):
    """`Footer.offsets` has each block's first byte and line number, then those of the end.

    A compressed file is one block, and has no offsets.
    """

    name = "JSON Lines"
    reader = "ReadJson"
    ignored = BESIDE_JSON
    indexed = True

    def __init__(self, columns: Sequence[str] | None) -> None:
        self.key = columns and list(columns)
        self._places = Recent(2**20)

    def footer(self, file: File) -> Footer:
        sizes, edges, size, line, last = [0], [0, 1], 0, 1, None
        types = dict.fromkeys(self.key or (), pa.null())
        with opened(file) as stream:
            _require_lines(file, stream)
            for lines in _chunks(file, stream):
                if stream.seekable() and size - edges[-2] >= GROUP_BYTES:
                    sizes.append(0)
                    edges += size, line
                types |= dict.fromkeys(
                    self._keys(file, lines, types, first=not sum(sizes[-2:])), OBJECTS
                )
                sizes[-1] += len(lines.starts)
                size, line = size + len(lines.content), line + lines.count
                last = lines if len(lines.starts) else last
            edges = [*edges, size, line] if stream.seekable() else []
        if last:  # a file that is cut short shows there
            last._replace(starts=last.starts[-1:], stops=last.stops[-1:]).one_by_one(file)
        if sum(sizes) and not 0 < len(types) <= _MOST_KEYS:
            raise BadFileError(f"{file.name} has {len(types)} keys. Name those to read in columns")
        weights = [-(-size // max(sum(sizes) * len(types), 1))] * len(types)
        return Footer(
            sizes, weights, encode_schema(pa.schema(types)), sample_digest(file, sizes), edges
        )

    def _keys(self, file: File, lines: _Lines, known: dict[str, Any], first: bool) -> Iterable[str]:
        """The keys in some lines. For given columns it is enough to see their names somewhere."""
        if not self.key:
            return dict.fromkeys(itertools.chain.from_iterable(lines.parsed(file)))
        found = [key for row in lines.one_by_one(file, int(first)) for key in row if key in known]
        for name in (name for name, kind in known.items() if kind != OBJECTS):
            spellings = (
                json.dumps(name, ensure_ascii=escaped).encode() for escaped in (True, False)
            )
            found += [name] * any(spelling in lines.content for spelling in spellings)
        return found

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        if footer.offsets:
            yield _block(file, footer, group).columns(file, names)
            return
        with opened(file) as stream:
            for lines in _chunks(file, stream):
                yield lines.columns(file, names)

    def has_whole_blocks(self, footer: Footer) -> bool:
        return not footer.offsets

    def can_take(self, file: File, footer: Footer) -> bool:
        return bool(footer.offsets)

    def take(
        self, file: File, footer: Footer, rows: Ints, names: Collection[str]
    ) -> Iterator[Piece]:
        blocks, within = find(offsets(footer.groups), rows)
        found = []
        with open(file.path, "rb", buffering=0) as handle:
            for block, at in groups(blocks):
                place = file, *footer.offsets[2 * block : 2 * block + 3]
                for start, stop in self._places(_places, place)[within[at]].tolist():
                    handle.seek(start)
                    try:
                        found.append(_parse(handle.read(stop - start)))
                    except (ValueError, RecursionError):
                        _block(file, footer, block).parsed(file)  # which knows the line's number
                        raise
        yield _columns(found, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _block(file: File, footer: Footer, group: int) -> _Lines:
    start, line, stop = footer.offsets[2 * group : 2 * group + 3]
    return _Lines.of(file.system.read(file, start, stop), line)


def _places(block: tuple[Any, ...]) -> np.ndarray:
    """Where each row of a block starts and stops in its file."""
    file, start, line, stop = block
    lines = _Lines.of(file.system.read(file, start, stop), line)
    return np.asarray(np.column_stack([lines.starts, lines.stops]) + start)


def _chunks(file: File, stream: Any) -> Iterator[_Lines]:
    line = 1
    for content in iter(functools.partial(stream.read, _CHUNK_BYTES), b""):
        rest = b"" if content.endswith(b"\n") else stream.readline(_MOST_LINE_BYTES)
        if len(rest) == _MOST_LINE_BYTES:
            raise _bad_line(file, line + content.count(b"\n"), "it is longer than 128 MiB")
        lines = _Lines.of(content + rest, line)
        yield lines
        line += lines.count


def _require_lines(file: File, stream: Any) -> None:
    """Refuse, by its first bytes, what cannot be JSON Lines."""
    head = stream.peek(1).lstrip(_BLANK)
    if head.startswith(b"["):
        raise BadFileError(
            f"{file.name} holds a JSON array, not an object on each line. Convert it, as with "
            "jq -c '.[]', or use FromDataset(datasets.load_dataset('json', ...))"
        )
    if not file.size or head[:1] not in b"{":
        raise pa.ArrowInvalid("it does not begin with an object")


def _parse(line: bytes) -> dict[str, Any]:
    row = json.loads(line.decode().removeprefix("\ufeff"))
    if not isinstance(row, dict):
        raise ValueError("it holds no object")
    return row


def _bad_line(file: File, line: int, error: object) -> BadFileError:
    if isinstance(error, json.JSONDecodeError) and error.doc[error.pos - 1 :].startswith("\r{"):
        error = "lines end in a carriage return alone. Save it with LF or CRLF"
    elif isinstance(error, json.JSONDecodeError):
        error = f"it is not one whole JSON object ({error.msg}, at character {error.pos + 1})"
    elif isinstance(error, UnicodeDecodeError):
        error = f"it is not UTF-8 (at byte {error.start + 1})"
    return BadFileError(f"{file.name} is broken in line {line}: {error}")


def _columns(rows: list[dict[str, Any]], names: Collection[str]) -> Piece:
    return {name: [row.get(name) for row in rows] for name in names}
