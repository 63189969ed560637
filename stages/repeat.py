"""Going through the rows again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Junction
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, distinct, span
from pipeline.util.memo import Recent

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

    def __post_init__(self) -> None:
        self._require_count("times", least=0, optional=True)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.endless:
            raise ValueError(
                f"{self} cannot follow {upstream.endless}, which never ends. Remove one."
            )
        return upstream.but(endless=self if self.times is None else None, multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        plan = Passes(upstream, ENDLESS if self.times is None else self.times, context)
        plan.order_key = [self.times]
        return plan


class Passes(Junction):
    """The stages in `context.upstream`, over and over. `first` is the plan of the first pass."""

    def __init__(self, first: Plan, times: int, context: Context) -> None:
        traits = Traits.of(context.upstream)
        self._first, self._context, self._recent = first, context, Recent(4)
        self._varies = bool(traits.reshuffled or traits.random)
        self._times = 1 if times == ENDLESS and first.size in (0, ENDLESS) else times
        # A new order can change what is packed or deduplicated, and with that a pass's length.
        self._sums = None
        if self._varies and first.size != ENDLESS:
            self._sums = PrefixSums(self._size_of, self._times, context.upstream[-1])
        size = self._sums.total if self._sums else min(first.size * self._times, ENDLESS)
        super().__init__(size, first.layout)
        may_be_short = first.layout.remainder not in (None, "drop")
        if may_be_short and (self._varies or first.full < first.size):
            self.full = min(first.full, size)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        if self._sums:
            return self._sums.find(items)
        return np.divmod(items, max(self._first.size, 1))

    def branch(self, number: int) -> Plan:
        varied = self._varies and number
        return self._recent(self._context.another_pass, number) if varied else self._first

    def label(self, rows: Rows, number: int) -> Rows:
        return rows.salted(number)

    def cuts(self) -> Ints | None:
        cuts = None if self._varies or self.size == ENDLESS else self._first.cuts()
        if cuts is None or len(cuts) * self._times > _MOST_CUTS:
            return None
        return distinct(np.append(np.add.outer(span(0, self._times) * self._first.size, cuts), 0))

    def dropped(self) -> int:
        return 0 if self.size == ENDLESS else self.dropped_in(self._times)

    def dropped_in(self, passes: int) -> int:
        """The rows dropped in the first passes. Without any pass, all rows are."""
        if not passes:
            return self._first.dropped() + self._first.rows() % ENDLESS
        if self._varies:
            return sum(self.branch(number).dropped() for number in range(passes))
        return passes * self._first.dropped()

    def inputs(self) -> Sequence[Plan]:
        return [self._first]

    def _size_of(self, number: int) -> int:
        return self.branch(number).size
