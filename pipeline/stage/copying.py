"""The plan behind a stage's `copies`: each row comes as often as its fact says.

Rows are taken a window at a time. If a window's four rows have the copies 2, 0, 1 and 1, its items
are the rows 0, 0, 2 and 3, or after a shuffle those in a random order. Only the number of items in
each window is kept, so any item is found without a look at the windows before it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pipeline.census.facts import CensusPlan, from_census
from pipeline.planning.context import Context
from pipeline.planning.handed import ends_in_shuffle
from pipeline.planning.order import value_of
from pipeline.planning.plan import Plan, RowFetcher, Work
from pipeline.planning.plans import Selection, with_salted_copies
from pipeline.planning.shape import Shape
from pipeline.scanning.windows import Windowed, window_items
from pipeline.stage.failures import blame
from pipeline.storage import reads
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, distinct, generator, groups, span
from pipeline.util.memo import lazy

Totals = Mapping[Hashable, float]

_UNSHUFFLED_ROWS = 4096  # in a window, where no shuffle says how many are held anyway


class Window:
    """What `copies` is told about the rows whose facts it has.

    Attributes:
        rng: A `numpy.random.RandomState` for this window and pass.
        pass_rng: One that is the same in all windows of the pass, on all ranks.
    """

    def __init__(
        self, seeds: tuple[Any, ...], place: tuple[int, int], totals: Callable[[], list[Totals]]
    ) -> None:
        self.rng = generator("copies", *seeds, *place)
        self.pass_rng = generator("copies", *seeds)
        self._totals = totals

    @property
    def before(self) -> Totals:
        """The totals of all earlier rows in the pass, with those of earlier ranks.

        The stage's `tally(facts)` gives the totals of a window, as a dict. Without that method they
        are `{None: facts.sum()}`. Reading this, or `total`, takes a whole census.
        """
        return self._totals()[0]

    @property
    def total(self) -> Totals:
        """The totals of all rows in the pass, over all ranks."""
        return self._totals()[1]


def copied(census: CensusPlan, stage: Any, context: Context) -> Plan:
    """The rows that a stage's `copies` asks for."""
    layout = census.layout
    option = context.window(None, layout.shuffled_rows or layout.window(_UNSHUFFLED_ROWS))
    plan = _Copies(census, stage, value_of(option), context)
    plan.order_key = {"window": option, **census.marks}
    return plan


class _Copies(Selection):
    def __init__(self, census: CensusPlan, stage: Any, window: int, context: Context) -> None:
        self._is_shuffled = bool(stage._upstream_traits(context).shuffled)
        # Straight after a shuffle, these windows are in memory already.
        is_held = census.layout.shuffled_rows == window and ends_in_shuffle(Shape(context.upstream))
        needs_window = self._is_shuffled and not is_held
        super().__init__(Windowed(census, window, context) if needs_window else census)
        self._census, self._stage, self._window, self._context = census, stage, window, context
        self._seeds = getattr(stage, "seed", 0), context.epoch, *context.passes, *context.names
        self._rank = context.rank if self.layout.split else 0
        self._sums = PrefixSums(self._count, stage if self.endless else None, exact=True)
        self._recent, self._left_out = context.recent("copies", 20), dict[int, int]()
        self.size_bound = ENDLESS

    def count(self, limit: int) -> int:
        if self.endless:
            return limit if limit and self._census.count(1) else 0
        if limit == ENDLESS and not self._sums.finished:
            _ = self._census.size  # earlier stages' facts come first
            self._census.about_to_count_all()
        return self._sums.count(limit)

    @lazy
    def dropped_here(self) -> int:
        return 0 if self.size == ENDLESS else sum(self._left_out.values())

    def pick(self, items: Ints) -> Ints:
        return np.asarray(self._looked_up(items)[0])

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        rows, copy = self._looked_up(positions)
        return partial(with_salted_copies, self.upstream.read(rows, fetcher), copy > 0, copy)

    def seek_points(self) -> Ints | None:
        is_finite = self.size < ENDLESS and self._census.seek_points() is not None
        return distinct(self._sums.bounds) if is_finite else None

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "not drawn"} if self.dropped_here else {}

    def _looked_up(self, items: Ints) -> Ints:
        """For each item, its upstream row and which copy of that it is."""
        numbers, within = self._sums.find(items)
        found = np.empty((2, len(items)), np.int64)
        for number, at in groups(numbers):
            found[:, at] = self._recent(self._table, number)[:, within[at]]
        return found

    def _count(self, number: int, limit: int) -> int | None:
        rows, census = window_items(self._census, self._window, number), self._census
        if not len(rows):
            return None
        if limit == ENDLESS and not census.is_stored() and len(census.known(rows)) < len(rows):
            census.complete()
        counts = self._recent(self._counts, number)
        self._left_out[number] = int(np.count_nonzero(counts == 0))
        return int(counts.sum())

    def _table(self, number: int) -> Ints:
        counts = self._recent(self._counts, number)
        rows = np.repeat(span(0, len(counts)), counts)
        copy = span(0, len(rows)) - (np.cumsum(counts) - counts)[rows]
        table = np.stack([rows + number * self._window, copy])
        if not self._is_shuffled:
            return table
        order = generator("spread", *self._seeds, self._rank, number).permutation(len(rows))
        return table[:, order]

    def _counts(self, number: int) -> Ints:
        facts = self._facts(self._census, number)
        window = Window(self._seeds, (self._rank, number), partial(self._totals_at, number))
        with blame(self._stage, f"on window {number}"):
            counts = np.asarray(self._stage.copies(facts, window))
        if counts.shape != (len(facts),) or counts.dtype.kind not in "biu" or counts.min() < 0:
            raise TypeError(f"{self._stage} must give an integer of 0 or more for each row.")
        return counts.astype(np.int64)

    def _facts(self, census: CensusPlan, number: int) -> Any:
        return from_census(census.values(window_items(census, self._window, number)))

    def _totals_at(self, number: int) -> list[Totals]:
        self.waits = f"{type(self._stage).__name__} needs the totals of all rows."
        with reads.unwatched():  # this is called from within the stage's `copies`
            befores, total = self._running_totals
        return [befores[number], total]

    @lazy
    def _running_totals(self) -> tuple[list[Totals], Totals]:
        """The totals before each of this rank's windows, and those of all ranks."""
        if self.endless:
            raise ValueError(f"{self._stage} needs the totals of a pass. Put it before Repeat.")
        context, befores = self._context, list[Totals]()
        total: dict[Hashable, float] = collections.defaultdict(float)
        for rank in range(context.world_size if self.layout.split else 1):
            key = self._seeds, context.world_size, context.settings, context.window_parts, rank
            for tally in context.once(("tallies", key), partial(self._tallies, rank)):
                if rank == self._rank:
                    befores.append(collections.defaultdict(float, total))
                for name, value in tally.items():
                    total[name] += value
        return befores, total

    def _tallies(self, rank: int) -> list[Totals]:
        """The totals of each of a rank's windows."""
        census, stage = self._census, self._stage
        if rank != self._rank:
            theirs, context = self._context.on_other_rank(rank), self._context
            columns = stage._declared("columns_read")
            context = context.but(rank=rank, peer=True)
            census = stage._census(theirs, context, stage._measured, columns, stage)
        if census.size and not census.is_stored():
            census.complete()
        tally: Any = getattr(stage, "tally", lambda facts: {None: facts.sum()})
        return [tally(self._facts(census, n)) for n in range(-(-census.size // self._window))]
