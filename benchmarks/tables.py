"""A wide table of floats, shuffled into large batches: CPU time against a hand-written loop."""

import functools
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, headline, isolated, medians, show, versus, warm_up_pyarrow

from pipeline import Loader
from stages import Batch, Collate, Map, ReadParquet, Shuffle

NAMES = [f"x{number}" for number in range(200)]
ROWS, SIZE, WINDOW = 2**19, 8192, 65_536
warm_up_pyarrow()


def _cpu_time(batches: Iterable[dict[str, Any]]) -> Result:
    began = time.process_time()
    values = sum(tensor.numel() for batch in batches for tensor in batch.values())
    assert values == ROWS * len(NAMES)
    return {"seconds": time.process_time() - began}


def _stack(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"features": np.stack([columns[name] for name in NAMES], axis=1)}


def ours(folder: str, stacked: bool, is_shuffled: bool = True) -> Result:
    """A tensor for each column, or one for all."""
    rows = ReadParquet(folder) | Shuffle(window=WINDOW) if is_shuffled else ReadParquet(folder)
    if stacked:
        rows |= Map(_stack, batched=True, format="numpy", remove_columns=NAMES)
    return _cpu_time(
        Loader(rows | Batch(SIZE) | Collate(columns=["features"] if stacked else None))
    )


def by_hand(folder: str, stacked: bool) -> Result:
    """The same from a loop that shuffles one file at a time. A file is as large as a window."""

    def batches() -> Iterator[dict[str, Any]]:
        random = np.random.default_rng(0)
        for path in sorted(Path(folder).iterdir()):
            table = pq.ParquetFile(path).read(use_threads=False).combine_chunks()
            for rows in random.permutation(len(table)).reshape(-1, SIZE):
                batch = table.take(rows)
                columns = {name: np.array(batch[name]) for name in NAMES}
                columns = _stack(columns) if stacked else columns
                yield {name: torch.from_numpy(values) for name, values in columns.items()}

    return _cpu_time(batches())


def measures(root: Path, rounds: int) -> Iterator[list[str]]:
    """Each ratio beside its target."""
    values = np.random.default_rng(0).random((len(NAMES), ROWS), np.float32)
    data.write(pa.table(list(values), NAMES), root, ROWS // WINDOW, SIZE)
    for label, stacked in (("as columns", False), ("stacked by a `Map`", True)):
        runs = {
            f.__name__: functools.partial(isolated, f, str(root), stacked) for f in (ours, by_hand)
        }
        mine, theirs = (result["seconds"] for result in medians(runs, rounds).values())
        label = f"CPU time {label} ({mine:.2f} s), over a pyarrow loop"
        yield [label, *versus(mine / theirs, 1.4, at_most=True)]
        if not stacked:
            headline("200 float columns, by CPU time", "a pyarrow loop", theirs / mine)
            in_order = isolated(ours, str(root), False, False)["seconds"]
            yield ["The same without `Shuffle`", f"{in_order / theirs:.2f}x"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = int(sys.argv[1]) if sys.argv[1:] else 3
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder), rounds))
