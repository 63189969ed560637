"""Plans that work through their upstream one window at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.facts import CensusPlan
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Selection
from pipeline.planning.scan import RowFetcher
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, ceil_div, find, groups, offsets, span


def window_items(plan: Plan, window: int, number: int) -> Ints:
    """The items of one of the windows that a plan is cut into."""
    return span(number * window, min((number + 1) * window, plan.size))


class Windowed(Plan):
    """Keeps a window's source rows in memory, so that they can be asked for in any order."""

    def __init__(self, upstream: Plan, window: int, context: Context) -> None:
        super().__init__(upstream)
        self.window, self.key = window, context.path

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        numbers = list(groups(positions // (self.window * self.layout.width)))
        work = [self.upstream.read(positions[at], fetcher.window(self, n)) for n, at in numbers]
        places = [at for _, at in numbers]
        return lambda: Rows.merge([make() for make in work], places)

    def load(self, number: int, fetcher: RowFetcher) -> None:
        """Ask a fetcher for all the source rows of a window. No map runs."""
        self.upstream.read(self.positions(window_items(self, self.window, number)), fetcher)

    def before(self, items: Ints) -> None:
        return None


class RowCounts:
    """Running totals of a count per row, such as its tokens, or 1 if a filter keeps it."""

    _WINDOW = 16_384

    def __init__(self, counted: CensusPlan, context: Context) -> None:
        self._counted = counted
        self._recent = context.recent("counts", 48)  # three windows for each lane of a shuffle
        self.empty_rows = 0
        self._sums = PrefixSums(self._count, ceil_div(counted.size, self._WINDOW), counted.stage)
        self.total = self._sums.total

    def find(self, units: Ints) -> tuple[Ints, Ints]:
        """The row that holds each unit, and which of that row's units it is."""
        numbers, within = self._sums.find(units)
        rows, ordinals = np.empty_like(units), np.empty_like(units)
        for number, at in groups(numbers):
            row, ordinals[at] = find(self._recent(self._bounds, number), within[at])
            rows[at] = row + number * self._WINDOW
        return rows, ordinals

    def before(self, rows: Ints) -> Ints:
        """The total of the counts before each row."""
        totals = np.empty_like(rows)
        for number, at in groups(np.maximum(rows - 1, 0) // self._WINDOW):
            within = self._recent(self._bounds, number)[rows[at] - number * self._WINDOW]
            totals[at] = self._sums.start(number) + within
        return totals

    def counts(self, rows: Ints) -> Ints:
        """The count of each row."""
        return np.asarray(self._counted.values(rows), dtype=np.int64)

    def _bounds(self, number: int) -> Ints:
        return offsets(self.counts(window_items(self._counted, self._WINDOW, number)))

    def _count(self, number: int) -> int:
        counts = self.counts(window_items(self._counted, self._WINDOW, number))
        self.empty_rows += len(counts) - int(np.count_nonzero(counts))
        return int(counts.sum())


class Groups:
    """Each window's rows in groups, such as batches or packs, numbered across the windows.

    `arrange` gets a window's number and facts. It returns an array with an entry per member, in
    the order of the groups, and the number of members in each group.
    """

    def __init__(
        self,
        census: CensusPlan,
        window: int,
        arrange: Callable[[int, Any], tuple[Ints, Ints]],
        context: Context,
    ) -> None:
        self._census, self._window, self._arrange = census, window, arrange
        self._recent = context.recent("groups", 24)
        self._sizes: dict[int, Ints] = {}
        self._windows = ceil_div(census.size, window)
        self._sums = PrefixSums(self._count, self._windows, census.stage)
        self.total = self._sums.total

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
        return np.array([self._sums.start(window) for window in range(self._windows + 1)])

    def _arranged(self, number: int) -> tuple[Ints, Ints]:
        facts = self._census.values(window_items(self._census, self._window, number))
        entries, sizes = self._arrange(number, facts)
        return entries, offsets(sizes)

    def _count(self, number: int) -> int:
        self._sizes[number] = np.diff(self._recent(self._arranged, number)[1])
        return len(self._sizes[number])


class Regrouped(Selection):
    """Batches whose rows are chosen, window by window, from facts about them."""

    def __init__(
        self,
        census: CensusPlan,
        window: int,
        arrange: Callable[[int, Any], tuple[Ints, Ints]],
        context: Context,
        **layout: Any,
    ) -> None:
        self._groups = Groups(census, window, arrange, context)
        super().__init__(Windowed(census, window, context), self._groups.total)
        self.layout = census.layout.but(**layout)
        self.full = self.size if self.layout.remainder == "drop" else 0
        self.lost = 0 if self.size == ENDLESS else census.size - self.rows()

    def sizes(self, items: Ints) -> Ints:
        return self._groups.sizes(items)

    def locate(self, positions: Ints) -> Ints:
        first, row = self._groups.members(*np.divmod(positions, self.layout.width))
        return first + row
