"""`evenfeed trace`: which rows of which files were in a step."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path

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
    try:
        state = json.loads(Path(options.state).read_bytes()) if options.state else None
    except ValueError:
        raise ValueError(
            f"{options.state} is not JSON. Save state_dict() with json.dump."
        ) from None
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
