import random
import threading
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from pipeline import Loader, Stage
from stages import Batch, Collate, Filter, FlatMap, Map, ReadParquet, Repeat, Shuffle, SplitByNode
from tests.helpers import Log, plains, real, source


@pytest.mark.parametrize(
    ("form", "batched", "function"),
    [
        ("python", False, lambda row: {"twice": row["id"] * 2}),
        ("python", True, lambda batch: {"twice": [n * 2 for n in batch["id"]]}),
        ("numpy", False, lambda row: {"twice": row["ids"].sum()}),
        ("numpy", True, lambda batch: {"twice": batch["ids"].sum(axis=1)}),
        ("arrow", False, lambda table: {"twice": pc.multiply(table["id"], 2)}),
        ("arrow", True, lambda table: table.append_column("twice", pc.multiply(table["id"], 2))),
    ],
)
def test_formats(write, form, batched, function):
    recipe = ReadParquet(write(3, ids=lambda n: [n, n])) | Map(function, batched, form)
    assert list(recipe) == [{"id": n, "ids": [n, n], "twice": 2 * n} for n in range(3)]
    assert recipe.meta.schema is None


def test_columns_are_updated_and_removed_as_in_datasets():
    rows = source({"a": 1, "b": 2}, {"a": 3, "b": 4})
    assert list(rows | Map(lambda row: row, remove_columns="a")) == [{"b": 2}, {"b": 4}]
    assert (
        list(rows | Map(lambda row: {"a": "new"}, remove_columns=["a", "b"])) == [{"a": "new"}] * 2
    )
    partly = rows | Map(lambda row: {"a": 0, "c": 9} if row["a"] == 1 else None)
    assert list(partly) == [{"a": 0, "b": 2, "c": 9}, {"a": 3, "b": 4}]


def test_results_of_any_shape_keep_their_type(write):
    def make(row):
        n = row["id"]
        return {
            "text": "007",
            "image": np.full((2, 3), n, np.uint8),
            "tensor": torch.full((2, 1, 2), n, dtype=torch.float16),
            "half": torch.full((2,), n, dtype=torch.bfloat16),
            "scalar": torch.tensor(n / 2),
            "ragged": np.zeros((n + 1, 2)),
        }

    mapped = ReadParquet(write(4)) | Map(make) | Shuffle()
    assert {row["ragged"].shape for row in mapped} == {(n, 2) for n in range(1, 5)}
    (batch,) = Loader(
        mapped | Batch(4) | Collate(columns=["text", "image", "tensor", "half", "scalar"]), 1
    )
    assert batch.pop("text") == ["007"] * 4
    assert {name: (value.dtype, value.shape) for name, value in batch.items()} == {
        "image": (torch.uint8, (4, 2, 3)),
        "tensor": (torch.float16, (4, 2, 1, 2)),
        "half": (torch.bfloat16, (4, 2)),
        "scalar": (torch.float32, (4,)),
    }
    assert batch["image"][:, 0, 0].tolist() == batch.index.tolist()


def test_a_batchs_types_do_not_depend_on_its_neighbours(write):
    recipe = (
        ReadParquet(write(40))
        | Map(lambda row: {"x": 0.5 if row["id"] == 9 else 1})
        | Batch(2)
        | Collate()
    )
    kinds = [[batch["x"].dtype for batch in Loader(recipe, workers)] for workers in (0, 2)]
    assert kinds[0] == kinds[1] == [torch.int64] * 4 + [torch.float64] + [torch.int64] * 15


def test_nothing_is_shared_between_rows():
    buffer, constant = np.zeros(1), [0.5]

    def reuse(row):
        buffer[0] = row["id"]
        row["nested"]["values"].append(1)
        return {"buffer": buffer, "constant": constant}

    rows = [{"id": n, "nested": {"values": []}} for n in range(3)]
    items = list(source(*rows) | Map(reuse) | SplitByNode(1, 2))
    items[0]["constant"].append(1)
    assert [(item["buffer"][0], item["constant"]) for item in items] == [(2, [0.5, 1]), (2, [0.5])]
    assert constant == [0.5]
    assert rows[2]["nested"] == {"values": []}


def test_changing_a_batch_changes_no_other(write):
    rows = (
        ReadParquet(write(3, input_ids=lambda n: [n, n])) | Repeat(4) | SplitByNode(1, 2) | Batch(2)
    )
    recipe = rows | Collate(columns=["id", "input_ids", "attention_mask"])
    expected, seen = plains(recipe), []
    for batch in recipe:
        seen += plains([batch])
        for array in (*batch.values(), batch.index, batch.valid):
            array[...] = 0
    assert seen == expected == plains(recipe)


def draw_with_rng(row, rng):
    return {"draw": rng.random()}


def draw_from_globals(row):
    return {"draw": random.random() + np.random.rand() + torch.rand(1).item()}  # noqa: NPY002


@pytest.mark.parametrize(
    "stage", [Map(draw_with_rng, with_rng=True), Map(draw_from_globals, seed_globals=True)]
)
def test_randomness_goes_by_row_and_epoch(write, stage):
    rows = ReadParquet(write(12))

    def draws(items):
        items = list(items)
        return dict(zip(real(items), real(items, "draw"), strict=True))

    first = draws(rows | stage)
    assert len(set(first.values())) == 12
    assert draws(Loader(rows | Shuffle() | stage | Batch(5), 2)) == first
    assert draws(rows | stage | SplitByNode(1, 3, "sample")).items() < first.items()
    assert not set(draws((rows | stage).at_epoch(1)).values()) & set(first.values())
    assert not set(draws(rows | stage | stage).values()) & set(first.values())
    for recipe in (
        rows | Repeat(2) | stage,
        rows | stage | Repeat(2),
        rows | FlatMap(lambda _: [{}, {}]) | stage,
    ):
        assert len(set(real(recipe, "draw"))) == 24


def test_a_batched_function_gets_a_generator_per_row(write):
    rows = ReadParquet(write(5))
    batched = Map(
        lambda _, rngs: {"draw": [rng.random() for rng in rngs]}, batched=True, with_rng=True
    )
    assert list(rows | batched) == list(rows | Map(draw_with_rng, with_rng=True))


def test_the_global_generators_are_restored(write):
    def seeded_draws(items):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        return [draw_from_globals(None) for _ in items]

    recipe = ReadParquet(write(9)) | Map(draw_from_globals, seed_globals=True)
    assert seeded_draws(Loader(recipe)) == seeded_draws(range(9))


def test_a_function_stays_on_the_calling_thread(write):
    recipe = ReadParquet(write(999)) | Map(lambda _: {"thread": threading.get_ident()}) | Shuffle()
    assert set(real(recipe, "thread")) == {threading.get_ident()}


def test_after_collate_a_function_gets_the_batch(write):
    recipe = ReadParquet(write(3)) | Batch(2, "pad") | Collate()
    recipe |= Map(
        lambda batch: {"sum": batch["id"][batch.valid].sum(keepdims=True)}, remove_columns="id"
    )
    assert plains(Loader(recipe)) == [
        {"sum": [1], "@index": [0, 1], "@valid": [True, True]},
        {"sum": [2], "@index": [2, 2], "@valid": [True, False]},
    ]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Map(lambda row: 3), "must return a dict"),
        (Map(lambda batch: {"a": []}, batched=True), "Use Filter or FlatMap"),
        (Filter(lambda batch: True, batched=True), "as many booleans"),
        (FlatMap(lambda row: {"a": [1, 2]}), "must return or yield dicts"),
    ],
)
def test_a_wrong_result_is_explained(stage, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(source({"a": 1}) | stage)


def test_later_stages_never_see_filtered_rows(write):
    rows = ReadParquet(write(9, text=lambda n: None if n % 3 else "a" * n)) | Filter(
        pc.field("text").is_valid()
    )
    assert real(rows | Filter(lambda row: len(row["text"]) > 2)) == [3, 6]
    assert real(rows | Filter(lambda batch: batch["id"] > 3, batched=True, format="numpy")) == [6]


def test_a_shuffled_flat_map_runs_once_for_a_row_while_streaming(write, tmp_path):
    log = Log(tmp_path / "calls")
    recipe = (
        ReadParquet(write(6))
        | FlatMap(lambda row: log(row) or ({"n": n} for n in range(300)))
        | Shuffle()
    )
    assert len(recipe) == 1800
    log.drain()
    assert len({(row["id"], row["n"]) for row in recipe}) == 1800
    assert sorted(log.drain()) == list(range(6))


@dataclass(frozen=True)
class Add(Stage):
    amount: int

    def transform(self, rows):
        return pa.record_batch({"id": pc.add(rows["id"], self.amount)})


def test_a_stage_of_ones_own(write):
    rows = ReadParquet(write(4))
    assert real(rows | Add(10) | Filter(pc.field("id") > 11)) == [12, 13]
    assert real(rows | Add(11) | Filter(pc.field("id") > 11)) == [12, 13, 14]


@pytest.mark.parametrize("batched", [False, True])
def test_a_key_that_the_function_deletes_is_gone(batched):
    def rename(row):
        row["y"] = row.pop("x")
        return row

    assert list(source({"x": 1, "z": 2}) | Map(rename, batched)) == [{"y": 1, "z": 2}]


@pytest.mark.parametrize(
    "value", [["a", b"b"], [(1, 2)], [{1, 2}], [[1], [2.5]], 2**70, {"a": None}]
)
def test_results_come_back_as_they_were(value):
    assert repr(real(source({"x": 0}) | Map(lambda _: {"x": value}), "x")) == repr([value])


def test_a_column_that_is_renamed_in_place_beside_a_result_is_renamed(write):
    def rename(row):
        row["new"] = row.pop("id")
        return {"more": 2}

    assert list(ReadParquet(write(1), ["id"]) | Map(rename)) == [{"new": 0, "more": 2}]
