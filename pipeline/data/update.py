"""An update: the micro-batches that one rank has of one optimizer step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from pipeline.data.rows import Item, moved
from pipeline.util.distributed import DataParallel


class Update(list[Any]):
    """This rank's micro-batches of one optimizer step. It is what `GlobalBatch` yields."""

    def __init__(self, batches: Iterable[Any], marks: Iterable[Item], ranks: DataParallel) -> None:
        super().__init__(batches)
        # Each micro-batch's attributes, on the CPU. A collator or a framework may lose them.
        self._marks, self._ranks = list(marks), ranks
        self._total = _Total(sum(each._targets for each in self._marks), ranks)

    @property
    def targets(self) -> int:
        """What the loss counts over all ranks. See `GlobalBatch`'s `targets`.

        The first reading is an all-reduce, so every rank must read it, or none.
        """
        return self._total()

    @property
    def loss_weight(self) -> float:
        """The factor for a micro-batch's summed loss.

        With it, the mean that DDP or FSDP takes over the ranks is the mean over all `targets`.
        """
        return self._ranks.world_size / max(self.targets, 1)

    def holding(self, batches: Iterable[Any]) -> Update:
        """An update with the same attributes and other micro-batches."""
        other = Update(batches, (), self._ranks)
        vars(other).update(vars(self))
        return other

    def to(self, device: Any, non_blocking: bool = False) -> Update:
        """This update with its tensors on a device."""
        return self.holding(moved(batch, device, non_blocking) for batch in self)


class _Total:
    """A sum over the ranks, which is taken once for an update and all its copies."""

    def __init__(self, own: int, ranks: DataParallel) -> None:
        self._own, self._ranks = own, ranks
        self._sum: int | None = None

    def __call__(self) -> int:
        if self._sum is None:
            self._sum = self._ranks.sum(self._own)
        return self._sum


def each_batch(change: Callable[[Any], Any], item: Any) -> Any:
    """`change` of a row or a batch, or an update with `change` of each of its micro-batches."""
    return item.holding(map(change, item)) if isinstance(item, Update) else change(item)


def batches_of(item: Any) -> list[Any]:
    """The micro-batches of an update, or else the one row or batch."""
    return list(item) if isinstance(item, Update) else [item]
