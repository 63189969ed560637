"""Moving long values with few copies.

Lists of numbers are moved as byte strings, since Arrow copies a list one element at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.util.integers import Ints, span

_VIEW = np.dtype("V16")  # a length, and either the bytes or where they are
_INLINE_BYTES = 12
_MOST_VIEWED_BYTES = 2**31 - 1
_FEW_RUNS = 16  # which are quicker to copy one by one
_STRINGS = {  # as bytes, text is spared another check of its UTF-8
    **dict.fromkeys((pa.binary(), pa.string()), pa.binary()),
    **dict.fromkeys((pa.large_binary(), pa.large_string()), pa.large_binary()),
}

Taker = Callable[[Ints], Any]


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


def take_runs(values: np.ndarray, starts: Ints, lengths: Ints) -> np.ndarray:
    """A copy of some runs of a flat array, laid end to end. They may overlap.

    >>> take_runs(np.arange(9), np.array([5, 0, 1]), np.array([2, 3, 0])).tolist()
    [5, 6, 0, 1, 2]
    """
    firsts, sizes = starts * values.itemsize, lengths * values.itemsize
    if len(starts) <= _FEW_RUNS or not 0 < sizes.max() <= _MOST_VIEWED_BYTES:
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([values[:0], *(values[start:stop] for start, stop in runs)])
    # A view holds a size, and then a few bytes themselves, or else a buffer and a place in it. What
    # is there for comparing views (a prefix, zeros after the bytes) is not needed to copy them.
    content = np.ascontiguousarray(values).view(np.uint8)
    views = np.zeros((len(sizes), 4), np.int32)
    views[:, 0] = sizes
    views[:, 2], views[:, 3] = np.divmod(firsts, _MOST_VIEWED_BYTES)
    short = np.flatnonzero(sizes <= _INLINE_BYTES)
    inline = content.take(firsts[short, None] + span(0, _INLINE_BYTES), mode="clip")
    views[short, 1:] = inline.view(np.int32)
    parts = (content[start:] for start in range(0, len(content), _MOST_VIEWED_BYTES))
    buffers = [None, *map(pa.py_buffer, (views, *parts))]
    taken = pa.Array.from_buffers(pa.binary_view(), len(views), buffers).cast(pa.large_binary())
    return np.frombuffer(taken.buffers()[2], values.dtype, lengths.sum())


def scattered(parts: Sequence[Any]) -> Taker | None:
    """A function that takes rows from several arrays as if they were one, and copies no others.

    There is one for text, bytes and lists of numbers, and for structs that hold any of those.

    >>> scattered([pa.array([[1, 2], []]), pa.array([[3]])])(np.array([2, 0])).to_pylist()
    [[3], [1, 2]]
    """
    kind = getattr(parts[0], "type", None)
    for part in parts:
        if not isinstance(part, pa.Array) or part.type != kind:
            return None
        if part.get_total_buffer_size() > _MOST_VIEWED_BYTES:
            return None
    if not isinstance(kind, pa.BaseExtensionType) and kind in _STRINGS:
        return partial(_take_strings, _Views([p.view(_STRINGS[kind]) for p in parts]), kind)
    if all(map(is_flat_numbers, parts)):
        return partial(_take_lists, _Views(list(map(_as_strings, parts))), kind)
    if not isinstance(kind, pa.StructType):
        return None
    fields = [[part.field(number) for part in parts] for number in range(kind.num_fields)]
    takers = list(map(scattered, fields))
    if not any(takers):
        return None
    every = [taker or pa.concat_arrays(f).take for taker, f in zip(takers, fields, strict=True)]
    return partial(_take_structs, every, pa.concat_arrays([p.is_null() for p in parts]), kind)


class _Views:
    """Where each value of some arrays of bytes lies."""

    def __init__(self, parts: list[pa.Array]) -> None:
        joined = pa.concat_arrays(pa.chunked_array(parts).cast(pa.binary_view()).chunks)
        _, views, *self._contents = joined.buffers()
        self._views = np.frombuffer(views, _VIEW, len(joined))
        self._valid = joined.is_valid() if joined.null_count else None

    def take(self, rows: Ints, kind: pa.DataType) -> pa.Array:
        valid = self._valid and self._valid.take(rows).buffers()[1]
        buffers = [valid, pa.py_buffer(self._views[rows]), *self._contents]
        return pa.Array.from_buffers(pa.binary_view(), len(rows), buffers).cast(kind)


def _take_strings(views: _Views, kind: pa.DataType, rows: Ints) -> pa.Array:
    return views.take(rows, _STRINGS[kind]).view(kind)


def _take_lists(views: _Views, kind: pa.DataType, rows: Ints) -> pa.Array:
    return _as_lists(views.take(rows, pa.large_binary()), kind)


def _take_structs(fields: list[Taker], nulls: pa.Array, kind: pa.DataType, rows: Ints) -> pa.Array:
    taken = [take(rows) for take in fields]
    return pa.StructArray.from_arrays(taken, fields=list(kind), mask=nulls.take(rows))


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
