"""The table that says what each stage does to the rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipeline.epoch.display import Explanation
from pipeline.epoch.elastic import schedule_of
from pipeline.epoch.schedule import Schedule
from pipeline.planning import nodes
from pipeline.planning.context import Context, WorkNeededError
from pipeline.planning.layout import WINDOW_ROWS
from pipeline.planning.plan import Plan, ancestry, count_rows
from pipeline.planning.plans import Steerable
from pipeline.planning.shape import Shape
from pipeline.util.integers import ENDLESS

_HEAVY_FILLER = 0.1
_TOTALS = ("epoch", "world_size", "total_rows", "dropped", "global_batch_size", "remainder")


def explain(schedule: Schedule) -> Explanation:
    """Each stage's rows over all ranks, then each rank's steps and filler.

    A recipe that starts at once on a large corpus is not counted for this: what is unknown is
    blank.
    """
    large = schedule.layout.source_rows > WINDOW_ROWS or schedule.layout.lazy_files
    open_ended = any(plan.endless for plan in ancestry(schedule.plan))
    if large and open_ended and not _waits(schedule) and schedule.context.may_read:
        _ = schedule.steps
        context = schedule.context.but(may_read=False)
        return _table(schedule_of(schedule.stages, context), schedule)
    return _table(schedule, schedule)


def _table(schedule: Schedule, reading: Schedule) -> Explanation:
    """What `schedule` cannot count stays blank. `reading` may read rows to find the steps."""
    lines, dropped = _stage_lines(schedule)
    totals = {name: _known(functools.partial(getattr, schedule.meta, name)) for name in _TOTALS}
    ranks = _rank_lines(schedule, reading)
    if totals["dropped"] is not None and dropped is not None:
        uneven = totals["dropped"] - dropped
        filler = sum(rank.get("filler", 0) for rank in ranks)
        if uneven or filler:
            notes = {"filler": filler} if filler else {"why": "not every rank has such a step"}
            rows_in = lines[-1]["rows_out"]
            lines.append(_line("(evening)", rows_in, totals["total_rows"], uneven, notes))

    advice = [*_advice(schedule, ranks), *_shared_streams(schedule), *_start(schedule)]
    data = {"stages": lines, "ranks": ranks, "totals": totals, "advice": advice}
    source = schedule.chain(schedule.context.rank)[0]
    if isinstance(source, Steerable) and (phases := _known(source.phases)):
        data["phases"] = phases
    return Explanation(data)


def _stage_lines(schedule: Schedule) -> tuple[list[dict[str, Any]], int | None]:
    """A line for each stage, and the number of rows that they drop in all."""
    lines = []
    rows_in = None
    dropped_before: int | None = 0
    for place, stage in enumerate(schedule.stages):
        rows_out, dropped, notes = _counts(schedule.plans_at(place))
        dropped_here = None
        if dropped is not None and dropped_before is not None:
            dropped_here = max(dropped - dropped_before, 0)
        lines.append(_line(stage, rows_in, rows_out, dropped_here, notes or {}))
        rows_in = rows_out
        dropped_before = dropped
    return lines, dropped_before


def _counts(plans: list[Plan]) -> tuple[Any, Any, Any]:
    """The rows that one stage's plans give, those dropped up to there, and their notes."""
    rows = _known(lambda: _total(count_rows(plan) for plan in plans))
    dropped = _known(lambda: sum(plan.dropped() for plan in plans))
    return rows, dropped, _known(lambda: _notes(plans))


def _rank_lines(schedule: Schedule, reading: Schedule) -> list[dict[str, Any]]:
    """A line for each rank. If its rows are not known, it has only the steps."""
    ranks = range(schedule.context.world_size)
    lines = [_known(functools.partial(_rank, schedule, rank)) for rank in ranks]
    if None not in lines:
        return lines
    steps = _known(lambda: _total([reading.steps]))
    if steps is None:
        return []
    return [{"rank": rank, "steps": steps} for rank in ranks]


def _rank(schedule: Schedule, rank: int) -> dict[str, Any]:
    if schedule.meta.total_rows is None:
        return {"rank": rank, "steps": "endless"}
    rows, filler = schedule.counts(rank)
    return {"rank": rank, "steps": schedule.steps_of(rank), "rows": rows, "filler": filler}


def _known(count: Callable[[], Any]) -> Any:
    """A count, or None if it would take a census that is not allowed."""
    try:
        return count()
    except WorkNeededError:
        return None


def preview(stages: Sequence[Any], context: Context) -> Explanation:
    """As much of the table as can be known without reading a row."""
    data: dict[str, Any] = {"stages": [], "ranks": [], "totals": {}, "advice": []}
    known = len(stages)
    while known:
        context = context.but(may_read=False)
        if Shape(stages).split_place >= known:
            context = context.but(rank=0, world_size=1)
        try:
            schedule = schedule_of(stages[:known], context)
        except WorkNeededError:
            known -= 1
            continue
        table = _table(schedule, schedule).data
        data = table if known == len(stages) else {**data, "stages": table["stages"][:known]}
        break
    data["stages"] += [_line(stage, None, None, None, {}) for stage in stages[known:]]
    unknown = [line["stage"] for line in data["stages"] if line["rows_out"] is None]
    if context and unknown:
        data["advice"] = [f"{unknown[0]} has to read the rows first: call explain() to do so."]
    return Explanation(data)


def _waits(schedule: Schedule) -> str | None:
    """Why the first step has to wait for a whole census, if it has."""
    traits = schedule.traits
    for plan in ancestry(schedule.plan):
        if plan.waits:
            return plan.waits
    if traits.runs_of and not traits.waits and schedule.streams > 1:
        remedy = traits.remedy("Put it before them")
        return f"{traits.runs_of} needs the count of the stages before it.{remedy}"
    counts_alone = traits.updating or schedule.context.world_size == 1
    if traits.waits or not traits.counted or traits.quota or counts_alone:
        return traits.waits
    name = type(traits.counted).__name__
    remedy = traits.remedy(f"Put Repeat() before {name}, and Take last")
    return f"ranks keep step by the count of {name}.{remedy}"


def _shared_streams(schedule: Schedule) -> list[str]:
    real, virtual = schedule.context.world_size, schedule.streams
    if not virtual % real:
        return []
    return [
        f"{real} ranks do not divide the {virtual} virtual ones, so some of those are read by "
        "several ranks, and their rows are decoded and measured more than once."
    ]


def _start(schedule: Schedule) -> list[str]:
    if not schedule.censuses and not schedule.traits.waits:
        return []
    if why := _waits(schedule):
        return [f"It starts after a whole census, unless that is stored: {why}"]
    common = next((census for census in schedule.censuses if census.common), None)
    if common and schedule.context.world_size > 1:
        return [
            f"It starts at once, but {type(common.stage).__name__} is before the split, so each "
            "rank measures all ranks' rows. Use prepare(), a shared census or a Cache."
        ]
    goes_by_facts = any(not group.size for _, group in schedule.shape.find(nodes.Group))
    if schedule.layout.remainder == "keep" and goes_by_facts and schedule.context.world_size > 1:
        return [
            "It starts at once, but to even a short batch each rank measures all ranks' rows. "
            "Use remainder='pad' or 'drop'."
        ]
    return ["It starts at once: rows are measured as they are needed."]


def _line(stage: object, rows_in: Any, rows_out: Any, dropped: Any, notes: Any) -> dict[str, Any]:
    counts = {"rows_in": rows_in, "rows_out": rows_out, "dropped": dropped}
    return {"stage": str(stage), **counts, "notes": notes}


def _total(counts: Iterable[int]) -> int | str:
    total = sum(counts)
    return "endless" if total >= ENDLESS else total


def _notes(plans: Sequence[Plan]) -> dict[str, Any]:
    notes: dict[str, Any] = {}
    for plan in plans:
        for name, value in plan.notes().items():
            notes[name] = value if isinstance(value, str) else notes.get(name, 0) + value
    if notes.get("token slots"):
        notes["fill"] = f"{notes['tokens kept'] / notes.pop('token slots'):.2%}"
    return notes


def _advice(schedule: Schedule, per_rank: list[dict[str, Any]]) -> list[str]:
    filler = sum(rank.get("filler", 0) for rank in per_rank)
    share = filler / max(filler + sum(rank.get("rows", 0) for rank in per_rank), 1)
    if share <= _HEAVY_FILLER:
        return []
    for place in range(schedule.shape.split_place + 1, len(schedule.stages)):
        sizes = [plan.size for plan in schedule.plans_at(place)]
        if max(sizes) - min(sizes) > 1:
            name = type(schedule.stages[place]).__name__
            return [
                f"{share:.0%} of the rows are filler, because {name} leaves the ranks uneven. "
                f"Put {name} before {type(schedule.traits.split).__name__} to avoid it."
            ]
    return []
