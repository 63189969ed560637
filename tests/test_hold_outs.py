"""The law Fixed: the two sides of a hold-out never share a row."""

import itertools
from unittest import mock

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from pipeline.data.update import batches_of
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    Cache,
    GlobalBatch,
    Mix,
    ReadParquet,
    Repeat,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    Zip,
)
from tests.helpers import real
from tests.test_laws import EXAMPLES, seeded, small_world

COLUMNS = {"text": lambda n: f"{n:03}" * 40, "key": lambda n: n % 7}
SOURCES = ("files", "cached", "zipped", "mixed")


def source_of(kind, write, folders, wide):
    first, second = (ReadParquet(each, None if wide else ["id"]) for each in folders[:2])
    if kind == "zipped":
        return Zip(
            ReadParquet(folders[0], ["id"]), ReadParquet(folders[2], None if wide else "key")
        )
    if kind == "mixed":
        return Mix([first, second], [1, 1], until=60)
    return first | Cache(write.root / "kept") if kind == "cached" else first


def rows_of_side(draw, side):
    """The ids that some ranks get of one side, after some further stages, in some epoch."""
    world_size, level = draw(st.integers(1, 3)), draw(st.sampled_from(["shard", "sample"]))
    later = draw(st.sampled_from([[], [Shuffle(3)], [Repeat(2)], [Shuffle(window=5)]]))
    last = draw(st.sampled_from([Batch(4), GlobalBatch(8), GlobalBatch(6, 2), GlobalBatch(4)]))
    epoch, found = draw(st.integers(0, 2)), set()
    for rank in range(world_size):
        recipe = side
        for stage in (*later, SplitByNode(rank, world_size, level), last):
            recipe = recipe | stage
        note(repr(recipe))
        found.update(real(itertools.chain(*map(batches_of, recipe.at_epoch(epoch)))))
    return found


@pytest.mark.filterwarnings("ignore::pipeline.CostWarning")
@settings(seeded, max_examples=EXAMPLES * 2)
@given(st.data())
@pytest.mark.slow
def test_both_sides_of_a_hold_out_are_apart_or_refused(data):
    draw = data.draw
    with small_world() as write, mock.patch.object(SIZES, "window_bytes", 4096):
        files = write(40, 50, 50, group=draw(st.integers(3, 12)), **COLUMNS)
        table = {name: list(map(make, range(90))) for name, make in COLUMNS.items()}
        folders = [write.tables(), write.tables(), write.tables(table, group=7)]
        for number, path in enumerate(sorted(files.iterdir())):
            path.rename(folders[number // 2] / path.name)
        kind, count = draw(st.sampled_from(SOURCES)), draw(st.integers(1, 40))
        fixed = Shuffle(draw(st.integers(0, 3)), draw(st.sampled_from([None, 8, 32])), False)
        sources = [source_of(kind, write, folders, draw(st.booleans())) for _ in "ab"]
        try:
            test = rows_of_side(draw, sources[0] | fixed | Take(count))
            train = rows_of_side(draw, sources[1] | fixed | Skip(count))
        except ValueError as error:
            assert "hold-out could overlap" in str(error)
            assert fixed.window is None or kind == "zipped"
            return
        assert len(test) == count and not test & train
        assert test | train == set(real(sources[0]))


def test_a_default_window_that_goes_by_the_columns_is_refused_with_its_value(write, monkeypatch):
    monkeypatch.setattr(SIZES, "window_bytes", 4000)
    wide = ReadParquet(write(9, text=lambda n: f"{n}" * 999))
    with pytest.raises(ValueError, match=r"State window=\d+") as refusal:
        list(wide | Shuffle(reshuffle=False) | Skip(2))
    window = int(str(refusal.value).partition("window=")[2].partition(",")[0])
    assert (
        real(wide | Shuffle(0, window, False) | Skip(2)) == real(wide | Shuffle(0, None, False))[2:]
    )


@pytest.mark.parametrize("side", [Take(2), Skip(2)])
def test_a_hold_out_after_the_split_is_refused(write, side):
    rows, fixed = ReadParquet(write(9)), Shuffle(reshuffle=False)
    for recipe in (rows | fixed | SplitByNode(), rows | SplitByNode() | fixed):
        with pytest.raises(ValueError, match="hold-out would leak"):
            recipe | side
    assert real(rows | fixed | SplitByNode(0, 1) | side) == real(rows | fixed | side)
