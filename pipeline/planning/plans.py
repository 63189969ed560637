"""The kinds of plan that stages build on: selecting items, joining plans and changing rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows
from pipeline.planning.plan import Plan, Root, Work
from pipeline.util.integers import ENDLESS, Ints, groups

if TYPE_CHECKING:
    from pipeline.planning.facts import Fact
    from pipeline.planning.scan import RowFetcher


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

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        return self.upstream.read(self.locate(positions), fetcher)

    def sizes(self, items: Ints) -> Ints:
        if self.full == self.size:
            return np.full_like(items, self.layout.width)
        return self.upstream.sizes(self.pick(items))

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        return self.upstream.take_census(fact)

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

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        routes = self._routes(positions, self.layout.width)
        work = [(number, self.branch(number).read(there, fetcher)) for number, there, _ in routes]
        places = [at for _, _, at in routes]
        return lambda: Rows.merge([self.label(make(), number) for number, make in work], places)

    def sizes(self, items: Ints) -> Ints:
        sizes = np.full_like(items, self.layout.width)
        if self.full != self.size:
            for number, there, at in self._routes(items, 1):
                sizes[at] = self.branch(number).sizes(there)
        return sizes

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        return "".join(plan.take_census(fact) for plan in self.inputs())

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        routes = self._routes(positions, 1)
        parts = [self.branch(number).facts(key, there) for number, there, _ in routes]
        return columns.merge(parts, [at for _, _, at in routes])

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
        content_key: Any,
        schema: pa.Schema | None = None,
        reads: Iterable[str] | None = None,
        writes: Iterable[str] | None = None,
    ) -> None:
        super().__init__(upstream)
        self.change, self.content_key, self.reads, self.writes = change, content_key, reads, writes
        self.layout = upstream.layout.but(schema=schema)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        work = self.upstream.read(positions, fetcher)
        return lambda: self.change(work())

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        if fact.columns is None or self.writes is None or fact.columns.intersection(self.writes):
            measure = fact.measure
            fact = fact.after(
                self.content_key,
                lambda rows: measure(self.change(rows)),
                self.reads,
                self.writes or (),
            )
        return self.upstream.take_census(fact, stop)
