"""The plans behind a stage's `select`, and its `measure` with `arrange`."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.facts import CensusPlan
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
from pipeline.planning.plans import Selection
from pipeline.scanning.windows import Windowed
from pipeline.stage.failures import blame
from pipeline.util.integers import ENDLESS, Ints, distinct, generator, seed_from
from pipeline.util.memo import lazy

_USUAL_BATCH_ROWS = 64  # for the window of a later shuffle, which counts rows


def chosen(upstream: Plan, stage: Any, context: Context) -> Plan:
    """The items that a stage selects, read a window at a time."""
    layout = upstream.layout
    return Windowed(
        _Chosen(upstream, stage, context.epoch), layout.items_in(layout.window()), context
    )


class _Chosen(Selection):
    def __init__(self, upstream: Plan, stage: Any, epoch: int) -> None:
        super().__init__(upstream)
        self._stage, self._epoch, self.size_bound = stage, epoch, ENDLESS

    @lazy
    def _items(self) -> Ints:
        size = self.upstream.size
        with blame(self._stage):
            given = self._stage.select(size, self._epoch)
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
        return partial(_with_salted_copies, work, copies, salts)

    @lazy
    def dropped_here(self) -> int:
        return count_rows(self.upstream) - int(self.upstream.sizes(distinct(self._items)).sum())

    def count(self, limit: int) -> int:
        return min(len(self._items), limit)

    def pick(self, items: Ints) -> Ints:
        return self._items[items]

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return super().at_sources(fact.but(part=fact.part or self))


def _with_salted_copies(work: Work, copies: np.ndarray, salts: Ints) -> Rows:
    """Gives each later copy of a row its own random seed."""
    rows = work()
    return rows.but(identity=np.where(copies, rows.salted(salts).identity, rows.identity))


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
    plan.order_key = {"window": option, "seed": seed, **census.marks}
    return plan


def _batches(
    census: CensusPlan, stage: Any, window: int, seeds: tuple[Any, ...], number: int, facts: Ints
) -> tuple[Ints, Ints]:
    random = "rng" in inspect.signature(stage.arrange).parameters
    options = {"rng": generator("batches", *seeds, number)} if random else {}
    try:
        with blame(stage, f"on window {number}"):
            if (made := stage.arrange(facts.astype(np.int64), **options)) is None:
                raise TypeError(f"{stage} must yield its batches from arrange.")
            batches = [each for each in made if len(each)]
    except UnfitRowError as error:
        raise ValueError(
            f"{stage}: {census.where(number * window + error.place)} {error}"
        ) from None
    places = _places(np.concatenate(batches) if batches else [], len(facts), f"{stage} must yield")
    if len(distinct(places)) < len(places):
        raise ValueError(f"{stage} puts a row into several batches, or twice into one.")
    return places, np.array(list(map(len, batches)), np.int64)


class UnfitRowError(ValueError):
    """What `arrange` raises about the row at some place of its window."""

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def integers(measured: Any, count: int, stage: object) -> pa.Array:
    """What `measure` returned, as the facts of a census."""
    facts = np.asarray(measured)
    if facts.shape != (count,) or facts.dtype.kind not in "biu":
        raise TypeError(f"{stage} must measure an integer, and no null, for each of {count} rows.")
    return pa.array(facts.astype(np.int64))


def _places(given: Any, size: int, demand: str) -> Ints:
    places = np.array(given if isinstance(given, np.ndarray) else list(given))
    whole = not len(places) or np.issubdtype(places.dtype, np.integer)
    if not whole or ((places < 0) | (places >= size)).any():
        hint = " For a mask, return numpy.flatnonzero(mask)." * (places.dtype == bool)
        raise ValueError(f"{demand} integers from 0 to {size - 1}.{hint}")
    return places.astype(np.int64)
