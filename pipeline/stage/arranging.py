"""The plans behind a stage's `select`, and its `measure` with `arrange`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.facts import CensusPlan, from_census
from pipeline.census.groups import Regrouped
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.order import value_of
from pipeline.planning.plan import (
    Fact,
    Plan,
    RowFetcher,
    SourceFact,
    Work,
    ancestry,
    count_rows,
)
from pipeline.planning.plans import Selection, with_salted_copies
from pipeline.planning.spread import spreading
from pipeline.scanning.windows import Windowed
from pipeline.stage.failures import blame
from pipeline.util.integers import ENDLESS, Ints, distinct, generator, seed_from
from pipeline.util.memo import lazy

_USUAL_BATCH_ROWS = 64  # for the window of a later shuffle, which counts rows


def chosen(upstream: Plan, stage: Any, context: Context) -> Plan:
    """The items that a stage selects, read a window at a time."""
    layout = upstream.layout
    counting = context.setting("passes count as epochs", True)
    epoch = context.epoch + (sum(context.passes[1::2]) if counting.value else 0)
    selected = _Chosen(upstream, stage, epoch, context)
    plan = Windowed(selected, layout.items_in(layout.window()), context)
    plan.order_key = {counting.name: counting}
    return plan


class _Chosen(Selection):
    def __init__(self, upstream: Plan, stage: Any, epoch: int, context: Context) -> None:
        super().__init__(upstream)
        self._epoch = epoch
        self._stage, self._context, self.size_bound = stage, context, ENDLESS

    @lazy
    def _items(self) -> Ints:
        size, context = self.upstream.size, self._context
        seeds = getattr(self._stage, "seed", 0), context.epoch, *context.passes, *context.names
        options = _rng_for(self._stage.select, "selection", *seeds)
        with blame(self._stage):
            given = self._stage.select(size, self._epoch, **options)
            given = given if isinstance(given, np.ndarray) else list(given)
        return _places(given, size, f"{self._stage} must select")

    @lazy
    def _are_copies(self) -> np.ndarray:
        """For each item, whether an earlier one is the same upstream item."""
        copies = np.ones(len(self._items), bool)
        copies[np.unique(self._items, return_index=True)[1]] = False
        return copies

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        work, copies = (
            super().read(positions, fetcher),
            self._are_copies[positions // self.layout.width],
        )
        if not copies.any():
            return work
        selections = sum(isinstance(plan, _Chosen) for plan in ancestry(self))
        salts = seed_from("copies", selections) % 2**62 + positions
        return partial(with_salted_copies, work, copies, salts)

    @lazy
    def dropped_here(self) -> int:
        return count_rows(self.upstream) - int(self.upstream.sizes(distinct(self._items)).sum())

    def count(self, limit: int) -> int:
        return min(len(self._items), limit)

    def pick(self, items: Ints) -> Ints:
        return self._items[items]

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return super().at_sources(fact.but(part=fact.part or self))


def arranged(census: CensusPlan, stage: Any, context: Context, width: int | None = None) -> Plan:
    """The batches that a stage arranges. `width` bounds their rows; by default a window does."""
    option = context.window(getattr(stage, "window", None), census.layout.window())
    window, seed = value_of(option), getattr(stage, "seed", 0)
    varies = stage._upstream_traits(context).reshuffled
    seeds = (seed, context.epoch, *context.passes, *context.names) if varies else (seed,)
    plan = Regrouped(
        census,
        window,
        partial(_batches, census, stage, window, seeds),
        context,
        width=width or window,
        usual_rows=None if width else min(_USUAL_BATCH_ROWS, window),
        remainder="ragged",
    )
    spreads = spreading(context)
    plan.order_key = {"window": option, "seed": seed, **census.marks, spreads.name: spreads}
    return plan


def _batches(
    census: CensusPlan, stage: Any, window: int, seeds: tuple[Any, ...], number: int, facts: Ints
) -> tuple[Ints, Ints]:
    options = _rng_for(stage.arrange, "batches", *seeds, number)
    try:
        with blame(stage, f"on window {number}"):
            if (made := stage.arrange(from_census(facts), **options)) is None:
                raise TypeError(f"{stage} must yield its batches from arrange.")
            batches = [each for each in made if len(each)]
    except RowError as error:
        raise ValueError(
            f"{stage}: {census.where(number * window + error.place)} {error}"
        ) from None
    places = _places(np.concatenate(batches) if batches else [], len(facts), f"{stage} must yield")
    return places, np.array(list(map(len, batches)), np.int64)


def _rng_for(method: Any, *seeds: Any) -> dict[str, Any]:
    """The argument `rng`, if a method takes it."""
    return {"rng": generator(*seeds)} if "rng" in inspect.signature(method).parameters else {}


class RowError(ValueError):
    """What a stage's method raises about one of the rows that it was given, by its place there.

    The user then sees which row of which file that is, followed by `problem`.
    """

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


@contextlib.contextmanager
def naming_rows(stage: object, rows: Rows) -> Iterator[None]:
    """A block in which a `RowError` is about one of these rows."""
    try:
        yield
    except RowError as error:
        raise ValueError(f"{stage}: {rows.where(error.place)} {error.args[0]}") from None


def as_facts(measured: Any, count: int, stage: object) -> pa.Array:
    """What `measure` returned, as a census holds it. A row of floats is kept as their bits."""
    facts = np.asarray(measured)
    is_numbers = facts.ndim in (1, 2) and len(facts) == count and facts.dtype.kind in "biuf"
    if not is_numbers or np.isnan(facts).any():
        raise TypeError(f"{stage} must measure a number, and no null, for each of {count} rows.")
    if facts.ndim == 1:
        return pa.array(facts.astype(np.float64 if facts.dtype.kind == "f" else np.int64))
    bits = facts.astype(np.float64).ravel().view(np.uint64)
    return pa.LargeListArray.from_arrays(np.arange(count + 1) * facts.shape[1], bits)


def _places(given: Any, size: int, demand: str) -> Ints:
    places = np.array(given if isinstance(given, np.ndarray) else list(given))
    whole = not len(places) or np.issubdtype(places.dtype, np.integer)
    if not whole or ((places < 0) | (places >= size)).any():
        hint = " For a mask, return numpy.flatnonzero(mask)." * (places.dtype == bool)
        raise ValueError(f"{demand} integers from 0 to {size - 1}.{hint}")
    return places.astype(np.int64)
