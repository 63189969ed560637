"""A user's Python in a recipe: what wraps it, what hashes it, and whether workers take it."""

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, isolated, medians, show, versus, warm_up_pyarrow

from pipeline import Loader
from stages import Batch, Collate, Filter, Map, Pack, ReadParquet, Repeat, Shuffle

ROWS, SIZE, MEMBERS = 2**20, 256, 2_000_000
warm_up_pyarrow()


def _total(row: dict[str, Any]) -> dict[str, Any]:
    return {"z": row["x"] + row["y"]}


def _cpu_time(batches: Any) -> Result:
    began = time.process_time()
    assert sum(len(batch["z"]) for batch in batches) == ROWS
    return {"seconds": time.process_time() - began}


def trivial_map(folder: str) -> Result:
    """A function that costs next to nothing, on rows of two numbers."""
    return _cpu_time(Loader(ReadParquet(folder) | Map(_total) | Batch(SIZE) | Collate()))


def plain_loop(folder: str) -> Result:
    """The same batches from a loop on `to_pylist`."""

    def batches() -> Iterator[dict[str, Any]]:
        for path in sorted(Path(folder).iterdir()):
            for piece in pq.ParquetFile(path).iter_batches(SIZE, use_threads=False):
                rows = [row | _total(row) for row in piece.to_pylist()]
                columns = {name: np.array([row[name] for row in rows]) for name in "xyz"}
                yield {name: torch.from_numpy(values) for name, values in columns.items()}

    return _cpu_time(batches())


def _slow(log: str, row: dict[str, Any]) -> None:
    """It computes for a millisecond, and notes whether a worker ran it."""
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        pass
    with open(log, "a") as file:
        file.write("w" if torch.utils.data.get_worker_info() else "-")


def slow_map(workers: int) -> Result:
    """Packs a second with no census, and the share of the function's calls that workers made."""
    log = Path(os.environ["EVENFEED_CACHE"], "calls")
    rows = ReadParquet(data.files("tokens")) | Shuffle() | Repeat()
    recipe = rows | Map(functools.partial(_slow, str(log))) | Pack(2048) | Batch(8) | Collate()
    began = time.perf_counter()
    steps = sum(1 for _ in itertools.islice(Loader(recipe, workers), 200))
    rate, calls = steps / (time.perf_counter() - began), log.read_text()
    return {"rate": rate, "in workers": calls.count("w") / len(calls)}


def large_set() -> Result:
    """The time to build a set of texts, and then to step 1 after a `Filter` that holds it."""
    began = time.perf_counter()
    banned = {f"https://example.org/page/{number}" for number in range(MEMBERS)}
    built = time.perf_counter()
    allowed = Filter(lambda row: row["name"] not in banned)
    next(iter(Loader(ReadParquet(data.files("named")) | allowed | Batch(SIZE))))
    return {"building": built - began, "step": time.perf_counter() - built}


def _medians(*calls: tuple[Any, ...]) -> list[Result]:
    return list(medians({str(c): functools.partial(isolated, *c) for c in calls}, 3).values())


def measures(folder: str) -> Iterator[list[str]]:
    """Each measurement beside its target."""
    data.write(pa.table({"x": np.arange(ROWS), "y": np.arange(ROWS) / 2}), Path(folder), 8, 2**16)
    ours, loop = _medians((trivial_map, folder), (plain_loop, folder))
    ratio = ours["seconds"] / loop["seconds"]
    yield ["CPU time of a trivial `Map`, over a plain loop", *versus(ratio, 2.5, at_most=True)]
    two, none = _medians((slow_map, 2), (slow_map, 0))
    yield ["Calls of a slow `Map` before `Pack` in workers", *versus(two["in workers"], 0.9, "")]
    yield ["Its rate on 2 workers, over none", *versus(two["rate"] / none["rate"], 1.6)]
    (found,) = _medians((large_set,))
    label = f"Step 1 with a set of 2 million texts ({found['step']:.1f} s), over building it"
    yield [label, *versus(found["step"] / found["building"], 3, at_most=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        show(["Measure", "Result", "Target", "Met"], measures(root))
