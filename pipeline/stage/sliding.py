"""The plan behind a stage's `slide`: a source whose rows hold values of their neighbours.

It stands in for the source itself. To decode one of its row groups, the source is read from a few
rows before that group to a few after it. So all later stages see a plain source.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.counted import Kept
from pipeline.census.source_plan import SourcePlan
from pipeline.data.rows import Rows, columns_of
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.scanning.shards import Pieces, Shards, in_runs
from pipeline.stage.arranging import naming_rows
from pipeline.stage.failures import blame
from pipeline.storage.fingerprint import fingerprint_if_possible
from pipeline.util import jobs
from pipeline.util.integers import Ints, span
from pipeline.util.memo import lazy

_MOST_GROWTH = 4  # of a row's size, as windows reckon it


def slid(source: Plan, stage: Any, context: Context) -> Plan:
    """A source's rows, with the columns that a stage makes of their neighbours."""
    source.layout.require(stage, stage._declared("columns_read") or ())
    plan: Plan = SourcePlan(context.once("shards", lambda: _Slid(source.shards, stage)), context)
    if not (name := getattr(stage, "keeps", None)):
        return plan
    is_kept = functools.partial(_is_kept, name, stage)
    kept = Kept(stage._census(plan, context, is_kept, [name], stage), context, "at an edge")
    without = functools.partial(Rows.without, names=[name])
    plan = Mapped(kept, without, content_key=name, reads=(), writes=())
    plan.order_key = kept.order_key
    return plan


def _is_kept(name: str, stage: Any, rows: Rows) -> pa.Array:
    return rows.arrow(name, stage).cast(pa.int8())


class _Slid(Shards):
    def __init__(self, source: Shards, stage: Any) -> None:
        self._source, self._stage = source, stage
        self._before, self._after = stage.reach
        growth = min(self._before + self._after + 1, _MOST_GROWTH)
        layout = source.layout.but(
            schema=None,
            row_bytes=source.layout.row_bytes * growth,
            widest_row_bytes=source.layout.most_row_bytes * growth,
        )
        sizes: Any = np.split(np.diff(source.group_bounds), source.first_groups[1:-1])
        super().__init__(sizes, layout)
        self.content_key, self.seekable = [source.content_key, stage], source.seekable
        self.sample_rows = source.sample_rows

    def decode(self, group: int, names: Collection[str] | None) -> Pieces:
        start, stop = self.group_bounds[group : group + 2].tolist()
        edges = [*range(start, stop, self.piece_rows), stop]
        first = max(start - self._before, 0)
        ends = [min(edge + self._after, self.size) for edge in edges[1:]]
        pieces = self._source.pieces(
            span(first, ends[-1]), self._needed(names), jobs.current_stop()
        )
        with contextlib.closing(pieces):
            sizes = np.diff([first, *ends]).tolist()
            arriving, held = in_runs(pieces, filter(None, sizes)), list[Rows]()
            for (low, high), size in zip(itertools.pairwise(edges), sizes, strict=True):
                rows = Rows.concat([*held, next(arriving)] if size else held)
                own = range(low - first, high - first)
                yield {**rows[own.start : own.stop].columns, **self._made(rows, own)}
                passed = max(high - self._before - first, 0)
                held, first = [rows[passed:]], first + passed

    def _needed(self, names: Collection[str] | None) -> Collection[str] | None:
        reads, known = self._stage._declared("columns_read"), self._source.column_names()
        if names is None or reads is None or known is None:
            return None
        return {*reads, *(name for name in names if name in known)}

    def _made(self, rows: Rows, own: range) -> dict[str, Any]:
        stage = self._stage
        batch = rows.to_batch(stage, stage._declared("columns_read"))
        with naming_rows(stage, rows), blame(stage, rows):
            made = stage.slide(batch, own)
        if not isinstance(made, (pa.RecordBatch, pa.Table)) or made.num_rows != len(own):
            raise TypeError(
                f"{stage} must return a pyarrow.RecordBatch with a row for each own one."
            )
        return columns_of(made)

    def identity(self, shard: int) -> Any:
        """That of the stage, and of each shard which it reaches into."""
        bounds, (start, stop) = self.shard_bounds, self.shard_bounds[shard : shard + 2].tolist()
        first = max(int(np.searchsorted(bounds, start - self._before, "right")) - 1, 0)
        last = min(int(np.searchsorted(bounds, stop + self._after)), len(bounds) - 1)
        each = [self._stage_key, *map(self._source.identity, range(first, last))]
        return None if None in each else [shard - first, each]

    @lazy
    def _stage_key(self) -> str | None:
        return fingerprint_if_possible(self._stage)

    def column_names(self) -> Collection[str] | None:
        known, written = self._source.column_names(), self._stage._declared("columns_written")
        return None if known is None or written is None else list(dict.fromkeys([*known, *written]))

    def before_census(self) -> None:
        self._source.before_census()

    def trace(self, positions: Ints) -> Origins:
        return self._source.trace(positions)
