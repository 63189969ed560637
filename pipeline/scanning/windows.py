"""Plans that work through their upstream one window at a time."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, RowFetcher, Work, ancestry, row_positions
from pipeline.planning.plans import woven
from pipeline.scanning.shards import Shards
from pipeline.util.integers import Ints, groups, span
from pipeline.util.memo import lazy


def window_items(plan: Plan, window: int, number: int) -> Ints:
    """The items of one of the windows that a plan is cut into."""
    return span(number * window, plan.count((number + 1) * window))


class Windowed(Plan):
    """Keeps a window's source rows in memory, so that they can be asked for in any order.

    `carried` gives, for a window's number, the rows of earlier windows that it holds as well.
    """

    def __init__(
        self,
        upstream: Plan,
        window: int,
        context: Context,
        carried: Callable[[int], Ints] = lambda number: span(0, 0),
    ) -> None:
        super().__init__(upstream)
        self.window, self.key, self._streams = window, context.path, context.streams
        self.carried = carried

    @lazy
    def holds_all(self) -> bool:
        """Whether the sources are so small that they are held once, for many passes or streams."""
        if any(source.layout.lazy_files for source in self._sources):
            return False
        total = sum(source.size for source in self._sources)
        if self._streams > 1 and total <= self.window:
            return True
        return total * 2 <= self.window and any(plan.repeats for plan in ancestry(self))

    @lazy
    def _sources(self) -> list[Shards]:
        plans = dict.fromkeys(ancestry(self))
        return [plan for plan in plans if isinstance(plan, Shards) and not plan.inputs()]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        return self.read_in(positions // (self.window * self.layout.width), positions, fetcher)

    def read_in(self, windows: Ints, positions: Ints, fetcher: RowFetcher) -> Work:
        """`read`, given the number of the window that holds each row."""
        numbers = list(groups(windows))
        parts = [self.upstream.read(positions[at], fetcher.window(self, n)) for n, at in numbers]
        return woven(parts, [at for _, at in numbers])

    def load(self, number: int, fetcher: RowFetcher) -> None:
        """Ask a fetcher for the source rows of a window's own items. No map runs."""
        if not self.holds_all:
            self.upstream.read(
                row_positions(self, window_items(self, self.window, number)), fetcher
            )
            return
        for source in self._sources:
            if source.size:
                fetcher.fetch(source, span(0, source.size))

    def outputs_before(self, items: Ints) -> None:
        return None
