"""A real S3 server on loopback: `rclone serve s3`."""

import concurrent.futures
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import fsspec
import pytest

from pipeline import Loader
from stages import Batch, Cache, Filter, Map, ReadParquet, Shuffle, SplitByNode
from tests.helpers import Log, plains, real
from tests.stages import test_delta

RCLONE = os.environ.get("EVENFEED_TEST_RCLONE") or shutil.which("rclone")
pytestmark = pytest.mark.skipif(
    not RCLONE and not os.environ.get("EVENFEED_TEST_REQUIRE_S3"), reason="needs rclone"
)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root = tmp_path_factory.mktemp("s3")
    (root / "bucket").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--addr=127.0.0.1:{port}", "--auth-key=dummy-key,dummy-secret", "--config=/dev/null"]
    with subprocess.Popen(
        [RCLONE, "serve", "s3", root, *flags], stderr=subprocess.DEVNULL
    ) as server:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        client = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
        yield {"key": "dummy-key", "secret": "dummy-secret", "client_kwargs": client}
        server.terminate()


@pytest.fixture
def bucket(options, write, request):
    """The same shards in a local folder and under a prefix."""
    local, url = write(30, 20, group=7), f"s3://bucket/{re.sub(r'[^a-z]', '', request.node.name)}"
    s3 = fsspec.filesystem("s3", **options)
    for number, name in enumerate(["lang=en/a b.parquet", "lang=fr/é[1].parquet"]):
        s3.put_file(str(local / f"00{number}.parquet"), f"{url}/{name}")
    s3.pipe(f"{url}/_SUCCESS", b"")
    return local, url


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_bucket_reads_and_resumes_like_a_folder(bucket, options, method):
    url = bucket[1]
    here, there = (
        ReadParquet(p, ["id"], storage_options=options) | Shuffle(window=9) | Batch(4)
        for p in bucket
    )
    loader, moved = Loader(here), Loader(there, 2, multiprocessing_context=method)
    next(iter(loader))
    moved.load_state_dict(loader.state_dict())
    assert plains(moved) == plains(here)[1:]
    assert (
        real(ReadParquet(f"{url}/*/*.parquet", storage_options=options), "lang")
        == ["en"] * 30 + ["fr"] * 20
    )


def test_a_cluster_builds_its_cache_and_census_once(bucket, options, tmp_path, monkeypatch):
    log, url = Log(tmp_path / "calls"), bucket[1]
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("EVENFEED_CACHE", f"{url}-census")
    for machine, calls in (("first", 100), ("second", 0)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        cached = (
            ReadParquet(url, storage_options=options)
            | Map(log)
            | Cache(f"{url}-cache", storage_options=options)
        )
        recipe = cached | Filter(lambda row: log(row) or row["id"] % 10 == 0)
        assert (len(recipe), len(log.drain())) == (5, calls)
        assert real(recipe) == log.drain() == [0, 10, 20, 30, 40]


def test_failures_name_the_place_and_not_the_key(bucket, options):
    url = bucket[1]
    with pytest.raises(FileNotFoundError, match=f"{url}/none"):
        len(ReadParquet(f"{url}/none", storage_options=options))
    with pytest.raises(PermissionError, match=url) as caught:
        len(ReadParquet(url, storage_options={**options, "secret": "wrong-secret"}))
    assert "wrong-secret" not in str(caught.value)
    recipe = ReadParquet(url, storage_options=options)
    assert len(recipe) == 50
    fsspec.filesystem("s3", **options).put_file(
        str(bucket[0] / "000.parquet"), f"{url}/lang=fr/é[1].parquet"
    )
    with pytest.raises(RuntimeError, match="has changed"):
        list(recipe)


def test_rows_are_written_to_a_bucket_by_two_jobs_at_once(options, write):
    recipe, url = (
        ReadParquet(write(1500, 900)) | Map(lambda row: {"x": -row["id"]}),
        "s3://bucket/written",
    )
    assert (recipe | SplitByNode(0, 3)).write(url, storage_options=options) == (1024, 0)
    with pytest.raises(ValueError, match="2 of its 3 parts are missing"):
        len(ReadParquet(url, storage_options=options))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(recipe.write, url, storage_options=options) for _ in range(2)]
        assert [sum(job.result()) for job in jobs] == [2400, 2400]
    assert list(ReadParquet(url, storage_options=options)) == list(recipe)


def test_a_delta_table_in_a_bucket_has_the_rows_of_each_version(options, tmp_path):
    s3, folder = fsspec.filesystem("s3", **options), tmp_path / "table"
    for number, change in enumerate(test_delta.HISTORY):
        change(folder)
        for file in filter(Path.is_file, folder.rglob("*")):
            s3.pipe_file(f"bucket/delta{number}/{file.relative_to(folder)}", file.read_bytes())
        rows = ReadParquet(f"s3://bucket/delta{number}", storage_options=options)
        assert test_delta.by_id(rows) == test_delta.expected(folder)
    with pytest.raises(FileNotFoundError, match="has been vacuumed"):
        len(ReadParquet(f"s3://bucket/delta{number}", storage_options=options, table_version=0))
