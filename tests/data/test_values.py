"""No value changes on its way, and one that cannot go on is named."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from stages import Batch, Cache, Collate, Map, Pack, ReadParquet, Shuffle, Tokenize
from tests.helpers import source

LARGE = 2**63 - 25


@pytest.mark.parametrize("form", ["python", "numpy", "arrow"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([LARGE, None, -LARGE]),
        pa.array([2**64 - 3, None, 1], pa.uint64()),
        pa.array([[LARGE, None], None, [3]]),
        pa.array([{"n": LARGE}, {"n": None}, None]),
        pa.array([[{"n": [LARGE, None]}], [], [{"n": []}]]),
    ],
    ids=lambda column: str(column.type),
)
def test_large_integers_beside_nulls_pass_through_a_function(write, form, column):
    copy = Map(lambda rows: {"copy": rows["x"]}, batched=True, format=form)
    (batch,) = ReadParquet(write.tables({"x": column})) | copy | Batch(3)
    copies = [v.tolist() if isinstance(v, np.ndarray) else v for v in batch["copy"]]
    assert copies == column.to_pylist()


@pytest.mark.parametrize(
    "kind", [pa.uint8(), pa.int8(), pa.uint16(), pa.uint32(), pa.uint64()], ids=str
)
def test_ids_of_any_width_take_ignored_labels_and_a_large_separator(write, kind):
    ids = pa.array([[1, 127], [3]], pa.list_(kind))
    rows = ReadParquet(write.tables({"input_ids": ids, "labels": ids}))
    (batch,) = rows | Pack(8, separator=2**40) | Batch(1) | Collate()
    assert batch["input_ids"].tolist() == [[1, 127, 2**40, 3, 2**40]]
    assert batch["labels"].tolist() == [[-100, 127, 2**40, -100, 2**40]]
    assert [b["labels"].tolist() for b in rows | Batch(2) | Collate()] == [[[1, 127], [3, -100]]]


def test_bfloat16_keeps_its_values(tmp_path):
    values = torch.tensor([1.5, -3e38, 1e-30], dtype=torch.bfloat16)
    rows = source({"x": 1}) | Map(lambda _: {"v": values})
    assert [row["v"].tolist() for row in rows | Cache(tmp_path)] == [values.tolist()]
    assert torch.equal(next(iter(rows | Shuffle() | Batch(1) | Collate()))["v"][0], values)


def test_a_cache_gives_back_the_dicts_that_went_in(tmp_path):
    rows = source(
        {"d": {"a": 1, "b": None}}, {"d": {"a": "one", "c": [{}]}}, {"d": {}}, {"d": None}
    )
    assert list(rows | Cache(tmp_path)) == list(rows)


@pytest.mark.parametrize("run", [1, 3000])
def test_a_cache_takes_text_beside_numbers(tmp_path, run):
    rows = source(*[{"id": 1}] * run, *[{"id": "b"}] * run)
    assert list(rows | Cache(tmp_path)) == list(rows)


@pytest.mark.parametrize(
    ("good", "bad", "stages"),
    [
        ([1], [2**64 - 1], lambda _: Batch(2) | Collate()),
        ([1], [2**70], lambda _: Batch(2) | Collate()),
        ([1], [2**70], lambda _: Pack(4)),
        ([1], [1, None], lambda _: Pack(4)),
        ([1], None, lambda _: Batch(2) | Collate()),
        ([1], ["a"], lambda _: Batch(2) | Collate()),
        ("a", "\ud800", lambda tokenizer: Tokenize(tokenizer, "input_ids")),
        ("a", 3, lambda tokenizer: Tokenize(tokenizer, "input_ids")),
    ],
)
def test_an_error_names_the_stage_the_column_and_the_row(tokenizer, good, bad, stages):
    recipe = source({"input_ids": good}, {"input_ids": bad}) | stages(tokenizer)
    with pytest.raises((TypeError, ValueError)) as caught:
        list(recipe)
    assert type(caught.value) in (TypeError, ValueError)
    for part in (type(recipe._stages[-1]).__name__, "'input_ids'", "row 1"):
        assert part in str(caught.value)


def test_a_number_and_a_string_are_not_stacked_as_strings():
    rows = source({"y": 1}, {"y": "a"})
    seen = rows | Map(lambda rows: {"copy": rows["y"]}, batched=True, format="numpy")
    assert [row["copy"] for row in seen] == [1, "a"]
    with pytest.raises(TypeError, match="column 'y' in source row 1"):
        list(rows | Batch(2) | Collate())
