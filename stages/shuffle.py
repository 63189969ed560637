"""Shuffling: permuted row groups, read in several lanes at once, mixed in a window."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.census.files import running_totals, total_of
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.handed import permutes_files
from pipeline.planning.layout import WINDOW_ROWS, Layout
from pipeline.planning.order import value_of
from pipeline.planning.plan import Plan, RowFetcher, Work, ancestry
from pipeline.planning.plans import Selection, woven
from pipeline.planning.shape import Shape
from pipeline.planning.shares import EqualRun
from pipeline.scanning.shards import Shards
from pipeline.scanning.windows import Windowed, window_items
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import (
    ENDLESS,
    Ints,
    ceil_div,
    distinct,
    find,
    generator,
    groups,
    inverse,
    offsets,
    permuted,
    runs,
    span,
)
from pipeline.util.memo import Recent, lazy
from pipeline.util.sizes import SIZES

LANES = 16
_FEWEST_LANES = 4  # a lane that begins inside a row group decodes the rows before it for nothing
_TABLE_ITEMS = 2**14  # lanes are worked out for several small windows at once
_FEW_PLACES = 4  # in a window, after which the totals at all of them are cheaper
_MOST_KNOWN = 2**14

Seed = tuple[int | str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Shuffle(Stage):
    """A new order in each epoch, or with `reshuffle=False` one order for all of them.

    Args:
        window: The rows that are permuted together, drawn from up to 16 distant parts of the data.
            The default is 65,536, halved until they are within 256 MB, so it depends on the columns
            that are read. `"all"` gives a uniform order with no window in memory, where single rows
            are cheap to read: local Arrow files, `Cache`, token files, folders, and JSON Lines and
            tars that are not compressed.
        reshuffle: With `False`, the order before the split is also the same whatever follows, under
            any name in a `Mix`, and in every release. `Take` and `Skip` then make a hold-out.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(5))) | Shuffle()
    >>> [[row["x"] for row in rows.at_epoch(epoch)] for epoch in (0, 1, 0)]
    [[2, 4, 1, 0, 3], [4, 1, 3, 0, 2], [2, 4, 1, 0, 3]]
    """

    seed: int = 0
    window: int | Literal["all"] | None = None
    reshuffle: bool | None = None

    def __post_init__(self) -> None:
        self._require_count("seed", least=0)
        if self.window != "all":
            self._require_count("window", optional=True)
        if self.reshuffle is not None:
            self._settle("reshuffle", bool(self.reshuffle))

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Permute(by_place=True, is_fixed=self.reshuffle is False),)

    def _traits(self, upstream: Traits) -> Traits:
        if self.window == "all" and upstream.endless:
            self._refuse(upstream.endless, "an endless stream has no order over all rows", "before")
        traits = upstream.needing_length(self).but(shuffled=self)
        if self.reshuffle is False:
            return traits.but(fixed=self)
        return traits.but(reshuffled=(*upstream.reshuffled, self), fixed=None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        fixed = self.reshuffle is False
        seed: Seed = (
            (self.seed,) if fixed else (self.seed, context.epoch, *context.passes, *context.names)
        )
        layout = upstream.layout.but(window_parts=context.window_parts)
        option = context.window(self.window, layout.window())
        options = {"seed": self.seed, "fixed": fixed, "window": option}
        plan: Plan
        if self.window == "all":
            anywhere = self._with_any_row(upstream, context)
            plan = _Everywhere(anywhere, WINDOW_ROWS, seed, context.recent("orders", 4))
        else:
            rows, lanes = value_of(option), context.setting("lanes", LANES)
            by_blocks = context.setting("lanes follow blocks", True)
            options |= {lanes.name: lanes, by_blocks.name: by_blocks}
            # A fixed order has to be the same in every release.
            laning = _Laning(lanes.value, by_blocks.value and not fixed)
            window = layout.items_in(rows)
            mixed = self._in_lanes(upstream, window, seed, context, laning)
            plan = _Permuted(Windowed(mixed, window, context), window, seed, context)
            plan.layout = plan.layout.but(
                shuffled_rows=rows,
                unsteady=self._why_unsteady(layout, rows) if fixed else None,
                takes_share=laning.can_snap(layout, context, context.world_size),
            )
        plan.order_key = options
        return plan

    def _in_lanes(
        self, upstream: Plan, window: int, seed: Seed, context: Context, laning: _Laning
    ) -> Plan:
        """The upstream, in an order in which neighbours are from distant parts of it."""
        shape = Shape(context.upstream)
        if permutes_files(shape):
            lanes = ceil_div(laning.most, context.window_parts)
            return context.upstream_with(seed=seed, lanes=lanes)
        snaps = laning.snaps(upstream.layout, context)
        if context.handed.share and not shape.is_lazy:
            in_order = _Lanes(upstream, 1, seed, context, 1)
            if not context.saved_facts:  # those would have other totals
                in_order.memo = context.recent("blocks", 4)(_memo_for, seed)
            upstream = EqualRun(in_order, *context.handed.share)
        return _Lanes(upstream, window, seed, context, laning.most, snaps)

    def _why_unsteady(self, layout: Layout, rows: int) -> str | None:
        """Why the order would be another if other columns were read, and what to do about it."""
        if layout.blocks_vary and rows < layout.source_rows:
            return "its blocks of rows do. Read all columns on both sides, or use Holdout"
        smallest = layout.but(row_bytes=layout.most_row_bytes, window_parts=1).window()
        if not self.window and smallest < min(WINDOW_ROWS, layout.source_rows):
            return f"its default window does. State window={rows}, on both sides of a hold-out"
        return None

    def _with_any_row(self, upstream: Plan, context: Context) -> Plan:
        """The upstream, such that its rows can be read in any order."""
        sources = [
            plan for plan in ancestry(upstream) if isinstance(plan, Shards) and not plan.inputs()
        ]
        if all(source.random_access or not source.size for source in sources):
            return _Picked(upstream)
        most = upstream.layout.items_in(upstream.layout.but(window_parts=1).window())
        if upstream.count(most + 1) > most:
            raise ValueError(
                f"{self} needs single rows, which {context.upstream[0]} cannot give cheaply, and "
                "they do not fit in memory. Put a local Cache before Shuffle, or leave window out."
            )
        return Windowed(upstream, most, context)


class _Laning(NamedTuple):
    """How many lanes there are at most, and whether long blocks decide where they begin."""

    most: int
    follows_blocks: bool

    def can_snap(self, layout: Layout, context: Context, ranks: int) -> bool:
        """Whether blocks are costly to begin inside, and each of some ranks has one for a lane."""
        blocks, lanes = layout.source_blocks, ceil_div(self.most, context.window_parts)
        if not self.follows_blocks or layout.batched or blocks < lanes * ranks:
            return False
        is_long = layout.source_rows * layout.row_bytes >= blocks * SIZES.long_block_bytes
        return is_long or layout.whole_blocks

    def snaps(self, layout: Layout, context: Context) -> bool:
        """Whether lanes begin only where blocks do. A few blocks have to be cut, to be mixed."""
        if not self.follows_blocks:
            return layout.whole_blocks
        has_enough = layout.source_blocks >= _FEWEST_LANES
        return (layout.whole_blocks and has_enough) or self.can_snap(layout, context, 1)


class _Picked(Plan):
    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        return self.upstream.read(positions, fetcher.anywhere())


class _Tabulated(Selection):
    """Another order, which is worked out a window at a time and then looked up."""

    def __init__(self, upstream: Plan, window: int, seed: Seed, recent: Recent) -> None:
        super().__init__(upstream)
        self._window, self._seed, self._recent = window, seed, recent

    def pick(self, items: Ints) -> Ints:
        picked = np.empty_like(items)
        for number, at in groups(items // self._window):
            picked[at] = self._recent(self._table, number)[items[at] - number * self._window]
        return picked

    def _table(self, number: int) -> Ints:
        """The upstream item that each item of a window is."""
        raise NotImplementedError


class _Everywhere(_Tabulated):
    """A uniform order over all items."""

    def pick(self, items: Ints) -> Ints:
        if self.size > WINDOW_ROWS and len(items) and np.ptp(items) > 2 * self._window:
            return permuted(items, self.size, *self._seed)  # too far apart to be worth tables
        return super().pick(items)

    def _table(self, number: int) -> Ints:
        if self.size <= WINDOW_ROWS:
            return generator("all", *self._seed).permutation(self.size)
        return permuted(window_items(self, self._window, number), self.size, *self._seed)


class _Lanes(_Tabulated):
    """The upstream's blocks in a random order, cut into lanes, taking from each in turn.

    Lanes are equal, unless they `snap` to the blocks' edges. Then the shorter ones end early.
    """

    def __init__(
        self,
        upstream: Plan,
        window: int,
        seed: Seed,
        context: Context,
        most: int,
        snap: bool = False,
    ) -> None:
        table_items = window * max(_TABLE_ITEMS // window, 1)
        super().__init__(upstream, table_items, seed, context.recent("lanes", 8))
        self._shuffled, self._most_lanes, self._parts = window, most, context.window_parts
        self._snap = snap
        self.memo: dict[Any, Any] = {}  # the arrays that have an entry for each block

    def pick(self, items: Ints) -> Ints:
        return items if self._blocks is None else super().pick(items)

    def seek_points(self) -> Ints | None:
        return self._blocks[1] if self._most_lanes == 1 and self._blocks else None

    def reach(self, stop: int) -> int:
        return stop if self._blocks is None else self.size

    def inverse(self, there: Ints, stop: int) -> Ints:
        if self._blocks is None or self._cuts is None:
            return there
        items, slots = np.divmod(there, self.layout.width)
        block, within = find(self._cuts, items)
        places = self._blocks[1][inverse(self._order)[block]] + within  # with the blocks end to end
        firsts, lengths = self._lanes
        lanes = np.argmax(
            (firsts <= places[:, None]) & (places[:, None] < firsts + lengths), axis=1
        )
        turns = (places - firsts[lanes])[:, None] + (span(0, len(firsts)) < lanes[:, None])
        items = np.minimum(turns, lengths).sum(axis=1)
        return np.sort((items * self.layout.width + slots)[items < stop])

    def totals(self, key: Any, items: Ints) -> Ints | None:
        if self._cuts is None or ((items == 0) | (items == self.size)).all():
            return self.upstream.totals(key, items)
        if ("lanes", key) not in self.memo:
            edges = self.upstream.totals(key, self._cuts)
            if edges is None:
                return None
            first, last = edges[self._order], edges[self._order + 1]
            before = np.cumsum(last - first, axis=0) - (last - first)
            self.memo["blocks", key] = before - first
            self.memo["lanes", key] = self._totals_in_order(key, self._lanes[0]).sum(axis=0)
        # Each lane has given a prefix of its rows.
        (firsts, lengths), (place, lane) = self._lanes, self._turns(items)
        given = place[:, None] + (span(0, len(firsts)) < lane[:, None])
        reached = firsts + np.minimum(given, lengths)
        totals = self._totals_in_order(key, reached.ravel()).reshape(len(items), -1, 2).sum(axis=1)
        return np.asarray(totals - self.memo["lanes", key])

    def _totals_in_order(self, key: Any, places: Ints) -> Any:
        """The totals before some places in the blocks as they are laid end to end."""
        assert self._blocks is not None
        starts, bounds = self._blocks
        block, within = find(bounds[:-1], places)
        return self.memo["blocks", key][block] + self.upstream.totals(key, starts[block] + within)

    def _turns(self, items: Ints) -> tuple[Ints, Ints]:
        """Each item's place in its lane, and that lane."""
        lengths = self._lanes[1]
        if self._all_going_at(items.max(initial=0)):
            places = items // len(lengths)
            return places, items - places * len(lengths)
        ends = np.append(0, lengths[::-1])  # the places at which one more lane has ended
        going = span(len(ends) - 1, 0, -1)
        stretch, within = find(offsets(np.diff(ends) * going)[:-1], items)
        place, lane = np.divmod(within, going[stretch])
        return ends[stretch] + place, lane

    def _all_going_at(self, item: Any) -> bool:
        """Whether no lane has ended before an item, so that the lanes simply alternate."""
        lengths = self._lanes[1]
        return bool(item < lengths[-1] * len(lengths))

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        there = self.locate(positions)
        if self._blocks is None or self._most_lanes == 1 or fetcher.lane(0) is fetcher:
            return self.upstream.read(there, fetcher)
        lanes = list(groups(self._turns(positions // self.layout.width)[1]))
        work = [self.upstream.read(there[at], fetcher.lane(lane)) for lane, at in lanes]
        return woven(work, [at for _, at in lanes])

    def _table(self, number: int) -> Ints:
        items = window_items(self, self._window, number)
        assert self._blocks is not None
        starts, bounds = self._blocks
        table, turns = np.empty_like(items), self._by_lane(items)
        places, lanes = self._turns(np.array([items[at][0] for at in turns]))
        for at, first in zip(turns, self._lanes[0][lanes] + places, strict=True):
            stop = first + len(items[at])  # a lane gives one stretch of a few blocks
            low, high = np.searchsorted(bounds, [first + 1, stop])
            edges = np.clip(bounds[low - 1 : high + 1], first, stop)
            skipped = edges[:-1] - bounds[low - 1 : high]
            table[at] = runs(starts[low - 1 : high] + skipped, np.diff(edges))
        return table

    def _by_lane(self, items: Ints) -> list[Any]:
        """Where each lane's turns are among neighbouring items."""
        if self._all_going_at(items[-1]):
            count = len(self._lanes[0])
            return [slice(n, None, count) for n in range(min(count, len(items)))]
        return [at for _, at in groups(self._turns(items)[1])]

    @lazy
    def _lanes(self) -> tuple[Ints, Ints]:
        """Where each lane starts among the blocks, and its length. The longest come first."""
        assert self._blocks is not None
        bounds = self._blocks[1]
        count = ceil_div(min(max(len(bounds) - 1, _FEWEST_LANES), self._most_lanes), self._parts)
        length, longer = divmod(self.size, count)
        edges = offsets(length + (span(0, count) < longer))
        if self._snap:
            edges = distinct(bounds[np.searchsorted((bounds[:-1] + bounds[1:]) / 2, edges)])
        order = np.argsort(-np.diff(edges), kind="stable")
        return edges[order], np.diff(edges)[order]

    @lazy
    def _blocks(self) -> tuple[Ints, Ints] | None:
        """Where each block starts upstream, and here. None if lanes are of no use."""
        if self._cuts is None:
            return None
        if "blocks" not in self.memo:
            sizes = np.diff(self._cuts)[self._order]
            self.memo["blocks"] = self._cuts[self._order], offsets(sizes)
        starts, bounds = self.memo["blocks"]
        return starts, bounds

    @lazy
    def _cuts(self) -> Ints | None:
        if "cuts" not in self.memo:
            has_windows = self._shuffled < self.size < ENDLESS
            self.memo["cuts"] = self.upstream.seek_points() if has_windows else None
        cuts: Ints | None = self.memo["cuts"]
        return cuts

    @lazy
    def _order(self) -> Ints:
        assert self._cuts is not None
        if "order" not in self.memo:
            self.memo["order"] = generator("blocks", *self._seed).permutation(len(self._cuts) - 1)
        return np.asarray(self.memo["order"])


def _memo_for(seed: Seed) -> dict[Any, Any]:
    """All ranks share one, since each of a thousand may have a million blocks to permute."""
    return {}


class _Permuted(_Tabulated):
    """Each window in a random order."""

    def __init__(self, upstream: Plan, window: int, seed: Seed, context: Context) -> None:
        super().__init__(upstream, window, seed, context.recent("orders", 8))
        self._tables = context.recent("totals", 16)
        self._known: dict[Any, dict[int, Any]] = {}  # for a fact and a window, some items' totals

    def totals(self, key: Any, items: Ints) -> Ints | None:
        inside = (items % self._window > 0) & (items < self.count(int(items.max(initial=0)) + 1))
        totals = self.upstream.totals(key, np.where(inside, 0, items))
        for at in () if totals is None else np.flatnonzero(inside):
            totals[at] = self._totals_inside(key, int(items[at]))  # type: ignore[index]
        return totals

    def _totals_inside(self, key: Any, item: int) -> Any:
        """Neighbouring ranks ask about the same item, and many legs about the same window."""
        number, within = divmod(item, self._window)
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        known = self._known.setdefault((key, number), {})
        if within not in known and len(known) < _FEW_PLACES:
            known[within] = self._from_nearer_edge(key, item)
        if within in known:
            return known[within]
        return self._tables(self._all_totals, (key, number))[within]

    def _from_nearer_edge(self, key: Any, item: int) -> Any:
        edge = min((item + self._window // 2) // self._window * self._window, self.size)
        totals: Any = self.upstream.totals(key, span(edge, edge + 1))
        first, between = item - item % self._window, np.zeros(min(self._window, self.size), bool)
        between[self.pick(span(min(item, edge), max(item, edge))) - first] = True
        rows = first + np.flatnonzero(between)  # in order, they are quicker to look up
        return totals[0] + np.sign(item - edge) * np.array(total_of(self.upstream.facts(key, rows)))

    def _all_totals(self, place: tuple[Any, int]) -> Any:
        key, items = place[0], window_items(self, self._window, place[1])
        before: Any = self.upstream.totals(key, items[:1])
        return before + running_totals(self.facts(key, items))

    def reach(self, stop: int) -> int:
        return ceil_div(stop, self._window) * self._window

    def inverse(self, there: Ints, stop: int) -> Ints:
        firsts = distinct(there // self.layout.width // self._window) * self._window
        return self.inverse_among(there, runs(firsts, (stop - firsts).clip(0, self._window)))

    def notes(self) -> Mapping[str, int | str]:
        return {"window": f"{self._window:,}"}

    def _table(self, number: int) -> Ints:
        first = number * self._window
        end = self.count(first + self._window) if self.layout.lazy_files else self.size
        count = min(self._window, end - first)
        return first + generator("window", *self._seed, number).permutation(count)
