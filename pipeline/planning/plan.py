"""A plan is a stage bound to its upstream, for one epoch and one rank.

It knows how many items it has, and which upstream rows each of them is made of. An item is a row,
or after `Batch` a batch. Rows are addressed by position: slot `s` of item `i` is at
`i * width + s`. A row is thus an item of width 1, and one arithmetic serves both.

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
from pipeline.planning.origins import Origins
from pipeline.util.integers import ENDLESS, Ints, distinct, runs, span
from pipeline.util.memo import Record, lazy

Work = Callable[[], Rows]
"""Makes some rows out of source rows that it holds. It refers to stages but to no plan, so that it
can be sent to a worker."""


@dataclasses.dataclass(frozen=True)
class Fact(Record):
    """Something to know about every row before it is read, such as its number of tokens."""

    key: Any  # the place in the recipe of the stage that asks
    stage: str
    measure: Callable[[Rows], pa.Array]
    columns: frozenset[str] | None  # what `measure` reads; None for all
    content_key: tuple[Any, ...]  # of all the stages that `measure` runs
    python: bool  # whether one of those is a user's code
    endless: bool  # whether the stage is in a stream that never needs all the facts
    listed: bool = False  # whether a source row turns into several, and so has a list of facts
    part: Plan | None = None  # the last plan on the way to the source that leaves rows out
    stop: int = ENDLESS  # no source row from here on gets to the stage
    suspect: tuple[str, str] | None = None  # a column and a pattern that version 1 got wrong
    from_lengths: tuple[str, Callable[[Ints], pa.Array]] | None = None  # if a column's lengths tell

    def before(
        self,
        content_key: Any,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        writes: Iterable[str] = (),
    ) -> Fact:
        """This fact as a function of the rows that go into a row-wise stage upstream."""
        known = self.columns is not None and reads is not None
        needed = frozenset(self.columns or ()).difference(writes).union(reads or ())
        content = (content_key, *self.content_key)
        columns = needed if known else None
        return self.but(measure=measure, columns=columns, content_key=content, from_lengths=None)


class SourceFact(NamedTuple):
    """A fact as a function of one source's rows, and the plan of that source."""

    source: Any
    fact: Fact


class RowFetcher:
    """Gives plans the rows of their sources. The kinds of fetcher are in `scan.py`."""

    rehearsing = False
    """Whether this only notes which rows are asked for. The work that results is never run."""

    def fetch(self, source: Any, positions: Ints) -> Rows:
        """The rows at these positions of a source."""
        raise NotImplementedError

    def note(self, source: Any, positions: Ints) -> None:
        """Hear of the rows that are read from a source which is made of other sources."""

    def window(self, windowed: Any, number: int) -> RowFetcher:
        """A fetcher that can give the rows of one window of a `Windowed` plan in any order."""
        return self

    def lane(self, number: int) -> RowFetcher:
        """A fetcher that keeps a place of its own in the files."""
        return self

    def anywhere(self) -> RowFetcher:
        """A fetcher that picks single rows out of sources that allow it."""
        return self

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        """Read rows that feed several items. Those marked `again` are made only once for all."""
        return plan.read(positions, self)


class Plan:
    """Passes its upstream's items through. Subclasses change what they must."""

    order_key: Mapping[str, Any] | None = None
    """The options that decide the order here, alike on all ranks. Saved states hold them."""

    changeable: frozenset[str] = frozenset()
    """Those of its options that may differ when a state is loaded with `allow_changes`."""

    content_key: Any = None
    """What decides the rows' contents here. Stored censuses and caches are found by its hash."""

    rowwise = False
    """Whether what comes of a source's shard depends on that shard alone."""

    repeats = False
    """Whether it goes through its upstream several times."""

    dropped_elsewhere = False
    """Whether another rank's plan counts the rows that are dropped upstream."""

    def __init__(self, upstream: Plan) -> None:
        self.upstream = upstream
        self.layout: Layout = upstream.layout
        self.endless: bool = upstream.endless  # then it has no end, or no items
        self.most: int = upstream.most  # a bound on the size that is known without counting

    def count(self, limit: int) -> int:
        """The number of items, or `limit` if there are that many. It counts no further."""
        return self.upstream.count(limit)

    @lazy
    def size(self) -> int:
        """The number of items. This may take a whole census."""
        return self.count(ENDLESS)

    @lazy
    def full(self) -> int:
        """A number of leading items that certainly fill their width."""
        return self.upstream.full

    @lazy
    def lost(self) -> int:
        """The number of rows that are dropped here."""
        return 0

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        """Fetch the source rows that these rows are made of, and put off making them."""
        return self.upstream.read(positions, fetcher)

    def sizes(self, items: Ints) -> Ints:
        """The number of rows in each of these items."""
        return self.upstream.sizes(items)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        """A fact about the rows here, as a fact about the rows of each source."""
        return self.upstream.at_sources(fact)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        """What the census holds about these rows, with nulls where it has nothing yet."""
        return self.upstream.facts(key, positions)

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        """Add facts about these rows to the census."""
        self.upstream.record(key, positions, facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        """For the rows before each item: the sum of a fact, and how many have one that is not 0.

        It comes from the totals of a complete census, without a look at each row's fact. It is
        None where the order does not allow that.
        """
        return self.upstream.totals(key, items)

    def before(self, items: Ints) -> Ints | None:
        """How many items here come from before each upstream item; None if the order changes."""
        return items

    def used(self, items: int) -> int | None:
        """How many leading upstream items the first items are made of; None if of any others."""
        return items

    def cut_at(self, items: int) -> int:
        """How many tokens of the last of those have been used, if it has more. Otherwise 0."""
        return 0

    def trace(self, positions: Ints) -> Origins:
        """Where these rows come from. Nothing is read for it, once the census is there."""
        return self.upstream.trace(positions)

    def progress(self, items: int) -> Any:
        """What a plan that reads `Context.legs` has to know about its first items to go on."""
        return None

    def cuts(self) -> Ints | None:
        """The items at which reading can start cheaply, then the size; None if it cannot jump."""
        cuts = self.upstream.cuts()
        cuts = None if cuts is None else self.before(cuts)
        return None if cuts is None else distinct(np.append(cuts, [0, self.size]))

    def dropped(self) -> int:
        """The rows dropped here and upstream. Summed over the ranks, it counts each once."""
        if self.size == ENDLESS:
            return 0
        return self.lost + (0 if self.dropped_elsewhere else self.upstream.dropped())

    def inputs(self) -> Sequence[Plan]:
        """The plans that this one reads from."""
        return [self.upstream]

    def notes(self) -> Mapping[str, int | str]:
        """Details for `explain`. Numbers are summed over the ranks."""
        return {}

    def phases(self) -> list[dict[str, Any]]:
        """For `explain`, a line for each source in each phase of a named mix."""
        return []

    def ancestry(self) -> Iterator[Plan]:
        """Every plan that this one is made from, sources first, and then itself."""
        for other in self.inputs():
            yield from other.ancestry()
        yield self

    def rows(self, start: int = 0, stop: int = ENDLESS) -> int:
        """The number of rows in a run of items."""
        stop = self.count(stop)
        if stop == ENDLESS:
            return ENDLESS
        whole = max((stop if self.layout.uniform else min(stop, self.full)) - start, 0)
        return whole * self.layout.width + int(self.sizes(span(start + whole, stop)).sum())

    def positions(self, items: Ints) -> Ints:
        """The positions of the rows of these items."""
        if self.layout.width == 1 and self.layout.uniform:
            return items
        return runs(items * self.layout.width, self.sizes(items))


class Root(Plan):
    """A plan that has no single upstream."""

    def __init__(self, size: int, layout: Layout) -> None:
        self.layout, self.most, self.endless = layout, size, False

    def count(self, limit: int) -> int:
        return min(self.most, limit)

    @lazy
    def full(self) -> int:
        return self.size if self.layout.uniform else 0

    def sizes(self, items: Ints) -> Ints:
        return np.ones_like(items)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        return None

    def used(self, items: int) -> int | None:
        return None

    def cuts(self) -> Ints | None:
        return None

    def dropped(self) -> int:
        return self.lost

    def inputs(self) -> Sequence[Plan]:
        return []
