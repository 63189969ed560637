"""The sizes of a run's updates."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pipeline.util.integers import Ints, capped, find, offsets


class Ramp:
    """How many items each update takes of a virtual rank's stream.

    `each` has that number by the update at which it begins. Updates are counted from `first`, and
    that one begins at item `skipped`.

    >>> ramp = Ramp({0: 2, 3: 4}, first=1, skipped=2)
    >>> ramp.before(np.arange(4)).tolist(), ramp.whole_updates(11)
    ([2, 4, 6, 10], 3)
    """

    def __init__(self, each: Mapping[int, int], first: int = 0, skipped: int = 0) -> None:
        ahead = {max(start - first, 0): count for start, count in sorted(each.items())}
        self._starts, self.counts = np.array(list(ahead)), np.array(list(ahead.values()))
        self._before = skipped + offsets(np.diff(self._starts) * self.counts[:-1])

    def each(self, updates: Ints) -> Ints:
        """The number of items in each of these updates."""
        return self.counts[find(self._starts, updates)[0]]

    def before(self, updates: Ints) -> Ints:
        """The number of items before each of these updates."""
        stretch, within = find(self._starts, updates)
        return np.asarray(self._before[stretch] + within * self.counts[stretch])

    def items_in(self, updates: int) -> int:
        """`before` for one update, however late that is."""
        stretch = int(np.searchsorted(self._starts, updates, side="right")) - 1
        within = updates - int(self._starts[stretch])
        return capped(int(self._before[stretch]) + within * int(self.counts[stretch]))

    def whole_updates(self, items: int) -> int:
        """How many updates a stream of so many items fills. -1 if it ends before the first."""
        stretch = int(np.searchsorted(self._before, items, side="right")) - 1
        if stretch < 0:
            return -1
        return int(self._starts[stretch] + (items - self._before[stretch]) // self.counts[stretch])
