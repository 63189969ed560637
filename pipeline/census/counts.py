"""Running totals of a count per row, such as its tokens, or 1 if a filter keeps it.

The things counted are called units. To find the row that holds a unit, the totals are kept at some
rows, the anchors, and the facts between two anchors are looked up when they are needed.
"""

from __future__ import annotations

import numpy as np

from pipeline.census.facts import CensusPlan
from pipeline.planning.context import Context
from pipeline.planning.plan import Consumed
from pipeline.planning.steering import Blocklist, left_out
from pipeline.util import jobs
from pipeline.util.integers import (
    ENDLESS,
    Ints,
    capped,
    endless_search,
    find,
    groups,
    offsets,
    span,
)
from pipeline.util.memo import Guard, lazy
from pipeline.util.sizes import SIZES

_MOST_EMPTY_ROWS = 2**24
_MOST_MEASURED = 8  # times `CensusPlan.few`, in one go for each thread


class RowCounts:
    """With a complete census it jumps to any row. Otherwise it walks from the first one on."""

    def __init__(self, census: CensusPlan, context: Context) -> None:
        self._census, self._guard = census, Guard()
        self._recent = context.recent("counts", 48)  # three gaps for each lane of a shuffle
        self._anchors, self._totals = span(0, 1), np.zeros((1, 2), np.int64)
        self._jumps: bool | None = None
        self._stride, self._empty_run, self._has_cuts = census.few, 0, False
        self.finished = False  # whether the last anchor is the end

    def count(self, limit: int) -> int:
        """The number of units, or `limit` if there are that many."""
        if self._census.endless:
            return limit if limit and self._census.count(1) else 0
        return min(self._reach(limit), limit)

    def empty_rows(self) -> int:
        """The number of rows that hold no unit."""
        if self._census.endless:
            return 0
        self._reach(ENDLESS)
        return int(self._anchors[-1] - self._totals[-1, 1])

    def find(self, units: Ints) -> tuple[Ints, Ints]:
        """The row that holds each unit, and which of that row's units it is."""
        rows, ordinals = np.empty_like(units), np.empty_like(units)
        with self._guard:
            self._reach(int(units.max(initial=-1)) + 1)
            for gap, at in self._narrowed(units):
                row, ordinals[at] = find(self._bounds(gap), units[at] - self._totals[gap, 0])
                rows[at] = row + self._anchors[gap]
        return rows, ordinals

    def before(self, rows: Ints) -> Ints:
        """The number of units before each row."""
        with self._guard:
            self._start()
            while self._anchors[-1] < rows.max(initial=0) and not self.finished:
                self._advance(everything=False)
            gaps, beyond = find(self._anchors, rows)
            totals: Ints = self._totals[gaps, 0]
            inside = np.flatnonzero(beyond)
            wide = np.diff(self._anchors)[gaps[inside]] > SIZES.counted_rows
            if wide.any():
                totals[inside[wide]] = self._totals_at(rows[inside[wide]])[:, 0]
            for gap, at in groups(gaps[inside[~wide]]):
                places = inside[~wide][at]
                totals[places] += self._bounds(gap)[beyond[places]]
            return totals

    def rows_with(self, units: Ints) -> Ints:
        """For each number of units, a number of leading rows that hold just so many of them."""
        with self._guard:
            self._reach(int(units.max(initial=0)) + 1)
            anchor, beyond = find(self._totals[:, 0], units)
            rows: Ints = self._anchors[anchor]
            rows[beyond > 0] = self.find(units[beyond > 0])[0]
            return rows

    def begun(self, units: int) -> int:
        """How many rows hold some of the first units."""
        if not units:
            return 0
        with self._guard:
            self._reach(units)
            ((gap, _),) = self._narrowed(span(units - 1, units))
            bounds, (before, rows) = self._bounds(gap), self._totals[gap].tolist()
        inside = bounds[: bounds.searchsorted(units - before) + 1]
        return int(rows + np.count_nonzero(inside[1:] != inside[:-1]))

    def counts(self, rows: Ints) -> Ints:
        """The count of each of some rows that `find` has returned."""
        counts = np.empty_like(rows)
        with self._guard:
            gaps, beyond = find(self._anchors, rows)
            for gap, at in groups(gaps):
                bounds = self._bounds(gap)
                counts[at] = bounds[beyond[at] + 1] - bounds[beyond[at]]
        return counts

    def _can_jump(self) -> bool:
        return self._census.has_totals()

    def _units(self, start: int, counts: Ints) -> Ints:
        """The units in the rows from an anchor on, given their counts in the census."""
        return counts

    def _start(self) -> None:
        if self._jumps is None:
            self._jumps = self._can_jump()

    def _reach(self, units: int) -> int:
        """Add anchors until they span so many units, or all there are. Returns what they span."""
        with self._guard:
            if units == ENDLESS and not self.finished:
                _ = self._census.size  # earlier stages' facts come first
                self._census.about_to_count_all()
                self._jumps = self._jumps or None
            if units:
                self._start()
            while self._totals[-1, 0] < units and not self.finished:
                if self._is_far_beyond_a_pass(units):
                    self._census.complete()
                    self._jumps = self._can_jump()
                self._advance(everything=units == ENDLESS)
            return int(self._totals[-1, 0])

    def _is_far_beyond_a_pass(self, units: int) -> bool:
        """Whether the walk has been as long as the source, and would have many times that to go."""
        census, walked = self._census, int(self._anchors[-1])
        is_long = walked >= max(census.layout.source_rows, SIZES.counted_rows)
        is_far = 0 < 4 * int(self._totals[-1, 0]) < units
        return census.endless and not self._jumps and not census.is_complete and is_long and is_far

    def _advance(self, everything: bool) -> None:
        """Add an anchor after the last one. With `everything`, all rows are going to be needed."""
        jobs.stop_if_unwanted()
        start = int(self._anchors[-1])
        if self._jumps:
            self._jump(start)
        else:
            self._walk(start, everything)

    def _jump(self, start: int) -> None:
        """Go by the census's running totals: to the end, or twice as far in an endless stream."""
        census = self._census
        stop = census.count(max(2 * start, census.few)) if census.endless else census.size
        if stop > start:
            self._anchor_at(stop, self._totals_at(span(stop, stop + 1))[0])
        else:
            self.finished = True

    def _walk(self, start: int, everything: bool) -> None:
        """Add up the next rows' own facts, and measure those that the census lacks."""
        census = self._census
        rows = span(start, census.count(start + self._stride))
        counts = census.known(rows) if len(rows) else rows
        if len(counts) == len(rows):
            self._stride = min(2 * self._stride, SIZES.counted_rows)
        elif everything and not census.is_complete:
            census.complete()
            self._jumps = self._can_jump()
            return
        elif not len(counts):
            self._stride = self._rows_to_measure(start)
            counts = census.counts_between(start, start + min(len(rows), self._stride))
        if not len(counts):
            self.finished = True
            return
        stop = start + len(counts)
        units = self._units(start, counts)
        self._anchor_at(
            stop, self._totals[-1] + [units.sum(dtype=np.int64), np.count_nonzero(units)]
        )

    def _rows_to_measure(self, start: int) -> int:
        """Few at first, for a quick start. Then more, but never far ahead of their use."""
        census = self._census
        most = census.helpers if census.fact.python else _MOST_MEASURED * census.helpers
        times = min(max(start // (4 * census.few), 1), most)
        return min(census.few * times, SIZES.counted_rows)

    def _anchor_at(self, stop: int, totals: Ints) -> None:
        """Raises if an endless stream seems never to have another unit."""
        census = self._census
        if totals[0] == self._totals[-1, 0]:
            self._empty_run += stop - int(self._anchors[-1])
        else:
            self._empty_run = 0
        if census.endless and self._empty_run > 2 * census.layout.source_rows:
            census.save()
            if self._empty_run > _MOST_EMPTY_ROWS or census.has_steady_passes or census.is_void():
                raise endless_search(census.stage)
        self._insert(span(stop, stop + 1), totals[None])

    def _narrowed(self, units: Ints) -> list[tuple[int, Ints]]:
        """The gaps that hold these units, each with its units' places, once all are narrow."""
        while True:
            found = list(groups(find(self._totals[:, 0], units)[0]))
            gaps = np.array([gap for gap, _ in found], np.int64)
            starts, stops = self._anchors[gaps], self._anchors[gaps + 1]
            wide = stops - starts > SIZES.counted_rows
            if not wide.any():
                return found
            rows = None if self._has_cuts or self._census.endless else self._census.seek_points()
            if rows is None:
                # Rows are about alike, so a unit's share of a gap says where it is. The middle
                # is tried too, for where they are not.
                firsts = units[[at[0] for _, at in found]] - self._totals[gaps, 0]
                share = firsts / (self._totals[gaps + 1, 0] - self._totals[gaps, 0])
                guess = starts + (share * (stops - starts)).astype(np.int64)
                tried = [
                    guess - SIZES.counted_rows // 2,
                    guess + SIZES.counted_rows // 2,
                    (starts + stops) // 2,
                ]
                rows = np.clip(tried, starts, stops)[:, wide].ravel()
            self._has_cuts = True
            rows = np.setdiff1d(rows, self._anchors)
            self._insert(rows, self._totals_at(rows))

    def _insert(self, rows: Ints, totals: Ints) -> None:
        places = np.searchsorted(self._anchors, rows)
        self._anchors = np.insert(self._anchors, places, rows)
        self._totals = np.insert(self._totals, places, totals, axis=0)

    def _totals_at(self, rows: Ints) -> Ints:
        if not len(rows):
            return self._totals[:0]
        totals = self._census.upstream.totals(self._census.fact.key, rows)
        assert totals is not None
        return totals

    def _bounds(self, gap: int) -> Ints:
        return self._recent(self._offsets, tuple(self._anchors[gap : gap + 2].tolist()))

    def _offsets(self, edges: tuple[int, int]) -> Ints:
        return offsets(self._units(edges[0], self._census.counts_between(*edges).astype(np.int64)))


class RemainingCounts(RowCounts):
    """Without the units of the first rows that were given before the world size changed."""

    @lazy
    def _given(self) -> Ints:
        """The units that were given of the rows before each of the first."""
        return offsets([parts[0] if parts else 0 for parts in self._census.partly_given()])

    def count(self, limit: int) -> int:
        given = int(self._given[-1])
        units = super().count(capped(limit + given))
        return units if units == ENDLESS else max(units - given, 0)

    def find(self, units: Ints) -> tuple[Ints, Ints]:
        if len(self._given) > 1:
            firsts = self.before(span(0, len(self._given) - 1))
            units = units + self._given[np.searchsorted(firsts, units, side="right")]
        return super().find(units)

    def before(self, rows: Ints) -> Ints:
        return super().before(rows) - self._given_before(rows)

    def given(self, rows: Ints) -> Ints:
        """The number of units that were given of each row."""
        return self._given_before(rows + 1) - self._given_before(rows)

    def consumed(self, units: Consumed) -> Consumed:
        """How far a reader has got in the rows, given how far it has got in their units."""
        if not units.items:
            return units
        rows, ordinals = self.find(span(units.items - 1, units.items))
        whole = int(ordinals[0]) + (not units.partial)
        is_used_up = whole == self.counts(rows)[0]
        return Consumed(int(rows[0]) + 1, () if is_used_up else (whole, *units.partial))

    def _given_before(self, rows: Ints) -> Ints:
        return self._given[np.minimum(rows, len(self._given) - 1)]


class SteeredCounts(RemainingCounts):
    """Where a blocked row holds no unit. That goes by the units before it, so it never jumps."""

    def __init__(self, census: CensusPlan, context: Context, blocklist: Blocklist) -> None:
        super().__init__(census, context)
        self._blocklist = blocklist

    def _can_jump(self) -> bool:
        return False

    def _units(self, start: int, counts: Ints) -> Ints:
        places = self._blocklist.places(self._census.trace(span(start, start + len(counts))))
        before = int(self._totals[np.searchsorted(self._anchors, start), 0])
        return np.where(left_out(places, counts, before), 0, counts)
