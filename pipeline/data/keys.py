"""Keys as 64-bit hashes. Censuses and hold-out sets depend on them, so they never change."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.datatypes import is_bytes, is_text
from pipeline.data.rows import Rows, require_columns
from pipeline.util.integers import Hashes

NULL = 0
_INTEGER_MARK = 0x9E3779B97F4A7C15  # keeps the integer 0 from being taken for null


def hash_keys(names: Sequence[str], stage: object, rows: Rows) -> pa.Array:
    """For each row, a hash per named column. Equal values hash alike, whatever their Arrow type."""
    require_columns(stage, names, rows.columns)
    hashes = np.column_stack([_hashes(rows.columns[name]) for name in names])
    return pa.FixedSizeListArray.from_arrays(pa.array(hashes.ravel()), len(names))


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
