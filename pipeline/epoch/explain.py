"""The table that says what each stage does to the rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.epoch.display import Explanation
from pipeline.epoch.schedule import Schedule, bind_ranks, split_place
from pipeline.planning.context import WorkNeededError
from pipeline.planning.plan import Plan
from pipeline.util.integers import ENDLESS

if TYPE_CHECKING:
    from pipeline.core import Pipeline

_HEAVY_FILLER = 0.1


def explain(schedule: Schedule) -> Explanation:
    """Each stage's rows over all ranks, then each rank's steps and filler."""
    meta, ranks = schedule.meta, range(schedule.context.world_size)
    common = split_place(schedule.stages)
    lines: list[dict[str, Any]] = []
    dropped_before = 0
    for place, stage in enumerate(schedule.stages):
        plans = [schedule.chain(rank)[place] for rank in (ranks if place >= common else [0])]
        dropped = sum(plan.dropped() for plan in plans)
        rows_in = lines[-1]["rows_out"] if lines else None
        rows_out = _total(plan.rows() for plan in plans)
        lines.append(
            _line(stage, rows_in, rows_out, max(dropped - dropped_before, 0), _notes(plans))
        )
        dropped_before = dropped
    per_rank: list[dict[str, Any]] = [{"rank": rank, "steps": "endless"} for rank in ranks]
    if meta.dropped is not None:
        for rank in ranks:
            rows, filler = schedule.counts(rank)
            per_rank[rank].update(steps=schedule.steps_of(rank), rows=rows, filler=filler)
        filler, uneven = sum(rank["filler"] for rank in per_rank), meta.dropped - dropped_before
        if filler or uneven:
            notes = {"filler": filler} if filler else {"why": "not every rank has such a step"}
            lines.append(_line("(evening)", lines[-1]["rows_out"], meta.total_rows, uneven, notes))
    totals = ("epoch", "world_size", "total_rows", "dropped", "global_batch_size", "remainder")
    return Explanation(
        {
            "stages": lines,
            "ranks": per_rank,
            "totals": {name: getattr(meta, name) for name in totals},
            "advice": _advice(schedule, per_rank),
        }
    )


def preview(pipeline: Pipeline) -> Explanation:
    """As much of the table as can be known without reading a row."""
    stages = pipeline._stages
    data: dict[str, Any] = {"stages": [], "ranks": [], "totals": {}, "advice": []}
    known = len(stages) if stages[0]._is_source else 0
    while known:
        context = pipeline._context().but(may_read=False)
        if split_place(stages) >= known:
            context = context.but(rank=0, world_size=1)
        try:
            whole = explain(Schedule(stages[:known], context, bind_ranks(stages[:known], context)))
        except WorkNeededError:
            known -= 1
            continue
        if known == len(stages):
            return whole
        data["stages"] = whole.data["stages"][:known]
        break
    data["stages"] = [*data["stages"], *(_line(s, None, None, None, {}) for s in stages[known:])]
    if stages[0]._is_source:
        data["advice"] = [f"{stages[known]} has to read the rows first: call explain() to do so."]
    return Explanation(data)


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
    for place in range(split_place(schedule.stages) + 1, len(schedule.stages)):
        sizes = [schedule.chain(rank)[place].size for rank in range(len(per_rank))]
        if max(sizes) - min(sizes) > 1:
            name = type(schedule.stages[place]).__name__
            return [
                f"{share:.0%} of the rows are filler, because {name} leaves the ranks uneven. "
                f"Put {name} before {type(schedule.traits.split).__name__} to avoid it."
            ]
    return []
