"""Work on several threads or processes: sharing it out, showing its progress, stopping it."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import logging
import multiprocessing
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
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

REQUESTS = 32
"""How many helpers to have for work that mostly waits for a network."""

_AHEAD = 2  # tasks for each thread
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


def mapped(
    function: Callable[[T], R], values: Iterable[T], helpers: int, processes: bool = False
) -> Generator[R, None, None]:
    """`function` of each value, in order, made by this thread and up to `helpers` others.

    With `processes`, for work that is written in Python, each helper feeds a process, which it
    starts only if the work turns out to be long. What a process fails to do is done again here, so
    that errors keep their type and traceback.
    """
    if helpers < 1 or (processes and multiprocessing.current_process().daemon):
        for value in values:
            yield function(value)
        return
    started: collections.deque[tuple[T, Future[R]]] = collections.deque()
    waiting, team, values = queue.SimpleQueue[Any](), list[_Helper](), iter(values)
    try:
        while True:
            for value in itertools.islice(values, _AHEAD * (helpers + 1) - len(started)):
                started.append((value, Future()))
                waiting.put(started[-1])
                if len(team) < min(helpers, len(started) - 1):
                    team.append(_Helper(function, waiting, processes))
            if not started:
                return
            value, future = started.popleft()
            while not future.done() and (task := _next_task(waiting)):
                task[1].set_result(function(task[0]))
            yield function(value) if processes and future.exception() else future.result()
    finally:
        for helper in team:
            helper.dismiss()
        deadline = time.monotonic() + PATIENCE  # after Ctrl-C, a long task is not waited for
        for helper in team:
            helper.join(max(deadline - time.monotonic(), 0))


def with_progress(
    results: Iterable[R], sizes: Sequence[int], description: str, unit: str = " rows"
) -> Iterator[R]:
    """The results of tasks of these sizes, with a progress bar if they take long."""
    options: Any = {"desc": description, "unit": unit, "unit_scale": True, "delay": PATIENCE}
    with Progress(total=sum(sizes), **options) as bar:
        for result, size in zip(results, sizes, strict=True):
            bar.update(size)
            yield result


def _next_task(waiting: queue.SimpleQueue[Any]) -> Any:
    with contextlib.suppress(queue.Empty):
        return waiting.get_nowait()
    return None


class _Helper(threading.Thread):
    """Does tasks, or feeds them to one process. A task is a value and the future for its result."""

    def __init__(
        self, function: Callable[[Any], Any], waiting: queue.SimpleQueue[Any], processes: bool
    ) -> None:
        super().__init__(name="evenfeed-helper", daemon=True)
        self._function, self._waiting, self._uses_process = function, waiting, processes
        self._lock, self._dismissed = threading.Lock(), threading.Event()
        self._process: loky.ProcessPoolExecutor | None = None
        self.start()

    def run(self) -> None:
        set_stop(self._dismissed)
        try:
            do = self._through_process() if self._uses_process else self._function
        except Exception:  # the function cannot be sent, so the calling thread does the work
            return
        while (task := self._waiting.get()) and not self._dismissed.is_set():
            try:
                task[1].set_result(do(task[0]))
            except BaseException as error:
                task[1].set_exception(error)
                return

    def dismiss(self) -> None:
        with self._lock:
            self._dismissed.set()
            self._waiting.put(None)
            if self._process is not None:
                self._process.shutdown(kill_workers=True)

    def _through_process(self) -> Callable[[Any], Any]:
        pickled = b"" if self._dismissed.wait(PATIENCE) else cloudpickle.dumps(self._function)
        with self._lock:
            stop_if_unwanted()
            # The timeout ends a process whose parent was killed.
            process = self._process = loky.ProcessPoolExecutor(1, timeout=10)
        process.submit(_learn, pickled).result()
        return lambda value: process.submit(_do, value).result()


def _learn(pickled: bytes) -> None:
    global _work
    _work = pickle.loads(pickled)  # sent by the parent process a moment ago


def _do(task: Any) -> Any:
    return _work(task)
