"""Threads, the index, and going on after a bad row."""

import threading

import numpy as np
import pytest

from pipeline import Loader
from stages import Batch, Collate, Filter, Map, Pack, ReadParquet, Shuffle, SplitByNode
from tests.helpers import plains, real

pytestmark = pytest.mark.filterwarnings("ignore:.*The row (becomes|is dropped)")


def test_threads_run_side_by_side_and_change_nothing(write):
    meeting, met = threading.Barrier(3, timeout=60), threading.Event()

    def waits_for_two_others(row):
        if row["id"] > 20 and not met.is_set():
            meeting.wait()
            met.set()
        return {"x": row["id"] * 2}

    rows = ReadParquet(write(600))
    found = real(rows | Map(waits_for_two_others, threads=3) | Batch(4), "x")
    assert found == [*range(0, 1200, 2)] and met.is_set()
    with pytest.raises(ValueError, match="global generators on threads"):
        Map(print, threads=2, seed_globals=True)


def test_the_index_joins_a_side_table(write):
    rows, side = ReadParquet(write(7, 6)) | Shuffle(), [n * n for n in range(13)]
    for stage in (
        Map(lambda row, index: {"x": side[index]}, with_index=True),
        Map(
            lambda row, index, rng: {"x": side[index] + rng.integers(1)},
            with_index=True,
            with_rng=True,
        ),
        Map(lambda rows, index: {"x": [side[n] for n in index]}, batched=True, with_index=True),
    ):
        assert sorted((row["id"], row["x"]) for row in rows | stage) == list(enumerate(side))


def failing_on(bad, batched=False):
    def double(number):
        if number in bad:
            raise OSError("corrupt")
        return 2 * number

    if batched:
        return Map(lambda rows: {"label": list(map(double, rows["id"]))}, True, on_error="filler")
    return Map(lambda row: {"label": double(row["id"])}, on_error="filler")


@pytest.mark.parametrize("batched", [False, True])
def test_a_bad_row_becomes_a_copy_of_a_good_one(write, batched):
    recipe = ReadParquet(write(5, 5)) | failing_on({0, 3, 4, 5, 8}, batched) | Batch(3) | Collate()
    with pytest.warns(UserWarning, match=r"row 8.*corrupt.*from .*001\.parquet.*filler"):
        batches = plains(recipe)
    assert [(b["id"], b["label"], b["@index"]) for b in batches] == [
        ([1, 1, 2], [-100, 2, 4], [0, 1, 2]),
        ([2, 2, 2], [-100] * 3, [3, 4, 5]),
        ([6, 7, 6], [12, 14, -100], [6, 7, 8]),
        ([9], [18], [9]),
    ]
    assert real(recipe) == [1, 2, 6, 7, 9] and recipe.meta.rows == 10
    assert plains(Loader(recipe, 2)) == batches
    resumed = Loader(recipe)
    resumed.seek(1)
    assert plains(resumed) == batches[1:]


def test_before_a_census_a_bad_row_is_dropped_and_counted(write):
    rows = ReadParquet(write(10)) | SplitByNode(0, 1) | failing_on({2, 7})
    recipe = rows | Filter(lambda row: row["label"] > 0)
    assert real(recipe) == [1, 3, 4, 5, 6, 8, 9]
    assert (len(recipe), recipe.meta.dropped) == (7, 3)


def test_failures_without_an_end_stop_the_run(write):
    rows = ReadParquet(write(300))
    assert len(real(rows | failing_on(range(5, 104)) | Batch(8))) == 201
    with pytest.raises(RuntimeError, match=r"100 rows in a row.*corrupt"):
        list(rows | failing_on(range(5, 105)) | Batch(8))
    with pytest.raises(RuntimeError, match=r"No good row.*corrupt"):
        list(ReadParquet(write(5)) | failing_on(range(5)) | Batch(2))


def test_a_failed_pack_is_from_the_file_that_it_begins_in(write):
    rows = ReadParquet(write(1, 1, input_ids=lambda n: [n]))
    fails = Map(lambda pack: 1 / 0, on_error="filler")
    with pytest.warns(UserWarning, match=r"from .*000\.parquet"), pytest.raises(RuntimeError):
        list(rows | Pack(2) | fails)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_array_for_many_rows_gives_each_its_own_part(write, workers):
    def grids(rows):
        return {"grid": np.arange(6, dtype=np.int16).reshape(2, 3) + rows["id"][:, None, None]}

    rows = ReadParquet(write(10)) | Shuffle() | Map(grids, batched=True, format="numpy")
    seen = []
    for batch in Loader(rows | Batch(4, "pad") | Collate(), workers):
        assert batch["grid"].shape == (4, 2, 3)
        assert batch["grid"][:, 1, 2].tolist() == (batch["id"] + 5).tolist()
        seen += batch["id"][batch.valid].tolist()
        batch["grid"].zero_()  # which must reach no other batch
    assert sorted(seen) == list(range(10))
    assert all(row["grid"][1, 2] == row["id"] + 5 for row in rows)
