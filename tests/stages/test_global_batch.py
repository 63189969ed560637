"""`GlobalBatch`. That its updates are those of the virtual ranks is tested with the laws."""

import collections
import contextlib
import itertools
import json
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline import Loader
from pipeline.census.store import Census
from pipeline.epoch.schedule import Schedule
from pipeline.scanning.shards import Shards
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    Filter,
    GlobalBatch,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
)
from tests.helpers import plains, source
from tests.test_changes import draw_documents, draw_shuffle, tokens_of
from tests.test_laws import EXAMPLES, seeded, small_world

pytestmark = pytest.mark.filterwarnings("ignore:.*(resumed run|real ones|is dropped|too small)")

ROWS = source(*({"input_ids": [n] * (1 + n % 4)} for n in range(40)))
SPLIT = ROWS | SplitByNode(0, 1)


def updates_on(world, build, state=None, steps=None):
    """Each update's micro-batches over all ranks, and the state that all of them have then."""
    runs, states = [], set()
    for rank in range(world):
        loader = Loader(build(SplitByNode(rank, world)), allow_changes=True)
        state and loader.load_state_dict(state)
        runs.append(list(itertools.islice(loader, steps)))
        states.add(json.dumps(loader.state_dict()))
    (saved,) = states
    return [[*itertools.chain(*each)] for each in zip(*runs, strict=True)], json.loads(saved)


def real(batches, name):
    return [value for b in batches for value in itertools.compress(getattr(b, name), b.valid)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GlobalBatch(0), "size"),
        (lambda: GlobalBatch({5: 8}), "from 0 on"),
        (lambda: GlobalBatch({0: 8, 3: 0}), "size"),
        (lambda: GlobalBatch({0: 8, 3: 6}, virtual_ranks=4), "6 is not"),
        (lambda: ROWS | GlobalBatch(8, virtual_ranks=2), "Put SplitByNode before"),
        (lambda: ROWS | GlobalBatch(8) | SplitByNode(), "Put SplitByNode before GlobalBatch"),
        (lambda: SPLIT | GlobalBatch(8) | Shuffle(), "Put Shuffle before GlobalBatch"),
        (lambda: SPLIT | GlobalBatch(8) | GlobalBatch(8), "Remove one"),
        (lambda: SPLIT | Batch(2) | GlobalBatch(8, 2), "Leave micro out"),
        (lambda: SPLIT | Batch(2) | Collate() | GlobalBatch(8), "before Collate"),
        (lambda: ROWS | SplitByNode(even=False) | GlobalBatch(8), "even=False"),
        (lambda: ROWS | Batch(2) | SplitByNode(split_batches=True) | GlobalBatch(8), "split_b"),
        (lambda: Mix({"a": ROWS | Batch(2)}) | GlobalBatch(8), "mixes batches"),
        (lambda: Mix({"a": ROWS | GlobalBatch(8)}), "Put Mix before GlobalBatch"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_repeated_source_needs_a_row_for_each_virtual_rank(rank):
    few = ROWS | Take(7) | SplitByNode(rank, 2)
    for endless in (few | Repeat(), Mix({"a": few}, {"a": 1}, "never")):
        with pytest.raises(ValueError, match="virtual_ranks"):
            next(iter(endless | GlobalBatch(8)))
        assert len(next(iter(endless | GlobalBatch(8, virtual_ranks=4)))[0].index) == 4


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (ROWS | SplitByNode(0, 3) | GlobalBatch(6), "2 virtual ranks, and the job has 3"),
    ],
)
def test_what_may_surprise_is_warned_of(recipe, message):
    with pytest.warns(UserWarning, match=message):
        list(recipe)


def test_a_ramp_ends_with_the_first_epoch():
    recipe = SPLIT | GlobalBatch({0: 4, 2: 12}, 5)
    sizes = [[[len(batch.index) for batch in u] for u in recipe.at_epoch(e)] for e in (0, 1)]
    assert sizes == [[[4], [4], [4, 4, 4], [4, 4, 4], [4, 4]], [*[[4, 4, 4]] * 3, [4]]]
    assert (recipe.meta.global_batch_size, recipe.meta.remainder) == (None, 8)
    assert recipe.explain().data["stages"][-1]["notes"] == {
        "virtual ranks": "4",
        "short updates": 1,
    }


def test_explain_says_when_ranks_share_a_virtual_one():
    said = [
        "several ranks" in (ROWS | SplitByNode(0, n) | GlobalBatch(8)).explain() for n in (3, 4)
    ]
    assert said == [True, False]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (Map(lambda _: {}), 8),
        (Collate(pad_id=0), 8),
        (Collate(causal_labels=True), 12),
        (Collate(causal_labels=True, padding="flatten"), 12),
        (Collate(shift_labels=True), 12),
        (Map(lambda row: {"labels": [-100, *row["input_ids"]]}), 20),
        (Map(lambda row: {"labels": 0.5}) | Collate(pad_id=0), 8),
        (Collate(pad_id=0) | Map(lambda batch: {"labels": batch["input_ids"][:, :1] * 0 - 100}), 0),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_targets_are_what_the_loss_counts(ending, expected, workers):
    recipe = ROWS | Take(8) | GlobalBatch(12, 5, "pad") | ending
    (update,) = Loader(recipe, workers, collate_fn=dict, device="meta")
    assert (len(update), update.targets) == (3, expected)
    assert update.loss_weight == 1 / max(expected, 1)


def test_the_weight_needs_a_process_group():
    update = next(iter(ROWS | SplitByNode(1, 2) | GlobalBatch(8)))
    with pytest.raises(RuntimeError, match="sum over 2 ranks, but there is no process group"):
        _ = update.loss_weight


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_dataloader_gives_the_same_updates(workers):
    recipe = SPLIT | GlobalBatch(16, 3) | Collate(causal_labels=True)
    updates = list(DataLoader(recipe.to_torch(), batch_size=None, num_workers=workers))
    assert list(map(plains, updates)) == list(map(plains, recipe))
    assert [update.targets for update in updates] == [update.targets for update in recipe]
    assert torch.is_tensor(pickle.loads(pickle.dumps(updates[0]))[0]["labels"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_row_is_filler_and_no_target(workers):
    def fail(row):
        return {"x": 1 // (row["input_ids"][0] > 2)}

    recipe = ROWS | Map(fail, on_error="filler") | GlobalBatch(8, 2, balance=False) | Collate()
    with pytest.warns(UserWarning, match="becomes filler"):
        first, *_ = Loader(recipe, workers)
    assert (real(first, "index"), len(first), first.targets) == ([3, 4, 5, 6, 7], 4, 5)


@pytest.mark.parametrize("until", [640, "never"])
@pytest.mark.parametrize("place", ["inside", "after"])
def test_every_update_of_a_mix_holds_the_shares(until, place):
    split = SplitByNode(0, 1, "sample" if until == "never" else "shard")
    each = ROWS | split if place == "inside" else ROWS
    mix = Mix(dict.fromkeys("abc", each), {"a": 11, "b": 4, "c": 1}, until)
    recipe = (mix if place == "inside" else mix | split) | GlobalBatch(16, virtual_ranks=16)
    for update in itertools.islice(recipe, 40):
        counts = collections.Counter(real(update, "source"))
        assert max(abs(counts[n] - share) for n, share in zip("abc", (11, 4, 1), strict=True)) <= 2


@pytest.mark.parametrize("level", ["shard", "sample"])
def test_virtual_ranks_decode_no_more_than_one_rank(write, monkeypatch, level):
    opened, cursor = [], Shards.cursor
    monkeypatch.setattr(Shards, "cursor", lambda *given: opened.append(given[1]) or cursor(*given))
    rows = ReadParquet(write(4000, group=100)) | SplitByNode(0, 1, level) | Map(lambda _: {})
    assert sum(len(real(update, "index")) for update in rows | GlobalBatch(400, 8)) == 4000
    assert sorted(opened) == list(range(40))


def test_a_rank_tokenizes_only_its_own_virtual_ranks(write):
    seen = []
    rows = ReadParquet(write(8000, group=50)) | SplitByNode(1, 4) | Repeat()
    tokens = rows | Map(lambda row: seen.append(row["id"]) or {"input_ids": [1] * 3})
    assert len(list(tokens | Pack(4) | GlobalBatch(16, 2) | Take(20))) == 20
    assert seen and all(2000 <= n < 4000 for n in seen)


def test_a_cache_is_the_same_for_any_virtual_ranks(write, tmp_path):
    packs = ReadParquet(write(600, input_ids=lambda n: [n] * (n % 7))) | Pack(9, "best_fit")
    cached = packs | Cache(tmp_path / "kept")
    assert len(cached) == (cached | SplitByNode(0, 1) | GlobalBatch(8)).meta.total_rows
    assert len(list(tmp_path.glob("kept/*/*.arrow"))) == 1


def test_filler_needs_no_count_of_the_epoch(monkeypatch):
    monkeypatch.setattr(Schedule, "steps", None)
    recipe = ROWS | SplitByNode(0, 3) | Repeat() | BatchByTokens(8) | GlobalBatch(2) | Take(10**12)
    assert not next(iter(recipe))[0].valid.any()


def test_a_state_names_what_has_changed():
    def resume(stage, length=4, **options):
        Loader(SPLIT | Repeat() | Pack(length) | stage, **options).load_state_dict(state)

    loader = Loader(SPLIT | Repeat() | Pack(4) | GlobalBatch(8))
    loader.seek(3)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=r"size 8, which is now \{0: 8, 9: 16\}.*allow_changes"):
        resume(GlobalBatch({0: 8, 9: 16}))
    with pytest.raises(ValueError, match="pack length 4, which is now 5"):
        resume(GlobalBatch(8), 5)
    with pytest.raises(ValueError, match="state virtual_ranks=8"):
        resume(GlobalBatch(12), allow_changes=True)
    with pytest.raises(ValueError, match="remainder"):
        resume(GlobalBatch(8, remainder="drop"), allow_changes=True)


@settings(seeded, max_examples=EXAMPLES // 4)
@given(st.data())
@pytest.mark.slow
def test_through_any_changes_each_virtual_rank_goes_on_token_for_token(data):
    draw = data.draw
    with small_world() as write:
        sources = {name: draw_documents(draw, write, n)[0] for n, name in enumerate("ab", 1)}
        shuffle, count = draw_shuffle(draw), draw(st.integers(1, 4))
        kind = draw(st.sampled_from(["packs", "best fit", "rows", "mixed packs", "mixed rows"]))

        def stream(name, split, length):
            rows = sources[name] | shuffle | split | Repeat()
            packs = Pack(9, "best_fit") if kind == "best fit" else Pack(length)
            return rows if "rows" in kind else rows | packs

        def build(split):
            each = {name: stream(name, split, lengths[name]) for name in sources}
            rows = Mix(each, weights, "never") if "mixed" in kind else each["a"]
            return rows | GlobalBatch(size * count, 1, virtual_ranks=count, balance=False)

        state, seen = None, collections.defaultdict(list)
        for _ in range(draw(st.integers(2, 4))):
            lengths, weights = ({n: draw(st.integers(1, 7)) for n in sources} for _ in range(2))
            size, world, steps = (draw(st.integers(1, most)) for most in (3, 3, 5))
            updates, state = updates_on(world, build, state, steps)
            note(f"{build(SplitByNode(0, world))}, {steps} steps: {state}")
            for update in updates:
                batches = [batch for batch in update if batch.valid.any()]
                assert len(batches) == size * count
                for slot, batch in enumerate(batches):
                    seen[(batch.source or "a")[0], slot // size] += tokens_of([batch])
        for (name, number), tokens in seen.items():
            own = stream(name, SplitByNode(0, 1), 50)
            own = Mix({name: own}, {name: 1}, "never") if "mixed" in kind else own
            whole = own | GlobalBatch(count, 1, virtual_ranks=count, balance=False)
            with contextlib.closing(iter(whole)) as updates:
                expected = (token for update in updates for token in tokens_of([update[number]]))
                assert tokens == list(itertools.islice(expected, len(tokens)))


def test_rows_go_on_after_each_of_several_changes_of_size():
    state, seen = None, []
    for size, steps in [(2, 3), (4, 2), (6, 1), (2, None)]:
        build = lambda split: ROWS | split | GlobalBatch(size, virtual_ranks=2)  # noqa: E731
        updates, state = updates_on(2, build, state, steps)
        seen += real(itertools.chain(*updates), "index")
    assert sorted(seen) == [*range(40)]


def test_the_census_is_saved_once_for_the_windows_of_all_virtual_ranks(write):
    rows = ReadParquet(write(3000, 3000, 3000, 3000, group=1000)) | Shuffle(window=1024)
    kept = rows | SplitByNode(0, 1) | Repeat() | Filter(lambda row: row["id"] % 2)
    with contextlib.closing(iter(kept | GlobalBatch(200, virtual_ranks=4))) as updates:
        next(updates)  # the start saves too, and so does the end
        with mock.patch.object(Census, "save", autospec=True, side_effect=Census.save) as save:
            assert len(list(itertools.islice(updates, 24))) == 24
    assert save.call_count == 2  # 10,000 rows and a few more, in rounds of 4 windows


def test_take_and_skip_count_for_each_virtual_rank_only_if_those_are_stated():
    for stage in (Take(2), Skip(2)):
        with pytest.raises(ValueError, match=r"each of the 8 virtual ranks.*virtual_ranks=8"):
            SPLIT | stage | GlobalBatch(8)
    assert (SPLIT | Take(1) | GlobalBatch(8, virtual_ranks=2)).meta.total_rows == 2
