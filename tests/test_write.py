"""`write`, and joining what it wrote back with `Zip`."""

import concurrent.futures
import functools
import os
import shutil
import threading
from unittest import mock

import datasets
import numpy as np
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.util.sizes import SIZES
from pipeline.writing import records
from stages import (
    Batch,
    Filter,
    FlatMap,
    FromDataset,
    Generate,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Zip,
)
from stages.files import read_parquet
from tests import model
from tests.helpers import ROOT, Log, python, source
from tests.test_laws import EXAMPLES, draw_source, seeded, small_world


@pytest.fixture(autouse=True)
def small_parts():
    with (
        mock.patch.object(SIZES, "written_part_rows", 10),
        mock.patch.object(SIZES, "written_block_rows", 4),
    ):
        yield


def score(row):
    return {"score": row["id"] / 2}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:.*(is empty|is dropped)")
@settings(seeded, max_examples=EXAMPLES // 3)
@given(st.data())
def test_the_folder_has_the_recipes_rows_after_any_ranks_have_written_it(data):
    draw = data.draw
    with small_world() as write:
        recipe, *_ = draw_source(draw, write)
        for case in draw(st.lists(st.one_of(model.ROW_WISE), max_size=3)):
            recipe = recipe | case.stage
        expected, folder = (
            [{"id": r["id"], "input_ids": r["input_ids"]} for r in recipe],
            write.tables(),
        )
        schema = {"id": pa.int64(), "input_ids": pa.list_(pa.int64())}
        for world, ranks in ((3, [draw(st.integers(0, 2))]), (2, [1, 0])):
            each = [
                (recipe | SplitByNode(r, world)).write(folder, [*schema], schema=schema)
                for r in ranks
            ]
        assert sum(map(sum, each)) == len(expected)
        assert not any(folder.iterdir()) or list(ReadParquet(folder)) == expected


def test_other_tools_read_it_and_arrays_come_back(write, tmp_path):
    def embed(rows):
        ids = rows["id"].astype(np.float16)
        return {
            "vector": ids[:, None] * np.ones(3, np.float16),
            "grid": np.ones((len(ids), 2, 2), "u1"),
        }

    kept = ReadParquet(write(25)) | Filter((pc.field("id") < 3) | (pc.field("id") > 21))
    folder = tmp_path / "out"
    assert (kept | Map(embed, True, "numpy")).write(folder) == (6, 0)
    assert [pq.read_metadata(path).num_row_groups for path in sorted(folder.iterdir())] == [1, 0, 1]
    expected = [{"id": n, "vector": [n] * 3, "grid": [[1, 1]] * 2} for n in (0, 1, 2, 22, 23, 24)]
    assert pq.read_table(folder).to_pylist() == polars.read_parquet(folder).to_dicts() == expected
    assert list(datasets.load_dataset(str(folder), split="train", streaming=True)) == expected
    last = next(iter(ReadParquet(folder) | Shuffle(window=1) | Filter(pc.field("id") == 24)))
    assert (last["vector"].dtype, last["vector"].tolist()) == (np.float16, [24] * 3)
    assert (last["grid"].dtype, last["grid"].shape) == (np.uint8, (2, 2))


def test_each_function_runs_once_and_only_for_what_is_missing(write, tmp_path):
    data, log, folder = write(45), Log(tmp_path / "calls"), tmp_path / "out"

    def run(rank, world):
        rows = ReadParquet(data) | SplitByNode(rank, world) | Filter(lambda row: not log(row))
        return (rows | FlatMap(lambda row: [row, row])).write(folder), log.drain()

    assert run(1, 2) == ((40, 0), [*range(10, 20), *range(30, 40)])
    with pytest.raises(ValueError, match="unfinished: 3 of its 5 parts are missing"):
        len(ReadParquet(folder))
    assert run(0, 1) == ((50, 40), [*range(10), *range(20, 30), *range(40, 45)])
    pq.write_table(pa.table({"id": [45, 46]}), data / "later.parquet")
    assert run(0, 1) == ((4, 90), [45, 46])
    assert [row["id"] for row in ReadParquet(folder)] == [n // 2 for n in range(94)]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_batch_size_is_met_but_for_a_parts_last(write, tmp_path, filtered):
    sizes, rows = [], ReadParquet(write(10, 7, group=3))
    rows = rows | Filter(pc.field("id") != 1) if filtered else rows
    recipe = rows | Map(lambda batch: sizes.append(len(batch["id"])), True, batch_size=4)
    recipe.write(tmp_path / "out", version=1)
    assert sizes == [4, 4, 2 - filtered, 4, 3]
    assert len(list(recipe | Batch(9))) == 2 and max(sizes) == 4


def test_after_another_change_the_folder_is_refused_and_untouched(write, tmp_path):
    data, folder = write(12, 12), tmp_path / "out"
    (ReadParquet(data) | Map(score)).write(folder, ["score"])
    before = contents(folder)
    for recipe, columns in [(Map(score), None), (Map(lambda row: {"score": 1.0}), ["score"])]:
        with pytest.raises(ValueError, match="written from another recipe"):
            (ReadParquet(data) | recipe).write(folder, columns)
    for files in (sorted(data.iterdir())[::-1], data / "000.parquet", write(12, 12)):
        with pytest.raises(ValueError, match="written from other files"):
            (ReadParquet(files) | Map(score)).write(folder, ["score"])
    with pytest.raises(ValueError, match=r"holds 000\.parquet, which write did not make"):
        ReadParquet(data).write(data)
    assert contents(folder) == before and len(contents(data)) == 2


def test_a_version_stands_for_what_a_function_refers_to(write, tmp_path):
    def recipe(device, lock=None):
        return rows | Map(lambda row: {"score": len([device, lock])})

    rows = ReadParquet(write(5))
    with pytest.raises(ValueError, match="needs version="):
        recipe(0, threading.Lock()).write(tmp_path / "out")
    assert recipe(0, threading.Lock()).write(tmp_path / "out", version="a") == (5, 0)
    assert recipe(1).write(tmp_path / "out", version="a") == (0, 5)
    for other, version in ((recipe(1), "b"), (rows | Map(score), "a")):
        with pytest.raises(ValueError, match="another recipe"):
            other.write(tmp_path / "out", version=version)


@pytest.mark.parametrize("stage", [Shuffle(), Batch(2), Pack(4), Generate(list), None])
def test_a_recipe_that_cannot_be_written_is_refused(write, tmp_path, stage):
    rows = ReadParquet(write(5, input_ids=lambda n: [n]))
    with pytest.raises(
        ValueError, match=f"write cannot take {type(stage or Mix([rows])).__name__}"
    ):
        (rows | stage if stage else Mix([rows])).write(tmp_path / "out")


@pytest.mark.parametrize(
    "value", [lambda n: None if n < 10 else 0.5, lambda n: n if n < 10 else 0.5]
)
def test_a_type_that_is_unclear_has_to_be_stated(write, tmp_path, value):
    recipe = ReadParquet(write(15)) | Map(lambda row: {"x": value(row["id"])})
    with pytest.raises(TypeError, match=r"column 'x'.*schema="):
        recipe.write(tmp_path / "a")
    recipe.write(tmp_path / "b", schema={"x": pa.float32()})
    assert [row["x"] for row in ReadParquet(tmp_path / "b")] == list(map(value, range(15)))


def test_a_failed_row_keeps_its_place_as_nulls(write, tmp_path):
    def embed(row):
        return {"x": np.ones(2) * (1 // (row["id"] not in (1, 10, 11)))}

    with pytest.warns(UserWarning, match="written as nulls"):
        (ReadParquet(write(12)) | Map(embed, on_error="filler")).write(tmp_path / "out", ["x"])
    assert [n for n, row in enumerate(ReadParquet(tmp_path / "out")) if row["x"] is None] == [
        1,
        10,
        11,
    ]


def test_a_full_disk_or_a_second_job_leaves_whole_files(write, tmp_path):
    recipe, folder = ReadParquet(write(95)) | Map(score), tmp_path / "out"
    assert len(recipe) == 95  # so that the footers are on disk already
    full = mock.patch("os.fsync", side_effect=[None, None, OSError(28, "No space left on device")])
    with full, pytest.raises(OSError, match="No space"):
        recipe.write(folder)
    assert len(contents(folder)) == 2
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert [sum(each) for each in pool.map(recipe.write, [folder] * 2)] == [95, 95]
    assert list(ReadParquet(folder)) == list(recipe) and len(contents(folder)) == 10


@pytest.mark.parametrize("failing", range(3))
def test_a_part_is_absent_if_any_of_its_row_groups_fails(write, tmp_path, monkeypatch, failing):
    monkeypatch.setattr(SIZES, "written_block_rows", 1)
    monkeypatch.setattr("pipeline.writing.making._PYTHON_ROWS", 1)
    recipe, outcomes = ReadParquet(write(3)) | Map(score), [None] * 3
    outcomes[failing] = OSError(28, "No space left on device")
    full = mock.patch.object(pq.ParquetWriter, "write_table", side_effect=outcomes)
    with full, pytest.raises(OSError, match="No space"):
        recipe.write(tmp_path / "out")
    assert not contents(tmp_path / "out")


KILLED = """
import os, sys
from pipeline.util.sizes import SIZES
from pipeline.writing import making
from stages import Map, ReadParquet
def score(row):
    if row["id"] == 2000 and os.environ.get("KILL"):
        os.kill(os.getpid(), 9)
SIZES.written_block_rows = making._PYTHON_ROWS = 100
print((ReadParquet(sys.argv[1]) | Map(score)).write(sys.argv[2]))
"""


def test_a_kill_loses_only_the_part_in_hand(write, tmp_path):
    data, folder = write(3000), tmp_path / "out"
    assert python("-c", KILLED, data, folder, check=False, KILL="yes").returncode == -9
    assert sorted(name[0] for name in contents(folder)) == [".", "p"]
    assert "written=1976, existing=1024" in python("-c", KILLED, data, folder).stdout
    assert polars.read_parquet(folder)["id"].to_list() == [*range(3000)]


def test_what_version_1_wrote_is_read(write, tmp_path):
    golden = shutil.copytree(ROOT / "tests/golden/written-v1", tmp_path / "golden")
    joined = Zip(ReadParquet(golden / "corpus"), ReadParquet(golden / "vectors"))
    assert [(row["id"], row["vector"].tolist()) for row in joined] == [
        (n, [n, n]) for n in range(3)
    ]
    with pytest.raises(ValueError, match="written from other files"):
        len(Zip(ReadParquet(write(3, text=str)), ReadParquet(golden / "vectors")))
    with mock.patch.object(records, "FORMAT", 0), pytest.raises(ValueError, match="Upgrade"):
        len(ReadParquet(golden / "vectors"))


def test_a_filter_on_scores_is_counted_without_the_text(write, tmp_path):
    data = write(30, 25, group=7, text=lambda n: f"tide {n}")
    (ReadParquet(data) | Map(score)).write(tmp_path / "scores", ["score"])
    moved = shutil.copytree(data, tmp_path / "moved")
    good = Zip(ReadParquet(moved), ReadParquet(tmp_path / "scores")) | Filter(
        pc.field("score") > 20
    )
    with mock.patch.object(read_parquet, "_decoded", wraps=read_parquet._decoded) as decoded:
        assert len(good) == 14
    assert {os.path.dirname(call.args[0].path) for call in decoded.mock_calls} == {
        f"{tmp_path}/scores"
    }
    assert sorted(good | Shuffle(window=5), key=lambda row: row["id"]) == [
        {"id": n, "text": f"tide {n}", "score": n / 2} for n in range(41, 55)
    ]
    assert good.trace(0)["file"].to_pylist() == [f"{moved}/001.parquet"]


def test_zip_refuses_sources_that_do_not_line_up(write, tmp_path):
    data = write(6, 6, text=str)
    corpus, scores, ranks = (ReadParquet(path) for path in (data, tmp_path / "a", tmp_path / "b"))
    (corpus | Map(score)).write(tmp_path / "a", ["score"])
    (scores | Map(lambda row: {"rank": -row["score"]})).write(tmp_path / "b", ["rank"])
    assert len(Zip(corpus, ranks)) == len(Zip(scores, Zip(ranks, corpus))) == 12
    for sides, message in [
        ((ReadParquet(sorted(data.iterdir())[::-1]), scores), "another order of them"),
        ((ReadParquet(write(6, 6, other=str)), ranks), "written from other files"),
        ((ReadParquet(write(6, 6, other=str)), scores, ranks), "written from other files"),
        ((corpus, ReadParquet(sorted((tmp_path / "a").iterdir())[::-1])), "parts are out of order"),
        ((ReadParquet(write(13)), scores), "has 13 rows and .* has 12"),
        ((corpus, ReadParquet(write(12))), r"several sources have \['id'\]"),
        ((corpus, source(*[{"x": 1}] * 12)), "cannot seek"),
        ((corpus, corpus | Shuffle()), "plain sources"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            len(Zip(*sides))


def test_rows_line_up_only_with_those_that_they_were_made_of_one_for_one(write, tmp_path):
    corpus = ReadParquet(write(6, 6))
    for name, kept in {"low": pc.field("id") < 6, "high": pc.field("id") >= 6}.items():
        (corpus | Filter(kept)).write(tmp_path / name)
    dataset = datasets.Dataset.from_dict({"id": range(6), "language": ["en"] * 6})
    for name, own, other in [
        ("a", ReadParquet(tmp_path / "low"), ReadParquet(tmp_path / "high")),
        ("b", FromDataset(dataset), FromDataset(dataset.shuffle(0))),
    ]:
        (own | Map(score)).write(tmp_path / name, ["score"])
        assert [row["score"] * 2 for row in Zip(own, ReadParquet(tmp_path / name))] == [*range(6)]
        with pytest.raises(ValueError, match="do not line up"):
            len(Zip(other, ReadParquet(tmp_path / name)))


class Halving(torch.nn.Module):
    def forward(self, row):
        return {"score": row["id"] / 2}


class Doubling(Halving):
    def forward(self, row):
        return {"score": row["id"] * 2.0}


@pytest.mark.parametrize("wrap", [torch.no_grad(), functools.partial])
def test_a_version_does_not_hide_an_edit_to_a_wrapped_function(write, tmp_path, wrap):
    rows, edited = ReadParquet(write(5)), type("Halving", (Doubling,), {})()
    for name, old, new in [("a", score, lambda row: {"score": 0.0}), ("b", Halving(), edited)]:
        (rows | Map(wrap(old))).write(tmp_path / name, version=1)
        assert (rows | Map(wrap(old))).write(tmp_path / name, version=1) == (0, 5)
        with pytest.raises(ValueError, match="another recipe"):
            (rows | Map(wrap(new))).write(tmp_path / name, version=1)


def test_types_agree_where_a_part_has_one_row_or_parquet_lacks_a_unit(write, tmp_path):
    def more(row):
        return {"steps": np.arange(row["id"] % 3 + 1)}

    rows = ReadParquet(write(21)) | Map(more)
    rows.write(tmp_path / "a")
    assert [row["steps"] for row in ReadParquet(tmp_path / "a")][19:] == [[0, 1], [0, 1, 2]]
    times = pa.array(range(25), pa.timestamp("s"))
    table = pa.table({"time": times})
    FromDataset(datasets.Dataset(table)).write(tmp_path / "b")
    assert pq.read_table(tmp_path / "b")["time"].to_pylist() == times.to_pylist()


def test_a_rank_without_rows_takes_no_partial_schema_for_the_whole(write, tmp_path):
    rows = ReadParquet(write(6, 6)) | SplitByNode(0, 2) | Filter(pc.field("id") > 5) | Map(score)
    with pytest.raises(TypeError, match="Name the columns"):
        rows.write(tmp_path / "a", schema={"score": pa.float64()})
    assert rows.write(tmp_path / "a", ["score"], schema={"score": pa.float64()}) == (0, 0)


@pytest.mark.parametrize("columns", [None, ["noise"]])
def test_what_a_random_map_makes_is_written(write, tmp_path, columns):
    rows = ReadParquet(write(9)) | Map(lambda _, rng: {"noise": rng.random()}, with_rng=True)
    rows.write(tmp_path / "out", columns)
    assert [row["noise"] for row in ReadParquet(tmp_path / "out")] == [r["noise"] for r in rows]
