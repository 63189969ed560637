"""Reading Parquet files."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.rows import require_columns
from pipeline.planning.context import Context
from pipeline.planning.layout import piece_rows
from pipeline.planning.order import Mark
from pipeline.scanning.shards import Shards
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import DeltaTableError, Found
from pipeline.storage.systems import locate
from pipeline.util import jobs
from pipeline.util.distributed import Team
from pipeline.util.memo import Recent
from pipeline.writing import records, values
from stages.files.delta import DeltaTable
from stages.files.file_set import Files, FileSet, Shard
from stages.files.footer_store import Footer
from stages.files.footers import Format, decode_schema, encode_schema
from stages.files.source import LazyOrNot

_TAIL_BYTES = 8  # the footer's length, then the magic
_FOOTER_SHARE = 128
_FEWEST_TAIL_BYTES = 2**14
_MOST_TAIL_BYTES = 2**20
_BUFFER_BYTES = 2**16  # with none, pyarrow reads a whole column chunk at once
_FIRST_PIECE_ROWS = 32
_PAGE_ROWS = 1024  # writers end a page only after so many values
_PAGE_BYTES = 2**17  # and few end one that is smaller than this
_MOST_AHEAD = 64 * 2**20
_UNBUFFERED_BYTES = 2**20
_INT96_UNIT = "us"
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


@dataclasses.dataclass(frozen=True, repr=False)
class ReadParquet(LazyOrNot):
    """The rows of Parquet files: a file, folder, glob or URL, or a list of them.

    Args:
        paths: A folder or glob is read in sorted order, and a list as it is given.
        columns: The columns to read; by default all.
        storage_options: Options for fsspec, such as credentials.
        on_bad_file: With `"skip"`, a cut or foreign file is left out with a warning.
        lazy: Counts each file only when it is reached, so that an endless recipe starts at once on
            any number of them. `Shuffle` and `SplitByNode` then go by whole files. The first file
            gives the columns and types, and `index` is the file's number times 2**32, plus the row.
        table_version: The version to read of a Delta table. By default it is the latest when the
            run begins, and a state resumes on that one. It needs the `delta` extra.
    """

    _: dataclasses.KW_ONLY
    table_version: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("table_version", least=0, optional=True)

    def _format(self) -> Format:
        return _Parquet()

    def _find(self, kind: Format) -> list[Found]:
        if "_delta" not in vars(self):
            try:
                found = super()._find(kind)
            except DeltaTableError as table:
                self._open_table(table)
            else:
                if self.table_version is not None:
                    raise ValueError(f"{self} is no Delta table. Leave table_version out.")
                return found
        return [Found(file, None) for file in vars(self)["_delta"].files]

    def _open_table(self, table: DeltaTableError) -> None:
        first, *others = self._patterns()
        if others or locate(first, self.storage_options)[1].rstrip("/") != table.path:
            raise table
        vars(self)["_delta"] = delta = DeltaTable.at(table.system, table.path, self.table_version)
        if not delta.files:
            raise ValueError(f"Version {delta.version} of the Delta table {self} has no rows.")

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        """A table's log decides the columns and the partitions. A column may be in no file yet."""
        if (delta := vars(self).get("_delta")) is None:
            return super()._table(found, shards, types)
        require_columns(self, self.columns or (), delta.schema.names)
        stored = {name for shard in shards for name in decode_schema(shard.footer.schema).names}
        absent = dict.fromkeys(name for name in delta.schema.names if name not in stored)
        shards = [s._replace(constants=absent | delta.partitions[s.file.path]) for s in shards]
        types = dict(zip(delta.schema.names, delta.schema.types, strict=True))
        return FileSet(shards, self._format(), self.columns or delta.schema.names, types)

    def _agreed(self, found: list[Found], team: Team) -> list[Found]:
        """A commit may come between two ranks' looks at a table. All then take rank 0's version."""
        own = vars(self).get("_delta")
        version = team.share(own and own.version)[0]
        with team.together():
            if own and version != own.version:
                vars(self).pop("_listing", None)
                vars(self)["_delta"] = DeltaTable.at(own.system, own.folder, version)
                found = self._find(self._format())
        return found

    def _open(self, context: Context) -> Shards:
        shards = super()._open(context)
        if delta := vars(self).get("_delta"):
            version = Mark(lambda: delta.version, "version {} of the table".format, self)
            if self.table_version is None:
                version = version._replace(restore=self._at_version)
                shards.layout = shards.layout.but(moving=f"table_version={delta.version}")
            shards.order_key = {"table version": version, **(shards.order_key or {})}
        return shards

    def _at_version(self, version: int) -> ReadParquet:
        return dataclasses.replace(self, table_version=version)


class _Parquet(Format):
    """`Footer.offsets` is `[1]` if the file has INT96 times, and else empty."""

    name = "Parquet"
    reader = "ReadParquet"
    is_columnar = True
    key = "INT96 in microseconds"  # earlier footers have nanoseconds

    def __init__(self) -> None:
        self._recent = Recent(32)

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        found = super().find(patterns, options)
        records.require_finished(each.file for each in found)
        return found

    def cast(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if isinstance(kind, pa.FixedShapeTensorType) and pa.types.is_fixed_size_list(column.type):
            return values.as_arrays(column, kind)
        return super().cast(name, column, kind)

    def footer(self, file: File) -> Footer:
        content = _footer_bytes(file)
        reader = pq.ParquetFile(pa.BufferReader(content))
        if unit := _unit_of_int96(reader.metadata):
            reader = pq.ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit=unit)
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
        return Footer(sizes, weights, encode_schema(schema), digest(content), [1] if unit else [])

    def value_key(self, footer: Footer) -> list[Any]:
        return [self.key] if footer.offsets else []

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
        unit = _INT96_UNIT if footer.offsets else None
        pieces, ahead = (
            _decoded(file, metadata, group, chunks, rows, unit),
            collections.deque[Any](),
        )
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
    file: File,
    metadata: pq.FileMetaData,
    group: int,
    chunks: dict[int, Any],
    rows: int,
    unit: str | None,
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
            coerce_int96_timestamp_unit=unit,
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


def _unit_of_int96(metadata: pq.FileMetaData) -> str | None:
    """The unit for Spark's and Hive's times, if a file has any. Nanoseconds would end in 2262."""
    if b"ARROW:schema" in (metadata.metadata or {}):  # which says what they were written from
        return None
    types = (metadata.schema.column(n).physical_type for n in range(metadata.num_columns))
    return _INT96_UNIT if "INT96" in types else None


def _footer_bytes(file: File) -> bytes:
    """The footer is mostly a small part of its file, so one read of the tail mostly has it."""
    size = file.size or 0
    guess = min(max(size // _FOOTER_SHARE, _FEWEST_TAIL_BYTES), _MOST_TAIL_BYTES, size)
    tail = file.system.read(file, size - guess, size) if size > _TAIL_BYTES else b""
    length = int.from_bytes(tail[-_TAIL_BYTES:][:4], "little") + _TAIL_BYTES
    if not tail.endswith(b"PAR1") or length > size:
        raise pa.ArrowInvalid("it does not end in a footer")
    return tail[-length:] if length <= guess else file.system.read(file, size - length, size)


def _metadata(file: File) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(_footer_bytes(file)))


def _leaves(schema: pa.Schema) -> list[range]:
    """The Parquet columns that each Arrow column is stored in."""
    bounds = itertools.accumulate(map(_leaf_count, schema.types), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    width = _VALUE_BYTES.get(chunk.physical_type)
    return int(chunk.num_values * (width or 4) + (0 if width else chunk.total_uncompressed_size))


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size
