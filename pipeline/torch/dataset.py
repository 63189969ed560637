"""A pipeline as a torch `IterableDataset`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from pipeline.data.rows import Item
from pipeline.data.update import each_batch
from pipeline.epoch import resume
from pipeline.epoch.resume import Position
from pipeline.runtime.stream import stream_with_ends
from pipeline.torch.length import Length
from pipeline.torch.passes import SharedEpoch
from pipeline.torch.sending import Raised, Sent
from pipeline.torch.tensors import to_parcel, to_tensors
from pipeline.torch.unbridged import require_no_second_split
from pipeline.util import distributed

if TYPE_CHECKING:
    from pipeline.core import Pipeline


class TorchDataset(IterableDataset[Item]):
    """Yields a pipeline's items with tensors in them. After a whole pass comes the next epoch.

    Of K workers, worker w takes steps w, w + K and so on. A DataLoader takes its workers in turn,
    so the order does not depend on K.
    """

    def __init__(self, pipeline: Pipeline, vouch: str | None = None) -> None:
        self._pipeline, self._vouch = pipeline, vouch
        self._epoch = SharedEpoch(pipeline._epoch)
        self._next_start: Position | None = None  # of the next pass, after one that has broken off

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, which begins at its start."""
        self._require_one_split()
        self._epoch.set(self._pipeline.at_epoch(epoch)._epoch)
        self._next_start = None

    def __len__(self) -> int:
        return self._pipeline._length(self._pipeline._schedule(self._epoch.get()))

    def __iter__(self) -> Iterator[Item]:
        self._require_one_split()
        return _Pass(self)

    def _require_one_split(self) -> None:
        """accelerate calls `set_epoch` in the main process, before any worker starts."""
        if self._pipeline._topology().world_size > 1:
            require_no_second_split(self)

    def __getstate__(self) -> dict[str, Any]:
        pipeline = self._pipeline
        if distributed.process_group():  # a spawned worker has none to ask for its rank
            pipeline = pipeline._variant(pipeline._epoch, pipeline._topology())
        return {**vars(self), "_pipeline": cloudpickle.dumps(pipeline)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pipeline=pickle.loads(state["_pipeline"]))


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
    """One worker's steps from some place on."""

    def __init__(self, pipeline: Pipeline, start: Position, without_filler: bool = False) -> None:
        worker = get_worker_info()
        self._pipeline, self._start, self._without_filler = pipeline, start, without_filler
        self._step = start.step + (worker.id if worker else 0)
        self._stride = worker.num_workers if worker else 1
        self._convert = to_parcel if worker else to_tensors
        self._items: Generator[tuple[Item, bool], None, None] | None = None
        self._has_ended = False
        if worker:
            set_up_worker()

    def __next__(self) -> Item:
        if self._items is None:
            schedule = self._pipeline._schedule(*self._start.course)
            steps = schedule, self._step, self._stride
            self._items = stream_with_ends(*steps, without_filler=self._without_filler)
        item, self._has_ended = next(self._items)
        self._step += self._stride
        return each_batch(self._convert, item)  # type: ignore[no-any-return]


class _Pass(_Steps):
    """A pass over a dataset. Its state is what torchdata's `StatefulDataLoader` saves."""

    def __init__(self, dataset: TorchDataset) -> None:
        worker, epoch = get_worker_info(), dataset._epoch
        super().__init__(dataset._pipeline, dataset._next_start or Position(epoch.get()))
        self._dataset, self._worker = dataset, None if worker is None else worker.id
        self._follows_break = worker is not None and epoch.was_broken_off(worker.id)
        self._made, self._is_noted = 0, False

    def __next__(self) -> Item:
        if self._follows_break:
            raise RuntimeError(
                "The last pass over this DataLoader broke off, and its workers cannot tell where, "
                "so this one would give the same rows again. Call set_epoch on the dataset before "
                "each pass, or use Loader."
            )
        try:
            item = super().__next__()
        except StopIteration:
            self._note_end()
            raise
        self._made += 1
        if self._has_ended:  # a trainer takes exactly len() items, and never asks for the end
            self._note_end()
        elif self._worker is not None:
            self._dataset._epoch.note(self._start.epoch, self._worker, self._made)
        elif self._made > 1:
            traits = self._pipeline._traits_so_far()
            self._dataset._next_start = resume.after_break(self._position(), traits)
        return item

    def _note_end(self) -> None:
        if self._is_noted:
            return
        self._is_noted = True
        if self._worker is None:
            self._dataset.set_epoch(self._start.epoch + 1)
        else:
            self._dataset._epoch.note_end(self._start.epoch, self._worker, self._stride)

    def _position(self) -> Position:
        return self._start._replace(step=self._step)

    def state_dict(self) -> dict[str, Any]:
        return resume.save(self._position(), self._pipeline._schedule)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pipeline = self._dataset._pipeline = self._pipeline._as_saved_in(state)
        position = resume.load(state, self._pipeline._schedule, vouch=self._dataset._vouch)
        if position.legs:
            raise ValueError(
                "StatefulDataLoader cannot change the world size mid-epoch; Loader can."
            )
        self._start, self._step, self._items = position, position.step, None
        self._follows_break = False
        if self._dataset._epoch.get() != position.epoch:
            self._dataset.set_epoch(position.epoch)


def _collate_items(items: Sequence[Item], *, collate_fn_map: Any) -> Item:
    """What a DataLoader's own `batch_size` makes of rows: a batch that has their attributes."""
    if np.ndim(items[0].valid):
        raise ValueError(
            "The recipe makes the batches, and the DataLoader would stack them again. Give it "
            "batch_size=None."
        )
    fields = collate([dict(item) for item in items], collate_fn_map=collate_fn_map)
    marks = [(item.index, item.valid) for item in items]
    batch = Item(fields, *collate(marks, collate_fn_map=collate_fn_map))
    if items[0].source is not None:
        batch.source = [item.source for item in items]
    return batch


default_collate_fn_map[Item] = _collate_items  # torch's way to teach `default_collate` a type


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
