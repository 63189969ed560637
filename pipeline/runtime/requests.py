"""Cutting an epoch into requests: a few steps whose source rows are fetched together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.fields import IDS
from pipeline.data.rows import ERROR, Rows
from pipeline.epoch.schedule import Schedule
from pipeline.epoch.updates import Batches
from pipeline.planning.plan import Plan, RowFetcher, Work
from pipeline.planning.plans import woven
from pipeline.runtime.balance import balanced
from pipeline.scanning.scan import Scan
from pipeline.scanning.windows import Windowed
from pipeline.util.integers import Ints, ceil_div, groups, offsets, runs, span
from pipeline.util.memo import Once
from pipeline.util.sizes import SIZES

_REQUEST_SECONDS = 0.01  # that a user's function may take for one, before a batch comes of it
_MOST_GROWTH = 32
_REQUEST_BYTES = 16 * 2**20
_SMALL_REQUEST_BYTES = 2 * 2**20  # for a slow function
_MEASURED_REQUEST_BYTES = 4 * 2**20  # of each stream whose rows are yet to be measured


class Made(NamedTuple):
    """The rows of some steps, with their filler."""

    rows: Rows
    valid: np.ndarray
    errors: dict[int, list[Any]]  # for each step in which a row failed, each real row's


class Request(NamedTuple):
    """Some items, or micro-batches, whose source rows are in memory."""

    work: Callable[[], Made]
    steps: Ints  # the step that each belongs to
    heights: Ints  # each one's number of rows
    whole: bool  # whether the last of those steps ends here; a large update has several requests
    ends: bool  # whether no step follows


def is_measuring(schedule: Schedule) -> bool:
    """Whether planning may still have to measure rows."""
    return not all(census.is_stored() for census in schedule.censuses)


def is_measuring_slowly(schedule: Schedule) -> bool:
    """Whether that takes more than reading them, so that little should be planned ahead."""
    slow = schedule.traits.tokenizing or any(each.fact.python for each in schedule.censuses)
    return bool(slow) and is_measuring(schedule)


def request_size(schedule: Schedule) -> tuple[int, int]:
    """The most rows and bytes to fetch and make at a time."""
    traits, layout = schedule.traits, schedule.layout
    rows = SIZES.request_rows
    if traits.tokenizing or not traits.batched:
        rows = SIZES.costly_request_rows
    elif traits.enlarging:
        rows = ceil_div(rows, 4)
    if layout.media:  # its pixels are many times what is fetched, so one batch is enough
        return 1, _SMALL_REQUEST_BYTES
    slow = traits.by_row or layout.python
    size = _SMALL_REQUEST_BYTES if slow else _REQUEST_BYTES
    if not slow and is_measuring_slowly(schedule):
        updates, rank = schedule.updates, schedule.context.rank
        streams = len(updates.virtual.read_by(rank)) if updates else 1
        size = min(streams * _MEASURED_REQUEST_BYTES, size)
    return max(min(SIZES.python_request_rows if slow else rows, size // layout.row_bytes), 1), size


def requests(schedule: Schedule, steps: range, scan: Scan, workers: int = 0) -> Iterator[Request]:
    """Fetch the source rows of some steps, as far as there are any. The first requests are small.

    Requests for some `workers` come in rounds of one size, so that all of them have as much to do.
    """
    start, stride = steps.start, steps.step
    most_rows, most_bytes = request_size(schedule)
    fetching, wanted = _Fetching(schedule, scan.fetcher(), most_rows), 1
    for turn in itertools.cycle(range(max(workers, 1))):
        if not turn:
            count = _steps_each(schedule, start, wanted, workers)
        following = min(start + fetching.fitted(count, start, stride) * stride, steps.stop)
        end = schedule.steps_before(following + 1)
        these, fetched = span(start, min(following, end), stride), scan.fetched
        if not len(these):
            return
        batches = schedule.batches(these)
        ready = fetching.requests(batches, ends=end <= following)
        while ready:  # only now, so that planning never has to begin again inside an update
            yield ready.pop(0)
        # Footers understate long values that repeat, so the rows' real size counts too.
        by_rows = _paced(schedule, most_rows) * len(these) // int(np.maximum(batches.real, 1).sum())
        by_bytes = most_bytes * len(these) // max(scan.fetched - fetched, 1)
        start, wanted = following, max(min(count * 4, by_rows, by_bytes), 1)


def _paced(schedule: Schedule, rows: int) -> int:
    """More rows than a slow function would be given at a time, if it has proved to be quick."""
    seconds, traits = schedule.context.activity.row_seconds, schedule.traits
    if not seconds or not traits.by_row or traits.in_bulk or schedule.layout.media:
        return rows
    return min(max(int(_REQUEST_SECONDS / seconds), rows), rows * _MOST_GROWTH)


def _steps_each(schedule: Schedule, start: int, wanted: int, workers: int) -> int:
    """The steps in each request of a round. Near the end they are fewer, so none stands idle."""
    if workers < 2:
        return wanted
    left = schedule.steps_before(start + wanted * workers) - start
    return max(ceil_div(left, workers), 1)


class _Fetching:
    """Turns batches into requests."""

    def __init__(self, schedule: Schedule, fetcher: RowFetcher, most_rows: int) -> None:
        self._schedule, self._fetcher, self._most_rows = schedule, fetcher, most_rows
        self._plan = _buffered(schedule, most_rows)
        self._filler: Work | None = None

    def fitted(self, count: int, start: int, stride: int) -> int:
        """About so many steps from some step on, or as many as have to go together."""
        traits = self._schedule.traits
        if self._plan.layout.kinds:  # rows of other kinds do not go together
            return 1
        if traits.in_bulk and not traits.batched:  # a batched function gets fixed runs of rows
            run = self._most_rows * stride
            return ceil_div(run - start % run, stride)
        return count

    def requests(self, batches: Batches, ends: bool) -> list[Request]:
        """Several steps are within the limit together, but one update alone may be beyond it."""
        is_sorted = _is_sorted(self._schedule, batches)
        is_cut = batches.steps[0] == batches.steps[-1] and not is_sorted
        parts = [batches]
        if is_cut:
            parts = [
                batches.take(at) for _, at in groups(offsets(batches.real)[:-1] // self._most_rows)
            ]
        return [
            Request(self._work(part, is_sorted), part.steps, part.heights, part is parts[-1], ends)
            for part in parts
        ]

    def _work(self, batches: Batches, is_sorted: bool) -> Callable[[], Made]:
        traits, work, filler = self._schedule.traits, None, None
        if batches.real.any():
            singly = bool(
                traits.in_bulk and traits.batched
            )  # the function gets one batch at a time
            work = _read(self._plan, batches, singly, self._fetcher)
            if is_sorted:
                work = _sorted(work, batches, bool(traits.packed))
        if not batches.real.all():
            filler = self._filler_for(int(batches.steps[batches.real == 0][0]))
        return Once(partial(_evened, work, filler, batches.real, batches.heights))

    def _filler_for(self, step: int) -> Work:
        if self._filler is None or self._plan.layout.kinds:
            donor, position = self._schedule.filler_source(step)
            self._filler = Once(donor.read(position, self._fetcher))
        return self._filler


def _buffered(schedule: Schedule, most_rows: int) -> Plan:
    """A schedule's plan, behind a window where that makes it quicker to read."""
    plan, layout = schedule.plan, schedule.layout
    is_in_order = layout.remote and not schedule.traits.shuffled and not layout.kinds
    if is_in_order and not is_measuring(schedule):
        # Asked for a window at a time, a source fetches many row groups at once.
        return Windowed(plan, layout.items_in(layout.window()), schedule.context)
    if schedule.updates and schedule.updates.virtual.share_a_stream:
        # Each micro-batch has rows from all over its update's part of that stream.
        return Windowed(plan, layout.items_in(most_rows), schedule.context)
    return plan


def _is_sorted(schedule: Schedule, batches: Batches) -> bool:
    """Whether the rows of some updates are balanced: several micro-batches, of rows with ids."""
    updates, layout = schedule.updates, schedule.layout
    if not updates or not updates.virtual.gather.is_balanced or layout.media or updates.has_batches:
        return False
    may_have_ids = layout.schema is None or any(n.endswith(IDS) for n in layout.schema.names)
    return may_have_ids and bool((np.diff(batches.steps) == 0).any())


def _sorted(work: Work, batches: Batches, is_packed: bool) -> Work:
    """An update of one micro-batch keeps its order, whichever others are made along with it."""
    firsts = np.searchsorted(batches.steps, batches.steps)  # each one's update's first micro-batch
    is_alone = np.searchsorted(batches.steps, batches.steps, side="right") == firsts + 1
    # Rows are sorted among those that have the same number here: that of their update's first.
    among = np.repeat(offsets(batches.real)[firsts], batches.real)
    alone = np.flatnonzero(np.repeat(is_alone, batches.real))
    among[alone] = alone
    return partial(balanced, work, among, is_packed)


def _read(plan: Plan, batches: Batches, singly: bool, fetcher: RowFetcher) -> Work:
    positions, numbers = batches.positions(plan.layout.width), span(0, len(batches.real))
    places = [at for _, at in groups(np.repeat(numbers * singly, batches.real))]
    return woven([plan.read(positions[at], fetcher) for at in places], places)


def _evened(work: Work | None, filler: Work | None, real: Ints, heights: Ints) -> Made:
    """The rows of some steps, each step brought to its height by copies."""
    rows = Rows.concat([make() for make in (work, filler) if make])
    slots = runs(0, heights)
    valid = slots < np.repeat(real, heights)
    if not valid.all():
        starts = np.where(real > 0, offsets(real)[:-1], len(rows) - 1)
        rows = rows.take(
            np.repeat(starts, heights) + slots % np.repeat(np.maximum(real, 1), heights)
        )
    return _without_failures(rows, valid, heights) if rows.failed().any() else Made(rows, valid, {})


def _without_failures(rows: Rows, valid: np.ndarray, heights: Ints) -> Made:
    """Each failed row as a copy of its step's first good one. A step without any stays failed."""
    failed, chosen, bounds = rows.failed(), span(0, len(rows)), offsets(heights).tolist()
    errors: dict[int, Any] = {}
    for step in np.flatnonzero(np.add.reduceat(failed, bounds[:-1])).tolist():
        run = slice(bounds[step], bounds[step + 1])
        errors[step] = rows.marks[ERROR][run][valid[run]].tolist()
        if not failed[run].all():
            chosen[run][failed[run]] = run.start + np.argmin(failed[run])
    copies = rows.take(chosen)
    marks = {**rows.marks, ERROR: copies.marks[ERROR]}
    return Made(copies.but(index=rows.index, marks=marks), valid & ~failed, errors)
