"""Shuffling: permuted row groups, read in several lanes at once, mixed in a window."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Selection
from pipeline.planning.scan import RowFetcher
from pipeline.planning.windows import Windowed, window_items
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints, find, generator, groups, offsets
from pipeline.util.memo import Recent

LANES = 16
_FEWEST_LANES = 4  # a lane that begins inside a row group decodes the rows before it for nothing
_TABLE_ITEMS = 2**14  # lanes are worked out for several small windows at once

Seed = tuple[int | str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    """A new order in each epoch, or with `reshuffle=False` one order for all of them.

    `window` rows are in memory at a time, drawn from up to 16 distant parts of the data. The
    default is 65,536 rows, or fewer where those would exceed 256 MB.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(5))) | Shuffle()
    >>> [[row["x"] for row in rows.at_epoch(epoch)] for epoch in (0, 1, 0)]
    [[2, 4, 1, 0, 3], [4, 1, 3, 0, 2], [2, 4, 1, 0, 3]]
    """

    seed: int = 0
    window: int | None = None
    reshuffle: bool | None = None

    def __post_init__(self) -> None:
        self._require_count("seed", least=0)
        self._require_count("window", optional=True)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(
            shuffled=self,
            reshuffled=upstream.reshuffled if self.reshuffle is False else self,
            implicit_reshuffle=self if self.reshuffle is None else upstream.implicit_reshuffle,
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        fixed = self.reshuffle is False
        seed = (self.seed,) if fixed else (self.seed, context.epoch, *context.passes)
        rows = self.window or upstream.layout.window()
        window = upstream.layout.items_in(rows)
        if upstream.size > window:
            several = window * max(_TABLE_ITEMS // window, 1)
            upstream = _Lanes(upstream, several, seed, context.recent("lanes", 2))
        plan = _Permuted(
            Windowed(upstream, window, context), window, seed, context.recent("orders", 4)
        )
        plan.layout = plan.layout.but(shuffled_rows=rows)
        plan.order_key = [self.seed, fixed, rows]
        return plan


class _Tabulated(Selection):
    """Another order, which is worked out a window at a time and then looked up."""

    def __init__(self, upstream: Plan, window: int, seed: Seed, recent: Recent) -> None:
        super().__init__(upstream, upstream.size)
        self._window, self._seed, self._recent = window, seed, recent

    def pick(self, items: Ints) -> Ints:
        picked = np.empty_like(items)
        for number, at in groups(items // self._window):
            picked[at] = self._recent(self._table, number)[items[at] - number * self._window]
        return picked

    def _table(self, number: int) -> Ints:
        """The upstream item that each item of a window is."""
        raise NotImplementedError


class _Lanes(_Tabulated):
    """The upstream's blocks in a random order, cut into equal lanes, taking from each in turn."""

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        there = self.locate(positions)
        if self._blocks is None or fetcher.lane(0) is fetcher:
            return self.upstream.read(there, fetcher)
        lanes = list(groups(positions // self.layout.width % self._count))
        work = [self.upstream.read(there[at], fetcher.lane(lane)) for lane, at in lanes]
        return lambda: Rows.merge([make() for make in work], [at for _, at in lanes])

    def _table(self, number: int) -> Ints:
        items = window_items(self, self._window, number)
        if self._blocks is None:
            return items
        starts, bounds = self._blocks
        place, lane = np.divmod(items, self._count)
        length, longer = divmod(self.size, self._count)
        block, within = find(bounds, lane * length + np.minimum(lane, longer) + place)
        return starts[block] + within

    @property
    def _count(self) -> int:
        return min(max(len(self._blocks[0]), _FEWEST_LANES), LANES) if self._blocks else 1

    @functools.cached_property
    def _blocks(self) -> tuple[Ints, Ints] | None:
        """Where each block starts upstream, and here. None if the upstream cannot jump."""
        cuts = self.upstream.cuts()
        if cuts is None:
            return None
        order = generator("blocks", *self._seed).permutation(len(cuts) - 1)
        return cuts[order], offsets(np.diff(cuts)[order])


class _Permuted(_Tabulated):
    """Each window in a random order."""

    def notes(self) -> Mapping[str, int | str]:
        return {"window": f"{self._window:,}"}

    def _table(self, number: int) -> Ints:
        first = number * self._window
        count = min(self._window, self.size - first)
        return first + generator("window", *self._seed, number).permutation(count)
