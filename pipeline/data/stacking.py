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
    value = next((v for v in column if v is not None and not (isinstance(v, list) and not v)), None)
    if isinstance(value, (list, tuple)):
        return "other" if kind_of(list(value)) == "other" else "list"
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "biufc":
        return "other"
    if isinstance(value, (int, float, np.ndarray, np.generic)) or columns.is_tensor(value):
        return "list" if getattr(value, "ndim", 0) == 1 else "whole"
    return "blank" if value is None else "other"


def stacked(rows: Rows, name: str, stage: object) -> Any:
    """A column as one array. Raises, with the row, if there is a null or another shape."""
    column = rows.columns[name]
    if isinstance(column, list):
        present = pa.array([None if value is None else 0 for value in column], pa.int8())
        refuse_null(present, rows.index, name, stage)
    else:
        refuse_null(column, rows.index, name, stage)
    array = rows.converted(name, columns.to_numpy, stage)
    if array.dtype == object:
        refuse_null(rows.arrow(name, stage), rows.index, name, stage)
        row, odd, usual = odd_shape(array)
        raise ValueError(
            f"{stage} cannot stack column {name!r}: it has shape {odd} in source row "
            f"{rows.index[row]}, and {usual} in source row {rows.index[0]}."
        )
    return array
