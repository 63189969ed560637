"""A stage's options: checking them when it is built, and showing them in its name."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxtuple = _brief.maxlist = 4
brief = _brief.repr


class Options:
    """The base of a frozen dataclass whose fields are a user's arguments."""

    def __str__(self) -> str:
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        shown: list[str] = []
        for field in fields:
            value = getattr(self, field.name)
            if not field.repr:
                continue
            if field.default is dataclasses.MISSING:
                shown.append(self._show(value))
            elif type(value) is not type(field.default) or value != field.default:
                shown.append(f"{field.name}={self._show(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"

    __repr__ = __str__

    def _show(self, value: Any) -> str:
        if isinstance(value, functools.partial):
            return self._show(value.func)
        if isinstance(value, (str, numbers.Number, tuple, dict, type(None))):
            return brief(list(value) if isinstance(value, tuple) else value)
        return str(getattr(value, "__name__", type(value).__name__))

    def _require_count(self, name: str, least: int = 1, optional: bool = False) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{type(self).__name__}: {name} must be an integer, not {value!r}.")
        if value < least:
            raise ValueError(f"{type(self).__name__}: {name} must be {least} or more, not {value}.")
        self._settle(name, int(value))

    def _require_choice(self, name: str, choices: Sequence[str | None]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ValueError(
                f"{type(self).__name__}: {name} must be one of {list(choices)}, not {value!r}."
            )

    def _require_names(self, name: str) -> None:
        """Keep one column name or several as a tuple, which a caller cannot change later."""
        value = getattr(self, name)
        if value is None:
            return
        if not isinstance(value, Iterable):
            raise TypeError(f"{type(self).__name__}: {name} takes column names, not {value!r}.")
        self._settle(name, (value,) if isinstance(value, str) else tuple(dict.fromkeys(value)))

    def _settle(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
