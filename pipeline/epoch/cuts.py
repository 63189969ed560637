"""From a change at some step, to a cut at some item of the plan that has to make it.

Going upstream from the steps, each stage whose first items are simply its upstream's first items
turns the one number into the other. In `rows | Shuffle() | Batch(4) | GlobalBatch(2)` on one
virtual rank, step 5 is batch 10, and so row 40 of the shuffle. That has an order of its own, so the
way ends there, and its plan gets the cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.shape import Shape
from pipeline.planning.steering import Cut
from pipeline.stage.base import Stage

Cuts = dict[Any, list[Cut]]
"""Cuts by the path of their stage."""


def placed(stages: Sequence[Stage], cuts: Sequence[Cut], context: Context) -> Cuts:
    """The cuts of each stage, given cuts at the last one's items."""
    found: Cuts = {}
    shape = Shape(stages)
    for place, stride in _way_upstream(shape, context.world_size):
        cuts = [cut._replace(item=cut.item * stride) for cut in cuts]
        names = _steerable_at(shape, place)
        if own := [cut for cut in cuts if not cut.settings.keys().isdisjoint(names)]:
            found[*context.path, place] = [
                Cut(cut.item, cut.is_earlier, settings=cut.settings) for cut in own
            ]
    found[*context.path, place] = list(cuts)
    return found


def steerable(stages: Sequence[Stage], world_size: int) -> tuple[Stage, dict[str, list[Stage]]]:
    """The stage at which the way ends; and by a field's name, the later ones that can change it."""
    shape, owners = Shape(stages), dict[str, list[Stage]]()
    *later, last = (place for place, _ in _way_upstream(shape, world_size))
    for place in later:
        for name in _steerable_at(shape, place):
            owners.setdefault(name, []).append(stages[place])
    return stages[last], owners


def _steerable_at(shape: Shape, place: int) -> list[str]:
    maps = (node for node in shape.nodes[place] if isinstance(node, nodes.Map))
    return [name for node in maps for name in node.steerable]


def _way_upstream(shape: Shape, world_size: int) -> list[tuple[int, int]]:
    """Each place on the way, and how many of its items make one of the place before."""
    place = len(shape.stages) - 1
    way = [(place, 1)]
    while stride := shape.stride(place, world_size):
        place -= 1
        way.append((place, stride))
    return way
