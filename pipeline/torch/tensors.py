"""Batches as tensors, and sending them from a worker in few bytes."""

from __future__ import annotations

import math
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from pipeline.data.rows import Item, changed
from pipeline.torch.sending import Sent, received

# A tensor sent through shared memory costs about 1 ms and a file descriptor. Up to these sizes it
# is quicker to send the bytes. Padded integers shrink about twentyfold on the way.
_INLINE_BYTES = 2**18
_INLINE_INT64_BYTES = 2**22
_SHARED_MEMORY = "/dev/shm"
_SPARE_BYTES = 32 * 2**20  # for what other processes are allocating at the same moment
_WORTH_SHRINKING = 1024
_NARROW_TYPES = [np.iinfo(dtype) for dtype in (np.int8, np.uint16, np.int32, np.int64)]


def to_tensors(item: Item) -> Item:
    """Turn the numeric arrays of a new batch into tensors, in place."""
    for name, value in item.items():
        item[name] = _tensors(value)
    item.index, item.valid = _tensors(item.index), _tensors(item.valid)
    return item


def to_parcel(item: Item) -> Item:
    """The same, for a batch that is about to leave a worker."""
    return _Parcel.of(to_tensors(item))


def _tensors(value: Any) -> Any:
    if _is_numbers(value):
        return torch.from_numpy(value if value.flags.carray else value.copy())
    return changed(value, _tensors, _is_numbers)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


class _Parcel(Item):
    """It arrives as a plain `Item`."""

    @classmethod
    def of(cls, item: Item) -> _Parcel:
        parcel = cls(item)
        vars(parcel).update(vars(item))
        return parcel

    def __copy__(self) -> Item:  # as DataLoader's default_convert makes one
        return self.of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return received, (Sent(self.apply(_for_sending, _is_plain)),)


def shared_bytes(count: int) -> torch.Tensor | None:
    """So many bytes of shared memory, or None if that or file descriptors are running short."""
    if not _has_room(count) or not _has_descriptors():
        return None
    try:
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))  # type: ignore[no-untyped-call]
    except RuntimeError:  # another process has taken the room meanwhile
        return None


def discard_shared_of(pid: int) -> None:
    """Free what a dead process was just making. Under its other strategy, torch sees to that."""
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":  # type: ignore[no-untyped-call]
        for path in Path(_SHARED_MEMORY).glob(f"torch_{pid}_*"):
            path.unlink(missing_ok=True)


def _has_room(count: int) -> bool:
    """Touching shared memory beyond what /dev/shm holds would kill the process."""
    if not os.path.isdir(_SHARED_MEMORY):
        return True
    return shutil.disk_usage(_SHARED_MEMORY).free > 4 * count + _SPARE_BYTES


def _has_descriptors() -> bool:
    """Whether at most a third of the file descriptors are in use. To send a tensor takes two."""
    try:
        return 3 * len(os.listdir("/dev/fd")) < os.sysconf("SC_OPEN_MAX")
    except FileNotFoundError:  # Windows, whose shared memory takes none
        return True
    except OSError:
        return False


def _is_plain(value: Any) -> bool:
    plain = type(value) is torch.Tensor and value.layout == torch.strided
    return plain and value.is_cpu and not value.requires_grad


def _for_sending(tensor: torch.Tensor) -> Any:
    """A tensor in the form that is the cheapest to send, of those that there is room for."""
    if tensor.dtype == torch.int64 and tensor.nbytes <= _INLINE_INT64_BYTES:
        return _Packed(tensor)
    shared = shared_bytes(tensor.nbytes) if tensor.nbytes > _INLINE_BYTES else None
    if shared is None:
        return _Raw(tensor)
    return _Shared(shared.view(tensor.dtype).view(tensor.shape).copy_(tensor))


class _Shared:
    """It arrives as the tensor, which is copied out of shared memory if descriptors are short."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (Sent(self._tensor),)


def _kept(sent: Any) -> torch.Tensor:
    tensor: torch.Tensor = received(sent)
    return tensor if _has_descriptors() else tensor.clone()


class _Raw:
    """It arrives as the tensor, whatever its type."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        content = (
            self._tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        )
        return _from_bytes, (content, self._tensor.dtype, tuple(self._tensor.shape))


def _from_bytes(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
    return tensor


class _Packed:
    """It arrives as the tensor, which is of 64-bit integers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        array = self._array
        if array.size < _WORTH_SHRINKING:
            return _unpack, (array.tobytes(), array.dtype.str, array.shape)
        low, high = int(array.min()), int(array.max())
        narrow = next(kind.dtype for kind in _NARROW_TYPES if kind.min <= low and high <= kind.max)
        content = pa.compress(array.astype(narrow, order="C"), "lz4_raw", asbytes=True)
        return _expand, (content, narrow.str, array.shape)


def _unpack(content: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())


def _expand(content: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    narrow = np.frombuffer(pa.decompress(content, size, "lz4_raw"), dtype)
    return torch.from_numpy(narrow.reshape(shape).astype(np.int64))
