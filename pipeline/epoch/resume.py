"""A place in an epoch: saving it, and finding it again in a recipe that may have changed."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from pipeline.epoch import edits, elastic
from pipeline.epoch.fitting import Fit, fit
from pipeline.epoch.legs import Leg
from pipeline.epoch.schedule import Schedule
from pipeline.epoch.state import Count, Parsed, damaged, parse, stored
from pipeline.legacy import state as legacy
from pipeline.planning import nodes, order
from pipeline.planning.order import Setting
from pipeline.planning.plans import Steerable
from pipeline.planning.shape import Shape
from pipeline.stage.base import Swaps
from pipeline.stage.traits import Traits
from pipeline.util import distributed
from pipeline.util.integers import ENDLESS
from pipeline.util.jobs import LOG

_REMEDY = "Restore that, or call set_epoch instead of loading the state, to start an epoch anew."

Schedules = Callable[..., Schedule]
"""Gives a pipeline's schedule for a `Position.course`, or for its epoch alone."""


class Position(NamedTuple):
    """A place in an epoch: the legs before the last change, and the steps since."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    step: int = 0
    retired: tuple[Any, ...] = ()  # the options of a mix's sources that were taken out
    ended: tuple[Leg, ...] = ()  # the legs of the epoch before, if a longer run could go on there
    settings: tuple[Setting, ...] = ()  # a loaded state's, if they are not today's defaults

    @property
    def course(self) -> tuple[int, tuple[Leg, ...], tuple[Setting, ...]]:
        """All that decides the schedule in which `step` counts."""
        return self.epoch, self.legs, self.settings

    @property
    def earlier_steps(self) -> int:
        """The steps taken before the last change."""
        return sum(leg.steps for leg in self.legs)

    def at(self, step: int) -> Position:
        """Another step of the same epoch, counted through all legs."""
        if not isinstance(step, numbers.Integral) or step < 0:
            raise ValueError(f"A step is an integer from 0 on, not {step!r}.")
        position = self._replace(step=int(step) - self.earlier_steps, ended=())
        while position.step < 0:
            *legs, last = position.legs
            kept = last._replace(steps=last.steps + position.step)
            if kept.steps > 0 and (last.mixed is not None or last.taken):
                what = "run" if last.taken else "mix"
                raise ValueError(
                    f"Step {step} is from before the {what} changed its course, in step "
                    f"{position.earlier_steps}. Use a state that was saved before that."
                )
            legs += [kept] * (kept.steps > 0)
            position = position._replace(legs=tuple(legs), step=min(kept.steps, 0))
        return position


def following(position: Position, schedules: Schedules) -> Position:
    """The start of the next epoch, given the end of this one."""
    schedule = schedules(*position.course)
    source = schedule.chain(schedule.context.rank)[0]
    stated = isinstance(source, Steerable) and source.size_bound < ENDLESS
    stated = stated or any(node.is_limit for _, node in schedule.shape.find(nodes.Slice))
    if not stated or not schedule.even:
        return Position(position.epoch + 1)
    ended = (*position.legs, elastic.leg_of(schedule, position.step))
    return position._replace(epoch=position.epoch + 1, legs=(), step=0, ended=ended)


def after_break(position: Position, traits: Traits) -> Position:
    """Where the next pass begins, given where a loop has broken off."""
    return position if traits.continuous else Position(position.epoch + 1)


def save(position: Position, schedules: Schedules) -> dict[str, Any]:
    """A position as JSON values."""
    schedule = schedules(*position.course)
    stages = order.describe(_ordering(schedules(position.epoch, (), position.settings)))
    if stages:
        stages[0] += position.retired
    legs = (*position.legs, elastic.leg_of(schedule, position.step))
    ended = () if position.step else position.ended
    return stored(Parsed(position.epoch, stages, legs, ended), schedule.context.journal)


def restored(state: Mapping[str, Any], schedules: Schedules) -> Swaps:
    """The stages that have moved on since a state was saved, each with a copy as it was then."""
    epoch, saved, *_ = parse(state)
    swaps = {}
    with _reading_options():
        for each in order.beside(saved, _ordering(schedules(epoch))):
            restore = getattr(each.option, "restore", None)
            if restore and each.value not in (None, each.option.value()):
                swaps[id(each.option.subject)] = restore(msgspec.convert(each.value, Count))
    return swaps


def load(
    state: Mapping[str, Any],
    schedules: Schedules,
    allow_changes: bool = False,
    vouch: str | None = None,
) -> Position:
    """The position that a state stands for. Raises unless this pipeline can go on from there."""
    epoch, saved, legs, ended = parse(state)
    _require_same_virtual_ranks(saved, legs[-1], schedules(epoch))
    is_under_way = any(leg.steps for leg in legs)
    with _reading_options():
        fitting = fit(saved, state["version"], functools.partial(schedules, epoch, ()), vouch)
    if fitting.fault and is_under_way and not allow_changes:
        raise ValueError(
            f"The run that saved the state was wrong: {fitting.fault}. To go on from its step with "
            "the right rows, of which some may have come before, pass allow_changes=True to Loader."
        )
    schedule = schedules(epoch, (), fitting.settings)
    changes, how = _changes(saved, legs[-1], schedule, fitting)
    if changes and not allow_changes:
        raise ValueError(
            f"The state was saved with {'; and '.join(changes)}. Use the recipe of that time. Or, "
            "to go on with the rows that the run has not had, pass allow_changes=True to Loader."
        )

    is_mix = isinstance(schedule.chain(0)[0], Steerable)
    was_mix = any(leg.mixed is not None for leg in (*legs, *ended))
    if was_mix and not is_mix:
        raise damaged("it says what a named mix has given, and the recipe has none")
    retired = _retired(saved[0], schedule) if is_mix else ()
    start = Position(epoch, retired=retired, ended=ended, settings=fitting.settings)
    position = _after(start, legs, schedules, how)
    if ended and changes and not is_under_way:
        earlier = start._replace(epoch=epoch - 1, ended=())
        position = _if_unfinished(earlier, ended, schedules, how) or position._replace(ended=())
    if not (position.step or position.legs or position.ended):
        position = position._replace(settings=())  # an epoch that has not begun is a new one

    if fitting.edits and not _survives_edits(position, legs[-1], fitting, schedules):
        raise edits.refusal(fitting.edits, fitting.advice)
    if position.legs and not is_mix and not schedule.updates:
        _require_possible(position, schedules)
    if changes:
        announce(schedule, position.epoch, position.earlier_steps + position.step, changes)
    return position


def _survives_edits(position: Position, last: Leg, fitting: Fit, schedules: Schedules) -> bool:
    """Whether the steps so far are the same with the functions as they are now."""
    # Where a rank's last batches are cut depends on all the rows, and not only on those used.
    if last.spread_to or elastic.spread_to(schedules(*position.course), position.step):
        return False
    whole = schedules(position.epoch, (), position.settings)
    return edits.are_harmless(fitting.edits, whole, position.legs, position.step)


def announce(schedule: Schedule, epoch: int, step: int, had: list[str]) -> None:
    """Say on rank 0 what a run had until it resumed."""
    if not distributed.detect().rank and not schedule.context.rank:
        news = "The run changes course at step %d of epoch %d. It had %s."
        LOG.warning(news, step, epoch, "; and ".join(had))


def _changes(
    saved: list[Any], leg: Leg, schedule: Schedule, fitting: Fit
) -> tuple[list[str], _Changed]:
    """How a recipe differs from a state in what may change. Raises if it differs otherwise."""
    stages = _ordering(schedule)
    limited = _take_changes(saved, stages, schedule.shape, fitting)
    if difference := fitting.difference(saved, stages):
        raise ValueError(f"The state {difference}. {fitting.advice}{_REMEDY}")
    mixed, resized = order.changes(saved[:1], stages[:1]), order.changes(saved[1:], stages[1:])
    changes = limited + mixed + resized
    same_ranks = not schedule.updates and leg.world_size == schedule.context.world_size
    if same_ranks and leg.batch_size != schedule.shape.batch_size:
        changes.append(f"Batch({leg.batch_size}), which is now {schedule.traits.batched}")
    return changes, _Changed(bool(mixed), bool(resized), bool(limited))


def _retired(saved_mix: list[Any], schedule: Schedule) -> tuple[Any, ...]:
    """The saved options of a mix that it no longer has: those of sources that were taken out."""
    known = schedule.chain(0)[0].order_key or {}
    return tuple(pair for pair in saved_mix[1:] if pair[0] not in known)


@contextlib.contextmanager
def _reading_options() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise damaged(error) from error


def _require_same_virtual_ranks(saved: list[Any], leg: Leg, schedule: Schedule) -> None:
    """This comes first, since the windows of all earlier stages differ with the virtual ranks."""
    stage = schedule.traits.updating
    had_one = stage and any(name == type(stage).__name__ for name, *_ in saved)
    if had_one and leg.world_size != schedule.streams:
        raise ValueError(
            f"The state was saved with {leg.world_size} virtual ranks, and {stage} has "
            f"{schedule.streams}. They cannot change within a run: state "
            f"virtual_ranks={leg.world_size}, with a size that is a multiple of that."
        )


def _require_possible(position: Position, schedules: Schedules) -> None:
    """Raise if nothing is left after a change because a leg is longer than its epoch was."""
    if schedules(*position.course).steps_before(1):
        return
    whole = schedules(position.epoch, (), position.settings)
    shape = Shape(whole.stages[: whole.shape.final_limit])
    for number, leg in enumerate(position.legs):
        then = shape.with_batch_size(leg.batch_size)
        chain = elastic.bind(
            then, whole.context.but(rank=0, world_size=leg.world_size), position.legs[:number]
        )
        if all(chain(rank)[-1].count(leg.steps) < leg.steps for rank in range(leg.world_size)):
            raise damaged(f"{leg.world_size} ranks cannot have taken {leg.steps} steps")


class _Changed(NamedTuple):
    """Which changeable options differ from a state's."""

    mix: bool
    updates: bool
    limit: bool


def _after(start: Position, legs: tuple[Leg, ...], schedules: Schedules, how: _Changed) -> Position:
    """The position after some legs. The last goes on unless the ranks, a size or the mix differ."""
    last, whole = legs[-1], schedules(start.epoch, (), start.settings)
    if how.mix:
        _require_changeable_mix(legs, whole)
    going_on = start._replace(legs=legs[:-1], step=last.steps)
    is_new = how.mix or how.updates or last[:2] != elastic.leg_of(whole, 0)[:2]
    if how.limit and not is_new:  # a rank's last batches may now be cut in other places
        is_new = elastic.spread_to(schedules(*going_on.course), last.steps) != last.spread_to
    if is_new and last.steps:
        return start._replace(legs=legs)
    return going_on


def _require_changeable_mix(legs: tuple[Leg, ...], schedule: Schedule) -> None:
    obstacle = elastic.obstacle(schedule)
    if obstacle and any(leg.steps for leg in legs):
        stage, why, instead = obstacle
        raise ValueError(f"The mix cannot change mid-epoch, because of {stage}: {why}. {instead}.")
    if any(leg.spread_to for leg in legs):
        raise ValueError(
            "The mix cannot change in the last steps of an epoch, over which the ranks share out "
            "their rows. Finish the epoch with the mix that it had."
        )


def _if_unfinished(
    start: Position, legs: tuple[Leg, ...], schedules: Schedules, how: _Changed
) -> Position | None:
    """The position after the legs of a finished epoch, if the run has been made longer."""
    position = _after(start, legs, schedules, how)
    schedule = schedules(*position.course)
    return position if schedule.steps_before(position.step + 1) > position.step else None


def _ordering(schedule: Schedule) -> list[tuple[Any, Any]]:
    return list(order.ordering(schedule.stages, schedule.chain(0)))


def _take_changes(
    saved: list[Any], stages: list[tuple[Any, Any]], shape: Shape, fitting: Fit
) -> list[str]:
    """Remove a final limit from the saved stages and the recipe's, and say how it has changed."""
    limit, saved_limit = [], []
    if shape.final_limit < len(shape.stages):
        limit.append(stages.pop())
    if len(saved) > len(stages) and _is_limit(saved[-1]):
        saved_limit.append(saved.pop())
    if not fitting.difference(saved_limit, limit):
        return []
    before = "no final Take"
    for name, *options in saved_limit:
        until = dict(options).get("until")
        before = f"another final {name}" if until is None else f"{name}({until})"
    return [f"{before}, which is now {limit[0][0] if limit else 'gone'}"]


def _is_limit(description: list[Any]) -> bool:
    """Whether a saved stage only ended the stream."""
    options = dict(description[1:])
    if "skipped" in options:
        return bool(options["skipped"] == 0 and options.get("until") != ENDLESS)
    return legacy.is_limit(description)
