"""`FromDataset` and `FromIterable`."""

import json

import datasets
import pytest

from pipeline import Loader
from stages import Batch, Cache, Filter, FromDataset, FromIterable, ReadArrow, Shuffle, SplitByNode
from tests.helpers import Log, real


@pytest.fixture
def table():
    return datasets.Dataset.from_dict({"id": range(30), "text": [f"{n:03}" for n in range(30)]})


def test_select_filter_and_shuffle_are_honoured(table):
    for view in (
        table.select(range(5, 25)).filter(lambda row: row["id"] % 3).shuffle(0),
        table.select([]),
    ):
        assert list(FromDataset(view.with_format("torch"))) == view.to_list()
        assert real(FromDataset(view) | Filter(lambda row: row["id"] % 2)) == [
            n for n in view["id"] if n % 2
        ]


def test_it_is_the_way_in_for_json_lines(table, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, table)))
    loaded = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path))
    assert real(Loader(FromDataset(loaded) | Batch(7), 2), "text") == list(table["text"])


def test_a_saved_dataset_is_read_without_its_companions(table, tmp_path):
    table.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})
    assert list(ReadArrow(tmp_path / "saved")) == table.to_list()


def test_an_iterable_dataset_does_not_split_itself_in_workers(table):
    recipe = FromDataset(table.to_iterable_dataset(num_shards=3)) | SplitByNode(1, 2) | Batch(4)
    assert len(recipe) == 4
    assert real(Loader(recipe, 2)) == list(range(15, 30))


def test_an_iterable_is_counted_once_unless_its_length_is_given(tmp_path):
    log = Log(tmp_path / "calls")

    def rows():
        log({"id": 0})
        return ({"id": n} for n in range(600))

    assert (len(FromIterable(rows, 600) | Shuffle()), log.drain()) == (600, [])
    counted = FromIterable(rows) | Shuffle(window=100)
    assert (len(counted), len(counted.at_epoch(1)), log.drain()) == (600, 600, [0])
    assert (sorted(real(counted)), log.drain()) == (list(range(600)), [0])
    cached = FromIterable(rows, 600) | Cache(tmp_path / "cached", version=1) | Shuffle()
    assert (sorted(real(Loader(cached, 2))), log.drain()) == (list(range(600)), [0])


@pytest.mark.parametrize(("length", "found"), [(0, "more"), (9, "more"), (11, "10"), (999, "10")])
def test_a_false_length_is_an_error(length, found):
    with pytest.raises(ValueError, match=f"should have {length} rows, but yields {found}"):
        list(FromIterable(lambda: ({"id": n} for n in range(10)), length) | Batch(4, "drop"))


def test_new_data_behind_an_iterable_is_noticed(tmp_path):
    def rows():
        return ({"id": int(n)} for n in (tmp_path / "ids").read_text())

    for ids in ([1, 2, 3], [2, 5, 7]):
        (tmp_path / "ids").write_text("".join(map(str, ids)))
        assert real(FromIterable(rows) | Cache(tmp_path / "cached")) == ids
        assert real(FromIterable(rows) | Filter(lambda row: row["id"] % 2)) == [
            n for n in ids if n % 2
        ]


def test_reading_all_splits_of_a_saved_dataset_as_one_is_refused(tmp_path, recwarn):
    datasets.Dataset.from_dict({"id": range(10)}).train_test_split(2).save_to_disk(tmp_path / "d")
    recwarn.clear()
    assert (len(ReadArrow(tmp_path / "d/train")), len(recwarn)) == (8, 0)
    with pytest.raises(ValueError, match=r"splits \['test', 'train'\] .* would be read as one"):
        len(ReadArrow(tmp_path / "d"))
