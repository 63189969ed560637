"""A stage bound to its upstream: how many items it has, and how to get the rows of any of them.

An item is a row, or after `Batch` a batch. Rows are addressed by position: slot `s` of item `i` is
at `i * width + s`. A row is thus an item of width 1, and one arithmetic serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data.rows import Rows
from pipeline.planning.layout import Layout
from pipeline.util.integers import ENDLESS, Ints, distinct, runs, span

if TYPE_CHECKING:
    from pipeline.planning.facts import Fact
    from pipeline.planning.scan import RowFetcher

Work = Callable[[], Rows]
"""Rows whose bytes are in memory and whose maps have yet to run."""


class Plan:
    """Passes its upstream's items through. Subclasses change what they must."""

    order_key: Sequence[Any] | None = None
    """JSON values that decide the order here, alike on all ranks. Saved states hold their hash."""

    content_key: Any = None
    """What decides the rows' contents here. Stored censuses and caches are keyed by it."""

    rowwise = False
    """Whether the output for a shard depends on that shard alone."""

    def __init__(self, upstream: Plan) -> None:
        self.upstream = upstream
        self.layout: Layout = upstream.layout
        self.size: int = upstream.size
        self.full: int = upstream.full  # the items before this one fill their width
        self.lost = 0  # rows that are dropped here

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        """Fetch what the rows at these positions are made from, and put off making them."""
        return self.upstream.read(positions, fetcher)

    def sizes(self, items: Ints) -> Ints:
        """The number of rows in each of these items."""
        return self.upstream.sizes(items)

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        """See to it that a fact is known for the rows before `stop`, and return a digest of it."""
        return self.upstream.take_census(fact, stop)

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        """A census fact about the rows at these positions."""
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
        if width == 1 and self.full == self.size:
            return items
        return runs(items * width, self.sizes(items))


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
