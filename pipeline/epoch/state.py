"""The stored form of a loader's state.

torch.distributed.checkpoint flattens dicts, and lists that hold dicts, into keys, and loads only
the keys that a fresh state has. So every state has the same keys as one of version 1 with a single
leg, and all else is in `order`, which holds no dict: see `_Order`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from pipeline.epoch.journal import Journal
from pipeline.epoch.legs import Leg
from pipeline.legacy import state as legacy

FORMAT = 4

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Given = tuple[str, _Size | None, Count | tuple[Count, ...]]
_Mixed = tuple[Count, Count | None, Count, tuple[_Given, ...]] | None


class _EarlierLeg(NamedTuple):
    world_size: _Size
    batch_size: _Size | None
    steps: Count
    mixed: _Mixed = None
    taken: Count = 0
    spread_to: Count = 0


class _Order(NamedTuple):
    """The stages that order rows, the earlier legs, and the rest of the current one."""

    stages: list[list[Any]]
    earlier: list[_EarlierLeg]
    mixed: _Mixed
    ended: list[_EarlierLeg]
    taken: Count = 0
    journal: str = ""
    spread_to: Count = 0


class _StoredLeg(msgspec.Struct, forbid_unknown_fields=True):
    world_size: _Size
    batch_size: _Size | None
    steps: Count

    def as_leg(self) -> Leg:
        return Leg(self.world_size, self.batch_size, self.steps)


class _Stored(msgspec.Struct):
    epoch: Count
    legs: Annotated[list[_StoredLeg], msgspec.Meta(min_length=1)]
    order: _Order


class Parsed(NamedTuple):
    """What a state holds, besides its journal."""

    epoch: int
    stages: list[Any]  # those that order rows: see `order.describe`
    legs: tuple[Leg, ...]  # with the current one
    ended: tuple[Leg, ...]  # see `Position.ended`


def stored(parsed: Parsed, journal: Journal) -> dict[str, Any]:
    """A state, as JSON values."""
    *earlier, now = parsed.legs
    rest = [parsed.stages, earlier, now.mixed, parsed.ended, now.taken, journal.text, now.spread_to]
    return {
        "version": FORMAT,
        "epoch": parsed.epoch,
        "legs": [{"world_size": now.world_size, "batch_size": now.batch_size, "steps": now.steps}],
        "order": json.loads(json.dumps(rest)),
    }


def unwrapped(state: Any) -> Any:
    """A loader's state, from itself or from the `loader_state.json` of a `Trainer` checkpoint."""
    return state.get("loader", state) if isinstance(state, Mapping) else state


def _require_a_count_for_each_rank(leg: Leg) -> None:
    """Raises unless what a mix's sources have given is one number, or one for each rank."""
    if not leg.mixed:
        return
    *_, sources = leg.mixed
    for _, _, items in sources:
        if isinstance(items, tuple) and len(items) != leg.world_size:
            raise ValueError(f"{items} are no counts for {leg.world_size} ranks")


def parse(state: Mapping[str, Any]) -> Parsed:
    """The inverse of `stored`, for any version. Raises if the state is damaged."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is no loader state: pass what state_dict() returned.")
    if state["version"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"The state has format version {state['version']!r}, and this Evenfeed reads "
            f"versions up to {FORMAT}. Upgrade Evenfeed."
        )
    try:
        plain = json.loads(json.dumps(dict(state), default=lambda number: number.tolist()))
        found = msgspec.convert(legacy.upgraded(plain), _Stored)
        saved, earlier, mixed, ended, taken, _, spread_to = found.order
        *legs, last = *(Leg(*leg) for leg in earlier), *(leg.as_leg() for leg in found.legs)
        legs.append(last._replace(mixed=mixed, taken=taken, spread_to=spread_to))
        ended_legs = tuple(Leg(*leg) for leg in ended)
        for name, *options in saved:
            msgspec.convert((name, options), tuple[str, list[tuple[str, Any]]])
        for leg in (*legs, *ended_legs):
            _require_a_count_for_each_rank(leg)
        if len({leg.mixed is None for leg in legs}) > 1:
            raise ValueError("only some of its legs say what the mix has given")
        return Parsed(found.epoch, saved, tuple(legs), ended_legs)
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise damaged(error) from error


def damaged(why: object) -> ValueError:
    """The error for a state that cannot be what was saved."""
    return ValueError(f"The loader state is damaged: {why}.")


def journal_of(state: Mapping[str, Any]) -> Journal:
    """The changes that a state's run was steered through."""
    parse(state)
    try:
        return Journal.parse("".join(state["order"][5:6]) if state["version"] > 1 else "")
    except ValueError as error:
        raise damaged(error) from error


def world_size_of(state: Mapping[str, Any]) -> int:
    """The number of ranks that saved a state."""
    return parse(state).legs[-1].world_size
