"""Fitting a recipe to the stages that a state describes, before the two are compared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeline.epoch import edits
from pipeline.epoch.edits import Edit
from pipeline.epoch.schedule import Schedule
from pipeline.legacy import defaults
from pipeline.legacy import state as legacy
from pipeline.planning import order
from pipeline.planning.order import SAMPLE, Saved, Setting

_FIRST_WITH_ALL_SETTINGS = 4  # the version of the state


class Fit(NamedTuple):
    """How to go on from a state."""

    settings: tuple[Setting, ...]  # none if the state's are today's defaults
    edits: Sequence[Edit]  # those that nobody has vouched for
    difference: Callable[[list[Any], order.Ordering], str | None]
    fault: str | None = None  # why the saved run's rows were wrong, so that they cannot go on
    advice: str = ""  # for a refusal


def fit(
    saved: list[Any],
    version: int,
    schedule_with: Callable[[tuple[Setting, ...]], Schedule],
    vouch: str | None,
) -> Fit:
    """What it takes to plan the saved epoch as it was. What cannot count leaves `saved`."""
    today = schedule_with(())
    settings = _settings(saved, _ordering(today))
    schedule = schedule_with(settings)
    edited = edits.edits_in(saved, _ordering(schedule))
    if vouch == edits.password(edited):
        edited = []
    for edit in edited:  # the facts that the run has used count, and a sample may have others
        edit.saved.forget(SAMPLE)
    lenient = functools.partial(order.difference, lenient=True)
    if version >= _FIRST_WITH_ALL_SETTINGS:
        return Fit(settings, edited, lenient)

    stages = [stage for stage, _ in today.shape.everywhere()]
    found = Fit(settings, edited, legacy.difference if version == 1 else lenient)
    found = found._replace(advice=defaults.advice(stages))
    options = list(order.beside(saved, _ordering(schedule)))
    if leak := defaults.leak_in(schedule.plan):
        options = list(order.beside(saved, _ordering(today)))
        _forget(options, lambda each: isinstance(each.option, Setting) or each.name == SAMPLE)
        return found._replace(settings=(), fault=leak)
    if version == 3 and (fault := defaults.was_corrected(stages)) and _forget(options, _differs):
        return found._replace(fault=fault)
    return found


def _ordering(schedule: Schedule) -> order.Ordering:
    return order.ordering(schedule.stages, schedule.chain(0))


def _settings(saved: list[Any], stages: order.Ordering) -> tuple[Setting, ...]:
    """The state's value for each setting of these stages, or none if all are as they are now."""
    now, then = [], []
    for each in order.beside(saved, stages):
        if isinstance(each.option, Setting):
            value: Any = legacy.SETTINGS.get(each.name) if each.value is None else each.value
            is_usable = type(value) is type(each.option.value) and (value is False or value > 0)
            now.append(each.option)
            then.append(each.option._replace(value=value) if is_usable else each.option)
    return () if then == now else tuple(then)


def _differs(each: Saved) -> bool:
    """Whether an option is a sample of facts, and those are not the saved ones."""
    if each.name != SAMPLE or each.value in (None, each.option.value()):
        return False
    return bool(each.option.difference(each.value))


def _forget(options: Sequence[Saved], chosen: Callable[[Saved], bool]) -> bool:
    """Remove some options from a state. Returns whether there were any."""
    found = list(filter(chosen, options))
    for each in found:
        each.forget(each.name)
    return bool(found)
