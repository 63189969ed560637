"""Cutting CSV into blocks of whole rows, and parsing those into columns of text."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from pipeline.data.columns import unchunked
from stages.files.csv_header import Header
from stages.files.csv_quoting import quoting_error
from stages.files.foreign import BadFileError

MOST_BLOCK_BYTES = 2**27

_LAST = "\x1fthe end\x1f"  # a row that is added to a block, and is lost if a quote is open there
_MOST_LINES_TO_A_QUOTE = 10_000
_FEW_TRIES = 2  # after which a block doubles with each try, so that the time stays linear


class _OpenQuoteError(Exception):
    """Some bytes end within a quoted field."""


def blocks(
    name: str, stream: Any, header: Header, names: Collection[str], size: int, line: int = 1
) -> Iterator[tuple[bytearray, dict[str, pa.Array]]]:
    """About `size` bytes of a stream's rows at a time: those bytes, and the named columns.

    A line break may be within quotes, and a quote may be a plain character. So the count of quotes
    only suggests where a row ends, and the parser has the last word. `names` may shrink meanwhile.
    """
    quote = (header.dialect.quote or "").encode()
    while content := bytearray(stream.read(size)):
        content += stream.readline(MOST_BLOCK_BYTES)
        is_open = bool(quote and content.count(quote) % 2)
        checked = 0
        for tries in itertools.count():
            if tries > _FEW_TRIES:
                content += stream.read(len(content)) + stream.readline(MOST_BLOCK_BYTES)
                is_open = bool(content.count(quote) % 2)
            for _ in range(_MOST_LINES_TO_A_QUOTE * is_open):
                content += (more := stream.readline(MOST_BLOCK_BYTES))
                if not more or more.count(quote) % 2 or len(content) > MOST_BLOCK_BYTES:
                    break
            is_too_long = len(content) > MOST_BLOCK_BYTES
            is_hopeless = tries and content.rfind(quote) < checked  # no quote has come since
            with contextlib.suppress(_OpenQuoteError):
                if not is_too_long and not is_hopeless:
                    columns = parse(name, content, header, names, line)
                    break
            if is_too_long or not stream.peek(1):
                problem = (
                    f"has a quote that is never closed, or a row of over {MOST_BLOCK_BYTES:,} "
                    f"bytes, in line {line} or later"
                )
                raise quoting_error(name, problem, content)
            is_open, checked = True, len(content)
        yield content, columns
        line += content.count(b"\n")


def are_empty(texts: Mapping[str, pa.Array]) -> np.ndarray:
    """Which rows have nothing in any of these columns."""
    longest = pc.max_element_wise(*map(pc.binary_length, texts.values()))
    return np.asarray(longest.to_numpy() == 0)


def parse(
    name: str, content: Any, header: Header, names: Collection[str], line: int = 1
) -> dict[str, pa.Array]:
    """The named columns of some whole rows, or all columns if a row may be wholly empty."""
    dialect, width, bad = header.dialect, len(header.names), list[Any]()
    delimiter = dialect.delimiter
    whole = b"\n".join([b"", dialect.unescaped(content), delimiter.join([_LAST] * width).encode()])
    starts = (f"{end}{first}".encode() for end in "\n\r" for first in (delimiter, '""'))
    may_have_empty = any(start in whole for start in starts)
    wanted = [each for each in header.names if may_have_empty or each in names] or header.names[:1]

    def note(row: Any) -> str:
        bad.append(row)
        return "skip"

    table = pa_csv.read_csv(
        pa.BufferReader(whole),
        pa_csv.ReadOptions(use_threads=False, block_size=len(whole) + 1, column_names=header.names),
        pa_csv.ParseOptions(
            delimiter=delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=True,
            invalid_row_handler=note,
        ),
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
        problem = (
            f"has {row.actual_columns} fields in line {line}, {row.text!r:.80}, and {width} in its "
            "header"
        )
        if dialect.flaw_in(bytes(content), strictly=True) is not None:
            raise quoting_error(name, problem, bytes(content))
        raise BadFileError(f"{name} {problem}. Check ReadCsv's delimiter, skip_rows and quote")
    return dict(zip(wanted, map(unchunked, table[:-1].columns), strict=True))
