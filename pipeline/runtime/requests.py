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
from pipeline.util.integers import ENDLESS, Ints, ceil_div, groups, offsets, runs, span
from pipeline.util.memo import Once
from pipeline.util.sizes import SIZES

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
    rows = (
        SIZES.request_rows
        if traits.batched and not traits.tokenizing
        else SIZES.costly_request_rows
    )
    if layout.media:  # its pixels are many times what is fetched, so one batch is enough
        return 1, _SMALL_REQUEST_BYTES
    slow = traits.by_row or layout.python
    size = _SMALL_REQUEST_BYTES if slow else _REQUEST_BYTES
    if not slow and is_measuring_slowly(schedule):
        updates, rank = schedule.updates, schedule.context.rank
        streams = len(updates.virtual.read_by(rank)) if updates else 1
        size = min(streams * _MEASURED_REQUEST_BYTES, size)
    return max(min(SIZES.python_request_rows if slow else rows, size // layout.row_bytes), 1), size


def requests(
    schedule: Schedule, start: int, stride: int, scan: Scan, workers: int = 0
) -> Iterator[Request]:
    """Fetch the source rows of steps `start`, `start + stride` and so on. The first are few.

    Requests for some `workers` come in rounds of one size, so that all of them have as much to do.
    """
    plan, traits, fetcher = schedule.plan, schedule.traits, scan.fetcher()
    in_order = plan.layout.remote and not traits.shuffled and not plan.layout.kinds
    wanted, (most_rows, most_bytes) = 1, request_size(schedule)
    if in_order and not is_measuring(schedule):
        # Asked for a window at a time, a source fetches many row groups at once.
        plan = Windowed(plan, plan.layout.items_in(plan.layout.window()), schedule.context)
    elif schedule.updates and schedule.updates.virtual.share_a_stream:
        # Each micro-batch has rows from all over its update's part of that stream.
        plan = Windowed(plan, plan.layout.items_in(most_rows), schedule.context)
    filler: Work | None = None
    # A batched function gets the rows of one batch at a time, or a fixed run of unbatched rows.
    together = 0 if not traits.in_bulk else 1 if traits.batched else most_rows * stride
    for turn in itertools.cycle(range(max(workers, 1))):
        if not turn:
            round_end = schedule.steps_before(start + wanted * workers) if workers > 1 else ENDLESS
            count = max(min(wanted, ceil_div(round_end - start, max(workers, 1))), 1)
        count = -(-(together - start % together) // stride) if together > 1 else count
        count = 1 if plan.layout.kinds else count  # rows of other kinds do not go together
        following = start + count * stride
        end = schedule.steps_before(following + 1)
        steps, fetched = span(start, min(following, end), stride), scan.fetched
        if not len(steps):
            return
        batches = schedule.batches(steps)
        real, ready = batches.real, []
        # Several steps are within the limit together, but one update alone may be beyond it.
        is_sorted = _is_sorted(schedule, batches)
        is_cut = len(steps) == 1 and not is_sorted
        parts = list(groups(offsets(real)[:-1] // most_rows * is_cut))
        for number, (_, at) in enumerate(parts, 1):
            part = batches.take(at)
            work = _read(plan, part, together == 1, fetcher) if part.real.any() else None
            if work and is_sorted:
                work = _sorted(work, part, bool(traits.packed))
            if (filler is None or plan.layout.kinds) and not part.real.all():
                donor, position = schedule.filler_source(int(part.steps[part.real == 0][0]))
                filler = Once(donor.read(position, fetcher))
            copied = None if part.real.all() else filler
            evened = Once(partial(_evened, work, copied, part.real, part.heights))
            whole = number == len(parts)
            ready.append(Request(evened, part.steps, part.heights, whole, end <= following))
        while ready:  # only now, so that planning never has to begin again inside an update
            yield ready.pop(0)
        # Footers understate long values that repeat, so the rows' real size counts too.
        by_rows = most_rows * len(steps) // int(np.maximum(real, 1).sum())
        by_bytes = most_bytes * len(steps) // max(scan.fetched - fetched, 1)
        start, wanted = following, max(min(count * 4, by_rows, by_bytes), 1)


def _is_sorted(schedule: Schedule, batches: Batches) -> bool:
    """Whether the rows of some updates are balanced: several micro-batches, of rows with ids."""
    updates, layout = schedule.updates, schedule.layout
    if not updates or not updates.virtual.gather.is_balanced or layout.media or updates.has_batches:
        return False
    may_have_ids = layout.schema is None or any(n.endswith(IDS) for n in layout.schema.names)
    return may_have_ids and bool((np.diff(batches.steps) == 0).any())


def _sorted(work: Work, batches: Batches, is_packed: bool) -> Work:
    """An update of one micro-batch keeps its order, whichever others are made along with it."""
    update = np.cumsum(np.diff(batches.steps, prepend=-1) != 0) - 1
    is_alone = np.repeat(np.bincount(update)[update] == 1, batches.real)
    starts = np.repeat(offsets(batches.real)[np.searchsorted(update, update)], batches.real)
    return partial(balanced, work, np.where(is_alone, span(0, len(starts)), starts), is_packed)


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
