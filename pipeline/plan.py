"""A stage bound to its upstream: how many items it has, and how to get the rows of any of them.

An item is a row, or after `Batch` a batch. Rows are addressed by position: slot `s` of item `i` is
at `i * width + s`. A row is thus an item of width 1, and one arithmetic serves both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from pipeline import columns
from pipeline.integers import ENDLESS, Ints, distinct, groups, inverse, runs, span
from pipeline.rows import Item, Rows, require_columns

if TYPE_CHECKING:
    from pipeline.census import Fact
    from pipeline.scan import Store

Work = Callable[[], Rows]
"""Rows whose bytes are in memory and whose maps have yet to run."""

Batches = Callable[[slice, Any], Item]
"""Makes the batch for a run of some rows, given which of them are real."""

WINDOW_ROWS = 65_536
WINDOW_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is known about a plan's items without reading them."""

    schema: pa.Schema | None = None
    source_rows: int = 0
    row_bytes: int = 1  # of source data that has to be held for one row
    shuffled_rows: int = 0  # the window of the last shuffle
    remote: bool = False
    pad_id: int | None = None
    width: int = 1
    remainder: Literal["keep", "pad", "drop", "ragged"] | None = None  # None for rows
    collate: Callable[[Rows], Batches] | None = None

    def but(self, **changes: Any) -> Layout:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    def require(self, stage: object, names: Iterable[str]) -> None:
        """Raise if the schema is known and lacks one of these columns."""
        if self.schema is not None:
            require_columns(stage, names, self.schema.names)

    def items_in(self, rows: int) -> int:
        """How many items fit in so many rows, and at least one."""
        return max(rows // self.width, 1)

    def window(self, most: int = WINDOW_ROWS) -> int:
        """How many rows to hold at once: a power of two, so that rough sizes give one answer."""
        return min(most, 1 << max(WINDOW_BYTES // self.row_bytes, 1).bit_length() - 1)


class Plan:
    """Passes its upstream's items through. Subclasses change what they must."""

    signature: Sequence[Any] | None = None
    """JSON values that decide the order here, alike on all ranks. Saved states hold their hash."""

    recipe: Any = None
    """What decides the rows' contents here. Stored censuses and caches are keyed by it."""

    rowwise = False
    """Whether the output for a shard depends on that shard alone."""

    def __init__(self, upstream: Plan) -> None:
        self.upstream = upstream
        self.layout: Layout = upstream.layout
        self.size: int = upstream.size
        self.full: int = upstream.full  # the items before this one fill their width
        self.lost = 0  # rows that are dropped here

    def read(self, positions: Ints, store: Store) -> Work:
        """Fetch what the rows at these positions are made from, and put off making them."""
        return self.upstream.read(positions, store)

    def sizes(self, items: Ints) -> Ints:
        """The number of rows in each of these items."""
        return self.upstream.sizes(items)

    def survey(self, fact: Fact, stop: int = ENDLESS) -> str:
        """See to it that a fact is known for the rows before `stop`, and return a digest of it."""
        return self.upstream.survey(fact, stop)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        """A surveyed fact about the rows at these positions."""
        return self.upstream.facts(key, positions)

    def before(self, items: Ints) -> Ints | None:
        """How many items here come from before each upstream item; None if the order changes."""
        return items

    def cuts(self) -> Ints | None:
        """The items at which reading can start cheaply, then the size; None if it cannot jump."""
        cuts = self.upstream.cuts()
        cuts = None if cuts is None else self.before(cuts)
        return None if cuts is None else distinct(np.append(cuts, [0, self.size]))

    def dropped(self) -> int:
        """The rows dropped here and upstream. Summed over the ranks, it counts each once."""
        return 0 if self.size == ENDLESS else self.lost + self.upstream.dropped()

    def inputs(self) -> Sequence[Plan]:
        """The plans that this one reads from."""
        return [self.upstream]

    def notes(self) -> Mapping[str, int | str]:
        """Details for `explain`. Numbers are summed over the ranks."""
        return {}

    def rows(self, start: int = 0, stop: int = ENDLESS) -> int:
        """The number of rows in a run of items."""
        stop = min(stop, self.size)
        if stop == ENDLESS:
            return ENDLESS
        whole = max(min(stop, self.full) - start, 0)
        return whole * self.layout.width + int(self.sizes(span(start + whole, stop)).sum())

    def positions(self, items: Ints) -> Ints:
        """The positions of the rows of these items."""
        width = self.layout.width
        return (
            items
            if width == 1 and self.full == self.size
            else runs(items * width, self.sizes(items))
        )


class Root(Plan):
    """A plan that has no single upstream."""

    def __init__(self, size: int, layout: Layout) -> None:
        self.layout, self.size, self.full, self.lost = layout, size, size, 0

    def sizes(self, items: Ints) -> Ints:
        return np.ones_like(items)

    def cuts(self) -> Ints | None:
        return None

    def dropped(self) -> int:
        return self.lost

    def inputs(self) -> Sequence[Plan]:
        return []


class Selection(Plan):
    """Yields upstream items, chosen and ordered by `pick`."""

    def __init__(self, upstream: Plan, size: int) -> None:
        super().__init__(upstream)
        self.size = size
        self.full = size if upstream.full == upstream.size else 0

    def pick(self, items: Ints) -> Ints:
        """The upstream item that each of these is."""
        raise NotImplementedError

    def locate(self, positions: Ints) -> Ints:
        """The upstream position of each of these rows."""
        width = self.layout.width
        if width == 1:
            return self.pick(positions)
        return self.pick(positions // width) * width + positions % width

    def read(self, positions: Ints, store: Store) -> Work:
        return self.upstream.read(self.locate(positions), store)

    def sizes(self, items: Ints) -> Ints:
        if self.full == self.size:
            return np.full_like(items, self.layout.width)
        return self.upstream.sizes(self.pick(items))

    def survey(self, fact: Fact, stop: int = ENDLESS) -> str:
        return self.upstream.survey(fact)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        return self.upstream.facts(key, self.locate(positions))

    def before(self, items: Ints) -> Ints | None:
        return None


class Slice(Selection):
    """`upstream[start:stop:step]`."""

    def __init__(self, upstream: Plan, start: int, stop: int = ENDLESS, step: int = 1) -> None:
        def count(end: int) -> int:
            return ENDLESS if end == ENDLESS else len(range(start, end, step))

        super().__init__(upstream, count(min(stop, upstream.size)))
        self.full = count(min(stop, upstream.full))
        self.start, self.step = start, step

    def pick(self, items: Ints) -> Ints:
        return self.start + items * self.step

    def before(self, items: Ints) -> Ints:
        return np.clip(-((self.start - items) // self.step), 0, self.size)


class Junction(Root):
    """Yields the items of several plans, routed by `route`."""

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        """The number of the branch that each item comes from, and which item it is there."""
        raise NotImplementedError

    def branch(self, number: int) -> Plan:
        """One of the plans."""
        raise NotImplementedError

    def label(self, rows: Rows, number: int) -> Rows:
        """Mark rows as coming from a branch."""
        return rows

    def read(self, positions: Ints, store: Store) -> Work:
        routes = self._routes(positions, self.layout.width)
        work = [(number, self.branch(number).read(there, store)) for number, there, _ in routes]
        places = [at for _, _, at in routes]
        return lambda: Rows.merge([self.label(make(), number) for number, make in work], places)

    def sizes(self, items: Ints) -> Ints:
        sizes = np.full_like(items, self.layout.width)
        if self.full != self.size:
            for number, there, at in self._routes(items, 1):
                sizes[at] = self.branch(number).sizes(there)
        return sizes

    def survey(self, fact: Fact, stop: int = ENDLESS) -> str:
        return "".join(plan.survey(fact) for plan in self.inputs())

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        routes = self._routes(positions, 1)
        parts = [self.branch(number).facts(key, there) for number, there, _ in routes]
        order = inverse(np.concatenate([at for _, _, at in routes]))
        return columns.take(columns.concat(parts), order)

    def _routes(self, positions: Ints, width: int) -> list[tuple[int, Ints, Ints]]:
        numbers, items = self.route(positions // width)
        there = items * width + positions % width
        return [(number, there[at], at) for number, at in groups(numbers)]


class Mapped(Plan):
    """Changes each row on its own. `reads` and `writes` name its columns, where they are known."""

    rowwise = True

    def __init__(
        self,
        upstream: Plan,
        change: Callable[[Rows], Rows],
        *,
        recipe: Any,
        schema: pa.Schema | None = None,
        reads: Iterable[str] | None = None,
        writes: Iterable[str] | None = None,
    ) -> None:
        super().__init__(upstream)
        self.change, self.recipe, self.reads, self.writes = change, recipe, reads, writes
        self.layout = upstream.layout.but(schema=schema)

    def read(self, positions: Ints, store: Store) -> Work:
        work = self.upstream.read(positions, store)
        return lambda: self.change(work())

    def survey(self, fact: Fact, stop: int = ENDLESS) -> str:
        if fact.columns is None or self.writes is None or fact.columns.intersection(self.writes):
            measure = fact.measure
            fact = fact.after(
                self.recipe, lambda rows: measure(self.change(rows)), self.reads, self.writes or ()
            )
        return self.upstream.survey(fact, stop)
