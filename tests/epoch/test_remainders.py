"""The faults of other loaders, and the right result for each."""

import numpy as np
import pyarrow as pa
import pytest
from accelerate.data_loader import BatchSamplerShard
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import BatchSampler, DataLoader

from pipeline import Loader
from stages import (
    Batch,
    Collate,
    Filter,
    FromIterable,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.helpers import Log, plains, real, source

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def masks(recipe):
    return [batch.valid.tolist() for batch in recipe]


def test_one_batch_on_two_ranks(write):
    batches = ReadParquet(write(2)) | Batch(2)
    for _ in range(2):
        assert masks(batches | SplitByNode(0, 2)) == [[True, True]]
        assert masks(batches | SplitByNode(1, 2)) == [[False, False]]
        assert [batch["id"] for batch in batches] == [[0, 1]]


@pytest.mark.parametrize("level", ["shard", "sample"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_ten_rows_padded(write, level, batch_first):
    rows, batch = ReadParquet(write(10)), Batch(4, "pad")
    splits = [SplitByNode(rank, 2, level) for rank in range(2)]
    ranks = [rows | batch | split if batch_first else rows | split | batch for split in splits]
    assert {(r.meta.global_batch_size, r.meta.remainder, r.meta.total_rows) for r in ranks} == {
        (8, 2, 10)
    }
    assert sorted(real(ranks[0]) + real(ranks[1])) == list(range(10))
    assert {len(mask) for rank in ranks for mask in masks(rank)} == {4}


@pytest.mark.parametrize(
    ("remainder", "last", "dropped"),
    [
        ("keep", [[True]] * 4, 0),
        ("pad", [[True, False], [True, False], [False, False], [False, False]], 0),
        ("drop", [[True, True]] * 4, 2),
    ],
)
def test_the_table_of_remainders(write, remainder, last, dropped):
    ranks = [
        ReadParquet(write(10)) | SplitByNode(rank, 4) | Batch(2, remainder) for rank in range(4)
    ]
    assert [masks(rank)[-1] for rank in ranks] == last
    assert {(len(rank), rank.meta.dropped) for rank in ranks} == {(1 if dropped else 2, dropped)}


@pytest.mark.parametrize(
    "order", ["map split", "split map", "map shuffle split", "shuffle map split"]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_runs_on_a_ranks_own_rows(write, tmp_path, order, workers):
    log, recipe = Log(tmp_path / "calls"), ReadParquet(write(12, 12, 12, 12))
    stages = {"map": Map(log), "split": SplitByNode(1, 4, "sample"), "shuffle": Shuffle(window=10)}
    for name in order.split():
        recipe |= stages[name]
    yielded = real(Loader(recipe | Batch(3), workers))
    assert len(yielded) == 12
    assert sorted(log.drain()) == sorted(yielded)


def test_a_map_before_cut_batches_runs_on_a_ranks_own_rows(write, tmp_path):
    log = Log(tmp_path / "calls")
    assert (
        real(ReadParquet(write(16)) | Batch(8) | Map(log) | SplitByNode(1, 2, split_batches=True))
        == log.drain()
    )


def test_dedup_gives_full_batches_that_change_with_the_epoch(write):
    recipe = ReadParquet(write(64, key=lambda n: f"k{n % 16}")) | Shuffle() | Batch(4, dedup="key")
    first = list(recipe)
    assert [len(set(batch["key"])) for batch in first] == [4] * 16
    assert sorted(real(first)) == list(range(64))
    assert {frozenset(b["id"]) for b in recipe.at_epoch(1)} != {frozenset(b["id"]) for b in first}
    assert list(recipe.at_epoch(0)) == first


def test_uneven_files(write):
    ranks = [ReadParquet(write(10, 20)) | SplitByNode(rank, 2) | Batch(5) for rank in range(2)]
    assert [masks(rank) for rank in ranks] == [[[True] * 5] * 3] * 2
    assert real(ranks[0]) + real(ranks[1]) == list(range(30))


def test_fewer_rows_than_ranks(write):
    data = write(3)
    loaders = [
        DataLoader(
            (ReadParquet(data) | SplitByNode(rank, 4) | Batch(2)).to_torch(), None, num_workers=2
        )
        for rank in range(4)
    ]
    assert [masks(loader) for loader in loaders] == [[[True]]] * 3 + [[[False]]]
    assert {len(loader) for loader in loaders} == {1}


def test_workers_change_nothing(write):
    recipe = ReadParquet(write(100)) | Shuffle() | Batch(8) | Collate()
    loader = DataLoader(recipe.to_torch(), batch_size=None, num_workers=4)
    assert len(loader) == 13
    assert plains(loader) == plains(recipe) == plains(Loader(recipe, 4))


@pytest.mark.filterwarnings("ignore:.*key")
def test_dedup_after_the_split_keeps_step(write):
    rows = ReadParquet(write(40, key=lambda n: max(n, 19)))
    ranks = [rows | SplitByNode(rank, 2) | Batch(4, dedup="key") for rank in range(2)]
    assert [len(rank) for rank in ranks] == [len(masks(rank)) for rank in ranks] == [20, 20]
    assert sorted(real(ranks[0]) + real(ranks[1])) == list(range(40))


def test_a_batch_draws_on_most_of_the_sorted_files(write):
    folder = write.tables(*({"file": pa.repeat(n, 100_000)} for n in range(16)))
    recipe = ReadParquet(folder) | Shuffle() | Batch(32) | Take(300)
    assert np.mean([len(set(batch["file"])) for batch in recipe]) >= 13


@pytest.mark.parametrize("split_first", [False, True])
def test_a_filter_that_empties_most_of_a_rank(write, split_first):
    rows, keep = ReadParquet(write(20, 20)), Filter(lambda row: row["id"] < 22)
    splits = [SplitByNode(rank, 2) for rank in range(2)]
    ranks = [
        (rows | split | keep if split_first else rows | keep | split) | Batch(2) for split in splits
    ]
    assert (
        len(masks(ranks[0])) == len(masks(ranks[1])) == len(ranks[1]) == (10 if split_first else 6)
    )
    assert real(ranks[0]) + real(ranks[1]) == list(range(22))
    assert ranks[1].meta.dropped == 18
    assert ("45% of the rows are filler" in ranks[0].explain()) == split_first
    assert ("Put Filter before SplitByNode" in ranks[0].explain()) == split_first


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
@pytest.mark.parametrize("split_first", [False, True])
@pytest.mark.parametrize("level", ["shard", "sample"])
def test_packs_on_two_ranks(write, strategy, split_first, level):
    documents = [[10 * n + k for k in range(2 if n % 2 else 8)] for n in range(8)]
    rows, pack = ReadParquet(write.tables({"input_ids": documents})), Pack(8, strategy)
    splits = [SplitByNode(rank, 2, level) for rank in range(2)]
    ranks = [rows | split | pack if split_first else rows | pack | split for split in splits]
    assert len(list(ranks[0])) == len(list(ranks[1])) == len(ranks[0])
    tokens = [token for rank in ranks for ids in real(rank, "input_ids") for token in ids]
    assert sorted(tokens) == [token for document in documents for token in document]


def test_every_worker_is_busy_on_a_lopsided_mix(write, tmp_path):
    log = Log(tmp_path / "calls")
    mix = Mix([ReadParquet(write(8)), ReadParquet(write(*[8] * 6))]) | Map(log)
    indices = []
    for rank in range(2):
        indices += real(Loader(mix | SplitByNode(rank, 2) | Batch(2), 2), "@index")
        assert np.unique(log.drain(field=1), return_counts=True)[1].tolist() == [14, 14]
    assert sorted(indices) == list(range(56))


def test_an_iterable_on_three_ranks():
    rows = FromIterable(lambda: ({"id": n} for n in range(22)))
    ranks = [rows | SplitByNode(rank, 3) | Batch(8) for rank in range(3)]
    assert {(len(list(rank)), len(rank), rank.meta.remainder) for rank in ranks} == {(1, 1, 22)}


def test_an_endless_rank_with_no_rows_keeps_step():
    recipe = source({"id": 0}) | SplitByNode(1, 2) | Repeat() | Batch(2)
    batches = iter(recipe)
    assert [next(batches).valid.tolist() for _ in range(3)] == [[False, False]] * 3
    assert recipe.meta.length is None
    with pytest.raises(TypeError, match=r"Repeat\(\) never ends"):
        len(recipe)


@pytest.mark.parametrize("rows", [1, 7, 12, 23, 24, 25])
@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("drop", [False, True])
def test_batches_are_dealt_as_accelerate_deals_them(write, rows, cut, drop):
    batches = ReadParquet(write(rows)) | Batch(6, "drop" if drop else "pad")
    for rank in range(3):
        oracle = BatchSamplerShard(
            BatchSampler(range(rows), 6, drop), 3, rank, cut, even_batches=False
        )
        ours = [
            real([batch]) for batch in batches | SplitByNode(rank, 3, "sample", split_batches=cut)
        ]
        assert [batch for batch in ours if batch] == list(oracle)


@pytest.mark.parametrize("rows", [1, 9, 10])
def test_rows_are_split_as_datasets_splits_them(write, rows):
    table, ours = Dataset.from_dict({"id": range(rows)}), ReadParquet(write(rows))
    for rank in range(min(rows, 3)):
        streamed = split_dataset_by_node(table.to_iterable_dataset(), rank, 3)
        assert real(ours | SplitByNode(rank, 3, "sample")) == [row["id"] for row in streamed]
        assert real(ours | SplitByNode(rank, 3)) == list(
            split_dataset_by_node(table, rank, 3)["id"]
        )
