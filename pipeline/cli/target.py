"""Finding the recipe that a command is about."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Generator
from pathlib import Path

import cloudpickle

from pipeline.core import Pipeline
from pipeline.data.rows import Item
from pipeline.epoch.elastic import bind
from pipeline.epoch.schedule import Schedule
from pipeline.planning.layout import WINDOW_ROWS
from pipeline.runtime.requests import is_measuring
from pipeline.runtime.stream import stream
from pipeline.util.distributed import Topology

_MODULE = "__evenfeed_recipe__"


def load(target: str) -> Pipeline:
    """The pipeline named by `file.py:name`. The file's `__main__` block does not run."""
    file, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if not spec or not spec.loader or not path.is_file():
        raise ValueError(f"{target!r} should be file.py:name, with a file that exists.")
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # no other process can import it
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        found = [key for key, value in vars(module).items() if isinstance(value, Pipeline)]
        problem = f"{file} defines no {name!r}" if name else f"Name a pipeline, as in {file}:name"
        raise ValueError(f"{problem}. Its pipelines are {found}.")
    value = getattr(module, name)
    pipeline = value() if callable(value) else value
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"{target} is no pipeline, but a {type(pipeline).__name__}.")
    return pipeline


def on_rank(pipeline: Pipeline, rank: int, world_size: int | None) -> Pipeline:
    """The pipeline as one rank of a job would have it."""
    world_size = world_size or pipeline._topology().world_size
    if world_size > 1 and pipeline._traits_so_far().split is None:
        raise ValueError(
            f"The recipe has no SplitByNode, so each of {world_size} ranks would get every row."
        )
    if rank >= world_size:
        raise ValueError(f"Rank {rank} is outside a world of size {world_size}.")
    return pipeline._variant(pipeline._epoch, Topology(rank, world_size))


def for_a_look(schedule: Schedule) -> Schedule:
    """A schedule whose first steps come without a count of the other ranks' steps.

    It lacks the filler that the ranks' counts would call for.
    """
    if not is_measuring(schedule) or schedule.layout.source_rows <= WINDOW_ROWS:
        return schedule
    alone = Schedule(schedule.stages, schedule.context, bind(schedule.stages, schedule.context))
    alone._alone = True
    return alone


def first_steps(pipeline: Pipeline) -> Generator[Item, None, None]:
    """A pipeline's items, `for_a_look`."""
    return stream(for_a_look(pipeline._schedule()))
