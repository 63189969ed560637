"""Keys as 64-bit hashes. Censuses and hold-out sets depend on them, so they never change."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.datatypes import is_bytes, is_list, is_text
from pipeline.data.fields import IDS
from pipeline.data.rows import Rows, require_columns
from pipeline.util.integers import Hashes, Ints, offsets, span

NULL = 0
_INTEGER_MARK = 0x9E3779B97F4A7C15  # keeps the integer 0 from being taken for null


def hash_keys(names: Sequence[str], stage: object, rows: Rows) -> pa.Array:
    """For each row, a hash per named column. Equal values hash alike, whatever their Arrow type."""
    require_columns(stage, names, rows.columns)
    hashes = np.column_stack([_hashes(rows.columns[name]) for name in names])
    return pa.FixedSizeListArray.from_arrays(pa.array(hashes.ravel()), len(names))


def hash_members(names: Sequence[str], whole: Sequence[str], stage: object, rows: Rows) -> pa.Array:
    """`hash_keys` of `names` and then `whole`, with a hash for each member of a list in `names`."""
    require_columns(stage, [*names, *whole], rows.columns)
    members = [_members(name, rows.columns[name]) for name in names]
    if not any(members):
        return hash_keys([*names, *whole], stage, rows)
    counts, hashes = [], []
    for name, found in itertools.zip_longest([*names, *whole], members):
        values, lengths = found or (rows.columns[name], np.ones(len(rows), np.int64))
        counts.append(lengths)
        hashes.append(_hashes(values))
    owners = np.concatenate([np.repeat(span(0, len(rows)), each) for each in counts])
    by_row = np.concatenate(hashes)[np.argsort(owners, kind="stable")]
    return pa.LargeListArray.from_arrays(offsets(np.sum(counts, axis=0)), pa.array(by_row))


def has_members(field: pa.Field) -> bool:
    """Whether a column holds lists of texts or ids, as opposed to tokens, vectors or messages."""
    if not is_list(field.type) or field.name.endswith(IDS):
        return False
    kind = field.type.value_type
    return is_text(kind) or is_bytes(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind)


def _members(name: str, column: Column) -> tuple[Column, Ints] | None:
    """All members of a column's lists, and how many each row has. None if it has no such lists."""
    if not isinstance(column, list):
        if not has_members(pa.field(name, column.type)):
            return None
        values, bounds = columns.flatten(column)
        return values, np.diff(bounds)
    each = [value.tolist() if hasattr(value, "tolist") else value for value in column]
    if name.endswith(IDS) or not any(map(_is_list_of_keys, each)):
        return None
    lists = [value if _is_list_of_keys(value) else [value] for value in each]
    return list(itertools.chain.from_iterable(lists)), np.array(list(map(len, lists)), np.int64)


def _is_list_of_keys(value: Any) -> bool:
    kinds = (str, bytes, numbers.Integral, type(None))
    return isinstance(value, (list, tuple)) and all(isinstance(each, kinds) for each in value)


def _hashes(column: Column) -> Hashes:
    if not isinstance(column, list) and not column.null_count:
        if pa.types.is_integer(column.type):
            return np.asarray(column.to_numpy().astype(np.uint64) ^ np.uint64(_INTEGER_MARK))
        if is_text(column.type) or is_bytes(column.type):
            contents = column.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
            return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(column))
    return np.fromiter(map(_hash, columns.to_python(column)), np.uint64, len(column))


def _hash(value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or value is ABSENT or value != value:  # NaN is how pandas writes null
        return NULL
    if isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer()):
        return int(value) % 2**64 ^ _INTEGER_MARK
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode(errors="surrogatepass"))
    if isinstance(value, bytes):
        return xxh3_64_intdigest(value)
    return xxh3_64_intdigest(repr(value).encode(), seed=1)
