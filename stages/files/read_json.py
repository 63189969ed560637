"""Reading JSON Lines, and files that are one array of objects."""

from __future__ import annotations

import re
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.datatypes import OBJECTS
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import BESIDE_JSON
from pipeline.util.integers import offsets
from pipeline.util.memo import Recent
from pipeline.util.sizes import SIZES
from stages.files.footer_store import Footer
from stages.files.footers import Format, by_group, encode_schema, sample_digest
from stages.files.foreign import BadFileError
from stages.files.json_arrays import as_lines, opened_as_lines
from stages.files.json_lines import BLANK, Lines, by_key, chunks, parse
from stages.files.schemas import union
from stages.files.source import LazyOrNot
from stages.files.streams import part_of

_MOST_KEYS = 10_000
_PLAIN_NAME = re.compile(r"[\w .-]*", re.ASCII)
_TABLES = [{"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}]


class ReadJson(LazyOrNot):
    """The rows of JSON Lines files: plain, gzip, zstd or bzip2. Options as `ReadParquet`.

    A key that a line lacks is null, and values come as they were written. Each file is indexed
    once. With `columns` that only looks for the ends of lines; without, it parses them all to find
    every key. A line may have up to 128 MiB. A file of up to 1 GiB may be one array of objects.
    """

    def _format(self) -> Format:
        return _JsonLines(self.columns)


class _JsonLines(Format):
    """`Footer.offsets` has each block's first byte and line number, then those of the end.

    In an array the line numbers are 0. A compressed file is one block, and has no offsets.
    """

    name = "JSON Lines"
    reader = "ReadJson"
    ignored = BESIDE_JSON
    indexed = True
    may_have_no_bytes = True
    most_columns = _MOST_KEYS

    def __init__(self, columns: Sequence[str] | None) -> None:
        self._columns = list(columns or ())
        self.key = ["any spelling", self._columns]  # older footers miss keys that have escapes
        self.indexed_in_python = not columns
        self._places = Recent(2**20)

    def footer(self, file: File) -> Footer:
        sizes: list[int] = []
        edges, types, last = [0, 1], dict.fromkeys(self._columns, pa.null()), None
        with opened_as_lines(file) as (stream, places):
            _require_lines(file, stream)
            for lines in chunks(file, stream, SIZES.block_bytes):
                types |= dict.fromkeys(self._keys(lines, types, first=not any(sizes)), OBJECTS)
                sizes.append(len(lines.starts))
                edges += edges[-2] + len(lines.content), lines.following
                last = lines.last() if sizes[-1] else last
            size = edges[-2]
            if places is not None and sizes:
                edges = [n for place in places[offsets(sizes)].tolist() for n in (place, 0)]
            elif not stream.seekable():
                sizes, edges = [sum(sizes)], []
        if last:
            (row,) = last.rows()  # a file that is cut short shows there
            if sum(sizes) == 1:
                _require_no_data_frame(file, row, is_stated=bool(self._columns))
        if sum(sizes) and not 0 < len(types) <= _MOST_KEYS:
            raise BadFileError(f"{file.name} has {len(types)} keys. Name those to read in columns")
        weights = [-(-size // max(sum(sizes) * len(types), 1))] * len(types)
        return Footer(
            sizes, weights, encode_schema(pa.schema(types)), sample_digest(file, sizes), edges
        )

    def _keys(self, lines: Lines, known: dict[str, Any], first: bool) -> list[str]:
        """The keys in some lines. For given columns it is enough to see their names somewhere.

        Writers differ in which characters they escape, so other than plain names are parsed for.
        """
        if not self._columns:
            return lines.new_keys(known)
        found = [key for row in lines.rows(0, 1) for key in row if key in known] if first else []
        unseen = [name for name, kind in known.items() if kind != OBJECTS and name not in found]
        content = bytes(lines.content) if unseen else b""
        if b"\\" in content and not all(map(_PLAIN_NAME.fullmatch, unseen)):
            return found + [key for key in lines.new_keys(()) if key in known]
        return found + [name for name in unseen if f'"{name}"'.encode() in content]

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        if footer.offsets:
            yield _block(file, *footer.offsets[2 * group : 2 * group + 3]).columns(names)
            return
        with opened_as_lines(file) as (stream, _):
            for lines in chunks(file, stream):
                yield lines.columns(names)

    def has_whole_blocks(self, footer: Footer) -> bool:
        return not footer.offsets

    def can_take(self, file: File, footer: Footer) -> bool:
        return bool(footer.offsets and footer.offsets[1])

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        found = []
        with open(file.path, "rb", buffering=0) as handle:
            for block, within in by_group(footer, rows):
                place: Any = (file, *footer.offsets[2 * block : 2 * block + 3])
                for start, stop in self._places(_places, place).take(within, 0).tolist():
                    handle.seek(start)
                    try:
                        found.append(parse(handle.read(stop - start)))
                    except (ValueError, RecursionError):
                        _block(*place).rows()  # which knows the line's number
                        raise
        yield by_key(found, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _block(file: File, start: int, line: int, stop: int) -> Lines:
    content = part_of(file, start, stop)
    if not line:
        content = memoryview(as_lines(file, b"[%s]" % bytes(content).rstrip(b"," + BLANK))[0])
    return Lines.of(file, content, line or 1)


def _places(block: tuple[Any, ...]) -> np.ndarray:
    """Where each row of a block starts and stops in its file."""
    lines = _block(*block)
    return np.asarray(np.column_stack([lines.starts, lines.stops]) + block[1])


def _require_lines(file: File, stream: Any) -> None:
    """Refuse, by its first bytes, what cannot be JSON Lines."""
    if stream.peek(1).lstrip(BLANK)[:1] not in b"{":
        raise pa.ArrowInvalid("it does not begin with an object")


def _require_no_data_frame(file: File, row: dict[str, Any], is_stated: bool) -> None:
    """Refuse a file's only row if it is a whole pandas table, or may be one and is not stated."""
    indexes = {tuple(value) if isinstance(value, dict) else () for value in row.values()}
    index = indexes.pop() if len(indexes) == 1 else ()
    advice = "Save it with to_json(orient='records', lines=True)"
    is_numbered = "".join(index).isdigit() or (index and "".join(row).isdigit())
    if is_numbered or (row.keys() in _TABLES and isinstance(row["data"], list)):
        raise BadFileError(f"{file.name} holds a whole pandas table in one object. {advice}")
    if index and not is_stated:
        raise BadFileError(
            f"{file.name} may hold a whole pandas table in one object. {advice}. If it is one row, "
            "name its keys in columns"
        )
