"""The kinds of plan that stages build on: selecting items, joining plans and changing rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows
from pipeline.planning.chance import noting_chance, sparing
from pipeline.planning.layout import Layout
from pipeline.planning.origins import Origins, SourceRow, Tally
from pipeline.planning.plan import (
    Consumed,
    Fact,
    Partial,
    Plan,
    Root,
    RowFetcher,
    SourceFact,
    Work,
    in_parts,
)
from pipeline.util.integers import ENDLESS, Ints, capped, distinct, groups, span
from pipeline.util.memo import lazy


def then(work: Work, change: Callable[[Rows], Rows]) -> Work:
    """Work that changes the rows which other work makes. Rows that have failed are left alone."""
    return partial(_changed, work, change)


def _changed(work: Work, change: Callable[[Rows], Rows]) -> Rows:
    return work().changed_by(change)


def woven(parts: Sequence[Work], places: Sequence[Ints]) -> Work:
    """Work that does several, and puts each one's rows at the places given for them."""
    return parts[0] if len(parts) == 1 else partial(_woven, parts, places)


def _woven(parts: Sequence[Work], places: Sequence[Ints]) -> Rows:
    return Rows.merge([make() for make in parts], places)


def with_salted_copies(work: Work, copies: np.ndarray, salts: Ints) -> Rows:
    """Gives each row that is a later copy of another a random seed of its own."""
    rows = work()
    return rows.but(identity=np.where(copies, rows.salted(salts).identity, rows.identity))


def done(rows: Rows) -> Work:
    """Work whose rows are made already."""
    return partial(Rows.concat, [rows])


class Selection(Plan):
    """Yields upstream items, chosen and ordered by `pick`."""

    def pick(self, items: Ints) -> Ints:
        """For each of this plan's items, the upstream item that it is."""
        raise NotImplementedError

    def locate(self, positions: Ints) -> Ints:
        """The upstream position of each of these rows."""
        width = self.layout.width
        if width == 1:
            return self.pick(positions)
        return self.pick(positions // width) * width + positions % width

    @lazy
    def full_items(self) -> int:
        return (
            self.size
            if self.layout.uniform or self.upstream.full_items == self.upstream.size
            else 0
        )

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        return self.upstream.read(self.locate(positions), fetcher)

    def sizes(self, items: Ints) -> Ints:
        if self.layout.uniform:
            return np.full_like(items, self.layout.width)
        return self.upstream.sizes(self.pick(items))

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        return self.upstream.facts(key, self.locate(positions))

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        self.upstream.record(key, self.locate(positions), facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        return None

    def outputs_before(self, items: Ints) -> Ints | None:
        return None

    def consumed_upstream(self, consumed: Consumed) -> Consumed | None:
        return None

    def partly_given(self) -> Sequence[Partial]:
        return ()

    def trace(self, positions: Ints) -> Origins:
        return self.upstream.trace(self.locate(positions))

    def holding(self, row: SourceRow, stop: int) -> Ints:
        stop = self.count(stop)
        found = self.upstream.holding(row, self.reach(stop)) if stop else span(0, 0)
        return self.inverse(found, stop) if len(found) else found

    def _tally_of_parts(self, stop: int) -> Tally | None:
        return None

    def reach(self, stop: int) -> int:
        """A number of leading upstream items that hold all the rows of the first `stop` items."""
        ends = (int(self.locate(each).max()) for each in in_parts(self, span(0, stop)))
        return max(ends, default=0) // self.upstream.layout.width + 1

    def inverse(self, there: Ints, stop: int) -> Ints:
        """The positions in the first `stop` items that `locate` takes to any of these."""
        return self.inverse_among(there, span(0, stop))

    def inverse_among(self, there: Ints, items: Ints) -> Ints:
        """The same for some items, by trying each of their rows."""
        found = [each[np.isin(self.locate(each), there)] for each in in_parts(self, items)]
        return np.concatenate([items[:0], *found])


class Slice(Selection):
    """`upstream[start:stop:step]`."""

    def __init__(self, upstream: Plan, start: int, stop: int = ENDLESS, step: int = 1) -> None:
        super().__init__(upstream)
        self._bounds, self.step = (start, stop), step
        self.endless = upstream.endless and stop == ENDLESS
        self.size_bound = ENDLESS if stop == ENDLESS else len(range(start, stop, step))

    @lazy
    def bounds(self) -> tuple[int, int]:
        """The upstream items at which the slice starts and stops."""
        return self._bounds

    def count(self, limit: int) -> int:
        start, stop = self.bounds
        last = capped(start + (limit - 1) * self.step + 1) if limit < ENDLESS else ENDLESS
        return self._among(self.upstream.count(min(stop, last))) if limit and start < stop else 0

    @lazy
    def full_items(self) -> int:
        if self.size_bound < ENDLESS and not self.upstream.endless:
            return 0  # or `Take` would have all of its upstream counted
        return self._among(min(self.bounds[1], self.upstream.full_items))

    def pick(self, items: Ints) -> Ints:
        return self.bounds[0] + items * self.step

    def totals(self, key: Any, items: Ints) -> Ints | None:
        ends = self.pick(np.append(0, items))
        totals = self.upstream.totals(key, ends) if self.step == 1 and self.count(1) else None
        return None if totals is None else totals[1:] - totals[0]

    def outputs_before(self, items: Ints) -> Ints:
        return np.clip(-((self.bounds[0] - items) // self.step), 0, self.size)

    def seek_points(self) -> Ints | None:
        points = self.upstream.seek_points()
        if points is None:
            return None
        first, stop = np.searchsorted(points, self.bounds)  # a rank's run has few of them
        return distinct(np.append(self.outputs_before(points[first:stop]), [0, self.size]))

    def reach(self, stop: int) -> int:
        return self.bounds[0] + (stop - 1) * self.step + 1

    def inverse(self, there: Ints, stop: int) -> Ints:
        items, slots = np.divmod(there, self.layout.width)
        items, skipped = np.divmod(items - self.bounds[0], self.step)
        is_here = (items >= 0) & (items < stop) & (skipped == 0)
        return np.asarray((items * self.layout.width + slots)[is_here])

    def _tally_of_parts(self, stop: int) -> Tally | None:
        return self.upstream.tally(stop) if (self.bounds[0], self.step) == (0, 1) else None

    def _among(self, first_items: int) -> int:
        """How many of the upstream's first items are in the slice."""
        if first_items == ENDLESS:
            return ENDLESS
        return len(range(self.bounds[0], first_items, self.step))


class Junction(Root):
    """Yields the items of several plans, which are called its branches."""

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        """The number of the branch that each item comes from, and which item it is there."""
        raise NotImplementedError

    def branch(self, number: int) -> Plan:
        """The plan with this number."""
        raise NotImplementedError

    def fetcher_of(self, number: int, fetcher: RowFetcher) -> RowFetcher:
        """The fetcher that a branch is read through."""
        return fetcher

    def labelled(self, work: Work, number: int) -> Work:
        """Work whose rows are marked as coming from a branch."""
        return work

    def traced(self, origins: Origins, number: int) -> Origins:
        """Origins with the same marks as `labelled` gives to the rows."""
        return origins

    def within(self, row: SourceRow, number: int) -> SourceRow | None:
        """The inverse of `traced`: a row as a branch names it, or None if it is not from there."""
        return row

    def holding(self, row: SourceRow, stop: int) -> Ints:
        items, reached = span(0, self.count(stop)), dict[int, int]()
        for positions in in_parts(self, items):
            for number, there, _ in self._row_routes(positions):
                reached[number] = max(reached.get(number, 0), int(there.max()))
        inside = {}
        for number, last in reached.items():
            if theirs := self.within(row, number):
                branch = self.branch(number)
                inside[number] = branch.holding(theirs, last // branch.layout.width + 1)
        found = [items[:0]]
        for positions in in_parts(self, items) if any(map(len, inside.values())) else ():
            for number, there, at in self._row_routes(positions):
                if len(inside.get(number, ())):
                    found.append(positions[at[np.isin(there, inside[number])]])
        return np.sort(np.concatenate(found))

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        routes = self._row_routes(positions)
        parts = []
        for number, there, _ in routes:
            work = self.branch(number).read(there, self.fetcher_of(number, fetcher))
            parts.append(self.labelled(work, number))
        return woven(parts, [at for _, _, at in routes])

    def trace(self, positions: Ints) -> Origins:
        routes = self._row_routes(positions)
        parts = [self.traced(self.branch(n).trace(there), n) for n, there, _ in routes]
        return Origins.merge(parts, [at for _, _, at in routes])

    def sizes(self, items: Ints) -> Ints:
        sizes = np.full_like(items, self.layout.width)
        for number, there, at in () if self.layout.uniform else self._routes(items):
            sizes[at] = self.branch(number).sizes(there)
        return sizes

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return [found for plan in self.inputs() for found in plan.at_sources(fact)]

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        routes = self._routes(positions)
        parts = [self.branch(number).facts(key, there) for number, there, _ in routes]
        return columns.merge(parts, [at for _, _, at in routes])

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        for number, there, at in self._routes(positions):
            self.branch(number).record(key, there, columns.take(facts, at))

    def _routes(self, items: Ints) -> list[tuple[int, Ints, Ints]]:
        """For each branch: its number, its items that are among these, and their places."""
        numbers, there = self.route(items)
        return [(number, there[at], at) for number, at in groups(numbers)]

    def _row_routes(self, positions: Ints) -> list[tuple[int, Ints, Ints]]:
        if not self.layout.batched:
            return self._routes(positions)
        items, slots = np.divmod(positions, self.layout.width)
        routes = self._routes(items)
        return [(n, there * self.branch(n).layout.width + slots[at], at) for n, there, at in routes]


class Steerable(Junction):
    """The plan of a named mix, which can go on from a saved state with other options."""

    def progress(self, items: int) -> Any:
        """JSON values that say what the first items took. They come back in `Context.legs`."""
        raise NotImplementedError

    def phases(self) -> list[dict[str, Any]]:
        """For `explain`, a line for each source in each phase."""
        raise NotImplementedError

    def sources(self) -> dict[str | None, Layout]:
        """The layout of each source, by its name."""
        raise NotImplementedError


def sources_of(plan: Plan) -> dict[str | None, Layout]:
    """For the plan of a recipe's first stage, the layout of each `source`."""
    return plan.sources() if isinstance(plan, Steerable) else {None: plan.layout}


class Mapped(Plan):
    """Changes each row on its own. `reads` and `writes` name its columns, where they are known."""

    rowwise = True
    is_random = False  # whether a row changes otherwise in each epoch
    details: Callable[[], Mapping[str, str]] | None = None  # for `notes`

    def __init__(
        self,
        upstream: Plan,
        change: Callable[[Rows], Rows],
        *,
        content_key: Any,
        schema: pa.Schema | None = None,
        reads: Iterable[str] | None = None,
        writes: Iterable[str] | None = None,
    ) -> None:
        super().__init__(upstream)
        self.content_key, self.reads, self.writes = content_key, reads, writes
        self._avoided: set[Any] = set()  # the keys of the facts that `change` looks out for
        before = upstream.layout
        known = before.known_columns.union(writes or ())
        if schema is None and before.schema is not None:
            known = known.union(before.schema.names)
        self.layout = before.but(schema=schema, known_columns=known)
        self.change_by(change)

    def change_by(self, change: Callable[[Rows], Rows]) -> None:
        """Set the function that changes the rows."""
        self.change, self._of_good_rows = change, partial(Rows.changed_by, change=change)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        return then(self.upstream.read(positions, fetcher), self.change)

    def notes(self) -> Mapping[str, int | str]:
        return self.details() if self.details else {}

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        if fact.avoids_chance and fact.columns is None and fact.key not in self._avoided:
            self._avoided.add(fact.key)
            self.change_by(partial(noting_chance, self.change, self.content_key, self.is_random))
        if fact.avoids_chance and fact.columns is not None and self.is_random:
            self._go_round(fact)
        elif fact.columns is None or self.writes is None or fact.columns.intersection(self.writes):
            measure = partial(_measure_changed, self._of_good_rows, fact.measure)
            # A column that the fact reads may come from here, and then the source lacks it.
            is_vague = self.writes is None and self.upstream.layout.schema is None
            reads = None if is_vague else self.reads
            fact = fact.through(self.content_key, measure, reads, self.writes or ())
            fact = fact.but(reads_index=fact.reads_index or self.reads_index)
        return self.upstream.at_sources(fact)

    def _go_round(self, fact: Fact) -> None:
        """The census does not run this change, which then must leave the fact's columns alone."""
        if fact.key not in self._avoided:
            self._avoided.add(fact.key)
            names = fact.columns or ()
            self.change_by(partial(sparing, self.change, self.content_key, fact.stage, names))


def _measure_changed(
    change: Callable[[Rows], Rows], measure: Callable[[Rows], pa.Array], rows: Rows
) -> pa.Array:
    return rows.derived(change).derived(measure)
