"""Copying runs of values, against slices of plain lists."""

import numpy as np
import pyarrow as pa
import pytest

from pipeline.data import spans
from pipeline.data.columns import ABSENT
from pipeline.data.rows import Rows


@pytest.mark.parametrize("dtype", ["u1", "<u2", "i4", "f8", "?"])
@pytest.mark.parametrize("count", [0, 5, 300])
@pytest.mark.parametrize("most_viewed", [2**31 - 1, 170, 20])
def test_runs_of_any_length_and_place(monkeypatch, dtype, count, most_viewed):
    monkeypatch.setattr(spans, "_MOST_VIEWED_BYTES", most_viewed)
    random = np.random.default_rng(count)
    values = random.integers(0, 200, 400).astype(dtype)[::2]
    starts = random.integers(0, 201, count)
    lengths = np.minimum(random.integers(0, 20, count), 200 - starts)
    expected = [v for a, n in zip(starts, lengths, strict=True) for v in values[a : a + n].tolist()]
    taken = spans.take_runs(values, starts, lengths)
    assert (taken.tolist(), taken.dtype) == (expected, values.dtype)
    assert not np.shares_memory(taken, values)


@pytest.mark.parametrize("cuts", [[], [3], [2, 5, 9], list(range(1, 12))])
@pytest.mark.parametrize("seed", range(5))
def test_rows_are_woven_alike_from_few_runs_and_from_many(cuts, seed):
    runs = np.split(np.arange(12), cuts)
    order = np.concatenate([runs[n] for n in np.random.default_rng(seed).permutation(len(runs))])
    places = np.split(order, [4, 4, 7])
    parts = [Rows.at(at, {"ab"[n % 2]: pa.array(at)}) for n, at in enumerate(places)]
    rows, in_b = Rows.merge(parts, places), set(places[3].tolist())
    assert rows.index.tolist() == list(range(12)) and list(rows.columns) == ["a", "b"]
    assert rows.columns["b"] == [n if n in in_b else ABSENT for n in range(12)]
