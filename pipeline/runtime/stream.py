"""Turning a schedule into items, with threads that work ahead of the loop.

One thread plans and fetches source rows, others decode for it, and a few tokenize and pack. All of
them work in long calls that release the GIL. Collating is many short calls, which would make
threads fight for it, so it happens on the calling thread, a batch at a time. So do a user's
functions, unless they are declared safe on threads: they may rely on global state, such as torch's
random numbers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pipeline.data.rows import Item
from pipeline.epoch.schedule import Schedule
from pipeline.planning import nodes
from pipeline.planning.context import Activity, CallingThreadNeededError
from pipeline.planning.plan import row_positions
from pipeline.planning.shape import Shape
from pipeline.runtime.items import ItemMaker, delivered
from pipeline.runtime.requests import Request, is_measuring_slowly, request_size, requests
from pipeline.scanning.scan import Scan, source_positions
from pipeline.util import jobs
from pipeline.util.integers import ENDLESS, span
from pipeline.util.warning import note_loop

_MOST_REQUESTS_AHEAD = 64
_MAKERS = 2  # so that one has work in hand while the other holds the GIL
_MOST_MAKERS = 8
_LANES = 16


def stream(
    schedule: Schedule,
    start: int = 0,
    stride: int = 1,
    scan: Scan | None = None,
    without_filler: bool = False,
) -> Generator[Item, None, None]:
    """The items of steps `start`, `start + stride` and so on. Given a scan, it uses no threads."""
    items = stream_with_ends(schedule, start, stride, scan, without_filler)
    with contextlib.closing(items):
        for item, _ in items:
            yield item


def stream_with_ends(
    schedule: Schedule,
    start: int = 0,
    stride: int = 1,
    scan: Scan | None = None,
    without_filler: bool = False,
) -> Generator[tuple[Item, bool], None, None]:
    """The same, each item with whether it is the last."""
    maker = ItemMaker.of(schedule, without_filler)

    def batches(request: Request) -> Iterator[tuple[Item, Item]]:
        began, made = time.perf_counter(), request.work()
        if schedule.traits.serial:  # otherwise a thread has made them already
            schedule.context.activity.row_seconds = (time.perf_counter() - began) / len(made.rows)
        return ((item, item) for item in maker.items(made, request.heights))

    with contextlib.closing(fetched(schedule, start, stride, scan)) as pending:
        yield from delivered(schedule, ((request, batches(request)) for request in pending))


def fetched(
    schedule: Schedule, start: int, stride: int, scan: Scan | None = None, workers: int = 0
) -> Generator[Request, None, None]:
    """The requests for some steps. Those for `workers` are left unmade."""
    # A pass may be left unfinished until the interpreter exits, when this module's names are gone.
    activity, is_finalizing, unthreaded = (
        schedule.context.activity,
        sys.is_finalizing,
        CallingThreadNeededError,
    )
    note_loop()
    try:
        _find_place(schedule, start, resuming=start >= stride)
        if scan is None and not schedule.traits.sequential:
            try:
                with contextlib.closing(_ahead(schedule, start, stride, workers)) as pending:
                    for request in pending:
                        start = int(request.steps[-1]) + stride
                        yield request
                return
            except unthreaded:  # from here on, planning runs a user's function
                pass
        activity.windows = None
        with contextlib.closing(scan or Scan()) as scan:
            yield from requests(schedule, range(start, ENDLESS, stride), scan, workers)
    finally:
        if not is_finalizing() and not jobs.in_background() and activity.windows is None:
            activity.close()


def _find_place(schedule: Schedule, start: int, resuming: bool) -> None:
    """Count what comes before the first step here, where progress can be shown."""
    if schedule.censuses:
        with schedule.context.activity.waited_for(resuming):
            step = span(start, schedule.steps_before(start + 1))
            if schedule.real(schedule.plan, step).any():
                source_positions(schedule.plan, row_positions(schedule.plan, step))


def _ahead(
    schedule: Schedule, start: int, stride: int, workers: int
) -> Generator[Request, None, None]:
    traits, layout = schedule.traits, schedule.layout
    # To hide the loading of a window from a remote source, stay a window ahead. A local one loads
    # quickly, so half of that is enough. Rows that are yet to be measured may never be needed.
    window = (layout.shuffled_rows or layout.window() * layout.remote) // stride
    rows = window if layout.remote or layout.row_bytes < 4096 else window // 4
    ahead = min(max(rows // request_size(schedule)[0], _MAKERS + 2), _MOST_REQUESTS_AHEAD)
    bulk = Shape([traits.in_bulk]).first(nodes.Map) if traits.in_bulk else None
    makers = min(max(jobs.cores() // 2, _MAKERS), _MOST_MAKERS)
    makers = max(makers, bulk.threads or 0) if bulk else makers
    is_measured_here = is_measuring_slowly(schedule) and not traits.python
    is_made_ahead = not (traits.serial or workers or is_measured_here)
    decoders = _LANES if layout.remote else min(jobs.cores(), _LANES)
    with _threads(makers, decoders, schedule.context.activity) as (scan, reader, making):
        for first, stop in _stretches(schedule, start, stride):
            pending = requests(schedule, range(first, stop, stride), scan, workers)
            reads = _submitted(reader, pending)
            futures = _early(reads, 2 if is_measuring_slowly(schedule) else ahead)
            if is_made_ahead:
                futures = _early((making.submit(_made, read) for read in futures), makers + 1)
            while (request := next(futures).result()) is not None:
                yield request


def _stretches(schedule: Schedule, start: int, stride: int) -> list[tuple[int, int]]:
    """The steps, cut where the run will be steered next if it keeps its pace. No work goes past."""
    context, journal = schedule.context, schedule.context.journal
    steps = (
        [each.step for each in journal.changes if each.epoch == context.epoch] if journal else []
    )
    *_, before, last = 0, 0, *dict.fromkeys(steps)
    if stride > 1 or last != start or before == last:
        return [(start, ENDLESS)]
    return [(start, 2 * last - before), (2 * last - before, ENDLESS)]


def _submitted(reader: ThreadPoolExecutor, pending: Iterator[Request]) -> Iterator[Future[Any]]:
    return (reader.submit(next, pending, None) for _ in itertools.count())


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
def _threads(
    makers: int, decoders: int, activity: Activity
) -> Iterator[tuple[Scan, ThreadPoolExecutor, ThreadPoolExecutor]]:
    scan, is_finalizing = Scan(lambda *work: pools[2].map(*work)), sys.is_finalizing
    pools = [
        ThreadPoolExecutor(count, jobs.BACKGROUND, jobs.set_stop, (scan.stop,))
        for count in (1, makers, decoders)
    ]
    scan.adopt(activity.windows or {})
    activity.windows = None
    try:
        yield scan, pools[0], pools[1]
    finally:
        if not is_finalizing():  # by then the threads have ended, and the modules may be gone
            _stop(scan, pools, activity)


def _stop(scan: Scan, pools: list[ThreadPoolExecutor], activity: Activity) -> None:
    scan.stop.set()
    # The garbage collector may end an abandoned iteration on one of its own threads.
    outside = not jobs.in_background()
    for pool in pools:
        pool.shutdown(wait=False, cancel_futures=True)
    for pool in pools if outside else ():
        pool.shutdown()
    if outside:
        if activity.windows is not None:
            activity.windows = scan.windows()
        scan.close()
