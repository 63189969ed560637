"""Evenfeed with accelerate."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import Accelerator

from pipeline.bridges.common import is_filler, no_loss, require_split
from pipeline.bridges.documents import documents_apart
from pipeline.data.rows import Item
from pipeline.torch.evaluation import gather
from pipeline.torch.loader import Loader

__all__ = ["prepare_loader"]


def prepare_loader(accelerator: Accelerator, loader: Loader, *, checkpoint: bool = True) -> Loader:
    """The loader to use in place of this one. `accelerator.prepare` would leave it as it is.

    Its batches arrive on the accelerator's device, `accumulate` syncs on its last batch,
    `gather_for_metrics` leaves out its filler, `backward` takes a batch of filler alone for zero
    loss, and unless `checkpoint` is false, `save_state` includes its place.
    """
    config = accelerator.parallelism_config
    model_parallel = config.non_data_parallel_size // ulysses_size(accelerator) if config else 1
    prepared = Prepared(accelerator, loader, "accelerate", model_parallel)
    prepared._models = accelerator._models  # a list that grows as models are prepared
    if checkpoint:
        tell_deepspeed(accelerator, loader)
    if not isinstance(accelerator.backward, functools.partial):
        # accelerate cuts a suffix off the last batch, but filler can be in any step, on any rank.
        gather_for_metrics = functools.partial(_gather, accelerator, accelerator.gather_for_metrics)
        accelerator.gather_for_metrics = gather_for_metrics
        accelerator.backward = functools.partial(_backward, accelerator, accelerator.backward)
    if checkpoint:
        accelerator.register_for_checkpointing(prepared)
    return prepared


def ulysses_size(accelerator: Accelerator) -> int:
    """The size of a sequence group under DeepSpeed's sequence parallelism, else 1.

    Unlike those of a tensor-parallel group, its ranks each load rows of their own. DeepSpeed then
    takes their batches in turn, and cuts each across the group.
    """
    config = accelerator.parallelism_config
    return int(config.sp_size) if config and config.sp_backend == "deepspeed" else 1


def tell_deepspeed(accelerator: Accelerator, loader: Loader) -> None:
    """Put the recipe's batch size in DeepSpeed's settings: it cannot get it from a `Loader`."""
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if plugin is None:
        return
    layout = loader._schedule(loader._start()).layout
    size = 1 if layout.remainder == "ragged" else layout.width
    settings = plugin.deepspeed_config
    before, total = settings.get("train_micro_batch_size_per_gpu"), settings.get("train_batch_size")
    settings["train_micro_batch_size_per_gpu"] = size
    if isinstance(before, int) and isinstance(total, int):  # filled in from TrainingArguments
        settings["train_batch_size"] = total // before * size


class Prepared(Loader):
    """A loader that accelerate's `GradientState` can see, which reads these two attributes."""

    end_of_dataloader = False
    remainder = 0
    _models: Sequence[torch.nn.Module] = ()

    def __init__(
        self, accelerator: Accelerator, loader: Loader, framework: str, model_parallel: int
    ) -> None:
        process, processes = accelerator.process_index, accelerator.num_processes
        require_split(loader, framework, process, processes, model_parallel)
        vars(self).update(vars(loader))
        self._model_parallel = model_parallel
        self._state = accelerator.gradient_state
        if accelerator.device_placement:
            self.device = accelerator.device

    def __iter__(self) -> Iterator[Item]:
        epoch = self.epoch
        self._state._add_dataloader(self)
        try:
            with documents_apart(self._models, self):
                for batch in super().__iter__():
                    self.end_of_dataloader = self.epoch != epoch
                    yield batch
        finally:
            self.end_of_dataloader = False
            self._state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """The real rows of the latest batch's values, once from each data-parallel rank."""
        batch = self._last_marks
        if self._model_parallel > 1 and torch.distributed.get_rank() % self._model_parallel:
            batch = Item({}, batch.index, torch.zeros_like(torch.as_tensor(batch.valid)))
        return gather(batch, values)


def _gather(
    accelerator: Accelerator, original: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, Prepared):
        return original(input_data, use_gather_object)
    if getattr(input_data, "ndim", None) == 0:  # one number for the batch counts once for each row
        input_data = input_data.expand(torch.as_tensor(loader._last_marks.valid).numel())
    return loader.gather(input_data)


def _backward(accelerator: Accelerator, original: Any, loss: Any, **options: Any) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if isinstance(loader, Prepared) and is_filler(loader._last_marks.valid):
        given, loss = loss, no_loss(loss)
        given.data = loss.detach().clone()  # the caller goes on to log it
    return original(loss, **options)
