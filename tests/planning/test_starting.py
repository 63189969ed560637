"""A step waits only for the facts that it depends on."""

import functools
import itertools
import operator
from unittest import mock

import numpy as np
import pytest

from pipeline import Loader
from pipeline.census.counts import RowCounts
from pipeline.census.facts import CensusPlan
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    BatchByTokens,
    Filter,
    FlatMap,
    Generate,
    GlobalBatch,
    Map,
    Mix,
    Neighbours,
    Pack,
    ReadParquet,
    Repeat,
    Sample,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.helpers import Log, plains

ROWS, WINDOW = 12_000, 500


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "calls")


@pytest.fixture
def documents(write, log):
    data = write(*[ROWS // 4] * 4, group=100, input_ids=lambda n: [n] * (n % 7 + 1))

    def build(rank=0, world_size=1, endless=True):
        rows = ReadParquet(data) | Shuffle(window=WINDOW) | SplitByNode(rank, world_size)
        return (rows | Repeat() if endless else rows) | Map(log)

    return build


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda rows: rows(1, 3) | Pack(16) | Batch(4) | Take(10), 10),
        (lambda rows: rows(1, 3) | Filter(lambda row: row["id"] % 2) | Batch(4) | Take(10), 10),
        (lambda rows: rows(endless=False) | Pack(16) | Batch(4) | Take(10), 10),
        (lambda rows: Mix({"a": rows(1, 3, False) | Pack(16)}, {"a": 1}, 12_000) | Batch(4), 1000),
        (lambda rows: Mix([rows(endless=False) | Pack(16)], [1], 4000) | Batch(4), 1000),
    ],
)
def test_the_length_and_the_first_step_measure_few_rows(documents, log, build, steps):
    loader = Loader(build(documents))
    assert len(loader) == loader.meta.length == steps
    assert len(log.drain()) <= 300
    next(iter(loader))
    assert len(log.drain()) <= 2 * WINDOW


def test_a_finite_recipe_on_one_rank_counts_nothing_until_it_is_asked(documents, log):
    recipe = documents(endless=False) | Pack(16) | Batch(4)
    assert recipe.meta.rank == 0 and next(iter(Loader(recipe)))
    assert len(log.drain()) <= 2 * WINDOW
    assert len(recipe) == -(-sum(n % 7 + 1 for n in range(ROWS)) // 64)


def test_stages_that_share_an_upstream_run_it_once(documents, log):
    kept = documents() | Filter(lambda row: row["id"] % 3) | Filter(lambda row: row["id"] % 5)
    packs = list(kept | Pack(16) | Batch(4) | Take(200))
    delivered = {n for batch in packs for ids in batch["input_ids"] for n in ids}
    calls = log.drain()
    assert delivered < set(calls) and len(calls) <= len(set(calls)) + 64  # the state's sample


def test_a_resume_measures_what_was_consumed_only_if_the_census_is_lost(
    documents, log, monkeypatch, tmp_path
):
    def loader():
        return Loader(documents() | Pack(16) | Batch(4))

    def resumed():
        log.drain()
        (later := loader()).load_state_dict(state)
        return plains(itertools.islice(later, 1)), len(log.drain())

    batches = iter(first := loader())
    consumed = {n for b in itertools.islice(batches, 400) for ids in b["input_ids"] for n in ids}
    state, expected = first.state_dict(), plains([next(batches)])
    batches.close()
    found, calls = resumed()
    assert found == expected and calls <= WINDOW
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path / "empty"))
    with pytest.warns(UserWarning, match="EVENFEED_CACHE is not"):
        found, calls = resumed()
    assert found == expected and len(consumed) <= calls <= len(consumed) + 2 * WINDOW < ROWS


def test_a_small_endless_mix_is_shuffled_without_planning_every_pass(write):
    small = ReadParquet(write(3))
    recipe = Mix([small, ReadParquet(write(4))]) | Repeat() | Shuffle() | Take(7000)
    assert {row.index for row in recipe} == set(range(7))


def test_explain_says_whether_a_recipe_starts_at_once(documents):
    endless, finite = (documents(0, 2, each) | Pack(16) | Batch(4) for each in (True, False))
    assert "It starts at once" in str((endless | Take(3)).explain())
    assert "Put Repeat() before Pack, and Take last" in str(finite.explain())


def test_explain_advises_no_order_that_would_be_refused(write):
    rows = ReadParquet(write(20))
    for stage in (Neighbours({"id": [1]}, edge="drop"), Generate(lambda rows: rows)):
        for later in (Shuffle(), SplitByNode(0, 2)):
            advice = (rows | stage | later).explain().data["advice"][-1]
            assert "after a whole census" in advice and "Put" not in advice
    balanced = rows | Shuffle() | Sample(balance="id") | GlobalBatch(4)
    assert str(balanced.explain()).endswith("Sample needs the totals of all rows.")


def test_a_window_of_many_passes_is_measured_in_the_first_few(write, log):
    rows = ReadParquet(write(20, input_ids=lambda n: [n])) | Repeat() | Map(log)
    assert len(next(iter(rows | BatchByTokens(9, window=20_000)))["id"]) == 9
    assert len(log.drain()) < 1000


def test_ranks_that_measure_one_file_side_by_side_lose_no_fact(write, log, monkeypatch):
    monkeypatch.setattr(SIZES, "measured_rows", 8)
    folder = write(900, input_ids=lambda n: [n] * 3)

    def ranks():
        rows = ReadParquet(folder) | Map(log) | Shuffle(window=16)
        packs = Repeat() | Pack(6) | Batch(2) | Take(60)
        return [rows | SplitByNode(rank, 3) | packs for rank in range(3)]

    assert len(list(zip(*ranks(), strict=True))) == 60  # each stores pieces while the others do
    measured = set(log.drain())
    with mock.patch.object(CensusPlan, "_measure", side_effect=AssertionError):
        assert sum(1 for recipe in ranks() for _ in recipe) == 180
    assert 720 <= len(measured) < 900


@pytest.mark.filterwarnings("ignore:.*resumed run measures")
def test_a_late_step_walks_through_one_pass_and_then_jumps(write):
    rows = ReadParquet(write(5000, input_ids=lambda n: [n] * (1 + n % 9)))
    loader = Loader(rows | SplitByNode(1, 2) | Shuffle() | Repeat() | Pack(64) | Batch(2))
    advance, walked = RowCounts._advance, itertools.count()

    def counted(counts, everything):
        assert next(walked) < 200
        advance(counts, everything)

    with mock.patch.object(RowCounts, "_advance", counted):
        loader.seek(10**6)
        assert len(next(iter(loader))["input_ids"]) == 2


@pytest.mark.parametrize("order", ["Ss", "sS", "FSs", "SsF", "SsFM", "XSs", "SsX", "FSsXM"])
def test_short_passes_give_what_planned_ones_do(write, order):
    stages = {
        "S": Shuffle(),
        "s": SplitByNode(1, 3),
        "F": Filter(lambda row: row["id"] % 4),
        "M": Map(lambda row: {"input_ids": row["input_ids"][::-1]}),
        "X": FlatMap(
            lambda row: [{**row, "input_ids": [n, row["id"]]} for n in range(row["id"] % 3)]
        ),
    }
    rows = ReadParquet(write(13, input_ids=lambda n: [n, n + 1]))
    noise = Map(lambda _, rng: {"x": rng.random()}, with_rng=True)

    def packs():
        recipe = functools.reduce(operator.or_, map(stages.get, order), rows) | Repeat()
        return recipe._schedule().plan, plains(recipe | Pack(7) | noise | Take(40))

    plan, quick = packs()
    with mock.patch.object(SIZES, "short_pass_rows", 0):
        other, slow = packs()
    assert quick == slow and type(plan) is not type(other)


def test_facts_are_stored_while_the_stream_goes_on(write):
    def recipe(rows):
        return rows | Shuffle(window=256) | Filter(lambda row: True) | Batch(8)

    folder = write(4000)
    running = iter(recipe(ReadParquet(folder)))
    list(itertools.islice(running, 150))
    census = recipe(ReadParquet(folder))._schedule().censuses[0]  # as after a kill
    assert len(census.known(np.arange(4000))) >= 768
