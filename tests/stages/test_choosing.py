"""`Sample` against its weights, `Neighbours` against indexing, and `Lookup` against a dict."""

import collections
import dataclasses
import math
from unittest import mock

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Loader, Stage
from pipeline.scanning.shards import Shards
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    Filter,
    GlobalBatch,
    Lookup,
    Map,
    Neighbours,
    Pack,
    ReadParquet,
    Repeat,
    Sample,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.helpers import plains, real, source
from tests.test_laws import seeded, small_world


def weight_of(number):
    return number % 5 / 2


@pytest.mark.parametrize("weight", ["w", pc.field("w") * 1, lambda row: row["w"]])
def test_a_row_comes_the_floor_or_the_ceiling_of_its_due_and_that_on_average(write, weight):
    rows = ReadParquet(write(25, 15, w=weight_of)) | Shuffle(window=16) | Sample(weight)
    epochs = [collections.Counter(real(rows.at_epoch(epoch))) for epoch in range(40)]
    for number in range(40):
        counts, due = [each[number] for each in epochs], weight_of(number)
        assert set(counts) == {math.floor(due), math.ceil(due)}
        assert np.mean(counts) == pytest.approx(due, abs=0.3)
    assert (len(rows), rows.meta.dropped) == (epochs[0].total(), 40 - len(epochs[0]))


@pytest.mark.parametrize("size", [None, 100, 7])
@pytest.mark.parametrize("is_split_first", [False, True])
def test_size_and_shares_hold_over_all_ranks(write, size, is_split_first):
    rows = ReadParquet(write(40, 20, label=lambda n: str(min(n % 10, 2)))) | Shuffle(window=9)
    sample = Sample(balance="label", size=size)
    for epoch in range(3):
        splits = (SplitByNode(rank, 3) for rank in range(3))
        recipes = [
            rows | (split | sample if is_split_first else sample | split) for split in splits
        ]
        labels = collections.Counter(x for r in recipes for x in real(r.at_epoch(epoch), "label"))
        assert labels.total() == (size or 60) == recipes[0].at_epoch(epoch).meta.total_rows
        assert len(labels) == 3 and max(labels.values()) - min(labels.values()) <= 1


def test_each_pass_draws_anew_and_each_copy_has_its_own_random_numbers(write):
    rows = ReadParquet(write(30, w=lambda _: 0.5, input_ids=lambda n: [n, n]))
    ids = real(rows | Sample("w", size=15) | Repeat() | Take(30))
    assert ids[:15] != ids[15:]
    noise = Map(lambda row, rng: {"x": rng.random()}, with_rng=True)
    assert len(set(real(rows | Sample(size=90) | noise, "x"))) == 90
    assert len(rows | Sample(size=90) | Filter(lambda row: row["id"] < 10) | Pack(4)) == 15


@pytest.mark.parametrize("weight", [-1.0, None, math.inf, math.nan])
def test_a_bad_weight_is_named_with_its_file_and_row(write, weight):
    with pytest.raises(ValueError, match=r"source row 4 \(in .*001.parquet\) has the weight"):
        len(ReadParquet(write(3, 3, w=lambda n: weight if n == 4 else 1.0)) | Sample("w"))


@settings(seeded, max_examples=30)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.lists(st.integers(-4, 6), min_size=1, max_size=3),
    st.sampled_from([None, "run"]),
    st.sampled_from(["pad", "drop"]),
    st.integers(1, 7),
)
def test_neighbours_are_those_of_the_whole_table(sizes, offsets, within, edge, group):
    runs, expected = [n // 5 % 2 for n in range(sum(sizes))], []
    for row in range(len(runs)):
        own = [n for n in range(len(runs)) if not within or n // 5 == row // 5]
        taken = [min(max(row + each, own[0]), own[-1]) for each in offsets]
        is_pad = [at != row + each for at, each in zip(taken, offsets, strict=True)]
        made = {"id": row, "run": runs[row], "x": [f"x{n}" for n in taken]}
        if edge == "pad" or not any(is_pad):
            expected.append(made | ({"x_is_pad": is_pad} if edge == "pad" else {}))
    with small_world() as write:
        rows = ReadParquet(write(*sizes, group=group, run=runs.__getitem__, x="x{}".format))
        rows |= Neighbours({"x": offsets}, within=within, edge=edge)
        shuffled = sorted(rows | Shuffle(window=4), key=lambda row: row.index)
        assert (len(rows), list(rows), shuffled) == (len(expected), expected, expected)
        assert list(rows | Cache(write.root / "kept")) == expected


def test_neighbours_are_collated_and_follow_a_change_in_the_next_file(write, tmp_path):
    folder = write(2, 2, action=lambda n: [n / 2, 0.0])
    rows = ReadParquet(folder) | Neighbours({"action": range(3)})
    batch = next(iter(Loader(rows | Batch(2) | Collate(), 1)))
    assert batch["action"][1, :, 0].tolist() == [0.5, 1.0, 1.5]
    assert batch["action_is_pad"].shape == (2, 3)
    for last in (1.5, 9.0):
        (write.tables({"id": [2, 3], "action": [[1.0, 0.0], [last, 0.0]]}) / "000.parquet").rename(
            folder / "001.parquet"
        )
        kept = ReadParquet(folder) | Neighbours({"action": range(3)}) | Cache(tmp_path / "kept")
        assert real(kept, "action")[1][2] == [last, 0.0]
    with pytest.raises(ValueError, match="Put Neighbours before Shuffle"):
        ReadParquet(folder) | Shuffle() | Neighbours({"action": [0]})


@pytest.mark.parametrize("key", [lambda n: n * 7 - 20, "key {}".format])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_lookup_gives_what_a_dict_gives(write, key, workers):
    table = ReadParquet(write(9, 8, key=key, text="text {}".format)) | Filter(pc.field("id") != 3)
    known = {key(n): f"text {n}" for n in range(17) if n != 3}
    given = {
        "one": lambda n: key(n) if n else None,
        "many": lambda n: [key(n + k) for k in range(n % 3)],
    }
    rows = ReadParquet(write(20, **given))
    lookup = Lookup(table, {"one": "a", "many": "b"}, key="key", value="text", missing="null")
    expected = [r | {"a": known.get(r["one"]), "b": list(map(known.get, r["many"]))} for r in rows]
    assert list(Loader(rows | lookup, workers)) == expected
    with pytest.raises(ValueError, match=r"source row 2 \(in .*\) has the key .* missing='null'"):
        list(rows | Lookup(table, {"many": "b"}, key="key", value="text"))


def test_a_census_follows_the_table_and_a_key_may_not_come_twice(write):
    folder, rows = write(3, n=lambda n: n), ReadParquet(write(3))

    def recipe():
        lookup = Lookup(ReadParquet(folder), {"id": "n"}, key="id", value="n")
        return rows | lookup | Filter(lambda row: row["n"] > 0)

    assert len(recipe()) == 2
    (write(3, n=lambda n: 5) / "000.parquet").rename(folder / "000.parquet")
    assert len(recipe()) == 3
    (write(1, n=lambda n: 5) / "000.parquet").rename(folder / "001.parquet")
    with pytest.raises(ValueError, match="has the key 0 twice"):
        len(recipe())


def test_a_budget_may_be_in_seconds_and_a_batch_has_a_most_of_rows(write):
    clips = ReadParquet(write(40, seconds=lambda _: 0.1))
    assert [len(b["id"]) for b in clips | BatchByTokens(2.0, column="seconds")] == [20, 20]
    assert sorted(
        len(b["id"]) for b in clips | BatchByTokens(2, column="seconds", max_rows=15)
    ) == [10, 15, 15]


def test_batches_go_by_several_columns(write):
    rows = ReadParquet(write(24, a=lambda n: n % 2, b=lambda n: str(n % 3)))
    assert [len({n % 6 for n in b["id"]}) for b in rows | Batch(4, by=["a", "b"])] == [1] * 6


@dataclasses.dataclass(frozen=True)
class TwoOfEach(Stage):
    def measure(self, rows):
        return rows["person"]

    def arrange(self, facts):
        yield np.concatenate([np.resize(np.flatnonzero(facts == n), 2) for n in np.unique(facts)])


def test_a_batcher_may_repeat_a_row_and_what_it_leaves_out_is_counted():
    recipe = source(*({"person": n} for n in (0, 0, 0, 1))) | TwoOfEach()
    (batch,) = recipe | Map(lambda row, rng: {"x": rng.random()}, with_rng=True)
    assert (batch.index.tolist(), len(set(batch["x"])), recipe.meta.dropped) == ([0, 1, 3, 3], 4, 1)


def test_a_selection_with_rng_draws_anew_in_each_pass(write):
    class Three(Stage):
        def select(self, size, epoch, rng):
            return rng.permutation(size)[:3]

    ids = real(ReadParquet(write(50)) | Three() | Repeat(2))
    assert ids[:3] != ids[3:]


def test_a_filter_follows_a_random_map_that_leaves_its_columns_alone(write):
    rows, odd = ReadParquet(write(10)), Filter(pc.field("id") > 3)
    noise = Map(lambda row, rng: {"x": rng.random()}, with_rng=True)
    for epoch in range(2):
        assert plains((rows | noise | odd).at_epoch(epoch)) == plains(
            (rows | odd | noise).at_epoch(epoch)
        )
    with pytest.raises(ValueError, match="which writes 'id'"):
        list(rows | Map(lambda row, rng: {"id": rng.integers(99)}, with_rng=True) | odd)
    with pytest.raises(ValueError, match="x"):
        list(rows | noise | Filter(pc.field("x") > 0.5))


def test_a_virtual_rank_without_rows_is_named(write):
    rows, late = ReadParquet(write(96)) | SplitByNode(), Filter(pc.field("id") >= 12)
    with pytest.raises(ValueError, match="would drop every row"):
        len(rows | late | GlobalBatch(8, remainder="drop"))
    with pytest.raises(ValueError, match="finds nothing to yield"):
        next(iter(rows | Repeat() | late | GlobalBatch(8)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_ranks_rows_in_an_update_are_sorted_by_their_cost(write, workers):
    rows = ReadParquet(write(30, input_ids=lambda n: [n] * (1 + n * 7 % 10))) | Map(dict)

    def updates(recipe, **options):
        loader = Loader(recipe | GlobalBatch(8, 3, **options), workers)
        return [real(update, "input_ids") for update in loader]

    def cost(ids):
        return sum(count**2 for count in collections.Counter(ids).values())

    for recipe in (rows, rows | Pack(12)):
        plain = updates(recipe, balance=False)
        expected = [
            sorted(each, key=cost, reverse=True) if len(each) > 3 else each for each in plain
        ]
        assert updates(recipe) == expected != plain


def test_a_selection_takes_each_pass_for_an_epoch(write):
    class Fold(Stage):
        def select(self, size, epoch):
            return range(epoch % 3, size, 3)

    assert real(ReadParquet(write(6)) | Fold() | Repeat(3)) == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("remainder", ["drop", "keep"])
def test_what_a_window_leaves_of_a_value_is_batched_later(write, remainder):
    rows = ReadParquet(write(900, group=30, kind=lambda n: min(n % 50, 3))) | Shuffle(window=64)
    recipe = rows | Batch(8, remainder, by="kind", window=64)
    counts = collections.Counter(batch["kind"][0] for batch in recipe)
    assert counts == (
        {0: 2, 1: 2, 2: 2, 3: 105} if remainder == "drop" else {0: 3, 1: 3, 2: 3, 3: 106}
    )
    assert all(batch["kind"] == [min(n % 50, 3) for n in batch["id"]] for batch in recipe)


def test_no_more_than_a_window_of_rows_waits(write):
    recipe = ReadParquet(write(100)) | Batch(4, by="id", window=20)
    assert [batch["id"] for batch in recipe] == [[n] for n in range(100)]
    assert len(ReadParquet(write(100)) | Batch(4, "drop", by="id", window=20)) == 0


def test_rows_that_wait_are_not_read_again(write):
    rows = ReadParquet(write(900, group=30, kind=lambda n: min(n % 50, 3)))
    recipe = rows | Batch(8, by="kind", window=120)
    len(recipe)
    with mock.patch.object(Shards, "cursor", autospec=True, side_effect=Shards.cursor) as opened:
        assert len(real(recipe)) == 900
    assert opened.call_count == 30


def test_the_census_that_totals_come_from_is_no_input_of_the_stage(write, tmp_path):
    folder = write(30, 30, kind=lambda n: n % 3)

    def state():
        loader = Loader(ReadParquet(folder) | Shuffle(window=8) | Sample(balance="kind") | Batch(4))
        next(iter(loader))
        return loader.state_dict()

    cold, warm = state(), state()
    assert cold == warm and str(tmp_path) not in str(warm)
