"""A place in an epoch, and the stored form of it.

torch.distributed.checkpoint flattens dicts, and lists that hold dicts, into keys, and loads only
the keys that a fresh state has. So every state has the same keys as one of version 1 with a single
leg, and all else is in `order`, which holds no dict.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.epoch.elastic import Leg
from pipeline.epoch.schedule import Schedule
from pipeline.planning import order
from pipeline.stage.base import Batching, Stage
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest

FORMAT = 2

_REMEDY = "Restore that, or call set_epoch instead of loading the state, to start an epoch anew."


class Position(NamedTuple):
    """A place in an epoch: the legs on earlier topologies, and the steps since."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    step: int = 0

    @property
    def earlier_steps(self) -> int:
        """The steps taken on earlier topologies."""
        return sum(leg.steps for leg in self.legs)


def save(position: Position, schedule: Schedule) -> dict[str, Any]:
    """A position as JSON values."""
    now = Leg(schedule.context.world_size, _batch_size(schedule.stages), position.step)
    return {
        "version": FORMAT,
        "epoch": position.epoch,
        "legs": [now._asdict()],
        "order": [order.describe(_ordering(schedule)), list(map(list, position.legs))],
    }


def load(state: Mapping[str, Any], schedule_at: Callable[[int], Schedule]) -> Position:
    """The position that a state stands for. Raises unless it is one of this pipeline's."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is no loader state: pass what state_dict() returned.")
    if state["version"] not in (1, FORMAT):
        raise ValueError(
            f"The state has format version {state['version']!r}, and this Evenfeed reads "
            f"versions up to {FORMAT}. Upgrade Evenfeed."
        )
    try:
        epoch, saved = int(state["epoch"]), json.loads(json.dumps(state["order"]))
        saved, earlier = (saved, []) if state["version"] == 1 else saved
        *legs, last = *(Leg(*leg) for leg in earlier), *(Leg(**leg) for leg in state["legs"])
        if min(epoch, last.steps, *(leg.steps for leg in legs)) < 0 or not all(saved):
            raise ValueError("a count is negative, or a stage has no name")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The loader state is damaged: {error!r}.") from error
    schedule = schedule_at(epoch)
    compare = _first_difference if state["version"] == 1 else order.difference
    if difference := compare(saved, _ordering(schedule)):
        raise ValueError(f"The state {difference}. {_REMEDY}")
    if last.world_size != schedule.context.world_size:
        return Position(epoch, (*legs, last) if last.steps else tuple(legs))
    if last.batch_size != _batch_size(schedule.stages):
        raise ValueError(
            f"The state was saved with Batch({last.batch_size}), and this recipe has "
            f"{schedule.traits.batched}. The size can change only along with the world size."
        )
    return Position(epoch, tuple(legs), last.steps)


def _batch_size(stages: Sequence[Stage]) -> int | None:
    batching = Traits.of(stages).batched
    return batching._run_length() if isinstance(batching, Batching) else None


def _ordering(schedule: Schedule) -> order.Ordering:
    return order.ordering(schedule.stages, schedule.chain(0))


def _first_difference(saved: list[Any], stages: order.Ordering) -> str | None:
    """`order.difference` for a state of version 1, which has one hash for each stage."""
    if found := order.other_stages([name for name, _ in saved], stages):
        return found
    for (_, then), (stage, plan) in zip(saved, stages, strict=True):
        if then != digest(order.first_values(plan))[:16]:
            marks = (plan.order_key or {}).items()
            names = " or ".join(name for name, _ in marks)
            return f"does not fit {stage}: it was saved with other {names}"
    return None
