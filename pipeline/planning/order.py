"""What a saved state holds about the stages that order rows, so that a change can be named.

Each such plan has an `order_key`: its options by name. An option is a JSON value, or a `Mark` if it
takes work to tell.
"""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.planning.plan import Plan
from pipeline.storage.fingerprint import digest, fingerprint_if_possible

CODE = "code"
"""The name in an `order_key` of its `code_mark`."""

_PRIME = 2**61 - 1

Ordering = Sequence[tuple[Any, Plan]]
"""Stages with their plans."""


class Mark(NamedTuple):
    """An option that stands for much, such as a source's files."""

    value: Callable[[], Any]  # gives JSON values
    difference: Callable[[Any], str | None]  # what another saved value means; None if it fits
    subject: Any = None  # what it stands for


def ordering(stages: Sequence[Any], plans: Sequence[Plan]) -> Ordering:
    """The stages that order rows, each with its plan."""
    return [(stage, plan) for stage, plan in zip(stages, plans, strict=True) if plan.order_key]


def describe(stages: Ordering) -> list[Any]:
    """Each stage's name, followed by its options as pairs. It holds lists, but no dict."""
    return [[type(stage).__name__, *map(list, _options(plan).items())] for stage, plan in stages]


def _options(plan: Plan) -> dict[str, Any]:
    options = (plan.order_key or {}).items()
    return {name: _now(each) for name, each in options}


def _now(option: Any) -> Any:
    value = option.value() if isinstance(option, Mark) else option
    return list(value) if isinstance(value, tuple) else value


def other_stages(names: list[str], stages: Ordering) -> str | None:
    """What to say if the stages that order rows are not those with these names."""
    current = [type(stage).__name__ for stage, _ in stages]
    if names == current:
        return None
    return (
        f"was saved with rows ordered by {' | '.join(names)}, and this recipe orders them by "
        f"{' | '.join(current)}"
    )


def difference(saved: list[Any], stages: Ordering, lenient: bool = False) -> str | None:
    """The first way in which some stages differ from what `describe` said of them.

    If `lenient`, a plan may differ in its `changeable` options.
    """
    if found := other_stages([name for name, *_ in saved], stages):
        return found
    for (_, *pairs), (stage, plan) in zip(saved, stages, strict=True):
        then = dict(pairs)
        for name, option in (plan.order_key or {}).items():
            changeable = plan.changeable if lenient else ()
            if name in changeable or (name not in then and (changeable or name == CODE)):
                continue  # a source may have joined a mix, and version 2 has no hash of the code
            if then.get(name) != (now := _now(option)):
                how: str | None = "other options"
                if name in then:
                    how = f"{name}={then[name]!r}, not {now!r}"
                if isinstance(option, Mark) and then.get(name) is not None:
                    how = _explained(option, then[name])
                if how:
                    return f"does not fit {stage}: it was saved with {how}"
    return None


def changes(saved: list[Any], stages: Ordering) -> list[str]:
    """The changeable options that have changed, in stages without any `difference`."""
    return [
        f"{name} {_shown(then, option)}, which is now {_shown(_now(option), option)}"
        for (_, *pairs), (_, plan) in zip(saved, stages, strict=True)
        for name, then in pairs
        if name in plan.changeable and then != _now(option := (plan.order_key or {})[name])
    ]


def _shown(value: Any, option: Any) -> str:
    return str(_explained(option, value)) if isinstance(option, Mark) else repr(value)


def _explained(mark: Mark, saved: Any) -> str | None:
    try:
        return mark.difference(saved)
    except (AttributeError, LookupError, TypeError, ValueError):
        return f"a damaged value, {saved!r:.60}"


def files_mark(names: Sequence[str], digests: Sequence[str]) -> Mark:
    """Three numbers that stand for any number of files, and can tell which one has changed.

    They are the count, the sum of the files' hashes, and the sum weighted by their places. Where
    one file has changed, the second sum has changed by its place times as much as the first.

    >>> saved = files_mark("abc", ["1", "2", "3"]).value()
    >>> files_mark("abc", ["1", "7", "3"]).difference(saved)
    'other data: b has changed'
    """

    def sums() -> tuple[list[int], int, int]:
        hashes = [int(each[:15], 16) for each in digests]
        return hashes, sum(hashes) % _PRIME, sum(n * h for n, h in enumerate(hashes, 1)) % _PRIME

    def now() -> str:
        return "{} {:x} {:x}".format(len(names), *sums()[1:])

    def differs(saved: str) -> str:
        count, plain, weighted = map(int, saved.split(), (10, 16, 16))
        hashes, plain_now, weighted_now = sums()
        change, shift, later = (plain_now - plain) % _PRIME, weighted_now - weighted, sum(hashes)
        for place, (name, own) in enumerate(zip([*names, ""], [*hashes, 0], strict=True), 1):
            # A file that comes or goes also moves all later ones by one place.
            moved = {0: 0, 1: later - own, -1: -later}.get(len(names) - count)
            suspect = moved is not None and change and (len(names) <= count or change == own)
            if suspect and (shift - place * change - (moved or 0)) % _PRIME == 0:
                if len(names) < count:
                    return f"other data: a file is gone, {f'before {name}' if name else 'the last'}"
                return f"other data: {name} {'has changed' if len(names) == count else 'is new'}"
            later -= own
        if not change and count == len(names):
            return "other data: the same files in another order"
        return f"other data: {count} files, of which several differ from the {len(names)} now"

    return Mark(now, differs, digests)


def code_mark(stage: Any, hashes: Callable[[], Iterable[str | None]]) -> Mark:
    """Stands for the functions that decide a stage's order, given a fingerprint of each.

    A change only gives a warning, since an upgrade of Python or of a library changes it too.
    """

    def differs(_: Any) -> None:
        warnings.warn(
            f"The code of {stage}, or of a stage before it, has changed since the state was saved, "
            "or Python or a library has. If other rows come of it now, the resumed run skips some "
            "rows and repeats others. A change to labels alone is safe, and can block documents.",
            stacklevel=1,
        )

    return Mark(lambda: digest(list(hashes()))[:8], differs)


def fields_mark(stage: Any) -> Mark:
    """Stands for all the fields of a user's stage."""

    def now() -> list[list[str]]:
        return [[name, digest(_spelt(value))[:12]] for name, value in fields_of(stage).items()]

    def differs(saved: list[list[str]]) -> str:
        names = sorted({name for name, _ in set(map(tuple, saved)) ^ set(map(tuple, now()))})
        return f"another value for {' and '.join(names)}"

    return Mark(now, differs, stage)


def fields_of(stage: Any) -> dict[str, Any]:
    """A stage's options, without what it has worked out from them."""
    if dataclasses.is_dataclass(stage):
        return {field.name: getattr(stage, field.name) for field in dataclasses.fields(stage)}
    return {name: value for name, value in vars(stage).items() if not name.startswith("_")}


def _spelt(value: Any) -> Any:
    """JSON for a value. For plain data it does not depend on the version of any library."""
    value = columns.as_array(value)
    if isinstance(value, (pa.Array, pa.ChunkedArray)):
        value = value.to_pylist()
    if isinstance(value, (np.ndarray, np.generic)):
        exact = value.dtype.kind == "O" or not value.ndim
        return _spelt(value.tolist()) if exact else [value.shape, digest(value.tobytes())]
    if value is None or isinstance(value, (str, int, float, bytes, range, os.PathLike)):
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if isinstance(value, Mapping):
        return [[_spelt(key), _spelt(each)] for key, each in value.items()]
    if isinstance(value, (list, tuple, Set)):
        parts = list(map(_spelt, value))
        return sorted(parts, key=str) if isinstance(value, Set) else parts
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _spelt(fields_of(value))
    return fingerprint_if_possible(value) or type(value).__name__
