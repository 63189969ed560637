"""A pipeline as a torch `IterableDataset`."""

from __future__ import annotations

import os
import pickle
from collections.abc import Generator, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline import distributed, resume
from pipeline.core import Pipeline
from pipeline.resume import Position
from pipeline.rows import Item
from pipeline.stream import stream

# A tensor sent through shared memory costs about 1 ms and a file descriptor. Up to this size it
# is quicker to send the bytes.
_INLINE_BYTES = 2**20


class TorchDataset(IterableDataset[Item]):
    """Yields a pipeline's items with tensors in them. Use it with `batch_size=None`.

    Of K workers, worker w takes steps w, w + K and so on. A DataLoader takes its workers in turn,
    so the order does not depend on K.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._resumed = Position(-1)  # its legs apply to its epoch
        # Epoch and first step. Shared memory is what reaches workers that are already running.
        self._start = torch.tensor([pipeline._epoch, 0], device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that follow."""
        self._start[0] = self._pipeline.at_epoch(epoch)._epoch

    def __len__(self) -> int:
        position = self._position()
        return Pipeline._length(self._pipeline._schedule(position.epoch, position.legs))

    def __iter__(self) -> Iterator[Item]:
        return _Steps(self._pipeline, self._position())

    def __getstate__(self) -> dict[str, Any]:
        pipeline = self._pipeline
        if distributed.process_group():  # a spawned worker has none to ask for its rank
            pipeline = pipeline._variant(pipeline._epoch, pipeline._topology())
        return {**vars(self), "_pipeline": cloudpickle.dumps(pipeline)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pipeline=pickle.loads(state["_pipeline"]))
        self._start.share_memory_()  # type: ignore[no-untyped-call]

    def _seek(self, position: Position) -> None:
        self._resumed = position if position.legs else self._resumed
        self._start[0], self._start[1] = position.epoch, position.step

    def _position(self) -> Position:
        epoch, step = self._start.tolist()
        return Position(epoch, self._resumed.legs if epoch == self._resumed.epoch else (), step)


class _Steps(Iterator[Item]):
    """One worker's steps. Its state is what torchdata's `StatefulDataLoader` saves."""

    def __init__(self, pipeline: Pipeline, position: Position) -> None:
        worker = get_worker_info()
        self._pipeline, self._epoch, self._legs = pipeline, position.epoch, position.legs
        self._step = position.step + (worker.id if worker else 0)
        self._stride = worker.num_workers if worker else 1
        self._convert = _to_parcel if worker else to_tensors
        self._items: Generator[Item, None, None] | None = None
        if worker:  # a forked copy of the tokenizers' thread pool would hang
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def __next__(self) -> Item:
        if self._items is None:
            schedule = self._pipeline._schedule(self._epoch, self._legs)
            self._items = stream(schedule, self._step, self._stride, self._convert)
        item = next(self._items)
        self._step += self._stride
        return item

    def state_dict(self) -> dict[str, Any]:
        schedule = self._pipeline._schedule(self._epoch, self._legs)
        return resume.save(Position(self._epoch, self._legs, self._step), schedule)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = resume.load(state, self._pipeline._schedule)
        if position.legs:
            raise ValueError(
                "StatefulDataLoader cannot change the world size mid-epoch; Loader can."
            )
        self._epoch, self._step, self._items = position.epoch, position.step, None


def to_tensors(item: Item) -> Item:
    """A batch with its numeric arrays as tensors."""
    return item.apply(_tensor, lambda v: isinstance(v, np.ndarray) and v.dtype.kind in "biufc")


def _tensor(array: np.ndarray) -> torch.Tensor:
    usable = array.flags.writeable and array.flags.c_contiguous
    return torch.from_numpy(array if usable else array.copy())


def _to_parcel(item: Item) -> Item:
    item = to_tensors(item)
    return _Parcel(item, item.index, item.valid)


class _Parcel(Item):
    """A batch in a worker. It travels in few bytes, and arrives as a plain `Item`."""

    def __reduce__(self) -> tuple[Any, ...]:
        packed = self.apply(_Packed, _Packed.suits)
        return Item, (dict(packed), packed.index, packed.valid)


class _Packed:
    """Pickles as a tensor's bytes, with 64-bit integers in the narrowest type that holds them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    @staticmethod
    def suits(value: Any) -> bool:
        return (
            type(value) is torch.Tensor
            and value.dtype in (torch.int64, torch.int32, torch.bool, torch.float32, torch.float64)
            and value.is_cpu
            and value.layout == torch.strided
            and not value.requires_grad
            and value.nbytes <= _INLINE_BYTES * (4 if value.dtype == torch.int64 else 1)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        array = narrow = self._array
        if array.dtype == np.int64 and array.size > 1024:
            low, high = array.min(), array.max()
            fits = (
                t
                for t in (np.int8, np.uint16, np.int32)
                if np.iinfo(t).min <= low and high <= np.iinfo(t).max
            )
            narrow = array.astype(next(fits, np.int64))
        return _unpack, (narrow.tobytes(), narrow.dtype.str, array.dtype.str, array.shape)


def _unpack(content: bytes, sent: str, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, sent).astype(dtype).reshape(shape))
