"""Evenfeed with trl."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import trl
from datasets import Dataset
from torch.nn.functional import pad

from pipeline.bridges import updates
from pipeline.bridges.accelerate import Prepared
from pipeline.bridges.common import is_filler
from pipeline.bridges.options import check_options
from pipeline.bridges.transformers import TrainerMixin
from pipeline.core import Pipeline
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK
from pipeline.data.rows import Item
from pipeline.torch.evaluation import gather
from pipeline.torch.loader import Loader

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


class _TrlMixin(TrainerMixin):
    """trl takes only a `Dataset`, and looks at its first row. A stand-in gets it through that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(super(TrainerMixin, self).__init__).bind(*args, **kwargs)
        recipe = bound.arguments.get("train_dataset")
        self._stand_in = None
        if isinstance(recipe, (Pipeline, Loader)):
            check_options(
                bound.arguments.get("args"), _traits(recipe), True, self._self_set_options
            )
            if bound.arguments.get("formatting_func"):
                raise ValueError("formatting_func does not work with a recipe: use Map.")
            self._stand_in = Dataset.from_list([self._first_row(recipe)])
            bound.arguments["train_dataset"] = self._stand_in
        super().__init__(*bound.args, **bound.kwargs)
        if self._stand_in is not None:
            self.train_dataset = recipe

    def _first_row(self, recipe: Pipeline | Loader) -> dict[str, Any]:
        """For conversations, trl makes the token that ends a turn stop generation."""
        chat = getattr(_traits(recipe).labelled, "messages", None)
        row = {"messages": [{"role": "user", "content": ""}]} if chat else {}
        return {IDS: [0], LABELS: [0], **row}

    def _loader_for(self, data: Any, training: bool = False) -> Any:
        """trl sets its template and EOS in its own tokenizer, which may not be the recipe's."""
        loader = super()._loader_for(data, training)
        for stage, setup in loader.pipeline._shape().tokenizers() if loader else ():
            encoder, theirs = setup.encoder, self._tokenizer
            template = getattr(encoder.wrapper, "chat_template", None)
            differs = {
                "chat_template_path": setup.is_labelled and template != theirs.chat_template,
                "eos_token": encoder.eos_id != theirs.eos_token_id,
            }
            for name in (
                name for name in differs if differs[name] and getattr(self.args, name, None)
            ):
                raise ValueError(
                    f"{name} does not reach {stage}. Give that stage the tokenizer which is the "
                    "trainer's processing_class."
                )
        return loader

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, (Pipeline, Loader)):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _loss(self, compute_loss: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """trl gathers its metrics here. Ranks may differ in their rows, or have only filler."""
        if (loader := self._loader if model.training else self._evaluated) is None:
            return super()._loss(compute_loss, model, inputs, *args, **kwargs)
        filler = self._filler if model.training else is_filler(loader._last_marks.valid)
        accelerator = self.accelerator
        own = accelerator.gather, accelerator.gather_for_metrics
        accelerator.gather = accelerator.gather_for_metrics = functools.partial(
            _gather_unless, filler
        )
        try:
            return super()._loss(compute_loss, model, inputs, *args, **kwargs)
        finally:
            accelerator.gather, accelerator.gather_for_metrics = own


def _traits(data: Pipeline | Loader) -> Any:
    return (data.pipeline if isinstance(data, Loader) else data)._traits_so_far()


def _gather_unless(filler: bool, values: torch.Tensor) -> Any:
    values = values.detach().reshape(values.shape or 1)
    return gather(
        Item({}, torch.arange(len(values)), torch.full((len(values),), not filler)), values
    )


class SFTTrainer(_TrlMixin, trl.SFTTrainer):
    """Takes recipes that end in `Collate` and give `labels`. The recipe cuts and packs the rows."""


class DPOTrainer(_TrlMixin, trl.DPOTrainer):
    """Takes `Tokenize(prompt=..., completion=["chosen", "rejected"]) | Batch | Collate`."""

    def _for_model(self, batch: Any, loader: Loader | None) -> Any:
        """trl wants the chosen rows above the rejected ones, scored from the prompt's end on."""
        batch = super()._for_model(batch, loader)
        if loader is None or not isinstance(batch, Item):
            return batch
        names = getattr(_traits(loader).labelled, "completion", None)
        names = names if isinstance(names, tuple) else ("chosen", "rejected")
        if len(names) != 2 or any(f"{name}_{LABELS}" not in batch for name in names):
            raise ValueError(
                f"DPOTrainer needs pairs, but the batch has {list(batch)}. Use "
                "Tokenize(prompt=..., completion=['chosen', 'rejected'])."
            )
        width = max(batch[f"{name}_{IDS}"].shape[1] for name in names)

        def stacked(field: str, fill: int) -> torch.Tensor:
            both = (batch[f"{name}_{field}"] for name in names)
            return torch.cat([pad(each, (0, width - each.shape[1]), value=fill) for each in both])

        mask, ids = stacked(MASK, 0), stacked(IDS, self.processing_class.pad_token_id or 0)
        begun = (stacked(LABELS, IGNORED) != IGNORED).cumsum(dim=1) > 0
        return batch.holding({IDS: ids, MASK: mask, "completion_mask": mask * begun})


class _Rounds(Prepared):
    """Each update as trl wants a round of generation.

    That is every prompt several times in a row, cut into equal parts for the ranks. A rank gets its
    part again for each step that learns from the round.
    """

    copies = steps = 1

    def __iter__(self) -> Iterator[Any]:
        team = self._team()
        update: Any
        for update in super().__iter__():
            own = [row for pair in zip(update, update._marks, strict=True) for row in _rows(*pair)]
            prompts = [row for theirs in team.share(own) for row in theirs]
            each = len(prompts) * self.copies // team.size
            places = range(team.rank * each, (team.rank + 1) * each)
            for _ in range(self.steps):
                yield [copy.deepcopy(prompts[place // self.copies]) for place in places]


def _rows(batch: Item, marks: Item) -> Iterator[dict[str, Any]]:
    """A batch's real rows, with `index` and `source` unless columns have those names."""
    for place in torch.as_tensor(marks.valid).nonzero()[:, 0].tolist():
        known = {"index": int(marks.index[place]), "source": marks.source and marks.source[place]}
        yield known | {name: values[place] for name, values in batch.items()}


class GRPOTrainer(_TrlMixin, trl.GRPOTrainer):
    """Takes an endless recipe that ends in `GlobalBatch`: an update is one round's prompts.

    Reward functions get the rows' columns, and `index` and `source`, by which a callback can block
    prompts.
    """

    _prepared = _Rounds

    @property
    def _self_set_options(self) -> tuple[str, ...]:
        """These say how trl cuts its own completions."""
        return "per_device_train_batch_size", "pad_to_multiple_of"

    @property
    def _turns(self) -> int:
        return int(self.args.steps_per_generation * self.args.num_iterations)

    def _first_row(self, recipe: Pipeline | Loader) -> dict[str, Any]:
        """trl looks whether the prompts are conversations."""
        traits = _traits(recipe)
        if not (traits.updating and traits.endless) or traits.collated or traits.failing:
            raise ValueError(
                "GRPOTrainer needs full rounds of rows. End the recipe with Repeat() | "
                "GlobalBatch(prompts), without Collate or on_error, and state max_steps."
            )
        first = next(iter(recipe.pipeline if isinstance(recipe, Loader) else recipe))[0]  # type: ignore[index]
        return {name: first[name][0] for name in first.keys() & {"prompt"}} or {"index": 0}

    def _take_updates(self, loader: Loader, training: bool) -> None:
        prompts = self.args.generation_batch_size // self.args.num_generations
        if loader.meta.global_batch_size != prompts:
            why = f"a round has {prompts} prompts, which is generation_batch_size / num_generations"
            raise updates.refusal(loader, "GRPOTrainer", why)

    def _loader_for(self, data: Any, training: bool = False) -> Any:
        if not training and isinstance(data, (Pipeline, Loader)):
            raise ValueError("GRPOTrainer evaluates on a Dataset, and not on a recipe.")
        if loader := super()._loader_for(data, training):
            loader.copies, loader.steps, loader.device = (
                self.args.num_generations,
                self._turns,
                None,
            )
        return loader
