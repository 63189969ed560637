"""Rows that were made in order to measure them, kept until they are delivered."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.rows import Rows
from pipeline.planning.plan import Work
from pipeline.planning.plans import done
from pipeline.util.integers import Ints
from pipeline.util.sizes import SIZES


class _Run(NamedTuple):
    positions: Ints  # ascending
    rows: Rows
    waiting: np.ndarray  # which rows have yet to be delivered
    weight: int


class KeptRows:
    """Rows by their position in a plan. If there are too many, the oldest are made again later."""

    def __init__(self) -> None:
        self._runs: collections.deque[_Run] = collections.deque()
        self._rows = self._bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeptRows, ()

    def add(self, positions: Ints, rows: Rows, facts: pa.Array, most_rows: int) -> None:
        """Keep some rows. Nobody waits for one whose fact is 0: it is dropped, or it is empty."""
        counts = facts.to_numpy() if pa.types.is_integer(facts.type) else np.ones(len(rows))
        self._runs.append(_Run(positions, rows, counts != 0, rows.weight()))
        self._rows, self._bytes = self._rows + len(rows), self._bytes + self._runs[-1].weight
        while self._rows > max(most_rows, 8192) or self._bytes > 2 * SIZES.window_bytes:
            oldest = self._runs.popleft()
            self._rows, self._bytes = self._rows - len(oldest.rows), self._bytes - oldest.weight

    def take(self, positions: Ints) -> tuple[list[Work], list[Ints], Ints]:
        """Those of these rows that are kept, their places among them, and the others' places."""
        if not self._runs:
            return [], [], np.arange(len(positions))
        parts, places, remaining = [], [], []
        absent = np.ones(len(positions), bool)
        order = np.argsort(positions)
        ordered = positions[order]
        for run in self._runs:
            low, high = ordered.searchsorted([run.positions[0], run.positions[-1] + 1]).tolist()
            at = np.sort(order[low:high])
            rows = run.positions.searchsorted(positions[at])
            found = (run.positions[rows] == positions[at]) & absent[at]
            if found.any():
                parts.append(done(_taken(run.rows, rows[found])))
                places.append(at[found])
                absent[at[found]] = False
                run.waiting[rows[found]] = False
            # A run stays for one more request, since that may need the rest of its last document.
            if found.any() or run.waiting.any():
                remaining.append(run)
        self._runs = collections.deque(remaining)
        self._rows = sum(len(run.rows) for run in remaining)
        self._bytes = sum(run.weight for run in remaining)
        return parts, places, np.flatnonzero(absent)


def _taken(rows: Rows, places: Ints) -> Rows:
    """Some of the rows, without a copy if they are neighbours."""
    are_neighbours = (np.diff(places) == 1).all()
    return rows[places[0] : places[-1] + 1] if are_neighbours else rows.take(places)
