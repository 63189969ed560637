"""`write` against the usual ways to store results, and what joining them back costs."""

import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import contenders
import data
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Result, isolated, medians, show, timed, versus
from tokenizers import Tokenizer

from pipeline import Loader
from stages import Batch, Collate, Map, ReadParquet, Shuffle, Tokenize, Zip


def _timed(job: Callable[[Path], object]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        job(Path(folder))
        return {"rate": 1 / (time.perf_counter() - began)}


def tokenizing() -> Result:
    """The text and its ids, as Parquet."""
    tokenizer = Tokenizer.from_file(str(data.TOKENIZER))
    return _timed((ReadParquet(data.files("text")) | Tokenize(tokenizer)).write)


def datasets_tokenizing() -> Result:
    """The same with `map` on all cores and `to_parquet`, from a data set that is loaded."""
    import datasets

    tokenizer = Tokenizer.from_file(str(data.TOKENIZER))
    rows = datasets.Dataset.from_parquet(data.files("text"))

    def ids(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"input_ids": [each.ids for each in tokenizer.encode_batch_fast(batch["text"])]}

    def job(folder: Path) -> None:
        rows.map(ids, batched=True, num_proc=os.cpu_count()).to_parquet(folder / "0.parquet")

    return _timed(job)


def _lengths(rows: pa.Table) -> dict[str, pa.Array]:
    return {"length": pc.list_value_length(rows["input_ids"])}


def copying(files: list[str]) -> Result:
    """The token rows, with one more column."""
    return _timed((ReadParquet(files) | Map(_lengths, batched=True, format="arrow")).write)


def copying_by_hand(files: list[str]) -> Result:
    """The same in a pyarrow loop."""

    def job(folder: Path) -> None:
        for path in files:
            source = pq.ParquetFile(path)
            schema = source.schema_arrow.append(pa.field("length", pa.int32()))
            with pq.ParquetWriter(folder / Path(path).name, schema) as writer:
                for rows in source.iter_batches(8192):
                    writer.write_batch(rows.append_column("length", _lengths(rows)["length"]))

    return _timed(job)


def token_job(scores: str | None) -> Result:
    """The job of `speed.py`, alone or with a column from other files."""
    rows = ReadParquet(data.files("tokens"))
    rows = Zip(rows, ReadParquet(scores)) if scores else rows
    recipe = rows | Shuffle() | Batch(64) | Collate(512, pad_id=0)
    return timed(lambda: contenders.sizes(Loader(recipe)))


def measures(root: Path, rounds: int) -> Iterator[list[str]]:
    """Each ratio beside its target."""
    tokens, scores = data.files("tokens"), str(root / "scores")
    count = len(ReadParquet(tokens))
    (ReadParquet(tokens) | Map(_lengths, batched=True, format="arrow")).write(scores, ["length"])
    for label, target, *calls in [
        ("Tokenizing and writing, over `datasets`", 4, [tokenizing], [datasets_tokenizing]),
        ("Copying, over a pyarrow loop", 0.9, [copying, tokens], [copying_by_hand, tokens]),
        ("The token job on a `Zip`, over plain", 0.85, [token_job, scores], [token_job, None]),
    ]:
        runs = {str(call): functools.partial(isolated, *call) for call in calls}
        ours, peer = medians(runs, rounds).values()
        yield [label, *versus(ours["rate"] / peer["rate"], target)]
    table, peaks = pq.read_table(tokens), []
    for name, rows in (("small", table[: count // 10]), ("large", table)):
        data.write(rows, root / name)
        peaks.append(isolated(copying, [str(root / name)], memory=True)["memory"])
    label = f"Peak memory at ten times the rows: {peaks[0]:.0f} to {peaks[1]:.0f} MB"
    yield [label, *versus(peaks[1] / peaks[0], 1.2, at_most=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = int(sys.argv[1]) if sys.argv[1:] else 3
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder), rounds))
