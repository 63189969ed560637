"""One column of rows: an Arrow array, or Python objects that a user's function returned.

Objects are kept as they are wherever Arrow would change them. An inferred type would depend on
which rows happen to travel together, and so on the number of workers.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.datatypes import (
    SchemaConflictError,
    common_type,
    is_list,
    leaf_type,
    without_views,
)
from pipeline.data.spans import is_flat_numbers, take_lists
from pipeline.util.integers import Ints, inverse, offsets

Column: TypeAlias = "pa.Array | list[Any]"


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
"""Stands where a row lacks a column that other rows have."""

_PLAIN = {str, bytes, int, bool, list, type(None)}

LOSSLESS = [pa.string(), pa.binary(), pa.int64(), pa.bool_()]
LOSSLESS += [pa.list_(pa.int64()), pa.list_(pa.bool_())]
"""The types in which Arrow gives back the Python values that went in."""


class Deferred:
    """An array that is costly to make, such as a picture's pixels, and is made when it is read."""

    nbytes: int  # what it holds meanwhile

    def array(self, is_last_use: bool = False) -> np.ndarray:
        """The array, which the caller must not change. It is remembered until its last use."""
        raise NotImplementedError


class Stacked(list[np.ndarray]):
    """A column of the rows of one array of numbers, which spares a look at each of them.

    >>> Stacked(np.arange(6).reshape(3, 2))[1:].whole.tolist()
    [[2, 3], [4, 5]]
    """

    def __init__(self, whole: np.ndarray) -> None:
        super().__init__(whole)
        self.whole = whole

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, slice):
            return super().__getitem__(at)
        return self if at.indices(len(self)) == (0, len(self), 1) else Stacked(self.whole[at])

    def __reduce__(self) -> tuple[Any, ...]:
        return Stacked, (self.whole,)


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor, found out without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(value: Any) -> Any:
    """A tensor as a numpy array, in float32 if numpy lacks its type. Other values stay."""
    if not is_tensor(value):
        return value.array() if isinstance(value, Deferred) else value
    return (value.float() if is_foreign(value) else value).numpy(force=True)


def is_foreign(value: Any) -> bool:
    """Whether this is a tensor of a type that numpy and Arrow lack, such as bfloat16."""
    return is_tensor(value) and str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))


def from_python(values: list[Any]) -> Column:
    """An Arrow array if that gives the same values back, else the list.

    >>> from_python([[1, 2], []]).type
    ListType(list<item: int64>)
    >>> from_python([1, 2.5])
    [1, 2.5]
    """
    kinds = set(map(type, values))
    if not kinds <= _PLAIN or len(kinds - {type(None)}) > 1:
        return values
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return values
    lossless = isinstance(array, pa.Array) and array.type in LOSSLESS
    return array if lossless else values


def to_python(column: Column) -> list[Any]:
    """The values, as objects that no other row shares."""
    if isinstance(column, list):
        return [detached(value) for value in column]
    if isinstance(column.type, pa.FixedShapeTensorType):
        if not column.null_count:
            return list(column.to_numpy_ndarray().copy())
        arrays = iter(to_python(column.drop_null()) if column.null_count < len(column) else ())
        return [next(arrays) if is_valid else None for is_valid in column.is_valid().to_pylist()]
    if is_list(column.type) and pa.types.is_integer(column.type.value_type):
        # The way through numpy is much the quickest for token ids.
        values, bounds = flatten(column)
        if not column.null_count and not values.null_count:
            flat, edges = values.to_numpy().tolist(), bounds.tolist()
            return [flat[start:stop] for start, stop in itertools.pairwise(edges)]
    is_number = pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64())
    if is_number and not column.null_count:
        return column.to_numpy().tolist()  # type: ignore[no-any-return]
    return list(column.to_pylist())


def detached(value: Any) -> Any:
    """A copy that can be changed in place without changing the value."""
    if type(value) is list:
        return [detached(element) for element in value]
    if type(value) is dict:
        return {key: detached(element) for key, element in value.items()}
    if value is None or isinstance(value, (float, int, str, bytes)):
        return value
    if isinstance(value, Deferred):
        return value.array().copy()
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def to_arrow(column: Column) -> pa.Array:
    """The values as Arrow. Arrays and tensors become nested lists and keep their element type."""
    if not isinstance(column, list):
        return column
    if isinstance(column, Stacked) and column:
        return _nested(column.whole.ravel(), np.tile(column.whole.shape[1:], (len(column), 1)))
    values: list[Any] = [None if value is ABSENT else as_array(value) for value in column]
    if not all(getattr(value, "size", 1) for value in values):
        values = _with_untyped_blanks(values)
    ranks = {value.ndim if isinstance(value, np.ndarray) else None for value in values}
    if len(ranks) != 1 or None in ranks or len({value.dtype for value in values}) > 1:
        values = [_as_nested(value, mixed=None not in ranks) for value in values]
        return unchunked(pa.array(values))
    shapes = np.array([value.shape for value in values], dtype=np.int64)
    return _nested(np.concatenate([value.ravel() for value in values]), shapes)


def _nested(elements: np.ndarray, shapes: Ints) -> pa.Array:
    """Arrays of these shapes as nested lists, given all their elements."""
    nested = pa.array(elements)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = as_lists(nested, lengths)
    return nested


def _with_untyped_blanks(values: list[Any]) -> list[Any]:
    """`np.array([])` is of floats by chance, and must not make floats of the values beside it."""
    kinds = {getattr(value, "dtype", None) for value in values}
    blank = [isinstance(value, np.ndarray) and value.shape == (0,) for value in values]
    if len(kinds) == 1 or all(blank):
        return values
    like = values[blank.index(False)]
    empty: Any = np.zeros(0, like.dtype) if isinstance(like, np.ndarray) else []
    return [empty if is_blank else value for value, is_blank in zip(values, blank, strict=True)]


def _as_nested(value: Any, mixed: bool) -> Any:
    """An array in a form that pyarrow takes: it wants one axis, and one type in all arrays."""
    if not isinstance(value, np.ndarray):
        return value
    if mixed or not value.ndim:
        return value.tolist()
    return value if value.ndim == 1 else [_as_nested(part, mixed) for part in value]


def to_numpy(column: Column) -> np.ndarray:
    """A writable array with a row per value. It holds objects where numpy would change a value.

    >>> to_numpy([1, "a"]).tolist(), to_numpy(pa.array([2**60 + 1, None])).tolist()
    ([1, 'a'], [1152921504606846977, None])
    """
    if isinstance(column, Stacked):
        return column.whole.copy()
    if isinstance(column, list) or isinstance(column.type, pa.BaseExtensionType):
        values = list(map(as_array, column if isinstance(column, list) else to_python(column)))
        with contextlib.suppress(ValueError):  # their shapes differ
            array = np.array(values)
            if array.dtype.kind not in "SU" and not _is_rounded(array, values):
                return detached(array) if array.dtype == object else array
        return np.fromiter(map(detached, values), dtype=object, count=len(values))
    if is_list(column.type) and column.null_count:
        valid = column.is_valid().to_numpy(zero_copy_only=False)
        lists = iter(to_numpy(column.drop_null()))
        return np.fromiter((next(lists) if ok else None for ok in valid), object, len(column))
    if column.type.num_fields and not is_list(column.type) and _has_null_integers(column):
        return np.fromiter(column.to_pylist(), object, len(column))  # which Arrow would make floats
    if not is_list(column.type):
        array = np.array(column.to_numpy(zero_copy_only=False))
        if column.null_count and pa.types.is_integer(leaf_type(column.type)):
            values = column.to_pylist()
            return np.array(values, object) if _is_rounded(array, values) else array
        return array
    elements, bounds = flatten(column)
    flat, lengths = to_numpy(elements), np.diff(bounds)
    if len(lengths) and (lengths == lengths[0]).all():
        return flat.reshape(len(lengths), lengths[0], *flat.shape[1:])
    return np.fromiter(np.split(flat, bounds[1:-1]), dtype=object, count=len(lengths))


def _has_null_integers(column: pa.Array) -> bool:
    """Whether there is a null among integers, at any depth."""
    if isinstance(column, pa.StructArray):
        return any(map(_has_null_integers, column.flatten()))
    if hasattr(column, "values"):
        return _has_null_integers(column.values)
    return bool(column.null_count and pa.types.is_integer(column.type))


def _is_rounded(array: np.ndarray, values: list[Any]) -> bool:
    """Whether an array of floats was made from an integer that no float holds."""
    if array.dtype.kind != "f":
        return False
    large = np.abs(array) >= 2 ** (np.finfo(array.dtype).nmant + 1)
    if not large.any():
        return False
    exact = np.array([getattr(value, "tolist", lambda v=value: v)() for value in values], object)
    return bool(exact[large].tolist() != array[large].tolist())


def weight(column: Column) -> int:
    """About how many bytes a column holds. Python objects are judged by the first of them."""
    if not isinstance(column, list):
        return int(column.get_total_buffer_size())
    return (
        len(column) * (getattr(column[0], "nbytes", 0) or sys.getsizeof(column[0])) if column else 0
    )


def unchunked(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One contiguous array."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def flatten(lists: pa.Array) -> tuple[pa.Array, Ints]:
    """The elements of all the lists, and the offsets at which the lists begin."""
    if lists.null_count or not isinstance(lists, (pa.ListArray, pa.LargeListArray)):
        return lists.flatten(), offsets(pc.list_value_length(lists).fill_null(0).to_numpy())
    bounds = lists.offsets.to_numpy().astype(np.int64)
    return lists.values.slice(bounds[0], bounds[-1] - bounds[0]), bounds - bounds[0]


def as_lists(elements: Any, lengths: Any) -> pa.Array:
    """The inverse of `flatten`."""
    return pa.ListArray.from_arrays(pa.array(offsets(lengths), pa.int32()), elements)


def take(column: Column, rows: Ints) -> Column:
    """These rows, in this order, whatever the column's type."""
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    if is_flat_numbers(column):
        return take_lists(column, rows)
    try:
        return pc.call_function("array_take", [column, pa.array(rows)])
    except pa.ArrowNotImplementedError:
        plain = without_views(column.type)
        if plain != column.type:
            return take(column.cast(plain), rows).cast(column.type)  # type: ignore[union-attr]
        return pa.concat_arrays([column[:0], *(column.slice(row, 1) for row in rows.tolist())])


def concat(parts: Sequence[Column]) -> Column:
    """The parts end to end, as objects if no Arrow type holds them all."""
    if len(parts) == 1:
        return parts[0]
    arrays = [part for part in parts if not isinstance(part, list)]
    if len(arrays) == len(parts):
        types = {array.type for array in arrays}
        if len(types) == 1:
            return pa.concat_arrays(arrays)
        try:
            common = functools.reduce(common_type, types)
            return pa.concat_arrays([array.cast(common) for array in arrays])
        except (SchemaConflictError, pa.ArrowInvalid):  # or a value does not fit the common type
            pass
    return [v for part in parts for v in (part if isinstance(part, list) else to_python(part))]


def merge(parts: Sequence[Column], places: Sequence[Ints]) -> Column:
    """The parts woven together, each value at the place given for it."""
    return parts[0] if len(parts) == 1 else take(concat(parts), inverse(np.concatenate(places)))
