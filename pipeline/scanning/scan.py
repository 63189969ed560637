"""Where source rows come from during one iteration: open cursors, or a window in memory.

Plans pass a `RowFetcher` upstream with each request. A window is loaded by asking for all of its
rows through a fetcher that only notes which source rows those are, and by throwing the resulting
work away. A window thus holds source rows only, and a map runs on just the rows that are later
taken out of it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from pipeline.data.buffer import RowBuffer
from pipeline.data.rows import Rows
from pipeline.planning.plan import Plan, RowFetcher, Work
from pipeline.planning.plans import done, woven
from pipeline.scanning.shards import Cursor, Shards
from pipeline.util.integers import Ints, distinct, find, groups
from pipeline.util.memo import Once, lazy
from pipeline.util.sizes import SIZES

_Lane = tuple[int, int]  # the number of a stream, and of a lane in it
_Pieces = dict[Shards, list[Rows]]
_Buffers = dict[Shards, RowBuffer]
_Made = dict[int, tuple[Work, int]]  # position -> the work that makes it, and its row there


class Scan:
    """The open cursors and loaded windows of one iteration. `spread` may map on threads."""

    def __init__(self, spread: Callable[..., Iterable[Any]] = map) -> None:
        self.stop = threading.Event()
        self.fetched = 0  # bytes that have been handed to plans
        self._spread = spread
        self._cursors: dict[tuple[Shards, _Lane], dict[int, Cursor]] = defaultdict(dict)
        self._slots: dict[Any, tuple[Any, Any]] = {}
        self._cursor_bytes = 0  # never less than the truth

    def __reduce__(self) -> tuple[Any, ...]:
        return Scan, ()

    def fetcher(self) -> RowFetcher:
        """The fetcher that reads through this scan's cursors."""
        return _Streaming(self, (0, 0))

    def close(self) -> None:
        """Close every file."""
        for cursors in self._cursors.values():
            for cursor in cursors.values():
                cursor.close()
        self._cursors.clear()
        self._slots.clear()

    def windows(self) -> dict[Any, Any]:
        """The windows that are loaded, for another scan to `adopt`."""
        kept = self._slots.items()
        return {
            key: each for key, each in kept if isinstance(each[1], _Window) and each[1].is_loaded
        }

    def adopt(self, windows: dict[Any, Any]) -> None:
        """Go on with another scan's windows."""
        self._slots.update(windows)
        for _, window in windows.values():
            window.scan = self

    def open(self, source: Shards, group: int) -> Cursor:
        """A cursor at the start of a row group."""
        return source.cursor(group, self.stop)

    def pick(self, source: Shards, positions: Ints) -> Rows:
        """Single rows of a source that has random access, at ascending positions."""
        return source.rows_at(positions)

    def decode(self, wanted: dict[tuple[Shards, _Lane], Ints]) -> dict[Shards, list[Rows]]:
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
            self._cursor_bytes += task[1][task[2]].weight if task[4] else 0
        if self._cursor_bytes > SIZES.cursor_bytes:
            self._keep_budget()
        return decoded

    def kept(self, key: Any, owner: Any) -> Any:
        """What is kept under a key for this owner, or else None."""
        theirs, value = self._slots.get(key, (None, None))
        return value if theirs == owner else None

    def slot(self, key: Any, owner: Any, make: Callable[[], Any]) -> Any:
        """What is kept under a key, made anew if it was kept for another owner."""
        if key not in self._slots or self._slots[key][0] != owner:
            self._slots.pop(key, None)  # let go first: two windows are twice the memory
            self._slots[key] = owner, make()
        return self._slots[key][1]

    def _read(
        self, source: Shards, cursors: dict[int, Cursor], group: int, run: Ints, keep: bool
    ) -> list[Rows]:
        if group in cursors and not cursors[group].can_read(run):
            cursors.pop(group).close()
        if group not in cursors:
            cursors[group] = self.open(source, group)
        pieces = list(cursors[group].read(run))
        if not keep:
            cursors.pop(group).close()
        return pieces

    def _keep_budget(self) -> None:
        """Shrink the cursors that are cheapest to open again, until all fit the budget."""
        lanes = (
            each
            for (source, _), each in self._cursors.items()
            if source.seekable and not source.layout.whole_blocks
        )
        cursors = sorted((c for each in lanes for c in each.values()), key=lambda c: c.passed)
        windows = sum(getattr(held, "weight", 0) for _, held in self._slots.values())
        budget, total = max(SIZES.cursor_bytes, windows), sum(cursor.weight for cursor in cursors)
        share = budget // 2 // max(len(cursors), 1)
        for cursor in cursors if total > budget else ():
            if total > budget * 3 // 4 and cursor.weight > share:
                total -= cursor.weight
                cursor.shrink(share)
                total += cursor.weight
        self._cursor_bytes = total


def source_positions(plan: Plan, positions: Ints) -> dict[Shards, Ints]:
    """The rows of each source that some rows of a plan are made of. Nothing is read."""
    noting = _Noting()
    plan.read(positions, noting)
    return {source: np.concatenate(parts) for source, parts in noting.wanted.items()}


class _Noting(RowFetcher):
    rehearsing = True

    def __init__(self) -> None:
        self.wanted: dict[Shards, list[Ints]] = defaultdict(list)

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        self.note(source, positions)
        return Rows.at(positions, {})

    def note(self, source: Shards, positions: Ints) -> None:
        self.wanted[source].append(positions)


class _Streaming(RowFetcher):
    """Reads through a lane's cursors, so it is quick only for ascending requests."""

    def __init__(self, scan: Scan, lane: _Lane) -> None:
        self.scan, self.number = scan, lane

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        rows = Rows.concat(self._pieces(source, positions))
        if not np.array_equal(rows.index, positions):
            rows = rows.take(np.unique(positions, return_inverse=True)[1])
        self.scan.fetched += rows.weight()
        return rows

    def _pieces(self, source: Shards, positions: Ints) -> list[Rows]:
        return self.scan.decode({(source, self.number): positions})[source]

    def window(self, windowed: Any, number: int) -> RowFetcher:
        owner = (windowed.key, None) if windowed.holds_all else (windowed, number)
        key = windowed.key, None if windowed.holds_all else self.number
        handed_on = None
        if earlier := self.scan.kept(key, (windowed, number - 1)):
            handed_on = earlier.copies(windowed.upstream, windowed.carried(number))
            del earlier  # which has to be let go before the next is loaded
        load = partial(self._load, windowed, number, handed_on)
        window: RowFetcher = self.scan.slot(key, owner, lambda: _Window(self.scan, load))
        return window

    def _load(self, windowed: Any, number: int, handed_on: _Pieces | None) -> _Buffers:
        """`handed_on` has the rows that are carried into the window, if they were in memory."""
        wanted: dict[tuple[Shards, _Lane], list[Ints]] = defaultdict(list)
        copied: _Pieces = defaultdict(list, handed_on or {})
        fetched, recording = self.scan.fetched, _Recording(self, wanted, copied)
        if handed_on is None and len(carried := windowed.carried(number)):
            windowed.upstream.read(carried, recording)
        windowed.load(number, recording)
        pieces = self.scan.decode({key: np.concatenate(at) for key, at in wanted.items()})
        for source in list(copied):
            pieces[source] += copied.pop(source)
        self.scan.fetched = fetched
        return {source: RowBuffer(pieces[source]) for source in pieces}

    def lane(self, number: int) -> RowFetcher:
        return _Streaming(self.scan, (self.number[0], number))

    def stream(self, number: int) -> RowFetcher:
        return _Streaming(self.scan, (number, 0))

    def anywhere(self) -> RowFetcher:
        return _Picking(self.scan, self.number)

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        made: _Made = self.scan.slot((key, "shared", self.number[0]), plan, dict)
        work = _read_once(plan, positions, again, made, self)
        for position in made.keys() - set(positions[again].tolist()):
            del made[position]
        return work


class _Picking(_Streaming):
    """Takes single rows straight from their sources, and needs no window for that."""

    def _pieces(self, source: Shards, positions: Ints) -> list[Rows]:
        return [self.scan.pick(source, distinct(positions))]

    def window(self, windowed: Any, number: int) -> RowFetcher:
        return self

    def lane(self, number: int) -> RowFetcher:
        return self


class _Recording(RowFetcher):
    """Notes what is fetched while a window loads. What it returns is never looked at."""

    rehearsing = True

    def __init__(
        self,
        inner: RowFetcher,
        wanted: dict[tuple[Shards, _Lane], list[Ints]],
        copied: dict[Shards, list[Rows]],
    ) -> None:
        self._inner, self._wanted, self._copied = inner, wanted, copied

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        if type(self._inner) is _Streaming:  # later, and all lanes at once
            self._wanted[source, self._inner.number].append(positions)
        else:  # now, before the window upstream makes way for its next
            for _, at in groups(np.arange(len(positions)) // source.piece_rows):
                self._copied[source].append(self._inner.fetch(source, positions[at]))
        return Rows.at(positions, {})

    def window(self, windowed: Any, number: int) -> RowFetcher:
        return _Recording(self._inner.window(windowed, number), self._wanted, self._copied)

    def lane(self, number: int) -> RowFetcher:
        return _Recording(self._inner.lane(number), self._wanted, self._copied)

    def stream(self, number: int) -> RowFetcher:
        return _Recording(self._inner.stream(number), self._wanted, self._copied)

    def anywhere(self) -> RowFetcher:
        return _Recording(self._inner.anywhere(), self._wanted, self._copied)


class _Window(RowFetcher):
    """Source rows in memory. They may never be loaded, if a census has kept all that are wanted."""

    def __init__(self, scan: Scan, load: Callable[[], dict[Shards, RowBuffer]]) -> None:
        self.scan, self._load, self.weight = scan, load, 0
        self._made: dict[Plan, _Made] = defaultdict(dict)

    @property
    def is_loaded(self) -> bool:
        return "_buffers" in vars(self)

    @lazy
    def _buffers(self) -> dict[Shards, RowBuffer]:
        buffers = self._load()
        self.weight = sum(buffer.weight for buffer in buffers.values())
        return buffers

    def fetch(self, source: Shards, positions: Ints) -> Rows:
        rows = self._buffers[source].take(positions)
        self.scan.fetched += rows.weight()
        return rows

    def copies(self, plan: Plan, positions: Ints) -> _Pieces | None:
        """The source rows behind some rows of a plan, if this window has been loaded."""
        if not self.is_loaded or not len(positions):
            return None
        wanted = source_positions(plan, positions)
        return {
            s: [self._buffers[s].take(distinct(wanted[s]))] for s in wanted if s in self._buffers
        }

    def share(self, key: Any, plan: Plan, positions: Ints, again: Any) -> Work:
        if plan not in self._made and len(self._made) > 64:  # an endless stream's earlier passes
            del self._made[next(iter(self._made))]
        return _read_once(plan, positions, again, self._made[plan], self)


def _read_once(plan: Plan, positions: Ints, again: Any, made: _Made, fetcher: RowFetcher) -> Work:
    """Read the rows that no earlier request has, and take the others from those requests."""
    seen = np.isin(positions, np.fromiter(made, np.int64, len(made)))
    if (first := positions[again & ~seen]).size:
        work: Work = Once(plan.read(first, fetcher))
        made.update((position, (work, row)) for row, position in enumerate(first.tolist()))
    own, shared = np.flatnonzero(~again & ~seen), np.flatnonzero(again | seen)
    parts: list[Work] = [plan.read(positions[own], fetcher)] if len(own) else []
    if len(shared):
        parts.append(_Shared([made[position] for position in positions[shared].tolist()]))
    return woven(parts, [places for places in (own, shared) if len(places)])


class _Shared:
    """Rows that several requests need. They are made here, once, even for requests to workers."""

    def __init__(self, rows: list[tuple[Work, int]]) -> None:
        self._rows = rows

    def __call__(self) -> Rows:
        numbers: dict[Work, int] = {}
        which = [numbers.setdefault(work, len(numbers)) for work, _ in self._rows]
        rows = np.array([row for _, row in self._rows])
        return Rows.gather([make() for make in numbers], np.array(which), rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return done, (self(),)
