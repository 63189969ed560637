"""The plan of a `GlobalBatch`: which items of which virtual ranks a real rank has in each update.

An update has `size` slots, which go to the virtual ranks in equal runs. Real rank `r` of `R` takes
the slots from `r * size // R` on. A slot stays empty once its virtual rank has run out.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.epoch.ramp import Ramp
from pipeline.epoch.virtual import VirtualRanks
from pipeline.planning.order import Mark
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Plan, Root, RowFetcher, Work, count_rows
from pipeline.planning.plans import woven
from pipeline.util.integers import ENDLESS, Ints, capped, find, groups, offsets, runs, span
from pipeline.util.memo import lazy


class Batches(NamedTuple):
    """What a rank makes of some steps: an item for each, or the micro-batches of each update."""

    steps: Ints
    firsts: Ints  # the slot, among the step's real rows, of the batch's first
    real: Ints  # the number of real rows
    heights: Ints  # the number of rows with filler

    def positions(self, width: int) -> Ints:
        """The positions of all the real rows in a plan of this width."""
        return runs(self.steps * width + self.firsts, self.real)

    def take(self, at: Any) -> Batches:
        """Some of these batches."""
        return Batches(*(field[at] for field in self))


class _Runs(NamedTuple):
    """A rank's rows in some updates, as runs: one for each virtual rank, or for each batch."""

    update: Ints  # which of those updates the run is in
    virtual: Ints
    start: Ints  # a position in that virtual rank's plan
    rows: Ints


class Updates(Root):
    """Its items are updates, and all ranks have as many. An item's rows are this rank's part."""

    changeable = frozenset(("size", "pack length"))

    def __init__(self, virtual: VirtualRanks, rank: int, world_size: int) -> None:
        self.virtual, gather = virtual, virtual.gather
        self._rank, self._world_size = rank, world_size
        self._own, self._remainder = self.virtual.read_by(self._rank), gather.remainder
        like, count = self.virtual.plan(self._own[0]), self.virtual.count
        self._inner = like.layout
        self.has_batches = self._inner.batched  # whether the micro-batches are made upstream
        self._micro = 1 if self._inner.batched else gather.micro
        self.ramp: Ramp = self.virtual.ramp
        most = max(int(self._slots(self.ramp.counts * count, self._rank).max()), 1)
        layout = self._inner.but(
            width=most * self._inner.width,
            usual_rows=most * (self._inner.usual_rows or self._inner.width),
            remainder="ragged",
            window_parts=1,
        )
        super().__init__(ENDLESS, layout)
        self.endless = like.endless
        is_fixed = len(set(gather.sizes.values())) == 1 and not self._inner.batched
        self.global_batch_size: int | None = gather.sizes[0] if is_fixed else None
        self.order_key = {
            "size": Mark(lambda: sorted(map(list, gather.sizes.items())), _sizes_text),
            "remainder": gather.remainder,
            "virtual_ranks": count,
            "pack length": self.virtual.pack_length,
            "batches of": self._inner.width,
            **{each.name: each for each in (self.virtual.most_parts, self.virtual.divides_fixed)},
        }

    def inputs(self) -> Sequence[Plan]:
        return [self.virtual.plan(number) for number in self._own]

    # Counting.

    def count(self, limit: int) -> int:
        """Other ranks' streams are counted only once this rank's own have run out."""
        if not limit:
            return 0
        _ = self._is_checked
        plans = map(self.virtual.plan, itertools.chain(self._own, range(self.virtual.count)))
        if self._remainder == "drop":
            needed = self.ramp.items_in(limit)
            least = min(plan.count(needed) for plan in plans)
            if least < needed and self.ramp.whole_updates(least) == 0:
                self._require_few_rows()
            return limit if least == needed else max(self.ramp.whole_updates(least), 0)
        needed, most = capped(self.ramp.items_in(limit - 1) + 1), 0
        for plan in plans:
            if (most := max(most, plan.count(ENDLESS if limit == ENDLESS else needed))) >= needed:
                return limit
        return self.ramp.whole_updates(most - 1) + 1

    def _require_few_rows(self) -> None:
        """Raise if `"drop"` leaves no update only because some virtual rank is short of items."""
        count, each = self.virtual.count, self.ramp.items_in(1)
        sizes = [self.virtual.plan(number).count(count * each) for number in range(count)]
        if not self.virtual.legs and sum(sizes) >= count * each:
            raise ValueError(
                f"GlobalBatch would drop every row, since one of its {count} virtual ranks has "
                f"only {min(sizes)}. Filter before SplitByNode, shuffle there, or use "
                "remainder='keep'."
            )

    @lazy
    def _is_checked(self) -> bool:
        self.virtual.require_rows_to_repeat()
        return True

    def sizes(self, items: Ints) -> Ints:
        found = self._runs(items)
        return np.bincount(found.update, found.rows, len(items)).astype(np.int64)

    @lazy
    def full_items(self) -> int:
        """These are also without filler."""
        if self.global_batch_size is None or not self.size:
            return 0
        first = self.batches(span(0, 1))
        if not first.real.sum() == first.heights.sum() == self.layout.width:
            return 0
        if self.size == ENDLESS:
            return ENDLESS
        return min(self.size, *(self.ramp.whole_updates(plan.size) for plan in self.inputs()))

    def is_full(self, update: int) -> bool:
        """Whether no slot of an update is empty, on any rank."""
        needed, numbers = self.ramp.items_in(update + 1), range(self.virtual.count)
        return all(self.virtual.plan(number).count(needed) == needed for number in numbers)

    def dropped(self) -> int:
        if self._rank or self.size == ENDLESS:  # rank 0 counts those of all the virtual ranks
            return 0
        plans, used = map(self.virtual.plan, range(self.virtual.count)), self.size
        return sum(plan.dropped() + count_rows(plan, self.ramp.items_in(used)) for plan in plans)

    def batches(self, updates: Ints) -> Batches:
        """This rank's micro-batches in some updates. Those of filler alone come last."""
        counts, found = self._micro_batches(updates), self._runs(updates)
        update, number = np.repeat(span(0, len(updates)), counts), runs(0, counts)
        if self._inner.batched:
            real = np.zeros_like(update)
            real[number < np.bincount(found.update, minlength=len(updates))[update]] = found.rows
            least: Any = self._inner.width if self._inner.remainder in ("pad", "drop") else 1
        else:
            rows = np.bincount(found.update, found.rows, len(updates)).astype(np.int64)
            each, longer = np.divmod(rows, counts)
            real = each[update] + (number < longer[update])
            most = np.minimum(self._most_slots(updates), self._micro or ENDLESS)
            least = most[update] if self._remainder == "pad" else 1
        before = offsets(real)[:-1]
        firsts = before - before[offsets(counts)[:-1]][update]
        return Batches(updates[update], firsts, real, np.maximum(real, least))

    def micro_batches_when_full(self) -> list[int]:
        """How many micro-batches a full update has, for each size. It is in ascending order."""
        slots = -(-self.ramp.counts * self.virtual.count // self._world_size)
        return sorted(set((-(-slots // (self._micro or slots))).tolist()))

    def _micro_batches(self, updates: Ints) -> Ints:
        """How many there are in each update, on every rank.

        If any rank has all its slots filled, it is the number for a full update. So such a rank
        needs to count no other's stream.
        """
        slots, sizes = self._most_slots(updates), self.ramp.each(updates) * self.virtual.count
        short, items = np.full(len(updates), self._remainder == "keep"), np.zeros_like(updates)
        for rank in (self._rank, *range(self._world_size)):
            if not short.any():
                break
            theirs = self._items(updates[short], rank)[1].sum(axis=1)
            items[short] = np.maximum(items[short], theirs)
            short[short] = theirs < self._slots(sizes[short], rank)
        return np.asarray(-(-np.where(short, items, slots) // (self._micro or slots)))

    def _slots(self, sizes: Ints, rank: int) -> Ints:
        """How many slots a real rank has in updates of these sizes."""
        return (rank + 1) * sizes // self._world_size - rank * sizes // self._world_size

    def _most_slots(self, updates: Ints) -> Ints:
        return -(-self.ramp.each(updates) * self.virtual.count // self._world_size)

    def _items(self, updates: Ints, rank: int) -> tuple[Ints, Ints]:
        """For each update and each virtual rank that a rank reads: the first item, and how many."""
        numbers, count = self.virtual.read_by(rank), self.virtual.count
        before, each = self.ramp.before(updates)[:, None], self.ramp.each(updates)[:, None]
        starts, stops = (
            before + np.clip(edge * each * count // self._world_size - each * numbers, 0, each)
            for edge in (rank, rank + 1)
        )
        ends = zip(numbers, stops.max(axis=0, initial=0).tolist(), strict=True)
        there = np.array([self.virtual.plan(number).count(end) for number, end in ends])
        return starts, np.clip(there - starts, 0, stops - starts)

    def _runs(self, updates: Ints) -> _Runs:
        starts, counts = (each.ravel() for each in self._items(updates, self._rank))
        update, virtual = np.divmod(span(0, len(starts)), len(self._own))
        virtual += self._own[0]
        if not self._inner.batched:
            return _Runs(update, virtual, starts, counts)
        batches, virtual = runs(starts, counts), np.repeat(virtual, counts)
        rows = np.empty_like(batches)
        for number, at in groups(virtual):
            rows[at] = self.virtual.plan(number).sizes(batches[at])
        return _Runs(np.repeat(update, counts), virtual, batches * self._inner.width, rows)

    # Reading.

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        virtual, there = self._located(positions)
        if self.virtual.share_a_stream:
            items, slots = np.divmod(there, width := self.virtual.dealt_rows)
            dealt = (items * self.virtual.count + virtual) * width + slots
            return self.virtual.undivided[-1].read(dealt, fetcher)
        found = list(groups(virtual))
        parts = [self.virtual.plan(n).read(there[at], fetcher.stream(n)) for n, at in found]
        return woven(parts, [at for _, at in found])

    def trace(self, positions: Ints) -> Origins:
        virtual, there = self._located(positions)
        found = list(groups(virtual))
        parts = [self.virtual.plan(number).trace(there[at]) for number, at in found]
        return Origins.merge(parts, [at for _, at in found])

    def _located(self, positions: Ints) -> tuple[Ints, Ints]:
        """The virtual rank that each of these rows is from, and its position there."""
        updates, slots = np.divmod(positions, self.layout.width)
        needed, which = np.unique(updates, return_inverse=True)
        found = self._runs(needed)
        bounds = offsets(found.rows)
        run, within = find(bounds, bounds[np.searchsorted(found.update, which)] + slots)
        return found.virtual[run], found.start[run] + within

    def notes(self) -> Mapping[str, int | str]:
        notes: dict[str, int | str] = {"virtual ranks": f"{self.virtual.count:,}"}
        if not self._rank and 0 < self.size < ENDLESS and not self.is_full(self.size - 1):
            least = min(self.virtual.plan(number).size for number in range(self.virtual.count))
            notes["short updates"] = self.size - max(self.ramp.whole_updates(least), 0)
        return notes


def _sizes_text(sizes: list[Any]) -> str:
    return str(sizes[0][1] if len(sizes) == 1 else dict(sizes))
