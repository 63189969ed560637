"""Evenfeed with sentence-transformers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sentence_transformers
from datasets import DatasetDict

from pipeline.bridges import updates
from pipeline.bridges.transformers import TrainerMixin
from pipeline.core import Pipeline
from pipeline.data.fields import IDS
from pipeline.torch.loader import Loader

__all__ = ["SentenceTransformerTrainer"]


class SentenceTransformerTrainer(TrainerMixin, sentence_transformers.SentenceTransformerTrainer):
    """Takes recipes that end in `Tokenize(model.tokenizer, [columns]) | Batch | Collate`.

    For several data sets, make a named `Mix` of such recipes. `loss` may then be a dict by name.
    """

    _label_key = "label"
    _label_columns = ("labels", "score", "scores")
    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        loss: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if isinstance(loss, dict):  # it wants a dict of data sets then, and checks the names
            train_dataset, eval_dataset = map(_by_name, (train_dataset, eval_dataset))
        super().__init__(model, args, train_dataset, eval_dataset, loss, *more, **options)

    def preprocess_dataset(self, dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, _ByName):
            return next(iter(dataset.values()))
        parts = dataset.values() if isinstance(dataset, dict) else [dataset]
        if any(isinstance(part, (Pipeline, Loader)) for part in parts):
            return dataset
        return super().preprocess_dataset(dataset, *args, **kwargs)

    @property
    def _self_set_options(self) -> tuple[str, ...]:
        """It drops last batches lest ranks hang, which those of a recipe do not."""
        return ("dataloader_drop_last",) if self.args.world_size > 1 else ()

    def _take_updates(self, loader: Loader, training: bool) -> None:
        why = (
            "its losses take their negatives from a rank's batch, so an update would depend on the "
            "ranks. Use Batch, with a cached loss or gather_across_devices for more negatives"
        )
        raise updates.refusal(loader, "SentenceTransformerTrainer", why)

    def _for_model(self, batch: Any, loader: Loader | None) -> Any:
        batch = super()._for_model(batch, loader)
        if loader is None:
            return batch
        source, routes = (loader._last_marks.source or [None])[0], self.args.router_mapping or {}
        if isinstance(self.loss, dict):
            batch["dataset_name"] = _name_for(source, self.loss)
        if any(isinstance(route, dict) for route in routes.values()):
            routes = routes.get(_name_for(source, routes), {})
        batch.update({f"{name}_task": routes[name] for name in routes if f"{name}_{IDS}" in batch})
        return batch

    def add_model_card_callback(self, *args: Any, **kwargs: Any) -> None:
        """The card describes its datasets by indexing them, which a stream does not allow."""
        datasets = self.train_dataset, self.eval_dataset
        self.train_dataset, self.eval_dataset = (
            None if isinstance(dataset, (Pipeline, Loader)) else dataset for dataset in datasets
        )
        super().add_model_card_callback(*args, **kwargs)
        self.train_dataset, self.eval_dataset = datasets


def _name_for(source: str | None, names: Iterable[str]) -> str | None:
    """The name that a batch's source goes by. That of a mix within the mix goes on with "/"."""
    return max(
        (name for name in names if f"{source}/".startswith(f"{name}/")), key=len, default=None
    )


class _ByName(DatasetDict):
    """One recipe, under the name of each of its sources."""


def _by_name(data: Any) -> Any:
    if not isinstance(data, (Pipeline, Loader)):
        return data
    recipe = data.pipeline if isinstance(data, Loader) else data
    mix = recipe._shape().weave
    if mix is None or not recipe._traits_so_far().alternating:
        raise ValueError(
            "A dict of losses needs a named mix of batches, as in Mix({'pairs': pairs | Batch(32) "
            "| Collate(), ...})."
        )
    return _ByName(dict.fromkeys(mix.names, data))
