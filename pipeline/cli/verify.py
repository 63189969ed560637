"""`evenfeed verify`: the laws, checked on a user's own recipe."""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.census.facts import CensusMismatchError
from pipeline.cli.target import on_rank
from pipeline.core import Pipeline
from pipeline.data.columns import is_tensor
from pipeline.data.rows import Item
from pipeline.data.update import batches_of
from pipeline.epoch.display import printable
from pipeline.planning.weave import Weave
from pipeline.runtime.stream import stream
from pipeline.stage.base import Stage
from pipeline.storage.fingerprint import digest, fingerprint_if_possible
from pipeline.storage.pinned import REMEMBERED
from pipeline.util.integers import ENDLESS

_ENDLESS_STEPS = 100


class _BrokenError(Exception):
    def __init__(self, law: str, how: str, stage: Stage | None = None) -> None:
        self.law, self.how, self.stage = law, how, stage


class _Step(NamedTuple):
    content: str
    rows: tuple[int, ...]
    valid: tuple[bool, ...]
    batches: int

    @classmethod
    def of(cls, item: Item) -> _Step:
        batches = batches_of(item)
        rows, valid = (
            tuple(n for batch in batches for n in np.atleast_1d(getattr(batch, mark)).tolist())
            for mark in ("index", "valid")
        )
        return cls(digest(_content(item)), rows, valid, len(batches))

    @property
    def real(self) -> list[int]:
        return list(itertools.compress(self.rows, self.valid))


def verify(pipeline: Pipeline, options: argparse.Namespace) -> int:
    """Print the laws that hold, or the first one that does not and the stage that breaks it."""
    world_size = on_rank(pipeline, 0, options.world_size)._topology().world_size
    try:
        print(_check(pipeline, world_size, options))
    except _BrokenError as broken:
        stage = broken.stage or _culprit(pipeline, world_size, options)
        print(printable(f"BROKEN: the law {broken.law}, at {stage}. {broken.how}"))
        return 1
    return 0


def _culprit(pipeline: Pipeline, world_size: int, options: argparse.Namespace) -> Stage:
    """The first stage with which the recipe breaks a law."""
    for count in range(1, len(pipeline._stages)):
        head = pipeline._head(count)
        try:
            _check(head, world_size if head._traits_so_far().split else 1, options)
        except _BrokenError as broken:
            return broken.stage or pipeline._stages[count - 1]
    return pipeline._stages[-1]


def _check(pipeline: Pipeline, world_size: int, options: argparse.Namespace) -> str:
    from pipeline.torch.loader import Loader

    ranks = [on_rank(pipeline, rank, world_size) for rank in range(world_size)]
    endless = ranks[0]._schedule().steps == ENDLESS
    most = options.steps or (_ENDLESS_STEPS if endless else None)
    _steps(ranks[0], 1)  # a function may set itself up on its first call
    states = list(_states(pipeline))
    with _engines_compared(pipeline):
        runs = [_steps(rank, most) for rank in ranks]
    for (stage, before), (_, after) in zip(states, _states(pipeline), strict=True):
        if before != after:
            raise _BrokenError(
                "Immutable", "Running it changes state that its function shares.", stage
            )
    for number, (rank, run) in enumerate(zip(ranks, runs, strict=True)):
        schedule, middle = rank._schedule(), len(run) // 2
        if len(run) != min(schedule.steps, most or ENDLESS):
            raise _BrokenError(
                "Exact", f"Rank {number} yields {len(run)} items, not {schedule.steps}."
            )
        planned_again = _steps(on_rank(pipeline, number, world_size), most)
        _compare("Deterministic", f"A second pass on rank {number}", run, planned_again)
        if options.workers:
            loaded = _steps(Loader(rank, options.workers), most)
            _compare("Deterministic", f"Rank {number} with {options.workers} workers", run, loaded)
        resumed = _steps(stream(schedule, middle), len(run) - middle)
        _compare(
            "Seekable", f"Rank {number}, resumed at step {middle},", run, run[:middle] + resumed
        )
    schedule = ranks[0]._schedule()
    ragged = schedule.layout.remainder == "ragged"
    shapes = {tuple(step.batches if ragged else len(step.valid) for step in run) for run in runs}
    if schedule.even and len(shapes) > 1:
        raise _BrokenError("Lockstep", "The ranks differ in their steps, or in the rows of a step.")
    held = ["Exact", "Deterministic", "Immutable", "Seekable", *["Lockstep"] * schedule.even]
    if schedule.updates:
        _check_portable(pipeline, runs, most)
        held.append("Portable")
    if all(len(run) == rank._schedule().steps for rank, run in zip(ranks, runs, strict=True)):
        _check_conserved(ranks[0], runs)
        held.append("Conserved")
    where = f"{world_size} ranks" if world_size > 1 else "1 rank"
    return f"OK on {where} and {sum(map(len, runs)):,} steps: {', '.join(held)}."


@contextlib.contextmanager
def _engines_compared(pipeline: Pipeline) -> Iterator[None]:
    """A block in which each `Tokenize` checks the quick engine against `tokenizers`."""
    encoders = [(stage, setup.encoder) for stage, setup in pipeline._shape().tokenizers()]
    for _, encoder in encoders:
        encoder.differences = []
    yield
    for stage, encoder in encoders:
        texts, encoder.differences = encoder.differences, None
        if texts:
            how = f"Its engines give other ids for {texts[0]!r:.200}. Pass engine='tokenizers'."
            raise _BrokenError("Deterministic", how, stage)


def _check_portable(pipeline: Pipeline, runs: list[list[_Step]], most: int | None) -> None:
    """Compare the updates with those of one rank, or of two if the runs are those of one."""
    other = 2 if len(runs) == 1 and pipeline._schedule().streams > 1 else 1
    theirs = [_steps(on_rank(pipeline, rank, other), most) for rank in range(other)]
    here, there = (
        [
            collections.Counter(row for step in update for row in step.real)
            for update in zip(*each, strict=True)
        ]
        for each in (runs, theirs)
    )
    if here != there:
        raise _BrokenError("Portable", f"The updates have other rows on a world size of {other}.")


def _check_conserved(pipeline: Pipeline, runs: list[list[_Step]]) -> None:
    seen = collections.Counter(row for run in runs for step in run for row in step.real)
    meta, schedule = pipeline.meta, pipeline._schedule()
    if schedule.traits.failing:  # rows that fail are filler, though they were planned
        return
    if seen.total() != meta.total_rows:
        raise _BrokenError(
            "Conserved", f"{seen.total()} real rows come out, not {meta.total_rows}."
        )
    first, layout = schedule.chain(0)[0], schedule.layout
    source_rows = first.size if layout.lazy_files else layout.source_rows
    accounted = seen.total() + (meta.dropped or 0) == source_rows
    if not schedule.traits.multiplied and not (len(seen) == seen.total() and accounted):
        raise _BrokenError(
            "Conserved", "A row comes twice, or is neither yielded nor counted as dropped."
        )


def _compare(law: str, what: str, expected: list[_Step], found: list[_Step]) -> None:
    for step, pair in enumerate(itertools.zip_longest(expected, found)):
        if pair[0] != pair[1]:
            raise _BrokenError(
                law,
                f"{what} differs at step {step}. A function must depend on its arguments alone; "
                "for randomness use Map(with_rng=True) or Map(seed_globals=True).",
            )


def _steps(items: Iterable[Item], most: int | None) -> list[_Step]:
    try:
        return list(map(_Step.of, itertools.islice(items, most)))
    except CensusMismatchError as error:
        raise _BrokenError("Deterministic", str(error).strip().splitlines()[-1]) from error


def _content(value: Any) -> Any:
    """JSON values that are equal for equal items, whether those hold arrays or tensors."""
    if is_tensor(value):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.str, value.shape, digest(value.tobytes())]
    if isinstance(value, Mapping):
        return [[str(key), _content(value[key])] for key in sorted(value, key=str)]
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_content(element) for element in value]
    return (
        repr(value)
        if isinstance(value, (str, int, float, type(None)))
        else fingerprint_if_possible(value)
    )


def _states(pipeline: Pipeline) -> Iterator[tuple[Stage, str | None]]:
    """A hash of each stage that runs a user's code, with all that the code can reach."""
    for stage, own in pipeline._shape().everywhere():
        if not isinstance(own[0], Weave):
            fields = {k: v for k, v in vars(stage).items() if k not in REMEMBERED}
            yield stage, fingerprint_if_possible([type(stage), fields])
