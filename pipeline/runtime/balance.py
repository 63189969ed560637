"""Sorting the rows of each update by what they cost a model, so that like rows go together."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data import columns
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IDS, POSITIONS
from pipeline.data.rows import Rows
from pipeline.planning.plan import Work
from pipeline.util.integers import Ints, offsets


def balanced(work: Work, updates: Ints, is_packed: bool) -> Rows:
    """Some rows, with the costliest of each update first. `updates` has each row's update."""
    rows = work()
    if is_packed and POSITIONS in rows.columns and not rows.failed().any():
        costs = _squared_lengths(rows.arrow(POSITIONS, "GlobalBatch"))
    else:
        lengths = (_lengths(each) for name, each in rows.columns.items() if name.endswith(IDS))
        costs = sum(lengths, np.zeros(len(rows), np.int64)) * ~rows.failed()
    return rows.take(np.lexsort((-costs, updates))) if costs.any() else rows


def _lengths(column: columns.Column) -> Ints:
    if isinstance(column, pa.Array) and is_list(column.type):
        return np.asarray(pc.list_value_length(column).fill_null(0), np.int64)
    return np.array([len(each) if hasattr(each, "__len__") else 0 for each in column], np.int64)


def _squared_lengths(positions: pa.Array) -> Ints:
    """For each pack, the sum of its documents' squared lengths, which attention goes by."""
    values, bounds = columns.flatten(positions)
    flat = values.to_numpy()
    starts = np.flatnonzero(flat == 0)
    before = offsets(np.diff(starts, append=len(flat)) ** 2)
    return np.diff(before[np.searchsorted(starts, bounds)])
