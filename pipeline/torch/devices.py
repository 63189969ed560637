"""Moving batches to a device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pipeline.data.rows import Item, changed


def on_device(batches: Iterator[Any], device: torch.device | None) -> Iterator[Any]:
    """The batches on a device. On CUDA, the next one is copied while the current one is in use."""
    if device is None:
        return batches
    if device.type == "cuda":
        return _overlapped(batches, device)
    return (_each(batch, lambda tensor: tensor.to(device)) for batch in batches)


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
