"""Remote files, over HTTP on loopback."""

import email.utils
import errno
import json
import os
import shutil
import threading
import time
import traceback
import urllib.parse
from unittest import mock

import aiohttp
import filelock
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from pipeline import Loader
from pipeline.storage import blocks, downloads, retry
from pipeline.storage.systems import locate
from stages import Batch, Cache, Filter, Map, ReadArrow, ReadParquet, Shuffle, SplitByNode, Take
from tests.helpers import Log, plains, real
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
    assert 0.99 * server.size < server.sent < 1.01 * server.size + 3 * 2**14  # with the tails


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
    assert server.sent < 0.1 * server.size  # the tails that hold the footers, mostly
    assert real(ReadParquet(server.glob) | SplitByNode(1, 5)) == list(range(100, 200))
    assert server.sent < 0.31 * server.size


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
def test_a_lasting_failure_names_the_file_and_is_never_skipped(
    server, monkeypatch, fault, kind, late
):
    monkeypatch.setenv("EVENFEED_OUTAGE_SECONDS", "0.2" if kind is ConnectionError else "600")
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


def test_credentials_appear_nowhere(server, cache, monkeypatch):
    monkeypatch.setenv("EVENFEED_OUTAGE_SECONDS", "0.1")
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
    for file in (*cache.glob("downloads-*/blocks/*"), *cache.glob("downloads-*/used")):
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


@pytest.mark.parametrize(
    "headers", [{"Retry-After": 77}, {"RateLimit": '"api";r=0;t=77'}, {"Retry-After": "date"}]
)
def test_a_server_that_says_when_to_come_back_is_heeded(server, caplog, headers):
    later, waits = email.utils.formatdate(time.time() + 78, usegmt=True), []
    server.headers = {name: later if value == "date" else value for name, value in headers.items()}
    server.fault = lambda *_: None if waits else 429
    stop = mock.Mock(wait=lambda seconds: waits.append(seconds))
    system, path = locate(f"{server.url}/000.parquet")
    assert system.info(path, stop).size
    assert len(waits) == 1 and 70 < waits[0] <= 78
    assert "000.parquet cannot be reached" in caplog.text and "Trying again" in caplog.text


@pytest.mark.parametrize("gigabytes", ["20", "0"])
def test_a_server_without_ranges_is_read_once(server, monkeypatch, gigabytes):
    monkeypatch.setenv("EVENFEED_DOWNLOADS_GB", gigabytes)
    server.fault = lambda *_: "no ranges"
    assert plains(shuffled(server.glob)) == plains(shuffled(server.folder))
    assert server.sent == server.size


def test_a_url_reaches_the_server_as_given(server):
    (server.folder / "000.parquet").rename(server.folder / "a b.parquet")
    query = "?Policy=%7E~%2Fa+b%3D&x=[1]::*&Signature=c/"
    for name in ("a%20b", "a b"):
        assert len(list(ReadParquet(f"{server.url}/{name}.parquet{query}"))) == 200
    assert set(server.seen) == {f"/a%20b.parquet{query}"}


def test_a_newly_signed_url_costs_nothing(server, tmp_path):
    log = Log(tmp_path / "calls")
    for signature in "ab":
        sent = server.sent
        rows = ReadParquet(f"{server.url}/000.parquet?X-Amz-Signature={signature}")
        assert len(list(rows | Map(log) | Filter(pc.field("id") < 9) | Cache(tmp_path / "c"))) == 9
        assert bool(log.drain()) == (server.sent > sent) == (signature == "a")


def test_a_download_waits_for_no_other(cache):
    kept, release, started = downloads.Downloads(), threading.Event(), threading.Event()
    slow = threading.Thread(
        target=kept.get, args=("slow", 1, lambda: started.set() or release.wait(60) * b"x")
    )
    slow.start()
    started.wait()
    with filelock.FileLock(cache / "downloads-v1/evicting"):
        assert all(kept.get(f"key{n}", 1, lambda: b"y") == b"y" for n in range(2000))
    assert slow.is_alive()
    release.set()
    slow.join()


def test_the_hub_is_pinned_to_a_commit_and_read_sparingly(server, write):
    old, new = "a" * 40, "b" * 40
    folders, head = {old: server.folder, new: write(7, 7, 7)}, [old]
    server.folder = server.folder.parent

    def api(target):
        path = urllib.parse.urlsplit(target).path
        commit = next((each for each in folders if each in path), head[0])
        if "/resolve/" in path:
            return f"{folders[commit].name}/{path.rpartition('/')[2]}"
        if "/tree/" not in path:
            return {"id": "owner/name", "sha": commit}
        if not path.endswith("/data"):
            return [{"type": "directory", "path": "data", "oid": "0"}]
        return [
            {
                "type": "file",
                "path": f"data/{f.name}",
                "size": f.stat().st_size,
                "oid": commit + f.name,
            }
            for f in sorted(folders[commit].iterdir())
        ]

    server.api, options = api, {"endpoint": server.url, "token": False}
    recipe = shuffled("hf://datasets/owner/name/data/*.parquet", storage_options=options)
    assert len(recipe) == 20
    head[0] = new
    assert plains(recipe) == plains(shuffled(folders[old]))
    assert server.sent <= 1.2 * server.size
    assert sum("/api/" in target for target in server.seen) <= 6
    assert real(ReadParquet("hf://datasets/owner/name/data", storage_options=options)) == [
        *range(21)
    ]


def test_google_in_forked_workers_and_with_new_metadata(server, monkeypatch, tmp_path):
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    edits, log = [0], Log(tmp_path / "calls")

    def api(target):
        name = (
            urllib.parse.unquote(urllib.parse.urlsplit(target).path).rpartition("/o")[2].strip("/")
        )
        objects = {
            f.name: {
                "name": f.name,
                "bucket": "b",
                "size": f.stat().st_size,
                "generation": "1",
                "etag": f"e{edits}",
            }
            for f in server.folder.iterdir()
        }
        if "alt=media" in target:
            return name
        return objects[name] if name else {"kind": "storage#objects", "items": [*objects.values()]}

    server.api, options = api, {"endpoint_url": server.url, "token": "anon", "project": "p"}
    recipe = shuffled("gs://b/*.parquet", storage_options=options)
    forked = DataLoader(
        recipe.to_torch(), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert plains(forked) == plains(shuffled(server.folder))
    for edits[0] in (1, 2):
        len(
            ReadParquet("gs://b/*.parquet", storage_options=options)
            | Map(log)
            | Filter(pc.field("id") < 9)
        )
    assert len(log.drain()) == 500


def test_a_footer_takes_one_request_beside_that_for_the_size(server):
    assert len(ReadParquet([f"{server.url}/{n:03}.parquet" for n in range(3)])) == 500
    assert server.requests == 2 * 3


@pytest.mark.parametrize("lazy", [False, True])
def test_a_new_machine_finds_the_footers_in_a_shared_cache(server, monkeypatch, tmp_path, lazy):
    monkeypatch.setenv("EVENFEED_CACHE", f"memory://{tmp_path.name}")
    for machine in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        before = server.sent
        assert len(ReadParquet(server.glob, lazy=lazy)) == 500
    assert server.sent == before > 0
