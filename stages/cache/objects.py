"""Dicts in a `Cache`. Arrow would give each the keys of all, so they may be stored as JSON."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.datatypes import OBJECTS
from pipeline.planning.census_files import decode, encode

_ARROW = "__arrow__"  # a value that JSON has no form for, such as bytes or a date
_PAIRS = "__pairs__"  # a dict whose keys are not all text


def to_stored(column: Column) -> pa.Array:
    """A column as Arrow, or as `OBJECTS` if Arrow would not give its values back as they are."""
    if not isinstance(column, list) or not (_holds_dicts(column) or _is_mixed(column)):
        return columns.to_arrow(column)
    values = [None if value is ABSENT else value for value in column]
    try:
        native = columns.to_arrow(values)
        if _alike(values, native.to_pylist()):
            return native
    except (pa.ArrowException, TypeError, OverflowError):
        pass
    texts = pa.array([json.dumps(_spelt(value)).encode() for value in values], pa.large_binary())
    return pa.ExtensionArray.from_storage(OBJECTS, texts)


def from_stored(column: pa.Array) -> list[Any]:
    """The values of a column of `OBJECTS`."""
    return [json.loads(text, object_hook=_restored) for text in column.storage.to_pylist()]


def _is_mixed(column: list[Any]) -> bool:
    """Whether there is text beside other values, as there may be in JSON."""
    kinds = set(map(type, column))
    return str in kinds and not kinds.isdisjoint((int, float, bool, list))


def _holds_dicts(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return not set(map(type, value)) <= {int, float, str} and any(map(_holds_dicts, value))
    return isinstance(value, dict)


def _alike(value: Any, back: Any) -> bool:
    """Whether a value came back with its keys and types. A None in a dict would read as absent."""
    if isinstance(value, dict):
        kept = isinstance(back, dict) and list(value) == list(back)
        return kept and all(v is not None and _alike(v, back[key]) for key, v in value.items())
    if isinstance(value, (list, tuple)):
        return isinstance(back, list) and len(back) == len(value) and all(map(_alike, value, back))
    return type(value) is type(back) or not isinstance(value, (int, float, str))


def _spelt(value: Any) -> Any:
    value = columns.as_array(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return _spelt(value.tolist())
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in (_ARROW, _PAIRS) for key in value):
            return {key: _spelt(each) for key, each in value.items()}
        return {_PAIRS: _spelt(list(value.items()))}
    if isinstance(value, (list, tuple)):
        return list(map(_spelt, value))
    if value is None or isinstance(value, (str, int, float)):
        return value
    return {_ARROW: base64.b64encode(encode(value=pa.array([value]))).decode()}


def _restored(value: dict[str, Any]) -> Any:
    if _ARROW in value:
        return decode(base64.b64decode(value[_ARROW])).column(0)[0].as_py()
    if _PAIRS in value:
        return {tuple(key) if isinstance(key, list) else key: each for key, each in value[_PAIRS]}
    return value
