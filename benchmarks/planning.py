"""Planning, packing and resuming, against their targets."""

import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import data
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Result, isolated, medians, show, timed, versus, warm_up_pyarrow

from stages import Batch, Collate, Filter, FromDataset, Pack, ReadParquet, Shuffle

PLANS = {
    "dedup, names as keys": lambda: Batch(64, dedup="name"),
    "dedup, two columns": lambda: Batch(64, dedup=["anchor", "positive"]),
    "filter": lambda: Filter(pc.field("name") > 2),
    "concat packing": lambda: Pack(2048),
}


def write_facts(folder: Path, millions: int) -> None:
    """Rows with the benchmark's names as keys, two keys that are rarely shared, and short lists."""
    names = (
        pq.read_table(data.files("named"), columns=["name"])["name"]
        .combine_chunks()
        .dictionary_encode()
        .indices
    )
    random, rows = np.random.default_rng(0), millions * 10**6
    offsets = np.append(0, random.integers(1, 8, rows).cumsum())
    table = {
        "name": np.resize(names.to_numpy(), rows),
        "anchor": random.integers(0, rows, rows),
        "positive": random.integers(0, rows, rows),
        "input_ids": pa.ListArray.from_arrays(
            offsets.astype(np.int32), np.zeros(offsets[-1], np.int8)
        ),
    }
    data.write(pa.table(table), folder, count=4 * millions, group_rows=50_000)


def plan_epoch(folder: str, name: str, one_core: bool) -> Result:
    """The time that `len` takes in a new process."""
    warm_up_pyarrow()
    if one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    began = time.perf_counter()
    len(ReadParquet(folder) | Shuffle() | PLANS[name]())
    return {"seconds": time.perf_counter() - began}


def in_memory() -> Any:
    """The benchmark's tokens as a dataset, which is what trl packs."""
    import datasets

    return datasets.Dataset(pq.read_table(data.files("tokens")))


def evenfeed_pack() -> Result:
    """Documents per second into collated batches of packs, census included."""
    recipe = FromDataset(in_memory()) | Pack(2048, "best_fit") | Batch(8) | Collate()
    result = timed(lambda: (len(batch.index) for batch in recipe), least_seconds=0)
    notes, documents = (
        recipe.explain().data["stages"][1]["notes"],
        len(ReadParquet(data.files("tokens"))),
    )
    return {
        "rate": result["rate"] * documents / result["rows"],
        "fill": 100 * notes["tokens kept"] / (2048 * result["rows"]),
    }


def trl_pack() -> Result:
    """Documents per second into a dataset of packs."""
    from trl import pack_dataset

    documents = in_memory()
    began = time.perf_counter()
    packs = pack_dataset(documents, 2048, "bfd")
    seconds = time.perf_counter() - began
    tokens = pc.sum(pc.list_value_length(packs.data["input_ids"])).as_py()
    return {"rate": len(documents) / seconds, "fill": 100 * tokens / (2048 * len(packs))}


def resume_ratio() -> Result:
    """The time to the first batch at 90% of an epoch, over that at its start."""
    from pipeline import Loader

    def recipe() -> Any:
        return ReadParquet(data.files("tokens")) | Shuffle() | Batch(64) | Collate(512)

    def first_batch(state: dict[str, Any]) -> float:
        began, loader = time.perf_counter(), Loader(recipe())
        loader.load_state_dict(state)
        for _ in loader:
            return time.perf_counter() - began
        raise AssertionError("no batch")

    loader = Loader(recipe())
    start = loader.state_dict()
    for _ in zip(range(len(loader) * 9 // 10), loader, strict=False):
        pass
    late = loader.state_dict()
    return {"ratio": statistics.median(first_batch(late) / first_batch(start) for _ in range(15))}


def main() -> None:
    """Print each measurement beside its target."""
    rows = []
    packed = medians(
        {f.__name__: functools.partial(isolated, f) for f in (evenfeed_pack, trl_pack)}, 3
    )
    ours, theirs = packed.values()
    rows.append([f"`best_fit` fill (trl: {theirs['fill']:.2f}%)", *versus(ours["fill"], 99.4, "%")])
    rates = f"{ours['rate']:,.0f} against {theirs['rate']:,.0f} documents/s"
    rows.append([f"`best_fit` over trl: {rates}", *versus(ours["rate"] / theirs["rate"], 2)])
    rows.append(
        [
            "First batch at 90% of an epoch, over step 0",
            *versus(isolated(resume_ratio)["ratio"], 1.5, at_most=True),
        ]
    )
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(millions)) for millions in (1, 10)]
        for folder in folders:
            write_facts(folder, int(folder.name))
        for name in PLANS:
            plan = functools.partial(isolated, plan_epoch, EVENFEED_CACHE=root)
            for folder in folders:
                plan(str(folder), name, False)  # takes the census
            runs = {
                folder.name: functools.partial(plan, str(folder), name, True) for folder in folders
            }
            small, large = (result["seconds"] for result in medians(runs, 3).values())
            rows.append([f"Planning {name}, 10 million rows", *versus(10 / large, 2, " M rows/s")])
            rows.append(
                ["The same, time over that for 1 million", *versus(large / small, 12, at_most=True)]
            )
    show(["Measure", "Result", "Target", "Met"], rows)


if __name__ == "__main__":
    main()
