"""Sources that count their files only as they are read."""

import collections
import contextlib
import itertools
import json

import pyarrow as pa
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from pipeline import Loader
from stages import (
    Batch,
    Cache,
    Filter,
    GlobalBatch,
    Map,
    Mix,
    Neighbours,
    Pack,
    ReadCsv,
    ReadHub,
    ReadJson,
    ReadParquet,
    ReadTar,
    ReadText,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from stages.files import footers
from tests import formats, model
from tests.helpers import plains, real
from tests.test_laws import (
    EXAMPLES,
    SCHEMA,
    check_censuses,
    check_trace,
    make_row,
    seeded,
    small_world,
)

FILE = 2**32


def corpus(write, sizes, suffix="jsonl.gz"):
    """A folder whose rows know their own `index`."""
    folder = write.tables()
    for number, size in enumerate(sizes):
        rows = [make_row(20 * number + n) | {"at": number * FILE + n} for n in range(size)]
        formats.write_json(folder / f"{number:03}.{suffix}", rows)
    return folder


@pytest.fixture
def counted(monkeypatch):
    """The names of the files that have been gone through to count them."""
    names, examine = [], footers._examine
    monkeypatch.setattr(footers, "_examine", lambda k, f: names.append(f.name) or examine(k, f))
    return names


@pytest.mark.filterwarnings("ignore:.*(is empty|resumed run)")
@settings(seeded, max_examples=EXAMPLES // 2)
@given(st.data())
def test_a_lazy_recipe_keeps_the_laws(data):
    draw = data.draw
    with small_world() as write:
        sizes = draw(st.lists(st.integers(1, 9), min_size=3, max_size=9)) + [0] * draw(
            st.booleans()
        )
        folder = corpus(write, sizes, draw(st.sampled_from(["jsonl", "jsonl.gz"])))
        shuffle = Shuffle(window=draw(st.integers(2, 20)), reshuffle=draw(st.booleans()))
        cases = draw(
            st.lists(st.sampled_from([model.filtered(2, False), model.flat_mapped(3)]), max_size=1)
        )
        stages = [case.stage for case in cases] + [shuffle] * draw(st.booleans()) + [None]
        stages, level = draw(st.permutations(stages)), draw(st.sampled_from(["shard", "sample"]))

        def build(rank, world, lazy=True):
            recipe = ReadJson(folder, lazy=lazy)
            for stage in stages:
                recipe = recipe | (stage or SplitByNode(rank, world, level))
            return recipe | Batch(3)

        note(repr(build(0, 2)))
        expected = sorted(real(build(0, 1, lazy=False), "at"))
        runs = [list(build(rank, 3)) for rank in range(3)]
        assert sorted(at for run in runs for at in real(run, "at")) == expected
        assert {len(run) for run in runs} == {len(build(1, 3))}
        assert all(batch["at"] == batch.index.tolist() for run in runs for batch in run)
        assert build(0, 3).meta.total_rows == len(expected)
        if runs[0]:
            check_trace(build(0, 3), runs[0], draw(st.integers(0, len(runs[0]) - 1)), [])
        check_censuses(draw, write, lambda: build(2, 3), runs[2])
        if len(runs[0]) > 1:
            seen, loader = [at for run in runs for at in real(run[:1], "at")], Loader(build(0, 3))
            next(iter(loader))
            for rank in range(2):
                (resumed := Loader(build(rank, 2))).load_state_dict(loader.state_dict())
                seen += real(resumed, "at")
            assert sorted(seen) == expected


def endless(folder, rank=0, world=1):
    rows = ReadJson(folder, lazy=True) | Shuffle(window=64) | SplitByNode(rank, world) | Repeat()
    return rows | Filter(lambda row: row["id"] % 7) | Pack(8)


@pytest.mark.parametrize("end", [Batch(2), Batch(2) | Take(5), GlobalBatch(4) | Take(5)])
def test_an_endless_recipe_counts_few_of_its_files(write, counted, end):
    recipe = endless(corpus(write, [100] * 200), 1, 2) | end
    assert len(list(itertools.islice(Loader(recipe), 5))) == 5
    recipe.explain()
    assert len(counted) < 40


def test_a_resume_counts_the_passed_files_unless_they_are_stored(write, counted, monkeypatch):
    folder = corpus(write, [20] * 300)
    loader = Loader(endless(folder) | GlobalBatch(4))
    list(itertools.islice(loader, 150))
    state, expected = loader.state_dict(), [plains(each) for each in itertools.islice(loader, 2)]
    passed = set(counted)
    for is_stored in (True, False):
        if not is_stored:
            monkeypatch.setenv("EVENFEED_CACHE", str(write.root / "another"))
        counted.clear()
        resumed = Loader(endless(folder) | GlobalBatch(4))
        with pytest.warns(Warning) if not is_stored else contextlib.nullcontext():
            resumed.load_state_dict(state)
            assert [plains(each) for each in itertools.islice(resumed, 2)] == expected
        again = passed & set(counted)
        assert len(again) in (range(1) if is_stored else range(50, 300))


def test_files_are_dealt_whole_evenly_and_anew(write):
    folder, sizes = corpus(write, [5, 9, 14, 20] * 10, "jsonl"), collections.defaultdict(list)
    for epoch, rank in itertools.product(range(2), range(3)):
        recipe = (ReadJson(folder, lazy=True) | SplitByNode(rank, 3, even=False)).at_epoch(epoch)
        sizes[epoch].append(collections.Counter(row.index // FILE for row in recipe))
    assert sum(map(len, sizes[0])) == 40 and sizes[0] != sizes[1]
    totals = [files.total() for files in sizes[0]]
    assert max(totals) - min(totals) <= 24


def test_a_shuffle_mixes_several_files(write):
    (batch,) = (
        ReadJson(corpus(write, [50] * 40), lazy=True) | Shuffle(window=64) | Batch(64) | Take(1)
    )
    files = {at // FILE for at in batch["at"]}
    assert len(files) == 16 and files != set(range(16))


def test_every_reader_gives_the_rows_that_it_gives_without_lazy(write):
    tables = [
        pa.Table.from_pylist([make_row(9 * n + k) for k in range(9)], SCHEMA) for n in range(3)
    ]
    folders = {reader: write.tables() for reader in (ReadCsv, ReadTar, ReadText)}
    for number, table in enumerate(tables):
        rows = table.to_pylist()
        formats.write_csv(folders[ReadCsv] / f"{number}.csv", [[row["id"], "a"] for row in rows])
        formats.write_json(folders[ReadText] / f"{number}.text", rows)
        members = {f"{row['id']}.json": json.dumps(row).encode() for row in rows}
        formats.write_tar(folders[ReadTar] / f"{number}.tar", members)
    folders |= dict.fromkeys([ReadParquet, ReadHub], write.tables(*tables, group=4))
    for reader, folder in folders.items():
        rows = list(reader(folder, lazy=True))
        assert rows == list(reader(folder))
        assert [row.index for row in rows] == [n * FILE + k for n in range(3) for k in range(9)]


def test_a_later_file_that_does_not_fit_is_an_error(write):
    wider = write.tables({"a": [1]}, {"a": [2], "b": [3]})
    with pytest.raises(ValueError, match=r"001.parquet has a column 'b'.*000.parquet"):
        list(ReadParquet(wider, lazy=True))
    assert list(ReadParquet(wider, ["a"], lazy=True)) == [{"a": 1}, {"a": 2}]
    with pytest.raises(ValueError, match="needs the type double for 'a'"):
        list(ReadParquet(write.tables({"a": [1]}, {"a": [2.5]}), lazy=True))
    narrower = write.tables({"a": [2], "b": [3]}, {"a": [1]})
    assert list(ReadParquet(narrower, lazy=True))[1] == {"a": 1, "b": None}


def test_a_bad_file_is_skipped_on_request(write):
    folder = write(2, 2, 2)
    (folder / "001.parquet").write_bytes(b"cut")
    with pytest.raises(Exception, match=r"001\.parquet"):
        list(ReadParquet(folder, lazy=True))
    with pytest.warns(Warning, match="It is skipped"):
        assert real(ReadParquet(folder, lazy=True, on_bad_file="skip")) == [0, 1, 4, 5]


def test_what_cannot_be_lazy_is_refused(write, tmp_path):
    rows = ReadParquet(write(3, 3), lazy=True)
    with pytest.raises(ValueError, match="2 files to deal to 3 ranks"):
        next(iter(rows | SplitByNode(0, 3)))
    with pytest.raises(ValueError, match="fewer virtual_ranks"):
        next(iter(rows | SplitByNode() | GlobalBatch(8)))
    for stage in (Cache(tmp_path), Neighbours({"id": [1]})):
        with pytest.raises(ValueError, match="Leave lazy out"):
            rows | stage
    with pytest.raises(ValueError, match="Leave lazy out"):
        rows.write(tmp_path / "out")


def test_a_state_knows_the_files(write):
    folder = corpus(write, [9] * 4)
    state = Loader(ReadJson(folder, lazy=True) | Batch(2)).state_dict()
    with pytest.raises(ValueError, match="does not fit"):
        Loader(ReadJson(folder) | Batch(2)).load_state_dict(state)
    formats.write_json(folder / "002.jsonl.gz", [make_row(1)])
    with pytest.raises(ValueError, match=r"002\.jsonl\.gz has changed"):
        Loader(ReadJson(folder, lazy=True) | Batch(2)).load_state_dict(state)


def test_a_lazy_mix_is_steered(write):
    folder = corpus(write, [10, 10, 20, 20], "jsonl")
    rows = ReadJson(folder, lazy=True) | Shuffle() | SplitByNode() | Map(lambda row: {"n": 1})
    loader = Loader(Mix({"a": rows, "b": rows}, {"a": 1, "b": 1}, "never") | GlobalBatch(2))
    with pytest.raises(ValueError, match="has no row"):
        loader.steer(block={"a": [FILE + 10]})
    loader.steer(block={"a": [FILE + 3]}, weights={"a": 1})
    seen = [at for (batch,) in itertools.islice(loader, 90) for at in batch["at"]]
    assert FILE + 3 not in seen and len(set(seen)) == 59
    assert loader.find(2 * FILE, "a") == sorted(
        {n // 2 for n, at in enumerate(seen) if at == 2 * FILE}
    )
    assert loader.seen()["a"]["passes"] == pytest.approx(3, abs=0.15)
