"""Moving batches to a device."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from pipeline.data.rows import Item, changed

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

    moved: Iterator[Any] = map(noted, batches)
    if device is not None and device.type == "cuda":
        moved = _overlapped(moved, device)
    elif device is not None:
        moved = (_each(batch, lambda tensor: tensor.to(device)) for batch in moved)
    return ((marks.popleft(), batch) for batch in moved)


def _each(batch: Any, change: Any) -> Any:
    """Change every tensor of a batch, or of whatever a `collate_fn` has made of it."""
    return batch.apply(change) if isinstance(batch, Item) else changed(batch, change)


def _overlapped(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def send(batch: Any) -> tuple[Any, torch.cuda.Event]:
        with torch.cuda.stream(copying):
            # Only a copy from pinned memory runs in the background.
            moved = _each(
                batch, lambda t: (t.pin_memory() if t.is_cpu else t).to(device, non_blocking=True)
            )
        return moved, copying.record_event()

    def receive(batch: Any, copied: torch.cuda.Event) -> Any:
        computing = torch.cuda.current_stream(device)
        computing.wait_event(copied)
        # Or the allocator could hand the memory to a later copy while it is still being read.
        _each(batch, lambda tensor: tensor.record_stream(computing))
        return batch

    sent = map(send, batches)
    current = next(sent, None)
    while current is not None:
        following = next(sent, None)
        yield receive(*current)
        current = following
