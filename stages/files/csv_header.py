"""Finding a CSV file's separator and its header, from its first rows."""

from __future__ import annotations

import codecs
import collections
import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stages.files.csv_quoting import Dialect
from stages.files.foreign import BadFileError

MOST_HEADER_BYTES = 2**24
_SAMPLE_BYTES = 2**16
_SAMPLE_LINES = 4

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r" *-?\d+([.,]\d+)?([eE][-+]?\d+)? *")


class Header(NamedTuple):
    """How a file's rows are to be read."""

    dialect: Dialect
    names: list[str]
    start: int  # the byte at which the rows begin


class Stated(NamedTuple):
    """The options of `ReadCsv` that say where the rows are. Each is None if it is not given."""

    delimiter: str | None
    skip_rows: int | None
    names: Sequence[str] | None


class Sample(NamedTuple):
    """A file's first lines."""

    content: bytes
    is_whole: bool

    @classmethod
    def of(cls, stream: Any) -> Sample:
        """Enough of a stream for its header and a few rows."""
        content, size = stream.read(_SAMPLE_BYTES), _SAMPLE_BYTES
        while len(content) == size < MOST_HEADER_BYTES and _lines_in(content) < _SAMPLE_LINES:
            content, size = content + stream.read(size), 2 * size
        return cls(content, len(content) < size)


def _lines_in(content: bytes) -> int:
    return content.count(b"\n") or content.count(b"\r")


class _Row(NamedTuple):
    number: int  # of the rows above it, empty ones too
    cells: list[str]
    start: int  # its first character
    stop: int  # the character after it


def header_of(
    name: str, sample: Sample, stated: Stated, quote: str | None, escape: str | None
) -> Header | None:
    """The header in a file's first lines, or None if they are blank. Raises if it is unclear."""
    text = codecs.getincrementaldecoder("utf-8")().decode(sample.content)
    delimiter, start = stated.delimiter, int(text.startswith("\ufeff"))
    if told := re.match(r'"?sep=(.)"?(\r\n?|\n)', text[start:]):  # a line that Excel heeds
        delimiter, start = delimiter or told[1], start + told.end()
    tables = {}
    for each in delimiter or _DELIMITERS:
        rows = _rows(text, start, Dialect(each, quote, escape), sample.is_whole)
        if rows := [row for row in rows if row.number >= (stated.skip_rows or 0)]:
            tables[each] = rows
    if not tables:
        if not sample.is_whole:
            raise BadFileError(
                f"{name} has no whole row in its first {len(sample.content):,} bytes"
            )
        return None

    may_have_titles = stated.skip_rows is None and stated.names is None
    places = {each: _place_of_header(rows, may_have_titles) for each, rows in tables.items()}
    if stated.names is not None:
        fitting = {d: rows for d, rows in tables.items() if len(rows[0].cells) == len(stated.names)}
        tables = fitting or tables
    delimiter = _delimiter(name, tables, {each: places[each] for each in tables})
    rows, place = tables[delimiter], places[delimiter] or 0
    if stated.names is not None:
        names, stop = list(stated.names), rows[0].start
    else:
        if stated.skip_rows is None:
            _require_clear(name, rows, place)
        names = [cell.strip() or f"Unnamed: {n}" for n, cell in enumerate(rows[place].cells)]
        stop = rows[place].stop
    if len(set(names)) < len(names):
        raise BadFileError(
            f"{name} has two columns of one name, among {names!r:.200}. Give ReadCsv its names, "
            f"and skip_rows={rows[place].number + 1}"
        )
    return Header(Dialect(delimiter, quote, escape), names, len(text[:stop].encode()))


def _rows(text: str, start: int, dialect: Dialect, is_whole: bool) -> list[_Row]:
    """The rows that are not empty. Of a sample, the last may be cut, and is left out."""
    lines = list(io.StringIO(text[start:], newline=""))
    stops, rows = list(itertools.accumulate(map(len, lines), initial=start)), list[_Row]()
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        escapechar=dialect.escape,
    )
    try:
        for number, cells in enumerate(reader):
            rows.append(
                _Row(number, cells, rows[-1].stop if rows else start, stops[reader.line_num])
            )
    except csv.Error:  # a cell is too long for this module, so the rows before it have to tell
        is_whole = True
    return [row for row in rows[: None if is_whole else -1] if "".join(row.cells).strip()]


def _place_of_header(rows: list[_Row], may_have_titles: bool) -> int | None:
    """The first row of a table of several columns, if all rows from there on are as wide."""
    width = collections.Counter(len(row.cells) for row in rows[::-1]).most_common(1)[0][0]
    tables = (n for n, row in enumerate(rows) if len(row.cells) >= width and any(row.cells[1:]))
    place = next(tables, 0) if may_have_titles else 0
    return place if width > 1 and all(len(row.cells) == width for row in rows[place:]) else None


def _delimiter(name: str, tables: dict[str, list[_Row]], places: dict[str, int | None]) -> str:
    numbers = {d: tables[d][place].number for d, place in places.items() if place is not None}
    best = [each for each in numbers if numbers[each] == min(numbers.values())]
    if "\t" in best and ".tsv" in name:
        return "\t"
    if best[1:]:
        raise BadFileError(f"{name} may be separated by any of {best}. Give ReadCsv its delimiter")
    # Otherwise it has one column, or a row that the parser will name.
    widths = {each: [len(row.cells) for row in rows] for each, rows in tables.items()}
    return best[0] if best else max(widths, key=lambda each: (widths[each][0], -max(widths[each])))


def _heads_numbers(rows: list[_Row]) -> bool:
    """Whether the first of some rows has a word where all the others have numbers."""
    return len(rows) > 1 and any(
        not _NUMBER.fullmatch(first)
        and all(map(_NUMBER.fullmatch, filter(None, cells)))
        and any(cells)
        for first, *cells in zip(*(row.cells for row in rows), strict=False)
    )


def _has_number_over_numbers(rows: list[_Row]) -> bool:
    """Whether some column is of numbers, and its first row does not differ in that."""
    return any(
        any(cells) and first and all(map(_NUMBER.fullmatch, filter(None, [first, *cells])))
        for first, *cells in zip(*(row.cells for row in rows), strict=False)
    )


def _require_clear(name: str, rows: list[_Row], place: int) -> None:
    """Raise unless a row is plainly the header, and all above it are titles."""
    header, above = rows[place], rows[place - 1] if place else None
    filled = {n for row in rows[place + 1 :] for n, cell in enumerate(row.cells) if cell}
    named = [cell for cell in header.cells if cell]
    is_numbered = named == list(map(str, range(len(named))))  # as pandas names columns
    steps = [b.number - a.number for a, b in itertools.pairwise(rows[place : place + 3])]
    is_set_off = len(steps) == 2 and steps[0] > steps[1]  # by an empty row below it
    is_attached = above and above.number + 1 == header.number
    if all(map(_NUMBER.fullmatch, named)) and not is_numbered:
        why = "has only numbers"
    elif not is_numbered and _has_number_over_numbers(rows[place:]):
        why = "has a number above a column of numbers"
    elif any(n in filled and not cell for n, cell in enumerate(header.cells) if n):
        why = "leaves a column without a name"
    elif above and is_attached and len(above.cells) == len(header.cells) - 1:
        why = f"has one more field than the row above it, {above.cells!r:.80}"
    elif is_attached and not rows[0].cells[1:] and not _heads_numbers(rows[place:]):
        why = f"may be a value of one column, {rows[0].cells[0]!r:.80}"
    elif is_set_off and not above and (not header.cells[1:] or _heads_numbers(rows[place + 1 :])):
        why = "may be a title"
    else:
        return
    raise BadFileError(
        f"{name} has no clear header: row {header.number + 1}, {header.cells!r:.80}, {why}. If it "
        f"is the header, pass skip_rows={header.number} to ReadCsv. If the file has none, pass "
        "names=[...]. Otherwise pass the number of rows above the header as skip_rows, and the "
        "delimiter"
    )
