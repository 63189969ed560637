"""A plan is a stage bound to its upstream, for one epoch and one rank.

A plan knows how many items it has, and which upstream rows each item is made of. An item is a row,
or after `Batch` a batch. Rows are addressed by position: slot `s` of item `i` is at
`i * layout.width + s`. A row is thus an item of width 1, and one arithmetic serves both.

Making a plan computes nothing. Counts are worked out when they are asked for, and only as far.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.rows import Rows
from pipeline.planning.layout import Layout
from pipeline.planning.origins import Origins, SourceRow, Tally
from pipeline.storage.reads import Reads
from pipeline.util.integers import ENDLESS, Ints, distinct, runs, span
from pipeline.util.memo import Record, lazy

_WALKED_ROWS = 2**15

Work = Callable[[], Rows]
"""Makes some rows out of source rows that it holds. It refers to stages but to no plan, so that it
can be sent to a worker."""

Partial = tuple[int, ...]
"""How much of one row has been used, if only a part has: for each stage that divides the row, from
upstream to downstream, a number of its parts. So `(2, 5)` before `FlatMap | Pack` is the first two
chunks and five tokens of the third. `()` stands for a row that is used wholly, or not at all."""


class Consumed(NamedTuple):
    """How far a reader has got in a plan."""

    items: int  # the number of leading items that it has used, wholly or in part
    partial: Partial = ()  # of the last of them


@dataclasses.dataclass(frozen=True)
class Fact(Record):
    """Something that planning has to know about every row, such as its number of tokens."""

    key: Any  # the place in the recipe of the stage that asks
    stage: str  # that stage's name, for messages
    measure: Callable[[Rows], pa.Array]  # gives one value for each row
    columns: frozenset[str] | None  # those that `measure` reads; None for all
    content_key: tuple[Any, ...]  # the `Plan.content_key` of each stage that `measure` runs
    python: bool  # whether one of those stages runs a user's code
    endless: (
        bool  # whether the stage that asks is in an endless stream, which needs no whole census
    )
    reads_index: bool = False  # whether `measure` looks at the rows' `index`
    avoids_chance: bool = False  # whether it must not depend on the random maps upstream
    listed: bool = False  # whether a source row turns into several, and so has a list of facts
    part: Plan | None = None  # the last plan before the stage that leaves source rows out
    reads: tuple[Reads, ...] = ()  # what the functions in those stages have read as they ran
    # A column and a function of its lists' lengths, if that gives the same values as `measure`.
    from_lengths: tuple[str, Callable[[Ints], pa.Array]] | None = None

    def through(
        self,
        content_key: Any,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        writes: Iterable[str] = (),
    ) -> Fact:
        """This fact as a function of the rows that go into a row-wise stage upstream.

        `measure` runs that stage and then this fact's own. `reads` and `writes` are its columns.
        """
        known = self.columns is not None and reads is not None
        needed = frozenset(self.columns or ()).difference(writes).union(reads or ())
        content = (content_key, *self.content_key)
        columns = needed if known else None
        return self.but(measure=measure, columns=columns, content_key=content, from_lengths=None)


class SourceFact(NamedTuple):
    """A fact as a function of one source's rows, and the `SourcePlan` of that source."""

    source: Any
    fact: Fact


class RowFetcher:
    """Gives plans the rows of their sources. The kinds of fetcher are in `scanning/scan.py`."""

    rehearsing = False
    """Whether the fetcher only notes which rows are asked for. The resulting work is never run."""

    def fetch(self, source: Any, positions: Ints) -> Rows:
        """The rows at these positions of a source's `Shards`."""
        raise NotImplementedError

    def note(self, source: Any, positions: Ints) -> None:
        """Hear of the rows that are read from a source which is made of other sources."""

    def window(self, windowed: Any, number: int) -> RowFetcher:
        """A fetcher that can give the rows of one window of a `Windowed` plan in any order."""
        return self

    def lane(self, number: int) -> RowFetcher:
        """A fetcher that keeps a place of its own in the files."""
        return self

    def stream(self, number: int) -> RowFetcher:
        """A fetcher for one virtual rank, which has lanes and windows of its own."""
        return self

    def anywhere(self) -> RowFetcher:
        """A fetcher that picks single rows out of sources that allow it."""
        return self

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        """`plan.read`, where later requests need the rows in the mask `again` too, made once."""
        return plan.read(positions, self)


class Plan:
    """Passes its upstream's items through. A subclass overrides what its stage changes.

    The methods are in five groups: counting, reading, facts, resuming and describing.
    docs/architecture.md takes a stage through them.
    """

    order_key: Mapping[str, Any] | None = None
    """The stage's options that decide the order of rows, by name, and alike on all ranks. A saved
    state holds them: see `order.py`. None if the stage leaves the order alone."""

    changeable: frozenset[str] = frozenset()
    """The names in `order_key` that may differ when a state is loaded with `allow_changes`."""

    content_key: Any = None
    """What the stage adds to the things that decide a row's values: any value that `fingerprint`
    can hash, usually the stage itself. `keys.py` names the census and a `Cache`'s parts by it."""

    reads_index = False
    """Whether the values that the stage makes depend on the rows' `index`."""

    rowwise = False
    """Whether rows keep their order, and what comes of a row depends on that row alone."""

    repeats = False
    """Whether the plan goes through its upstream several times."""

    waits: str | None = None
    """Why it has turned out to need a whole census before its first item, if it has."""

    shards: Any = None
    """In the plan of a source, that source's `Shards`."""

    def __init__(self, upstream: Plan) -> None:
        self.upstream = upstream
        self.layout: Layout = upstream.layout
        self.endless: bool = upstream.endless  # then it has either no end or no items
        self.size_bound: int = upstream.size_bound  # the most items, as known without counting

    def inputs(self) -> Sequence[Plan]:
        """The plans that this one reads from."""
        return [self.upstream]

    # Counting.

    def count(self, limit: int) -> int:
        """The number of items, or `limit` if there are that many. It counts no further."""
        return self.upstream.count(limit)

    @lazy
    def size(self) -> int:
        """The number of items, or `ENDLESS`. This may take a whole census."""
        return self.count(ENDLESS)

    def sizes(self, items: Ints) -> Ints:
        """The number of rows in each of these items."""
        return self.upstream.sizes(items)

    @lazy
    def full_items(self) -> int:
        """A number of leading items that are sure to have `layout.width` rows. 0 is always safe."""
        return self.upstream.full_items

    @lazy
    def dropped_here(self) -> int:
        """The number of upstream rows that are in none of this plan's items."""
        return 0

    def dropped(self) -> int:
        """The rows dropped by this plan and all upstream. The sum over the ranks has each once."""
        return 0 if self.size == ENDLESS else self.dropped_here + self.upstream.dropped()

    # Reading.

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        """Fetch the source rows behind the rows at these positions. Returns the work that is left.

        The work gives one row for each position, in the order of the positions.
        """
        return self.upstream.read(positions, fetcher)

    def outputs_before(self, items: Ints) -> Ints | None:
        """For each upstream item, the number of this plan's items that come from earlier ones.

        None if this plan changes the order.
        """
        return items

    def seek_points(self) -> Ints | None:
        """The items at which reading can start cheaply, ascending, and then the size.

        A shuffle permutes the stretches between them. None if reading has to start at item 0.
        """
        points = self.upstream.seek_points()
        points = None if points is None else self.outputs_before(points)
        return None if points is None else distinct(np.append(points, [0, self.size]))

    # Facts. A census is kept by source row, so these translate positions as `read` does.

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        """A fact about this plan's rows, as a fact about the rows of each source behind it."""
        return self.upstream.at_sources(fact)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        """The census's values for the fact with this `key` and these rows; null where unknown."""
        return self.upstream.facts(key, positions)

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        """Add the values of a fact for these rows to the census."""
        self.upstream.record(key, positions, facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        """For each item, a pair: a fact's sum over all earlier rows, and how many are not 0.

        It comes from the stored totals of a complete census, without a look at each row's fact.
        None if the census is incomplete, or this plan's order does not allow that.
        """
        return self.upstream.totals(key, items)

    # Resuming on other ranks, and changing course.

    def consumed_upstream(self, consumed: Consumed) -> Consumed | None:
        """How far a reader has got upstream, given how far it has got in this plan.

        None if this plan's first items are not made of the upstream's first items.
        """
        return consumed

    def partly_given(self) -> Sequence[Partial]:
        """For the first rows, the part of each that was given before the world size changed."""
        return self.upstream.partly_given()

    def steered(self, cuts: Sequence[Any]) -> tuple[Plan, Sequence[Any]]:
        """This plan with the `Cut`s that it takes itself, and the others: see `steering.py`."""
        return self, cuts

    # Describing.

    def trace(self, positions: Ints) -> Origins:
        """The source rows behind the rows at these positions. With a census, it reads nothing."""
        return self.upstream.trace(positions)

    def holding(self, row: SourceRow, stop: int) -> Ints:
        """The inverse of `trace`: the positions in the first `stop` items that hold a row."""
        return self.upstream.holding(row, stop)

    def tally(self, stop: int) -> Tally | None:
        """What the first `stop` items hold, if that is known without tracing them."""
        if self.layout.is_plain:
            return Tally({(None, "rows"): count_rows(self, 0, stop)})
        return self._tally_of_parts(self.count(stop))

    def _tally_of_parts(self, stop: int) -> Tally | None:
        """`tally` where rows are packs, or have names. There are at least `stop` items."""
        return self.upstream.tally(stop)

    def notes(self) -> Mapping[str, int | str]:
        """Details for `explain`, by name. Numbers are summed over the ranks."""
        return {}


class Root(Plan):
    """A plan that has no single upstream: that of a source's rows, or of several plans joined."""

    def __init__(self, size: int, layout: Layout) -> None:
        self.layout, self.size_bound, self.endless = layout, size, False

    def inputs(self) -> Sequence[Plan]:
        return []

    def count(self, limit: int) -> int:
        return min(self.size_bound, limit)

    def sizes(self, items: Ints) -> Ints:
        return np.ones_like(items)

    @lazy
    def full_items(self) -> int:
        return self.size if self.layout.uniform else 0

    def dropped(self) -> int:
        return self.dropped_here

    def seek_points(self) -> Ints | None:
        return None

    def totals(self, key: Any, items: Ints) -> Ints | None:
        return None

    def consumed_upstream(self, consumed: Consumed) -> Consumed | None:
        return None

    def partly_given(self) -> Sequence[Partial]:
        return ()

    def _tally_of_parts(self, stop: int) -> Tally | None:
        return None

    def holding(self, row: SourceRow, stop: int) -> Ints:
        return traced_to(self, row, span(0, self.count(stop)))


def traced_to(plan: Plan, row: SourceRow, items: Ints) -> Ints:
    """The positions in some items that hold a source row, found by tracing all of them."""
    found = [items[:0]]
    for positions in in_parts(plan, items):
        origins = plan.trace(positions)
        lines = np.flatnonzero(origins.index == row.index)
        found.append(positions[origins.at[lines[origins.source[lines] == row.source]]])
    return distinct(np.concatenate(found))


def in_parts(plan: Plan, items: Ints) -> Iterator[Ints]:
    """The positions of the rows in some items, a few thousand at a time."""
    at_once = plan.layout.items_in(_WALKED_ROWS)
    for start in range(0, len(items), at_once):
        if len(positions := row_positions(plan, items[start : start + at_once])):
            yield positions


def ancestry(plan: Plan) -> Iterator[Plan]:
    """Every plan that a plan is made from, sources first, and then the plan itself."""
    for other in plan.inputs():
        yield from ancestry(other)
    yield plan


def rowwise_chain(plan: Plan) -> list[Plan]:
    """The nearest plan upstream that is not row-wise, and all from there to the given one."""
    chain = [plan]
    while chain[0].rowwise:
        chain.insert(0, chain[0].upstream)
    return chain


def count_rows(plan: Plan, start: int = 0, stop: int = ENDLESS) -> int:
    """The number of rows in a run of a plan's items."""
    stop = plan.count(stop)
    if stop == ENDLESS:
        return ENDLESS
    whole = max((stop if plan.layout.uniform else min(stop, plan.full_items)) - start, 0)
    return whole * plan.layout.width + int(plan.sizes(span(start + whole, stop)).sum())


def row_positions(plan: Plan, items: Ints) -> Ints:
    """The positions of the rows in some of a plan's items."""
    if plan.layout.width == 1 and plan.layout.uniform:
        return items
    return runs(items * plan.layout.width, plan.sizes(items))
