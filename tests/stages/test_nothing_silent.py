"""Values reach the model as they were meant, or the user is told."""

import dataclasses
import datetime
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline import Loader, Stage
from stages import (
    Batch,
    Cache,
    Collate,
    Filter,
    FlatMap,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
)
from tests.helpers import plains, python, real, source
from tests.test_laws import seeded, small_world

IDS = {"input_ids": [1, 2]}
PICTURES = [{"pixel_values": np.ones((channels, 5, 5))} for channels in (1, 3)]
SOUNDS = [{"input_values": np.ones(length)} for length in (3, 4)]
REFUSED = {
    "pixels": ([IDS | PICTURES[0]], Pack(4), r"cannot pack 'pixel_values'"),
    "named": ([IDS | {"t": np.ones((2, 2))}], Pack(4, columns=["t"]), r"cannot pack 't'"),
    "Pack": ([IDS], Pack(4, columns=["typo"]), r"columns names 'typo'"),
    "Map": ([IDS], Map(dict, remove_columns="typo"), r"names 'typo'"),
    "batched": ([IDS], Map(dict, True, remove_columns="typo"), r"names 'typo'"),
    "FlatMap": ([IDS], FlatMap(lambda _: [{}], "typo"), r"names 'typo'"),
    "per_row": ([IDS], Batch(1) | Collate(per_row="typo"), r"per_row names 'typo'"),
    "pad_values": ([IDS], Batch(1) | Collate(pad_values={"typo": 1}), "pad_values names"),
    "max_length": ([IDS], Batch(1) | Collate({"typo": 1}), "max_length names"),
    "hub image": ([IDS | {"p": [{"bytes": b""}]}], Batch(1) | Collate(), r"needs 'p'"),
    "PIL image": ([IDS | {"p": Image.new("L", (1, 1))}], Batch(1) | Collate(), "needs 'p'"),
    "channels": (PICTURES, Batch(2) | Collate(), "cannot stack column 'pixel_values'"),
    "no mask": (
        SOUNDS,
        Batch(2) | Collate(columns="input_values"),
        "'input_values' without a mask",
    ),
    "weights": ([IDS | {"weight": 0.5}], Batch(1) | Collate(), "needs 'weight'"),
    "loss mask": ([IDS | {"loss_mask": [0, 1]}], Batch(1) | Collate(), "needs 'loss_mask'"),
    "dict": ([IDS], Filter(lambda _: {"keep": False}), "returns a dict"),
    "dicts": ([IDS], Filter(lambda _: {"keep": [False]}, True), "returns a dict"),
    "other keys": ([{"x": 1}, {"x": 1, "y": 2}], Batch(1) | Collate(), "in some batches"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_loss_or_an_unknown_name_is_refused(case):
    rows, stages, message = REFUSED[case]
    with pytest.raises((TypeError, ValueError), match=message):
        list(source(*rows) | stages)


def test_the_fixes_that_the_errors_name_end_them():
    with warnings.catch_warnings(action="error"):
        list(source(IDS | PICTURES[0] | {"mixed": [1, "a"]}) | Pack(4, columns=["input_ids"]))
        list(source(IDS | {"text": "a", "score": 0.5, "mixed": [1, "a"]}) | Pack(4))
        names = ["input_values", "input_values_attention_mask"]
        (batch,) = source(*SOUNDS) | Batch(2) | Collate(columns=names)
    assert batch[names[1]].sum(1).tolist() == [3, 4]


def test_a_flattened_batch_is_padded_by_a_document_without_labels():
    rows = source({"input_ids": [1, 2, 3], "w": [1.0] * 3}, {"input_ids": [4], "w": [2.0]})
    options = {"pad_to_multiple_of": 3, "shift_labels": True, "pad_values": {"w": 0.5}}
    (batch,) = plains(rows | Batch(2) | Collate(pad_id=9, padding="flatten", **options))
    assert batch["input_ids"] == [[1, 2, 3, 4, 9, 9]] and batch["w"] == [[1, 1, 1, 2, 0.5, 0.5]]
    assert batch["position_ids"] == [[0, 1, 2, 0, 0, 1]] and batch["cu_seq_lens_q"] == [0, 3, 4, 6]
    assert batch["shift_labels"] == [[2, 3, -100, -100, -100, -100]]


def test_an_empty_array_of_floats_leaves_ids_integers():
    (batch,) = source(IDS, {"input_ids": np.array([])}) | Batch(2) | Collate()
    assert batch["input_ids"].tolist() == [[1, 2], [0, 0]]


def test_the_labels_of_filler_are_found_along_any_axis():
    def collate(rows):
        ids = torch.tensor([row["id"] for row in rows])
        return {"time_first_labels": ids.expand(3, -1), "box_labels": ids.repeat_interleave(ids)}

    (batch,) = source({"id": 0}, {"id": 3}) | Batch(3, "pad") | Collate(fn=collate)
    assert batch["time_first_labels"].tolist() == [[0, 3, -100]] * 3
    assert batch["box_labels"].tolist() == [3, 3, 3]  # as many as the rows, but none is filler's


@pytest.mark.parametrize("workers", [0, 1])
def test_for_a_trainer_the_real_rows_are_collated_alone(workers):
    def collate(rows):
        return {"pictures": [row["id"] for row in rows for _ in range(row["pictures"])]}

    rows = source(*({"id": n, "pictures": count} for n, count in enumerate([0, 4, 0])))
    loader = Loader(rows | Batch(4, "pad") | Collate(fn=collate), workers)
    loader._without_filler = True
    assert plains(loader) == [{"pictures": [1] * 4, "@index": [0, 1, 2], "@valid": [True] * 3}]


@dataclasses.dataclass(frozen=True)
class Twice(Stage):
    def select(self, size, epoch):
        return [*range(size)] * 2


def test_copies_from_select_draw_their_own_numbers_and_the_first_keeps_its_own(write):
    rows, noise = ReadParquet(write(3)), Map(lambda _, rng: {"x": rng.random()}, with_rng=True)
    found = real(rows | Twice() | Twice() | noise, "x")
    assert len(set(found)) == 12 and found[:3] == real(rows | noise, "x")


def described(value):
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return type(value), value.dtype, value.shape, described(value.tolist())
    if isinstance(value, dict):
        return [(key, described(each)) for key, each in value.items()]
    return (type(value), [*map(described, value)]) if type(value) in (list, tuple) else repr(value)


SHAPES = st.lists(st.integers(0, 2), max_size=3).map(tuple)
ARRAYS = st.builds(np.ones, SHAPES, st.sampled_from(["u1", "i8", "f2", "f4", "?", "U2", "O"]))
TENSORS = st.builds(torch.ones, SHAPES, dtype=st.sampled_from([torch.bfloat16, torch.int16]))
ODD = st.sampled_from([2**70, np.float32(0.1), datetime.date(2020, 1, 2), {1: "a"}, {3}, b"a"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.floats() | st.just("a"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner | ARRAYS)
        | st.dictionaries(st.sampled_from("ab"), inner | TENSORS)
    ),
    max_leaves=4,
)


@settings(seeded, max_examples=80)
@given(st.lists(st.dictionaries(st.just("v"), VALUES | ARRAYS | TENSORS | ODD), min_size=6))
@pytest.mark.slow
def test_a_cache_gives_back_every_value_as_it_was(results):
    with small_world() as write:
        made = ReadParquet(write(1, len(results) - 1)) | Map(lambda row: results[row["id"]])
        cached = made | Cache(write.root / "kept")
        for order in (Repeat(1), Shuffle(window="all")):
            assert described([*map(dict, cached | order)]) == described([*map(dict, made | order)])


def test_a_filter_on_a_partition_key_reads_only_its_partition(tmp_path):
    for part in (1, 2):
        (tmp_path / f"data/part={part}").mkdir(parents=True)
        pq.write_table(pa.table({"id": [0, 1]}), tmp_path / f"data/part={part}/0.parquet")
    with open(tmp_path / "data/part=1/0.parquet", "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 30)
    assert real(iter(ReadParquet(tmp_path / "data") | Filter(pc.field("part") == 2))) == [0, 1]


def test_short_packs_that_move_a_share_are_refused(write):
    def mix(*repeat):
        packs = SplitByNode(0, 4) | (repeat[0] | Pack(10) if repeat else Pack(10))
        sizes = {"large": 1200, "small": 8}
        sources = {n: ReadParquet(write(sizes[n], input_ids=lambda _: [1, 2])) for n in sizes}
        return Mix({n: sources[n] | packs for n in sizes}, {"large": 1, "small": 1}, until=400)

    with pytest.raises(ValueError, match=r"'small'.* 29% .* 50%.*Repeat\(\) before"):
        list(mix())
    with warnings.catch_warnings(action="error"):
        assert {len(pack["input_ids"]) for pack in mix(Repeat())} == {10}


def test_a_module_that_hides_the_library_is_named(tmp_path):
    (tmp_path / "pipeline.py").touch()
    assert "pipeline.py hides" in python("-c", "import stages", cwd=tmp_path, check=False).stderr
