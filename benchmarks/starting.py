"""Starting cold, resuming warm, tracing, and changing course."""

import collections
import functools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import data
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Result, isolated, medians, show, versus, warm_up_pyarrow
from simulated import Simulated
from tokenizers import Tokenizer

from pipeline import Loader, Pipeline
from stages import (
    Batch,
    Collate,
    Filter,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
    Tokenize,
)
from stages.tokenize.encoder import Encoder

LENGTH, SIZE, STEPS = 2048, 8, 2400
warm_up_pyarrow()


def pretraining(folder: str, steps: int | None = None, pack: bool = True) -> Pipeline:
    """The recipe that starts at once."""
    tokenize = Tokenize(Tokenizer.from_file(str(data.TOKENIZER)))
    rows = ReadParquet(folder) | Shuffle() | SplitByNode() | Repeat() | tokenize
    recipe = (rows | Pack(LENGTH) if pack else rows) | Batch(SIZE) | Collate(pad_id=0)
    return recipe | Take(steps) if steps else recipe


def counting(counts: collections.Counter[str]) -> Any:
    """Counts the texts that this process tokenizes."""
    original = Encoder.ids

    def ids(encoder: Encoder, texts: list[str], *others: Any) -> Any:
        counts["texts"] += len(texts)
        return original(encoder, texts, *others)

    return mock.patch.object(Encoder, "ids", ids)


def first_step(folder: str, pack: bool) -> Result:
    """The time to `len` and the first batch, and the documents tokenized for each."""
    recipe, counts = pretraining(folder, 10, pack), collections.Counter[str]()
    with counting(counts):
        began = time.perf_counter()
        loader = Loader(recipe)
        length, for_length = len(loader), counts["texts"]
        for _ in loader:
            seconds = time.perf_counter() - began
            return {"seconds": seconds, "len": for_length, "step": counts["texts"], "steps": length}
    raise AssertionError("no batch")


def long_run(folder: str, workers: int) -> Result:
    """Documents tokenized over documents delivered."""
    recipe, counts, documents = pretraining(folder, STEPS), collections.Counter[str](), 0
    with counting(counts):
        for batch in Loader(recipe, workers):
            documents += int((batch["position_ids"][:, 1:] == 0).sum())
    return {"tokenized": counts["texts"] / documents}


def warm_length(folder: str, pack: bool) -> Result:
    """The time that `len` takes with a stored census."""
    stage = Pack(LENGTH) if pack else Filter(pc.list_value_length(pc.field("input_ids")) > 40)
    began = time.perf_counter()
    len(ReadParquet(folder) | Shuffle() | stage)
    return {"seconds": time.perf_counter() - began}


def batch_at(recipe: Pipeline, step: int) -> float:
    """The seconds that a new loader takes to give some step."""
    began, loader = time.perf_counter(), Loader(recipe)
    loader.seek(step)
    for _ in loader:
        return time.perf_counter() - began
    raise AssertionError("no batch")


def huge(resume: bool) -> Result:
    """One rank of 1,024 over ten billion rows with a stored census: `len`, or a resume at 90%."""
    len(Simulated(1) | Pack(LENGTH))
    began = time.perf_counter()
    recipe = Simulated() | Shuffle() | SplitByNode(1023, 1024) | Pack(LENGTH) | Batch(SIZE)
    steps = len(recipe)
    if resume:
        batch_at(recipe, steps * 9 // 10)
    return {"seconds": time.perf_counter() - began}


def late_pass(number: int) -> Result:
    """With a stored census: the first batch in the middle of some pass, and a trace of it."""
    folder = str(data.FOLDER / "text")
    per_pass = len(ReadParquet(folder) | Tokenize(data.TOKENIZER) | Pack(LENGTH) | Batch(SIZE))
    step = per_pass * (2 * number - 1) // 2
    seconds, recipe = batch_at(pretraining(folder), step), pretraining(folder)
    began = time.perf_counter()
    recipe.trace(step)
    return {"seconds": seconds, "trace": time.perf_counter() - began}


def wide_trace(ranks: int) -> Result:
    """What all of many ranks get in a step, over 100 million rows with a stored census."""
    len(Simulated(1) | Pack(LENGTH))
    recipe = (
        Simulated(100) | Shuffle() | SplitByNode(0, ranks) | Repeat() | Pack(LENGTH) | Batch(SIZE)
    )
    began = time.perf_counter()
    recipe.trace(3)
    return {"seconds": time.perf_counter() - began}


def many_changes(endless: bool, changes: int = 1000) -> Result:
    """The first batch after 1,000 changes of world size."""

    def recipe(world: int) -> Pipeline:
        rows = ReadParquet(data.files("tokens")) | Shuffle() | SplitByNode(0, world)
        return (rows | Repeat() | Pack(LENGTH) if endless else rows) | Batch(SIZE)

    len(ReadParquet(data.files("tokens")) | Pack(LENGTH))
    state = Loader(recipe(2)).state_dict()
    state["order"][1] = [[2 + leg % 2, SIZE, 1] for leg in range(changes)]
    began, loader = time.perf_counter(), Loader(recipe(2))
    loader.load_state_dict(state)
    next(iter(loader))
    return {"seconds": time.perf_counter() - began}


def _copies(kind: str, root: str, *times: int, more_files: bool = True) -> Iterator[str]:
    table = pq.read_table(data.files(kind))
    for count in times:
        folder = Path(root, f"{kind}-{count}-{more_files}")
        data.write(
            pa.concat_tables([table] * count), folder, data.FILES * (count if more_files else 1)
        )
        yield str(folder)


def _medians(*calls: tuple[Any, ...], **environment: str) -> list[Result]:
    runs = {
        str(n): functools.partial(isolated, *call, **environment) for n, call in enumerate(calls)
    }
    return list(medians(runs, 3).values())


def _at_most(label: str, value: float, target: float, unit: str = "x") -> list[str]:
    return [label, *versus(value, target, unit, at_most=True)]


def cold(root: str) -> Iterator[list[str]]:
    """The first step and a long run, with no census."""
    corpus, tenfold = _copies("text", root, 3, 30)
    small, large, plain = _medians(
        (first_step, corpus, True), (first_step, tenfold, True), (first_step, tenfold, False)
    )
    yield _at_most("Documents tokenized for `len`", large["len"], 500, "")
    yield _at_most("Documents tokenized before step 1", large["step"], 2 * 65_536, "")
    label = f"Time to step 1 ({large['seconds']:.2f} s) at ten times the corpus"
    yield _at_most(label, large["seconds"] / small["seconds"], 1.2)
    yield _at_most(
        "The same, over the recipe without `Pack`", large["seconds"] / plain["seconds"], 3
    )
    ours, workers = _medians((long_run, corpus, 0), (long_run, corpus, 2))
    yield _at_most("Documents tokenized over delivered", ours["tokenized"], 1.15)
    yield _at_most("The same with 2 workers", workers["tokenized"], 1.15)


def warm(root: str) -> Iterator[list[str]]:
    """Lengths, resumes and traces, with a stored census."""
    folders = [*_copies("tokens", root, 1, 10), *_copies("tokens", root, 10, more_files=False)]
    for name, pack in (("`Filter`", False), ("`Pack`", True)):
        calls = [(warm_length, folder, pack) for folder in folders]
        small, many, large = _medians(*calls, EVENFEED_CACHE=root)  # only the first round is cold
        label = f"Warm `len` after {name} ({large['seconds']:.3f} s) at ten times the rows"
        yield _at_most(label, large["seconds"] / small["seconds"], 2)
        yield _at_most("The same in ten times the files", many["seconds"] / small["seconds"], 2)
    first = isolated(huge, False, EVENFEED_CACHE=root)["seconds"]
    yield ["Rank of 1,024, 10 billion rows: the first `len`", f"{first:.2f} s"]
    for name, resume in (("`len` again", False), ("`len` and a resume at 90%", True)):
        (result,) = _medians((huge, resume), EVENFEED_CACHE=root)
        yield _at_most(f"Rank of 1,024, 10 billion rows: {name}", result["seconds"], 4, " s")
    memory = isolated(huge, True, memory=True, EVENFEED_CACHE=root)["memory"]
    yield _at_most("The same, peak memory", memory, 1000, " MB")
    early, late = _medians((late_pass, 1), (late_pass, 100), EVENFEED_CACHE=root)
    yield _at_most("Resume in pass 100, over pass 1", late["seconds"] / early["seconds"], 2)
    yield _at_most("`trace` in pass 100", late["trace"], 1, " s")
    few, many = _medians((wide_trace, 128), (wide_trace, 1024), EVENFEED_CACHE=root)
    label = f"`trace` on 1,024 ranks ({many['seconds']:.1f} s), over 128"
    yield _at_most(label, many["seconds"] / few["seconds"], 8)


def changes(root: str) -> Iterator[list[str]]:
    """Resumes after many changes of world size."""
    for name, endless in (("a finite recipe", False), ("an endless packed one", True)):
        seconds = isolated(many_changes, endless)["seconds"]
        yield _at_most(f"Resume after 1,000 changes of world size: {name}", seconds, 10, " s")


def main(names: list[str]) -> None:
    """Print each measurement beside its target. Arguments choose tables by name."""
    for table in (cold, warm, changes):
        if not names or table.__name__ in names:
            with tempfile.TemporaryDirectory() as root:
                show(["Measure", "Result", "Target", "Met"], table(root))


if __name__ == "__main__":
    main(sys.argv[1:])
