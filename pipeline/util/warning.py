"""Evenfeed's warnings. None reports a wrong result: those are errors."""

from __future__ import annotations

import sys
import sysconfig
import warnings
from pathlib import Path
from types import FrameType

_ROOT = Path(__file__).parents[2]
_NOT_THE_USERS = (f"{_ROOT / 'pipeline'}/", f"{_ROOT / 'stages'}/", sysconfig.get_path("stdlib"))

_Line = tuple[str, int, dict[str, object]]
"""A file, a line number, and the globals of that file's module."""

_loop: _Line | None = None


class EvenfeedWarning(UserWarning):
    """The base of all of Evenfeed's warnings."""


class CostWarning(EvenfeedWarning):
    """The rows are right, but getting them takes more time or memory than it has to."""


class SkipWarning(EvenfeedWarning):
    """Something was left out, as an option of the recipe asks."""


def warn(category: type[EvenfeedWarning], message: str) -> None:
    """Give a warning at the line of the user's program that led to it."""
    file, line, names = _users_line() or _loop or (__file__, 1, globals())
    registry = names.setdefault("__warningregistry__", {})
    module = str(names.get("__name__", ""))
    warnings.warn_explicit(message, category, file, line, module, registry)  # type: ignore[arg-type]


def note_loop() -> None:
    """Remember the user's line that begins a pass, for warnings from the threads that serve it."""
    global _loop
    _loop = _users_line() or _loop


def is_users(file: str) -> bool:
    """Whether a file of code is neither Evenfeed's, Python's nor an installed library's."""
    return not (file.startswith((*_NOT_THE_USERS, "<frozen")) or "-packages/" in file)


def _users_line() -> _Line | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_globals) if frame else None
