"""Rows from the `datasets` library, from a table in memory, or from a map-style data set."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.core import Source
from pipeline.data import columns
from pipeline.data.datatypes import schema_without_views, struct_fields
from pipeline.data.rows import columns_from
from pipeline.planning.context import Context
from pipeline.planning.layout import piece_rows
from pipeline.scanning.shards import Alignment, Shards
from pipeline.stage.failures import blame
from pipeline.stage.functions import snapshot
from pipeline.stage.source import Piece, SourceShards
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import Ints, distinct, span
from pipeline.util.memo import lazy
from pipeline.util.sizes import SIZES
from stages.from_iterable import IterableShards

_SHARD_GROUPS = 64
_SAMPLES = 64
_PANDAS_INDEX = "__index_level_0__"


@dataclasses.dataclass(frozen=True, repr=False)
class FromDataset(Source):
    """The rows of a data set that is in memory or in another library's hands.

    It takes a `datasets.Dataset` or `IterableDataset`, an Arrow table, a DataFrame, or anything
    with `__len__` and a `__getitem__` that returns dicts.

    A `Dataset` is read from its Arrow table, as `select`, `filter` and `shuffle` have left it, and
    without decoding. Its transform is applied, and so is its format's choice of columns. The
    format's type is not: `Collate` makes the tensors. An `IterableDataset` is read like
    `FromIterable`.

    >>> list(FromDataset([{"x": 1}, {"x": 2}]))
    [{'x': 1}, {'x': 2}]
    """

    dataset: Any
    length: int | None = None

    def __post_init__(self) -> None:
        self._require_count("length", least=0, optional=True)
        if self._is("IterableDataset"):
            return
        has_items = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        if not has_items or isinstance(self.dataset, (Mapping, str, bytes)):
            splits = f" Pick one of {list(self.dataset)}." if isinstance(self.dataset, dict) else ""
            raise TypeError(
                "FromDataset takes a datasets.Dataset or IterableDataset, a table, or anything "
                f"with __len__ and __getitem__, not a {type(self.dataset).__name__}.{splits}"
            )
        if self.length not in (None, len(self.dataset)):
            raise ValueError(f"{self} has {len(self.dataset)} rows. Leave length out.")

    @property
    def _is_table(self) -> bool:
        """Whether the rows can be read as Arrow, with none of the user's code."""
        if self._is("Dataset"):
            return bool(self.dataset.format["type"] != "custom")
        return hasattr(self.dataset, "__arrow_c_stream__")

    def _is(self, name: str) -> bool:
        return isinstance(self.dataset, getattr(sys.modules.get("datasets"), name, ()))

    def _traits(self, upstream: Traits) -> Traits:
        if self._is_table:
            return upstream
        return upstream.but(by_row=self, serial=self, sequential=self)

    def _open(self, context: Context) -> Shards:
        if self._is_table and self._is("Dataset"):
            return _DatasetShards(_formatted(self.dataset))
        if self._is_table:
            return _TableShards(pa.table(self.dataset))
        if not self._is("IterableDataset"):
            return _ItemShards(self.dataset)
        factory = functools.partial(_rows, self.dataset.with_format(None))
        shards = IterableShards(self, factory, self.length, context)
        if features := self.dataset.features:
            shards.layout = shards.layout.but(struct_fields=struct_fields(features.arrow_schema))
        return shards


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    # Inside a worker, iter(dataset) would yield only that worker's part. This yields all.
    for batch in dataset.iter(batch_size=64):
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _formatted(dataset: Any) -> Any:
    """A `datasets.Dataset` in the Arrow format, with the columns that its own format gives."""
    chosen = dataset.format
    if not chosen["output_all_columns"] and set(chosen["columns"]) != set(dataset.column_names):
        dataset = dataset.with_format(None).select_columns(chosen["columns"])
    return dataset.with_format("arrow")


class _InGroups(Source):
    """Rows that can be looked up by their numbers, in row groups of a fixed size."""

    def __init__(self, rows: Any) -> None:
        self.dataset = rows

    def sizes(self) -> Sequence[int]:
        size = len(self.dataset)
        return [
            min(size - start, SIZES.dataset_block_rows)
            for start in range(0, size, SIZES.dataset_block_rows)
        ]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterator[Piece]:
        step, start = piece_rows(self._row_bytes), block * SIZES.dataset_block_rows
        for at in range(
            start, stop := min(start + SIZES.dataset_block_rows, len(self.dataset)), step
        ):
            yield self._run(at, min(at + step, stop))

    def describe(self) -> Mapping[str, Any]:
        blocks = len(self.sizes())
        files = [(None, min(blocks - at, _SHARD_GROUPS)) for at in range(0, blocks, _SHARD_GROUPS)]
        return {"row_bytes": self._row_bytes, "files": files}

    def _run(self, start: int, stop: int) -> Piece:
        return self.dataset[start:stop]

    @property
    def _row_bytes(self) -> int:
        raise NotImplementedError


class _Table(_InGroups):
    """An Arrow table, or a `datasets.Dataset` in the Arrow format."""

    def take(self, rows: Ints) -> pa.Table:
        is_arrow = isinstance(self.dataset, pa.Table)
        return self.dataset.take(rows) if is_arrow else self.dataset[rows.tolist()]

    def describe(self) -> Mapping[str, Any]:
        schema = self._stored.schema
        fields = pa.schema(zip(schema.names, schema.types, strict=True))
        return {**super().describe(), "schema": schema_without_views(fields)}

    @property
    def _stored(self) -> Any:
        return getattr(self.dataset, "data", self.dataset)

    @lazy
    def _row_bytes(self) -> int:
        return int(self._stored.nbytes // max(self._stored.num_rows, 1))


class _Items(_InGroups):
    """A map-style data set."""

    def take(self, rows: Ints) -> Piece:
        return columns_from([self._item(number) for number in rows.tolist()])

    def _run(self, start: int, stop: int) -> Piece:
        return self.take(span(start, stop))

    def _item(self, number: int) -> dict[str, Any]:
        with blame("FromDataset", f"on source row {number}"):
            item = self.dataset[number]
        if not isinstance(item, Mapping) or not item:
            raise TypeError(
                f"FromDataset needs a dict for each row, and row {number} is {item!r:.60}. Wrap "
                "the data set in a class whose __getitem__ names the parts."
            )
        return snapshot(item)

    @lazy
    def _row_bytes(self) -> int:
        first = self.take(span(0, min(len(self.dataset), 1)))
        return max(sum(map(columns.weight, first.values())), 1)


class _ItemShards(SourceShards):
    """Nothing tells when its items change, so no census of them is stored."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(_Items(dataset))
        self.order_key, self.content_key = {"length": self.size}, None


class _SampledShards(SourceShards):
    """A table that a state knows by a sample of its rows, and so wherever its files are."""

    def __init__(self, rows: Any) -> None:
        table = _Table(rows)
        super().__init__(table)
        places = distinct(span(0, _SAMPLES) * self.size // _SAMPLES)
        self._samples = table.take(places) if self.size else None
        sample = self._samples and digest(repr(self._samples.to_pydict()).encode())
        self._sample, self.content_key = [self.size, sample], None
        self.order_key = {"length": self.size, "sample": sample or None}

    def alignment(self) -> Alignment:
        """By a sample of each column that varies, so that columns may be left out."""
        each = self._samples.to_pydict().values() if self._samples else ()
        telling = (values for values in each if values[1:] != values[:-1])
        return Alignment.of(self.size, (digest(repr(values).encode()) for values in telling))


class _DatasetShards(_SampledShards):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        files = [os.stat(file["filename"]) for file in dataset.cache_files]
        self._version = [dataset._fingerprint, [[f.st_size, f.st_mtime_ns] for f in files]]

    def identity(self, shard: int) -> Any:
        return [self._version, self._sample, shard]


class _TableShards(_SampledShards):
    def __init__(self, table: pa.Table) -> None:
        self._table = table.drop_columns([n for n in table.column_names if n == _PANDAS_INDEX])
        super().__init__(self._table)

    def identity(self, shard: int) -> Any:
        """A hash of the shard's rows."""
        start, stop = self.shard_bounds[shard : shard + 2].tolist()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._table.schema) as writer:
            writer.write_table(self._table[start:stop])
        return digest(sink.getvalue().to_pybytes())
