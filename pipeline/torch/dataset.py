"""A pipeline as a torch `IterableDataset`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.core import Pipeline
from pipeline.data.rows import Item
from pipeline.data.update import each_batch
from pipeline.epoch import resume
from pipeline.epoch.resume import Position
from pipeline.runtime.stream import stream
from pipeline.torch.length import Length
from pipeline.torch.sending import Raised, Sent
from pipeline.torch.tensors import to_parcel, to_tensors
from pipeline.util import distributed


class TorchDataset(IterableDataset[Item]):
    """Yields a pipeline's items with tensors in them. Use it with `batch_size=None`.

    Of K workers, worker w takes steps w, w + K and so on. A DataLoader takes its workers in turn,
    so the order does not depend on K.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # Shared memory is what reaches workers that are already running.
        self._epoch = torch.tensor(pipeline._epoch, device="cpu")
        self._epoch.share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that follow."""
        self._epoch.fill_(self._pipeline.at_epoch(epoch)._epoch)

    def __len__(self) -> int:
        return Pipeline._length(self._pipeline._schedule(int(self._epoch)))

    def __iter__(self) -> Iterator[Item]:
        return _Steps(self._pipeline, Position(int(self._epoch)))

    def __getstate__(self) -> dict[str, Any]:
        pipeline = self._pipeline
        if distributed.process_group():  # a spawned worker has none to ask for its rank
            pipeline = pipeline._variant(pipeline._epoch, pipeline._topology())
        return {**vars(self), "_pipeline": cloudpickle.dumps(pipeline)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pipeline=pickle.loads(state["_pipeline"]))
        self._epoch.share_memory_()  # type: ignore[no-untyped-call]


class RestOfEpoch(TorchDataset):
    """The items from some place on, for a `Loader` whose workers have to read for themselves."""

    def __init__(
        self,
        pipeline: Pipeline,
        start: Position,
        finish: Callable[[Item], Any],
        without_filler: bool,
    ) -> None:
        super().__init__(pipeline)
        self._start, self._finish, self._without_filler = start, finish, without_filler

    def __len__(self) -> int:
        return Length(self._pipeline, self._start)()

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in _Steps(self._pipeline, self._start, self._without_filler):
                yield Sent(each_batch(self._finish, item))
        except (Exception, SystemExit) as error:
            yield Raised(error)


class _Steps(Iterator[Item]):
    """One worker's steps. Its state is what torchdata's `StatefulDataLoader` saves."""

    def __init__(self, pipeline: Pipeline, start: Position, without_filler: bool = False) -> None:
        worker = get_worker_info()
        self._pipeline, self._start, self._without_filler = pipeline, start, without_filler
        self._step = start.step + (worker.id if worker else 0)
        self._stride = worker.num_workers if worker else 1
        self._convert = to_parcel if worker else to_tensors
        self._items: Generator[Item, None, None] | None = None
        if worker:
            set_up_worker()

    def __next__(self) -> Item:
        if self._items is None:
            schedule = self._pipeline._schedule(self._start.epoch, self._start.legs)
            self._items = stream(schedule, self._step, self._stride, None, self._without_filler)
        item: Item = each_batch(self._convert, next(self._items))
        self._step += self._stride
        return item

    def state_dict(self) -> dict[str, Any]:
        return resume.save(
            Position(self._start.epoch, self._start.legs, self._step), self._pipeline._schedule
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = resume.load(state, self._pipeline._schedule)
        if position.legs:
            raise ValueError(
                "StatefulDataLoader cannot change the world size mid-epoch; Loader can."
            )
        self._start, self._step, self._items = position, position.step, None


@functools.cache
def set_up_worker() -> None:
    """Prepare a worker process, once."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a forked copy of their thread pool would hang
    # torch watches the process that forked the worker, and a fork server outlives a killed job.
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)
