import dataclasses
import itertools
import json
import shutil

import pytest

from pipeline import Loader, Stage
from stages import Batch, Filter, Map, Mix, Pack, ReadParquet, Repeat, Shuffle, SplitByNode, Take
from tests.helpers import Log, plains, real

COLUMNS = {"key": lambda n: n % 7, "input_ids": lambda n: [n] * (n % 6 + 1)}


def advance(loader, steps):
    """Some batches, and the state after them as it would come back from a file."""
    batches = iter(loader)
    return [next(batches) for _ in range(steps)], json.loads(json.dumps(loader.state_dict()))


def resumed(recipe, state, workers=0):
    loader = Loader(recipe, workers)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize(
    "ending", [Batch(3), Batch(3, dedup="key"), Pack(5, "best_fit") | Batch(2)]
)
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 1)])
def test_a_resumed_run_is_the_unbroken_one(write, ending, before, after):
    sources = [ReadParquet(write(size, group=4, **COLUMNS)) | Shuffle(window=8) for size in (40, 9)]
    recipe = (Mix(sources, [2, 1], "all") | SplitByNode(1, 2) | ending).at_epoch(3)
    head, state = advance(Loader(recipe, before), 5)
    loader = resumed(recipe.at_epoch(0), state, after)
    assert len(loader) == len(recipe)
    assert plains([*head, *loader]) == plains(recipe)
    assert plains(loader) == plains(recipe.at_epoch(4))


def test_no_map_runs_on_consumed_rows(write, tmp_path):
    log = Log(tmp_path / "calls")
    recipe = ReadParquet(write(50, 50)) | Map(log) | Shuffle() | Batch(10)
    _, state = advance(Loader(recipe), 9)
    log.drain()
    assert real(resumed(recipe, state)) == log.drain()


def test_the_ends_of_an_epoch_and_a_peek(write):
    recipe = ReadParquet(write(12)) | Shuffle() | Batch(4)
    assert plains(resumed(recipe, advance(Loader(recipe), 3)[1])) == plains(recipe.at_epoch(1))
    assert plains(resumed(recipe, Loader(recipe).state_dict())) == plains(recipe)
    state = advance(Loader(recipe), 1)[1]
    loader = resumed(recipe, state)
    iter(loader), loader.set_epoch(0)
    assert loader.state_dict() == state
    assert plains([next(iter(loader))]) == plains(recipe)[1:2]
    assert plains(loader) == plains(recipe)[1:]


def test_an_endless_stream_resumes(write):
    recipe = ReadParquet(write(7)) | Shuffle() | Repeat() | Batch(3)
    state = advance(Loader(recipe), 20)[1]
    assert plains(advance(resumed(recipe, state), 5)[0]) == plains(recipe | Take(25))[20:]


@pytest.mark.parametrize("order", ["split, batch", "batch, split", "cut"])
def test_sample_level_keeps_the_global_batches(write, order):
    rows = ReadParquet(write(50, 27)) | Shuffle(window=16)

    def ranks(world):
        for rank in range(world):
            split, batch = SplitByNode(rank, world, "sample"), Batch(12 // world)
            cut = Batch(12) | SplitByNode(rank, world, split_batches=True)
            yield (
                rows
                | {"split, batch": split | batch, "batch, split": batch | split, "cut": cut}[order]
            )

    def global_batches(loaders):
        return [sorted(real(step)) for step in zip(*loaders, strict=True)]

    state = advance(Loader(next(ranks(2))), 2)[1]
    state = advance(resumed(next(ranks(4)), state), 1)[1]
    loaders = [resumed(recipe, state) for recipe in ranks(3)]
    assert {len(loader) for loader in loaders} == {7}
    found, expected = global_batches(loaders), global_batches(ranks(1))[3:]
    assert found[:-2] == expected[:-2]  # a rank shares its last rows out over the last two
    assert sorted(found[-2] + found[-1]) == sorted(expected[-2] + expected[-1])


def test_shard_level_divides_the_rest_anew(write):
    rows, seen, state = ReadParquet(write(50, 27, group=6)), [], None

    def recipe(rank, world):
        return rows | SplitByNode(rank, world) | Shuffle(window=8) | Batch(world)

    for world in (2, 3, 1):
        loaders = [Loader(recipe(rank, world), 1, persistent_workers=True) for rank in range(world)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        results = [advance(loader, 3) for loader in loaders]
        seen += [row for batches, _ in results for row in real(batches)]
        assert all(each == results[0][1] for _, each in results)
        state = results[0][1]
    loaders = [resumed(recipe(rank, 4), state) for rank in range(4)]
    assert len(loaders[0]) == 9 + 3  # 35 rows are left
    assert sorted(seen + [row for loader in loaders for row in real(loader)]) == list(range(77))
    assert plains(loaders[2]) == plains(recipe(2, 4).at_epoch(1))


@pytest.mark.parametrize(
    ("level", "stage"),
    [
        ("sample", Shuffle()),
        ("sample", Filter(lambda row: row["id"] % 3)),
        ("shard", Repeat(2)),
        ("shard", Take(9)),
        ("shard", Repeat() | Shuffle(window=7)),
        ("sample", Repeat() | Shuffle(window=7)),
    ],
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_any_ranks_that_keep_step_go_on_with_what_they_had_left(write, level, stage, is_mixed):
    folder = write(20)
    limit = 17 if "Repeat()" in str(stage) else None

    def recipe(rank, world, size=2):
        rows = ReadParquet(folder) | SplitByNode(rank, world, level)
        return (Mix([rows, rows]) if is_mixed else rows) | stage | Batch(size)

    seen, state = [], None
    for world, size, steps in ((2, 2, 2), (3, 1, 2), (2, 3, 9)):  # 8, 6 and 54 rows
        group = [Loader(recipe(rank, world, size)) for rank in range(world)]
        for loader in group:
            if state:
                loader.load_state_dict(state)
            seen += real(itertools.islice(loader, steps if limit or size < 3 else None))
        if (state := loader.state_dict())["epoch"]:
            break
    unbroken = [row for rank in (0, 1) for row in real(itertools.islice(recipe(rank, 2), limit))]
    assert sorted(seen) == sorted(unbroken)


def test_parts_of_batches_that_were_shuffled_stay_on_their_ranks(write):
    batches = ReadParquet(write(24)) | Batch(6)
    two, three = (batches | SplitByNode(0, n, split_batches=True) | Shuffle() for n in (2, 3))
    with pytest.raises(ValueError, match=r"because of Shuffle.*Put it before the split"):
        resumed(three, advance(Loader(two), 1)[1])
    assert resumed(three, Loader(two.at_epoch(1)).state_dict()).epoch == 1


def test_state_of_another_order_is_refused(write, tmp_path):
    data = write(9, 9)

    def recipe(data=data, seed=0, least=1, size=2):
        return (
            ReadParquet(data) | Shuffle(seed) | Filter(lambda row: row["id"] >= least) | Batch(size)
        )

    state = advance(Loader(recipe()), 2)[1]
    assert len(json.dumps(state)) < 500
    for other, message in [
        (recipe(seed=1), r"Shuffle\(seed=1\)"),
        (recipe(data=write(9, 8)), "ReadParquet.*other data"),
        (
            recipe(data=write.tables({"id": range(1, 10)}, {"id": range(9, 18)})),
            "ReadParquet.*other data",
        ),
        (recipe(least=17), "Filter"),
        (recipe(size=3), r"Batch\(3\)"),
        (recipe() | Take(5), "no final Take, which is now Take.5.*allow_changes"),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed(other, state)
    for damaged, message in [
        ({}, "no loader state"),
        ({**state, "version": 99}, "Upgrade"),
        ({"version": 1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed(recipe(), damaged)
    moved = recipe(shutil.copytree(data, tmp_path / "moved")) | Map(lambda row: None)
    assert plains(resumed(moved, state)) == plains(recipe())[2:]


def test_a_thousand_changes_of_world_size(write):
    rows = ReadParquet(write(3000))
    state = Loader(rows | SplitByNode(0, 1) | Batch(1)).state_dict()
    state["order"][1] = [[1 + leg % 2, 1, 1] for leg in range(1000)]
    loader = Loader(rows | SplitByNode(0, 1) | Batch(1))
    loader.load_state_dict(state)
    left = [*range(3000)]
    for leg in range(1000):
        firsts = {left[0], left[-(len(left) // 2)]} if leg % 2 else {left[0]}
        left = [n for n in left if n not in firsts]
    assert real(loader) == left


def test_a_refusal_names_the_option_or_the_file(write):
    @dataclasses.dataclass(frozen=True)
    class Listed(Stage):
        order: tuple

        def select(self, size, epoch):
            return self.order

    def recipe(seed=0, order=tuple(range(200))):
        return ReadParquet(folder) | Shuffle(seed) | Listed(order)

    folder = write(100, 100)
    state = Loader(recipe()).state_dict()
    with pytest.raises(ValueError, match=r"Shuffle.*seed"):
        Loader(recipe(seed=1)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"Listed.*order"):
        Loader(recipe(order=(*range(99), 100, 99, *range(101, 200)))).load_state_dict(state)
    (write(101) / "000.parquet").replace(folder / "001.parquet")
    with pytest.raises(ValueError, match=r"001\.parquet"):
        Loader(recipe()).load_state_dict(state)


def test_a_state_loads_where_all_its_sample_rows_were_dropped(write, monkeypatch, tmp_path):
    def loader():
        rows = ReadParquet(data) | Filter(lambda row: row["id"] >= 70)
        return Loader(rows | Batch(4, dedup="id", window=8))

    data = write(90)
    first = loader()
    next(iter(first))
    state = first.state_dict()
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path / "empty"))
    with pytest.warns(UserWarning, match="resumed run measures"):
        (resumed := loader()).load_state_dict(state)
        assert real(resumed) == [*range(74, 90)]


@pytest.mark.parametrize("level", ["shard", "sample"])
@pytest.mark.parametrize("step", range(1, 6))
def test_a_run_goes_on_from_among_the_rows_that_a_rank_has_shared_out(write, level, step):
    folder = write(48)

    def recipe(rank, world, size):
        rows = ReadParquet(folder) | SplitByNode(rank, world, level)
        return rows | Filter(lambda row: row["id"] < 24 or row["id"] % 6 == 0) | Batch(size)

    expected, seen, state = sorted(real(recipe(0, 1, 4))), [], None
    for world, size, steps in ((2, 4, step), (3, 2, 1), (2, 3, None)):
        for rank in range(world):
            loader = Loader(recipe(rank, world, size))
            if state:
                loader.load_state_dict(state)
            seen += real(itertools.islice(loader, steps))
        if (state := loader.state_dict())["epoch"]:
            break
    assert sorted(seen) == expected


@pytest.mark.parametrize("step", range(1, 5))
def test_a_longer_run_loses_no_row_that_was_shared_out(write, step):
    kept = Filter(lambda row: row["id"] < 32)
    rows = [ReadParquet(write(48)) | SplitByNode(rank, 2) | kept | Batch(4) for rank in (0, 1)]
    seen = []
    for recipe in rows:
        batches, state = advance(Loader(recipe | Take(4)), step)
        longer = Loader(recipe | Take(6), allow_changes=True)
        longer.load_state_dict(state)
        seen += real([*batches, *longer])
    assert sorted(seen) == list(range(32))
