import importlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from pipeline import Loader
from pipeline.census.kept import KeptRows
from pipeline.data.rows import Rows
from pipeline.storage import libraries
from pipeline.storage.fingerprint import _Describer, fingerprint
from pipeline.util import jobs
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Filter,
    Map,
    Mix,
    Pack,
    ReadArrow,
    ReadParquet,
    Repeat,
    Sample,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    Tokenize,
)
from stages.files.file_set import FileSet
from stages.pack.packer import Packer
from tests.helpers import ROOT, Log, python, real

COLUMNS = {"text": lambda n: "a " * (n % 4 + 1), "key": lambda n: n % 5}


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "calls")


@pytest.fixture
def decoded(monkeypatch):
    """The columns of each piece that is decoded."""
    pieces, decode = [], FileSet.read

    def spy(*arguments):
        for piece in decode(*arguments):
            pieces.append(set(piece))
            yield piece

    monkeypatch.setattr(FileSet, "read", spy)
    return pieces


def test_a_second_run_reads_no_row(write, log, tokenizer, decoded):
    data = write(10, 10, **COLUMNS)

    def lengths(seed, world, size, epoch):
        rows = ReadParquet(data) | Shuffle(seed) | Map(log) | SplitByNode(0, world)
        rows = (
            rows | Filter(lambda row: row["id"] % 4) | Tokenize(tokenizer, add_eos=False)
        ).at_epoch(epoch)
        return (
            len(rows | Batch(size, dedup="key")),
            len(rows | Pack(size)),
            len(rows | BatchByTokens(4 * size)),
        )

    assert lengths(0, 1, 3, 0)[:2] == (5, 15)
    assert log.drain() and decoded
    decoded.clear()
    assert all(lengths(1, 3, 2, 5))
    assert log.drain() == decoded == []


def test_only_the_needed_columns_are_read(write, tokenizer, decoded):
    rows = ReadParquet(write(10, **COLUMNS)) | Tokenize(tokenizer)
    len(rows | Batch(2, dedup="key")), len(rows | Pack(4)), len(rows | Filter(pc.field("id") > 1))
    assert decoded == [{"key"}, {"text"}, {"id"}]


def test_only_new_and_changed_shards_are_scanned(write, log):
    data = write(3, 3)

    def kept():
        return len(ReadParquet(data) | Filter(lambda row: log(row) or row["id"] % 2)), log.drain()

    assert kept() == (3, [0, 1, 2, 3, 4, 5])
    pq.write_table(pa.table({"id": [7, 9]}), data / "000a.parquet")
    assert kept() == (5, [7, 9])
    before = (data / "000a.parquet").stat()
    pq.write_table(pa.table({"id": [6, 8]}), data / "000a.parquet")
    os.utime(data / "000a.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert kept() == (3, [6, 8])


@pytest.mark.parametrize("shuffle", [Map(dict), Shuffle(window=4, reshuffle=True)])
@pytest.mark.parametrize("part", [Take(4), Skip(4), Skip(2) | Take(5)])
@pytest.mark.parametrize("cached", [False, True])
def test_a_function_never_runs_on_a_row_that_is_left_out(
    write, log, tmp_path, shuffle, part, cached
):
    rows = ReadParquet(write(3, 3, 3)) | (Map(dict) if cached else shuffle) | part
    for epoch in range(1 if cached else 3):
        recipe = rows | Filter(lambda row: log(row) or True)
        recipe = (recipe | Cache(tmp_path / "kept") if cached else recipe).at_epoch(epoch)
        assert real(recipe) == real(rows.at_epoch(epoch))
        Loader(recipe).state_dict()
        assert set(log.drain()) == set(real(rows.at_epoch(epoch)))


USER_CODE = """
import functools, re, helper
LIMIT = {limit}
class Rule:
    def __call__(self, n):
        return n != {banned}
@functools.cache
def cached(n):
    return n != {cached}
def keep(row, default={default}, words=frozenset("abc"), pattern=re.compile("x")):
    import late
    n = row["id"]
    here = n < LIMIT and Rule()(n) and cached(n) and n != default
    return here and helper.fine(n) and n != late.VALUE
"""


@pytest.mark.parametrize("edit", ["limit", "banned", "cached", "default", "helper", "late"])
def test_an_edit_anywhere_in_a_users_code_is_noticed(write, tmp_path, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    data = write(10)

    def length(**values):
        values = (
            dict.fromkeys(["limit", "banned", "cached", "default", "helper", "late"], 10) | values
        )
        (tmp_path / "user_code.py").write_text(USER_CODE.format(**values))
        (tmp_path / "helper.py").write_text(f"def fine(n):\n    return n != {values['helper']}")
        (tmp_path / "late.py").write_text("from later import VALUE")
        (tmp_path / "later.py").write_text(f"VALUE = {values['late']}")
        for name in ("user_code", "helper", "late", "later"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return len(ReadParquet(data) | Filter(importlib.import_module("user_code").keep))

    assert (length(), length(**{edit: 9})) == (10, 9)


def test_fingerprints_tell_values_apart_and_are_the_same_in_every_process():
    values = [
        torch.zeros(2),
        torch.ones(2),
        torch.ones(2).bfloat16(),
        pc.field("a").isin(range(99)),
        pc.field("a").isin([*range(50), -1, *range(51, 99)]),
    ]
    assert len({fingerprint(lambda value=value: value) for value in values}) == len(values)
    code = (
        "import dataclasses, enum, numpy; from pipeline.storage.fingerprint import fingerprint\n"
        "@dataclasses.dataclass\nclass Settings:\n    words: set\n"
        "Colour, settings = enum.Enum('Colour', 'red'), Settings({'a', 'b', 'c', 'd'})\n"
        "print(fingerprint(lambda row: (row in {'x', 'y', 'z'}, settings, numpy.e, Colour.red)))"
    )
    assert (
        python("-c", code, PYTHONHASHSEED="1").stdout
        == python("-c", code, PYTHONHASHSEED="2").stdout
    )


def test_what_cannot_be_fingerprinted_stays_in_memory(write, cache, log):
    lock = threading.Lock()
    recipe = ReadParquet(write(4)) | Filter(lambda row: log(row) or lock)
    with pytest.warns(UserWarning, match="kept in memory only"):
        assert len(recipe) == len(recipe.at_epoch(1)) == 4
    assert log.drain() == [0, 1, 2, 3]
    assert not list(cache.glob("census-*/*/*"))


def test_a_cache_folder_that_cannot_be_written(write, cache):
    cache.write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="Set EVENFEED_CACHE"):
        assert real(ReadParquet(write(4)) | Filter(lambda row: row["id"] % 2)) == [1, 3]


def test_damaged_files_are_made_again(write, cache):
    data = write(4, 4)
    for content in (b"", b"garbage"):
        assert real(ReadParquet(data) | Filter(pc.field("id") > 5)) == [6, 7]
        for file in (*cache.rglob("*.facts"), *cache.rglob("*.json")):
            file.write_bytes(content)
    assert len(ReadParquet(data) | Filter(pc.field("id") > 5)) == 2


def test_workers_neither_measure_nor_map_a_row_again(write, log):
    recipe = ReadParquet(write(8)) | Map(log) | Filter(pc.field("id") < 2)
    assert real(Loader(recipe, 2)) == [0, 1]
    assert sorted(log.drain()) == list(range(8))


def fickle(row):
    return {"input_ids": [1] * random.randint(1, 9), "key": random.random()}


@pytest.mark.parametrize(
    "stage", [Pack(4), BatchByTokens(9), Batch(2, dedup="key"), Filter(pc.field("key") < 0.5)]
)
def test_a_map_that_changes_its_mind_is_an_error(write, stage):
    with pytest.raises(RuntimeError, match=r"second reading.*Map\(fickle\)"):
        list(ReadParquet(write(99)) | Map(fickle) | stage)


@pytest.mark.skipif(jobs.cores() < 2, reason="needs two cores")
def test_long_work_is_shared_with_other_processes_and_shows_progress(
    write, log, capsys, monkeypatch
):
    monkeypatch.setattr(jobs, "PATIENCE", 0.01)
    parent, path = os.getpid(), log.path

    def slow(row):
        with open(path, "a") as file:
            file.write(f"{row['id']} {os.getpid()}\n")
        while os.getpid() == parent and row["id"] == 0 and os.path.getsize(path) < 30:
            time.sleep(0.05)  # until a helper has done some rows
        return row["id"] % 2

    assert len(ReadParquet(write(5, 5, 5)) | Filter(slow)) == 7
    processes = log.drain(field=1)
    assert len(processes) == 15
    assert len(set(processes)) > 1
    assert "Census for Filter(slow): 100%" in capsys.readouterr().err


KILLABLE = """
import os, signal, sys
from stages import *
from tests.helpers import Log
log = Log(sys.argv[2])
def keep(row):
    if str(row["id"]) == os.getenv("EVENFEED_TEST_KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    log(row)
    return {{"odd": row["id"] % 2}} if "Map" in {stages!r} else True
print(len(ReadParquet(sys.argv[1]) | {stages}))
"""


@pytest.mark.parametrize("stages", ["Filter(keep)", "Map(keep) | Cache(sys.argv[1] + '-cache')"])
@pytest.mark.slow
def test_after_a_kill_it_goes_on_and_racing_does_no_harm(write, log, stages):
    data, script = write(3, 3, 3), KILLABLE.format(stages=stages)
    assert (
        python("-c", script, data, log.path, EVENFEED_TEST_KILL_AT="7", check=False).returncode
        == -signal.SIGKILL
    )
    log.drain()
    command = [sys.executable, "-c", script, data, log.path]
    racers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(3)]
    assert [racer.communicate()[0] for racer in racers] == [b"9\n"] * 3
    assert set(log.drain()) == {6, 7, 8}


def test_a_cache_computes_a_corpus_once_in_all(write, log, tokenizer, tmp_path):
    data = write(6, 6, **COLUMNS)

    def tokens():
        rows = (
            ReadParquet(data)
            | Filter(pc.field("id") != 3)
            | Map(log)
            | Tokenize(tokenizer, add_eos=False)
        )
        return rows | Cache(tmp_path / "tokens")

    for epoch in range(2):
        packs = (tokens() | Shuffle() | Pack(4)).at_epoch(epoch)
        assert sum(len(pack["input_ids"]) for pack in packs) == 26
    assert sorted(log.drain()) == [n for n in range(12) if n != 3]
    pq.write_table(pq.read_table(data / "001.parquet")[:1], data / "0.parquet")
    assert [(row["id"], row.index) for row in tokens()][:5] == [
        (6, 0),
        (0, 1),
        (1, 2),
        (2, 3),
        (4, 5),
    ]
    assert (log.drain(), tokens().meta.dropped) == ([6], 1)
    assert tokens().meta.schema.names == ["id", "text", "key", "input_ids"]


def test_a_cache_is_never_stale_and_mends_itself(write, tmp_path):
    rows, folder = ReadParquet(write(3)), tmp_path / "cached"
    for amount in (1, 2):
        added = rows | Map(lambda row, amount=amount: {"id": row["id"] + amount})
        assert real(added | Cache(folder)) == [amount, amount + 1, amount + 2]
        assert sorted(real(Mix([rows, added]) | Cache(folder))) == sorted([0, 1, 2, *real(added)])
    for file in folder.rglob("*.arrow"):
        file.write_bytes(file.read_bytes()[:-9])
    assert real(added | Cache(folder)) == [2, 3, 4]


def test_a_cache_takes_tensors_and_types_that_show_late(write, tmp_path, monkeypatch):
    monkeypatch.setattr(SIZES, "cache_block_rows", 2)
    rows = ReadParquet(write(4)) | Map(
        lambda row: {"image": torch.ones(row["id"], 2), "note": "x" if row["id"] > 2 else None}
    )
    cached = rows | Cache(tmp_path / "cached")
    found = [(row["image"].shape, row["note"]) for row in cached]
    assert found == [((0, 2), None), ((1, 2), None), ((2, 2), None), ((3, 2), "x")]


def test_a_cache_takes_integers_beside_floats_and_optional_keys(write, tmp_path, monkeypatch):
    monkeypatch.setattr(SIZES, "cache_block_rows", 1)
    rows = ReadParquet(write(2)) | Map(lambda row: {"x": 0.5, "y": "a"} if row["id"] else {"x": 0})
    assert repr(list(rows | Cache(tmp_path / "c"))) == repr(list(rows))


def install(site, source, origin=None, release="1.0"):
    """What pip leaves for a module `cleaning`."""
    info = site / "cleaning-1.0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (site / "cleaning.py").write_text(source)
    (info / "METADATA").write_text(f"Name: cleaning\nVersion: {release}\n")
    mark = libraries._record_hash(site / "cleaning.py")
    (info / "RECORD").write_text(f"cleaning.py,sha256={mark},{len(source)}\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))


@pytest.mark.parametrize("how", ["copied", "folder", "git", "index", "edited in place"])
def test_an_edit_to_installed_code_is_noticed(tmp_path, monkeypatch, how):
    site, keys = tmp_path / "site-packages", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value in (1, 22, 22):
        source = f"def clean(row):\n    return {value}\na, b = (lambda row: 1), (lambda row: 2)"
        origin = {"folder": {"dir_info": {}}, "git": {"vcs_info": {"commit_id": f"c{value}"}}}
        if how == "copied" or (how == "edited in place" and keys):
            (site / "cleaning.py").write_text(source)
        else:
            install(site, source, origin.get(how), f"1.{value}" if how == "index" else "1.0")
        sys.modules.pop("cleaning", None)
        importlib.invalidate_caches()
        libraries._release.cache_clear(), libraries._distributions.cache_clear()
        cleaning = importlib.import_module("cleaning")
        keys.append(fingerprint(cleaning.clean))
        assert fingerprint(cleaning.a) != fingerprint(cleaning.b)
    assert keys[0] != keys[1] == keys[2]


def test_a_last_file_without_a_row_group_has_a_key(tmp_path):
    for number, rows in enumerate([[{"input_ids": [1, 2]}], []]):
        table = pa.Table.from_pylist(rows, pa.schema({"input_ids": pa.list_(pa.int8())}))
        with pa.ipc.new_file(tmp_path / f"{number}.arrow", table.schema) as writer:
            writer.write_table(table)
    for pattern, packs in (("*.arrow", 2), ("1.arrow", 0)):
        assert len(ReadArrow(tmp_path / pattern) | Pack(1) | Cache(tmp_path / "kept")) == packs


def test_a_row_that_was_measured_twice_is_taken_from_the_kept_rows_once():
    kept = KeptRows()
    for positions in (np.array([0, 1, 2]), np.array([2, 3])):
        kept.add(positions, Rows.at(positions, {}), pa.array(positions + 1), most_rows=99)
    _, places, others = kept.take(np.array([2, 3, 4]))
    assert [each.tolist() for each in places] == [[0], [1]] and others.tolist() == [2]


def test_the_number_of_steps_on_many_ranks_is_kept_until_anything_changes(write, monkeypatch):
    monkeypatch.setattr(SIZES, "stored_length_ranks", 4)
    folder = write(90, input_ids=lambda n: [n] * (n % 11))

    def lengths(length=8, size=2, seed=0, epoch=0, world=4):
        packs = ReadParquet(folder) | Shuffle(seed) | SplitByNode(0, world) | Pack(length)
        with mock.patch.object(Pack, "_plan", autospec=True, side_effect=Pack._plan) as planned:
            return len((packs | Batch(size)).at_epoch(epoch)), planned.call_count

    for change in ({}, {"length": 3}, {"size": 1}, {"seed": 1}, {"epoch": 1}, {"world": 5}):
        cold = lengths(**change)
        assert cold[1] >= 4 and lengths(**change) == (cold[0], 1)


@pytest.mark.parametrize(("cores", "at_once"), [(2, 2), (6, 6)])
def test_as_many_threads_measure_as_the_rank_has_cores(write, monkeypatch, cores, at_once):
    monkeypatch.setattr(jobs, "cores", lambda: cores)
    together, threads, lengths = threading.Event(), set(), Packer.lengths

    def measure(packer, rows):
        threads.add(threading.current_thread())
        if len(threads) >= at_once:
            together.set()
        together.wait(0.2)
        return lengths(packer, rows)

    monkeypatch.setattr(Packer, "lengths", measure)
    rows = ReadParquet(write(4096, input_ids=lambda n: [n])) | Repeat()
    (census,) = (rows | Pack(8, "best_fit"))._schedule().censuses
    census.values(np.arange(4096))
    assert len(threads) == at_once


def test_a_set_of_texts_has_the_key_that_each_members_pickle_gives(monkeypatch):
    members = {"", "a", "é" * 127, "x" * 255, "y" * 256, "\ud800", 7}
    quick = fingerprint(members)
    monkeypatch.setattr(_Describer, "_member", _Describer._nested)
    assert fingerprint(members) == quick


def test_a_fact_about_a_small_column_is_taken_from_that_column_alone(write, monkeypatch, tmp_path):
    folder = write(600, 300, group=50, text=lambda n: f"{n:400}", weight=lambda n: n % 3)

    def first_batches():
        rows = ReadParquet(folder) | Shuffle(window=64) | Repeat()
        recipe = rows | Sample("weight") | Batch(4) | Take(30)
        return [batch["id"] for batch in recipe]

    with mock.patch.object(KeptRows, "add", side_effect=AssertionError):
        from_columns = first_batches()
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(SIZES, "slight_share", 0)
    assert from_columns == first_batches()
