"""Moving batches to a device."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from pipeline.data.rows import Item, changed, moved, moves_itself

T = TypeVar("T")


def on_device(
    batches: Iterator[tuple[Any, T]], device: torch.device | None
) -> Iterator[tuple[tuple[Item, T], Any]]:
    """The batches on a device. On CUDA, the next one is copied while the current one is in use.

    Before each come an empty item that has its attributes on the CPU, to be read without waiting
    for the device, and whatever came along with the batch.
    """
    marks: collections.deque[tuple[Item, T]] = collections.deque()

    def noted(pair: tuple[Any, T]) -> Any:
        batch, extra = pair
        marks.append((batch.holding({}) if isinstance(batch, Item) else Item(), extra))
        return batch

    arriving: Iterator[Any] = map(noted, batches)
    if device is not None and device.type == "cuda":
        arriving = _overlapped(arriving, device)
    elif device is not None:
        arriving = (moved(batch, device) for batch in arriving)
    return ((marks.popleft(), batch) for batch in arriving)


def can_pin() -> bool:
    """Whether memory can be pinned. As for a DataLoader, it cannot on MPS."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return bool(accelerator and accelerator.type != "mps")


def _overlapped(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def copied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        # Only a copy from pinned memory runs in the background.
        return (value.pin_memory() if value.is_cpu else value).to(device, non_blocking=True)

    def send(batch: Any) -> tuple[Any, torch.cuda.Event]:
        with torch.cuda.stream(copying):
            return changed(batch, copied, moves_itself), copying.record_event()

    def receive(batch: Any, arrived: torch.cuda.Event) -> Any:
        computing = torch.cuda.current_stream(device)
        computing.wait_event(arrived)
        # Or the allocator could hand the memory to a later copy while it is still being read.
        changed(batch, lambda tensor: tensor.is_cuda and tensor.record_stream(computing))
        # Other objects hide their tensors, so they are moved on the stream that will use them.
        return moved(batch, device)

    sent = map(send, batches)
    current = next(sent, None)
    while current is not None:
        following = next(sent, None)
        yield receive(*current)
        current = following
