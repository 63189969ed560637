"""Loader states of versions 1 to 3.

Version 1 holds one hash for each stage that orders rows, which covers the whole of its census.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pipeline.keys import options_in_keys
from pipeline.planning import order
from pipeline.planning.order import Mark
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Junction, Selection
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import ENDLESS, capped

SETTINGS = {
    "lanes": 16,
    "window parts": 8,
    "divides fixed shuffles": True,
    "twins apart": False,
    "sources go on": False,
    "checks shares": False,
    "keeps fractions": False,
    "passes count as epochs": False,
    "shares last rows": False,
    "carries rows over": False,
    "lanes follow blocks": False,
}
"""The value that each `Setting` had before states held it. They have always held the window."""


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A state with today's nesting. Its stages are still described as its version did."""
    if state["version"] > 1:
        return state
    return {
        **state,
        "order": [[[name, ["hash", mark]] for name, mark in state["order"]], [], None, []],
    }


def difference(saved: list[Any], stages: order.Ordering) -> str | None:
    """`order.difference` for the stages of an upgraded state of version 1."""
    if found := order.other_stages([name for name, _ in saved], stages):
        return found
    for (_, (_, then)), (stage, plan) in zip(saved, stages, strict=True):
        if then != digest(hashed_options(plan, {}))[:16]:
            return f"does not fit {stage}: it was saved with other {' or '.join(_options(plan))}"
    return None


def is_limit(description: list[Any]) -> bool:
    """Whether a stage of version 1, which has a hash for its options, only ended the stream."""
    return bool(description[0] == "Take")


def cannot_be_compared(saved: str, now: str) -> bool:
    """Whether a hash of sample facts is version 2's, of lists of facts or of dropped rows alone.

    Such a hash depends on which other facts happened to be known, and so tells nothing. Version 3
    marks both cases with a word and a space.
    """
    return " " in now and " " not in saved


def hashed_options(plan: Plan, made: dict[Plan, Any]) -> list[Any] | None:
    """The values of a plan's options as version 1 hashed them.

    A fingerprint tells one list from an equal one, so `made` holds the list of each plan.
    """
    if plan not in made:
        made[plan] = [_value(name, each, made) for name, each in _options(plan).items()] or None
    return made[plan]  # type: ignore[no-any-return]


def _options(plan: Plan) -> dict[str, Any]:
    options = options_in_keys(plan).items()
    return {name: each for name, each in options if name not in (order.CODE, order.METHODS)}


def _value(name: str, option: Any, made: dict[Plan, Any]) -> Any:
    if not isinstance(option, Mark):
        return option
    match name:
        case "files":
            return digest(list(option.subject))
        case "fields":
            return str(option.subject)
        case "rows":
            return option.subject
        case "sources":
            return [[hashed_options(plan, made) for _, plan in each] for each in option.subject]
        case "facts":
            pairs = zip(option.subject.sources, _stops(option.subject, ENDLESS), strict=True)
            return "".join(source.digest_before(fact, stop) for (source, fact), stop in pairs)
    return []


def _stops(plan: Plan, stop: int) -> Iterator[int]:
    """For each source, the first row that `Take` and `Skip` keep from getting to a plan."""
    if plan.shards is not None:
        yield stop
        return
    if "skipped" in (options := plan.order_key or {}):
        stop = capped(options["skipped"] + min(stop, plan.size_bound))
    elif isinstance(plan, (Selection, Junction)):
        stop = ENDLESS
    for upstream in plan.inputs():
        yield from _stops(upstream, stop)
