"""One epoch on all ranks. This is the one place where ranks are evened."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, span


@dataclasses.dataclass(frozen=True)
class Meta:
    """Exactly what a pipeline will yield. The counts of an endless one are None."""

    length: int | None
    """Items that this rank yields."""
    rows: int | None
    """Real rows that this rank yields."""
    padding: int | None
    """Filler rows that this rank yields."""
    total_rows: int | None
    """Real rows over all ranks."""
    dropped: int | None
    """Rows dropped over all ranks."""
    global_batch_size: int | None
    """Rows in a full step over all ranks; None without `Batch`."""
    remainder: int | None
    """Real rows in the last step over all ranks; 0 when that step is full."""
    schema: pa.Schema | None
    """The rows' schema; None once a user's function has made it unknown."""
    rank: int
    world_size: int
    epoch: int


def split_place(stages: Sequence[Stage]) -> int:
    """The number of leading stages that all ranks have in common."""
    places = range(len(stages))
    return next((place for place in places if Traits.of(stages[: place + 1]).split), len(stages))


def bind_ranks(stages: Sequence[Stage], context: Context) -> Callable[[int], list[Plan]]:
    """A function that plans the stages for any rank. What precedes the split is planned once."""
    common = context.bind(stages[: split_place(stages)])
    return lambda rank: context.but(rank=rank).bind(stages, common)


class Schedule:
    """Knows every rank's items, and so how many steps there are and where filler goes."""

    def __init__(
        self, stages: Sequence[Stage], context: Context, chain: Callable[[int], list[Plan]]
    ) -> None:
        self.stages, self.context = stages, context
        self.traits = Traits.of(stages)
        self.even = self.traits.split is None or self.traits.split.even
        self.chain = functools.cache(chain)
        self.plan = self.chain(context.rank)[-1]
        self.layout = self.plan.layout
        self.steps = self.steps_of(context.rank)

    @functools.cached_property
    def plans(self) -> list[Plan]:
        """Each rank's last plan."""
        return [self.chain(rank)[-1] for rank in range(self.context.world_size)]

    def steps_of(self, rank: int) -> int:
        """The number of items that a rank yields."""
        return self._common_steps if self.even else self.chain(rank)[-1].size

    def real(self, plan: Plan, steps: Ints) -> Ints:
        """The number of real rows that a rank's plan has for each step."""
        counts, present = np.zeros_like(steps), steps < plan.size
        counts[present] = plan.sizes(steps[present])
        return counts

    def heights(self, plan: Plan, steps: Ints) -> Ints:
        """The number of rows, filler included, that a rank yields at each step."""
        heights = np.full_like(steps, self.layout.width)
        if self.layout.remainder == "ragged":
            return np.maximum(self.real(plan, steps), 1)
        if self.layout.remainder == "keep":
            short = steps >= self._full_steps(plan)
            if short.any():
                peers = self.plans if self.even else [plan]
                counts = (self.real(peer, steps[short]) for peer in peers)
                heights[short] = np.maximum(functools.reduce(np.maximum, counts), 1)
        return heights

    def filler_source(self) -> tuple[Plan, Ints]:
        """The row to copy in a step with no real one: this rank's last, else another rank's."""
        for plan in (self.plan, *self.plans):
            for item in (plan.size - 1, plan.size - 2, 0):
                exists = 0 <= item < min(plan.size, ENDLESS - 2)
                if exists and len(positions := plan.positions(span(item, item + 1))):
                    return plan, positions[-1:]
        raise AssertionError("a step exists only where some rank has a row")

    def counts(self, rank: int) -> tuple[int, int]:
        """A rank's real rows and filler rows."""
        plan, steps = self.plans[rank], self.steps_of(rank)
        rows = plan.rows(0, steps)
        whole = min(self._full_steps(plan), steps)
        yielded = whole * self.layout.width + int(self.heights(plan, span(whole, steps)).sum())
        return rows, yielded - rows

    @functools.cached_property
    def meta(self) -> Meta:
        """The counts for this rank and for all."""
        context, layout = self.context, self.layout
        in_a_step = layout.width * context.world_size
        fixed = layout.remainder not in (None, "ragged")
        meta = Meta(
            *(None,) * 5,
            global_batch_size=in_a_step if fixed else None,
            remainder=None,
            schema=layout.schema,
            rank=context.rank,
            world_size=context.world_size,
            epoch=context.epoch,
        )
        steps = [self.steps_of(rank) for rank in range(context.world_size)]
        if ENDLESS in steps:
            return meta
        total = sum(plan.rows(0, count) for plan, count in zip(self.plans, steps, strict=True))
        last = span(max(max(steps) - 1, 0), max(steps))
        ends = [int(self.real(plan, last).sum()) for plan in self.plans]
        full = all(ends) if layout.remainder == "ragged" else sum(ends) == in_a_step
        rows, padding = self.counts(context.rank)
        finite = [plan for plan in self.plans if plan.size != ENDLESS]
        return dataclasses.replace(
            meta,
            length=self.steps,
            rows=rows,
            padding=padding,
            total_rows=total,
            dropped=sum(plan.dropped() + plan.rows() for plan in finite) - total,
            remainder=0 if full else sum(ends),
        )

    @functools.cached_property
    def _common_steps(self) -> int:
        return (min if self.layout.remainder == "drop" else max)(p.size for p in self.plans)

    @functools.cached_property
    def _most_full(self) -> int:
        return max(plan.full for plan in self.plans)

    def _full_steps(self, plan: Plan) -> int:
        """How many leading steps are certain to have the full height."""
        return self._most_full if self.even and self.layout.remainder != "ragged" else plan.full
