"""`GlobalBatch`, against the same recipe with plain batches."""

import collections
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Result, isolated, medians, show, versus
from simulated import Simulated
from starting import batch_at, counting
from tokenizers import Tokenizer

from pipeline import Loader, Pipeline
from stages import (
    Batch,
    BatchByTokens,
    Collate,
    GlobalBatch,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Tokenize,
)

LENGTH, SIZE, MICRO = 2048, 256, 8


def batches_of(folder: str, updates: bool, by_tokens: bool, rank: int, ranks: int) -> Iterator:
    """The micro-batches of a recipe that starts at once, or the batches of its plain form."""
    rows = ReadParquet(folder) | Shuffle() | SplitByNode(rank, ranks) | Repeat()
    rows |= Tokenize(Tokenizer.from_file(str(data.TOKENIZER)))
    if by_tokens:
        rows |= BatchByTokens(MICRO * LENGTH, max_length=LENGTH)
        rows = rows | GlobalBatch(SIZE // MICRO) if updates else rows
    else:
        rows |= Pack(LENGTH) | (GlobalBatch(SIZE, MICRO) if updates else Batch(MICRO))
    items = Loader(rows | Collate(LENGTH, pad_id=0))
    return itertools.chain.from_iterable(items) if updates else iter(items)


def run(folder: str, updates: bool, count: int, by_tokens: bool = False, ranks: int = 1) -> Result:
    """So many updates' worth of micro-batches, cold."""
    counts, documents = collections.Counter[str](), 0
    with counting(counts):
        began = time.perf_counter()
        batches = batches_of(folder, updates, by_tokens, ranks // 4, ranks)
        for batch in itertools.islice(batches, count * SIZE // MICRO // ranks):
            documents += 0 if by_tokens else int((batch["position_ids"][:, 1:] == 0).sum())
        seconds = time.perf_counter() - began
    return {"seconds": seconds, "tokenized": counts["texts"] / max(documents, 1)}


def classes(folder: str, ranks: int, updates: bool) -> float:
    """The mean number of classes in the first 200 steps of 256 rows."""

    def steps(rank: int, world: int, ending: Pipeline) -> Iterator:
        recipe = ReadParquet(folder) | Shuffle() | SplitByNode(rank, world) | ending
        return itertools.islice(recipe, 200)

    if updates:
        found = steps(0, 1, GlobalBatch(SIZE, virtual_ranks=ranks))
    else:
        found = zip(*(steps(r, ranks, Batch(SIZE // ranks)) for r in range(ranks)), strict=True)
    return statistics.mean(len({n for batch in step for n in batch["class"]}) for step in found)


def late_resume() -> Result:
    """Update 100,000 on one of 64 ranks, over ten billion rows with a stored census."""
    len(Simulated(1) | Pack(LENGTH))
    packs = Simulated() | Shuffle() | SplitByNode(63, 64) | Repeat() | Pack(LENGTH)
    return {"seconds": batch_at(packs | GlobalBatch(1024, MICRO, virtual_ranks=256), 100_000)}


def _ratio(key: str, folder: str, *arguments: object) -> float:
    runs = {
        str(updates): functools.partial(
            isolated, run, folder, updates, *arguments, memory=key == "memory"
        )
        for updates in (True, False)
    }
    ours, plain = medians(runs, 1 if key == "memory" else 3).values()
    return ours[key] / plain[key]


def measures(root: Path) -> Iterator[list[str]]:
    """Each measurement beside its target."""
    at_most = functools.partial(versus, at_most=True)
    texts = pa.concat_tables([pq.read_table(data.files("text"))] * 12)
    corpus, whole, by_class = (str(root / name) for name in ("corpus", "whole", "by class"))
    data.write(texts, Path(corpus), 24)
    data.write(texts, Path(whole), 24, len(texts))
    yield ["Tokens a second", *versus(1 / _ratio("seconds", corpus, 250), 0.85)]
    yield ["Peak memory", *at_most(_ratio("memory", corpus, 75), 1.3)]
    yield ["Time to the first update", *at_most(_ratio("seconds", corpus, 1), 2)]
    yield ["The same from files of one row group", f"{_ratio('seconds', whole, 1):.2f}x"]
    yield ["Peak memory with `BatchByTokens`", *at_most(_ratio("memory", corpus, 75, True), 1.3)]
    tokenized = isolated(run, corpus, True, 200, False, 4)["tokenized"]
    yield ["Documents tokenized over delivered, on rank 1 of 4", *at_most(tokenized, 1.15)]
    data.write(pa.table({"class": np.arange(4_000_000) // 4000}), Path(by_class), 40, 10_000)
    ours, plain = classes(by_class, 8, True), classes(by_class, 1, False)
    yield [f"Classes in an update ({plain:.1f} in a batch)", *versus(ours, round(plain, 2), "")]
    ours, plain = classes(by_class, 32, True), classes(by_class, 32, False)
    yield [f"The same with 32 virtual ranks ({plain:.1f} with 32 real ones)", f"{ours:.2f}"]
    runs = {"": functools.partial(isolated, late_resume, EVENFEED_CACHE=str(root))}
    yield ["Resume at update 100,000", *at_most(medians(runs, 3)[""]["seconds"], 10, " s")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder)))
