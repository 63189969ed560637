"""One rank's part of a stream: every so many items, or a run of them."""

from __future__ import annotations

from pipeline.planning.plan import Plan
from pipeline.planning.plans import Selection, Slice
from pipeline.util.integers import ENDLESS, span
from pipeline.util.memo import lazy


class Share(Selection):
    """One rank's part of the upstream."""

    rank: int

    def dropped(self) -> int:
        return 0 if self.rank else super().dropped()  # rank 0 counts those before the split


class EveryNth(Share, Slice):
    """Every `world_size`-th item."""

    def __init__(self, upstream: Plan, rank: int, world_size: int) -> None:
        super().__init__(upstream, rank, ENDLESS, world_size)
        self.rank = rank


class EqualRun(Share, Slice):
    """One rank's contiguous part. The ranks' runs differ by at most one item."""

    def __init__(self, upstream: Plan, rank: int, world_size: int) -> None:
        super().__init__(upstream, 0)
        self.rank, self._world_size = rank, world_size

    @lazy
    def bounds(self) -> tuple[int, int]:
        self._before_counting()
        return self._start(self.rank), self._start(self.rank + 1)

    def _before_counting(self) -> None:
        """Called once, just before the upstream's size is needed."""

    def _start(self, rank: int) -> int:
        """The first ranks take what is left over. A short last batch stays in the last step."""
        plan = self.upstream
        length, longer = divmod(plan.size, self._world_size)
        if length and longer and rank < self._world_size:
            is_short = plan.sizes(span(plan.size - 1, plan.size))[0] < plan.layout.width
            longer -= bool(is_short)
        return rank * length + min(rank, longer)
