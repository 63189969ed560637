"""Sending values and errors between a loader and its workers, so that neither is ever lost.

A multiprocessing queue pickles on a thread of its own. When that fails it drops the value, and the
other side waits for ever. torch also rebuilds a worker's error from its message alone, which many
types of error do not allow.
"""

from __future__ import annotations

import contextlib
import pickle
import traceback
import types
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


class Sent:
    """Arrives in another process as the value that it holds, or as a `Raised` that says why not."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _arrived, (_pickled(self._value),)
        except Exception as error:
            error.add_note("Raised while a value was sent between a Loader and its worker.")
            return _arrived, (_pickled(Raised(error)),)


class Raised:
    """An error on its way from a worker to the loader's process."""

    def __init__(self, error: BaseException) -> None:
        kind = type(error)
        self._traceback = "".join(traceback.format_exception(error))
        self._text, self._class_in_a_fork = str(error), (id(kind), kind.__qualname__)
        self._whole, self._kind, self._args = map(_if_possible, (error, kind, error.args))
        self._attributes = {name: _if_possible(value) for name, value in vars(error).items()}

    def error(self) -> BaseException:
        """The error with its type and notes, and with the worker's traceback as its cause."""
        ours = (k for k in _subclasses() if (id(k), k.__qualname__) == self._class_in_a_fork)
        kind = next(ours, None) or _loaded(self._kind, RuntimeError)
        error: BaseException = _loaded(self._whole, None)
        if type(error) is not kind or str(error) != self._text:  # its __init__ has other arguments
            error = kind.__new__(kind)
            error.args = _loaded(self._args, (self._text,))
        vars(error).update({name: _loaded(each, None) for name, each in self._attributes.items()})
        error.__cause__ = WorkerError(f"\n{self._traceback}")
        return error


class WorkerError(Exception):
    """Shows the traceback that an error had in a worker."""


def received(value: Any) -> Any:
    """A value that has arrived from another process. If it is a `Raised`, its error is raised."""
    if isinstance(value, Raised):
        raise value.error()
    return value


class _Pickler(ForkingPickler):
    """Also takes lambdas, and classes that are defined within a function."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)):
            try:
                pickle.dumps(value)
            except (pickle.PicklingError, AttributeError):
                return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    return bytes(_Pickler.dumps(value))


def _arrived(content: bytes) -> Any:
    try:
        return pickle.loads(content)  # sent by a process of this job a moment ago
    except Exception as error:
        error.add_note("Raised while a value was received between a Loader and its worker.")
        return Raised(error)


def _if_possible(value: Any) -> bytes:
    with contextlib.suppress(Exception):
        return _pickled(value)
    return b""


def _loaded(content: bytes, otherwise: Any) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(content)
    return otherwise


def _subclasses(kind: type[BaseException] = BaseException) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
