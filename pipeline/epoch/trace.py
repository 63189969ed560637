"""The table of what one step holds."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from pipeline.epoch.resume import Position
from pipeline.epoch.schedule import Schedule
from pipeline.planning.origins import Origins
from pipeline.util.integers import offsets, span

_SCHEMA = pa.schema(
    {
        "rank": pa.int64(),
        "slot": pa.int64(),
        "valid": pa.bool_(),
        "source": pa.string(),
        "index": pa.int64(),
        "file": pa.string(),
        "row": pa.int64(),
        "start": pa.int64(),
        "stop": pa.int64(),
    }
)


def trace(schedule: Schedule, position: Position) -> pa.Table:
    """A line for each row, or piece of a pack, that any rank gets. Filler names what it copies."""
    step, tables = position.step, []
    with schedule.context.activity.waited_for():
        for rank in range(schedule.context.world_size):
            theirs = schedule.of_rank(rank)
            if theirs.steps_before(step + 1) > step:
                tables.append(_of_rank(theirs, step))
    schedule.context.activity.close()
    if not tables:
        steps = position.earlier_steps + schedule.steps
        raise IndexError(
            f"There is no step {position.earlier_steps + step}: the epoch has {steps}."
        )
    return pa.concat_tables(tables)


def _of_rank(schedule: Schedule, step: int) -> pa.Table:
    """In an update, the slots count through the rank's micro-batches."""
    batches, tables = schedule.batches(span(step, step + 1)), []
    for number, first in enumerate(offsets(batches.heights)[:-1]):
        batch = batches.take([number])
        plan, positions = schedule.plan, batch.positions(schedule.layout.width)
        if not len(positions):
            plan, positions = schedule.filler_source(step)
        origins: Origins = plan.trace(positions[span(0, int(batch.heights[0])) % len(positions)])
        fields = origins._asdict() | {
            "rank": np.full(len(origins.at), schedule.context.rank),
            "slot": first + origins.at,
            "valid": origins.at < batch.real[0],
        }
        tables.append(pa.table({name: fields[name] for name in _SCHEMA.names}, _SCHEMA))
    return pa.concat_tables(tables)
