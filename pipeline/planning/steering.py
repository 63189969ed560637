"""What a change in mid-run means to one plan.

A `Cut` says from which of a plan's items on a change holds. Items before it stay as they were, so a
steered plan gives the whole epoch, past and future, as a pure function of its cuts.

Take the rows 0 to 5, and a cut that blocks rows 1 and 4 from item 3 on. Row 1 is item 1, and has
come by then. Row 4 would be item 4, and is left out. So the items are the rows 0, 1, 2, 3 and 5.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.planning.origins import Origins
from pipeline.planning.plan import Plan, RowFetcher, Work, count_rows, row_positions
from pipeline.planning.plans import Junction, Selection, woven
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, groups, offsets, span
from pipeline.util.memo import lazy

if TYPE_CHECKING:
    from pipeline.planning.context import Context

Blocked = Mapping[str | None, Ints]
"""The `index` of some source rows, ascending, by their source's name."""

_WINDOW_ROWS = 1024  # looked at together; planning ahead may have to measure them


class Cut(NamedTuple):
    """A change, for one plan."""

    item: int  # the first that it holds for
    is_earlier: bool = False  # whether it is from an earlier epoch, and so holds from the start
    weights: Mapping[str, float] | None = None  # if it is empty, the recipe's own hold again
    blocked: Blocked = MappingProxyType({})
    settings: Mapping[str, Any] = MappingProxyType({})


class Blocklist:
    """For each blocked source row, the place in a stream from which on it is left out."""

    def __init__(self, blocks: Iterable[tuple[int, Blocked]]) -> None:
        parts: dict[str | None, list[Ints]] = {}
        for place, blocked in blocks:
            for source, index in blocked.items():
                parts.setdefault(source, []).append(np.stack([index, np.full_like(index, place)]))
        self._tables = {}
        for source, each in parts.items():
            table = np.concatenate(each, axis=1)
            self._tables[source] = table[:, np.lexsort(table[::-1])]  # a row's earliest is first

    @classmethod
    def of(cls, cuts: Iterable[Cut], place_of: Callable[[int], int] = int) -> Blocklist:
        """That of some cuts. `place_of` turns an item into the units that the stream counts."""
        return cls((0 if cut.is_earlier else place_of(cut.item), cut.blocked) for cut in cuts)

    def places(self, origins: Origins) -> Ints:
        """The place from which on each row is left out, or `ENDLESS`."""
        places = np.full(len(origins.index), ENDLESS)
        for source, (index, starts) in self._tables.items():
            at = np.searchsorted(index, origins.index).clip(max=len(index) - 1)
            found = np.flatnonzero(index[at] == origins.index)
            found = found[origins.source[found] == source]
            places[found] = starts[at[found]]
        return places


def left_out(places: Ints, sizes: Ints, start: int) -> np.ndarray:
    """Which of some neighbouring rows of a stream are left out.

    The first would be at `start`, and each that stays takes up its size. A row is left out if it
    would begin at its place or later.
    """
    gone = places <= start
    begins = start + offsets(np.where(gone, 0, sizes))[:-1]
    freed = 0
    for row in np.flatnonzero(~gone & (places <= begins)).tolist():
        if places[row] <= begins[row] - freed:
            gone[row] = True
            freed += int(sizes[row])
    return gone


def steered(plan: Plan, cuts: Sequence[Cut], context: Context, stage: Any) -> Plan:
    """A stage's plan with some cuts. Blocks that it does not take are seen to after it."""
    own, cuts = plan.steered(cuts)
    cuts = [cut for cut in cuts if cut.blocked]
    if not cuts:
        return own
    if stage._traits_within(context).packed:
        raise ValueError(
            f"Documents cannot be blocked in the packs that reach {stage}. Let Pack lead "
            "straight to GlobalBatch or its Mix, with any Shuffle or Repeat before it."
        )
    if own.layout.remainder == "drop":
        raise ValueError(f"Rows cannot be blocked in the full batches that reach {stage}.")
    has_peers = own.layout.split and context.world_size > 1
    unblocked: Plan
    if has_peers and not own.endless and not own.layout.batched:
        unblocked = _Redealt(own, cuts, context, stage)
    else:
        unblocked = _Unblocked(own, cuts, context)
    unblocked.order_key = own.order_key
    unblocked.changeable = own.changeable
    return unblocked


class Switched(Plan):
    """Rows that one of several plans makes, by their places. All have the same upstream."""

    def __init__(self, plans: Sequence[Plan], firsts: Sequence[int]) -> None:
        super().__init__(plans[0])
        self._plans, self._firsts = plans, np.array(firsts)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        items = positions // self.layout.width
        found = list(groups(np.searchsorted(self._firsts, items, side="right") - 1))
        parts = [self._plans[number].read(positions[at], fetcher) for number, at in found]
        return woven(parts, [at for _, at in found])


class _Unblocked(Selection):
    """A plan without its blocked rows. A batch that loses all its rows is gone too."""

    def __init__(self, upstream: Plan, cuts: Sequence[Cut], context: Context) -> None:
        super().__init__(upstream)
        self._blocklist, self.size_bound = Blocklist.of(cuts), ENDLESS
        self._window = self.layout.items_in(_WINDOW_ROWS)
        self._sums = PrefixSums(self._count, "steer(block=...)" if self.endless else None, True)
        self._starts = [0]  # each window's first item
        self._gone: dict[int, Ints] = {}  # in the windows that have any, the rows' positions
        self._recent = context.recent("unblocked", 8)

    def count(self, limit: int) -> int:
        return self.upstream.count(limit) if self.endless else self._sums.count(limit)

    @lazy
    def full_items(self) -> int:
        return self.size if self.layout.uniform else 0

    @lazy
    def dropped_here(self) -> int:
        return 0 if self.size == ENDLESS else count_rows(self.upstream) - count_rows(self)

    def sizes(self, items: Ints) -> Ints:
        sizes = np.ones_like(items)
        if self.layout.batched:
            numbers, within = self._sums.find(items)
            for number, at in groups(numbers):
                sizes[at] = np.diff(self._recent(self._table, number)[1])[within[at]]
        return sizes

    def locate(self, positions: Ints) -> Ints:
        items, slots = np.divmod(positions, self.layout.width)
        numbers, within = self._sums.find(items)
        located = np.empty_like(positions)
        for number, at in groups(numbers):
            rows, bounds = self._recent(self._table, number)
            located[at] = rows[bounds[within[at]] + slots[at]]
        return located

    def _rows(self, number: int) -> Ints:
        first = number * self._window
        return row_positions(self.upstream, span(first, self.upstream.count(first + self._window)))

    def _table(self, number: int) -> tuple[Ints, Ints]:
        """The upstream positions of the rows that stay in a window, and their items' bounds."""
        rows = self._rows(number)
        rows = np.setdiff1d(rows, self._gone.get(number, rows[:0]), assume_unique=True)
        firsts = np.flatnonzero(np.diff(rows // self.layout.width, prepend=-1))
        return rows, np.append(firsts, len(rows))

    def _count(self, number: int, limit: int) -> int | None:
        if self.upstream.count(number * self._window + 1) <= number * self._window:
            return None
        rows, start = self._rows(number), self._starts[number]
        places = self._blocklist.places(self.upstream.trace(rows))
        if (places < ENDLESS).any():
            item = np.unique(rows // self.layout.width, return_inverse=True)[1]
            last_places = np.zeros(item[-1] + 1, np.int64)  # a batch goes with its last row
            np.maximum.at(last_places, item, places)
            stays = ~left_out(last_places, np.ones_like(last_places), start)
            self._gone[number] = rows[places <= start + offsets(stays)[item]]
        count = len(self._recent(self._table, number)[1]) - 1
        self._starts[number + 1 :] = [start + count]
        return count


class _Redealt(Junction):
    """One rank's finite rows. Each cut takes its blocked rows out of what all ranks have left.

    Ranks that then have more than their share hand their last rows to those that have fewer.
    """

    def __init__(self, own: Plan, cuts: Sequence[Cut], context: Context, stage: Any) -> None:
        super().__init__(ENDLESS, own.layout)
        self._cuts, self._context, self._stage = cuts, context, stage
        self._plans, self._ranks = {context.rank: own}, context.world_size

    def count(self, limit: int) -> int:
        return min(len(self._rows), limit)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        there, rank = np.divmod(self._rows[items], self._ranks)
        return rank, there

    def branch(self, number: int) -> Plan:
        if number not in self._plans:
            context = self._context.but(upstream=(*self._context.upstream, self._stage), cuts={})
            self._plans[number] = context.on_other_rank(number)
        return self._plans[number]

    def inputs(self) -> Sequence[Plan]:
        return [self.branch(self._context.rank)]

    def dropped(self) -> int:
        own = self.branch(self._context.rank)
        return own.dropped() + own.size - self.size  # which is right in the sum over the ranks

    @lazy
    def _rows(self) -> Ints:
        """For each item, its row in some rank's plan, times the number of ranks, plus that rank."""
        context = self._context
        key = context.epoch, context.settings, context.journal, self._ranks
        latest = context.once("redealt", dict[Any, Any])
        if key not in latest:
            latest.clear()
            latest[key] = self._dealt()
        return latest[key][context.rank]  # type: ignore[no-any-return]

    def _dealt(self) -> list[Ints]:
        """Each rank's rows, once the rest has been evened at every cut that takes some out."""
        blocklist = Blocklist.of(self._cuts)
        tables = []  # for each rank: its rows, and the item from which on each is blocked
        for rank in range(self._ranks):
            items = span(0, self.branch(rank).size)
            places = blocklist.places(self.branch(rank).trace(items)) if len(items) else items
            tables.append(np.stack([items * self._ranks + rank, places]))
        for item in sorted({0 if cut.is_earlier else cut.item for cut in self._cuts}):
            rests = [table[:, item:] for table in tables]
            kept = [rest[:, rest[1] > item] for rest in rests]
            if sum(each.size for each in kept) == sum(rest.size for rest in rests):
                continue
            is_going = [table.shape[1] >= item for table in tables]
            for rank, rest in enumerate(_evened(kept, is_going)):
                tables[rank] = np.concatenate([tables[rank][:, :item], rest], axis=1)
        return [table[0] for table in tables]


def _evened(tables: list[Ints], is_going: list[bool]) -> list[Ints]:
    """The same columns, in tables of nearly equal width. A rank that has ended gets none."""
    each, longer = divmod(sum(table.shape[1] for table in tables), sum(is_going))
    turns = np.cumsum(is_going)
    shares = [
        going * (each + (turn <= longer)) for going, turn in zip(is_going, turns, strict=True)
    ]
    pairs = list(zip(tables, shares, strict=True))
    spare = np.concatenate([table[:, share:] for table, share in pairs], axis=1)
    lacking = offsets([max(share - table.shape[1], 0) for table, share in pairs])
    extras = np.split(spare, lacking[1:-1], axis=1)
    return [
        np.concatenate([table[:, :share], extra], axis=1)
        for (table, share), extra in zip(pairs, extras, strict=True)
    ]
