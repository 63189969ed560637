"""Handing rows to a user's function, and taking its results back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.rows import Rows
from pipeline.stage.base import Stage

FORMATS = ("python", "numpy", "arrow")


def require_function(stage: Stage, function: object) -> None:
    """Raise unless a stage was given something to call."""
    if not callable(function):
        raise TypeError(f"{type(stage).__name__} takes a function, not {function!r:.80}.")


class NamedColumns:
    """Checks the column names in a stage's options, where no schema says what the rows have.

    Rows may differ in their columns, as those of JSON Lines do. So a name is right if the source is
    known to have it, or once any rows have had it.
    """

    def __init__(self, stage: object, known: Iterable[str] = ()) -> None:
        self._stage, self._known = stage, set(known)

    def require(self, option: str, names: Iterable[str], found: Collection[str]) -> None:
        """Raise if an option names a column that neither these rows have, nor any before them."""
        for name in names:
            if name in found:
                self._known.add(name)
            elif name not in self._known:
                raise ValueError(
                    f"{self._stage}: {option} names {name!r}, but the columns are {list(found)}."
                )


def as_batch(rows: Rows, form: str, stage: Stage) -> Any:
    """All the rows at once, in one of the formats. The function may change what it gets."""
    if form == "arrow":
        return pa.table(rows.to_batch(stage, rows.present()))
    if form == "numpy":
        return rows.to_columns(stage, columns.to_numpy)
    return rows.to_columns(stage)


def as_rows(rows: Rows, form: str, stage: Stage) -> list[Any]:
    """Each row in one of the formats."""
    if form == "python":
        return rows.to_dicts(stage)
    singles = [as_batch(rows[row : row + 1], form, stage) for row in range(len(rows))]
    return singles if form == "arrow" else [{k: v[0] for k, v in row.items()} for row in singles]


def snapshot(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row as it is now, in case the function reuses its dict or a buffer for the next."""
    return {name: _kept(value) for name, value in row.items()}


def _kept(value: Any) -> Any:
    if type(value) in (list, dict) or isinstance(value, np.ndarray):
        return value.copy()
    return columns.detached(value) if columns.is_tensor(value) else value


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are known to be equal, at any depth."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(is_same, a, b))
    a, b = columns.as_array(a), columns.as_array(b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if a.dtype == object:
            return is_same(a.tolist(), b.tolist())
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return type(a) is type(b) and bool(a == b or a != a)


def as_column(values: Any) -> Column:
    """A column from whatever a batched function returned for it."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return columns.unchunked(values)
    if isinstance(values, np.ndarray) and values.ndim == 1:
        numeric = values.dtype.kind in "biuf"
        return (
            pa.array(values.astype(values.dtype.newbyteorder("=")))
            if numeric
            else columns.from_python(values.tolist())
        )
    if type(values) is np.ndarray and values.size and values.dtype.kind in "biuf":
        return columns.Stacked(values.astype(values.dtype.newbyteorder("="), "C"))
    return columns.from_python(list(_kept(values)))
