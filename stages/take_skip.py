"""The first items, or all but those."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

from pipeline.planning.context import Context
from pipeline.planning.plan import Fact, Plan, SourceFact, count_rows
from pipeline.planning.plans import Slice
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS
from pipeline.util.memo import lazy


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
    _limits = True
    _counts_per_rank = True

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def select(self, size: int, epoch: int) -> range:
        return range(min(self.n, size))

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(endless=None, counted=None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, self, context)


@dataclasses.dataclass(frozen=True, repr=False)
class Skip(Stage):
    """All but the first `n` rows, or batches after `Batch`. After the split it counts per rank."""

    n: int

    _counts_per_rank = True

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def select(self, size: int, epoch: int) -> range:
        return range(self.n, size)

    def _traits(self, upstream: Traits) -> Traits:
        if unstated := [s for s in upstream.reshuffled if getattr(s, "reshuffle", True) is None]:
            raise ValueError(
                f"{self} after {unstated[-1]} would skip other rows in each epoch, "
                "so a hold-out set would leak. Use Shuffle(reshuffle=False) before Skip and "
                "another Shuffle after it, or state reshuffle=True if that is meant."
            )
        return upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, self, context)


class _Part(Slice):
    """The run that a stage selects. It is asked as if there were no end, so nothing is counted."""

    def __init__(self, upstream: Plan, stage: Take | Skip, context: Context) -> None:
        run = stage.select(ENDLESS, context.epoch)
        super().__init__(upstream, run.start, run.stop)
        self.order_key = {"skipped": run.start, "until": run.stop}
        if context.virtual_ranks > 1 and upstream.layout.split:
            name = type(stage).__name__
            instead = "after GlobalBatch to count updates, or " * stage._limits
            message = (
                f"{stage} counts for each of the {context.virtual_ranks} virtual ranks. Put "
                f"{name} {instead}before SplitByNode to count rows over all of them."
            )
            context.once("warned", lambda: warnings.warn(message, stacklevel=1))
        if upstream.layout.window_varies and not upstream.layout.batched:
            warnings.warn(
                f"{stage} follows a fixed Shuffle whose default window depends on the columns that "
                "are read. A hold-out set leaks if its two sides read other columns. Give Shuffle "
                "a window, or use Holdout.",
                stacklevel=1,
            )

    @lazy
    def dropped_here(self) -> int:
        return 0 if self.upstream.size == ENDLESS else count_rows(self.upstream) - count_rows(self)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return self.upstream.at_sources(fact.but(part=fact.part or self))

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "skipped" if self.bounds[0] else "not taken"} if self.dropped_here else {}
