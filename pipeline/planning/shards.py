"""The plan of a source: rows in row groups, and row groups in shards."""

from __future__ import annotations

import threading
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.columns import Column
from pipeline.data.datatypes import schema_without_views, struct_fields, without_views
from pipeline.data.rows import Rows
from pipeline.planning.census import Census
from pipeline.planning.context import Context
from pipeline.planning.facts import Fact
from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan, Root, Work
from pipeline.planning.scan import RowFetcher
from pipeline.util.integers import ENDLESS, Ints, distinct, offsets, span

Pieces = Generator[Mapping[str, Column], None, None]

_PIECE_ROWS = 4096
_PIECE_BYTES = 4 * 2**20
_WORTH_KEEPING = 0.25  # the share of a piece that is in use


class Shards(Root):
    """Rows that can be read forward from the start of any row group.

    It is made once for a pipeline and serves all its epochs and ranks.
    """

    def __init__(self, shards: Sequence[Sequence[int]], layout: Layout) -> None:
        """`shards` lists the sizes of each shard's row groups."""
        self.group_bounds = offsets(
            np.concatenate([np.zeros(0, np.int64), *shards]).astype(np.int64)
        )
        self.first_groups = offsets([len(sizes) for sizes in shards])
        self.shard_bounds = self.group_bounds[self.first_groups]
        size = int(self.group_bounds[-1])
        fields = layout.struct_fields | struct_fields(layout.schema or ())
        super().__init__(size, layout.but(source_rows=size, struct_fields=fields))
        self.piece_rows = min(max(_PIECE_BYTES // layout.row_bytes, 1), _PIECE_ROWS)
        # Rows cannot be taken from view types, so those are decoded to plain ones and cast back.
        declared = list(layout.schema or ())
        self.held_schema = schema_without_views(declared)
        self._views = [field for field in declared if without_views(field.type) != field.type]

    def decode(self, group: int, names: Collection[str] | None, stop: threading.Event) -> Pieces:
        """A row group in pieces of about `piece_rows`, with at least the named columns."""
        raise NotImplementedError

    def identity(self, shard: int) -> Any:
        """Something that changes whenever a shard's rows do; None if there is no such thing."""
        return None

    def cursor(
        self, group: int, stop: threading.Event, names: Collection[str] | None = None
    ) -> Cursor:
        """A cursor at the start of a row group."""
        start, end = self.group_bounds[group : group + 2].tolist()
        return Cursor(self.decode(group, names, stop), start, end, stop)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        rows = fetcher.fetch(self, positions)
        return lambda: self.as_declared(rows)

    def cuts(self) -> Ints | None:
        return distinct(self.group_bounds)

    def shard_of(self, group: int) -> tuple[int, int]:
        """The shard that a row group is in, and its number there."""
        shard = int(np.searchsorted(self.first_groups, group, side="right")) - 1
        return shard, group - int(self.first_groups[shard])

    def as_declared(self, rows: Rows) -> Rows:
        """Decoded rows with the types that the schema promises."""
        if not self._views:
            return rows
        fields: dict[str, Any] = dict(rows.columns)
        for field in self._views:
            if field.name in fields:
                fields[field.name] = fields[field.name].cast(field.type)
        return rows.holding(fields)


class Cursor:
    """Moves forward through one row group, and keeps the piece that it decoded last."""

    def __init__(self, pieces: Pieces, start: int, end: int, stop: threading.Event) -> None:
        self._pieces, self._group_end, self._stop = pieces, end, stop
        self._piece = Rows.at(span(start, start), {})
        self.start = self._end = start

    def read(self, positions: Ints) -> Iterator[Rows]:
        """The rows at these ascending positions, piece by piece."""
        while len(positions):
            while positions[0] >= self._end:
                self._advance()
            count = int(positions.searchsorted(self._end))
            here, positions = positions[:count], positions[count:]
            first, stop = int(here[0]) - self.start, int(here[-1]) + 1 - self.start
            # A slice keeps the whole piece in memory, so a few rows of it are copied.
            if stop - first == count and count >= _WORTH_KEEPING * len(self._piece):
                yield self._piece[first:stop]
            else:
                yield self._piece.take(here - self.start)

    def close(self) -> None:
        """Close the file."""
        self._pieces.close()

    def _advance(self) -> None:
        if self._stop.is_set():
            raise CancelledError
        fields = next(self._pieces)
        self.start, self._end = self._end, self._end + len(next(iter(fields.values())))
        self._piece = Rows.at(span(self.start, self._end), fields)
        if self._end == self._group_end:
            next(self._pieces, None)  # lets the source make its last checks, and close


class SourcePlan(Plan):
    """A source within one context, which is what a census needs."""

    def __init__(self, shards: Shards, context: Context) -> None:
        super().__init__(shards)
        self.shards, self._context = shards, context
        self.order_key = shards.order_key
        self._censuses: dict[Any, Census] = context.once("censuses", dict)

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        if fact.key not in self._censuses:
            self._censuses[fact.key] = Census(self.shards, fact)
        return self._censuses[fact.key].take(self.shards, fact, stop, self._context)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        return self._censuses[key].at(positions)

    def notes(self) -> Mapping[str, int | str]:
        return self.shards.notes()
