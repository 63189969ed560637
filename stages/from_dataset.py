"""Rows from the `datasets` library."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core import Source
from pipeline.data.datatypes import struct_fields
from pipeline.data.rows import columns_of
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.shards import Pieces, Shards
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest
from stages.from_iterable import IterableShards

_GROUP_ROWS = 1024
_SHARD_ROWS = 64 * _GROUP_ROWS
_SAMPLES = 64


@dataclasses.dataclass(frozen=True, repr=False)
class FromDataset(Source):
    """The rows of a `datasets.Dataset`, or of a `datasets.IterableDataset`.

    A `Dataset` is read from its Arrow table, as `select`, `filter` and `shuffle` have left it, and
    without its format or transform. An `IterableDataset` is read like `FromIterable`.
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
        return upstream if self._is("Dataset") else upstream.but(python=self, sequential=self)

    def _open(self, context: Context) -> Shards:
        if self._is("Dataset"):
            return _TableShards(self.dataset.with_format("arrow"))
        factory = functools.partial(_rows, self.dataset.with_format(None))
        shards = IterableShards(self, factory, self.length, context)
        if features := self.dataset.features:
            shards.layout = shards.layout.but(struct_fields=struct_fields(features.arrow_schema))
        return shards


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    # Inside a worker, iter(dataset) would yield only that worker's part. This yields all.
    for batch in dataset.iter(batch_size=64):
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


class _TableShards(Shards):
    def __init__(self, dataset: Any) -> None:
        self._dataset, table, size = dataset, dataset.data, len(dataset)
        edges = [
            np.arange(at, min(at + _SHARD_ROWS, size), _GROUP_ROWS)
            for at in range(0, size, _SHARD_ROWS)
        ]
        schema = pa.schema(zip(table.schema.names, table.schema.types, strict=True))
        layout = Layout(schema, row_bytes=max(table.nbytes // max(table.num_rows, 1), 1))
        super().__init__(
            [np.minimum(size - starts, _GROUP_ROWS).tolist() for starts in edges], layout
        )
        # The dataset's own fingerprint changes when its files move, which a saved state survives.
        samples = dataset[sorted({n * size // _SAMPLES for n in range(_SAMPLES)})] if size else None
        self.order_key = [size, samples and digest(repr(samples.to_pydict()).encode())]
        files = [os.stat(file["filename"]) for file in dataset.cache_files]
        self._version = [dataset._fingerprint, [[f.st_size, f.st_mtime_ns] for f in files]]

    def identity(self, shard: int) -> Any:
        return [self._version, self.order_key, shard]

    def decode(self, group: int, names: Collection[str] | None, stop: threading.Event) -> Pieces:
        start, end = self.group_bounds[group : group + 2].tolist()
        for at in range(start, end, self.piece_rows):
            table = self._dataset[at : min(at + self.piece_rows, end)]
            yield columns_of(table.cast(self.held_schema))
