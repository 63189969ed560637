"""Python objects in a `Cache`, stored so that each comes back as it went in.

Arrow would give every dict the keys of all, turn arrays into lists, and integers beside floats into
floats. A column of such values is stored as MessagePack, with a numbered extension for each type
that MessagePack lacks.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.storage.arrays import decode, encode

PACKED = pa.opaque(pa.large_binary(), "msgpack", "evenfeed")
"""The type of a stored column whose values are MessagePack."""

_SCALARS = {type(None), bool, int, float, str, bytes}


class _Extension(enum.IntEnum):
    ABSENT = 0
    TUPLE = 1
    SET = 2
    PAIRS = 3  # a dict whose keys are not all text
    LONG_INTEGER = 4
    ARRAY = 5
    ARRAY_OF_OBJECTS = 6
    NUMPY_SCALAR = 7
    TENSOR = 8
    ARROW = 9  # a date, a decimal, or whatever else Arrow has a type for


def to_stored(column: Column) -> pa.Array:
    """A column as plain Arrow if that gives its values back as they are, else as `PACKED`."""
    if not isinstance(column, list):
        return column
    column = [v.array() if isinstance(v, columns.Deferred) else v for v in column]
    if _is_plain(column):
        with contextlib.suppress(pa.ArrowException, TypeError, OverflowError):
            native = columns.to_arrow(column)
            if _alike(column, native.to_pylist()):
                return native
    packed = pa.array([msgspec.msgpack.encode(_spelt(v)) for v in column], pa.large_binary())
    return pa.ExtensionArray.from_storage(PACKED, packed)


def from_stored(column: pa.Array) -> list[Any]:
    """The values of a `PACKED` column."""
    return list(map(_DECODER.decode, column.storage.to_pylist()))


def _is_plain(value: Any) -> bool:
    """Whether a value is made of scalars, lists and dicts alone."""
    if type(value) is dict:
        return _is_plain(list(value.values()))
    if type(value) is list:
        return set(map(type, value)) <= _SCALARS or all(map(_is_plain, value))
    return type(value) in _SCALARS


def _alike(value: Any, back: Any) -> bool:
    """Whether a value came back with its keys and types. A None in a dict would read as absent."""
    if isinstance(value, dict):
        kept = isinstance(back, dict) and list(value) == list(back)
        return kept and all(v is not None and _alike(v, back[key]) for key, v in value.items())
    if isinstance(value, list) and isinstance(back, list):
        types = list(map(type, value))
        same = types == list(map(type, back))
        return same and (set(types) <= _SCALARS or all(map(_alike, value, back)))
    return type(value) is type(back)


def _spelt(value: Any) -> Any:
    """A value in the types that MessagePack has."""
    if isinstance(value, np.generic):
        return _extended(_Extension.NUMPY_SCALAR, np.asarray(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return _extended(_Extension.LONG_INTEGER, hex(value))
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list):
        return list(map(_spelt, value))
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value):
            return {key: _spelt(each) for key, each in value.items()}
        return _extended(_Extension.PAIRS, list(map(list, value.items())))
    if isinstance(value, (tuple, set)):
        return _extended(_Extension.SET if isinstance(value, set) else _Extension.TUPLE, [*value])
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _extended(_Extension.ARRAY_OF_OBJECTS, [[*value.shape], [*value.flat]])
    if isinstance(value, np.ndarray) and value.dtype.kind != "V":
        return _extended(_Extension.ARRAY, [value.dtype.str, [*value.shape], value.tobytes()])
    if columns.is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return _extended(_Extension.TENSOR, [dtype, columns.as_array(value)])
    if value is ABSENT:
        return _extended(_Extension.ABSENT, None)
    return _extended(_Extension.ARROW, encode(value=pa.array([value])))


def _extended(extension: _Extension, content: Any) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(int(extension), msgspec.msgpack.encode(_spelt(content)))


def _restored(extension: int, packed: memoryview) -> Any:
    content = _DECODER.decode(packed)
    match extension:
        case _Extension.ABSENT:
            return ABSENT
        case _Extension.TUPLE:
            return tuple(content)
        case _Extension.SET:
            return set(content)
        case _Extension.PAIRS:
            return dict(content)
        case _Extension.LONG_INTEGER:
            return int(content, 16)
        case _Extension.ARRAY:
            return np.ndarray(content[1], content[0], bytearray(content[2]))
        case _Extension.ARRAY_OF_OBJECTS:
            return np.fromiter(content[1], object, len(content[1])).reshape(content[0])
        case _Extension.NUMPY_SCALAR:
            return content[()]
        case _Extension.TENSOR:
            import torch

            return torch.from_numpy(content[1]).to(getattr(torch, content[0]))
    return decode(content).column(0)[0].as_py()


_DECODER: Any = msgspec.msgpack.Decoder(ext_hook=_restored)
