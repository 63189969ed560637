"""Reading Parquet files."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.planning.layout import piece_rows
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import Found
from pipeline.util import jobs
from pipeline.util.memo import Recent
from pipeline.writing import records, values
from stages.files.footers import Footer, Format, decode_schema, encode_schema
from stages.files.source import FileSource

_TAIL_BYTES = 8  # the footer's length, then the magic
_BUFFER_BYTES = 2**16  # with none, pyarrow reads a whole column chunk at once
_FIRST_PIECE_ROWS = 32
_PAGE_ROWS = 1024  # writers end a page only after so many values
_PAGE_BYTES = 2**17  # and few end one that is smaller than this
_MOST_AHEAD = 64 * 2**20
_UNBUFFERED_BYTES = 2**20
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


class ReadParquet(FileSource):
    """The rows of Parquet files: a file, folder, glob or URL, or a list of them.

    Args:
        paths: A folder or glob is read in sorted order, and a list as it is given.
        columns: The columns to read; by default all.
        storage_options: Options for fsspec, such as credentials.
        on_bad_file: With `"skip"`, a cut or foreign file is left out with a warning.
    """

    def _format(self) -> Format:
        return _Parquet()


class _Parquet(Format):
    name = "Parquet"
    reader = "ReadParquet"

    def __init__(self) -> None:
        self._recent = Recent(32)

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        found = super().find(patterns, options)
        records.require_finished(each.file for each in found if each.root is not None)
        return found

    def cast(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if isinstance(kind, pa.FixedShapeTensorType) and pa.types.is_fixed_size_list(column.type):
            return values.as_arrays(column, kind)
        return super().cast(name, column, kind)

    def footer(self, file: File) -> Footer:
        content = _footer_bytes(file)
        reader = pq.ParquetFile(pa.BufferReader(content))
        metadata, schema = reader.metadata, pa.schema(map(values.as_read, reader.schema_arrow))
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        weights = [0] * len(schema)
        if metadata.num_rows:
            largest = max(
                groups, key=lambda group: int(group.total_byte_size * bool(group.num_rows))
            )
            for place, leaves in enumerate(_leaves(schema)):
                size = sum(_decoded_bytes(largest.column(leaf)) for leaf in leaves)
                weights[place] = -(-size // max(largest.num_rows, 1))
        sizes = [group.num_rows for group in groups]
        return Footer(sizes, weights, encode_schema(schema), digest(content), [])

    def batches(
        self,
        file: File,
        footer: Footer,
        group: int,
        names: Collection[str],
        rows: int,
    ) -> Generator[pa.RecordBatch, None, None]:
        metadata, schema = self._recent(_metadata, file), decode_schema(footer.schema)
        columns = zip(schema.names, _leaves(schema), strict=True)
        leaves = [leaf for name, leaves in columns if name in names for leaf in leaves]
        chunks = dict(zip(leaves, map(metadata.row_group(group).column, leaves), strict=True))
        pieces, ahead = _decoded(file, metadata, group, chunks, rows), collections.deque[Any]()
        # The reader keeps a page twice, packed and unpacked. Where that is the whole row group, as
        # with pictures or many small columns, it takes less memory to decode it all at once.
        sizes = [chunk.total_uncompressed_size for chunk in chunks.values()]
        is_one_page = footer.groups[group] <= _PAGE_ROWS or max(sizes) <= _PAGE_BYTES
        room = 2 * sum(sizes)
        with contextlib.closing(pieces):
            for piece in pieces if is_one_page and room <= _MOST_AHEAD else ():
                ahead.append(piece)
                if (room := room - piece.get_total_buffer_size()) < 0:
                    break
            while ahead:
                yield ahead.popleft()
            yield from pieces


def _decoded(
    file: File, metadata: pq.FileMetaData, group: int, chunks: dict[int, Any], rows: int
) -> Generator[pa.RecordBatch, None, None]:
    leaves, ranges = list(chunks), list(map(_byte_range, chunks.values()))
    small = sum(end - start for start, end in ranges) <= _UNBUFFERED_BYTES
    with contextlib.closing(file.system.open(file, jobs.current_stop(), ranges)) as handle:
        parquet = pq.ParquetFile(
            handle,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=0 if small else _BUFFER_BYTES,
            page_checksum_verification=True,
        )
        # A footer does not tell how long the values in a dictionary are. So where there may be
        # one, the first piece is small, and the later ones go by the size of those before.
        unknown = any(chunk.physical_type == "BYTE_ARRAY" for chunk in chunks.values())
        count = min(rows, _FIRST_PIECE_ROWS) if unknown else rows
        # By number, since names are taken for paths, and "a.b" may be a plain name.
        for batch in parquet.reader.iter_batches(count, [group], leaves, use_threads=False):
            if unknown:
                fitting = piece_rows(batch.get_total_buffer_size() // max(batch.num_rows, 1))
                count = min(rows, fitting, 32 * count)
                parquet.reader.set_batch_size(count)
            yield batch


def _footer_bytes(file: File) -> bytes:
    size = file.size or 0
    tail = file.system.read(file, size - _TAIL_BYTES, size) if size > _TAIL_BYTES else b""
    length = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    if not tail.endswith(b"PAR1") or length > size:
        raise pa.ArrowInvalid("it does not end in a footer")
    return file.system.read(file, size - length, size)


def _metadata(file: File) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(_footer_bytes(file)))


def _leaves(schema: pa.Schema) -> list[range]:
    """The Parquet columns that each Arrow column is stored in."""

    def count(kind: pa.DataType) -> int:
        kind = getattr(kind, "storage_type", kind)
        return sum(count(kind.field(n).type) for n in range(kind.num_fields)) or 1

    ranges = [range(0)]
    for kind in schema.types:
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + count(kind)))
    return ranges[1:]


def _decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    width = _VALUE_BYTES.get(chunk.physical_type)
    return int(chunk.num_values * (width or 4) + (0 if width else chunk.total_uncompressed_size))


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size
