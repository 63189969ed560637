"""A batch's memory is freed at once. Large arrays are too few to set off the garbage collector."""

import gc

import numpy as np
import pytest

from pipeline import Loader
from pipeline.data.rows import Rows
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    BatchByTokens,
    Collate,
    Filter,
    FlatMap,
    GlobalBatch,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
)

PICTURE = Map(lambda row: {"pixels": np.zeros((4, 4, 3), np.uint8)}, remove_columns="input_ids")
STRUCT = Map(lambda row: {"arm": {"pose": [0.5, 1.5]}}, remove_columns="input_ids")
ENDINGS = {
    "pictures": lambda rows: rows | PICTURE | Batch(4) | Collate(),
    "structs": lambda rows: rows | STRUCT | Batch(4) | Collate(),
    "packs": lambda rows: rows | Pack(8) | GlobalBatch(8, 2) | Collate(causal_labels=True),
    "filters": lambda rows: (
        rows | Filter(bool) | FlatMap(lambda row: [row] * 2) | Batch(4, dedup="id")
    ),
    "budgets": lambda rows: rows | BatchByTokens(12, window=16) | Collate(pad_id=0) | Map(dict),
    "mixes": lambda rows: Mix({"a": rows, "b": rows}, {"a": 1, "b": 2}, "never") | Batch(4),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_no_rows_are_left_in_a_cycle(write, monkeypatch, name):
    for size in ("request_rows", "costly_request_rows", "python_request_rows"):
        monkeypatch.setattr(SIZES, size, 1)
    rows = ReadParquet(write(999, input_ids=lambda n: [n] * 3)) | Shuffle(window=16) | Repeat()
    items = iter(Loader(ENDINGS[name](rows)))
    next(items)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(40):
            next(items)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, Rows)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
