"""Putting each window's rows into groups, such as batches or packs, by facts about them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pipeline.census.facts import CensusPlan
from pipeline.planning.context import Context
from pipeline.planning.plan import RowFetcher, Work, count_rows
from pipeline.planning.plans import Selection, with_salted_copies
from pipeline.scanning.windows import Windowed, window_items
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, distinct, groups, offsets, span
from pipeline.util.memo import lazy

Arrange = Callable[[int, Any], tuple[Ints, Ints]]
"""From a window's number and facts: an entry for each member of a group, in the order of the
groups, and the number of members in each group."""


Carry = Callable[[int, Any], tuple[Ints, Ints, Ints]]
"""An `Arrange` that also gives the places of the rows which are to wait for the next window."""


class Groups:
    """Each window's rows in groups, such as batches or packs, numbered across the windows."""

    def __init__(
        self,
        census: CensusPlan,
        window: int,
        arrange: Arrange,
        context: Context,
        carry: Carry | None = None,
    ) -> None:
        """With `carry`, only the last window goes through `arrange`."""
        self._census, self._window = census, window
        self._arrange, self._carry = arrange, carry
        self._carried: dict[int, Ints] = {}
        self._recent = context.recent("groups", 24)
        self._sizes: dict[int, Ints] = {}
        self.repeats: dict[int, int] = {}  # in each window, the members that are further copies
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

    def windows(self, numbers: Ints) -> Ints:
        """The window that each of these groups is in."""
        return self._sums.find(numbers)[0]

    def starts(self) -> Ints:
        """The first group of each window, then the total."""
        self.count(ENDLESS)
        return self._sums.bounds

    def carried_into(self, number: int) -> Ints:
        """The rows that earlier windows have left to one which has been counted."""
        return self._carried.get(number, span(0, 0))

    def _arranged(self, number: int) -> tuple[Ints, Ints]:
        census, first = self._census, number * self._window
        rows = window_items(census, self._window, number)
        if self._carry is None:
            entries, sizes = self._arrange(number, census.values(rows))
            return entries, offsets(sizes)
        rows, end = np.append(self.carried_into(number), rows), first + self._window
        if census.count(end + 1) > end:
            entries, sizes, waiting = self._carry(number, census.values(rows))
            self._carried[number + 1] = rows[waiting]
        else:
            entries, sizes = self._arrange(number, census.values(rows))
        return rows[entries] - first, offsets(sizes)

    def _count(self, number: int, limit: int) -> int | None:
        rows = window_items(self._census, self._window, number)
        if not len(rows):
            return None
        census = self._census
        if limit == ENDLESS and not census.is_stored() and len(census.known(rows)) < len(rows):
            census.complete()
        entries, bounds = self._recent(self._arranged, number)
        self._sizes[number] = np.diff(bounds)
        if entries.ndim == 1:
            self.repeats[number] = len(entries) - len(distinct(entries))
        return len(self._sizes[number])


class Regrouped(Selection):
    """Batches whose rows are chosen, window by window, from facts about them."""

    def __init__(
        self,
        census: CensusPlan,
        window: int,
        arrange: Arrange,
        context: Context,
        carry: Carry | None = None,
        **layout: Any,
    ) -> None:
        self._groups = Groups(census, window, arrange, context, carry)
        self._windowed = Windowed(census, window, context, self._groups.carried_into)
        super().__init__(self._windowed)
        self.layout, self.size_bound = census.layout.but(**layout), ENDLESS

    def count(self, limit: int) -> int:
        return self._groups.count(limit)

    @lazy
    def full_items(self) -> int:
        return self.size if self.layout.uniform else 0

    @lazy
    def dropped_here(self) -> int:
        if self.size == ENDLESS:
            return 0
        return self.upstream.size - count_rows(self) + sum(self._groups.repeats.values())

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        windows = self._groups.windows(positions // self.layout.width)
        work = self._windowed.read_in(windows, self.locate(positions), fetcher)
        repeating = [n for n in distinct(windows).tolist() if self._groups.repeats[n]]
        if not repeating:
            return work
        return partial(with_salted_copies, work, np.isin(windows, repeating), positions)

    def sizes(self, items: Ints) -> Ints:
        return self._groups.sizes(items)

    def locate(self, positions: Ints) -> Ints:
        first, row = self._groups.members(*np.divmod(positions, self.layout.width))
        return first + row
