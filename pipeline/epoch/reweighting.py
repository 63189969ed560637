"""A mix that has changed when a run under `GlobalBatch` resumes, as entries in its journal.

If only the weights differ, the run is taken to have been steered: to the old weights in its first
step, and to the new ones now. So the recipe of today can still tell what each earlier step held.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import msgspec

from pipeline.epoch import elastic, resume
from pipeline.epoch.journal import Change
from pipeline.epoch.schedule import Schedule
from pipeline.epoch.state import Parsed, journal_of, parse, stored
from pipeline.planning import order

_Phases = list[tuple[list[tuple[str, float]] | None, Any]]


def with_changes_journalled(state: Mapping[str, Any], schedule: Schedule) -> Mapping[str, Any]:
    """A state whose journal has what a recipe's mix has changed. Other states stay as they are."""
    mix, saved = schedule.shape.weave, parse(state)
    if not (schedule.updates and mix and mix.holds_shares and saved.stages):
        return state
    stages = order.ordering(schedule.stages[:1], schedule.chain(0)[:1])
    (saved_name, *saved_options), *later_stages = copy.deepcopy(saved.stages)
    if saved_name != type(mix.stage).__name__ or not order.changes(saved.stages[:1], stages):
        return state
    journal = journal_of(state)
    step = sum(leg.steps for leg in saved.legs)
    options = dict(saved_options)
    if old := _old_weights(options, saved, schedule):
        # As if the run had begun with this recipe, and was at once steered to the old weights.
        ((_, *options_now),) = order.describe(stages)
        options["phases"] = dict(options_now)["phases"]
        journal = journal.beginning_with(Change(0, 0, old))
        resume.announce(schedule, saved.epoch, step, [f"the weights {old}"])
    if any(change.weights for change in journal.changes):
        journal = journal.with_change(Change(saved.epoch, step, {}))
    changed = saved._replace(stages=[[saved_name, *map(list, options.items())], *later_stages])
    return stored(changed, journal) | {"version": state["version"]}


def _old_weights(
    options: Mapping[str, Any], saved: Parsed, schedule: Schedule
) -> dict[str, float] | None:
    """A saved mix's weights, if steering can stand for all that has changed in it."""
    mix = schedule.shape.weave
    assert mix is not None
    try:
        ((weights, until),) = msgspec.convert(options.get("phases"), _Phases)
    except (ValueError, msgspec.ValidationError):  # it had several phases
        return None
    ends_alike = [until] == [phase.until for phase in mix.phases]
    is_alike = options.get("sources") == mix.names and ends_alike
    # In later epochs of a finite mix, where a source begins depends on the recipe's weights.
    begins_alike = saved.epoch == 0 or until == "never"
    is_in_first_leg = len(saved.legs) == 1 and not saved.ended
    if not (is_alike and begins_alike and is_in_first_leg) or elastic.obstacle(schedule):
        return None
    old = dict(weights or ())
    return old if old != mix.by_name(mix.phases[0].weights) else None
