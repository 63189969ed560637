"""Turning a schedule into items.

One thread fetches source rows ahead of use, others decode for it, and two more tokenize and
collate. A recipe that calls a user's function does that last part on the calling thread instead:
the function may rely on thread-local or global state, such as torch's random numbers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from pipeline import jobs
from pipeline.integers import offsets, span
from pipeline.plan import Plan, Work
from pipeline.rows import Item, Rows
from pipeline.scan import Once, Scan, Store
from pipeline.schedule import Schedule
from pipeline.windows import Held

_REQUEST_ROWS = 1024  # enough for Python's cost per request to vanish
_PYTHON_REQUEST_ROWS = 128  # few enough for a slow function to deliver smoothly
_REQUEST_BYTES = 8 * 2**20
_MOST_REQUESTS_AHEAD = 64
_MAKERS = 2
_LANES = 16
_THREAD = "evenfeed-stream"

_Request = Callable[[], list[Item]]


def stream(
    schedule: Schedule,
    start: int = 0,
    stride: int = 1,
    convert: Callable[[Item], Item] | None = None,
    scan: Scan | None = None,
) -> Generator[Item, None, None]:
    """The items of steps `start`, `start + stride` and so on. Given a scan, it uses no threads."""
    traits, layout = schedule.traits, schedule.layout
    if scan is not None or traits.sequential or schedule.steps <= start + stride:
        with contextlib.closing(scan or Scan()) as scan:
            for request in requests(schedule, start, stride, scan.store(), convert):
                yield from request()
        return
    # To hide the loading of a window, stay a window ahead.
    window = layout.window() // stride if traits.shuffled or layout.remote else 0
    ahead = min(max(window // _request_rows(schedule), _MAKERS + 2), _MOST_REQUESTS_AHEAD)
    decoders = _LANES if layout.remote else min(jobs.cores(), _LANES)
    with _threads(decoders) as (store, reader, makers):
        pending = requests(schedule, start, stride, store, convert)
        read = _early((reader.submit(next, pending, None) for _ in itertools.count()), ahead)
        if traits.python:
            made: Iterator[list[Item] | None] = map(_make, read)
        else:
            making = _early((makers.submit(_make, request) for request in read), _MAKERS + 1)
            made = map(Future.result, making)
        while (items := next(made)) is not None:
            yield from items


def _request_rows(schedule: Schedule) -> int:
    most = _PYTHON_REQUEST_ROWS if schedule.traits.python else _REQUEST_ROWS
    return max(min(most, _REQUEST_BYTES // schedule.layout.row_bytes), 1)


def _make(read: Future[_Request | None]) -> list[Item] | None:
    request = read.result()
    return None if request is None else request()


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
def _threads(decoders: int) -> Iterator[tuple[Store, ThreadPoolExecutor, ThreadPoolExecutor]]:
    pools = [ThreadPoolExecutor(count, _THREAD) for count in (1, _MAKERS, decoders)]
    scan = Scan(pools[2].map)
    try:
        yield scan.store(), pools[0], pools[1]
    finally:
        scan.stop.set()
        # The garbage collector may end an abandoned iteration on one of its own threads.
        outside = not threading.current_thread().name.startswith(_THREAD)
        for pool in pools:
            pool.shutdown(wait=outside, cancel_futures=True)
        if outside:
            scan.close()


def requests(
    schedule: Schedule,
    start: int,
    stride: int,
    store: Store,
    convert: Callable[[Item], Item] | None = None,
) -> Iterator[_Request]:
    """Fetch the source rows of a few steps at a time. The first requests are small."""
    plan: Plan = schedule.plan
    if plan.layout.remote and not schedule.traits.shuffled:
        # Asked for a window at a time, a source fetches many row groups at once.
        plan = Held(plan, max(plan.layout.window() // plan.layout.width, 1), schedule.context)
    filler: Work | None = None
    count, most_rows = 1, _request_rows(schedule)
    while start < schedule.steps:
        steps = span(start, min(start + count * stride, schedule.steps), stride)
        real = schedule.real(plan, steps)
        fitting = most_rows * len(steps) // int(np.maximum(real, 1).sum())
        start, count = start + count * stride, max(min(count * 4, fitting), 1)
        work = plan.read(plan.positions(steps[real > 0]), store) if real.any() else None
        if filler is None and not real.all():
            donor, position = schedule.filler_source()
            filler = Once(donor.read(position, store))
        shape = list(zip(real.tolist(), schedule.heights(plan, steps).tolist(), strict=True))
        yield functools.partial(_items, plan, work, filler, shape, convert)


def _items(
    plan: Plan,
    work: Work | None,
    filler: Work | None,
    shape: list[tuple[int, int]],
    convert: Callable[[Item], Item] | None,
) -> list[Item]:
    """The items of some steps, given each step's number of real rows and of all rows."""
    rows = work() if work else Rows.at(span(0, 0), {})
    if plan.layout.remainder is None:
        items = [Item(*row, True) for row in zip(rows.to_dicts(), rows.index.tolist(), strict=True)]
        while filler and len(items) < len(shape):
            items.append(Item(filler().to_dicts()[0], int(filler().index[0]), False))
        return items
    items = []
    for first, (real, height) in zip(offsets([real for real, _ in shape]), shape, strict=False):
        batch = filler() if filler and not real else rows[first : first + real]
        if len(batch) != height:
            batch = batch.take(span(0, height) % len(batch))
        item = (plan.layout.collate or _lists)(batch, np.arange(height) < real)
        items.append(convert(item) if convert else item)
    return items


def _lists(rows: Rows, valid: Any) -> Item:
    return Item(rows.to_lists(), rows.index.copy(), valid)
