"""One epoch on all ranks. This is the one place where ranks are evened.

Every rank can plan for every other, so the steps and the filler follow without any communication.
Other ranks are looked at only as far as an answer depends on them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.facts import CensusPlan
from pipeline.epoch.lengths import Lengths
from pipeline.epoch.updates import Batches, Updates
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan, ancestry, count_rows, row_positions
from pipeline.planning.plans import sources_of
from pipeline.planning.shape import Shape
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, span
from pipeline.util.memo import lazy

_COUNTED_STEPS = 2**14  # at a time

Chain = Callable[[int], list[Plan]]
"""Gives a rank's plans, one for each stage."""


@dataclasses.dataclass(frozen=True)
class Meta:
    """Exactly what a pipeline will yield. The counts of an endless one are None.

    A field is worked out when it is read.
    """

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
    """Rows in a full step over all ranks; None if steps have no one size."""
    remainder: int | None
    """Real rows in the last step over all ranks; 0 when that step is full."""
    schema: pa.Schema | None
    """The rows' schema; None once a user's function has made it unknown."""
    rank: int
    world_size: int
    epoch: int

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_counts", ()):
            raise AttributeError(f"Meta has no field {name!r}")
        value = vars(self)[name] = self._counts[name]()
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def on_rank(context: Context, rank: int) -> Context:
    """The context in which to plan for some rank of the same job."""
    return context.but(rank=rank, peer=context.peer or rank != context.rank)


def bind_ranks(stages: Sequence[Stage], context: Context) -> Chain:
    """A function that plans the stages for any rank. What precedes the split is planned once."""
    common = context.bind(stages[: Shape(stages).split_place])
    return lambda rank: on_rank(context, rank).bind(stages, common)


class Schedule:
    """Knows every rank's items, and so how many steps there are and where filler goes."""

    def __init__(
        self,
        stages: Sequence[Stage],
        context: Context,
        chain: Chain,
        lengths: Lengths | None = None,
    ) -> None:
        self.stages, self.context = stages, context
        self.traits, self.shape = Traits.of(stages), Shape(stages)
        self.even = self.shape.is_even
        self.chain = functools.cache(chain)
        self.lengths = lengths or Lengths(stages, context, self.chain)
        self.plan = self.chain(context.rank)[-1]
        self.layout = self.plan.layout
        plans = self.chain(context.rank)
        self.updates = next((plan for plan in plans if isinstance(plan, Updates)), None)
        # Whether this rank's plan has all the steps that the rank takes.
        self._alone = not self.even or context.world_size == 1 or bool(self.updates)

    def of_rank(self, rank: int) -> Schedule:
        """The same epoch as another rank sees it. What has been counted is shared."""
        return Schedule(self.stages, self.context.but(rank=rank), self.chain, self.lengths)

    @lazy
    def plans(self) -> list[Plan]:
        """Each rank's last plan."""
        return [self.chain(rank)[-1] for rank in range(self.context.world_size)]

    @property
    def streams(self) -> int:
        """The number of ranks that the split is planned for: the virtual ones, or else the real."""
        return self.updates.virtual.count if self.updates else self.context.world_size

    def plans_at(self, place: int) -> list[Plan]:
        """The plans of one stage: one for each virtual or real rank, or the one that all share."""
        chain = self.chain
        ranks = self.context.world_size
        if self.updates and place < len(self.updates.virtual.stages):
            chain = self.updates.virtual.chain
            ranks = self.updates.virtual.count
        if place < self.shape.split_place:
            ranks = 1
        return [chain(rank)[place] for rank in range(ranks)]

    @property
    def sources(self) -> dict[str | None, Layout]:
        """The layout of each `source`, which tells what values `index` has there."""
        return self.context.once(
            "sources", lambda: sources_of(self.context.bind(self.stages[:1])[0])
        )

    @lazy
    def censuses(self) -> list[CensusPlan]:
        """This rank's plans that have a census, upstream ones first."""
        return [p for p in dict.fromkeys(ancestry(self.plan)) if isinstance(p, CensusPlan)]

    @lazy
    def steps(self) -> int:
        """The number of items that this rank yields."""
        with self.context.activity.waited_for():
            return self.plan.size if self._alone else self.lengths.steps()

    def is_quick_to_count(self) -> bool:
        """Whether `steps` is known already, or depends on no row's content."""
        return "steps" in vars(self) or not self.censuses

    def steps_before(self, limit: int) -> int:
        """`steps`, or `limit` if there are that many. A rank on its own counts no further."""
        return self.plan.count(limit) if self._alone else min(self.steps, limit)

    def steps_of(self, rank: int) -> int:
        """The number of items that the rank with this number yields."""
        return self.steps if self.even else self.chain(rank)[-1].size

    def real(self, plan: Plan, steps: Ints) -> Ints:
        """The number of real rows that a rank's plan has for each step."""
        counts, present = np.zeros_like(steps), steps < plan.count(int(steps.max(initial=-1)) + 1)
        if present.any():
            counts[present] = plan.sizes(steps[present])
        return counts

    def batches(self, steps: Ints) -> Batches:
        """What this rank makes of some of its steps, with how much filler."""
        if self.updates:
            return self.updates.batches(steps)
        real, heights = self.real(self.plan, steps), np.empty_like(steps)
        for layout, at in self.layout.by_kind(steps):
            heights[at] = self._heights(layout, steps[at], real[at])
        return Batches(steps, np.zeros_like(steps), real, heights)

    def _heights(self, layout: Layout, steps: Ints, real: Ints) -> Ints:
        if layout.remainder not in ("keep", "ragged"):
            return np.full_like(steps, layout.width)
        heights, short = np.maximum(real, 1), real < layout.width
        is_own = self._alone or layout.remainder == "ragged"
        for rank in range(0 if is_own else self.context.world_size):
            if not short.any():
                break
            peer = self.chain(rank)[-1]
            heights[short] = np.maximum(heights[short], self.real(peer, steps[short]))
            short &= heights < layout.width
        return heights

    def filler_source(self, step: int) -> tuple[Plan, Ints]:
        """The row to copy in a step with no real one: this rank's last, else another rank's.

        In a mix of batches, filler is copied from another rank's batch in the same step, which has
        the right columns. Updates may need filler from the start, so theirs is from the first.
        """
        for plan in self.plans if self.layout.kinds else ():
            if len(positions := row_positions(plan, span(step, step + 1))):
                return plan, positions[-1:]
        for rank in (self.context.rank, *range(self.context.world_size)):
            plan = self.chain(rank)[-1]
            size = plan.count(1) if self.updates else plan.size
            for item in (size - 1, size - 2, 0):
                exists = 0 <= item < min(size, ENDLESS - 2)
                if exists and len(positions := row_positions(plan, span(item, item + 1))):
                    return plan, positions[-1:]
        raise AssertionError("a step exists only where some rank has a row")

    def counts(self, rank: int) -> tuple[int, int]:
        """A rank's real rows and filler rows."""
        plan, steps = self.chain(rank)[-1], self.steps_of(rank)
        whole = min(plan.size if self.layout.uniform else plan.full_items, steps)
        theirs, rows, filler = self.of_rank(rank), whole * plan.layout.width, 0
        for start in range(whole, steps, _COUNTED_STEPS):
            rest = theirs.batches(span(start, min(start + _COUNTED_STEPS, steps)))
            rows += int(rest.real.sum())
            filler += int((rest.heights - rest.real).sum())
        return rows, filler

    @lazy
    def meta(self) -> Meta:
        """The counts for this rank and for all."""
        context = self.context
        finite = {
            "rows": lambda: self.counts(context.rank)[0],
            "padding": lambda: self.counts(context.rank)[1],
            "total_rows": lambda: self._total_rows,
            "dropped": self._dropped,
            "remainder": self._remainder,
        }
        counts = {name: functools.partial(self._if_finite, each) for name, each in finite.items()}
        meta = object.__new__(Meta)  # its counts are worked out only when they are read
        vars(meta).update(
            global_batch_size=self._global_batch_size(),
            schema=self.layout.schema,
            rank=context.rank,
            world_size=context.world_size,
            epoch=context.epoch,
            _counts={**counts, "length": lambda: None if self.steps == ENDLESS else self.steps},
        )
        return meta

    def _global_batch_size(self) -> int | None:
        if self.updates:
            return self.updates.global_batch_size
        if self.layout.remainder in (None, "ragged"):
            return None
        return self.layout.width * self.context.world_size

    def _if_finite(self, count: Callable[[], int]) -> int | None:
        ranks = range(self.context.world_size if self.plan.endless and not self.even else 1)
        if any(self.steps_of(rank) == ENDLESS for rank in ranks):
            return None
        with self.context.activity.waited_for():
            return count()

    @lazy
    def _total_rows(self) -> int:
        return sum(count_rows(plan, 0, self.steps_of(rank)) for rank, plan in enumerate(self.plans))

    def _dropped(self) -> int:
        finite = [plan for plan in self.plans if plan.size != ENDLESS]
        return sum(plan.dropped() + count_rows(plan) for plan in finite) - self._total_rows

    def _remainder(self) -> int:
        steps = max(map(self.steps_of, range(self.context.world_size)))
        ends = [int(self.real(plan, span(max(steps - 1, 0), steps)).sum()) for plan in self.plans]
        if self.updates:
            return 0 if self.updates.is_full(steps - 1) else sum(ends)
        if self.layout.remainder == "ragged":
            return 0 if all(ends) else sum(ends)
        return sum(ends) % (self.layout.width * len(ends))
