"""Evenfeed with Lightning."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback

from pipeline.bridges.common import is_filler, no_loss, require_split
from pipeline.data.rows import Item
from pipeline.torch.loader import Loader

__all__ = ["EvenfeedCallback"]


class EvenfeedCallback(Callback):
    """Add it to a `Trainer` whose training data is a `Loader`.

    Lightning sets the loader's epoch and saves its place by itself. This has it ask for the length
    in every epoch, checks the split, and takes a batch of filler alone for zero loss.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, Loader):
            raise TypeError(
                f"EvenfeedCallback needs a Loader to train on, not a {type(loader).__name__}."
            )
        layout = trainer.distributed_sampler_kwargs or {}
        require_split(loader, "Lightning", layout.get("rank", 0), layout.get("num_replicas", 1))
        if loader.meta.length is None:
            raise ValueError(
                "Lightning reads a batch ahead of an endless loader, and a checkpoint would lose "
                "that batch. End the recipe with Take(steps)."
            )
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.fit_loop.epoch_loop.restarted_on_train_batch_end and progress.is_last_batch:
            # Lightning would find that the saved epoch is over by comparing with the next one's
            # length. It is about to count one more batch as completed.
            progress.reset_on_run()
            progress.current.completed = -1
        self.on_train_epoch_start(trainer, pl_module)  # which a resumed epoch goes without
        pl_module.training_step = functools.update_wrapper(
            functools.partial(_training_step, trainer, pl_module.training_step),
            pl_module.training_step,
        )

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Have Lightning measure the loader again, now that its epoch and state are set."""
        loop, loader = trainer.fit_loop, trainer.train_dataloader
        source, loop._data_source.instance = loop._data_source.instance, loader
        loop._combined_loader = None
        loop.setup_data()
        loop._data_source.instance = source

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        vars(pl_module).pop("training_step", None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def _training_step(trainer: Any, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    marks = trainer.train_dataloader._last_marks
    if isinstance(batch, dict) and getattr(batch, "valid", None) is None:
        # Precision plugins and DDP rebuild the batch, without its attributes.
        batch = Item(batch, marks.index, marks.valid).to(trainer.strategy.root_device)
    result = original(batch, *args, **kwargs)
    if result is None or not is_filler(marks.valid):
        return result
    if isinstance(result, Mapping):
        return {**result, "loss": no_loss(result["loss"])}
    return no_loss(result)
