"""Sharing a rank's last rows out over the steps in which it would have only filler.

A mean loss over filler alone is NaN. Say that one rank has the batches [a b c] and [d e], and that
another has four. Then the first rank's become [a b], [c], [d] and [e]. Batches are cut and never
joined, so whatever holds within each of them still holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.planning.context import Context
from pipeline.planning.order import Setting
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Selection
from pipeline.util.integers import Ints, offsets, runs, span
from pipeline.util.memo import lazy


def spreading(context: Context) -> Setting:
    """Whether the batches of the stage that a context is for are spread."""
    return context.setting("shares last rows", True)


class _Pieces(NamedTuple):
    """The items that the last batches are cut into."""

    first: int  # the first batch that is cut, which is also the first of these items
    starts: Ints  # the upstream position of each one's first row
    sizes: Ints


class Spread(Selection):
    """A rank's batches, cut so that there are as many as `steps` gives, if its rows allow."""

    def __init__(self, upstream: Plan, steps: Callable[[], int]) -> None:
        super().__init__(upstream)
        self.steps, self.order_key = steps, upstream.order_key

    def is_inside(self, steps: int) -> bool:
        """Whether a rank that has taken so many steps has had some of the pieces."""
        return len(self._pieces.sizes) > 0 and self._pieces.first < steps

    def count(self, limit: int) -> int:
        return min(self._pieces.first + len(self._pieces.sizes), limit)

    @lazy
    def full_items(self) -> int:
        return min(self.upstream.full_items, self._pieces.first)

    def sizes(self, items: Ints) -> Ints:
        first, _, cut_sizes = self._pieces
        sizes, is_piece = np.empty_like(items), items >= first
        sizes[is_piece] = cut_sizes[items[is_piece] - first]
        if not is_piece.all():
            sizes[~is_piece] = self.upstream.sizes(items[~is_piece])
        return sizes

    def locate(self, positions: Ints) -> Ints:
        first, starts, _ = self._pieces
        items, slots = np.divmod(positions, self.layout.width)
        located, is_piece = positions.copy(), items >= first
        located[is_piece] = starts[items[is_piece] - first] + slots[is_piece]
        return located

    def notes(self) -> Mapping[str, int | str]:
        return self.upstream.notes()

    @lazy
    def _pieces(self) -> _Pieces:
        size = self.upstream.size
        lacking = self.steps() - size
        if lacking <= 0 or not size:
            return _Pieces(size, span(0, 0), span(0, 0))
        rows = self._last_sizes(lacking)
        first = size - len(rows)
        spare = np.maximum(rows - 1, 0)  # the further steps that each batch could fill
        filled_by_later = spare.sum() - spare.cumsum()
        counts = 1 + np.clip(lacking - filled_by_later, 0, spare)
        batch, number = np.repeat(span(0, len(rows)), counts), runs(0, counts)
        each, longer = np.divmod(rows, counts)
        sizes = each[batch] + (number < longer[batch])
        slots = offsets(sizes)[:-1] - offsets(rows)[batch]
        return _Pieces(first, (first + batch) * self.layout.width + slots, sizes)

    def _last_sizes(self, lacking: int) -> Ints:
        """The sizes of the fewest last batches that can fill so many further steps, or of all."""
        size, count = self.upstream.size, 1
        while True:
            rows = self.upstream.sizes(span(max(size - count, 0), size))
            spare = np.maximum(rows[::-1] - 1, 0).cumsum()
            if spare[-1] >= lacking or count >= size:
                return rows[-1 - int(np.searchsorted(spare, lacking)) :]
            count *= 4
