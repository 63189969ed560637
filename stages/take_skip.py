"""The first items, or all but those."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pipeline.planning.context import Context
from pipeline.planning.facts import Fact
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Slice
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS


@dataclasses.dataclass(frozen=True, repr=False)
class Take(Stage):
    """The first `n` rows, or batches after `Batch`. After the split it counts on each rank.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(3)))
    >>> len(rows | Take(2)), len(rows | Take(9))
    (2, 3)
    """

    n: int

    _follows_collate = True
    _counts_per_rank = True

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(endless=None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, 0, self.n)


@dataclasses.dataclass(frozen=True, repr=False)
class Skip(Stage):
    """All but the first `n` rows, or batches after `Batch`. After the split it counts on each rank.

    With `Shuffle(reshuffle=False)` before them, `Take(n)` and `Skip(n)` make a hold-out split.
    """

    n: int

    _counts_per_rank = True

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.implicit_reshuffle:
            raise ValueError(
                f"{self} after {upstream.implicit_reshuffle} would skip other rows in each epoch, "
                "so a hold-out set would leak. Use Shuffle(reshuffle=False) before Skip and "
                "another Shuffle after it, or state reshuffle=True if that is meant."
            )
        return upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, self.n, ENDLESS)


class _Part(Slice):
    def __init__(self, upstream: Plan, start: int, stop: int) -> None:
        super().__init__(upstream, start, stop)
        self.order_key = [start, stop]
        self.lost = 0 if upstream.size == ENDLESS else upstream.rows() - self.rows()

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        return self.upstream.take_census(fact, min(self.start + min(stop, self.size), ENDLESS))

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "skipped" if self.start else "not taken"} if self.lost else {}
