"""Long preparatory work, on all cores and with a progress bar."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import logging
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import cloudpickle
import loky
from tqdm import tqdm

from pipeline.util.distributed import local_ranks

T = TypeVar("T")
R = TypeVar("R")

LOG = logging.getLogger("evenfeed")
"""For news of what a run is waiting for. Unless logging is set up, it goes to stderr."""

PATIENCE = 1.0
"""Seconds of work after which it pays to start helper processes and to show progress."""

BACKGROUND = "evenfeed-stream"
"""How the names of the threads that read ahead of a loop begin."""

_REQUESTS = 32
_stop: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("stop")
_work: Callable[[Any], Any]  # in a helper process


class Progress(tqdm):  # type: ignore[type-arg]
    """A progress bar that leaves no thread or semaphore behind."""

    monitor_interval = 0
    _lock = threading.RLock()


def cores() -> int:
    """This process's share of the machine, which it may share with other ranks."""
    usable = int(loky.cpu_count())
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun's ranks all see the same cores
        return max(usable // local_ranks(), 1)
    # srun and mpirun may have bound this rank to its share already.
    machine = int(os.environ.get("SLURM_CPUS_ON_NODE") or max(os.cpu_count() or 1, usable))
    return max(min(usable, machine // local_ranks()), 1)


def in_background() -> bool:
    """Whether this is a thread that reads ahead of a loop, where no user's function may run."""
    return threading.current_thread().name.startswith(BACKGROUND)


def current_stop() -> threading.Event:
    """The event that is set when the rows which this thread is reading are no longer wanted."""
    return _stop.get(None) or threading.Event()


def set_stop(stop: threading.Event) -> None:
    """Have `current_stop` give this event for the rest of this thread's life."""
    _stop.set(stop)


def stop_if_unwanted() -> None:
    """Raise `CancelledError` if the rows which this thread is working on are no longer wanted."""
    if (stop := _stop.get(None)) and stop.is_set():
        raise CancelledError


@contextlib.contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """A block within which `current_stop` gives this event."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def spread(function: Callable[[T], R], values: Sequence[T]) -> list[R]:
    """Map a function that releases the GIL, on threads that end with the call."""
    with ThreadPoolExecutor(min(max(cores(), 4), _REQUESTS), "evenfeed-helper") as pool:
        return list(pool.map(function, values))


def overlapped(function: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
    """Map a function on two threads, while this one makes the next values."""
    started: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(2, "evenfeed-helper") as pool:
        for value in values:
            started.append(pool.submit(function, value))
            if len(started) > 3:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def concurrently(function: Callable[[T], R], values: Sequence[T], threads: bool = True) -> list[R]:
    """Map a function that mostly waits for a network."""
    if not threads or len(values) < 2:
        return [function(value) for value in values]
    with ThreadPoolExecutor(_REQUESTS, "evenfeed-request") as pool:
        return list(pool.map(function, values))


def run(
    work: Callable[[T], R],
    tasks: Sequence[T],
    finish: Callable[[T, R], None],
    rows: Sequence[int],
    description: str,
    processes: bool,
    unit: str = " rows",
) -> None:
    """Call `finish(task, work(task))` for every task, in any order and one call at a time.

    This thread starts at once. Other threads join it, or for work written in Python `processes`
    do, if it turns out to be long. What a helper fails to do is done again here, so errors keep
    their type and traceback.
    """
    waiting = collections.deque(range(len(tasks)))
    lock, over, abandoned = threading.Lock(), threading.Event(), threading.Event()
    bar = Progress(total=sum(rows), desc=description, unit=unit, unit_scale=True, delay=PATIENCE)

    def drain(do: Callable[[T], R]) -> None:
        while True:
            with lock:
                if not waiting or abandoned.is_set():
                    return
                number = waiting.popleft()
            try:
                result = do(tasks[number])
                with lock:
                    finish(tasks[number], result)
                    bar.update(rows[number])
            except BaseException:
                waiting.appendleft(number)
                raise

    count = 0 if multiprocessing.current_process().daemon else min(cores(), len(tasks)) - 1
    helpers = [_Helper(work, drain, over, processes) for _ in range(count)]
    try:
        drain(work)
        over.set()
        for helper in helpers:
            helper.settle()
        drain(work)
    finally:
        over.set()
        abandoned.set()
        for helper in helpers:
            helper.dismiss()
        bar.close()


class _Helper(threading.Thread):
    """Does tasks, or feeds them to one process."""

    def __init__(
        self,
        work: Callable[[Any], Any],
        drain: Callable[[Any], None],
        over: threading.Event,
        processes: bool,
    ) -> None:
        super().__init__(name="evenfeed-helper", daemon=True)
        self._work, self._drain, self._over = work, drain, over
        self._uses_process = processes
        self._lock, self._busy = threading.Lock(), threading.Lock()
        self._process: loky.ProcessPoolExecutor | None = None
        self.start()

    def run(self) -> None:
        with contextlib.suppress(Exception):  # the calling thread does the rest
            do = self._through_process() if self._uses_process else self._work
            with self._busy:
                self._drain(do)

    def _through_process(self) -> Callable[[Any], Any]:
        pickled = b"" if self._over.wait(PATIENCE) else cloudpickle.dumps(self._work)
        with self._lock:
            if self._over.is_set():
                raise CancelledError
            # The timeout ends a process whose parent was killed.
            process = self._process = loky.ProcessPoolExecutor(1, timeout=10)
        process.submit(_learn, pickled).result()
        return lambda task: process.submit(_do, task).result()

    def settle(self) -> None:
        """Wait for the task in hand, but not for a process that is still starting."""
        with self._busy:
            pass

    def dismiss(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.shutdown(kill_workers=True)
        self.join(PATIENCE)  # after an error or Ctrl-C, a long task in hand is not waited for


def _learn(pickled: bytes) -> None:
    global _work
    _work = pickle.loads(pickled)  # sent by the parent process a moment ago


def _do(task: Any) -> Any:
    return _work(task)
