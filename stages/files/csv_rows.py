"""Cutting CSV into blocks of whole rows, and parsing those into columns of text."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from pipeline.data.columns import unchunked
from stages.files.csv_header import Header
from stages.files.foreign import BadFileError

MOST_BLOCK_BYTES = 2**27

_LAST = "\x1fthe end\x1f"  # a row that is added to a block, and is lost if a quote is open there
_MOST_LINES_TO_A_QUOTE = 10_000


class _OpenQuoteError(Exception):
    """Some bytes end within a quoted field."""


def blocks(
    name: str, stream: Any, header: Header, names: Collection[str], size: int, line: int = 1
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """About `size` bytes of a stream's rows at a time: their bytes, and the named columns.

    A line break may be within quotes, and a quote may be a plain character. So the count of quotes
    only suggests where a row ends, and the parser has the last word. `names` may shrink meanwhile.
    """
    while content := bytearray(stream.read(size)):
        content += stream.readline(MOST_BLOCK_BYTES)
        is_open = content.count(b'"') % 2
        while True:
            for _ in range(_MOST_LINES_TO_A_QUOTE * is_open):
                content += (more := stream.readline(MOST_BLOCK_BYTES))
                if not more or more.count(b'"') % 2 or len(content) > MOST_BLOCK_BYTES:
                    break
            try:
                if len(content) > MOST_BLOCK_BYTES:
                    raise _OpenQuoteError
                yield len(content), parse(name, content, header, names, line)
                break
            except _OpenQuoteError:
                if len(content) > MOST_BLOCK_BYTES or not stream.peek(1):
                    raise BadFileError(
                        f"{name} has a quote that is never closed, or a row of over "
                        f"{MOST_BLOCK_BYTES:,} bytes, in line {line} or later"
                    ) from None
                is_open = 1
        line += content.count(b"\n")


def parse(
    name: str, content: Any, header: Header, names: Collection[str], line: int = 1
) -> dict[str, pa.Array]:
    """At least the named columns of some whole rows, without the rows that are empty."""
    delimiter, width, bad = header.delimiter, len(header.names), list[Any]()
    whole = b"\n".join([b"", content, delimiter.join([_LAST] * width).encode()])
    starts = (f"{end}{first}".encode() for end in "\n\r" for first in (delimiter, '""'))
    may_have_empty = width > 1 and any(start in whole for start in starts)
    wanted = [each for each in header.names if may_have_empty or each in names] or header.names[:1]

    def note(row: Any) -> str:
        bad.append(row)
        return "skip"

    table = pa_csv.read_csv(
        pa.BufferReader(whole),
        pa_csv.ReadOptions(use_threads=False, block_size=len(whole) + 1, column_names=header.names),
        pa_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=note),
        pa_csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(wanted, pa.string()),
            include_columns=wanted,
        ),
    )
    if not len(table) or table[0][-1].as_buffer() != _LAST.encode():
        raise _OpenQuoteError
    if row := next((row for row in bad if row.text.strip(f"{delimiter} \t")), None):
        line += whole.count(b"\n", 0, whole.find(f"\n{row.text}".encode()))
        raise BadFileError(
            f"{name} has {row.actual_columns} fields in line {line}, {row.text!r:.80}, and "
            f"{width} in its header. Check the quotes there, and ReadCsv's delimiter and skip_rows"
        )
    table = table[:-1]
    if may_have_empty:
        filled = pc.max_element_wise(*map(pc.binary_length, table.columns))
        table = table.filter(pc.greater(filled, 0))
    return dict(zip(wanted, map(unchunked, table.columns), strict=True))
