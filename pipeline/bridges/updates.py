"""Updates for frameworks that accumulate gradients by themselves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pipeline.bridges.common import no_loss
from pipeline.data.columns import is_tensor
from pipeline.data.fields import IGNORED, LABELS
from pipeline.data.rows import Item
from pipeline.epoch.schedule import Schedule
from pipeline.torch.loader import Loader
from pipeline.torch.tensors import to_tensors


def makes_updates(loader: Any) -> bool:
    """Whether this is a loader whose recipe has a `GlobalBatch`."""
    return isinstance(loader, Loader) and bool(loader.pipeline._traits_so_far().updating)


def refusal(loader: Loader, what: str, why: str) -> ValueError:
    """The error for something that cannot work with a loader's `GlobalBatch`."""
    return ValueError(
        f"{what} cannot work with {loader.pipeline._traits_so_far().updating}: {why}."
    )


def accumulation(loader: Loader, option: str = "", stated: int = 1) -> int:
    """The most micro-batches in an update. Raises if a framework's option states another number."""
    updates: Any = loader.pipeline._schedule(0).updates
    counts = updates.micro_batches_when_full()
    if stated != 1 and counts != [stated]:
        each = " or ".join(map(str, counts))
        why = f"on these ranks an update has {each} micro-batches. Leave {option} out"
        raise refusal(loader, f"{option}={stated}", why)
    return int(counts[-1])


def require_same_length(loader: Loader, steered: Schedule, framework: str) -> None:
    """Raise if a block could shorten an epoch, whose length a trainer has taken already."""
    has_blocks = any(change.gaps for change in steered.context.journal.changes)
    mix, updates = steered.shape.weave, steered.updates
    is_steady = (mix and mix.holds_shares) or (updates and updates.endless)
    if has_blocks and not is_steady:
        why = "its schedule does not follow a shorter epoch. Add Repeat(), and state the steps"
        raise refusal(loader, f"Blocking rows under {framework}", why)


def counts_tokens(models: Iterable[torch.nn.Module]) -> bool:
    """Whether a model's labels are known to be a sequence of tokens, whatever their shape."""
    configs = (getattr(module, "config", None) for model in models for module in model.modules())
    return any(getattr(config, "is_encoder_decoder", False) is True for config in configs)


def require_known_targets(loader: Loader, marks: Item, models: Iterable[torch.nn.Module]) -> None:
    """Raise if neither the recipe nor the model tells what a micro-batch's loss is a mean over."""
    if marks._is_guess and not counts_tokens(models):
        raise ValueError(
            "A row has several labels, so the loss may be a mean over those, or over rows as CTC's "
            f"is. Give {loader.pipeline._traits_so_far().updating} targets='tokens', "
            "targets='rows', or a function that counts them in a batch."
        )


def weighted(loss: torch.Tensor, weight: float) -> torch.Tensor:
    """A micro-batch's mean loss, times a weight. That is 0 if the mean is over nothing."""
    return loss * weight if weight else no_loss(loss)


class MicroBatches(Loader):
    """A loader's updates as one stream of micro-batches, with as many for each update.

    `len` counts micro-batches, while `step`, `seek` and the state still count updates.
    """

    per_update: int
    place: int  # of the latest micro-batch in its update
    weight: float  # for that one's mean loss, which the framework divides by `per_update`

    @classmethod
    def of(cls, loader: Loader) -> MicroBatches:
        """A view that shares its epoch and its place with the loader."""
        view = object.__new__(cls)
        view.__dict__ = vars(loader)
        return view

    def count_for(self, framework: str, option: str, stated: int) -> int:
        """Settle `per_update`, given the value of the framework's option for it."""
        gather = self.pipeline._shape().gather
        if gather and len(set(gather.sizes.values())) > 1:
            raise refusal(
                self,
                framework,
                "it accumulates a fixed number of micro-batches, and in a ramp that changes. Use "
                "Trainer or a loop of your own, or resume with another size and allow_changes",
            )
        self.per_update = accumulation(self, option, stated)
        return self.per_update

    def __len__(self) -> int:
        return super().__len__() * self.per_update

    def __iter__(self) -> Iterator[Item]:
        update: Any
        for update in super().__iter__():
            factor = update.loss_weight * self.per_update
            pairs = list(zip(update, update._marks, strict=True))
            pairs += [tuple(map(_as_filler, pairs[-1]))] * (self.per_update - len(pairs))
            for place, (batch, marks) in enumerate(pairs):
                self._last_marks, self.place = to_tensors(marks.copy()), place
                self.weight = marks._targets * factor
                yield batch


def _as_filler(batch: Any) -> Any:
    """A copy that counts for nothing, to make up a short update."""
    if not isinstance(batch, Item):
        return batch
    names = (name for name in batch if name.endswith(("label", LABELS)) and is_tensor(batch[name]))
    filler = batch.holding(batch | {n: torch.full_like(batch[n], IGNORED) for n in names})
    filler.valid = (torch if is_tensor(batch.valid) else np).zeros_like(batch.valid)
    filler._targets = 0
    return filler
