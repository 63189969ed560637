"""What is stored follows the files and environment variables that functions read as they run."""

import functools
import json
import os
import pickle

import cloudpickle
import pytest

from stages import Cache, Filter, FromIterable, Map, ReadParquet
from tests.helpers import real, watching_what_is_made

LAST = {
    "census": lambda _: Filter(lambda row: row["id"] >= row["least"]),
    "cache": lambda folder: Cache(folder) | Filter(lambda row: row["id"] >= row["least"]),
}


@pytest.mark.parametrize("last", LAST)
@pytest.mark.parametrize("threads", [None, 2])
@pytest.mark.parametrize("way", ["file", "environ", "getenv"])
def test_a_change_is_noticed_and_no_change_costs_nothing(
    write, tmp_path, monkeypatch, way, threads, last
):
    folder, path = write(3, 3), tmp_path / "least"
    read = {
        "file": lambda: path.read_text(),
        "environ": lambda: os.environ["LEAST"],
        "getenv": lambda: os.getenv("LEAST"),
    }[way]

    def run(least):
        path.write_text(str(least))
        monkeypatch.setenv("LEAST", str(least))
        rows = ReadParquet(folder) | Map(lambda _: {"least": int(read())}, threads=threads)
        return real(rows | LAST[last](tmp_path / "kept"))

    assert [run(4), run(1), run(4)] == [[4, 5], [1, 2, 3, 4, 5], [4, 5]]
    with watching_what_is_made() as made:
        assert run(4) == [4, 5] and not made


def test_only_a_hash_of_a_variable_is_stored(write, monkeypatch, cache, tmp_path):
    monkeypatch.setenv("TOKEN", "hunter2")
    len(ReadParquet(write(3)) | Filter(lambda _: os.environ["TOKEN"]) | Cache(tmp_path / "kept"))
    stored = b"".join(p.read_bytes() for p in tmp_path.rglob("*.json"))
    assert stored.count(b"$TOKEN") == 2 and b"hunter2" not in stored


def test_a_file_that_is_opened_once_in_a_process_counts_for_later_recipes(write, tmp_path):
    first, second, path = write(3), write(4), tmp_path / "blocked.json"

    def count(folder, blocked):
        return len(ReadParquet(folder) | Filter(lambda row: row["id"] not in blocked()))

    @functools.cache
    def blocked():
        return json.loads(path.read_text())

    path.write_text("[0]")
    assert [count(first, blocked), count(second, blocked)] == [2, 3]
    path.write_text("[0, 1]")
    blocked.cache_clear()
    assert count(second, blocked) == 2


def test_the_rows_own_files_and_those_that_are_written_do_not_count(write, tmp_path):
    folder = write(150)
    for number in range(150):
        (tmp_path / f"{number}.txt").write_text("x")

    def keep(row):
        (tmp_path / "scratch").write_text(str(row["id"]))
        return (tmp_path / "scratch").read_text() and (tmp_path / f"{row['id']}.txt").read_text()

    assert len(ReadParquet(folder) | Filter(keep)) == 150
    (tmp_path / "7.txt").write_text("y")
    with watching_what_is_made() as made:
        assert len(ReadParquet(folder) | Filter(keep)) == 150 and not made


def test_what_a_helper_process_reads_counts(write, monkeypatch):
    def in_a_copy(function, values, *_):
        return map(pickle.loads(cloudpickle.dumps(function)), values)

    folder = write(3, 3)
    monkeypatch.setattr("pipeline.census.taking.jobs.mapped", in_a_copy)
    for least in (4, 1):
        monkeypatch.setenv("LEAST", str(least))
        kept = Filter(lambda row: row["id"] >= int(os.environ["LEAST"]))
        assert len(ReadParquet(folder) | kept) == 6 - least


def test_a_cache_of_a_source_that_cannot_tell_its_changes_needs_a_version(tmp_path):
    rows = FromIterable(lambda: [{"id": 1}], length=1)
    with pytest.raises(ValueError, match="Give Cache a version="):
        len(rows | Cache(tmp_path))
    assert real(rows | Cache(tmp_path, version=1)) == [1]
