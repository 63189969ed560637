"""The source rows of a window, to be taken in any order."""

from __future__ import annotations

import numpy as np

from pipeline.data.rows import Rows
from pipeline.data.spans import scattered
from pipeline.util.integers import Ints, find, offsets
from pipeline.util.sizes import SIZES

_MOST_SCATTERED_PIECES = 1024  # each adds to the cost of every take


class RowBuffer:
    """Rows of one source, found by their position. It empties the list that it is given.

    Text, bytes and lists of numbers stay in the pieces that they were decoded in.
    """

    def __init__(self, pieces: list[Rows]) -> None:
        self._names = dict.fromkeys(name for piece in pieces for name in piece.columns)
        self._scattered, self.weight = {}, sum(piece.weight() for piece in pieces)
        for name in self._names if len(pieces) <= _MOST_SCATTERED_PIECES else ():
            if take := scattered([piece.columns.get(name) for piece in pieces]):
                self._scattered[name] = take
        self._find = _Finder(np.concatenate([piece.index for piece in pieces]))
        pieces[:] = [piece.without(self._scattered) for piece in reversed(pieces)]
        self._segments = _joined(pieces)
        self._bounds = offsets([len(segment) for segment in self._segments])

    def take(self, positions: Ints) -> Rows:
        """The rows from these positions of the source."""
        places = self._find(positions)
        if len(self._segments) == 1:
            rows = self._segments[0].take(places)
        else:
            rows = Rows.gather(self._segments, *find(self._bounds, places))
        fields = {**rows.columns, **{name: take(places) for name, take in self._scattered.items()}}
        return rows.holding({name: fields[name] for name in self._names if name in fields})


class _Finder:
    """Where positions stand among some others, which mostly come in long runs.

    >>> _Finder(np.array([7, 8, 9, 2, 3, 8]))(np.array([3, 9, 2])).tolist()
    [4, 2, 3]
    """

    def __init__(self, positions: Ints) -> None:
        places = np.argsort(positions, kind="stable")
        ordered = positions[places]
        shifts = places - ordered
        firsts = np.append(0, np.flatnonzero(shifts[1:] != shifts[:-1]) + 1)
        self._starts, self._places = ordered[firsts], places[firsts]

    def __call__(self, positions: Ints) -> Ints:
        run, within = find(self._starts, positions)
        return np.asarray(self._places[run] + within)


def _joined(stack: list[Rows]) -> list[Rows]:
    """Pieces as a few segments. Each is let go once it is copied."""
    segments = []
    while stack:
        joined = [stack.pop()]
        size = joined[0].weight()
        while stack and (size := size + stack[-1].weight()) <= SIZES.segment_bytes:
            joined.append(stack.pop())
        segments.append(Rows.concat(joined))
    return segments
