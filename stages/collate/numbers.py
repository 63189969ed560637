"""Numbers in the forms that tables store them in: decimals, nulls, structs and Spark's vectors."""

from __future__ import annotations

import decimal
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.datatypes import is_list, leaf_type
from pipeline.data.rows import Rows

Paths = dict[str, tuple[str, ...]]
"""For each column that was a field of a struct, the keys that lead to it."""

_SPARK_VECTOR = {"type", "size", "indices", "values"}
_DENSE = 1  # a vector's `type`


def with_floats(rows: Rows, names: Collection[str], labels: Collection[str]) -> Rows:
    """The rows with floats for decimals, and NaN for a null among floats, except in labels."""
    changed = {name: _as_floats(rows.columns[name], name not in labels) for name in names}
    return rows.holding({**rows.columns, **changed})


def is_decimal(column: Column) -> bool:
    """Whether a column holds decimals, or lists of them."""
    if not isinstance(column, list):
        return bool(pa.types.is_decimal(leaf_type(column.type)))
    first = _first_of(column)
    return is_decimal(first) if isinstance(first, list) else isinstance(first, decimal.Decimal)


def unnested(rows: Rows, stage: object) -> tuple[Rows, Paths]:
    """The rows with a column for each field of a struct. Its name has dots, as in `camera.pose`."""
    found: dict[str, Column] = {}
    paths: Paths = {}
    waiting: list[tuple[tuple[str, ...], Column]]
    waiting = [((name,), column) for name, column in rows.columns.items()]
    while waiting:
        path, column = waiting.pop(0)
        name, fields = ".".join(path), _fields_of(column)
        if fields is None:
            found[name] = column
            if len(path) > 1:
                paths[name] = path
        elif fields.keys() == _SPARK_VECTOR:
            waiting.insert(0, (path, rows.holding({name: column}).converted(name, _vectors, stage)))
        else:
            waiting[:0] = [((*path, str(key)), field) for key, field in fields.items()]
    return rows.holding(found), paths


def nested(batch: Mapping[str, Any], paths: Paths, mask: str) -> dict[str, Any]:
    """The inverse of `unnested` for a batch. A key that ends in `mask` goes beside its column."""
    made: dict[str, Any] = {}
    for name, values in batch.items():
        column = name if name in paths else name.removesuffix(mask)
        *outer, key = paths.get(column, (column,))
        inner = made
        for step in outer:
            inner = inner.setdefault(step, {})
        inner[key + name.removeprefix(column)] = values
    return made


def _as_floats(column: Column, with_nan: bool) -> Column:
    if isinstance(column, columns.Stacked):
        return column
    if isinstance(column, list):
        first = _first_of(column)
        if type(first) is float and set(map(type, column)) == {float}:
            return pa.array(column, pa.float64())
        if is_decimal(column) or (isinstance(first, (float, np.floating)) and with_nan):
            return [_as_float(value, with_nan) for value in column]
        return column
    leaf = leaf_type(column.type)
    if not (pa.types.is_decimal(leaf) or (with_nan and pa.types.is_floating(leaf))):
        return column
    if is_list(column.type) and not column.null_count:
        elements, bounds = columns.flatten(column)
        floats = _as_floats(elements, with_nan)
        if floats is elements:
            return column
        if isinstance(column.type, pa.FixedSizeListType):
            return pa.FixedSizeListArray.from_arrays(floats, column.type.list_size)
        return columns.as_lists(floats, np.diff(bounds))
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    if with_nan and column.null_count and pa.types.is_floating(column.type):
        return pa.array(column.to_numpy(zero_copy_only=False))
    return column


def _as_float(value: Any, with_nan: bool) -> Any:
    if isinstance(value, list):
        return [_as_float(each, with_nan) for each in value]
    if value is None or value is ABSENT:
        return math.nan if with_nan else value
    return float(value) if isinstance(value, decimal.Decimal) else value


def _fields_of(column: Column) -> dict[str, Column] | None:
    """The fields of a column of structs, or of lists of structs. None for any other column."""
    if isinstance(column, list):
        return _fields_of_objects(column)
    if isinstance(column, pa.StructArray):
        return dict(zip(column.type.names, column.flatten(), strict=True))
    if not is_list(column.type) or not pa.types.is_struct(column.type.value_type):
        return None
    elements, bounds = columns.flatten(column)
    fields = (_fields_of(elements) or {}).items()
    return {key: columns.as_lists(field, np.diff(bounds)) for key, field in fields}


def _fields_of_objects(column: list[Any]) -> dict[str, Column] | None:
    first = _first_of(column)
    if isinstance(first, Mapping):
        dicts = [value if isinstance(value, Mapping) else {} for value in column]
        keys = dict.fromkeys(key for each in dicts for key in each)
        return {key: [each.get(key) for each in dicts] for key in keys}
    if not isinstance(first, list) or not isinstance(first[0], Mapping):
        return None
    lists = [value if isinstance(value, list) else [] for value in column]
    keys = dict.fromkeys(key for each in lists for element in each for key in element)
    return {key: [[element.get(key) for element in each] for each in lists] for key in keys}


def _first_of(column: list[Any]) -> Any:
    """The first value that tells what a column holds."""
    telling = (v for v in column if v is not None and v is not ABSENT)
    return next((v for v in telling if not (isinstance(v, list) and not v)), None)


def _vectors(column: Column) -> pa.Array:
    """A column of `pyspark.ml` vectors, sparse or dense, as dense ones of one size."""
    table = np.stack(list(map(_dense, columns.to_python(column))))
    return pa.FixedSizeListArray.from_arrays(table.ravel(), table.shape[1])


def _dense(vector: Mapping[str, Any]) -> np.ndarray:
    if vector["type"] == _DENSE:
        return np.array(vector["values"], np.float64)
    values = np.zeros(vector["size"])
    values[vector["indices"]] = vector["values"]
    return values
