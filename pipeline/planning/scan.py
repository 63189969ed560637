"""Where source rows come from during one iteration: open cursors, or a window in memory.

Plans pass a `RowFetcher` upstream with each request. A window is loaded by asking for all of it
through a fetcher that records the source rows wanted, and throwing the pending maps away. A window
thus holds source rows only, and a map runs on just the rows that are later taken out of it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.buffer import RowBuffer
from pipeline.data.rows import Rows
from pipeline.planning.plan import Plan, Work
from pipeline.util.integers import Ints, distinct, find, groups
from pipeline.util.memo import Once

if TYPE_CHECKING:
    from pipeline.planning.shards import Cursor, Shards
    from pipeline.planning.windows import Windowed

_Made = dict[int, tuple[Work, int]]  # position -> the work that makes it, and its row there


class RowFetcher:
    """Gives plans the rows of their sources."""

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        """The rows at these positions of a source."""
        raise NotImplementedError

    def window(self, windowed: Windowed, number: int) -> RowFetcher:
        """A fetcher that can give the rows of a window in any order."""
        return self

    def lane(self, number: int) -> RowFetcher:
        """A fetcher with cursors of its own."""
        return self

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        """Read rows that feed several outputs. Those marked `again` are kept for next time."""
        return plan.read(positions, self)


class Scan:
    """The open cursors and loaded windows of one iteration. `spread` may map on threads."""

    def __init__(self, spread: Callable[..., Iterable[Any]] = map) -> None:
        self.stop = threading.Event()
        self._spread = spread
        self._cursors: dict[tuple[Shards, int], dict[int, Cursor]] = defaultdict(dict)
        self._slots: dict[Any, tuple[Any, Any]] = {}

    def fetcher(self) -> RowFetcher:
        """The fetcher that reads through this scan's cursors."""
        return _Streaming(self, 0)

    def close(self) -> None:
        """Close every file."""
        for cursors in self._cursors.values():
            for cursor in cursors.values():
                cursor.close()
        self._cursors.clear()
        self._slots.clear()

    def open(self, source: Shards, group: int) -> Cursor:
        """A cursor at the start of a row group."""
        return source.cursor(group, self.stop)

    def decode(self, wanted: dict[tuple[Shards, int], Ints]) -> dict[Shards, list[Rows]]:
        """The rows that each lane wants of each source, in ascending pieces."""
        tasks = []
        for (source, lane), positions in wanted.items():
            cursors, ordered = self._cursors[source, lane], distinct(positions)
            runs = {g: ordered[at] for g, at in groups(find(source.group_bounds, ordered)[0])}
            for group in cursors.keys() - runs.keys():
                cursors.pop(group).close()
            # A lane goes on in the group that it stopped in, which has rows left.
            left = {group: source.group_bounds[group + 1] - run[-1] for group, run in runs.items()}
            kept = sorted(left, key=left.__getitem__)[-2:]
            tasks += [(source, cursors, group, run, group in kept) for group, run in runs.items()]
        decoded: dict[Shards, list[Rows]] = defaultdict(list)
        spread = self._spread if len(tasks) > 1 else map
        for task, pieces in zip(tasks, spread(lambda task: self._read(*task), tasks), strict=True):
            decoded[task[0]] += pieces
        return decoded

    def slot(self, key: Any, owner: Any, make: Callable[[], Any]) -> Any:
        """What is kept under a key, made anew if it was kept for another owner."""
        if key not in self._slots or self._slots[key][0] != owner:
            self._slots.pop(key, None)  # let go first: two windows are twice the memory
            self._slots[key] = owner, make()
        return self._slots[key][1]

    def _read(
        self, source: Shards, cursors: dict[int, Cursor], group: int, run: Ints, keep: bool
    ) -> list[Rows]:
        if group in cursors and cursors[group].start > run[0]:
            cursors.pop(group).close()
        if group not in cursors:
            cursors[group] = self.open(source, group)
        pieces = list(cursors[group].read(run))
        if not keep:
            cursors.pop(group).close()
        return pieces


class _Streaming(RowFetcher):
    """Reads through a lane's cursors, so it is quick only for ascending requests."""

    def __init__(self, scan: Scan, lane: int) -> None:
        self.scan, self.number = scan, lane

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        rows = Rows.concat(self.scan.decode({(source, self.number): positions})[source])
        if np.array_equal(rows.index, positions):
            return rows
        return rows.take(np.searchsorted(rows.index, positions))

    def window(self, windowed: Windowed, number: int) -> RowFetcher:
        def load() -> RowFetcher:
            wanted: dict[tuple[Shards, int], list[Ints]] = defaultdict(list)
            copied: dict[Shards, list[Rows]] = defaultdict(list)
            windowed.load(number, _Recording(self, wanted, copied))
            pieces = self.scan.decode({key: np.concatenate(at) for key, at in wanted.items()})
            for source in list(copied):
                pieces[source] += copied.pop(source)
            return _Window({source: RowBuffer(pieces[source]) for source in pieces})

        return self.scan.slot((windowed.key, self.number), (windowed, number), load)  # type: ignore[no-any-return]

    def lane(self, number: int) -> RowFetcher:
        return _Streaming(self.scan, number)

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        made: _Made = self.scan.slot((key, "shared"), plan, dict)
        work = _read_once(plan, positions, again, made, self)
        for position in made.keys() - set(positions[again].tolist()):
            del made[position]
        return work


class _Recording(RowFetcher):
    """Notes what is fetched while a window loads. What it returns is never looked at."""

    def __init__(
        self,
        inner: RowFetcher,
        wanted: dict[tuple[Shards, int], list[Ints]],
        copied: dict[Shards, list[Rows]],
    ) -> None:
        self._inner, self._wanted, self._copied = inner, wanted, copied

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        if isinstance(self._inner, _Streaming):  # later, and all lanes at once
            self._wanted[source, self._inner.number].append(positions)
        else:  # now, before the window upstream makes way for its next
            for _, at in groups(np.arange(len(positions)) // source.piece_rows):
                self._copied[source].append(self._inner.fetch(source, positions[at]))
        return Rows.at(positions, {})

    def window(self, windowed: Windowed, number: int) -> RowFetcher:
        return _Recording(self._inner.window(windowed, number), self._wanted, self._copied)

    def lane(self, number: int) -> RowFetcher:
        return _Recording(self._inner.lane(number), self._wanted, self._copied)


class _Window(RowFetcher):
    """Source rows in memory."""

    def __init__(self, buffers: dict[Shards, RowBuffer]) -> None:
        self._buffers = buffers
        self._made: dict[Plan, _Made] = defaultdict(dict)

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        return self._buffers[source].take(positions)

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        return _read_once(plan, positions, again, self._made[plan], self)


def _read_once(plan: Plan, positions: Ints, again: Any, made: _Made, fetcher: RowFetcher) -> Work:
    """Read the rows that no earlier request has, and take the others from those requests."""
    seen = np.array([position in made for position in positions.tolist()])
    numbers: dict[Work, int] = {}
    which, rows = np.zeros_like(positions), np.cumsum(~seen) - 1
    if not seen.all():
        work: Work = Once(plan.read(positions[~seen], fetcher))
        numbers[work] = 0
        for at in np.flatnonzero(again & ~seen):
            made[int(positions[at])] = work, int(rows[at])
        if not seen.any():
            return work
    for at in np.flatnonzero(seen):
        earlier, rows[at] = made[int(positions[at])]
        which[at] = numbers.setdefault(earlier, len(numbers))
    return lambda: Rows.gather([make() for make in numbers], which, rows)
