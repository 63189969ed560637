"""Columns that hold a list of numbers per row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.datatypes import is_list, is_numeric
from pipeline.data.rows import Rows
from pipeline.util.integers import Ints, find, span


class Ragged(NamedTuple):
    """Lists laid end to end, and where each begins."""

    values: np.ndarray
    bounds: Ints

    @classmethod
    def of(cls, rows: Rows, name: str, stage: object) -> Ragged:
        """A column's lists. Raises, with the row, if there is a null."""
        column = rows.columns.get(name)
        if isinstance(column, list) and column and all(_is_empty_table(value) for value in column):
            return cls(columns.as_array(column[0]), np.zeros(len(column) + 1, np.int64))
        lists = rows.arrow(name, stage)
        refuse_null(lists, rows, name, stage)
        blank = is_list(lists.type) and pa.types.is_null(lists.type.value_type)
        if not blank and not (is_list(lists.type) and is_numeric(lists.type)):
            raise TypeError(
                f"{stage} needs a list of numbers in column {name!r}, not {lists.type}."
            )
        elements, bounds = columns.flatten(lists)
        if blank:
            return cls(np.zeros(0, np.int64), bounds)
        if pa.types.is_primitive(elements.type):
            return cls(elements.to_numpy(zero_copy_only=False), bounds)
        values = columns.to_numpy(elements)
        if values.dtype == object:
            row = find(bounds, np.array([odd_shape(values)[0]]))[0][0]
            raise ValueError(
                f"{stage}: the inner lists of {name!r} differ in length in {rows.where(row)}."
            )
        return cls(values, bounds)

    @classmethod
    def beside(cls, rows: Rows, name: str, tokens: str, stage: object) -> tuple[Ints, Ragged]:
        """The rows that have a mask for the column `tokens`, and their masks."""
        masks = rows.arrow(name, stage)
        having = np.flatnonzero(masks.is_valid().to_numpy(zero_copy_only=False))
        if not len(having):
            return having, cls(np.zeros(0, np.int64), np.zeros(1, np.int64))
        some = rows.holding({tokens: rows.arrow(tokens, stage), name: masks}).take(having)
        mask = cls.of(some, name, stage)
        mask.require_like(cls.of(some, tokens, stage), (name, tokens), some, stage, "Remove it.")
        return having, mask

    @property
    def lengths(self) -> Ints:
        """The length of each list."""
        return self.bounds[1:] - self.bounds[:-1]

    def signed(self, rows: Rows, name: str, stage: object) -> Ragged:
        """The lists in a type that has room for -100, if theirs is the unsigned one of 64 bits."""
        if self.values.dtype != np.uint64:
            return self
        if self.values.max(initial=0) >= 2**63:
            at = np.argwhere(self.values >= 2**63)[0, :1]
            raise ValueError(
                f"{stage}: column {name!r} has {self.values.max()} in "
                f"{rows.where(find(self.bounds, at)[0][0])}, which is too large for int64."
            )
        return Ragged(self.values.astype(np.int64), self.bounds)

    def require_like(
        self, other: Ragged, names: tuple[str, str], rows: Rows, stage: object, fix: str
    ) -> None:
        """Raise, with the row, unless the lists are as long as another column's."""
        if not np.array_equal(self.bounds, other.bounds):
            row = int(np.argmax(self.lengths != other.lengths))
            raise ValueError(
                f"{stage}: column {names[0]!r} has {self.lengths[row]} values in "
                f"{rows.where(row)}, but {names[1]!r} has {other.lengths[row]}. {fix}"
            )


def _is_empty_table(value: object) -> bool:
    """Whether a value is an array of shape (0, ...), whose other axes Arrow would forget."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) > 1 and not shape[0]


def odd_shape(values: np.ndarray) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The first value whose shape is not that of value 0: its place, its shape, and the other."""
    shapes = [np.asarray(value, dtype=object).shape for value in values]
    odd = next((at for at, shape in enumerate(shapes) if shape != shapes[0]), 0)
    return odd, shapes[odd], shapes[0]


def refuse_null(array: pa.Array, rows: Rows, name: str, stage: object) -> None:
    """Raise, with the row, if an array with a value for each row has a null at any depth."""
    if (row := _first_with_null(array)) is not None:
        raise ValueError(
            f"{stage}: column {name!r} has a null in {rows.where(row)}. Filter such rows out. "
            "If only some sources of a Mix have the column, add it to the others with Map, or "
            "leave it out with columns=[...]."
        )


def _first_with_null(array: pa.Array) -> int | None:
    if array.null_count:
        return int(np.argmax(array.is_null().to_numpy(zero_copy_only=False)))
    if not is_list(array.type):
        return None
    elements, bounds = columns.flatten(array)
    element = _first_with_null(elements)
    return None if element is None else int(find(bounds, span(element, element + 1))[0][0])
