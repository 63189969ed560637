"""A DataLoader that knows about epochs, resuming and devices."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from pipeline.core import Pipeline
from pipeline.data.rows import Item
from pipeline.epoch import resume
from pipeline.epoch.resume import Position
from pipeline.epoch.schedule import Meta, Schedule
from pipeline.runtime.stream import request_rows
from pipeline.torch.dataset import Steps, TorchDataset
from pipeline.torch.devices import on_device
from pipeline.util import distributed
from pipeline.util.integers import ENDLESS
from pipeline.util.jobs import Progress

_MOST_IN_A_BUNDLE = 16
_RECIPES_JOB = {
    "batch_size": (None, "add Batch(size)"),
    "batch_sampler": (None, "add Batch(size)"),
    "drop_last": (False, "use Batch(size, remainder='drop')"),
    "shuffle": (False, "add Shuffle()"),
    "sampler": (None, "add Shuffle() and SplitByNode()"),
    "in_order": (True, "leave it out, since resuming relies on the order"),
}


class Loader:
    """Iterates a pipeline with tensors, and moves to the next epoch after each whole pass.

    Other options are DataLoader's. `device` moves each batch there, and `progress` shows a bar on
    rank 0.

    >>> from stages import Batch, Collate, FromIterable
    >>> recipe = FromIterable(lambda: ({"x": x} for x in range(5))) | Batch(2) | Collate()
    >>> loader = Loader(recipe)
    >>> next(iter(loader))
    {'x': tensor([0, 1])}
    >>> resumed = Loader(recipe)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed), resumed.epoch
    ([{'x': tensor([2, 3])}, {'x': tensor([4])}], 1)
    """

    batch_sampler = None  # Lightning's evaluation loops look for one

    def __init__(
        self,
        pipeline: Pipeline,
        num_workers: int = 0,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"Loader takes a pipeline, not a {type(pipeline).__name__}.")
        pipeline._traits_so_far()
        for name, (harmless, instead) in _RECIPES_JOB.items():
            if options.pop(name, None) not in (None, harmless):
                raise ValueError(f"Loader takes no {name}: {instead}.")
        self.pipeline, self.num_workers, self.progress = pipeline, num_workers, progress
        self.device = None if device is None else torch.device(device)
        self.pin_memory, self._options = pin_memory, options
        self._epoch = pipeline._epoch
        self._resume_point = Position(-1)
        self._reached: int | None = None  # the latest iterator's step
        self._latest: object = None
        self._last_marks = Item()  # the latest batch's attributes, on the CPU; frameworks lose them
        self._connect()

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epoch

    @property
    def meta(self) -> Meta:
        """What the next pass would yield from the start of its epoch."""
        return self.pipeline._schedule(self._epoch).meta

    @property
    def sampler(self) -> Loader:
        """The loader itself, for loops that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A resume point within that epoch stays."""
        epoch = self.pipeline.at_epoch(epoch)._epoch
        if epoch != self._epoch:
            self._epoch, self._reached, self._latest = epoch, None, None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as JSON values that all ranks agree on."""
        position = self._start()
        if self._reached is not None:
            position = position._replace(step=self._reached)
        return resume.save(position, self._schedule(position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin the next pass at a saved place, which may be from another world size."""
        position = resume.load(state, self.pipeline._schedule)
        steps = self._schedule(position).steps
        if position.step > steps and self._schedule(position).even:
            raise ValueError(f"The state is at step {position.step} of an epoch of {steps}.")
        self._resume_point, self._epoch = position, position.epoch
        self._reached = self._latest = None
        self._connect()  # running workers know only the old legs

    def __len__(self) -> int:
        start = self._start()
        return start.earlier_steps + Pipeline._length(self._schedule(start))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Item]:
        # A generator, so that iter() alone does nothing: trainers call it before they set up.
        start = self._start()
        steps = self._schedule(start).steps
        self._latest = this = object()
        self._reached = step = start.step
        if step >= steps:
            self._finish(start)
            return
        with self._batches(start) as batches, self._bar(start, steps) as bar:
            for step, (marks, batch) in enumerate(batches, start.step + 1):
                # Trainers pull exactly len() batches, so nothing after the last yield would run.
                if self._latest is this:
                    self._reached = step
                    if step == steps:
                        self._finish(start)
                elif self._options.get("persistent_workers"):
                    raise RuntimeError("A later iterator has taken over the persistent workers.")
                self._last_marks = marks
                bar.update()
                yield batch
        if step != steps:
            raise RuntimeError(f"The workers ended after {step} of {steps} steps.")

    def _start(self) -> Position:
        resumed = self._resume_point.epoch == self._epoch
        return self._resume_point if resumed else Position(self._epoch)

    def _schedule(self, position: Position) -> Schedule:
        return self.pipeline._schedule(position.epoch, position.legs)

    def _finish(self, start: Position) -> None:
        self._epoch, self._resume_point, self._reached = start.epoch + 1, Position(-1), None

    @contextlib.contextmanager
    def _batches(self, start: Position) -> Iterator[Iterator[Any]]:
        if self._dataset._resumed.legs and not start.legs:
            self._connect()
        self._dataset._seek(start)
        pin = self.pin_memory and torch.accelerator.is_available()
        if not (self.num_workers or pin or self._options.get("collate_fn")):
            with contextlib.closing(Steps(self.pipeline, start)) as steps:
                yield on_device(steps, self.device)
            return
        bundles: Any = iter(self._torch_loader)
        try:
            yield on_device(_unbundled(bundles, max(self.num_workers, 1)), self.device)
        finally:
            # torch leaves this to the garbage collector, which an error's traceback holds off.
            if self.num_workers and not self._options.get("persistent_workers"):
                bundles._shutdown_workers()

    def _connect(self) -> None:
        # Without a generator, starting a pass would draw from torch's global one, and a resumed
        # run would then see other random numbers than an unbroken one.
        options = {
            "generator": torch.Generator().manual_seed(torch.initial_seed()),
            **self._options,
        }
        options["collate_fn"] = functools.partial(_each, options.get("collate_fn"))
        self._dataset = _Bundles(self.pipeline)
        self._torch_loader = DataLoader(
            self._dataset,
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            **options,
        )

    def _bar(self, start: Position, steps: int) -> Progress:
        return Progress(
            desc=f"Epoch {start.epoch}",
            initial=start.earlier_steps + start.step,
            total=None if steps == ENDLESS else start.earlier_steps + steps,
            disable=not self.progress
            or any((distributed.detect().rank, self.pipeline._topology().rank)),
        )


class _Bundles(TorchDataset):
    """Each worker's items, several to a message: a message costs more than making a batch."""

    def __iter__(self) -> Iterator[Any]:
        position = self._position()
        steps = Steps(self._pipeline, position)

        def bundles() -> Iterator[list[Item]]:
            schedule = self._pipeline._schedule(position.epoch, position.legs)
            fitting = request_rows(schedule) // 4 // schedule.layout.width
            size = min(max(fitting, 1), _MOST_IN_A_BUNDLE) if get_worker_info() else 1
            while bundle := list(itertools.islice(steps, size)):
                yield bundle

        return bundles()


def _unbundled(bundles: Iterator[list[Any]], workers: int) -> Iterator[Any]:
    while turn := list(itertools.islice(bundles, workers)):
        for place in range(len(turn[0])):
            yield from (bundle[place] for bundle in turn if place < len(bundle))


def _each(function: Callable[[Item], Any] | None, bundle: list[Item]) -> list[Any]:
    return [function(item) for item in bundle] if function else bundle
