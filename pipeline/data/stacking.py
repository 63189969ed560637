"""What kind of values a column holds, and stacking those that all have one shape."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list, is_numeric, leaf_type
from pipeline.data.ragged import odd_shape, refuse_null
from pipeline.data.rows import Rows

Kind = Literal["other", "blank", "whole", "vector", "list"]


def kind_of(column: Column) -> Kind:
    """Not numbers; nothing to tell by; a number or tensor; a vector of a fixed size; or a list."""
    if not isinstance(column, list):
        if not is_numeric(column.type):
            return "blank" if pa.types.is_null(leaf_type(column.type)) else "other"
        if isinstance(column.type, pa.FixedSizeListType):
            return "vector"
        return "list" if is_list(column.type) else "whole"
    telling = (v for v in column if v is not None and v is not columns.ABSENT)
    value = next((v for v in telling if not (isinstance(v, list) and not v)), None)
    if isinstance(value, (list, tuple)):
        has_text = not {str, bytes}.isdisjoint(map(type, value))
        return "other" if has_text or kind_of(list(value)) == "other" else "list"
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "biufc":
        return "other"
    if isinstance(value, (int, float, np.ndarray, np.generic)) or columns.is_tensor(value):
        return "list" if getattr(value, "ndim", 0) == 1 else "whole"
    return "blank" if value is None else "other"


def holds_floats(column: Column) -> bool:
    """Whether a column's numbers are floats, at any depth. One float among integers will do."""
    if not isinstance(column, list):
        return bool(pa.types.is_floating(leaf_type(column.type)))
    return any(map(_is_of_floats, column))


def _is_of_floats(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_of_floats, value[:1]))
    return isinstance(value, float) or "float" in str(getattr(value, "dtype", ""))


def is_media(column: Column) -> bool:
    """Whether a column holds pictures or sounds: decoded, or as the hub's dicts with `bytes`."""
    if not isinstance(column, list):
        leaf = leaf_type(column.type)
        if isinstance(leaf, pa.StructType):
            return bool(leaf.get_field_index("bytes") >= 0)
        tensors = isinstance(column.type, pa.FixedShapeTensorType) and len(column.type.shape) > 1
        nested = is_list(column.type) and is_list(column.type.value_type)
        return tensors or (nested and is_numeric(column.type))
    value = next((v for v in column if v is not None and v is not columns.ABSENT), None)
    if isinstance(value, (list, tuple)):
        return is_media(list(value[:1]))
    if isinstance(value, dict):
        return "bytes" in value
    return getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands")


def stacked(rows: Rows, name: str, stage: object) -> Any:
    """A column as one array. Raises, with the row, if there is a null or another shape.

    The array is read-only if it shares the column's memory.
    """
    column = rows.columns[name]
    if isinstance(column, columns.Stacked):
        return np.broadcast_to(column.whole, column.whole.shape)
    if isinstance(column, pa.NumericArray) and is_numeric(column.type) and not column.null_count:
        return column.to_numpy()
    if isinstance(column, list):
        present = pa.array([None if value is None else 0 for value in column], pa.int8())
        refuse_null(present, rows, name, stage)
    else:
        refuse_null(column, rows, name, stage)
    array = rows.converted(name, columns.to_numpy, stage)
    if array.dtype == object:
        refuse_null(rows.arrow(name, stage), rows, name, stage)
        row, odd, usual = odd_shape(array)
        raise ValueError(
            f"{stage} cannot stack column {name!r}: it has shape {odd} in "
            f"{rows.where(row)}, and {usual} in {rows.where(0)}. Make them alike with Map, or "
            f"to pad along the first axis, name it in max_length={{{name!r}: ...}}."
        )
    return array
