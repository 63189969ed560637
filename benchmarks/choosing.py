"""`Sample`, `Neighbours` and `Lookup` against their usual substitutes."""

import collections
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import contenders
import data
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, isolated, medians, show, timed, versus

from pipeline import Loader
from stages import (
    Batch,
    Collate,
    Lookup,
    Neighbours,
    ReadParquet,
    Sample,
    Shuffle,
    Take,
)

SIZE, ACTIONS, PASSAGES, NEGATIVES = 64, 16, 5_000_000, 8


def tokens(folder: str, is_sampled: bool) -> Result:
    """The token job. The census of the weights is on the clock."""
    rows = ReadParquet(f"{folder}/weighted") | Shuffle()
    recipe = (rows | Sample("weight") if is_sampled else rows) | Batch(SIZE)
    return timed(
        lambda: contenders.sizes(
            Loader(recipe | Collate(512, columns=["input_ids", "attention_mask"]))
        )
    )


def ours_actions(folder: str) -> Result:
    """Shuffled rows with their next actions."""
    rows = ReadParquet(f"{folder}/steps") | Neighbours({"action": range(ACTIONS)}, within="episode")
    recipe = rows | Shuffle() | Batch(SIZE) | Collate()
    return timed(lambda: (len(batch["action"]) for batch in Loader(recipe)))


def indexed_actions(folder: str) -> Result:
    """The same from a map-style data set that indexes a `datasets` table."""
    import datasets

    table = datasets.Dataset(pq.read_table(f"{folder}/steps")).with_format("numpy")

    class Chunks(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(table)

        def __getitem__(self, row: int) -> dict[str, np.ndarray]:
            rows = table[row : row + ACTIONS]
            last = np.count_nonzero(rows["episode"] == rows["episode"][0]) - 1
            wanted = np.arange(ACTIONS)
            return {"action": rows["action"][wanted.clip(max=last)], "is_pad": wanted > last}

    loader = torch.utils.data.DataLoader(Chunks(), SIZE, shuffle=True)
    return timed(lambda: (len(batch["action"]) for batch in loader))


def ours_passages(folder: str) -> Result:
    """Rows with the texts of their passages. The table is copied beforehand."""
    table = ReadParquet(f"{folder}/passages")
    lookup = Lookup(table, {"ids": "texts"}, key="id", value="text")
    recipe = ReadParquet(f"{folder}/queries") | lookup | Batch(SIZE)
    len(recipe)
    return timed(lambda: (len(batch["texts"]) for batch in Loader(recipe)))


def indexed_passages(folder: str) -> Result:
    """The same by indexing a `datasets` table, whose keys are its row numbers, for each batch."""
    import datasets

    table = datasets.Dataset.from_parquet(f"{folder}/passages/*").select_columns("text")
    ids = np.stack(pq.read_table(f"{folder}/queries")["ids"].to_numpy()).reshape(
        -1, SIZE * NEGATIVES
    )
    return timed(lambda: (len(table[each.tolist()]["text"]) // NEGATIVES for each in ids))


def sampled_pass(folder: str, times: int) -> Result:
    """One pass of the token job with `Sample`, over so many times the files."""
    files = sorted(map(str, Path(folder, "weighted").iterdir())) * times
    recipe = ReadParquet(files) | Shuffle() | Sample("weight") | Batch(SIZE)
    return {
        "batches": sum(
            1 for _ in Loader(recipe | Collate(512, columns=["input_ids", "attention_mask"]))
        )
    }


def lookup_memory(folder: str) -> Result:
    """The memory that is no mapped file, after 2,000 batches with a `Lookup` and without it."""
    rows, process = ReadParquet(f"{folder}/queries"), psutil.Process()
    table = ReadParquet(f"{folder}/passages")
    lookup, found = Lookup(table, {"ids": "texts"}, key="id", value="text"), {}
    for name, recipe in {"without": rows, "with": rows | lookup}.items():
        collections.deque(Loader(recipe | Batch(SIZE) | Take(2000)), 0)
        found[name] = process.memory_info().rss - process.memory_info().shared
    return found


def _memory(folder: str) -> Iterator[list[str]]:
    small, large = (isolated(sampled_pass, folder, n, memory=True)["memory"] for n in (1, 10))
    yield ["Memory with `Sample` at ten times the rows", *versus(large / small, 1.2, at_most=True)]
    for _ in range(2):  # the first run copies the table
        found = isolated(lookup_memory, folder, EVENFEED_CACHE=f"{folder}/cache")
    share = (found["with"] - found["without"]) / pq.read_table(f"{folder}/passages").nbytes
    yield ["Private memory of `Lookup`, over its table", *versus(share, 0.1, at_most=True)]


def _write(root: Path) -> None:
    random, table = np.random.default_rng(0), pq.read_table(data.files("tokens"))
    data.write(
        table.append_column("weight", [random.uniform(0.5, 1.5, len(table))]), root / "weighted"
    )
    actions = pa.FixedSizeListArray.from_arrays(random.random(7 * 10**6, np.float32), 7)
    data.write(pa.table({"action": actions, "episode": np.arange(10**6) // 400}), root / "steps")
    texts = pa.array([f"passage {n} " * 12 for n in range(1000)]).take(np.arange(PASSAGES) % 1000)
    data.write(pa.table({"id": np.arange(PASSAGES), "text": texts}), root / "passages", 8, 10**4)
    ids = pa.FixedSizeListArray.from_arrays(random.integers(PASSAGES, size=2**21), NEGATIVES)
    data.write(pa.table({"ids": ids}), root / "queries")


PAIRS = {
    "The token job with `Sample`, over without": (0.8, (tokens, True), (tokens, False)),
    "`Neighbours`, over indexing a table": (5, (ours_actions,), (indexed_actions,)),
    "`Lookup`, over indexing a table": (3, (ours_passages,), (indexed_passages,)),
}


def main(rounds: int = 3) -> None:
    """Print each ratio beside its target."""
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder))
        for label, (target, *both) in PAIRS.items():
            runs = {str(c): functools.partial(isolated, c[0], folder, *c[1:]) for c in both}
            ours, theirs = medians(runs, rounds).values()
            lines.append([label, *versus(ours["rate"] / theirs["rate"], target)])
        lines += _memory(folder)
    show(["Measure", "Result", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
