"""Turning a schedule into items.

One thread fetches source rows ahead of use, others decode for it, and a few tokenize and pack.
All of them work in long calls that release the GIL. Collating is many short calls, which would make
threads fight for it, so it happens on the calling thread, a batch at a time. So does everything
from a user's function on: that may rely on global state, such as torch's random numbers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.rows import Item, Rows
from pipeline.epoch.schedule import Schedule
from pipeline.planning.plan import Plan, Work
from pipeline.planning.scan import RowFetcher, Scan
from pipeline.planning.windows import Windowed
from pipeline.util import jobs
from pipeline.util.integers import Ints, offsets, runs, span
from pipeline.util.memo import Once

_REQUEST_ROWS = 16_384  # enough for Python's cost per request to vanish
_COSTLY_REQUEST_ROWS = 1024  # where each row is tokenized, or becomes a dict
_PYTHON_REQUEST_ROWS = 128  # few enough for a slow function to deliver smoothly
_REQUEST_BYTES = 16 * 2**20
_MOST_REQUESTS_AHEAD = 64
_MAKERS = 2  # so that one has work in hand while the other holds the GIL
_LANES = 16
_THREAD = "evenfeed-stream"


class Request(NamedTuple):
    """Some steps whose source rows are in memory."""

    work: Work  # makes their rows, with the filler
    real: Ints  # each step's number of real rows
    heights: Ints  # and of all rows


def stream(
    schedule: Schedule, start: int = 0, stride: int = 1, scan: Scan | None = None
) -> Generator[Item, None, None]:
    """The items of steps `start`, `start + stride` and so on. Given a scan, it uses no threads."""
    traits, layout = schedule.traits, schedule.layout
    if scan is not None or traits.sequential or schedule.steps <= start + stride:
        with contextlib.closing(scan or Scan()) as scan:
            for request in requests(schedule, start, stride, scan.fetcher()):
                yield from _items(request, schedule)
        return
    # To hide the loading of a window, stay a window ahead.
    window = (layout.shuffled_rows or layout.window() * layout.remote) // stride
    ahead = min(max(window // request_rows(schedule), _MAKERS + 2), _MOST_REQUESTS_AHEAD)
    decoders = _LANES if layout.remote else min(jobs.cores(), _LANES)
    with _threads(decoders) as (fetcher, reader, makers):
        pending = requests(schedule, start, stride, fetcher)
        futures = _early((reader.submit(next, pending, None) for _ in itertools.count()), ahead)
        if not traits.python:
            futures = _early((makers.submit(_made, read) for read in futures), _MAKERS + 1)
        while (request := next(futures).result()) is not None:
            yield from _items(request, schedule)


def request_rows(schedule: Schedule) -> int:
    """How many rows to fetch and make at a time."""
    traits = schedule.traits
    most = _REQUEST_ROWS if traits.batched and not traits.tokenizing else _COSTLY_REQUEST_ROWS
    most = _PYTHON_REQUEST_ROWS if traits.python else most
    return max(min(most, _REQUEST_BYTES // schedule.layout.row_bytes), 1)


def _made(read: Future[Request | None]) -> Request | None:
    request = read.result()
    if request is not None:
        request.work()
    return request


def _early(futures: Iterable[Future[Any]], count: int) -> Iterator[Future[Any]]:
    """Keep up to `count` futures started before they are asked for. The first comes quickly."""
    started: collections.deque[Future[Any]] = collections.deque()
    lead = 1
    for future in futures:
        started.append(future)
        if len(started) > lead:
            yield started.popleft()
            lead = min(lead * 2, count)


@contextlib.contextmanager
def _threads(decoders: int) -> Iterator[tuple[RowFetcher, ThreadPoolExecutor, ThreadPoolExecutor]]:
    counts = (1, _MAKERS, decoders)
    pools = [ThreadPoolExecutor(count, _THREAD) for count in counts]
    scan, is_finalizing = Scan(pools[2].map), sys.is_finalizing
    try:
        yield scan.fetcher(), pools[0], pools[1]
    finally:
        if not is_finalizing():  # by then the threads have ended, and the modules may be gone
            _stop(scan, pools)


def _stop(scan: Scan, pools: list[ThreadPoolExecutor]) -> None:
    scan.stop.set()
    # The garbage collector may end an abandoned iteration on one of its own threads.
    outside = not threading.current_thread().name.startswith(_THREAD)
    for pool in pools:
        pool.shutdown(wait=outside, cancel_futures=True)
    if outside:
        scan.close()


def requests(schedule: Schedule, start: int, stride: int, fetcher: RowFetcher) -> Iterator[Request]:
    """Fetch the source rows of a few steps at a time. The first requests are small."""
    plan: Plan = schedule.plan
    if plan.layout.remote and not schedule.traits.shuffled:
        # Asked for a window at a time, a source fetches many row groups at once.
        plan = Windowed(plan, plan.layout.items_in(plan.layout.window()), schedule.context)
    filler: Work | None = None
    count, most_rows = 1, request_rows(schedule)
    while start < schedule.steps:
        steps = span(start, min(start + count * stride, schedule.steps), stride)
        real = schedule.real(plan, steps)
        fitting = most_rows * len(steps) // int(np.maximum(real, 1).sum())
        start, count = start + count * stride, max(min(count * 4, fitting), 1)
        work = plan.read(plan.positions(steps[real > 0]), fetcher) if real.any() else None
        if filler is None and not real.all():
            donor, position = schedule.filler_source()
            filler = Once(donor.read(position, fetcher))
        heights = schedule.heights(plan, steps)
        yield Request(Once(functools.partial(_evened, work, filler, real, heights)), real, heights)


def _evened(work: Work | None, filler: Work | None, real: Ints, heights: Ints) -> Rows:
    """The rows of some steps, each step brought to its height by copies."""
    rows = Rows.concat([make() for make in (work, None if real.all() else filler) if make])
    if np.array_equal(real, heights):
        return rows
    starts = np.where(real > 0, offsets(real)[:-1], len(rows) - 1)
    copied = runs(0, heights) % np.repeat(np.maximum(real, 1), heights)
    return rows.take(np.repeat(starts, heights) + copied)


def _items(request: Request, schedule: Schedule) -> Iterator[Item]:
    layout, last = schedule.layout, schedule.stages[-1]
    rows, real, heights = request.work(), request.real, request.heights
    valid = runs(0, heights) < np.repeat(real, heights)
    if layout.remainder is None:
        yield from map(Item, rows.to_dicts(last), rows.index.tolist(), valid.tolist())
        return
    batches = layout.collate(rows) if layout.collate else functools.partial(_lists, last, rows)
    for start, stop in itertools.pairwise(offsets(heights).tolist()):
        yield batches(slice(start, stop), valid[start:stop].copy())


def _lists(stage: object, rows: Rows, run: slice, valid: Any) -> Item:
    return Item(rows[run].to_columns(stage), rows.index[run].copy(), valid)
