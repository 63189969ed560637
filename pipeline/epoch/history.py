"""What the steps so far have held, worked out from the plans without reading a row again."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from pipeline.epoch.schedule import Schedule
from pipeline.planning.origins import Origins
from pipeline.util.integers import Ints, span

Tally = collections.Counter[tuple[str | None, str]]
"""The `"rows"` and the `"tokens"` of each source."""

_TRACED_ROWS = 2**15  # at a time


def tally(schedule: Schedule, start: int, stop: int) -> Tally:
    """The source rows that begin in some of one rank's steps, and the tokens in its packs."""
    counts = Tally()
    for _, origins in _traced(schedule, start, stop):
        is_piece = origins.start != None  # noqa: E711 (it compares each element)
        starts, stops = (np.where(is_piece, each, 0).astype(np.int64) for each in origins[-2:])
        for source in dict.fromkeys(origins.source.tolist()):
            own = origins.source == source
            counts[source, "rows"] += int(np.count_nonzero(starts[own] == 0))
            counts[source, "tokens"] += int((stops - starts)[own].sum())
    return counts


def steps_with(schedule: Schedule, stop: int, index: int, source: str | None) -> set[int]:
    """Which of one rank's first steps have a source row, or a piece of it."""
    found: set[int] = set()
    for steps, origins in _traced(schedule, 0, stop):
        lines = np.flatnonzero(origins.index == index)
        found.update(steps[origins.at[lines[origins.source[lines] == source]]].tolist())
    return found


def _traced(schedule: Schedule, start: int, stop: int) -> Iterator[tuple[Ints, Origins]]:
    """For a few steps at a time: the step of each real row, and those rows' origins."""
    stride = schedule.layout.items_in(_TRACED_ROWS)
    for first in range(start, stop, stride):
        batches = schedule.batches(span(first, min(first + stride, stop)))
        if len(positions := batches.positions(schedule.layout.width)):
            yield np.repeat(batches.steps, batches.real), schedule.plan.trace(positions)
