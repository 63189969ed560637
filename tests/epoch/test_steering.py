"""A steered run is exact: on any ranks, through resumes, and in what it says of its past."""

import collections
import dataclasses
import itertools
import json
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from pipeline import Loader, Stage
from pipeline.cli import main
from pipeline.scanning.shards import Shards
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    BatchByTokens,
    Filter,
    GlobalBatch,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Sample,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.test_laws import EXAMPLES, seeded, small_world

SIZE, STEPS = 24, 14


def documents(write, first=0):
    """Token `k` of row `n` is `100 * n + k`, so a row can be told from any of its pieces."""
    ids = [[100 * (first + n) + k for k in range(1 + n * 5 % 4)] for n in range(SIZE)]
    return ReadParquet(write.tables({"input_ids": ids}, group=5))


def is_long(row):
    return len(row["input_ids"]) > 1


STREAMS = {
    "rows": lambda rows, split: rows | Shuffle(window=7) | split,
    "filtered": lambda rows, split: rows | Shuffle() | split | Filter(is_long),
    "batches": lambda rows, split: rows | Shuffle() | split | Batch(2),
    "budget": lambda rows, split: rows | split | BatchByTokens(6, window=5),
    "packs": lambda rows, split: rows | Shuffle() | split | Pack(5),
    "fitted": lambda rows, split: rows | Shuffle() | split | Pack(5, "best_fit", window=6),
    "endless rows": lambda rows, split: rows | Shuffle() | split | Repeat(),
    "endless samples": lambda rows, split: rows | Shuffle() | Sample(size=30) | split | Repeat(),
    "endless packs": lambda rows, split: rows | Shuffle() | split | Repeat() | Pack(5),
}
MIXES = ["mix of rows", "mix of endless packs", "split mix"]


def builder(write, kind, count, level):
    a, b = documents(write), documents(write, SIZE)

    def build(rank, world):
        split = SplitByNode(rank, world, level)
        if kind in STREAMS:
            stream = STREAMS[kind](a, split)
        elif kind == "split mix":
            stream = Mix({"a": a | Shuffle(), "b": b}, {"a": 1, "b": 1}, 4 * STEPS) | split
        else:
            each = STREAMS[kind.removeprefix("mix of ")]
            stream = Mix({"a": each(a, split), "b": each(b, split)}, {"a": 1, "b": 1}, "never")
        return stream | GlobalBatch(4, virtual_ranks=count) | Take(STEPS)

    return build


def tokens_in(updates):
    """The tokens of each real row in one step of all ranks."""
    batches = (batch for update in updates for batch in update)
    return [ids for b in batches for ids, ok in zip(b["input_ids"], b.valid, strict=True) if ok]


def flat(lists):
    return [each for values in lists for each in values]


def begun(step):
    return [token // 100 for row in step for token in row if not token % 100]


def run(build, calls, worlds, workers=0):
    """Each step's rows, and a loader as the run ends. `worlds` has new sizes by their step."""
    steps, state = [], None
    while True:
        if len(steps) in worlds:
            world = worlds[len(steps)]
            group = [Loader(build(rank, world), workers) for rank in range(world)]
            for loader in group if state else ():
                loader.load_state_dict(state)
            passes = list(map(iter, group))
        for loader in group if len(steps) in calls else ():
            loader.steer(**calls[len(steps)])
        (length,) = {len(loader) for loader in group}
        if group[0].epoch or len(steps) == length:
            return steps, group[0]
        total = group[0].meta.total_rows
        steps.append(tokens_in(map(next, passes)))
        (text,) = {json.dumps(loader.state_dict()) for loader in group}
        state = json.loads(text)
        assert bool(state["epoch"]) == (len(steps) == length)
        assert len(steps) < length or total == sum(map(len, steps))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pipeline.CostWarning")
@pytest.mark.parametrize("kind", [*STREAMS, *MIXES])
@settings(seeded, max_examples=EXAMPLES // 10)
@given(data=st.data())
def test_a_steered_run_keeps_the_laws(kind, data):
    draw, is_mix = data.draw, kind in MIXES
    rows = st.sets(st.integers(0, SIZE - 1), min_size=1, max_size=3).map(sorted)
    options = {"block": rows.map(lambda each: {"b": each}) if is_mix else rows}
    more = {"after": st.integers(0, 2)}
    if is_mix:
        more["weights"] = st.sampled_from([{"a": 3, "b": 1}, {"b": 1}, {"a": 1, "b": 2}])
    call = st.fixed_dictionaries(options, optional=more)
    calls = draw(st.dictionaries(st.integers(0, 4), call, min_size=1, max_size=3))
    worlds = {0: 2} | draw(st.dictionaries(st.integers(1, 5), st.integers(1, 3), max_size=2))
    count, level = draw(st.sampled_from([2, 4, 1])), draw(st.sampled_from(["shard", "sample"]))
    with small_world() as write:
        build = builder(write, kind, count, level)
        note(build(0, 1))
        (plain, _), (steps, loader) = run(build, {}, {0: 1}), run(build, calls, {0: 1})
        assert run(build, calls, worlds)[0] == steps

        since = {}  # the step from which each row is blocked
        for step, call in calls.items():
            for row in call["block"]["b"] if is_mix else call["block"]:
                number, start = row + SIZE * is_mix, step + call.get("after", 0)
                since[number] = min(since.get(number, start), start)
        first = min(since.values())
        assert steps[:first] == plain[:first]
        for number, step in enumerate(steps):
            assert all(since.get(row, STEPS) > number for row in begun(step))

        came, usual = (collections.Counter(begun(flat(each))) for each in (steps, plain))
        if "endless" not in kind and not is_mix:
            assert came <= usual and usual.keys() - came.keys() <= since.keys()
        if kind == "rows":
            assert all(len(step) == 4 for step in steps[:-1])
        if kind == "endless packs":
            assert all(len(row) == 5 for step in steps for row in step)

        names = ["a", "b"] if is_mix else [None]
        for number, step in enumerate(steps):
            lines = [line for line in loader.trace(number, 0).to_pylist() if line["valid"]]
            traced = [SIZE * names.index(x["source"]) + x["index"] for x in lines if not x["start"]]
            assert traced == begun(step)
        row = min(since)
        holding = [n for n, step in enumerate(steps) if row in [t // 100 for t in flat(step)]]
        assert loader.find(row % SIZE, names[-1], epoch=0) == holding
        seen = loader.seen().values()
        assert sum(each["rows"] for each in seen) == came.total()
        if "packs" in kind:
            assert sum(each["tokens"] for each in seen) == len(flat(flat(steps)))
        assert since.keys().isdisjoint(begun(tokens_in(loader))) or max(since.values()) >= len(
            steps
        )


@pytest.mark.parametrize("kind", ["mix of rows", "mix of endless packs", "split mix"])
def test_new_weights_hold_from_their_step_and_each_source_goes_on(write, kind):
    build = builder(write, kind, 1, "shard")
    calls = {2: {"weights": {"a": 1}, "after": 1}, 6: {"weights": {"b": 1}, "block": {"b": [20]}}}
    (plain, _), (steps, _) = run(build, {}, {0: 1}), run(build, calls, {0: 1}, workers=0)
    sources = [{row[0] // 100 // SIZE for row in step} for step in steps]
    assert sources[2:] == [{0, 1}] + [{0}] * 3 + [{1}] * (STEPS - 6)
    for source in range(2):
        usual, now = (
            [t for row in flat(run) for t in row if t // 100 // SIZE == source and t // 100 != 44]
            for run in (plain, steps)
        )
        assert now[: len(usual)] == usual[: len(now)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"weights": {"c": 1}}, "weight for 'c'"),
        ({"weights": {"a": 0}}, "not all 0"),
        ({"block": {"c": [0]}}, "no source 'c'"),
        ({"block": {"a": [SIZE]}}, "has no row 24"),
        ({"block": {"a": [0.5]}}, "as integers"),
        ({"block": [0]}, "dict of rows by their source"),
        ({"block": {"a": range(SIZE)}}, "no row of 'a', which has a share"),
        ({"settings": {"heat": 1}}, "no stage has 'heat'"),
        ({"weights": {"a": 1}, "after": -1}, "number of steps"),
    ],
)
def test_a_wrong_call_changes_nothing(write, call, message):
    loader = Loader(builder(write, "mix of rows", 2, "shard")(0, 1))
    before = loader.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        loader.steer(**call)
    assert loader.state_dict() == before


def test_what_cannot_be_steered_is_refused(write):
    rows = documents(write)
    for recipe, call, message in [
        (rows | Batch(2), {"block": [0]}, "needs a recipe with GlobalBatch"),
        (rows | GlobalBatch(2), {"weights": {"a": 1}}, "need a named Mix"),
        (rows | Pack(4) | Shuffle() | GlobalBatch(2), {"block": [0]}, "Let Pack lead straight"),
        (
            Mix({"a": rows}, {"a": 1}, 9) | Shuffle() | GlobalBatch(2),
            {"weights": {"a": 2}},
            "Put Shuffle into",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            Loader(recipe).steer(**call)


@dataclasses.dataclass(frozen=True)
class Scaled(Stage):
    factor: int = 1
    steerable = "factor"

    def transform(self, rows):
        return pa.record_batch({"x": pc.multiply(rows["id"], self.factor)})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("level", ["shard", "sample"])
def test_a_setting_of_a_users_stage_changes_at_its_step(write, workers, level):
    recipe = ReadParquet(write(8)) | SplitByNode(level=level) | Scaled() | GlobalBatch(2)
    loader, factors = Loader(recipe, workers), []
    for (batch,) in loader:
        factors.append(batch["x"][-1] // batch.index[-1].item())
        if loader.step == 1:
            loader.steer(settings={"factor": 3}, after=1)
            state = loader.state_dict()
    assert factors == [1, 1, 3, 3]
    (resumed := Loader(recipe)).load_state_dict(state)
    assert [b["x"][-1] // b.index[-1].item() for _ in range(2) for (b,) in resumed] == [1] + [3] * 6


def test_seen_knows_where_an_epoch_was_broken_off(write):
    loader = Loader(ReadParquet(write(10)) | GlobalBatch(2))
    for _ in loader:
        if loader.step == 3:
            break
    list(loader)
    assert loader.seen() == {None: {"rows": 16, "tokens": None, "passes": 1.6}}


def test_the_command_finds_and_traces_through_a_steered_run(write, tmp_path, capsys):
    job = f"from stages import *\nr = ReadParquet({str(write(6))!r}) | GlobalBatch(2)"
    (tmp_path / "job.py").write_text(job)
    exec(job, names := {})
    loader = Loader(names["r"])
    list(loader)
    loader.steer(block=[0, 1])
    next(iter(loader))
    (tmp_path / "state").write_text(json.dumps(loader.state_dict()))
    given = [f"{tmp_path}/job.py:r", "--state", str(tmp_path / "state")]
    main(["find", *given, "--index", "3"])
    assert capsys.readouterr().out == "epoch 0, step 1\nepoch 1, step 0\n"
    assert names["r"].trace(0, loader.state_dict())["index"].to_pylist() == [2, 3]


def mixed(write):
    """Gives a loader for some weights and size."""
    sources = {
        name: documents(write, first) | Shuffle() | SplitByNode() | Repeat() | Pack(5)
        for name, first in (("a", 0), ("b", 100), ("c", 200))
    }

    def loader(weights, size=2, **options):
        mix = Mix({name: sources[name] for name in weights}, weights, "never")
        return Loader(mix | GlobalBatch(size, virtual_ranks=2), **options)

    return loader


def taken(loader, steps):
    return [batch["input_ids"] for (batch,) in itertools.islice(loader, steps)]


def test_weights_that_change_at_a_resume_enter_the_journal(write):
    loader = mixed(write)
    steered = loader({"a": 3, "b": 1})
    steered.steer(block={"a": [5]}, after=2)
    taken(steered, 6)
    resumed = loader({"a": 1, "b": 3}, allow_changes=True)
    resumed.load_state_dict(steered.state_dict())
    steered.steer(weights={"a": 1, "b": 3})
    assert taken(resumed, 6) == taken(steered, 6)
    again = loader({"a": 1, "b": 3})
    again.load_state_dict(resumed.state_dict())
    assert all(again.trace(step).equals(steered.trace(step)) for step in range(14))
    assert again.seen() == steered.seen() and again.find(1, "a") == steered.find(1, "a") != []


def test_a_reweighted_run_may_get_another_size_or_other_sources(write):
    loader = mixed(write)
    steered = loader({"a": 1, "b": 1})
    steered.steer(weights={"b": 1}, after=2)
    taken(steered, 5)
    larger = loader({"a": 1, "b": 1}, size=4, allow_changes=True)
    larger.load_state_dict(steered.state_dict())
    other = loader({"a": 0, "b": 0, "c": 1}, allow_changes=True)
    other.load_state_dict(steered.state_dict())
    assert {name for (batch,) in itertools.islice(other, 5) for name in batch.source} == {"c"}
    packs = (
        sorted(pack for packs in run for pack in packs)
        for run in (taken(larger, 3), taken(steered, 6))
    )
    assert next(packs) == next(packs)


def test_steering_reads_no_window_again(write, monkeypatch):
    monkeypatch.setattr(SIZES, "short_pass_rows", 0)  # such passes have no window
    mixed_loader = mixed(write)
    loader = mixed_loader({"a": 1, "b": 1})
    taken(mixed_loader({"a": 1, "b": 1}), 30)  # which leaves the sources' facts in the census
    with mock.patch.object(Shards, "cursor", autospec=True, side_effect=Shards.cursor) as opened:
        for _ in itertools.islice(loader, 8):
            if loader.step == 4:
                opened.reset_mock()
            loader.steer(weights={"a": 1, "b": loader.step})
    assert not opened.called
