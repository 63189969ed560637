"""`evenfeed trace` and `find`: which rows were in a step, and in which steps a row was."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from tabulate import tabulate

from pipeline.cli.peek import describe_item, tokenizer_of
from pipeline.cli.target import on_rank
from pipeline.core import Pipeline
from pipeline.data.update import batches_of
from pipeline.epoch import trace as tracing
from pipeline.epoch.display import printable
from pipeline.runtime.stream import stream


def trace(pipeline: Pipeline, options: argparse.Namespace) -> None:
    """Print a step's table, and if asked for, what each rank's model sees in it."""
    state = state_in(options.state) if options.state else None
    schedule, position = on_rank(pipeline, 0, options.world_size)._at_step(options.step, state)
    table = tracing.trace(schedule, position)
    filled = {n: c for n, c in table.to_pydict().items() if any(v is not None for v in c)}
    lines = tabulate(filled, "keys", disable_numparse=True).splitlines()
    for rank in dict.fromkeys(filled["rank"]) if options.text else ():
        with contextlib.closing(stream(schedule.of_rank(rank), position.step)) as items:
            batches, tokenizer = batches_of(next(items)), tokenizer_of(pipeline, options.tokenizer)
        lines += ["", f"Rank {rank}:"]
        lines += [line for batch in batches for line in describe_item(batch, tokenizer)]
    print(*map(printable, lines), sep="\n")


def find(pipeline: Pipeline, options: argparse.Namespace) -> None:
    """Print the steps of a run that had a source row."""
    from pipeline.torch.loader import Loader

    loader = Loader(on_rank(pipeline, 0, 1))
    loader.load_state_dict(state_in(options.state))
    for epoch in range(loader.epoch + 1):
        for step in loader.find(options.index, options.source, epoch):
            print(f"epoch {epoch}, step {step}")


def state_in(path: str) -> Any:
    """The loader state in a file."""
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError:
        raise ValueError(f"{path} is not JSON. Save state_dict() with json.dump.") from None
