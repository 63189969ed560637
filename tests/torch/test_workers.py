"""One reader for a rank, and what happens when its workers go wrong."""

import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow.compute as pc
import pytest
import torch

from pipeline import Loader
from pipeline.scanning.shards import Cursor
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    Collate,
    Filter,
    FromIterable,
    GlobalBatch,
    Map,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.helpers import ROOT, Log, plains, python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def picture(row):
    return {"pixels": np.full((100, 100), row["id"], np.float32)}


def test_workers_run_the_functions_and_decode_nothing(write, tmp_path):
    calls, pieces, advance = Log(tmp_path / "calls"), Log(tmp_path / "pieces"), Cursor._advance
    recipe = ReadParquet(write(90, 70, group=20)) | Shuffle(window=50) | Map(calls) | Batch(4)
    with mock.patch.object(Cursor, "_advance", lambda c: pieces({"id": 0}) or advance(c)):
        alone, decoded = plains(Loader(recipe)), pieces.drain(1)
        assert set(calls.drain(1)) == {os.getpid()}
        assert plains(Loader(recipe, 3, multiprocessing_context="fork")) == alone
    assert pieces.drain(1) == decoded != []
    processes = calls.drain(1)
    assert len(processes) == 160 and len(set(processes) - {os.getpid()}) == 3


def test_a_workers_own_options_keep_their_meaning(write):
    def start(number):
        os.environ["STARTED"] = str(number)

    def who(_):
        return {"same": os.environ["STARTED"] == str(torch.utils.data.get_worker_info().id)}

    loader = Loader(ReadParquet(write(9)) | Map(who), 2, worker_init_fn=start)
    assert [row["same"] for row in loader] == [True] * 9


@pytest.mark.parametrize(
    ("fault", "message"), [("kill", "worker .* (exited|killed)"), ("hang", "timed out")]
)
def test_a_lost_worker_is_an_error_and_the_state_resumes(write, fault, message):
    def fails(row):
        if row["id"] == 300 and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else time.sleep(600)

    recipe, seen = ReadParquet(write(600)) | Map(fails) | Batch(4) | Collate(), []
    loader = Loader(recipe, 2, timeout=3 if fault == "hang" else 0)
    with pytest.raises(RuntimeError, match=message):
        for batch in loader:
            seen += batch["id"].tolist()
    # torch raises from a signal handler, so perhaps between the loader's count and the loop's body.
    assert loader.step - len(seen) // 4 in (0, 1) and len(seen) <= 300
    resumed = Loader(recipe)
    resumed.load_state_dict(loader.state_dict())
    rest = [n for batch in resumed for n in batch["id"].tolist()]
    assert seen == [*range(len(seen))] and rest == [*range(4 * loader.step, 600)]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", signal.SIGINT), ("fork", signal.SIGKILL), ("forkserver", signal.SIGKILL)],
)
def test_no_process_or_shared_memory_outlives_a_run(write, method, ending):
    job = f"""
import signal, time, numpy
from pipeline import Loader
from stages import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
slow = Map(lambda row: time.sleep(0.002) or {{"pixels": numpy.zeros(9999)}})
rows = ReadParquet({str(write(999, x=lambda n: os.urandom(9999)))!r})
recipe = rows | Repeat() | slow | Batch(8) | Collate()
for step, _ in enumerate(Loader(recipe, 2, multiprocessing_context={method!r})):
    step == 20 and print(flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = psutil.Popen([sys.executable, "-c", job], cwd=ROOT, **pipes)
    process.stdout.readline()
    family = [process, *process.children(recursive=True)]
    assert len(family) >= 3
    process.send_signal(ending)
    process.communicate(timeout=90)  # a worker that lived on would keep the output open
    assert process.returncode == -ending
    assert [p for p in family for _ in Path("/dev/shm").glob(f"torch_{p.pid}_*")] == []


def test_rows_and_batches_go_through_a_pipe_when_shared_memory_is_full(write):
    recipe = ReadParquet(write(60, x=lambda n: bytes(30_000))) | Map(picture) | Batch(8) | Collate()
    full = RuntimeError("unable to write to file </torch_1_2_3>: No space left on device (28)")
    with mock.patch.object(torch.UntypedStorage, "_new_shared", side_effect=full) as allocate:
        assert plains(Loader(recipe, 2, multiprocessing_context="fork")) == plains(recipe)
    assert allocate.called


def test_waited_is_the_share_of_the_pass_spent_in_the_loader(write):
    clock = [0.0]

    def takes_a_second(_):
        clock[0] += 1

    loader = Loader(ReadParquet(write(4)) | Batch(1) | Collate() | Map(takes_a_second))
    assert loader.waited == 0
    with mock.patch("pipeline.torch.loader.time", perf_counter=lambda: clock[0]):
        for _ in itertools.islice(loader, 3):
            clock[0] += 3
    assert loader.waited == pytest.approx(3 / 9)


def test_an_iterable_can_use_what_worker_init_fn_has_opened():
    def connect(_):
        os.environ["CONNECTION"] = "abcdefg"

    rows = FromIterable(lambda: ({"x": x} for x in os.environ["CONNECTION"]), length=7)
    loader = Loader(rows | Batch(2), 2, worker_init_fn=connect)
    loader.seek(1)
    assert ["".join(batch["x"]) for batch in itertools.islice(loader, 3)] == ["cd", "ef", "g"]
    assert loader.epoch == 1


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.frameworks)])
def test_a_worker_can_ask_for_the_length_of_its_dataset(write, method):
    def length(_):
        from torch.utils.data import get_worker_info

        return {"steps": len(get_worker_info().dataset)}

    recipe = ReadParquet(write(9)) | Map(length) | Batch(4)
    assert next(iter(Loader(recipe, 1, multiprocessing_context=method)))["steps"] == [3] * 4


@pytest.mark.frameworks
def test_a_spawned_worker_counts_for_itself_what_the_loader_has_not(write):
    def length(_):
        from torch.utils.data import get_worker_info

        return {"steps": len(get_worker_info().dataset)}

    rows = ReadParquet(write(40)) | Shuffle() | SplitByNode(1, 2, even=False)
    recipe = rows | Filter(pc.field("id") < 20) | Batch(1) | Map(length)
    loader = Loader(recipe, 1, multiprocessing_context="spawn")
    loader.set_epoch(1)
    (steps,) = next(iter(loader))["steps"]
    assert not recipe._schedule(1).is_quick_to_count()
    assert steps == len(loader) != len(recipe)


@pytest.mark.frameworks
def test_a_source_that_cannot_be_pickled_feeds_spawned_workers():
    lock = threading.Lock()
    rows = FromIterable(lambda: ({"x": x} for x in range(3) if lock)) | Filter(pc.field("x") < 2)
    loader = Loader(rows | Map(dict) | Batch(2), 1, multiprocessing_context="spawn")
    assert next(iter(loader))["x"] == [0, 1]


def test_workers_that_read_for_themselves_know_the_length_of_a_resumed_pass():
    def length(_):
        return {"steps": len(torch.utils.data.get_worker_info().dataset)}

    def loader(world_size):
        rows = FromIterable(lambda: ({"x": x} for x in range(12))) | SplitByNode(0, world_size)
        return Loader(rows | Map(length), 1, worker_init_fn=int)

    first, second = loader(2), loader(1)
    assert next(iter(first))["steps"] == 6
    second.load_state_dict(first.state_dict())
    assert [row["steps"] for row in second] == [10] * 10


@pytest.mark.frameworks
def test_a_worker_that_ends_while_it_makes_shared_memory_leaves_none(write, tmp_path, monkeypatch):
    def die(_):
        (tmp_path / f"torch_{os.getpid()}_1_0").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("pipeline.torch.tensors._SHARED_MEMORY", str(tmp_path))
    (other := tmp_path / f"torch_{os.getpid()}_1_0").touch()
    with pytest.raises(RuntimeError, match="worker"):
        list(Loader(ReadParquet(write(9)) | Map(die), 1, multiprocessing_context="fork"))
    assert list(tmp_path.glob("torch_*")) == [other]


@pytest.mark.frameworks
def test_ctrl_c_does_not_wait_for_a_busy_worker(write):
    job = f"""
import os, signal, time, torch
from pipeline import Loader
from stages import *
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 600  # how long torch would wait for each
def busy(row):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(0.5), os.kill(os.getppid(), signal.SIGINT), time.sleep(100)
list(Loader(ReadParquet({str(write(9))!r}) | Map(busy), 1, multiprocessing_context="fork"))
"""
    assert python("-c", job, check=False, timeout=60).returncode == -signal.SIGINT


def test_a_value_that_pickle_refuses_arrives_or_is_an_error(write):
    class Note:
        pass

    rows = ReadParquet(write(3))
    assert [type(r["v"]).__name__ for r in Loader(rows | Map(lambda _: {"v": Note()}), 1)] == [
        "Note"
    ] * 3
    locks = rows | Batch(1) | Collate() | Map(lambda _: {"v": threading.Lock()})
    for loader in (
        Loader(locks, 1),
        torch.utils.data.DataLoader(locks.to_torch(), None, num_workers=1),
    ):
        with pytest.raises(TypeError, match="cannot pickle"):
            list(loader)


def test_batches_that_are_kept_do_not_use_up_the_file_descriptors(write):
    large = Map(lambda _: {f"v{n}": np.ones(2**18 + 1, np.uint8) for n in range(4)})
    loader = Loader(ReadParquet(write(100)) | large | Batch(1) | Collate(), 2, timeout=60)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * len(os.listdir("/dev/fd")) + 120, hard))
    try:
        assert [int(batch["v3"].sum()) for batch in list(loader)] == [2**18 + 1] * 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_request_keeps_its_rows_when_its_shared_memory_is_used_again(write):
    kept = []

    def keeps_the_first(rows):
        kept.append(rows["x"])
        return {"first": [kept[0][0].as_py()[0]] * len(rows)}

    rows = ReadParquet(write(40, x=lambda n: bytes([n]) * 70_000))
    recipe = rows | Batch(1) | Map(keeps_the_first, True, "arrow", remove_columns="x")
    with mock.patch.object(SIZES, "python_request_rows", 1):
        assert [batch["first"] for batch in Loader(recipe, 1)] == [[0]] * 40


def test_an_error_in_reading_comes_after_the_workers_batches(write):
    def rows():
        yield from ({"x": x} for x in range(256))
        raise OSError("gone")

    seen = []
    with pytest.raises(OSError, match="gone"):
        for batch in Loader(FromIterable(rows, 300) | Map(dict) | Batch(1), 1):
            seen += batch["x"]
    assert seen == [*range(len(seen))] != []


@pytest.mark.parametrize("slow", [Map, lambda log: Filter(lambda row: not log(row))])
def test_workers_take_the_facts_that_a_census_lacks(write, tmp_path, slow):
    log = Log(tmp_path / "log")
    rows = ReadParquet(write(3000, input_ids=lambda n: [n] * (1 + n % 5))) | Shuffle() | Repeat()
    recipe = rows | slow(log) | Pack(14) | GlobalBatch(8) | Take(30)
    updates = [plains(update) for update in Loader(recipe, 2)]
    assert os.getpid() not in log.drain(1)
    assert updates == [plains(update) for update in recipe]
    assert not multiprocessing.active_children()


def test_what_a_function_reads_in_a_worker_is_in_the_census(write, tmp_path):
    folder, least = write(600), tmp_path / "least"

    def first_row():
        kept = Filter(lambda row: row["id"] >= int(least.read_text()))
        return next(iter(Loader(ReadParquet(folder) | Repeat() | kept, 1)))["id"]

    for number in (50, 7):
        least.write_text(str(number))
        assert first_row() == number
