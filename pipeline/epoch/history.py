"""What the steps so far have held, worked out from the plans without reading a row again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.epoch.schedule import Schedule
from pipeline.planning.layout import Layout
from pipeline.planning.origins import SourceRow, Tally
from pipeline.planning.plan import Plan, in_parts
from pipeline.util.distributed import Team
from pipeline.util.integers import span


class Tallies:
    """Counts what a run's steps have held. Steering changes no past step, so it only counts on."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[int, Tally]] = {}  # by epoch and virtual rank

    def seen(self, epochs: Sequence[tuple[Schedule, int]], team: Team) -> dict[str | None, Any]:
        """`Loader.seen`, given each epoch's schedule and the steps that were taken of it."""
        own = Tally()
        for schedule, steps in epochs:
            context = schedule.context
            is_alone = team.size < context.world_size  # then it counts for the other ranks too
            for number, (plan, items) in _streams(schedule, steps, is_alone).items():
                own += plan.tally(items) or self._traced(schedule, number, plan, items)
        by_rank = dict(team.share((context.rank, own)))  # tensor-parallel ranks are alike
        total = sum(by_rank.values(), Tally())
        return {
            name: {
                "rows": total[name, "rows"],
                "tokens": total[name, "tokens"] if schedule.traits.packed else None,
                "passes": _passes(total, name, layout),
            }
            for name, layout in schedule.sources.items()
        }

    def _traced(self, schedule: Schedule, stream: int, plan: Plan, stop: int) -> Tally:
        key = schedule.context.epoch, stream
        counted, known = self._known.get(key, (0, Tally()))
        if counted > (stop := plan.count(stop)):  # the run has gone back
            counted, known = 0, Tally()
        self._known[key] = stop, known + traced_tally(plan, counted, stop, schedule.sources)
        return self._known[key][1]


def _passes(total: Tally, name: str | None, layout: Layout) -> float:
    if layout.lazy_files:
        return total[name, "share"]
    return total[name, "rows"] / max(layout.source_rows, 1)


def _streams(schedule: Schedule, steps: int, is_alone: bool) -> dict[int, tuple[Plan, int]]:
    """The streams that this rank counts, by their numbers, with the items that some steps took."""
    assert schedule.updates is not None
    virtual = schedule.updates.virtual
    rank = schedule.context.rank
    items = schedule.updates.ramp.items_in(steps)
    if virtual.share_a_stream:
        if rank and not is_alone:
            return {}
        return {0: (virtual.undivided[-1], items * virtual.count)}
    numbers = set(range(virtual.count) if is_alone else virtual.read_by(rank))
    if rank and not is_alone:  # of several ranks that read one stream, the first counts it
        numbers -= set(virtual.read_by(rank - 1))
    return {n: (virtual.plan(n), items) for n in sorted(numbers)}


def traced_tally(plan: Plan, start: int, stop: int, sources: Mapping[str | None, Layout]) -> Tally:
    """What a run of a plan's items holds. A lazy source also gets the `"share"` of its bytes."""
    counts: Any = Tally()
    for origins in map(plan.trace, in_parts(plan, span(start, stop))):
        is_piece = origins.start != None  # noqa: E711 (it compares each element)
        starts = np.where(is_piece, origins.start, 0).astype(np.int64)
        stops = np.where(is_piece, origins.stop, 0).astype(np.int64)
        for source in dict.fromkeys(origins.source.tolist()):
            own = origins.source == source
            counts[source, "rows"] += int(np.count_nonzero(starts[own] == 0))
            counts[source, "tokens"] += int((stops - starts)[own].sum())
            if files := sources[source].lazy_files:
                counts[source, "share"] += files.share_of(origins.index[own & (starts == 0)])
    return Tally(counts)


def steps_with(schedule: Schedule, stop: int, row: SourceRow) -> list[int]:
    """Which of the first updates have a source row, or a piece of it, on any rank."""
    updates = schedule.updates
    assert updates is not None
    ramp, found = updates.ramp, set[int]()
    for plan in map(updates.virtual.plan, range(updates.virtual.count)):
        items = plan.holding(row, ramp.items_in(stop)) // plan.layout.width
        found.update(map(ramp.whole_updates, items.tolist()))
    return sorted(found)
