"""The `evenfeed` command."""

from __future__ import annotations

import argparse
import datetime
import json
import os
import sys
import traceback
from collections.abc import Sequence

from pipeline.cli.decoding import decoded
from pipeline.cli.peek import peek
from pipeline.cli.profile import profile
from pipeline.cli.target import load, on_rank
from pipeline.cli.trace import find, trace
from pipeline.cli.verify import verify
from pipeline.core import Pipeline
from pipeline.epoch.display import Explanation, printable
from pipeline.epoch.explain import explain
from pipeline.runtime.requests import is_measuring
from pipeline.util import distributed

_CENSUS_TIMEOUT = datetime.timedelta(days=1)  # for which a rank may wait for the slowest


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 1 if a law is broken, and 2 for any other error."""
    options = _parser().parse_args(argv)
    try:
        if options.command == "census" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            import torch.distributed

            torch.distributed.init_process_group("gloo", timeout=_CENSUS_TIMEOUT)
        return int(options.run(load(options.recipe).at_epoch(options.epoch), options) or 0)
    except Exception as error:
        # An error from the user's own code comes with its traceback.
        frames = traceback.extract_tb(error.__traceback__)
        theirs = hasattr(error, "__notes__") or any(
            f.filename == os.path.abspath(options.recipe.rpartition(":")[0]) for f in frames
        )
        text = "".join(traceback.format_exception(error)) if theirs else f"evenfeed: {error}"
        print(*map(printable, text.splitlines()), sep="\n", file=sys.stderr)
        return 2


def _explain(pipeline: Pipeline, options: argparse.Namespace) -> None:
    whole = on_rank(pipeline, 0, options.world_size)._schedule()
    data = explain(whole).data
    for line in data["ranks"]:
        schedule = whole.of_rank(line["rank"])
        if options.decode and "rows" in line and not is_measuring(schedule):
            line.update(decoded(schedule))
    print(json.dumps(data, indent=2) if options.json else Explanation(data))


def _census(pipeline: Pipeline, options: argparse.Namespace) -> None:
    meta = pipeline._prepare(None, everything=True).meta
    if meta.rank == 0:
        rows = meta.total_rows
        print("Ready." if rows is None else f"Ready: {rows:,} rows in an epoch.")
    if dist := distributed.process_group():
        dist.destroy_process_group()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("evenfeed", description="Look into an Evenfeed recipe.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, description: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=description, description=description)
        added.add_argument(
            "recipe", metavar="file.py:name", help="a pipeline, or a function that returns one"
        )
        added.add_argument("--epoch", type=_count, default=0)
        if name != "census":
            added.add_argument("--world-size", type=_positive, help="plan for this many ranks")
        added.set_defaults(run=run)
        return added

    added = command("explain", _explain, "show each stage's rows, and each rank's steps and filler")
    added.add_argument(
        "--no-decode",
        dest="decode",
        action="store_false",
        help="skip that count, which plans every row",
    )
    added.add_argument("--json", action="store_true")

    added = command("peek", peek, "show the first batches, their tokens and their lengths")
    added.add_argument("--rank", type=_count, default=0)
    added.add_argument("--batches", type=_count, default=2, help="how many to show")
    added.add_argument("--rows", type=_count, default=3, help="how many rows of each to show")
    added.add_argument("--sample", type=_positive, default=100, help="how many batches to measure")
    added.add_argument(
        "--tokenizer", help="a file or hub name to decode with, if the recipe has no Tokenize"
    )

    added = command("verify", verify, "run every rank on this machine, and check the laws")
    added.add_argument("--workers", type=_count, default=2)
    added.add_argument(
        "--steps", type=_positive, help="stop after so many steps; 100 if the recipe is endless"
    )

    added = command("profile", profile, "show the time that each stage takes")
    added.add_argument("--steps", type=_positive, default=1000)

    added = command("trace", trace, "show the file and row of all that the ranks get in a step")
    added.add_argument("--step", type=_count, required=True)
    added.add_argument("--state", help="a loader's state as JSON, if the run has changed course")
    added.add_argument("--text", action="store_true", help="also read the step, and show it")
    added.add_argument("--tokenizer", help="as for peek")

    added = command("find", find, "show the steps of a run that had a source row")
    added.add_argument("--index", type=_count, required=True)
    added.add_argument("--source", help="its name in the mix")
    added.add_argument("--state", required=True, help="a loader's state as JSON")

    command("census", _census, "take the census and write any Cache, also under torchrun")
    return parser


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be an integer of {least} or more")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, 1)
