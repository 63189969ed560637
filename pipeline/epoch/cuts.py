"""From a change at some step, to a cut at some item of the plan that has to make it.

Going upstream from the steps, each stage whose first items are simply its upstream's first items
turns the one number into the other. In `rows | Shuffle() | Batch(4) | GlobalBatch(2)` on one
virtual rank, step 5 is batch 10, and so row 40 of the shuffle. That has an order of its own, so the
way ends there, and its plan gets the cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.planning.context import Context
from pipeline.planning.steering import Cut
from pipeline.stage.base import Batching, Split, Stage
from pipeline.stage.traits import Traits

Cuts = dict[Any, list[Cut]]
"""Cuts by the path of their stage."""


def placed(stages: Sequence[Stage], cuts: Sequence[Cut], context: Context) -> Cuts:
    """The cuts of each stage, given cuts at the last one's items."""
    found: Cuts = {}
    for place, factor in _way_upstream(stages, context.world_size):
        cuts = [cut._replace(item=cut.item * factor) for cut in cuts]
        names = stages[place]._declared("steerable") or ()
        if own := [cut for cut in cuts if not cut.settings.keys().isdisjoint(names)]:
            found[*context.path, place] = [
                Cut(c.item, c.is_earlier, settings=c.settings) for c in own
            ]
    found[*context.path, place] = list(cuts)
    return found


def steerable(stages: Sequence[Stage], world_size: int) -> tuple[Stage, list[Stage]]:
    """The stage at which the way ends, and those after it, whose settings can change."""
    *later, last = (stages[place] for place, _ in _way_upstream(stages, world_size))
    return last, later


def _way_upstream(stages: Sequence[Stage], world_size: int) -> list[tuple[int, int]]:
    """Each place on the way, and how many of its items make one of the place before."""
    way = [(len(stages) - 1, 1)]
    while (place := way[-1][0]) and (factor := _factor(stages[: place + 1], world_size)):
        way.append((place - 1, factor))
    return way


def _factor(stages: Sequence[Stage], world_size: int) -> int | None:
    """How many upstream items make one of the last stage's, if they are taken in their order."""
    stage = stages[-1]
    if isinstance(stage, Split):
        return world_size if stage._in_step or world_size == 1 else None
    if isinstance(stage, Batching):
        return stage._run_length()
    is_counted = Traits.of(stages).uneven is not Traits.of(stages[:-1]).uneven
    is_moved = stage._stores or stage._defines("slide")  # such a plan reads no upstream plan
    return 1 if stage._is_rowwise and not is_counted and not is_moved else None
