"""Starting on many files: in a bucket, without row groups, and in a mix of many sources."""

import functools
import gzip
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bucket
import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Result, isolated, medians, show, timed, versus, warm_up_pyarrow

from pipeline import Loader, Pipeline
from pipeline.cli.decoding import decoded
from stages import (
    Batch,
    Collate,
    GlobalBatch,
    Mix,
    Pack,
    ReadJson,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
)

FILES, FILE_ROWS, WINDOW, SIZE = 2000, 2000, 10_000, 64
at_most = functools.partial(versus, at_most=True)
warm_up_pyarrow()


def _seconds_to_first(items: Any) -> Result:
    began = time.perf_counter()
    next(iter(items()))
    return {"seconds": time.perf_counter() - began}


def _endless(source: Pipeline) -> Loader:
    return Loader(source | Shuffle(window=WINDOW) | SplitByNode() | Repeat() | Batch(SIZE))


def ours_first(url: str) -> Result:
    """The time to step 1 on compressed JSON Lines."""
    import s3fs  # noqa: F401

    return _seconds_to_first(lambda: _endless(ReadJson(url, lazy=True)))


def streaming_first(url: str) -> Result:
    """The same for `datasets` streaming, with as large a buffer.

    It asks about every file before it begins, which takes minutes for all. So it gets only 20.
    """
    import datasets

    folder = url.replace("s3:/", os.environ["FSSPEC_S3_ENDPOINT_URL"])
    urls = [f"{folder}/{number:04}.jsonl.gz" for number in range(20)]

    def batches() -> Any:
        rows = datasets.load_dataset("json", data_files=urls, split="train", streaming=True)
        return rows.shuffle(0, buffer_size=WINDOW).iter(SIZE)

    return _seconds_to_first(batches)


def steady(folder: str, lazy: bool) -> Result:
    """Rows a second after step 1, by when all files are counted unless they are read lazily."""
    batches = iter(_endless(ReadJson(folder, "text", lazy=lazy)))
    next(batches)
    return timed(lambda: (SIZE for _ in itertools.islice(batches, 100)))


def parquet_length(url: str) -> Result:
    """Read every footer."""
    return {"rows": len(ReadParquet(url))}


def parquet_first(url: str) -> Result:
    """The time to step 1."""
    return _seconds_to_first(lambda: Loader(ReadParquet(url) | Shuffle(window=1000) | Batch(SIZE)))


def _write_bucket(root: Path) -> None:
    """The files of a folder are links to a few, which saves room and changes no request."""
    texts = pq.read_table(data.files("text"))["text"].to_pylist()
    for number in range(20):
        rows = [{"text": text} for text in texts[number * FILE_ROWS :][:FILE_ROWS]]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (root / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 6))
        pq.write_table(pa.Table.from_pylist(rows), root / f"{number}.parquet")
    kinds = {"many": (FILES, "jsonl.gz"), "few": (200, "jsonl.gz"), "tables": (FILES, "parquet")}
    for name, (count, suffix) in kinds.items():
        (folder := root / "served/bucket" / name).mkdir(parents=True)
        for number in range(count):
            os.link(root / f"{number % 20}.{suffix}", folder / f"{number:04}.{suffix}")


def remote(root: Path) -> Iterator[list[str]]:
    """Files in a bucket whose answers take 30 ms."""
    _write_bucket(root)
    with bucket.served(root / "served") as proxy:

        def counted(function: Any, folder: str, **environment: str) -> Result:
            proxy.counts.clear()
            url = f"s3://bucket/{folder}"
            return {**isolated(function, url, **proxy.environment, **environment), **proxy.counts}

        calls = (ours_first, "many"), (ours_first, "few"), (streaming_first, "many")
        runs = {str(call): functools.partial(counted, *call) for call in calls}
        many, few, streaming = medians(runs, 3).values()
        label = f"Bytes before step 1 with `lazy` ({many['bytes'] / 1e6:.1f} MB), over 200 files"
        yield [label, *at_most(many["bytes"] / few["bytes"], 1.2)]
        label = f"Time to step 1 ({many['seconds']:.1f} s), over `datasets` streaming"
        yield [label, *at_most(many["seconds"] / streaming["seconds"], 2)]
        requests = counted(parquet_length, "tables")["requests"]
        yield ["Requests for each Parquet footer", *at_most(requests / FILES, 2.1, "")]
        for machine in ("first", "second"):
            shared = {"EVENFEED_CACHE": "s3://bucket/cache", "XDG_CACHE_HOME": str(root / machine)}
            found = counted(parquet_first, "tables", **shared)
        label = f"Requests before step 1 with a shared cache, beside {found['listings']} listings"
        yield [label, *at_most(found["requests"], 200, "")]
    folder = str(root / "served/bucket/many")
    runs = {str(lazy): functools.partial(isolated, steady, folder, lazy) for lazy in (True, False)}
    lazy, counted_first = medians(runs, 3).values()
    yield [
        "Steady rate with `lazy`, over without",
        *versus(lazy["rate"] / counted_first["rate"], 0.9),
    ]


def first_bytes(folder: str, step: int) -> Result:
    """The bytes that the second of 4 ranks decodes for a step, and the classes in a batch."""
    source = ReadJson(folder) if folder.endswith("gz") else ReadParquet(folder)
    recipe = source | Shuffle(window=16_384) | SplitByNode(1, 4) | Batch(256)
    classes = statistics.mean(len(set(batch["class"])) for batch in itertools.islice(recipe, 200))
    found = decoded(recipe._schedule(), range(step, step + 1))
    return {"bytes": found["bytes_decoded"], "classes": classes}


def blocks(root: Path) -> Iterator[list[str]]:
    """Files that cannot be entered in the middle, against row groups of 1,000 rows."""
    table = pa.concat_tables([pq.read_table(data.files("text"))] * 24)
    table = table.append_column("class", [np.arange(len(table)) * 1000 // len(table)])
    data.write(table, root / "groups", 128)
    data.write(table, root / "whole", 128, len(table))
    (root / "gz").mkdir()
    for path in (root / "whole").iterdir():
        lines = "".join(json.dumps(row) + "\n" for row in pq.read_table(path).to_pylist())
        (root / f"gz/{path.stem}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    for when, step in (("step 1", 0), ("a resume", 700)):
        groups, whole, gz = (
            isolated(first_bytes, str(root / name), step) for name in ("groups", "whole", "gz")
        )
        for kind, found in (("one row group", whole), ("gzip", gz)):
            label = (
                f"Bytes decoded before {when}: {kind} ({found['classes']:.0f} classes in a batch), "
                f"over row groups ({groups['classes']:.0f})"
            )
            ratio = found["bytes"] / groups["bytes"]
            yield [label, *([f"{ratio:.2f}x"] if step else at_most(ratio, 2))]


def mix_first(count: int) -> Result:
    """The time to the first update of a mix of so many sources of packs."""

    def updates() -> Loader:
        packs = Shuffle() | SplitByNode() | Repeat() | Pack(2048)
        sources = {str(n): ReadParquet(data.files("tokens")) | packs for n in range(count)}
        mix = Mix(sources, dict.fromkeys(sources, 1), "never")
        return Loader(mix | GlobalBatch(256, 8) | Collate())

    return _seconds_to_first(updates)


def mixes(_: Path) -> Iterator[list[str]]:
    """Many sources."""
    runs = {str(count): functools.partial(isolated, mix_first, count) for count in (100, 10)}
    many, few = (each["seconds"] for each in medians(runs, 3).values())
    yield [f"Step 1 of a mix of 100 sources ({many:.1f} s), over 10", *at_most(many / few, 10)]


def main(names: list[str]) -> None:
    """Print each measurement beside its target. Arguments choose tables by name."""
    for table in (remote, blocks, mixes):
        if not names or table.__name__ in names:
            with tempfile.TemporaryDirectory() as root:
                show(["Measure", "Result", "Target", "Met"], table(Path(root)))


if __name__ == "__main__":
    main(sys.argv[1:])
