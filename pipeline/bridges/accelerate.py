"""Evenfeed with accelerate."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.scheduler import AcceleratedScheduler

from pipeline.bridges import updates
from pipeline.bridges.common import is_filler, no_loss, require_split, watching
from pipeline.bridges.documents import refusal
from pipeline.data.fields import POSITIONS
from pipeline.data.rows import Item
from pipeline.epoch.resume import Position
from pipeline.epoch.schedule import Schedule
from pipeline.torch.evaluation import gather
from pipeline.torch.loader import Loader

__all__ = ["prepare_loader"]


def prepare_loader(accelerator: Accelerator, loader: Loader, *, checkpoint: bool = True) -> Loader:
    """The loader to use in place of this one. `accelerator.prepare` refuses a `Loader`.

    Its batches arrive on the accelerator's device, `accumulate` syncs on its last batch,
    `gather_for_metrics` leaves out its filler, `backward` takes a batch of filler alone for zero
    loss, and unless `checkpoint` is false, `save_state` includes its place.

    Under `GlobalBatch` it yields the micro-batches one by one. `accumulate` then syncs at the end
    of each update, and `backward` weighs a mean loss by the micro-batch's share of the targets.
    """
    config = accelerator.parallelism_config
    model_parallel = config.non_data_parallel_size // ulysses_size(accelerator) if config else 1
    kind = _PreparedMicroBatches if updates.makes_updates(loader) else Prepared
    prepared = kind(accelerator, loader, "accelerate", model_parallel)
    prepared._is_for_evaluation = not checkpoint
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
    if updates.makes_updates(loader):
        stated = settings.get("gradient_accumulation_steps")
        option, stated = "gradient_accumulation_steps", stated if isinstance(stated, int) else 1
        size = settings[option] = updates.accumulation(loader, f"DeepSpeed's {option}", stated)
        settings["train_batch_size"] = size * loader.pipeline._topology().world_size
    elif isinstance(before, int) and isinstance(total, int):  # filled in from TrainingArguments
        settings["train_batch_size"] = total // before * size


class Prepared(Loader):
    """A loader that accelerate's `GradientState` can see, which reads these two attributes."""

    end_of_dataloader = False
    remainder = 0
    _is_for_evaluation = False
    _is_bridged = True
    _last_loss: torch.Tensor | None = None  # of a batch with a real row

    def __init__(
        self, accelerator: Accelerator, loader: Loader, framework: str, model_parallel: int
    ) -> None:
        process, processes = accelerator.process_index, accelerator.num_processes
        require_split(loader, framework, process, processes, model_parallel)
        vars(self).update(vars(loader))
        self._is_taken_over, loader._is_taken_over = False, True
        self._follow_tokenizers()
        config = accelerator.parallelism_config
        if updates.makes_updates(self) and config and config.cp_size * config.sp_size > 1:
            why = "it weighs the parts of a sequence by itself. Use Batch"
            raise updates.refusal(self, "Context or sequence parallelism", why)
        self._accelerator, self._model_parallel = accelerator, model_parallel
        self._state, self._is_own_loop = accelerator.gradient_state, framework == "accelerate"
        self._update_start: Position | None = None  # where the update that is under way began
        if accelerator.device_placement:
            self.device = accelerator.device

    def __iter__(self) -> Iterator[Item]:
        if self._is_for_evaluation:
            self.set_epoch(self.epoch)  # so it begins at the start, also after a break
        elif self._is_own_loop:
            _require_one_step_for_each_update(self._accelerator)
        self._leave_broken_pass()
        epoch, start = self.epoch, self._start()
        self._state._add_dataloader(self)
        try:
            with self.watching(self._accelerator._models if self._is_own_loop else []):
                for batch in super().__iter__():
                    self._require_whole_documents(batch)
                    self.end_of_dataloader, self._update_start = self.epoch != epoch, start
                    yield batch
                    start = self._position() if self._state.sync_gradients else start
        finally:
            self.end_of_dataloader = False
            self._state._remove_dataloader(self)

    def _check_steered(self, schedule: Schedule) -> None:
        if not self._is_own_loop:
            updates.require_same_length(self, schedule, "Trainer")

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole update. The gradients of a later part are not saved."""
        if self._update_start is not None and self._is_own_loop and not self._state.sync_gradients:
            return self._state_at(self._update_start)
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._update_start = None
        self._accelerator.step -= self._accelerator.step % self._state.num_steps

    def watching(self, models: Iterable[torch.nn.Module]) -> AbstractContextManager[None]:
        """A block within which some models take this loader's batches rightly."""
        models = () if self._has_context_parallelism else models
        return watching(models, self, sharded=ulysses_size(self._accelerator) > 1)

    @property
    def _has_context_parallelism(self) -> bool:
        config = self._accelerator.parallelism_config
        return bool(config and config.cp_size > 1)

    def _require_whole_documents(self, batch: Any) -> None:
        if (
            self._has_context_parallelism
            and self.pipeline._traits_so_far().packed
            and POSITIONS in batch
        ):
            raise refusal("Context parallelism", "its attention is causal over the whole row")

    def gather(self, values: Any) -> Any:
        """The real rows of the latest batch's values, once from each data-parallel rank."""
        batch = self._last_marks
        is_peer = self._model_parallel > 1 and torch.distributed.get_rank() % self._model_parallel
        if is_peer and batch._group is None:
            batch = Item({}, batch.index, torch.zeros_like(torch.as_tensor(batch.valid)))
        return gather(batch, values)


class _PreparedMicroBatches(Prepared, updates.MicroBatches):
    def __init__(self, accelerator: Accelerator, *arguments: Any) -> None:
        super().__init__(accelerator, *arguments)
        option = "gradient_accumulation_steps"
        count = self.count_for("accelerate", option, accelerator.gradient_accumulation_steps)
        accelerator.gradient_accumulation_steps = count

    def __iter__(self) -> Iterator[Item]:
        for batch in super().__iter__():
            updates.require_known_targets(self, self._last_marks, self._accelerator._models)
            self.end_of_dataloader &= self.is_at_end_of_update
            self._accelerator.step = self.place  # `accumulate` counts one more, and syncs by that
            yield batch

    @property
    def is_at_end_of_update(self) -> bool:
        return self.place == self.per_update - 1


def _require_one_step_for_each_update(accelerator: Accelerator) -> None:
    """A prepared scheduler steps once for each rank, as suits a length from before the split."""
    for scheduler in accelerator._schedulers if accelerator.num_processes > 1 else ():
        is_own = type(scheduler) is AcceleratedScheduler  # DeepSpeed steps the others
        if is_own and scheduler.step_with_optimizer and not scheduler.split_batches:
            raise ValueError(
                f"A prepared scheduler takes {accelerator.num_processes} steps for each update, "
                "and the loader's length is that of one rank, so it would run out early. Keep it "
                "out of accelerator.prepare, and step it if accelerator.sync_gradients."
            )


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
        if loader._last_loss is not None:  # the caller goes on to log it
            given.data = loader._last_loss.clone()
    elif isinstance(loader, Prepared):
        loader._last_loss = loss.detach().clone()
    if isinstance(loader, _PreparedMicroBatches):
        if accelerator.sync_gradients != loader.is_at_end_of_update:
            why = "put each micro-batch's step into `with accelerator.accumulate(model):`"
            raise updates.refusal(loader, "A step that does not accumulate", why)
        weight = loader.weight
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            # Its engine may have been built before the loader, and so with another count.
            weight, options["scale_wrt_gas"] = weight / loader.per_update, False
        loss = updates.weighted(loss, weight)
    return original(loss, **options)
