import itertools

import pyarrow.parquet as pq
import pytest

from pipeline import Loader
from stages import Batch, Cache, Map, Mix, Pack, ReadParquet, Repeat, Shuffle, SplitByNode, Take
from tests.epoch.test_resume import advance, resumed
from tests.helpers import Log, plains

TOKENS = {"input_ids": lambda n: [n * 100 + k for k in range(n % 9)]}


def from_files(table, rank, slot):
    """The tokens of one row, looked up in the files without Evenfeed."""
    lines = [n for n in table.to_pylist() if (n["rank"], n["slot"]) == (rank, slot)]
    rows = (pq.read_table(n["file"])["input_ids"][n["row"]].as_py() for n in lines)
    return [t for n, row in zip(lines, rows, strict=True) for t in row[n["start"] : n["stop"]]]


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_trace_leads_to_the_tokens_of_every_rank(write, tmp_path, strategy):
    log, data = Log(tmp_path / "calls"), {"a": write(9, 14, **TOKENS), "b": write(11, **TOKENS)}

    def recipe(rank):
        packs = Shuffle() | SplitByNode(rank, 2) | Map(log) | Pack(6, strategy)
        return Mix({n: ReadParquet(d) | packs for n, d in data.items()}) | Batch(3, "pad")

    ranks = [list(recipe(rank)) for rank in range(2)]
    log.drain()
    for step in range(len(ranks[0])):
        table = recipe(1).trace(step)
        for rank, slot in itertools.product(range(2), range(3)):
            assert from_files(table, rank, slot) == ranks[rank][step]["input_ids"][slot]
    assert False in table["valid"].to_pylist() and not log.drain()
    with pytest.raises(IndexError, match=f"no step 99: the epoch has {len(ranks[0])}"):
        recipe(0).trace(99)


def test_a_cached_row_is_traced_to_its_file(write, tmp_path):
    recipe = (
        ReadParquet(write(9, 14, **TOKENS)) | Pack(5) | Cache(tmp_path / "c") | Shuffle() | Batch(2)
    )
    assert from_files(recipe.trace(3), 0, 1) == list(recipe)[3]["input_ids"][1]


def test_a_state_traces_a_run_that_has_changed_its_course(write):
    data = write(30, **TOKENS)

    def recipe(rank, world):
        return (
            ReadParquet(data) | SplitByNode(rank, world) | Repeat() | Pack(7) | Batch(1) | Take(9)
        )

    loader = resumed(recipe(1, 3), advance(Loader(recipe(0, 2)), 4)[1])
    batches, state = advance(loader, 5)
    for step, batch in enumerate(batches, 4):
        assert from_files(recipe(0, 1).trace(step, state), 1, 0) == batch["input_ids"][0]
    with pytest.raises(ValueError, match="changed its course in step 4"):
        recipe(0, 1).trace(3, state)


@pytest.mark.parametrize("workers", [0, 2])
def test_seek_goes_to_any_step_without_replay(write, tmp_path, workers):
    log = Log(tmp_path / "calls")
    recipe = ReadParquet(write(40)) | Shuffle() | Map(log) | Batch(2)
    whole, loader, seen = plains(recipe), Loader(recipe, workers), []
    log.drain()
    loader.seek(15)
    assert loader.step == 15 and plains(loader) == whole[15:] and len(log.drain()) == 10
    loader.set_epoch(0)
    for batch in loader:
        seen.append(batch)
        if loader.step == 3:
            loader.seek(12)
            assert resumed(recipe, loader.state_dict()).step == 12
    assert plains(seen) == whole[:3] + whole[12:] and (loader.epoch, loader.step) == (1, 0)
    with pytest.raises(ValueError, match="Cannot seek to step 21 of an epoch of 20"):
        loader.seek(21)


def test_seek_goes_back_past_a_change_of_world_size(write):
    rows = ReadParquet(write(40))
    state = advance(Loader(rows | SplitByNode(0, 2, "sample")), 10)[1]
    loader = resumed(rows | SplitByNode(0, 1, "sample"), state)
    loader.seek(4)
    assert loader.step == 4 and [row["id"] for row in loader] == list(range(8, 40))
