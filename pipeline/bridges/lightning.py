"""Evenfeed with Lightning."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DeepSpeedStrategy

from pipeline.bridges import updates
from pipeline.bridges.common import no_loss, require_split, watching
from pipeline.data.columns import is_tensor
from pipeline.data.rows import Item, changed
from pipeline.epoch.resume import Position
from pipeline.torch.loader import Loader

__all__ = ["EvenfeedCallback"]


class _Update(NamedTuple):
    """Where a run stood after its latest optimizer step, or at the start of its epoch."""

    global_step: int
    position: Position
    batches: dict[str, int]  # Lightning's counts, for the "current" epoch and in "total"


class EvenfeedCallback(Callback):
    """Add it to a `Trainer` whose data comes from a `Loader`.

    Lightning sets the loader's epoch and saves its place by itself. This has it ask for the length
    in every epoch, checks the split, keeps packed documents apart, and keeps filler out of the
    loss, the logged means and the predictions.

    Under `GlobalBatch`, `training_step` gets micro-batches and returns their mean loss. This sets
    `accumulate_grad_batches`, and weighs that loss by the micro-batch's share of the targets.
    """

    def __init__(self) -> None:
        self._undo: list[contextlib.ExitStack] = []  # for training, and for validation within it
        self._loader: Loader | None = None  # the one that training is set up for
        self._last_update: _Update | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning passes each loader through this method, before it takes the length."""
        strategy = trainer.strategy
        if "process_dataloader" not in vars(strategy):
            strategy.process_dataloader = functools.partial(
                _in_micro_batches, trainer, trainer.accumulate_grad_batches
            )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if hook := vars(trainer.strategy).pop("process_dataloader", None):
            trainer.accumulate_grad_batches = hook.args[-1]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._loader = None
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.fit_loop.epoch_loop.restarted_on_train_batch_end and progress.is_last_batch:
            # Lightning would find that the saved epoch is over by comparing with the next one's
            # length. It is about to count one more batch as completed.
            progress.reset_on_run()
            progress.current.completed = -1
        loader = trainer.train_dataloader
        if isinstance(loader, updates.MicroBatches) and _has_deepspeed(trainer):
            engine = trainer.strategy.model  # which was built before the data, and counts by itself
            in_a_step = engine.train_micro_batch_size_per_gpu() * engine.dp_world_size
            engine.set_train_batch_size(loader.per_update * in_a_step)
        if isinstance(loader, updates.MicroBatches) and loader.step:
            # The updates so far may have had other numbers of micro-batches, on other ranks.
            shift = loader.step * loader.per_update - progress.current.processed
            for name, count in vars(progress.current).items():
                setattr(progress.current, name, count + shift)
        self.on_train_epoch_start(trainer, pl_module)  # which a resumed epoch goes without

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Have Lightning measure the loader again, now that its epoch and state are set."""
        loop, loader = trainer.fit_loop, trainer.train_dataloader
        if loader is not self._loader:  # Lightning may have reloaded it
            self._train_on(loader, trainer, pl_module)
        source, loop._data_source.instance = loop._data_source.instance, loader
        reloaded, loop._combined_loader = loop._last_train_dl_reload_epoch, None
        loop.setup_data()
        loop._data_source.instance, loop._last_train_dl_reload_epoch = source, reloaded
        self._note_update(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._last_update and trainer.global_step != self._last_update.global_step:
            self._note_update(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """One that is saved within an update goes back to where that began, as the weights do."""
        loader, last = self._loader, self._last_update
        if not loader or not last or "loops" not in checkpoint:
            return
        if trainer.global_step == last.global_step and loader._position() != last.position:
            saved = checkpoint["loops"]["fit_loop"]
            saved["state_dict"]["combined_loader"] = [loader._state_at(last.position)]
            progress = saved["epoch_loop.batch_progress"]
            for scope, batches in last.batches.items():
                progress[scope] = dict.fromkeys(progress[scope], batches)
            progress["is_last_batch"] = False

    def _note_update(self, trainer: Any) -> None:
        progress = trainer.fit_loop.epoch_loop.batch_progress
        batches = {scope: getattr(progress, scope).processed for scope in ("current", "total")}
        loader = trainer.train_dataloader
        if not loader.step:  # Lightning has yet to reset its count of the epoch before
            batches["current"] = 0
        self._last_update = _Update(trainer.global_step, loader._position(), batches)

    def _train_on(self, loader: Any, trainer: Any, module: Any) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(
                f"EvenfeedCallback needs a Loader to train on, not a {type(loader).__name__}."
            )
        if self._loader is not None:
            self._undo.pop().close()
        self._loader = loader
        self._begin(trainer, module, "training_step", [loader])
        if loader.meta.length is None:
            raise ValueError(
                "Lightning reads a batch ahead of an endless loader, and a checkpoint would lose "
                "that batch. End the recipe with Take(steps)."
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module, "validation_step", _loaders(trainer))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module, "test_step", _loaders(trainer))

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module, "predict_step", _loaders(trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._undo:
            self._undo.pop().close()

    on_validation_end = on_test_end = on_predict_end = on_train_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        while self._undo:
            self._undo.pop().close()

    def _begin(self, trainer: Any, module: Any, step: str, loaders: list[Any]) -> None:
        """Check the loaders, and wrap one of the module's steps until its loop ends."""
        layout, undo = trainer.distributed_sampler_kwargs or {}, contextlib.ExitStack()
        self._undo.append(undo)
        for loader in loaders:
            if isinstance(loader, Loader):
                if updates.makes_updates(loader) and step != "training_step":
                    raise updates.refusal(loader, step, "it makes no updates. Use Batch")
                require_split(
                    loader, "Lightning", layout.get("rank", 0), layout.get("num_replicas", 1)
                )
                loader._follow_tokenizers()
                check = functools.partial(
                    updates.require_same_length, loader, framework="Lightning"
                )
                undo.enter_context(_replaced(loader, "_check_steered", check))
                undo.enter_context(watching([module], loader))
                undo.callback(setattr, loader, "_without_filler", loader._without_filler)
                loader._without_filler = step != "training_step"
        wrapped = functools.partial(_step, trainer, step, loaders, getattr(module, step))
        undo.enter_context(_replaced(module, step, wrapped))


def _in_micro_batches(trainer: Any, stated: int, loader: Any) -> Any:
    """The loader for Lightning to iterate. `stated` is the user's `accumulate_grad_batches`."""
    if updates.makes_updates(loader) and not isinstance(loader, updates.MicroBatches):
        loader = updates.MicroBatches.of(loader)
        count = loader.count_for("Lightning", "accumulate_grad_batches", stated)
        if not trainer.lightning_module.automatic_optimization:
            why = "it leaves accumulating to the module. Use automatic optimization, or Batch"
            raise updates.refusal(loader, "Manual optimization", why)
        if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
            why = "the recipe decides how much is accumulated. Remove that callback"
            raise updates.refusal(loader, "GradientAccumulationScheduler", why)
        trainer.accumulate_grad_batches = count
    return type(trainer.strategy).process_dataloader(trainer.strategy, loader)


def _has_deepspeed(trainer: Any) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def _loaders(trainer: Any) -> list[Any]:
    loop = (
        trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._active_loop
    )
    return list(loop._combined_loader.flattened)


@contextlib.contextmanager
def _replaced(module: Any, name: str, method: Any) -> Iterator[None]:
    """Give an object another method for a while. Lightning reads the signature of the old one."""
    earlier = vars(module).get(name)
    vars(module)[name] = functools.update_wrapper(method, getattr(module, name))
    try:
        yield
    finally:
        del vars(module)[name]
        if earlier is not None:
            vars(module)[name] = earlier


def _step(
    trainer: Any, step: str, loaders: list[Any], original: Any, batch: Any, *args: Any
) -> Any:
    # With several loaders, Lightning passes the number of the current one last.
    loader = loaders[args[-1] if len(loaders) > 1 else 0]
    marks = loader._last_marks if isinstance(loader, Loader) else Item()
    if marks.valid is None:
        return original(batch, *args)
    if isinstance(batch, dict) and getattr(batch, "valid", None) is None:
        # Precision plugins and DDP rebuild the batch, without its attributes.
        batch = marks.holding(batch).to(trainer.strategy.root_device)
    module, real = trainer.lightning_module, int(np.count_nonzero(marks.valid))
    with _replaced(module, "log", functools.partial(_log, module.log, real, trainer)):
        result = original(batch, *args)
    weight = float(bool(real))
    if isinstance(loader, updates.MicroBatches):
        updates.require_known_targets(loader, marks, [module])
        # Lightning divides by the number of micro-batches, and DeepSpeed does so again.
        weight = loader.weight * (loader.per_update if _has_deepspeed(trainer) else 1)
    if result is None or weight == 1:
        return result
    if step == "predict_step":
        return changed(result, lambda rows: rows[:0], _holds_predictions)
    if step != "training_step":
        return result
    if isinstance(result, Mapping):
        return {**result, "loss": updates.weighted(result["loss"], weight)}
    return updates.weighted(result, weight)


def _holds_predictions(value: Any) -> bool:
    """Whether this is an array or a plain list, and not something that holds several of those."""
    if isinstance(value, list):
        return not any(is_tensor(each) and each.ndim for each in value)
    return getattr(value, "ndim", 0) > 0


def _log(
    original: Any, real: int, trainer: Any, name: str, value: Any, *args: Any, **options: Any
) -> None:
    """Log a value with the weight of the batch's real rows, unless it is given another."""
    is_number = not isinstance(value, torch.nn.Module)  # a torchmetrics metric is a module
    if not real and is_number:
        value, options["batch_size"] = no_loss(torch.as_tensor(value).detach()), 0
    elif options.get("batch_size") is None:
        options["batch_size"] = real
    on_step = trainer.training if options.get("on_step") is None else options["on_step"]
    if on_step and is_number and options.get("reduce_fx", "mean") in ("mean", torch.mean):
        # A step's value has no weight in Lightning, so that of filler is not logged at all.
        weight = options["batch_size"]
        if options.get("sync_dist") and trainer.world_size > 1:
            value, weight = _mean_of_ranks(trainer, value, weight, options.get("sync_dist_group"))
        if not weight:
            return
    options["batch_size"] *= trainer.world_size  # Lightning averages weights by integer division
    original(name, value, *args, **options)


def _mean_of_ranks(trainer: Any, value: Any, weight: int, group: Any) -> tuple[Any, float]:
    """The weighted mean of the ranks' values, and the sum of their weights."""
    number = torch.as_tensor(value, dtype=torch.float32, device=trainer.strategy.root_device)
    own = torch.stack([number.detach().reshape(()), number.new_ones(())]) * weight
    total, weights = trainer.strategy.reduce(own, group, "sum")
    return total / weights, float(weights)
