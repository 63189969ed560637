"""Shuffle, Mix, Take, Skip, Repeat and dedup, beyond what the model checks."""

import collections
import itertools
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

from pipeline import Loader
from pipeline.scanning.scan import Scan
from pipeline.scanning.shards import Cursor
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    Cache,
    Map,
    Mix,
    Pack,
    ReadJson,
    ReadParquet,
    Repeat,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    shuffle,
)
from tests import formats
from tests.helpers import real, source


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7, 8, 9, 255, 256, 257])
@pytest.mark.parametrize("window", [None, 1, 8])
def test_a_shuffle_is_a_permutation(write, size, window):
    assert sorted(real(ReadParquet(write(size, group=5)) | Shuffle(window=window))) == list(
        range(size)
    )


def test_seeds_and_epochs_do_not_add_up(write):
    rows = ReadParquet(write(30))
    orders = {
        tuple(real((rows | Shuffle(seed)).at_epoch(epoch)))
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


def test_one_sorted_row_group_is_mixed_from_its_first_window_on(write):
    first = real(ReadParquet(write(10_000)) | Shuffle(window=100) | Take(100))
    assert {row // 2500 for row in first} == {0, 1, 2, 3}


def test_the_default_window_is_limited_in_bytes(write):
    images = pa.array([np.random.default_rng(n).bytes(200_000) for n in range(4)])
    assert "window: 1,024" in (ReadParquet(write.tables({"image": images})) | Shuffle()).explain()
    assert "window: 65,536" in (ReadParquet(write(4)) | Shuffle()).explain()


def test_a_hold_out_set_stays_out(write):
    rows = ReadParquet(write(20)) | Shuffle(reshuffle=False)
    held, rest = set(real(rows | Take(5))), rows | Skip(5) | Shuffle()
    assert held != set(range(5))
    assert all(set(real(rest.at_epoch(epoch))) == set(range(20)) - held for epoch in range(3))


def test_each_pass_has_a_new_order(write):
    rows = ReadParquet(write(20)) | Shuffle()
    passes = [
        tuple(batch["id"])
        for epoch in (0, 1)
        for batch in (rows | Repeat(2) | Repeat(2) | Batch(20)).at_epoch(epoch)
    ]
    assert len(set(passes)) == 8
    assert {tuple(sorted(each)) for each in passes} == {tuple(range(20))}


def tagged(write, *sizes):
    return [
        ReadParquet(write(size, tag=lambda _, tag=tag: tag))
        for tag, size in zip("abc", sizes, strict=False)
    ]


@pytest.mark.parametrize(
    ("weights", "until", "counts", "dropped"),
    [
        (None, None, {"a": 30, "b": 7}, 0),
        ([1, 1], "first", {"a": 7, "b": 7}, 23),
        ([0.9, 0.1], "first", {"a": 30, "b": 3}, 4),
        ([0.3, 0.7], "first", {"a": 3, "b": 7}, 27),
        ([0.1, 0.2], "all", {"a": 30, "b": 60}, 0),
        ([3, 1], 10, {"a": 8, "b": 2}, 27),
        ([1, 0], "all", {"a": 30}, 7),
    ],
)
def test_the_length_of_a_mix(write, weights, until, counts, dropped):
    mix = Mix(tagged(write, 30, 7), weights, until)
    assert collections.Counter(real(mix, "tag")) == counts
    assert (len(mix), mix.meta.dropped) == (sum(counts.values()), dropped)


def test_shares_hold_all_through_and_on_every_rank(write):
    mix = Mix(tagged(write, 9000, 9000, 9000), [2, 1, 1], 20_000)
    tags = np.array(real(mix, "tag"))
    for tag, share in zip("abc", (0.5, 0.25, 0.25), strict=True):
        assert np.abs(np.cumsum(tags == tag) - share * np.arange(1, 20_001)).max() < 6
    for rank in range(4):
        assert (
            0.45
            < np.mean(np.array(real(mix | SplitByNode(rank, 4, "sample"), "tag")) == "a")
            < 0.55
        )
    assert (
        "source 0: 50.0% share in 1.11 passes, source 1: 25.0% share in 0.56 passes"
        in mix.explain()
    )


def test_a_source_that_runs_out_is_reshuffled(write):
    small, large = tagged(write, 10, 30)
    ids = [row["id"] for row in Mix([small | Shuffle(), large], [1, 1], "all") if row["tag"] == "a"]
    passes = {tuple(ids[at : at + 10]) for at in (0, 10, 20)}
    assert len(passes) == 3
    assert {tuple(sorted(each)) for each in passes} == {tuple(range(10))}


def test_sources_need_not_have_the_same_columns(write):
    a, b = (
        ReadParquet(write.tables({"x": pa.array([1], pa.int8())})),
        ReadParquet(write.tables({"x": [300], "y": ["b"]})),
    )
    assert sorted(Mix([a, b]), key=lambda row: row.index) == [
        {"x": 1, "y": None},
        {"x": 300, "y": "b"},
    ]
    text = a | Map(lambda _: {"x": "text"})
    assert sorted(Mix([text, b]), key=lambda row: row.index) == [
        {"x": "text"},
        {"x": 300, "y": "b"},
    ]


def test_sources_may_each_be_split(write):
    ranks = [
        Mix([rows | SplitByNode(rank, 2) for rows in tagged(write, 3, 5)]) for rank in range(2)
    ]
    assert len(list(ranks[0])) == len(list(ranks[1])) == 5
    assert sorted(real(ranks[0], "@index") + real(ranks[1], "@index")) == list(range(8))


def test_without_clashes_dedup_is_a_plain_batch(write):
    rows = ReadParquet(write(23, key=lambda n: n % 4, null=lambda n: None, same=lambda n: n % 4))
    assert list(rows | Batch(4, dedup=["key", "null", "same"])) == list(rows | Batch(4))


@pytest.mark.parametrize(
    "values",
    [
        ("a", "b", "c"),
        (1, 2, 3),
        (b"a", b"b", b"c"),
        ([1], [2, 4], [3]),
        ([0.5], [0.5, 2.5], [2.5]),
        (0.5, 1, 2.0),
    ],
)
def test_a_value_clashes_across_columns(values):
    a, b, c = values
    rows = source({"x": a, "y": b}, {"x": b, "y": None}, {"x": c, "y": None})
    assert sorted(batch.index.tolist() for batch in rows | Batch(2, dedup=["x", "y"])) == [
        [0, 2],
        [1],
    ]


def test_a_key_that_is_too_common_is_named(write):
    rows = ReadParquet(write(20, name=lambda n: "__init__" if n < 8 else f"f{n}"))
    with pytest.warns(UserWarning) as caught:
        assert (
            sorted(len(batch["id"]) for batch in rows | Batch(4, dedup="name")) == [2] * 4 + [3] * 4
        )
    assert "in 8 of 20 rows" in str(caught[0].message)
    assert "name='__init__'" in str(caught[1].message)
    dropping = rows | Batch(4, "drop", dedup="name")
    with pytest.warns(UserWarning, match="rows are dropped"):
        assert (len(dropping), dropping.meta.dropped) == (4, 4)


def test_dedup_needs_no_more_batches_than_sentence_transformers(write):
    keys = np.random.default_rng(0).integers(0, 150, (2, 600)).astype(str)
    columns = {"anchor": keys[0], "positive": keys[1]}
    theirs = list(NoDuplicatesBatchSampler(Dataset.from_dict(columns), 16, drop_last=False))
    assert len(ReadParquet(write.tables(columns)) | Batch(16, dedup=list(columns))) <= len(theirs)


def test_a_shuffle_of_all_rows_is_uniform(write, tmp_path):
    rows = ReadParquet(write(4, 3)) | Cache(tmp_path / "kept") | Shuffle(window="all")
    orders = np.array([real(rows.at_epoch(epoch)) for epoch in range(350)])
    assert (np.sort(orders) == np.arange(7)).all()
    counts = np.array([np.bincount(place, minlength=7) for place in orders.T])
    assert ((counts - 50) ** 2 / 50).sum() < 75  # chi-squared, with about 36 degrees of freedom
    with pytest.raises(ValueError, match="Cache"):
        len(ReadParquet(write(70_000)) | Shuffle(window="all"))


def test_a_batch_by_a_column_has_one_value_of_it(write):
    rows = ReadParquet(write(30, language=lambda n: "aab"[n % 3], key=lambda n: n // 6))
    batches = list(rows | Batch(4, dedup="key", by="language"))
    assert all(
        len(set(b["language"])) == 1 and len(set(b["key"])) == len(b["key"]) for b in batches
    )
    assert sorted(real(batches)) == [*range(30)] and len(batches) == 5 + 3


@pytest.mark.parametrize("no", [0, np.False_])
def test_any_false_fixes_the_order(write, no):
    rows = ReadParquet(write(30)) | Shuffle(reshuffle=no)
    assert real(rows) == real(rows.at_epoch(1))


def test_pipelines_cut_from_one_source_share_its_files(write):
    rows = ReadParquet(folder := write(5))
    assert len(rows | Take(9)) == 5
    (write(3) / "000.parquet").rename(folder / "new.parquet")
    assert len(rows | Skip(1)) == 4 and len(ReadParquet(folder)) == 8


def decoded_rows(recipe):
    """How many rows are decoded for a recipe's first window, in pieces of one."""
    with mock.patch.object(Cursor, "_advance", autospec=True, side_effect=Cursor._advance) as each:
        recipe._schedule().plan.read(np.arange(1), Scan().fetcher())
    return each.call_count


@pytest.mark.parametrize("world", [1, 2, 3])
def test_lanes_begin_where_long_blocks_do(write, monkeypatch, world):
    monkeypatch.setattr(SIZES, "long_block_bytes", 100)
    monkeypatch.setattr(SIZES, "piece_rows", 1)
    rows = ReadParquet(write(*[97] * 53, input_ids=lambda n: [n] * (n % 3))) | Shuffle(window=128)
    ranks = [rows | SplitByNode(rank, world) for rank in range(world)]
    assert all(decoded_rows(recipe) <= 128 + 97 for recipe in ranks)
    monkeypatch.setattr(SIZES, "piece_rows", 64)
    runs = [real(recipe) for recipe in ranks]
    assert sorted(itertools.chain(*runs)) == list(range(97 * 53))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert all(len({row // 97 for row in run[:128]}) >= 16 for run in runs)
    packs = [list(recipe | Pack(7) | Take(900)) for recipe in ranks]  # cold, and then by totals
    assert len(ranks[-1] | Pack(7)) and list(ranks[-1] | Pack(7) | Take(900)) == packs[-1]
    loader, seen = Loader(ranks[0]), [row for run in runs for row in run[:9]]
    loader.seek(9)
    for rank in range(4):
        (resumed := Loader(rows | SplitByNode(rank, 4))).load_state_dict(loader.state_dict())
        seen += real(resumed)
    assert sorted(seen) == list(range(97 * 53))


def test_long_blocks_are_permuted_once_for_all_ranks(write, monkeypatch):
    monkeypatch.setattr(SIZES, "long_block_bytes", 1)
    rows = ReadParquet(write(640, group=10, input_ids=lambda n: [n] * (n % 3))) | Shuffle(window=32)
    assert len(rows | Pack(7))
    with mock.patch.object(shuffle, "generator", wraps=shuffle.generator) as drawn:
        assert len(rows | SplitByNode(0, 4) | Pack(7) | Batch(2, "drop")) > 9
    assert [call.args[0] for call in drawn.call_args_list].count("blocks") == 1


def test_one_sorted_compressed_file_is_mixed(tmp_path):
    formats.write_json(tmp_path / "rows.jsonl.gz", [{"x": n // 500} for n in range(1000)])
    assert 40 < sum(real(ReadJson(tmp_path) | Shuffle(window=100) | Take(100), "x")) < 60
