"""Where the next pass over a `TorchDataset` begins.

A stock DataLoader tells its dataset nothing, and each worker has a copy of that. So the epoch is
kept in shared memory, and each worker notes there how far it has got.
"""

from __future__ import annotations

from typing import Any

import torch

_MOST_WORKERS = 1024
_MOST_PREFETCHED = 8  # items of one worker; a loop that gets no further has only peeked
_DONE = -1


class SharedEpoch:
    """The epoch of the next pass. It goes up when all workers have made their last item."""

    def __init__(self, epoch: int) -> None:
        # The epoch, and then for each worker the items that it has made of it, or `_DONE`.
        self._numbers = torch.zeros(1 + _MOST_WORKERS, dtype=torch.int64, device="cpu")
        self._numbers.share_memory_()  # type: ignore[no-untyped-call]
        self.set(epoch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._numbers.share_memory_()  # type: ignore[no-untyped-call]

    def get(self) -> int:
        """The epoch."""
        return int(self._numbers[0])

    def set(self, epoch: int) -> None:
        """Have the next pass begin at the start of an epoch."""
        self._numbers[1:] = 0
        self._numbers[0] = epoch

    def was_broken_off(self, worker: int) -> bool:
        """Whether this worker was far into the last pass, and that did not end."""
        return int(self._numbers[1 + worker]) > _MOST_PREFETCHED

    def note(self, epoch: int, worker: int, made: int) -> None:
        """A worker has made so many items of an epoch."""
        numbers = self._numbers.numpy()
        if numbers[0] == epoch:
            numbers[1 + worker] = made

    def note_end(self, epoch: int, worker: int, workers: int) -> None:
        """A worker has made its last item of an epoch."""
        self.note(epoch, worker, _DONE)
        if self.get() == epoch and bool((self._numbers[1 : 1 + workers] == _DONE).all()):
            self.set(epoch + 1)
