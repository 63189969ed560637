"""Checking what `Loader.steer` is asked for, and agreeing on it among the ranks."""

from __future__ import annotations

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.columns import is_tensor
from pipeline.epoch import cuts
from pipeline.epoch.journal import Journal
from pipeline.epoch.schedule import Schedule
from pipeline.planning.layout import Layout
from pipeline.planning.steering import Blocked
from pipeline.planning.weave import Weave, checked_weights
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints


class Asked(NamedTuple):
    """One call, in plain values."""

    step: tuple[int, int]  # the epoch, and the step in it, at which the call was made
    after: int
    weights: dict[str, float] | None
    settings: dict[str, Any]
    blocked: Blocked


def agreed(schedule: Schedule, team: Team, step: tuple[int, int], **given: Any) -> Asked:
    """What all ranks ask for. If any rank's call is wrong, all raise."""
    own: Asked | Exception
    try:
        own = _checked(schedule, step, **given)
    except (TypeError, ValueError) as error:
        own = error
    calls = []
    for rank, theirs in enumerate(team.share(own)):
        if isinstance(theirs, Exception):
            raise theirs
        calls.append(theirs)
        for name in ("step", "after", "weights", "settings"):
            if getattr(theirs, name) != getattr(calls[0], name):
                raise ValueError(
                    f"steer: the ranks disagree on {name}. Rank 0 has {getattr(calls[0], name)}, "
                    f"and rank {rank} has {getattr(theirs, name)}."
                )
    return calls[0]._replace(blocked=_union([call.blocked for call in calls]))


def require_rows_left(schedule: Schedule, journal: Journal) -> None:
    """Raise if an endless stream is to give rows of a source whose rows are all blocked."""
    blocked = _union([change.blocked for change in journal.changes if change.gaps])
    mix = schedule.shape.weave
    stated = [each.weights for each in journal.changes if each.weights is not None]
    latest = stated[-1] if stated else None
    for name, index in blocked.items():
        if len(index) < schedule.sources[name].source_rows:
            continue
        if mix and mix.holds_shares:
            has_share = mix.has_share(str(name).partition("/")[0], latest)
        else:
            has_share = any(plan.endless for plan in schedule.chain(schedule.context.rank))
        if has_share:
            which = "the source" if name is None else f"{name!r}, which has a share"
            raise ValueError(f"steer would leave no row of {which}.")


def _checked(
    schedule: Schedule, step: tuple[int, int], weights: Any, block: Any, settings: Any, after: Any
) -> Asked:
    if not isinstance(after, numbers.Integral) or after < 0:
        raise ValueError(f"steer: after is a number of steps, not {after!r}.")
    assert schedule.updates is not None
    virtual = schedule.updates.virtual
    last, owners = cuts.steerable(virtual.stages, virtual.count)
    return Asked(
        step,
        int(after),
        None if weights is None else _weights(weights, schedule.shape.weave, last),
        _settings(settings or {}, owners),
        {} if block is None else _blocked(block, schedule.sources),
    )


def _weights(given: Any, mix: Weave | None, last: Any) -> dict[str, float]:
    if not mix or not mix.holds_shares:
        raise ValueError(
            "steer: weights need a named Mix that has weights, and a number or 'never' for until."
        )
    if last is not mix.stage:
        raise ValueError(
            f"steer: the weights cannot change, because {last} chooses or orders the rows of the "
            f"mix. Put {type(last).__name__} into each source, before Mix."
        )
    return mix.by_name(checked_weights(given, mix.names, len(mix.names)))


def _settings(given: Mapping[str, Any], owners: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(json.dumps(given, allow_nan=False))  # as a state has them
    for name, value in settings.items():
        if name not in owners:
            raise ValueError(
                f"steer: no stage has {name!r} among its steerable fields. Such a stage stands "
                "before GlobalBatch, and after all that chooses or orders rows."
            )
        for stage in owners[name]:
            dataclasses.replace(stage, **{name: value})  # which checks the value
    return settings


def _blocked(given: Any, sources: Mapping[str | None, Layout]) -> Blocked:
    names = list(sources)
    if not isinstance(given, Mapping):
        if None not in sources:
            raise TypeError(f"steer: block takes a dict of rows by their source, of {names}.")
        given = {None: given}
    blocked = {}
    for source, rows in given.items():
        if source not in sources:
            raise ValueError(f"steer: there is no source {source!r}. They are {names}.")
        index, layout = _integers(rows), sources[source]
        for wrong in index[~layout.has_rows(index)][:1]:
            which = "the source" if source is None else repr(source)
            hint = "" if layout.index_limit else f" Its rows go from 0 to {layout.indices - 1}."
            raise ValueError(f"steer: {which} has no row {wrong}.{hint}")
        blocked[source] = index
    return blocked


def _integers(rows: Any) -> Ints:
    rows = rows.cpu() if is_tensor(rows) else rows
    index = np.asarray(rows if hasattr(rows, "__array__") else list(rows)).ravel()
    if len(index) and index.dtype.kind not in "iu":
        raise TypeError(f"steer: block takes the rows' index, as integers, not {index.dtype}.")
    return index.astype(np.int64)


def _union(each: Sequence[Blocked]) -> Blocked:
    parts: dict[str | None, list[Ints]] = {}
    for blocked in each:
        for source, index in blocked.items():
            if len(index):
                parts.setdefault(source, []).append(index)
    return {source: np.unique(np.concatenate(parts[source])) for source in sorted(parts, key=str)}
