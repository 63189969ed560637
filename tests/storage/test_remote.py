"""Remote files, over HTTP on loopback."""

import errno
import json
import os
import shutil
import threading
import traceback

import aiohttp
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from pipeline import Loader
from pipeline.storage import blocks, downloads, retry
from stages import Batch, Filter, ReadArrow, ReadParquet, Shuffle, SplitByNode, Take
from tests.helpers import plains, real
from tests.storage.server import Server


@pytest.fixture
def server(write, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 30_000)
    blob = lambda n: np.random.default_rng(n).bytes(1000)  # noqa: E731
    with Server(write(200, 200, 100, group=50, blob=blob)) as server:
        server.size = sum(file.stat().st_size for file in server.folder.iterdir())
        server.glob = f"{server.url}/*.parquet"
        yield server


def shuffled(paths, **options):
    return ReadParquet(paths, **options) | Shuffle(window=128) | Batch(25)


def cached_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("downloads-*/blocks/*"))


def test_two_epochs_with_two_workers_download_the_data_once(server):
    loader, local = Loader(shuffled(server.glob), 2), shuffled(server.folder)
    assert [plains(loader), plains(loader)] == [plains(local), plains(local.at_epoch(1))]
    assert 0.99 * server.size < server.sent < 1.01 * server.size


def test_a_second_start_fetches_no_footer(server, monkeypatch):
    monkeypatch.setenv("EVENFEED_DOWNLOADS_GB", "0")
    assert len(ReadParquet(server.glob)) == 500
    before = server.sent
    assert len(ReadParquet(server.glob)) == 500
    assert server.sent == before > 0
    assert len(ReadParquet(f"{server.url}/")) == 500


def test_footers_are_fetched_at_the_same_time(server):
    together = threading.Barrier(3, timeout=30)

    def wait_for_the_others(method, path):
        if method == "GET" and path != "/":
            together.wait()

    server.fault = wait_for_the_others
    assert len(ReadParquet(server.glob)) == 500
    assert not together.broken


def test_only_the_needed_columns_and_row_groups_are_fetched(server):
    assert real(ReadParquet(server.glob, ["id"])) == list(range(500))
    assert server.sent < 0.06 * server.size  # the footers, mostly
    assert real(ReadParquet(server.glob) | SplitByNode(1, 5)) == list(range(100, 200))
    assert server.sent < 0.26 * server.size


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_files(server, kind):
    table = pq.read_table(server.folder)
    with getattr(pa.ipc, f"new_{kind}")(server.folder / "all.arrow", table.schema) as writer:
        writer.write_table(table)
    rows = ReadArrow(f"{server.url}/all.arrow") | Shuffle(window=99)
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()


@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "cut", "hang", "no ranges"])
def test_passing_faults_change_nothing(server, fault):
    seen = []

    def first_ones_fail(method, path):
        seen.append(path)
        return (
            fault
            if seen.count(path) in ((1, 9) if fault == "hang" else (1, 2, 3, 6, 7, 13, 20, 21))
            else None
        )

    server.fault = first_ones_fail
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(total=1)}}
    recipe = shuffled(server.glob, on_bad_file="skip", storage_options=options)
    assert plains(recipe) == plains(shuffled(server.folder))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (503, ConnectionError),
        ("reset", ConnectionError),
        (400, OSError),
        (403, PermissionError),
        (404, FileNotFoundError),
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_a_lasting_failure_names_the_file_and_is_never_skipped(server, fault, kind, late):
    recipe = ReadParquet([f"{server.url}/00{n}.parquet" for n in range(3)], on_bad_file="skip")
    assert not late or len(recipe) == 500
    server.fault = lambda method, path: fault if "001" in path else None
    with pytest.raises(kind, match=r"001.parquet"):
        list(recipe)


def test_a_file_that_changes_during_a_run_is_an_error(server):
    recipe = ReadParquet(server.glob)
    assert len(recipe) == 500
    pq.write_table(
        pq.read_table(server.folder / "000.parquet")[:150], server.folder / "001.parquet"
    )
    with pytest.raises(RuntimeError, match=r"001.parquet has changed"):
        list(recipe)
    assert len(list(ReadParquet(server.glob))) == 450


def test_credentials_appear_nowhere(server, cache):
    url = server.url.replace("//", "//me:SECRET@") + "/000.parquet?Signature=SECRET"
    source = ReadParquet([url], storage_options={"headers": {"X-Token": "SECRET"}})
    recipe = source | Filter(pc.field("id") < 9)
    assert real(recipe) == list(range(9))
    texts = [
        repr(source),
        repr(recipe),
        recipe.explain(),
        recipe._repr_html_(),
        json.dumps(Loader(recipe).state_dict()),
    ]
    for server.fault in (lambda *_: 403, lambda *_: 404, lambda *_: 500):
        with pytest.raises(OSError, match=r"000.parquet") as caught:
            len(ReadParquet(url))
        texts += traceback.format_exception(caught.value, limit=0)
    texts += [f"{file} {file.is_file() and file.read_bytes()}" for file in cache.rglob("*")]
    assert [text for text in texts if "SECRET" in text] == []


def test_the_disk_cache_keeps_its_limit(server, cache, monkeypatch):
    monkeypatch.setenv("EVENFEED_DOWNLOADS_GB", "0.0002")
    assert sorted(real(Loader(shuffled(server.glob), 2))) == list(range(500))
    assert 50_000 < cached_bytes(cache) <= 200_000


def test_the_disk_cache_survives_torn_files_and_a_full_disk(server, cache, monkeypatch):
    expected = plains(shuffled(server.glob))
    for file in (*cache.glob("downloads-*/blocks/*"), *cache.glob("downloads-*/bytes")):
        os.truncate(file, file.stat().st_size // 2)
    assert plains(shuffled(server.glob)) == expected

    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    for file in cache.glob("downloads-*/blocks/*"):
        file.unlink()
    monkeypatch.setattr(downloads, "_save", full)
    assert plains(shuffled(server.glob)) == expected
    assert cached_bytes(cache) == 0


def test_leaving_a_loop_does_not_wait_for_a_server_that_hangs(server):
    pq.write_table(pa.table({"id": range(500)}), server.folder / "small-groups", row_group_size=2)
    recipe = ReadParquet(f"{server.url}/small-groups") | Shuffle(window=1) | Batch(1)
    hung = threading.Event()
    assert len(recipe) == 500
    assert len(list(recipe | Take(40))) == 40  # now on disk
    server.fault = lambda *_: hung.set() or "hang"
    batches = iter(recipe)
    for _ in range(3):
        next(batches)
    assert hung.wait(30)  # for rows further on
    batches.close()
    names = [thread.name for thread in threading.enumerate()]
    assert "evenfeed-fetch" in names  # still waiting, but it holds nothing up
    assert not any("evenfeed-stream" in name for name in names)


def test_other_file_systems(server, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", server.folder.parent, server.folder.name)
    fsspec.filesystem("memory").put(str(server.folder), f"memory://{tmp_path.name}", recursive=True)
    for url in (f"memory://{tmp_path.name}", f"zip://{server.folder.name}/*.parquet::{archive}"):
        assert plains(shuffled(url)) == plains(shuffled(server.folder))
