"""From a run of source rows to a recipe's rows, with each function run once and no census."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipeline.data.rows import Rows, require_columns
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Fact, rowwise_chain
from pipeline.planning.shape import Shape
from pipeline.scanning.shards import Shards
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits

_PYTHON_ROWS = 1024  # at a time, so that what a function makes of them is small
_ROWS = 4096


class Making:
    """A recipe as a function of its source's rows. Raises unless it is one.

    A `Fact` is just that, so the rows are taken from the fact's measure as it is called.
    """

    def __init__(self, stages: Sequence[Stage], context: Context, names: Sequence[str] | None):
        stages = [stage for stage in stages if not isinstance(stage._nodes[0], nodes.Split)]
        self._shape = shape = Shape(stages)
        for place, stage in enumerate(stages):
            is_fit = shape.is_rowwise(place) if place else not shape.weave
            if not is_fit or shape.at(place, nodes.Store):
                raise _refusal(stage)
        self.traits, self._names, self._made = Traits.of(stages), names, threading.local()
        self.traits.require_counted_files("write")
        plans = context.but(memory={}, rank=0, world_size=1).bind(stages)
        for stage, plan in zip(stages, plans, strict=True):
            if rowwise_chain(plan)[0] is not plans[0]:
                raise _refusal(stage)
        self.layout = plans[-1].layout
        self.layout.require("write", names or ())
        # Random numbers are drawn by the epoch and by each row's index.
        drawn = context.epoch if self.traits.random else None
        columns = None if names is None else frozenset(names)
        fact = Fact("write", "write", self._note, columns, (("write", names, drawn),), True, False)
        ((_, self.fact),) = plans[-1].at_sources(fact.but(reads_index=drawn is not None))
        self.shards: Shards = plans[0].shards

    def run_rows(self, part_rows: int) -> int:
        """How many source rows to take at a time, so that a `batch_size` is met exactly."""
        sizes = {n: node.batch_size for n, node in self._shape.find(nodes.Map) if node.batch_size}
        if Traits.of(self._shape.stages[: max(sizes, default=0)]).uneven:  # rows come and go first
            return part_rows
        least, usual = math.lcm(*sizes.values()), _PYTHON_ROWS if self.traits.python else _ROWS
        return max(min(usual, self.shards.piece_rows) // least, 1) * least

    def __call__(self, rows: Rows) -> Rows | None:
        """What the recipe makes of some source rows, if anything."""
        self._made.rows = None
        self.fact.measure(rows)
        made: Rows | None = self._made.rows
        self._made.rows = None
        return made

    def _note(self, rows: Rows) -> pa.Array:
        if self._names is not None and not rows.failed().all():
            require_columns("write", self._names, rows.columns)
            rows = rows.holding({name: rows.columns[name] for name in self._names})
        self._made.rows = rows
        return pa.nulls(len(rows))


def _refusal(stage: Any) -> ValueError:
    return ValueError(
        f"write cannot take {stage}: each part is made of one run of a source's rows, in their "
        "order. Keep to a source, row-wise stages such as Map and Filter, and SplitByNode. "
        "Shuffle, mix, pack and batch when you read the folder."
    )
