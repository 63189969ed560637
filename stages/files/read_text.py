"""Reading plain text, a line for each row."""

from __future__ import annotations

import codecs
import dataclasses
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import BESIDE_TEXT
from pipeline.util.sizes import SIZES
from stages.files.footer_store import Footer
from stages.files.footers import Format, encode_schema, sample_digest
from stages.files.foreign import BadFileError, diagnosis, undecodable
from stages.files.source import LazyOrNot, PathLike
from stages.files.streams import UTF_8, encoding_named, opened, part_of

MOST_LINE_BYTES = 2**27
_HEAD_BYTES = 2**16
_NOT_TEXT = (b"PAR1", b"ARROW1", b"version https://git-lfs")


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class ReadText(LazyOrNot):
    """A row for each line of text: plain, gzip, zstd or bzip2. Other options as `ReadParquet`.

    An empty line is a row too. Each file is read once to index it. A line may have up to 128 MiB.

    Args:
        column: The name of the column that has the lines, without their line ends.
        encoding: Any that Python has. A file in another than UTF-8 is read from its start.
    """

    column: str = "text"
    encoding: str = UTF_8

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        column: str = "text",
        *,
        encoding: str = UTF_8,
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_bad_file: Literal["error", "skip"] = "error",
        lazy: bool = False,
    ) -> None:
        if not isinstance(column, str):
            raise TypeError(f"ReadText: column is the name for the lines, not {column!r}.")
        self._settle("column", column)
        self._settle("encoding", encoding_named(self, encoding))
        super().__init__(
            paths, columns, storage_options=storage_options, on_bad_file=on_bad_file, lazy=lazy
        )

    def _format(self) -> Format:
        return _Text(self.column, self.encoding)


class _Text(Format):
    """`Footer.offsets` has the byte that ends a line, and the blocks' edges if it can seek."""

    name = "text"
    reader = "ReadText"
    ignored = BESIDE_TEXT
    indexed = True
    indexed_in_python = False
    may_have_no_bytes = True

    def __init__(self, column: str, encoding: str) -> None:
        self._column, self._encoding, self.key = column, encoding, [column, encoding]

    def footer(self, file: File) -> Footer:
        try:
            return self._footer(file)
        except UnicodeError as error:
            raise undecodable(file, self._encoding, error) from None

    def _footer(self, file: File) -> Footer:
        with opened(file, self._encoding) as stream:
            head = stream.read(_HEAD_BYTES)
        if head.startswith(_NOT_TEXT):
            raise diagnosis(file, self.name, self.reader, "it is another kind of file")
        end = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
        sizes, edges = [], [len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)]
        with opened(file, self._encoding) as stream:
            for block in _blocks(file, stream, end, SIZES.block_bytes):
                block.decode()
                sizes.append(block.count(end) + (not block.endswith(end)))
                edges.append(edges[-1] + len(block))
            weight = -(-edges[-1] // max(sum(sizes), 1))
            if not stream.seekable():
                sizes, edges = [sum(sizes)], []
        if b"\0" in head:
            raise BadFileError(f"{file.name} has NUL bytes. If it is UTF-16, state its encoding=")
        schema = encode_schema(pa.schema({self._column: pa.string()}))
        mark = sample_digest(file, sizes, self._encoding)
        return Footer(sizes, [weight], schema, mark, [ord(end), *edges])

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        end, edges = bytes(footer.offsets[:1]), footer.offsets[1:]
        if edges:
            yield {self._column: _lines(bytes(part_of(file, *edges[group : group + 2])), end)}
            return
        with opened(file, self._encoding) as stream:
            for block in _blocks(file, stream, end, SIZES.block_bytes // 8):
                yield {self._column: _lines(block, end)}

    def has_whole_blocks(self, footer: Footer) -> bool:
        return len(footer.offsets) == 1


def _blocks(file: File, stream: Any, end: bytes, size: int) -> Iterator[bytes]:
    """About `size` bytes of whole lines at a time, without a byte-order mark."""
    rest = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    while more := stream.read(max(size, len(rest))):
        lines, found, rest = (rest + more).rpartition(end)
        if found:
            yield lines + end
        if len(rest) > MOST_LINE_BYTES:
            raise BadFileError(f"{file.name} has a line of over {MOST_LINE_BYTES:,} bytes")
    if rest:
        yield rest


def _lines(block: bytes, end: bytes) -> pa.Array:
    if b"\r\n" in block and end == b"\n":
        block = block.replace(b"\r\n", end)
    lines = pc.split_pattern(pa.array([block], pa.binary()), end).values
    return lines[: len(lines) - block.endswith(end)].view(pa.string())
