"""The plan of some stages that are gone through again and again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, Work, ancestry, count_rows
from pipeline.planning.plans import Junction, Slice
from pipeline.util import jobs
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, distinct, groups, span
from pipeline.util.memo import Recent, lazy

_MOST_CUTS = 2**22


def pass_context(context: Context, place: int, number: int) -> Context:
    """The context of one pass over the stages before some place. Each has an order of its own."""
    return context.but(passes=(*context.passes, place, number)) if number else context


class Passes(Junction):
    """The stages in `context.upstream`, over and over. `first` is the plan of pass `start`."""

    repeats = True

    def __init__(self, first: Plan, times: int, context: Context, start: int = 0) -> None:
        super().__init__(ENDLESS, first.layout)
        traits = context.upstream[-1]._upstream_traits(context)
        self._first = first
        self._context = context
        self._start = start
        self._recent = Recent(4)
        self._times = 1 if first.endless else times
        self.endless = first.endless or times == ENDLESS
        self._varies = bool(traits.reshuffled or traits.random)
        # A new order can change what is packed or deduplicated, and with that a pass's length.
        uneven = self._varies and (traits.uneven or first.layout.remainder == "ragged")
        self._sums: PrefixSums | None = None
        if uneven and not first.endless:
            self._sums = PrefixSums(self._size_of, context.upstream[-1] if self.endless else None)
        self._totals: dict[Any, list[Ints]] = {}

    @property
    def in_first_pass(self) -> int:
        """How many of this plan's items belong to pass 0 of the epoch."""
        return 0 if self._start else self._first.size

    def pass_of(self, item: int) -> tuple[int, Plan, int]:
        """The number and the plan of the pass that holds an item, and which item it is there."""
        number, within = (int(each[0]) for each in self.route(span(item, item + 1)))
        return self._start + number, self.branch(number), within

    def count(self, limit: int) -> int:
        if self.endless:
            return limit if limit and self._first.count(1) else 0
        if self._sums:
            return self._sums.count(limit)
        return min(self._first.count(limit) * self._times, limit) if self._times else 0

    @lazy
    def full_items(self) -> int:
        if self.layout.uniform or (not self._varies and self._first.full_items == self._first.size):
            return self.size
        return min(self._first.full_items, self.size)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        if self._sums:
            return self._sums.find(items)
        return np.divmod(items, max(self._first.count(int(items.max(initial=0)) + 1), 1))

    def branch(self, number: int) -> Plan:
        return self._recent(self._bind, number) if self._varies and number else self._first

    def repeated_rows(self, most: int) -> int | None:
        """The number of rows in each pass, if those are always the same rows, and this few."""
        slices = (plan for plan in ancestry(self._first) if isinstance(plan, Slice))
        if self._varies and any(plan.layout.shuffled_rows for plan in slices):
            return None
        rows = self._first.count(most + 1)
        return rows if rows <= most else None

    def _bind(self, number: int) -> Plan:
        jobs.stop_if_unwanted()
        stages, outside = self._context.upstream, self._context.but(path=self._context.path[:-1])
        return pass_context(outside, len(stages), self._start + number).bind(stages)[-1]

    def labelled(self, work: Work, number: int) -> Work:
        return functools.partial(salted, work, self._start + number)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        if self._first.totals(key, span(0, 1)) is None or self._first.endless:
            return None
        # An item beyond the end of the last pass counts as the end of that pass.
        numbers, within = self.route(np.maximum(items - 1, 0))
        totals: Any = np.zeros((len(items), 2), np.int64)
        for number, at in groups(numbers):
            inside = self.branch(number).totals(key, within[at] + (items[at] > 0))
            totals[at] = self._totals_before(key, number) + inside
        return np.asarray(totals)

    def _totals_before(self, key: Any, number: int) -> Any:
        def of_a_pass(number: int) -> Any:
            plan: Any = self.branch(number)
            return plan.totals(key, span(plan.size, plan.size + 1))[0]

        if not number or not self._varies or not self._leaves_rows_out:
            return of_a_pass(0) * number if number else 0
        known = self._totals.setdefault(key, [np.zeros(2, np.int64)])
        while len(known) <= number:
            known.append(known[-1] + of_a_pass(len(known) - 1))
        return known[number]

    @lazy
    def _leaves_rows_out(self) -> bool:
        """Whether passes may hold other rows, and not only the same ones in another order."""
        plans = ancestry(self._first)
        return any(isinstance(p, Slice) and p.size != p.upstream.size for p in plans)

    def seek_points(self) -> Ints | None:
        cuts = None if self._varies or self.size == ENDLESS else self._first.seek_points()
        times = 1 if self.endless else self._times
        if cuts is None or len(cuts) * times > _MOST_CUTS:
            return None
        return distinct(np.append(np.add.outer(span(0, times) * self._first.size, cuts), 0))

    def dropped(self) -> int:
        if self.size == ENDLESS:
            return 0
        return self._dropped_in(1 if self.endless else self._times)

    def dropped_until(self, items: int) -> int:
        """The rows dropped by a reader that stops here, with the rest of the first pass."""
        passes = int(self.route(span(items - 1, items))[0][0]) + 1 if items else 1
        unused = 0 if self._first.size == ENDLESS else count_rows(self._first, items)
        return self._dropped_in(passes) + unused

    def _dropped_in(self, passes: int) -> int:
        """The rows dropped in the first passes. Without any pass, all rows are."""
        if not passes:
            return self._first.dropped() + count_rows(self._first) % ENDLESS
        if self._varies:
            return sum(self.branch(number).dropped() for number in range(passes))
        return passes * self._first.dropped()

    def inputs(self) -> Sequence[Plan]:
        return [self._first]

    def _size_of(self, number: int, limit: int) -> int | None:
        return self.branch(number).count(limit) if number < self._times else None


def salted(work: Work, number: Ints | int) -> Rows:
    """Gives the copy of a row in each pass its own random seed. `number` is that of the pass."""
    return work().salted(number)
