"""Lists of numbers, moved as byte strings: Arrow copies a list one element at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.util.integers import Ints

_VIEW = np.dtype("V16")  # a length, and either the bytes or where they are
_MOST_VIEWED_BYTES = 2**31 - 1


def is_flat_numbers(column: object) -> bool:
    """Whether this is an array of lists of numbers, with some numbers and no null."""
    if not isinstance(column, (pa.ListArray, pa.LargeListArray)) or column.null_count:
        return False
    values = column.values
    numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return bool(numbers and len(column) and len(values) and not values.null_count)


def take_lists(lists: pa.Array, rows: Ints) -> pa.Array:
    """These rows of an array that `is_flat_numbers`."""
    taken = pc.call_function("array_take", [_as_strings(lists), pa.array(rows)])
    return _as_lists(taken, lists.type)


class Scattered:
    """Several arrays of lists as one column. Nothing is copied until rows are taken.

    >>> Scattered([pa.array([[1, 2], []]), pa.array([[3]])]).take(np.array([2, 0])).to_pylist()
    [[3], [1, 2]]
    """

    def __init__(self, parts: Sequence[pa.Array]) -> None:
        self._type = parts[0].type
        strings = pa.chunked_array([_as_strings(part) for part in parts])
        joined = pa.concat_arrays(strings.cast(pa.binary_view()).chunks)
        _, views, *self._contents = joined.buffers()
        self._views = np.frombuffer(views, _VIEW, len(joined))

    @staticmethod
    def can_hold(parts: Sequence[pa.Array]) -> bool:
        """Whether these are lists of numbers, all of one type."""
        return all(
            is_flat_numbers(part)
            and part.type == parts[0].type
            and part.get_total_buffer_size() <= _MOST_VIEWED_BYTES
            for part in parts
        )

    def take(self, rows: Ints) -> pa.Array:
        """These rows, in this order."""
        buffers = [None, pa.py_buffer(self._views[rows]), *self._contents]
        views = pa.Array.from_buffers(pa.binary_view(), len(rows), buffers, null_count=0)
        return _as_lists(views.cast(pa.large_binary()), self._type)


def _as_strings(lists: pa.Array) -> pa.Array:
    values, width = lists.values, lists.type.value_type.byte_width
    bounds = np.multiply(lists.offsets.to_numpy(), width, dtype=np.int64)
    buffers = [None, pa.py_buffer(bounds), values.buffers()[1].slice(values.offset * width)]
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)


def _as_lists(strings: pa.Array, kind: pa.DataType) -> pa.Array:
    _, bounds, content = strings.buffers()
    bounds = np.frombuffer(bounds, np.int64, len(strings) + 1) // kind.value_type.byte_width
    elements = pa.Array.from_buffers(kind.value_type, bounds[-1], [None, content])
    if isinstance(kind, pa.LargeListType):
        return pa.LargeListArray.from_arrays(pa.array(bounds), elements, kind)
    return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), elements, kind)
