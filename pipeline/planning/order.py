"""What a saved state holds about the stages that order rows, so that a change can be named.

Each such plan has an `order_key`: its options by name. An option is one of:

- a JSON value, which a state must match,
- a `Mark`, if that value takes work to tell,
- a `Setting`, if the recipe does not state it. A state need not match that: it brings its own.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.planning.plan import Plan
from pipeline.storage.fingerprint import digest, fingerprint_if_possible, without_versions

CODE = "code"
"""The name in an `order_key` of its `code_mark`."""

METHODS = "methods"
"""The name of a second `code_mark`, for the `arrange` of a user's stage."""

SAMPLE = "facts"
"""The name in an `order_key` of a hash of a few rows' facts."""

_NOT_EMPTY = msgspec.Meta(min_length=1)
_PRIME = 2**61 - 1

Ordering = Sequence[tuple[Any, Plan]]
"""Stages with their plans."""


class Mark(NamedTuple):
    """An option that stands for much, such as a source's files."""

    value: Callable[[], Any]  # gives JSON values
    difference: Callable[[Any], str | None]  # what another saved value means; None if it fits
    subject: Any = None  # what it stands for
    # If it stands for other stages: from its saved value to pairs of their descriptions and them.
    inner: Callable[[Any], Iterable[tuple[list[Any], Ordering]]] | None = None
    # If its stage can go back to a saved value: gives a copy of `subject` that has that value.
    restore: Callable[[Any], Any] | None = None


class Setting(NamedTuple):
    """A parameter of the order that Evenfeed chooses, such as a default window.

    A later release may choose otherwise, and so may this one after a change of `columns`. So a
    state holds the value, and a run that loads it goes on with that until its epoch ends.
    """

    path: tuple[Any, ...]  # the stage's place in the recipe
    name: str
    value: Any


class Code(NamedTuple):
    """What a state holds of the functions that decide a stage's order: see `epoch/edits.py`."""

    keys: list[str | None]  # hashes of all that they depend on, which also name their censuses
    text: str  # a hash that an upgrade of Python or of a library leaves as it is
    versions: str  # a hash of the versions of those
    reads: list[list[str]]  # the files and environment variables that they read, with hashes

    @property
    def hashes(self) -> dict[str, str]:
        """`reads` by name. A state holds no dict."""
        return {pair[0]: pair[-1] for pair in self.reads if pair}


class Saved(NamedTuple):
    """An option of a stage, beside the options that a state holds of that stage."""

    stage: Any
    name: str
    option: Any
    pairs: list[Any]  # the stage's description: its name, and then a pair for each option

    @property
    def value(self) -> Any:
        """The saved value of this option, or None if the state has none."""
        return dict(self.pairs[1:]).get(self.name)

    def forget(self, name: str) -> None:
        """Remove one of the stage's options from the state, so that it is not compared."""
        self.pairs[1:] = [pair for pair in self.pairs[1:] if pair[0] != name]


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
    if isinstance(option, Mark):
        option = option.value()
    elif isinstance(option, Setting):
        option = option.value
    return list(option) if isinstance(option, tuple) else option


def value_of(option: Any) -> Any:
    """The value of an option that is no `Mark`."""
    return option.value if isinstance(option, Setting) else option


def beside(saved: list[Any], stages: Ordering) -> Iterator[Saved]:
    """The options of some stages, and of those within them, each with what `describe` said."""
    for pairs, (stage, plan) in zip(saved, stages, strict=False):
        if pairs[0] != type(stage).__name__:
            return
        for name, option in (plan.order_key or {}).items():
            found = Saved(stage, name, option, pairs)
            yield found
            if isinstance(option, Mark) and option.inner and found.value is not None:
                for descriptions, others in option.inner(found.value):
                    msgspec.convert(descriptions, list[Annotated[list[Any], _NOT_EMPTY]])
                    msgspec.convert([d[1:] for d in descriptions], list[list[tuple[str, Any]]])
                    yield from beside(descriptions, others)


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
        changeable = plan.changeable if lenient else ()
        for name, option in (plan.order_key or {}).items():
            if name in changeable or name in (CODE, METHODS):
                continue
            is_brought = isinstance(option, Setting) or getattr(option, "restore", None)
            if name not in then and (changeable or name == SAMPLE or is_brought):
                continue  # a source may have joined a mix, or the state does not go by this
            if how := _how_it_differs(name, option, then):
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


def _how_it_differs(name: str, option: Any, saved: Mapping[str, Any]) -> str | None:
    """What a stage was saved with instead of one of its options. None if that is as good."""
    now = _now(option)
    if saved.get(name) == now:
        return None
    if name not in saved:
        return "other options"
    if isinstance(option, Mark) and saved[name] is not None:
        return _explained(option, saved[name])
    return f"{name}={saved[name]!r}, not {now!r}"


def files_mark(names: Sequence[str], digests: Sequence[str]) -> Mark:
    """Three numbers that stand for any number of files, and can tell which one has changed.

    They are the count, the sum of the files' hashes, and the sum weighted by their places. Where
    one file has changed, the second sum has changed by its place times as much as the first.

    >>> saved = files_mark("abc", ["1", "2", "3"]).value()
    >>> files_mark("abc", ["1", "7", "3"]).difference(saved)
    'other data: b has changed'
    """

    def now() -> str:
        plain, weighted = _sums(_hashes(digests))
        return f"{len(names)} {plain:x} {weighted:x}"

    def differs(saved: str) -> str:
        return f"other data: {_changed_file(saved, names, _hashes(digests))}"

    return Mark(now, differs, digests)


def _hashes(digests: Sequence[str]) -> list[int]:
    return [int(each[:15], 16) for each in digests]


def _sums(hashes: Sequence[int]) -> tuple[int, int]:
    """The plain sum, and the one weighted by place."""
    weighted = sum(place * own for place, own in enumerate(hashes, 1))
    return sum(hashes) % _PRIME, weighted % _PRIME


def _changed_file(saved: str, names: Sequence[str], hashes: Sequence[int]) -> str:
    """Try each place: would a file that changed, came or went there give both of the sums?"""
    count, plain, weighted = map(int, saved.split(), (10, 16, 16))
    plain_now, weighted_now = _sums(hashes)
    change = (plain_now - plain) % _PRIME
    added = len(names) - count
    if not change and not added:
        return "the same files in another order"

    # A file that comes or goes also moves all later ones by one place.
    from_here = sum(hashes)
    for place, (name, own) in enumerate(zip([*names, ""], [*hashes, 0], strict=True), 1):
        rest = (weighted_now - weighted - place * change) % _PRIME
        if added == 0 and rest == 0:
            return f"{name} has changed"
        if added == 1 and name and change == own and rest == (from_here - own) % _PRIME:
            return f"{name} is new"
        if added == -1 and change and rest == -from_here % _PRIME:
            return f"a file is gone, before {name}" if name else "a file is gone, the last"
        from_here -= own
    return f"{count} files, of which several differ from the {len(names)} now"


def code_mark(code: Callable[[], Code], census: Any = None) -> Mark:
    """Stands for the functions that decide a stage's order. `census` is their `CensusPlan`."""
    return Mark(code, lambda _: None, census)


def class_code(kind: type) -> Code:
    """The `Code` of a user's stage that orders rows by its own methods."""
    with without_versions() as versions:
        text = fingerprint_if_possible(kind)
    return Code([fingerprint_if_possible(kind)], str(text)[:8], digest(sorted(versions))[:8], [])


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
