"""Whatever happens to a stored file, the result is the right rows or an error that names it."""

import os
import shutil
import threading
import time

import pyarrow.compute as pc
import pytest

from pipeline.storage.downloads import locked
from pipeline.util.sizes import SIZES
from stages import Batch, Cache, Filter, Map, Pack, ReadParquet, Shuffle, Take
from tests.helpers import Log, plains, real
from tests.storage.server import Server

COLUMNS = {"input_ids": lambda n: [n] * (n % 5), "text": lambda n: f"row {n}"}


def damaged(content, how, at):
    at = int(at * (len(content) - 1))
    if how == "flip":
        return content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
    return content[:at] + (bytes(len(content[at : at + 64])) + content[at + 64 :]) * (how == "zero")


DAMAGES = [(how, at) for how in ("flip", "zero", "cut") for at in (0, 0.02, 0.3, 0.6, 0.9, 1)]
STORED = {
    "census": "census-v2/*/*.facts",
    "census pieces": "census-v2/*/*/*.piece",
    "footers": "footers-v2/*",
    "downloads": "downloads-v1/blocks/*",
    "cache shards": "kept/v3/*.arrow",
    "cache lists": "kept/v3/*.json",
}


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("kind", STORED)
@pytest.mark.slow
def test_damage(write, cache, monkeypatch, kind, during):
    monkeypatch.setattr(SIZES, "census_block_rows", 64)
    monkeypatch.setattr(SIZES, "cache_block_rows", 64)
    with Server(write(400, 300, group=100, **COLUMNS)) as server:

        def build():
            rows = ReadParquet(server.url + "/*.parquet" if kind == "downloads" else server.folder)
            rows = rows | Cache(cache / "kept") if "cache" in kind else rows
            packs = rows | Filter(pc.field("id") != 7) | Pack(16) | Batch(2)
            return packs | Take(5) if kind == "census pieces" else packs

        expected = plains(list(build()))
        sound = shutil.copytree(cache, cache.with_name("sound"))
        for how, at in [*DAMAGES, ("delete", 0)]:
            recipe = build()
            assert not during or len(recipe) == len(expected)
            files = list(cache.glob(STORED[kind]))
            assert files
            for file in files:
                file.unlink() if how == "delete" else file.write_bytes(
                    damaged(file.read_bytes(), how, at)
                )
            try:
                assert plains(list(recipe)) == expected
            except (OSError, ValueError, RuntimeError) as error:
                assert "cache" in kind and any(file.name in str(error) for file in files)
                shutil.copytree(sound, cache, dirs_exist_ok=True)
            assert plains(list(build())) == expected


def test_a_damaged_cache_is_made_again_by_the_next_run(write, tmp_path):
    def build():
        return ReadParquet(data) | Cache(tmp_path / "kept")

    data = write(500, **COLUMNS)
    len(build())
    (shard,) = tmp_path.glob("kept/*/*.arrow")
    shard.write_bytes(damaged(shard.read_bytes(), "flip", 0.5))
    with pytest.raises(ValueError, match=f"{shard.name} is damaged.*next run makes it again"):
        list(build() | Shuffle(window="all"))
    assert real(build()) == list(range(500))


def test_a_part_that_is_lost_while_others_are_written(write, tmp_path):
    def clean_up(row, kept=str(tmp_path / "kept/v3")):
        for name in os.listdir(kept):
            if not name.startswith("."):
                os.remove(f"{kept}/{name}")

    with pytest.raises(FileNotFoundError, match=r"kept/v3/\w+-0.arrow"):
        list(ReadParquet(write(3, 3)) | Map(clean_up) | Cache(tmp_path / "kept"))


def test_a_warm_length_reads_no_block_of_facts(write, monkeypatch):
    data = write(400, 300, **COLUMNS)
    expected = len(ReadParquet(data) | Shuffle() | Filter(pc.field("id") != 7) | Pack(16))
    monkeypatch.delattr("pipeline.census.files.CensusFiles.block")
    assert len(ReadParquet(data) | Shuffle(3) | Filter(pc.field("id") != 7) | Pack(16)) == expected


def test_a_census_of_many_shards_maps_none(write):
    recipe = ReadParquet(write(*[2] * 300)) | Filter(pc.field("id") > 0)
    assert len(list(recipe)) == 599
    with open("/proc/self/maps") as maps:
        assert "census" not in maps.read()


def test_permissions_are_no_change_and_a_version_is_one(write, tmp_path):
    data, log = write(4), Log(tmp_path / "calls")

    def calls(census=None, cached=None):
        len(ReadParquet(data) | Map(log) | Filter(pc.field("id") < 3, version=census))
        in_census = len(log.drain())
        len(ReadParquet(data) | Map(log) | Cache(tmp_path / "kept", version=cached))
        return in_census, len(log.drain())

    assert calls() == (4, 4)
    (data / "000.parquet").chmod(0o444)
    assert [calls(), calls(census="b"), calls(cached=2), calls("b", 2)] == [
        (0, 0),
        (4, 0),
        (0, 4),
        (0, 0),
    ]


def test_waiting_for_a_cache_is_told(write, tmp_path, caplog):
    data = write(3)
    len(ReadParquet(data) | Cache(tmp_path / "kept"))
    (listed,) = tmp_path.glob("kept/v3/*.json")
    listed.unlink()
    waiter = threading.Thread(target=len, args=(ReadParquet(data) | Cache(tmp_path / "kept"),))
    with locked(listed.with_name(f".{listed.stem}.lock")):
        waiter.start()
        while waiter.is_alive() and "Waiting for another process" not in caplog.text:
            time.sleep(0.05)
        assert waiter.is_alive()
    waiter.join()
