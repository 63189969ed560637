"""Remembering results, and sharing them between threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """An attribute that is computed when it is first read.

    Python 3.11's `cached_property` holds one lock for all instances while it computes. A census
    would then block other pipelines, and a worker that is forked meanwhile would hang.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class Guard:
    """Lets one thread in, or up to `places` of them. A copy in another process starts out free."""

    def __init__(self, places: int | None = None) -> None:
        self._places, self._locks = places, dict[int, Any]()

    def __enter__(self) -> None:
        if os.getpid() not in self._locks:
            lock = threading.Semaphore(self._places) if self._places else threading.RLock()
            self._locks.setdefault(os.getpid(), lock)
        self._locks[os.getpid()].acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._places,)


class Recent:
    """Calls `function(argument)`, and remembers the last few answers."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._call = functools.lru_cache(most)(lambda function, argument: function(argument))

    def __call__(self, function: Callable[[Any], T], argument: Hashable) -> T:
        return self._call(function, argument)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._most,)


class Once(Generic[T]):
    """Work that is done the first time it is called, on whichever thread that is."""

    _result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._guard = Guard()

    def __call__(self) -> T:
        """The result. The work is let go, with all that it holds."""
        with self._guard:
            if self._work:
                self._result, self._work = self._work(), None
            return self._result


class Record:
    """The base of a frozen dataclass that is copied with changes many times for each plan."""

    def but(self, **changes: Any) -> Self:
        """A copy with these changes. It is ten times as quick as `dataclasses.replace`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy
