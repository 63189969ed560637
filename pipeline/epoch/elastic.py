"""Planning an epoch, or what is left of it after the world size, a size or a mix has changed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.epoch.legs import Leg
from pipeline.epoch.lengths import Lengths
from pipeline.epoch.remainder import remainder, turns_in
from pipeline.epoch.schedule import Chain, Schedule, bind_ranks, on_rank
from pipeline.epoch.updates import Updates
from pipeline.epoch.virtual import VirtualRanks
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Slice, Steerable
from pipeline.planning.shape import Shape
from pipeline.planning.spread import Spread, spreading
from pipeline.stage.base import Stage


def bind(stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...] = ()) -> Chain:
    """A function that plans, for any rank, what is left of an epoch after some legs."""
    shape = Shape(stages)
    if not legs:
        return _in_updates(shape, context, ()) if shape.gather else bind_ranks(stages, context)
    end = shape.final_limit  # which counts the steps of all the legs
    unlimited = Shape(stages[:end])
    rest = (_in_updates if shape.gather else remainder)(unlimited, context, legs)
    limit = shape.at(end, nodes.Slice) if end < len(stages) else None
    if limit is None:
        return rest
    left = max(limit.stop - sum(leg.steps for leg in legs), 0)

    def chain(rank: int) -> list[Plan]:
        before = rest(rank)
        return on_rank(context, rank).bind(stages, [*before, Slice(before[-1], 0, left)])

    return chain


def schedule_of(stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...] = ()) -> Schedule:
    """The schedule of an epoch, or of what is left of it after some legs."""
    chain = functools.cache(bind(stages, context, legs))
    lengths = Lengths(stages, context, chain, is_whole=not legs)
    if not _is_spread(Shape(stages), context, chain(context.rank)):
        return Schedule(stages, context, chain, lengths)

    def spread(rank: int) -> list[Plan]:
        return [*chain(rank)[:-1], Spread(chain(rank)[-1], lengths.steps)]

    return Schedule(stages, context, spread, lengths)


def _is_spread(shape: Shape, context: Context, plans: Sequence[Plan]) -> bool:
    """Whether a rank may run out of batches before the others, and is then to cut its last ones."""
    if context.world_size == 1 or not shape.is_even or shape.gather:
        return False
    last = plans[shape.final_limit - 1]
    if last.endless or last.layout.remainder not in ("keep", "ragged"):
        return False
    places = [place for place, _ in shape.find(nodes.Group)]
    return bool(places) and spreading(context.but(path=(*context.path, places[0]))).value


def spread_to(schedule: Schedule, steps: int) -> int:
    """`Leg.spread_to` for the first steps of a schedule."""
    if not steps or not isinstance(schedule.plan, Spread) or steps >= schedule.steps:
        return 0
    fewest, most = schedule.lengths.extremes
    if schedule.shape.batch_size and steps < fewest - (most - fewest):
        return 0  # each batch but a rank's last can fill a further step, unless none can
    plans: list[Any] = schedule.plans
    return schedule.steps if any(plan.is_inside(steps) for plan in plans) else 0


def _in_updates(shape: Shape, context: Context, legs: tuple[Leg, ...]) -> Chain:
    """A rank's chain begins with the plans of the first virtual rank that it reads."""
    virtual = VirtualRanks(shape, context, legs)

    def chain(rank: int) -> list[Plan]:
        before = virtual.chain(virtual.read_by(rank)[0])
        updates = Updates(virtual, rank, context.world_size)
        if context.observe:
            context.observe(shape.stages[len(before)], updates)
        return on_rank(context, rank).bind(shape.stages, [*before, updates])

    return chain


class Obstacle(NamedTuple):
    """A stage that keeps a named mix from changing mid-epoch."""

    stage: Stage
    why: str
    instead: str  # what works


def obstacle(schedule: Schedule) -> Obstacle | None:
    """The first one, if any. A mix can change only if the steps so far are its first items."""
    shape = _as_planned(schedule)
    for place in range(1, shape.final_limit):
        stage, split = shape.stages[place], shape.at(place, nodes.Split)
        if split and not split.is_even:
            return Obstacle(stage, "its ranks do not keep step", "Use even=True")
        if split and not split.is_in_step:
            instead = "Use level='sample', or split each source of the mix"
            return Obstacle(stage, "each rank is in another part of the mix", instead)
        if not (split or shape.keeps_positions(place, place + 1) or shape.at(place, nodes.Gather)):
            instead = f"Put {type(stage).__name__} into each source, before Mix"
            return Obstacle(stage, "it chooses or orders the rows of the mix", instead)
    return None


def _as_planned(schedule: Schedule) -> Shape:
    """Virtual ranks may be split at another level than the recipe says."""
    before = schedule.updates.virtual.stages if schedule.updates else ()
    return Shape([*before, *schedule.stages[len(before) :]])


def leg_of(schedule: Schedule, steps: int) -> Leg:
    """The leg that some steps of a schedule make."""
    if updates := schedule.updates:
        taken = updates.ramp.items_in(steps) - updates.ramp.items_in(0)
        leg = Leg(updates.virtual.count, updates.virtual.pack_length, steps, taken=taken)
        rows = taken * (updates.virtual.shape.batch_size or 1)
    else:
        leg = Leg(schedule.context.world_size, schedule.shape.batch_size, steps)
        leg = leg._replace(spread_to=spread_to(schedule, steps))
        rows = steps * (leg.batch_size or 1)
    source = schedule.chain(schedule.context.rank)[0]
    if not isinstance(source, Steerable) or obstacle(schedule):
        return leg
    turns = turns_in(_as_planned(schedule), leg)
    return leg._replace(mixed=source.progress(rows * turns))
