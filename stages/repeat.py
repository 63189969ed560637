"""Going through the rows again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Junction, Slice
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, distinct, groups, span
from pipeline.util.memo import Recent, lazy

_MOST_CUTS = 2**22


@dataclasses.dataclass(frozen=True, repr=False)
class Repeat(Stage):
    """The upstream `times` over, or without end. A `Shuffle` upstream gives each pass a new order.

    >>> from stages import Batch, FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(3)))
    >>> [batch["x"] for batch in rows | Repeat(2) | Batch(4)]
    [[0, 1, 2, 0], [1, 2]]
    """

    times: int | None = None

    _counts_per_rank = True
    _is_rowwise = False

    def __post_init__(self) -> None:
        self._require_count("times", least=0, optional=True)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.endless:
            raise ValueError(
                f"{self} cannot follow {upstream.endless}, which never ends. Remove one."
            )
        if self.times is None:
            upstream = upstream.but(endless=self, counted=None)
        return upstream.but(multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        plan = Passes(upstream, ENDLESS if self.times is None else self.times, context)
        plan.order_key = {"times": self.times}
        return plan


class Passes(Junction):
    """The stages in `context.upstream`, over and over. `first` is the plan of the first pass."""

    repeats = True

    def __init__(self, first: Plan, times: int, context: Context) -> None:
        super().__init__(ENDLESS, first.layout)
        traits = context.once("pass traits", lambda: Traits.of(context.upstream))
        self._first, self._context, self._recent = first, context, Recent(4)
        self._times, self.endless = 1 if first.endless else times, first.endless or times == ENDLESS
        self._varies = bool(traits.reshuffled or traits.random)
        # A new order can change what is packed or deduplicated, and with that a pass's length.
        uneven = self._varies and (traits.uneven or first.layout.remainder == "ragged")
        searcher = context.upstream[-1] if self.endless else None
        self._sums = PrefixSums(self._size_of, searcher) if uneven and not first.endless else None
        self._totals: dict[Any, list[Ints]] = {}

    def count(self, limit: int) -> int:
        if self.endless:
            return limit if limit and self._first.count(1) else 0
        if self._sums:
            return self._sums.count(limit)
        return min(self._first.count(limit) * self._times, limit) if self._times else 0

    @lazy
    def full(self) -> int:
        if self.layout.uniform or (not self._varies and self._first.full == self._first.size):
            return self.size
        return min(self._first.full, self.size)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        if self._sums:
            return self._sums.find(items)
        return np.divmod(items, max(self._first.count(int(items.max(initial=0)) + 1), 1))

    def branch(self, number: int) -> Plan:
        varied = self._varies and number
        return self._recent(self._context.another_pass, number) if varied else self._first

    def labelled(self, work: Work, number: int) -> Work:
        return functools.partial(_salted, work, number)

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
        plans = self._first.ancestry()
        return any(isinstance(p, Slice) and p.size != p.upstream.size for p in plans)

    def cuts(self) -> Ints | None:
        cuts = None if self._varies or self.size == ENDLESS else self._first.cuts()
        times = 1 if self.endless else self._times
        if cuts is None or len(cuts) * times > _MOST_CUTS:
            return None
        return distinct(np.append(np.add.outer(span(0, times) * self._first.size, cuts), 0))

    def dropped(self) -> int:
        if self.size == ENDLESS:
            return 0
        return self.dropped_in(1 if self.endless else self._times)

    def dropped_in(self, passes: int) -> int:
        """The rows dropped in the first passes. Without any pass, all rows are."""
        if not passes:
            return self._first.dropped() + self._first.rows() % ENDLESS
        if self._varies:
            return sum(self.branch(number).dropped() for number in range(passes))
        return passes * self._first.dropped()

    def inputs(self) -> Sequence[Plan]:
        return [self._first]

    def _size_of(self, number: int, limit: int) -> int | None:
        return self.branch(number).count(limit) if number < self._times else None


def _salted(work: Work, number: int) -> Rows:
    return work().salted(number)
