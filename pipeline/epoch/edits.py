"""Whether a state still fits, after the functions that decide the order have changed.

A state says how many steps were taken, and not which rows those had. If a `Filter` now drops one
more row, every later row moves, and the same number of steps stands for other rows.

So a state holds each such function's `Code`. Where that differs, there are three cases:

- Only Python or a library is new. A sample of the facts is compared, as for any state.
- The function, or something that it reads, was edited. The steps so far are planned again, from
  only those facts on which the old census and the new function agree. If that works, the edit has
  changed nothing that the run has used.
- Otherwise the state is refused, until the user vouches for the edit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from pipeline.epoch import elastic
from pipeline.epoch.legs import Leg
from pipeline.epoch.schedule import Schedule
from pipeline.legacy import code as legacy
from pipeline.planning import order
from pipeline.planning.context import Activity, WorkNeededError
from pipeline.planning.order import CODE, METHODS, Code, Saved
from pipeline.planning.plan import Plan, ancestry, row_positions
from pipeline.planning.plans import Slice
from pipeline.storage import reads
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import span

_TRACED_ROWS = 2**16  # at a time
_OPENED = ("shards", "censuses", "facts")  # names in a pipeline's memory


class Edit(NamedTuple):
    """A function that is not the one which a state was saved with."""

    saved: Saved
    code: Code | None  # the old one; None if the state is of a version that has only a hash
    what: str  # for a message


def edits_in(saved: list[object], stages: order.Ordering) -> list[Edit]:
    """The edited functions among those that decide the order of some stages."""
    marks = (each for each in order.beside(saved, stages) if each.name in (CODE, METHODS))
    return list(filter(None, map(_edit_of, marks)))


def password(edits: Iterable[Edit]) -> str:
    """What the user passes as `vouch`. It fits these old functions, and no later ones."""
    return digest([edit.saved.value for edit in edits])[:8]


def are_harmless(edits: Sequence[Edit], whole: Schedule, legs: tuple[Leg, ...], steps: int) -> bool:
    """Whether some legs of an epoch, and the steps after them, are known to be as they were."""
    if not legs and not steps:
        return True
    censuses = [edit.saved.option.subject for edit in edits]
    if None in censuses or any(edit.code is None for edit in edits):
        return False
    saved_facts = {c.fact.key: edit.code for c, edit in zip(censuses, edits, strict=True)}
    # What is opened or stored stays. What was counted with the new facts does not.
    memory = {key: each for key, each in whole.context.memory.items() if key[1] in _OPENED}
    context = whole.context.but(
        memory=memory, saved_facts=saved_facts, may_read=False, activity=Activity()
    )
    try:
        _plan_again(
            Schedule(whole.stages, context, elastic.bind(whole.stages, context, legs)), steps
        )
    except WorkNeededError:
        return False
    return True


def _plan_again(schedule: Schedule, steps: int) -> None:
    """Look up the facts of every row that any rank has had."""
    for plan in schedule.plans:
        taken, at_once = plan.count(steps), plan.layout.items_in(_TRACED_ROWS)
        for start in range(0, taken, at_once):
            _trace(plan, start, min(start + at_once, taken))
        for rest in ancestry(plan):  # what earlier legs took is skipped by slices
            if isinstance(rest, Slice) and rest.bounds[0]:
                skipped = rest.upstream.count(rest.bounds[0])
                _trace(rest.upstream, max(skipped - 1, 0), skipped)


def _trace(plan: Plan, start: int, stop: int) -> None:
    if len(positions := row_positions(plan, span(start, stop))):
        plan.trace(positions)


def refusal(edits: Sequence[Edit], hint: str) -> ValueError:
    """The error for edits that are not known to be harmless."""
    return ValueError(
        f"{edits[0].what} since the state was saved. That has changed which rows the run has had, "
        "or the census of that time is not in EVENFEED_CACHE to show that it has not. Going on "
        f"could lose some rows and repeat others. {hint}Restore what was changed, or call "
        "set_epoch instead of loading the state. If you know that the same rows are kept, with the "
        f"same lengths and keys, pass vouch={password(edits)!r} to Loader."
    )


def _edit_of(saved: Saved) -> Edit | None:
    if saved.value is None:  # versions 1 and 2 have no hash of the code
        return None
    now: Code = saved.option.value()
    place = f"{saved.stage}, or a stage before it,"
    if isinstance(saved.value, str):
        if legacy.is_the_same(saved.value, now, saved.option.subject):
            return None
        return Edit(saved, None, f"The code of {place} or Python or a library has changed")
    then = msgspec.convert(saved.value, Code)
    if names := reads.changed(then.hashes):
        return Edit(saved, then, f"{place} reads {names[0]}, which has changed")
    is_same = then.keys == now.keys and (None not in now.keys or then.text == now.text)
    is_upgrade = then.text == now.text and then.versions != now.versions
    return None if is_same or is_upgrade else Edit(saved, then, f"The code of {place} has changed")
