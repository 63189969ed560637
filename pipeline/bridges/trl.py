"""Evenfeed with trl."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import trl
from datasets import Dataset
from torch.nn.functional import pad

from pipeline.bridges.common import is_filler
from pipeline.bridges.options import check_options
from pipeline.bridges.transformers import TrainerMixin
from pipeline.core import Pipeline
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK
from pipeline.data.rows import Item
from pipeline.runtime.parcels import stages_within
from pipeline.torch.evaluation import gather
from pipeline.torch.loader import Loader

__all__ = ["DPOTrainer", "SFTTrainer"]


class _TrlMixin(TrainerMixin):
    """trl takes only a `Dataset`, and looks at its first row. A stand-in gets it through that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(super(TrainerMixin, self).__init__).bind(*args, **kwargs)
        recipe = bound.arguments.get("train_dataset")
        self._stand_in = None
        if isinstance(recipe, (Pipeline, Loader)):
            check_options(bound.arguments.get("args"), _traits(recipe), training=True)
            if bound.arguments.get("formatting_func"):
                raise ValueError("formatting_func does not work with a recipe: use Map.")
            # For conversations, trl makes the token that ends a turn stop generation.
            chat = getattr(_traits(recipe).labelled, "messages", None)
            row = {"messages": [{"role": "user", "content": ""}]} if chat else {}
            self._stand_in = Dataset.from_list([{IDS: [0], LABELS: [0], **row}])
            bound.arguments["train_dataset"] = self._stand_in
        super().__init__(*bound.args, **bound.kwargs)
        if self._stand_in is not None:
            self.train_dataset = recipe

    def _loader_for(self, data: Any, training: bool = False) -> Any:
        """trl sets its template and EOS in its own tokenizer, which may not be the recipe's."""
        loader = super()._loader_for(data, training)
        stage: Any
        for stage in stages_within(loader.pipeline._stages) if loader else ():
            encoder, theirs = getattr(stage, "_encoder", None), self._tokenizer
            if encoder is None:
                continue
            template = getattr(encoder.wrapper, "chat_template", None)
            differs = {
                "chat_template_path": stage._labelled and template != theirs.chat_template,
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
