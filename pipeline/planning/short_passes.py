"""Repeating a source so small that a batch spans hundreds of passes over it.

To plan a pass and read through that plan costs about a millisecond, however few rows it has. So
each short pass is only worked out as a list of positions in one plan that has all the rows, and a
request reads all its passes from that plan at once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.passes import Passes, pass_context, salted
from pipeline.planning.plan import Fact, Plan, RowFetcher, SourceFact, Work
from pipeline.planning.plans import Selection
from pipeline.planning.shape import Shape
from pipeline.util import jobs
from pipeline.util.integers import ENDLESS, Ints, runs, span
from pipeline.util.memo import Recent, lazy
from pipeline.util.sizes import SIZES

_MOST_ROWS_A_RANK = 256
_MOST_BYTES = 16 * 2**20
_REMEMBERED_PASSES = 2**15


def passes_of(first: Plan, times: int, context: Context, start: int = 0) -> Passes:
    """The quicker kind of plan for the stages in `context.upstream`, over and over."""
    stages, layout = context.upstream, first.layout
    traits = stages[-1]._upstream_traits(context)
    ranks = context.world_size if layout.split else 1
    most = min(_MOST_ROWS_A_RANK * ranks, SIZES.short_pass_rows)
    is_short = layout.source_rows <= min(most, _MOST_BYTES // layout.row_bytes)
    is_plain = not (traits.random or traits.batched or traits.endless)
    is_worth_it = times == ENDLESS and is_short and is_plain and traits.reshuffled
    if is_worth_it and (picking := _picking_places(Shape(stages))):
        return _ShortPasses(first, context, start, picking)
    return Passes(first, times, context, start)


def _picking_places(shape: Shape) -> range | None:
    """The stages that are not row-wise, if they stand together and only pick rows by place."""
    places = [place for place in range(1, len(shape.stages)) if not shape.is_rowwise(place)]
    if shape.weave or shape.is_lazy or not places:
        return None
    picking = range(places[0], places[-1] + 1)
    return picking if all(_picks(node) for n in picking for node in shape.nodes[n]) else None


def _picks(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Split) or (isinstance(node, nodes.Permute) and node.by_place)


class _ShortPasses(Passes):
    """`picking` are the places of the stages that make one pass differ from another."""

    def __init__(self, first: Plan, context: Context, start: int, picking: range) -> None:
        super().__init__(first, ENDLESS, context, start)
        self._outside = context.but(path=context.path[:-1])
        self._picking, self._tables = context.upstream[: picking.stop], Recent(_REMEMBERED_PASSES)
        self._fixed = self._outside.bind(context.upstream[: picking.start])
        unpicked = [*self._fixed, *[self._fixed[-1]] * len(picking)]
        self._all = self._outside.bind(context.upstream, unpicked)[-1]

    @lazy
    def _is_short(self) -> bool:
        """Few rows of the source may turn into many, and then a pass is planned as any other."""
        return self._first.count(SIZES.short_pass_rows + 1) <= SIZES.short_pass_rows

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        if not self._is_short:
            return super().read(positions, fetcher)
        numbers, there = self._located(positions)
        return functools.partial(salted, self._all.read(there, fetcher), self._start + numbers)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        self._all.at_sources(fact)
        return super().at_sources(fact)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        if not self._is_short:
            return super().facts(key, positions)
        return self._all.facts(key, self._located(positions)[1])

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        if self._is_short:
            self._all.record(key, self._located(positions)[1], facts)
        else:
            super().record(key, positions, facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        return None if self._leaves_rows_out else super().totals(key, items)

    def _size_of(self, number: int, limit: int) -> int | None:
        if not self._is_short:
            return super()._size_of(number, limit)
        return min(len(self._tables(self._table, number)), limit)

    def _located(self, positions: Ints) -> tuple[Ints, Ints]:
        """The pass that each of these rows is in, and its position among all the rows."""
        numbers, within = self.route(positions)
        needed, which = np.unique(numbers, return_inverse=True)
        tables = [self._tables(self._table, number) for number in needed.tolist()]
        firsts = np.cumsum([0, *map(len, tables)])
        return numbers, np.concatenate(tables)[firsts[which] + within]

    def _table(self, number: int) -> Ints:
        """The position of each row of a pass among all the rows."""
        jobs.stop_if_unwanted()
        context = pass_context(self._outside, len(self._context.upstream), self._start + number)
        plan = context.bind(self._picking, self._fixed)[-1]
        positions: Any = span(0, plan.size)
        while plan is not self._fixed[-1] and len(positions):
            positions = plan.locate(positions) if isinstance(plan, Selection) else positions
            plan = plan.upstream
        for step in self._rowwise_steps():
            first, stop = np.split(step.outputs_before(np.append(positions, positions + 1)), 2)
            positions = runs(first, stop - first)
        return np.asarray(positions)

    def _rowwise_steps(self) -> Sequence[Any]:
        """The plans after the picking that may drop rows, or make several of one."""
        steps, plan = [], self._all
        while plan is not self._fixed[-1]:
            if isinstance(plan, Selection):
                steps.append(plan)
            plan = plan.upstream
        return steps[::-1]
