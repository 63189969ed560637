"""A place in an epoch, and the stored form of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.epoch.elastic import Leg
from pipeline.epoch.schedule import Schedule
from pipeline.stage.base import Batching, Stage
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest

FORMAT = 1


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
        "legs": [leg._asdict() for leg in (*position.legs, now)],
        "order": [[type(stage).__name__, mark] for stage, mark in _order(schedule)],
    }


def load(state: Mapping[str, Any], schedule_at: Callable[[int], Schedule]) -> Position:
    """The position that a state stands for. Raises unless it is one of this pipeline's."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is no loader state: pass what state_dict() returned.")
    if state["version"] != FORMAT:
        raise ValueError(
            f"The state has format version {state['version']!r}, and this Evenfeed reads "
            f"version {FORMAT}. Upgrade Evenfeed."
        )
    try:
        epoch, order = int(state["epoch"]), [(name, mark) for name, mark in state["order"]]
        *earlier, last = (Leg(**leg) for leg in state["legs"])
        if min(epoch, last.steps) < 0:
            raise ValueError("a count is negative")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The loader state is damaged: {error!r}.") from error
    schedule = schedule_at(epoch)
    _compare(order, _order(schedule))
    if last.world_size != schedule.context.world_size:
        return Position(epoch, (*earlier, last) if last.steps else tuple(earlier))
    if last.batch_size != _batch_size(schedule.stages):
        raise ValueError(
            f"The state was saved with Batch({last.batch_size}), and this recipe has "
            f"{schedule.traits.batched}. The size can change only along with the world size."
        )
    return Position(epoch, tuple(earlier), last.steps)


def _batch_size(stages: Sequence[Stage]) -> int | None:
    batching = Traits.of(stages).batched
    return batching._run_length() if isinstance(batching, Batching) else None


def _order(schedule: Schedule) -> list[tuple[Stage, str]]:
    pairs = zip(schedule.stages, schedule.chain(0), strict=True)
    return [(stage, digest(plan.order_key)[:16]) for stage, plan in pairs if plan.order_key]


def _compare(saved: list[tuple[str, str]], current: list[tuple[Stage, str]]) -> None:
    names = [type(stage).__name__ for stage, _ in current]
    if names != [name for name, _ in saved]:
        raise ValueError(
            f"The state was saved with rows ordered by {' | '.join(name for name, _ in saved)}, "
            f"and this recipe orders them by {' | '.join(names)}."
        )
    for (_, then), (stage, now) in zip(saved, current, strict=True):
        if then != now:
            options = "other options, such as its seed, size or window, or other rows to order"
            raise ValueError(
                f"The state does not fit {stage}: it was saved with "
                f"{'other data' if stage._is_source else options}. Restore those, or call "
                "set_epoch instead of loading the state, to start an epoch anew."
            )
