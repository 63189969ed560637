"""Columns as `write` stores them, with the same types in every file.

Arrays of one shape are stored as nested lists of fixed sizes, which every tool reads. A mark on the
field has Evenfeed give them back as arrays.
"""

from __future__ import annotations

import datetime
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import SchemaConflictError, common_type
from pipeline.data.rows import Rows

_MERGING_TYPES = re.compile("binary|date|timestamp")  # which take text, or times of another kind
_ARRAYS = {b"evenfeed": b"arrays"}


def table_of(rows: Rows, stated: Mapping[str, pa.DataType], settled: pa.Schema | None) -> pa.Table:
    """Some rows as Arrow, with the `settled` schema if there is one. Failed rows are all null."""
    names, failed, fields, arrays = list(rows.columns), rows.failed(), [], []
    if settled is not None and sorted(names) != sorted(settled.names):
        raise ValueError(
            f"write has the columns {names} for {rows.where(0)}, and {settled.names} for other "
            "rows. Name those to write in columns."
        )
    for name in names if settled is None else settled.names:
        known = settled.field(name) if settled is not None else None
        field, array = _stored(rows, name, stated.get(name), known)
        if failed.any():
            array = array.take(pa.array(np.arange(len(rows)), mask=failed))
        fields.append(field)
        arrays.append(array)
    return pa.table(arrays, pa.schema(fields))


def _stored(rows: Rows, name: str, stated: Any, known: pa.Field | None) -> tuple[Any, pa.Array]:
    array = rows.arrow(name, "write")
    _require_unchanged(rows, name, array)
    are_lists = known is not None and not known.metadata  # though these may all be of one length
    found = stated or (not are_lists and _tensor_type(rows.columns[name])) or array.type
    field = as_stored(pa.field(name, found))
    try:
        if known is not None and common_type(field.type, known.type) != known.type:
            raise SchemaConflictError
        field = known or field
        if isinstance(array.type, pa.FixedShapeTensorType):
            array = columns.to_arrow(columns.to_python(array))
        if not is_told(field.type):
            raise SchemaConflictError
        return field, array.cast(field.type)
    except (SchemaConflictError, pa.ArrowException) as error:
        others = f", but {(known or field).type} for other rows" if known or stated else ""
        raise TypeError(
            f"write has {array.type if stated else found} in column {name!r} from {rows.where(0)} "
            f"on{others}. State a pyarrow type that holds all its values, with "
            f"schema={{{name!r}: ...}}, and if parts are finished, write to a new folder."
        ) from error


def _require_unchanged(rows: Rows, name: str, array: pa.Array) -> None:
    """Raise if Arrow has given Python values of several kinds the type of the first."""
    column = rows.columns[name]
    if not isinstance(column, list) or not _MERGING_TYPES.search(str(array.type)):
        return
    for row, (value, back) in enumerate(zip(column, array.to_pylist(), strict=True)):
        if not _is_kept(value, back):
            raise TypeError(
                f"write would turn {value!r:.80} into {back!r:.80}, in column {name!r} of "
                f"{rows.where(row)}. Give all its values one type with Map."
            )


def _is_kept(value: Any, back: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(back, dict):
        return all(_is_kept(each, back.get(key)) for key, each in value.items())
    if isinstance(value, (list, tuple)) and isinstance(back, list):
        return all(map(_is_kept, value, back))
    return not isinstance(value, (str, datetime.date)) or value != value or bool(value == back)


def is_told(kind: pa.DataType) -> bool:
    """Whether a type is known throughout, as that of values which are all None is not."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind != pa.null() and all(map(is_told, inner))


def _tensor_type(column: Column) -> pa.DataType | None:
    """The type of a column of arrays that all have one shape and dtype."""
    if not isinstance(column, list):
        return None
    arrays = (columns.as_array(value) for value in column if value is not None)
    forms = {(a.shape, a.dtype) if isinstance(a, np.ndarray) else None for a in arrays}
    form = forms.pop() if len(forms) == 1 else None
    if form is None or not form[0] or not all(form[0]) or form[1].kind not in "iuf":
        return None
    return pa.fixed_shape_tensor(pa.from_numpy_dtype(form[1]), form[0])


def as_stored(field: pa.Field) -> pa.Field:
    """A field as it is in a file."""
    if not isinstance(field.type, pa.FixedShapeTensorType):
        return pa.field(field.name, _after_parquet(field.type))
    kind = field.type.value_type
    for size in reversed(field.type.shape):
        kind = pa.list_(kind, size)
    return pa.field(field.name, kind, metadata=_ARRAYS)


@functools.lru_cache(256)
def _after_parquet(kind: pa.DataType) -> pa.DataType:
    """The type that a file gives back. Parquet lacks a few, such as timestamps in seconds."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(pa.schema({"": kind}), sink)
    return pq.read_schema(pa.BufferReader(sink.getvalue())).types[0]


def as_read(field: pa.Field) -> pa.Field:
    """The inverse of `as_stored`."""
    if not _ARRAYS.items() <= (field.metadata or {}).items():
        return field
    kind, shape = field.type, list[int]()
    while pa.types.is_fixed_size_list(kind):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    return pa.field(field.name, pa.fixed_shape_tensor(kind, shape))


def as_arrays(lists: pa.Array, kind: pa.FixedShapeTensorType) -> pa.Array:
    """Nested lists of fixed sizes as a column of arrays. The numbers are not copied."""
    numbers = lists
    for size in kind.shape:
        numbers = numbers.values[numbers.offset * size :][: len(numbers) * size]
    nulls = lists.is_null() if lists.null_count else None
    flat = pa.FixedSizeListArray.from_arrays(numbers, math.prod(kind.shape), mask=nulls)
    return pa.ExtensionArray.from_storage(kind, flat.cast(kind.storage_type))
