"""Rows from the `datasets` library."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.core import Source
from pipeline.data.datatypes import struct_fields
from pipeline.planning.context import Context
from pipeline.planning.layout import piece_rows
from pipeline.scanning.shards import Alignment, Shards
from pipeline.stage.source import SourceShards
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from stages.from_iterable import IterableShards

_GROUP_ROWS = 1024
_SHARD_GROUPS = 64
_SAMPLES = 64


@dataclasses.dataclass(frozen=True, repr=False)
class FromDataset(Source):
    """The rows of a `datasets.Dataset`, or of a `datasets.IterableDataset`.

    A `Dataset` is read from its Arrow table, as `select`, `filter` and `shuffle` have left it, and
    without its format, transform or decoding. An `IterableDataset` is read like `FromIterable`.
    """

    dataset: Any
    length: int | None = None

    def __post_init__(self) -> None:
        self._require_count("length", least=0, optional=True)
        if not self._is("Dataset") and not self._is("IterableDataset"):
            splits = f" Pick one of {list(self.dataset)}." if isinstance(self.dataset, dict) else ""
            raise TypeError(
                "FromDataset takes a datasets.Dataset or datasets.IterableDataset, not a "
                f"{type(self.dataset).__name__}.{splits}"
            )
        if self._is("Dataset") and self.length not in (None, len(self.dataset)):
            raise ValueError(f"{self} has {len(self.dataset)} rows. Leave length out.")

    def _is(self, name: str) -> bool:
        return isinstance(self.dataset, getattr(sys.modules.get("datasets"), name, ()))

    def _traits(self, upstream: Traits) -> Traits:
        return (
            upstream
            if self._is("Dataset")
            else upstream.but(by_row=self, serial=self, sequential=self)
        )

    def _open(self, context: Context) -> Shards:
        if self._is("Dataset"):
            return _TableShards(_Table(self.dataset.with_format("arrow")))
        factory = functools.partial(_rows, self.dataset.with_format(None))
        shards = IterableShards(self, factory, self.length, context)
        if features := self.dataset.features:
            shards.layout = shards.layout.but(struct_fields=struct_fields(features.arrow_schema))
        return shards


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    # Inside a worker, iter(dataset) would yield only that worker's part. This yields all.
    for batch in dataset.iter(batch_size=64):
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


class _Table(Source):
    """A `datasets.Dataset` in the Arrow format."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def sizes(self) -> Sequence[int]:
        size = len(self.dataset)
        return [min(size - start, _GROUP_ROWS) for start in range(0, size, _GROUP_ROWS)]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        step, start = piece_rows(self._row_bytes), block * _GROUP_ROWS
        for at in range(start, stop := min(start + _GROUP_ROWS, len(self.dataset)), step):
            yield self.dataset[at : min(at + step, stop)]

    def take(self, rows: Ints) -> pa.Table:
        return self.dataset[rows.tolist()]

    def describe(self) -> Mapping[str, Any]:
        schema, blocks = self.dataset.data.schema, len(self.sizes())
        return {
            "schema": pa.schema(zip(schema.names, schema.types, strict=True)),
            "row_bytes": self._row_bytes,
            "files": [
                (None, min(blocks - at, _SHARD_GROUPS)) for at in range(0, blocks, _SHARD_GROUPS)
            ],
        }

    @lazy
    def _row_bytes(self) -> int:
        return int(self.dataset.data.nbytes // max(self.dataset.data.num_rows, 1))


class _TableShards(SourceShards):
    def __init__(self, table: _Table) -> None:
        super().__init__(table)
        dataset, size = table.dataset, self.size
        # The dataset's own fingerprint changes when its files move, which a saved state survives.
        samples = dataset[sorted({n * size // _SAMPLES for n in range(_SAMPLES)})] if size else None
        self._sample = [size, samples and digest(repr(samples.to_pydict()).encode())]
        self.order_key = {"length": size, "sample": self._sample[1] or None}
        files = [os.stat(file["filename"]) for file in dataset.cache_files]
        self._version = [dataset._fingerprint, [[f.st_size, f.st_mtime_ns] for f in files]]
        self.content_key, self._samples = None, samples

    def alignment(self) -> Alignment:
        """By a sample of each column that varies, so that columns may be left out."""
        each = self._samples.to_pydict().values() if self._samples else ()
        telling = (values for values in each if values[1:] != values[:-1])
        return Alignment.of(self.size, (digest(repr(values).encode()) for values in telling))

    def identity(self, shard: int) -> Any:
        return [self._version, self._sample, shard]
