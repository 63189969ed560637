"""Evenfeed with transformers' `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from pipeline.bridges import updates
from pipeline.bridges.accelerate import Prepared, tell_deepspeed, ulysses_size
from pipeline.bridges.common import is_filler
from pipeline.bridges.options import check_options
from pipeline.core import Pipeline
from pipeline.data.columns import is_tensor
from pipeline.data.fields import BOUNDS, IGNORED, LABELS, NO_CACHE, POSITIONS
from pipeline.data.rows import Item, changed
from pipeline.data.targets import count_targets
from pipeline.data.update import Update, batches_of
from pipeline.epoch.resume import Position
from pipeline.torch.loader import Loader
from pipeline.util.randomness import RandomState

__all__ = ["Trainer", "TrainerMixin"]

_STATE_FILE = "loader_state.json"

_Base: Any = object  # at run time, whichever Trainer follows among the bases


class _UpdateStart(NamedTuple):
    """Where a run stood before it fetched the batches of an update."""

    global_step: int
    position: Position
    random: RandomState


class TrainerMixin(_Base):
    """Lets a `Trainer` take recipes, or loaders, as its datasets. Put it first among the bases.

    The recipe decides the batches. An argument about data that it does not meet is reported.
    """

    _prepared: type[Prepared] = Prepared
    _label_key = "labels"
    _label_columns: tuple[str, ...] = ("label",)  # which are passed on under that key

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        positional = inspect.signature(super().__init__).bind_partial(*args).arguments
        self._given_collator = {**positional, **kwargs}.get("data_collator")
        self._loader: Any = None
        self._evaluated: Prepared | None = None
        self._indices: list[np.ndarray] = []
        self._losses: list[np.ndarray] = []  # each evaluated batch's mean loss, and its targets
        self._filler, self._first_step, self._loaded = False, 0, None
        self._update_start: _UpdateStart | None = None
        self._weight: float | None = None  # for the mean loss of the micro-batch in hand
        # On the instance, so that they also cover a subclass's own methods.
        self.compute_loss: Any = functools.partial(self._loss, self.compute_loss)
        self.training_step: Any = functools.partial(self._take_step, self.training_step)

    def get_train_dataloader(self) -> Any:
        if self._loader is None or self._loaded is not self.train_dataset:
            self._load_training_data()
        return super().get_train_dataloader() if self._loader is None else self._loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._loader is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return self._loader_for(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader_for(test_dataset) or super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, Loader):
            return dataloader.meta.total_rows
        return super().num_examples(dataloader)

    def _load_training_data(self) -> None:
        self._loader = self._loader_for(self.train_dataset, training=True)
        self._loaded, self._first_step, self._update_start = self.train_dataset, 0, None

    def _loader_for(self, data: Any, training: bool = False) -> Prepared | None:
        if isinstance(data, Pipeline):
            args = self.args
            pin = args.dataloader_pin_memory and args.device.type == "cuda"
            data = Loader(
                data,
                args.dataloader_num_workers,
                pin_memory=pin,
                persistent_workers=args.dataloader_persistent_workers,
                prefetch_factor=args.dataloader_prefetch_factor,
                multiprocessing_context=args.dataloader_multiprocessing_context
                if args.dataloader_num_workers
                else None,
            )
        if not isinstance(data, Loader):
            return None
        self._check_batches(data)
        if updates.makes_updates(data):
            self._take_updates(data, training)
        check_options(self.args, data.pipeline._traits_so_far(), training, self._self_set_options)
        model_parallel = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        peers = model_parallel // ulysses_size(self.accelerator)
        loader = self._prepared(self.accelerator, data, "Trainer", peers)
        loader._is_for_evaluation = not training
        loader._without_filler = True  # not every loss knows -100
        return loader

    @property
    def _self_set_options(self) -> tuple[str, ...]:
        """The arguments that the trainer's library changes by itself."""
        return ()

    @property
    def _turns(self) -> int:
        """How many steps of the model each batch of the loader comes to."""
        return ulysses_size(self.accelerator)

    def _check_batches(self, loader: Loader) -> None:
        traits = loader.pipeline._traits_so_far()
        if not traits.batched and not loader._options.get("collate_fn"):
            raise ValueError("Trainer needs batches. End the recipe with Batch(size) | Collate().")
        given = self._given_collator
        if given is not None and given is not getattr(traits.collated, "fn", None):
            raise ValueError(
                "data_collator does not reach a recipe, which collates by itself. End the recipe "
                "with Collate(fn=data_collator), or leave data_collator out."
            )

    # Epochs. Trainer takes them all for as long as the first, and finds its place by division.

    def _inner_training_loop(
        self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any
    ) -> Any:
        self._load_training_data()
        if self._loader is not None and resume_from_checkpoint:
            saved = json.loads(Path(resume_from_checkpoint, _STATE_FILE).read_text())
            self._first_step = saved["global_step"]
            if self.args.ignore_data_skip:
                self._loader.set_epoch(saved["loader"]["epoch"])
            else:
                self._require_whole_turns(self._first_step, "The checkpoint's step")
                self._loader.load_state_dict(saved["loader"])
        if self._loader is not None and self.args.save_strategy == "steps":
            self._require_whole_turns(max(int(self.args.save_steps), 1), "save_steps")
        with contextlib.ExitStack() as stack:
            if self._loader is not None:
                tell_deepspeed(self.accelerator, self._loader)
                stack.enter_context(self._loader.watching([self.model]))
            return super()._inner_training_loop(
                *args, resume_from_checkpoint=resume_from_checkpoint, **kwargs
            )

    def _require_whole_turns(self, steps: int, what: str) -> None:
        each = self.args.gradient_accumulation_steps
        if steps * each % self._turns:
            raise ValueError(
                f"{what} has to be a multiple of {self._turns // math.gcd(self._turns, each)}, or "
                "a resumed run would skip the batch that the trainer has in hand."
            )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, per_epoch, examples, samples, batch, steps, most = (
            super().set_initial_training_values(args, dataloader)
        )
        if dataloader is not self._loader or dataloader.meta.length is None:
            return epochs, per_epoch, examples, samples, batch, steps, most
        accumulation, epoch = args.gradient_accumulation_steps, dataloader.epoch
        total = self._first_step - self._steps_done() // accumulation
        while total < args.max_steps if args.max_steps > 0 else epoch < args.num_train_epochs:
            length = self._turns * len(
                dataloader if epoch == dataloader.epoch else dataloader.pipeline.at_epoch(epoch)
            )
            if not length:
                raise ValueError(f"The training recipe has no batches in epoch {epoch}.")
            share = 1 if args.max_steps > 0 else min(args.num_train_epochs - epoch, 1)
            total, epoch = total + math.ceil(share * math.ceil(length / accumulation)), epoch + 1
        batch = (dataloader.meta.global_batch_size or 0) * accumulation or batch
        most = args.max_steps if args.max_steps > 0 else total
        return epoch, per_epoch, examples, samples, batch, steps, most

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        estimate = super()._init_training_state(*args, **kwargs)
        return estimate if self._loader is None else (self._loader.epoch, self._steps_done())

    def _steps_done(self) -> int:
        start = self._loader._start()
        return int(start.earlier_steps + start.step) * self._turns

    def _run_epoch(self, **arguments: Any) -> Any:
        loader = self._loader
        if loader is not None and loader.meta.length is not None:
            loader.set_epoch(arguments["epoch"])
            steps = len(loader) * self._turns
            per_epoch = math.ceil(steps / self.args.gradient_accumulation_steps)
            arguments.update(steps_in_epoch=steps, num_update_steps_per_epoch=per_epoch)
        return super()._run_epoch(**arguments)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """One that is saved within an update, as on SIGTERM, goes back to where that began."""
        start = self._update_start
        is_within = start is not None and start.global_step == self.state.global_step
        if self._loader is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            position = start.position if start and is_within else self._loader._position()
            saved = {
                "global_step": self.state.global_step,
                "loader": self._loader._state_at(position),
            }
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        with RandomState(device=True):
            if start and is_within:
                start.random.restore()
            super()._save_checkpoint(model, trial)

    # Filler.

    def get_batch_samples(self, epoch_iterator: Any, *args: Any) -> Any:
        if self._loader is not None:
            position, random = self._loader._position(), RandomState(device=True)
            self._update_start = _UpdateStart(self.state.global_step, position, random)
        batches = (self._for_model(batch, self._loader) for batch in epoch_iterator)
        return super().get_batch_samples(batches, *args)

    def _load_rng_state(self, *args: Any) -> None:
        """A resumed run does this once it has fetched its first update."""
        super()._load_rng_state(*args)
        start = self._update_start
        self._update_start = start and start._replace(random=RandomState(device=True))

    def _take_step(
        self, training_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(inputs, Update):
            return self._accumulated(training_step, model, inputs)
        self._filler = getattr(inputs, "_all_filler", False)
        loss = training_step(model, inputs, *args, **kwargs)
        is_own_mean = all(count is None for count in (*args, *kwargs.values()))
        if self._loader is None or self.accelerator.num_processes == 1 or not is_own_mean:
            return loss
        # What is logged is the mean of the ranks' losses, among which filler's zero must not count.
        real = self.accelerator.reduce(torch.full_like(loss, not self._filler), "mean")
        return loss / real.clamp(min=1 / self.accelerator.num_processes)

    def _for_model(self, batch: Any, loader: Loader | None) -> Any:
        """The loader's latest batch as the model takes it."""
        if loader is None or not isinstance(batch, Item):
            return batch
        for name in self._label_columns:
            if name in batch and self._label_key not in batch:
                batch[self._label_key] = batch.pop(name)
        if NO_CACHE in batch:  # `documents_apart` sees to these, and only where a model takes them
            for name in (NO_CACHE, *(() if batch._row_tokens else BOUNDS)):
                batch.pop(name, None)
            batch.update({name: int(batch[name]) for name in BOUNDS[1::2] if name in batch})
        vars(batch)["_all_filler"] = is_filler(loader._last_marks.valid)
        return batch

    def _loss(self, compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
        result = compute_loss(*args, **kwargs)
        if (weight := 0 if self._filler else self._weight) is None:
            return result
        if isinstance(result, tuple):
            return updates.weighted(result[0], weight), *result[1:]
        return updates.weighted(result, weight)

    # Updates. To Trainer each is one batch, so that its steps are updates, also under a ramp.

    def _take_updates(self, loader: Loader, training: bool) -> None:
        if not training:
            raise updates.refusal(loader, "Evaluation", "it makes no updates. Use Batch")
        if self.args.n_gpu > 1:
            why = "it cuts each micro-batch again. Start a process for each GPU, with torchrun"
            raise updates.refusal(loader, "DataParallel", why)
        option = "gradient_accumulation_steps"
        updates.accumulation(loader, option, self.args.gradient_accumulation_steps)
        self.args.gradient_accumulation_steps = self.accelerator.gradient_accumulation_steps = 1

    def _accumulated(self, training_step: Any, model: Any, update: Update) -> Any:
        """Each micro-batch gives its own mean loss, which is weighed by its targets."""
        accelerator, args, total = self.accelerator, self.args, 0
        always_syncs = self.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get(
            "sync_each_batch"
        )
        averaged, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        try:
            for number, (batch, marks) in enumerate(zip(update, update._marks, strict=True), 1):
                self._loader._last_marks, self._filler = marks, is_filler(marks.valid)
                updates.require_known_targets(self._loader, marks, [self.model])
                self._weight, is_last = marks._targets * update.loss_weight, number == len(update)
                has_labels = LABELS in batch or "shift_labels" in batch
                count = (
                    torch.tensor(marks._targets or 1, device=args.device) if has_labels else None
                )
                accelerator.gradient_state._set_sync_gradients(is_last)
                syncs = is_last or always_syncs
                with contextlib.nullcontext() if syncs else accelerator.no_sync(model):
                    total += training_step(model, self._for_model(batch, self._loader), count)
        finally:
            args.average_tokens_across_devices, self._weight = averaged, None
        return total

    def floating_point_ops(self, inputs: Any) -> Any:
        return sum(map(super().floating_point_ops, batches_of(inputs)))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        for batch in batches_of(inputs):
            super()._track_num_input_tokens(batch)

    # Evaluation.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Prepared):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._evaluated, self._indices, self._losses = dataloader, [], []
        try:
            with dataloader.watching([self.model]):
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._evaluated = None
        order = np.argsort(np.concatenate([np.zeros(0), *self._indices]), kind="stable")
        in_order = functools.partial(tree_map_only, np.ndarray, lambda array: array[order])
        if self.args.eval_do_concat_batches:
            output = output._replace(
                predictions=in_order(output.predictions), label_ids=in_order(output.label_ids)
            )
        means, counts = np.concatenate([np.zeros((0, 2)), *self._losses]).T
        if counts.any():
            name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
            output.metrics[name] = float(np.average(means[counts > 0], weights=counts[counts > 0]))
        return output._replace(num_samples=len(order))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loader, self._filler = self._evaluated, False
        if loader is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        batch, marks = self._for_model(inputs, loader), loader._last_marks
        self._indices.append(loader.gather(marks.index).numpy())
        targets = self._targets_in(marks.holding(batch), loader)
        loss, *outputs = super().prediction_step(model, batch, *args, **kwargs)
        if loss is not None:  # each real row stands for an equal part of its batch's targets
            part = [loss.item(), targets / max(int(marks.valid.sum()), 1)]
            self._losses.append(loader.gather(np.tile(part, (len(marks.valid), 1))))
        if batch._row_tokens:
            width = batch[POSITIONS].shape[1] if POSITIONS in batch else sum(batch._row_tokens)
            batch, outputs = _unflattened((batch, outputs), batch._row_tokens, width)
        inputs.update(batch)  # the loop may gather the inputs too
        # The loop gathers the loss first, repeated eval_batch_size times. It is to count per row.
        losses = [] if loss is None else [loss.reshape(1).expand(len(marks.valid))]
        self.gather_function = lambda values: loader.gather(losses.pop() if losses else values)
        return loss, *outputs

    def _targets_in(self, batch: Item, loader: Loader) -> int:
        """What an evaluated batch's loss is a mean over. The training recipe may have stated it."""
        training = self.train_dataset
        training = training.pipeline if isinstance(training, Loader) else training
        gather = training._shape().gather if isinstance(training, Pipeline) else None
        rule, collate = (
            gather.targets if gather else None,
            loader.pipeline._traits_so_far().collated,
        )
        targets = count_targets(batch, rule, collate)
        if targets.is_guess and not updates.counts_tokens([self.model]):
            targets = count_targets(batch, "rows", collate)
        return targets.number

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """In evaluation each rank's loss is its own mean, since it is weighed by its targets."""
        return None if self._evaluated else super()._get_num_items_in_batch(*args, **kwargs)


def _unflattened(values: Any, lengths: list[int], width: int) -> Any:
    """Values with a row for each of the rows that were flattened into one, padded with -100."""

    def rows(flat: torch.Tensor) -> torch.Tensor:
        return pad_sequence(
            list(torch.split(flat[0, : sum(lengths)], lengths)),
            batch_first=True,
            padding_value=IGNORED,
        )

    return changed(values, rows, lambda t: is_tensor(t) and t.shape[:2] == (1, width))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with recipes as datasets. `predict` returns rows in source order."""
