"""Remembering results: the last few of a function, or the one of some work."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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
        self._lock = threading.Lock()

    def __call__(self) -> T:
        """The result. The work is let go, with all that it holds."""
        with self._lock:
            if self._work:
                self._result, self._work = self._work(), None
            return self._result
