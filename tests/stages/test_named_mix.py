import collections
import itertools
import json
import logging

import pyarrow.compute as pc
import pytest

from pipeline import Loader
from stages import (
    Batch,
    Cache,
    Collate,
    Filter,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Take,
)
from stages.mix.patterns import Shares
from tests.epoch.test_resume import advance
from tests.helpers import Log, plains, real


@pytest.fixture
def sources(write):
    return {name: ReadParquet(write(40, input_ids=lambda n: [n] * 3)) | Shuffle() for name in "abc"}


def pairs(items):
    return [(item.source, item.index) for item in items]


def changed(recipe, state):
    loader = Loader(recipe, allow_changes=True)
    loader.load_state_dict(state)
    return loader


def test_each_source_goes_on_through_the_phases(sources):
    mix = Mix(sources, {"a": 7, "b": 3}, 50).then({"a": 1, "c": 1}, 10)
    seen = pairs(mix)
    assert len(mix) == len(seen) == 60 and len(set(seen)) >= 59
    assert {name for name, _ in seen[50:]} == {"a", "c"}
    counts = collections.Counter(name for name, _ in seen[:50])
    assert counts == pytest.approx({"a": 35, "b": 15}, abs=2)
    lines = mix.explain().data["phases"]
    assert [(line["phase"], line["source"]) for line in lines] == [
        (1, "a"),
        (1, "b"),
        (2, "a"),
        (2, "c"),
    ]
    assert (lines[1]["rows"], lines[1]["passes"]) == (counts["b"], f"{counts['b'] / 40:.2f}")
    assert "passes" in str(mix.explain())


def test_a_phase_can_follow_one_that_ends_with_a_source(sources):
    mix = Mix(sources, {"a": 4, "b": 1}, "first").then({"c": 1}, 20)
    assert collections.Counter(row.source for row in mix) == {"a": 40, "b": 10, "c": 20}
    for steps in (30, 55):
        head, state = advance(Loader(mix), steps)
        longer = Mix(sources, {"a": 4, "b": 1}, "first").then({"c": 1}, 30)
        seen = pairs([*head, *changed(longer, state)])
        assert len(set(seen)) == len(seen) == pytest.approx(80, abs=4)
        assert sum(name == "c" for name, _ in seen) == 30


def test_an_order_depends_on_the_name_and_recipe_alone(sources):
    def order(name, weights, until=200, names="abc"):
        mix = Mix({name: sources[name] for name in names}, weights, until) | Take(200)
        return [index for source, index in pairs(mix) if source == name][:45]

    assert (
        order("a", {"a": 1}) == order("a", {"a": 1, "c": 1}, "never", "ca") != order("b", {"b": 1})
    )
    weights = {"a": 2, "b": 1}
    assert pairs(Mix(sources, weights, 30)) == pairs(Mix(sources, weights, 10**12) | Take(30))
    fixed = sources["a"]._head(1) | Shuffle(reshuffle=False)
    assert real(Mix({"x": fixed})) == real(fixed)


@pytest.mark.parametrize("ranks", [1, 2, 8, 24, 1024])
def test_every_rank_of_a_sample_split_sees_the_shares(ranks):
    drawn = Shares([5, 3, 1.5, 0.5], ranks * 500, 0, 0).window(0, ranks * 500)[0].reshape(-1, ranks)
    for number, share in enumerate([0.5, 0.3, 0.15, 0.05]):
        assert abs((drawn == number).sum(axis=0) - 500 * share).max() <= 5


def test_a_change_has_to_be_allowed_and_is_logged_once(sources, write, caplog):
    def recipe(weights, names="ab", size=2, until=60):
        return Mix({name: sources[name] for name in names}, weights, until) | Batch(size)

    state = advance(Loader(recipe({"a": 1, "b": 1})), 5)[1]
    for other, named in [
        (recipe({"a": 2, "b": 1}), r"\{'a': 1.0, 'b': 1.0\} until 60, which is now \{'a': 2.0"),
        (recipe({"a": 1, "b": 1}, "abc"), r"sources \['a', 'b'\], which is now \['a', 'b', 'c'\]"),
        (recipe({"a": 1, "b": 1}, size=5), r"Batch\(2\), which is now Batch\(5\)"),
    ]:
        with pytest.raises(ValueError, match=f"{named}.*allow_changes=True"):
            Loader(other).load_state_dict(state)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            later = advance(changed(other, state), 2)[1]
            Loader(other).load_state_dict(later)
        assert [record.getMessage()[:32] for record in caplog.records] == [
            "The run changes course at step 5"
        ]
    without = advance(changed(recipe({"a": 1}, "a"), state), 1)[1]
    sources["b"] = ReadParquet(write(41)) | Shuffle()
    for saved in (state, without):
        with pytest.raises(ValueError, match=r"another source 'b'.*other data.*a new name"):
            changed(recipe({"a": 1, "b": 1}), saved)


@pytest.mark.parametrize(
    ("after", "instead"),
    [
        (Shuffle(), "Put Shuffle into each source"),
        (Pack(4), "Put Pack into each"),
        (SplitByNode(0, 2), "level='sample'"),
    ],
)
def test_a_change_that_cannot_be_exact_names_the_order_that_works(sources, after, instead):
    state = advance(Loader(Mix(sources, {"a": 1}, 50) | after | Batch(2)), 2)[1]
    with pytest.raises(ValueError, match=instead):
        changed(Mix(sources, {"b": 1}, 50) | after | Batch(2), state)


def test_a_finished_run_can_be_made_longer(sources):
    for recipe in (
        lambda n: Mix(sources, {"a": 1, "b": 2}, 2 * n) | Batch(2),
        lambda n: sources["a"] | Batch(2) | Take(n),
    ):
        head, state = advance(Loader(recipe(5)), 5)
        assert state["epoch"] == 1
        assert plains([*head, *changed(recipe(9), state)]) == plains(recipe(9))
        assert plains(changed(recipe(5), state)) == plains(recipe(5).at_epoch(1))


@pytest.mark.filterwarnings("ignore:.*resumed run measures")
def test_a_change_counts_only_what_was_consumed(write, tmp_path):
    log, data = Log(tmp_path / "calls"), write(30_000, input_ids=lambda n: [n] * 5)

    def recipe(world, weights):
        packs = ReadParquet(data) | Shuffle() | SplitByNode(0, world) | Map(log) | Pack(8)
        return Mix({"a": packs, "b": packs}, weights, 10**9) | Batch(2)

    state = advance(Loader(recipe(2, {"a": 1, "b": 1})), 5)[1]
    advance(changed(recipe(3, {"a": 1, "b": 2}), state), 5)
    assert len(log.drain()) < 5000


def test_the_state_grows_by_one_line_for_a_change(sources):
    state, sizes = None, []
    for n in range(1, 30):
        loader = Loader(Mix(sources, {"a": 1, "b": n}, "never") | Batch(8), allow_changes=True)
        loader.load_state_dict(state or loader.state_dict())
        state = advance(loader, 3)[1]
        sizes.append(len(json.dumps(state)))
    assert max(b - a for a, b in itertools.pairwise(sizes)) < 80


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_keep_their_own_columns_size_and_collate(write, workers):
    def recipe(rank):
        split = SplitByNode(rank, 2)
        text = ReadParquet(write(13, input_ids=lambda n: [n] * 5)) | split | Batch(2)
        scores = (
            ReadParquet(write(7, score=float)) | Map(lambda row: None) | split | Batch(3, "pad")
        )
        return Mix(
            {"x/text": text | Collate(4, columns=["id", "input_ids"]), "scores": scores | Collate()}
        )

    ranks = [list(Loader(recipe(rank), workers)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1]) == len(recipe(0)) == 6
    assert recipe(1).meta.padding == 4 and recipe(1).meta.total_rows == 20
    for first, second in zip(*ranks, strict=True):
        assert first.source == second.source
        shapes = {"id": (3,), "score": (3,)}
        if first.source[0] == "x/text":
            shapes = {"id": (len(first.valid),), "input_ids": (len(first.valid), 4)}
        assert (
            {n: v.shape for n, v in first.items()}
            == {n: v.shape for n, v in second.items()}
            == shapes
        )
    for name, size in [("x/text", 13), ("scores", 7)]:
        assert sorted(real(b for b in itertools.chain(*ranks) if b.source[0] == name)) == list(
            range(size)
        )


def test_what_cannot_work_is_named(sources, tmp_path):
    batches = {name: source | Batch(2) for name, source in sources.items()}
    for build, message in [
        (lambda: Mix(sources, {"d": 1}, 5), "weight for 'd', but its sources are"),
        (lambda: Mix(sources, [1, 1, 1], 5), "both as lists, or as dicts"),
        (lambda: Mix(list(sources.values()), [1, 1, 1], "never"), "until must be one of"),
        (lambda: Mix(list(sources.values())).then({"a": 1}, 5), "Only a named mix"),
        (lambda: Mix(sources, {"a": 1}, "never").then({"a": 1}, 5), "No phase can follow"),
        (lambda: Mix(sources, {"a": 1}, 5).then({"b": 1}, 5) | SplitByNode(), "other phases"),
        (lambda: Mix(batches) | SplitByNode(), "Put SplitByNode into each of its sources"),
        (lambda: Mix({**sources, "a": batches["a"]}), "all sources .* are batched, or none"),
        (lambda: Mix({"a": sources["a"]._head(1)}) | Cache(tmp_path), "lose their sources' names"),
        (lambda: list(Mix({"a": sources["a"] | Filter(lambda _: False)}, {"a": 1}, 5)), "no rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            build()


def test_a_source_that_was_dealt_row_by_row_goes_on_on_one_rank(write):
    rows, kept = ReadParquet(write(40)), Filter(pc.field("id") > 5)

    def loader(rank, world_size):
        source = rows | SplitByNode(rank, world_size, "sample") | kept
        return Loader(Mix({"a": source}, {"a": 1}, until=34) | Batch(2))

    len(rows | kept)
    ranks = [loader(rank, 2) for rank in range(2)]
    seen = [n for each in ranks for n in real(itertools.islice(each, 3))]
    (alone := loader(0, 1)).load_state_dict(ranks[0].state_dict())
    assert sorted(seen + real(alone)) == [*range(6, 40)]


def test_collated_sources_need_no_split_and_can_change_their_ranks(write):
    rows = ReadParquet(write(8))
    assert len(list(Mix({"a": rows | Batch(2) | Collate()}))) == 4
    two, one = (Loader(Mix({"a": rows | SplitByNode(0, n) | Batch(2) | Collate()})) for n in (2, 1))
    next(iter(two))
    one.load_state_dict(two.state_dict())
    assert [batch["id"].tolist() for batch in one] == [[2, 3], [6, 7]]
