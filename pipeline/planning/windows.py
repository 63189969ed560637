"""Plans that work through their upstream one window at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.planning.context import Context
from pipeline.planning.facts import CensusPlan
from pipeline.planning.plan import Plan, RowFetcher, Work
from pipeline.planning.plans import Selection, woven
from pipeline.planning.shards import Shards
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, groups, offsets, span
from pipeline.util.memo import lazy

Arrange = Callable[[int, Any], tuple[Ints, Ints]]
"""From a window's number and facts: an entry for each member of a group, in the order of the
groups, and the number of members in each group."""


def window_items(plan: Plan, window: int, number: int) -> Ints:
    """The items of one of the windows that a plan is cut into."""
    return span(number * window, plan.count((number + 1) * window))


class Windowed(Plan):
    """Keeps a window's source rows in memory, so that they can be asked for in any order."""

    def __init__(self, upstream: Plan, window: int, context: Context) -> None:
        super().__init__(upstream)
        self.window, self.key = window, context.path

    @lazy
    def holds_all(self) -> bool:
        """Whether a window spans many passes over sources so small that they are simply held."""
        total = sum(source.size for source in self._sources)
        return total * 2 <= self.window and any(plan.repeats for plan in self.ancestry())

    @lazy
    def _sources(self) -> list[Shards]:
        return [plan for plan in self.ancestry() if isinstance(plan, Shards) and not plan.inputs()]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        numbers = list(groups(positions // (self.window * self.layout.width)))
        parts = [self.upstream.read(positions[at], fetcher.window(self, n)) for n, at in numbers]
        return woven(parts, [at for _, at in numbers])

    def load(self, number: int, fetcher: RowFetcher) -> None:
        """Ask a fetcher for all the source rows of a window. No map runs."""
        if not self.holds_all:
            self.upstream.read(self.positions(window_items(self, self.window, number)), fetcher)
            return
        for source in self._sources:
            if source.size:
                fetcher.fetch(source, span(0, source.size))

    def before(self, items: Ints) -> None:
        return None


class Groups:
    """Each window's rows in groups, such as batches or packs, numbered across the windows."""

    def __init__(self, census: CensusPlan, window: int, arrange: Arrange, context: Context) -> None:
        self._census, self._window, self._arrange = census, window, arrange
        self._recent = context.recent("groups", 24)
        self._sizes: dict[int, Ints] = {}
        self._sums = PrefixSums(self._count, census.stage if census.endless else None, exact=True)

    def count(self, limit: int) -> int:
        """The number of groups, or `limit` if there are that many."""
        if self._census.endless:
            return limit if limit and self._census.count(1) else 0
        if limit == ENDLESS and not self._sums.finished:
            _ = self._census.size  # earlier stages' facts come first
            self._census.about_to_count_all()
        return self._sums.count(limit)

    def sizes(self, numbers: Ints) -> Ints:
        """The number of members in each of these groups."""
        windows, within = self._sums.find(numbers)
        sizes = np.empty_like(numbers)
        for window, at in groups(windows):
            sizes[at] = self._sizes[window][within[at]]
        return sizes

    def members(self, numbers: Ints, slots: Ints) -> tuple[Ints, Ints]:
        """For one slot of each group: the first row of its window, and the entry in that slot."""
        windows, within = self._sums.find(numbers)
        parts = [(self._recent(self._arranged, window), at) for window, at in groups(windows)]
        entries = np.empty((len(numbers), *parts[0][0][0].shape[1:]), dtype=np.int64)
        for (arranged, bounds), at in parts:
            entries[at] = arranged[bounds[within[at]] + slots[at]]
        return windows * self._window, entries

    def starts(self) -> Ints:
        """The first group of each window, then the total."""
        self.count(ENDLESS)
        return self._sums.bounds

    def _arranged(self, number: int) -> tuple[Ints, Ints]:
        facts = self._census.values(window_items(self._census, self._window, number))
        entries, sizes = self._arrange(number, facts)
        return entries, offsets(sizes)

    def _count(self, number: int, limit: int) -> int | None:
        rows = window_items(self._census, self._window, number)
        if not len(rows):
            return None
        census = self._census
        if limit == ENDLESS and not census.is_stored() and len(census.known(rows)) < len(rows):
            census.complete()
        self._sizes[number] = np.diff(self._recent(self._arranged, number)[1])
        return len(self._sizes[number])


class Regrouped(Selection):
    """Batches whose rows are chosen, window by window, from facts about them."""

    def __init__(
        self, census: CensusPlan, window: int, arrange: Arrange, context: Context, **layout: Any
    ) -> None:
        super().__init__(Windowed(census, window, context))
        self._groups = Groups(census, window, arrange, context)
        self.layout, self.most = census.layout.but(**layout), ENDLESS

    def count(self, limit: int) -> int:
        return self._groups.count(limit)

    @lazy
    def full(self) -> int:
        return self.size if self.layout.uniform else 0

    @lazy
    def lost(self) -> int:
        return 0 if self.size == ENDLESS else self.upstream.size - self.rows()

    def sizes(self, items: Ints) -> Ints:
        return self._groups.sizes(items)

    def locate(self, positions: Ints) -> Ints:
        first, row = self._groups.members(*np.divmod(positions, self.layout.width))
        return first + row
