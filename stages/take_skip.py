"""The first items, or all but those."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pipeline.planning import nodes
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

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def select(self, size: int, epoch: int) -> range:
        return range(min(self.n, size))

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Slice(stop=min(self.n, ENDLESS - 1), takes_collated=True),)

    def _traits(self, upstream: Traits) -> Traits:
        return _as_a_side(self, upstream).but(endless=None, counted=None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, self, context)


@dataclasses.dataclass(frozen=True, repr=False)
class Skip(Stage):
    """All but the first `n` rows, or batches after `Batch`. After the split it counts per rank."""

    n: int

    def __post_init__(self) -> None:
        self._require_count("n", least=0)

    def select(self, size: int, epoch: int) -> range:
        return range(self.n, size)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Slice(start=self.n),)

    def _traits(self, upstream: Traits) -> Traits:
        if unstated := [s for s in upstream.reshuffled if getattr(s, "reshuffle", True) is None]:
            raise ValueError(
                f"{self} after {unstated[-1]} would skip other rows in each epoch, "
                "so a hold-out set would leak. Use Shuffle(reshuffle=False) before Skip and "
                "another Shuffle after it, or state reshuffle=True if that is meant."
            )
        return _as_a_side(self, upstream)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Part(upstream, self, context)


def _as_a_side(stage: Take | Skip, upstream: Traits) -> Traits:
    """The traits after a stage that may be one side of a hold-out. Raises if that would leak."""
    if not upstream.split or upstream.updating:
        return upstream
    is_whole = upstream.split.world_size == 1
    if upstream.fixed and not (upstream.batched or upstream.endless or is_whole):
        raise ValueError(
            f"{stage} after {upstream.split} would choose other rows of {upstream.fixed} on each "
            f"world size, so a hold-out would leak. Put {type(stage).__name__} before SplitByNode. "
            "In a job of one process, SplitByNode(0, 1) gives the rows that it gave here."
        )
    return upstream.but(per_rank=stage)


class _Part(Slice):
    """The run that a stage selects. It is asked as if there were no end, so nothing is counted."""

    def __init__(self, upstream: Plan, stage: Take | Skip, context: Context) -> None:
        run = stage.select(ENDLESS, context.epoch)
        super().__init__(upstream, run.start, run.stop)
        self.order_key = {"skipped": run.start, "until": run.stop}
        traits = stage._upstream_traits(context)
        is_side = traits.fixed or (run.start and not traits.shuffled)
        if upstream.layout.moving and is_side and not upstream.layout.batched:
            raise ValueError(
                f"{stage} would choose other rows after the table's next commit, so a hold-out "
                f"would leak. State {upstream.layout.moving} in its source, or use Holdout."
            )
        if upstream.layout.unsteady and not upstream.layout.batched:
            raise ValueError(
                f"{stage} follows a fixed Shuffle, so the two sides of a hold-out could overlap: "
                f"the order depends on the columns that are read, since {upstream.layout.unsteady}."
            )

    @lazy
    def dropped_here(self) -> int:
        return 0 if self.upstream.size == ENDLESS else count_rows(self.upstream) - count_rows(self)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return self.upstream.at_sources(fact.but(part=fact.part or self))

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "skipped" if self.bounds[0] else "not taken"} if self.dropped_here else {}
