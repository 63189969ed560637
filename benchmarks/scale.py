"""Memory, many shards, many ranks, and how much is decoded for nothing."""

import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Result, isolated, show, versus
from simulated import Simulated

from pipeline.planning.plan import row_positions
from pipeline.scanning.shards import Cursor
from stages import Batch, Collate, Map, Pack, ReadJson, ReadParquet, Repeat, Shuffle, SplitByNode


def one_epoch(folder: str, collate: bool) -> Result:
    """A shuffled epoch. The harness watches its memory."""
    recipe = ReadParquet(folder) | Shuffle() | Batch(64)
    return {"steps": sum(1 for _ in (recipe | Collate(512) if collate else recipe))}


def length(folder: str) -> Result:
    """The time that `len` takes, with at most 64 files open."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    began = time.perf_counter()
    return {"rows": len(ReadParquet(folder) | Shuffle()), "seconds": time.perf_counter() - began}


def uniform_epoch(folder: str) -> Result:
    """The time of an epoch over JSON Lines in a uniform order, with the indexing."""
    began = time.perf_counter()
    rows = sum(1 for _ in ReadJson(folder) | Shuffle(window="all"))
    return {"rows": rows, "seconds": time.perf_counter() - began}


def tiny_source_start(folder: str) -> Result:
    """The time to the first batch of packs from a source of a few rows that is repeated."""
    rows = ReadParquet(folder) | Shuffle() | SplitByNode(0, 1) | Repeat()
    began = time.perf_counter()
    next(iter(rows | Pack(2048, "best_fit") | Batch(8) | Collate(pad_id=0)))
    return {"seconds": time.perf_counter() - began}


def _small_things(root: Path, tokens: pa.Table) -> Iterator[list[str]]:
    seconds = []
    for count in (1000, 10_000):
        (folder := root / f"json {count}").mkdir()
        for number in range(count):
            lines = (f'{{"id": {number * 10 + n}}}\n' for n in range(10))
            (folder / f"{number}.jsonl").write_text("".join(lines))
        seconds.append(isolated(uniform_epoch, str(folder))["seconds"])
    label = f"A uniform epoch of 10,000 JSON files ({seconds[1]:.1f} s), over 1,000"
    yield [label, *versus(seconds[1] / seconds[0], 12, at_most=True)]
    data.write(tokens[:13], root / "tiny", 1)
    start = isolated(tiny_source_start, str(root / "tiny"))["seconds"]
    yield ["First best-fit batch from 13 rows that are repeated", f"{start:.2f} s"]


def plan_one_rank(split_first: bool) -> Result:
    """`meta`, and the files and rows of the first batch, on the last of 1,024 ranks."""
    began, split = time.perf_counter(), SplitByNode(1023, 1024)
    recipe = Simulated() | (split | Shuffle() if split_first else Shuffle() | split) | Batch(64)
    assert recipe.meta.total_rows == 10**10
    plan = recipe._schedule().plan
    plan.trace(row_positions(plan, np.arange(1)))
    return {"seconds": time.perf_counter() - began}


def amplification(folder: Path, level: str, workers: int, ranks: int = 4) -> float:
    """Bytes decoded, in any process, over bytes delivered, for a middle rank."""
    from pipeline import Loader

    rows = ReadParquet(folder) | Shuffle() | SplitByNode(1, ranks, level)
    recipe = rows | Map(_unchanged, batched=True, format="arrow") | Batch(64)
    decoded, advance = multiprocessing.Value("q"), Cursor._advance

    def counting(cursor: Cursor) -> None:
        advance(cursor)
        with decoded.get_lock():
            decoded.value += cursor._piece.columns["input_ids"].nbytes

    with mock.patch.object(Cursor, "_advance", counting), warnings.catch_warnings(action="ignore"):
        loader = Loader(
            recipe | Collate(), workers, multiprocessing_context="fork" if workers else None
        )
        delivered = sum(4 * int(b["attention_mask"].sum() + len(b.valid)) for b in loader)
    return decoded.value / delivered


def _unchanged(rows: object) -> None:
    pass


def main() -> None:
    """Print each measurement beside its target."""
    tokens, rows = pq.read_table(data.files("tokens")), []
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)

        def memory(name: str, table: pa.Table, files: int, group_rows: int) -> float:
            data.write(table, root / name, files, group_rows)
            return isolated(
                one_epoch, str(root / name), "input_ids" in table.column_names, memory=True
            )["memory"]

        tenfold, whole = pa.concat_tables([tokens] * 10), 10**7
        for label, files, group_rows in (
            ("the data", (8, 80), 1000),
            ("a single row group", (1, 1), whole),
        ):
            small, large = (
                memory(f"{label} {len(t)}", t, n, group_rows)
                for t, n in zip((tokens, tenfold), files, strict=True)
            )
            rows.append(
                [
                    f"Peak memory when {label} grows tenfold: {small:.0f} to {large:.0f} MB",
                    *versus(large / small, 1.5, at_most=True),
                ]
            )
        random = np.random.default_rng(0)
        images = pa.table({"image": [random.bytes(200_000) for _ in range(4000)]})
        small, large = (
            memory(f"images {n}", pa.concat_tables([images] * n), 8 * n, 100) for n in (1, 10)
        )
        rows.append(
            [
                f"The same for 200 KB images, 0.8 to 8 GB: {small:.0f} to {large:.0f} MB",
                *versus(large / small, 1.5, at_most=True),
            ]
        )

        data.write(tokens[:100_000], root / "many", 10_000)
        for label, target in (("cold", 5), ("warm", 1)):
            seconds = isolated(length, str(root / "many"), EVENFEED_CACHE=temporary)["seconds"]
            rows.append(
                [f"`len` of 10,000 shards, {label}", *versus(seconds, target, " s", at_most=True)]
            )
        for split_first in (False, True):
            result, order = (
                isolated(plan_one_rank, split_first, memory=True),
                "before" if split_first else "after",
            )
            label = f"One rank of 1,024 over 10 billion rows, split {order} the shuffle"
            rows.append([label, *versus(result["seconds"], 5, " s", at_most=True)])
            rows.append(
                ["The same, peak memory", *versus(result["memory"], 500, " MB", at_most=True)]
            )
        show(["Measure", "Result", "Target", "Met"], [*rows, *_small_things(root, tokens)])

        data.write(tokens, root / "huge", data.FILES, whole)
        layouts = {"1,000 rows": data.FOLDER / "tokens", "a whole file": root / "huge"}
        show(
            ["Row group", "Level", "0 workers", "2 workers", "8 workers"],
            (
                [
                    layout,
                    level,
                    *(f"{amplification(folder, level, workers):.1f}" for workers in (0, 2, 8)),
                ]
                for layout, folder in layouts.items()
                for level in ("shard", "sample")
            ),
        )


if __name__ == "__main__":
    main()
