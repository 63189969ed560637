"""Evenfeed with sentence-transformers."""

from __future__ import annotations

from typing import Any

import sentence_transformers

from pipeline.bridges.transformers import TrainerMixin
from pipeline.core import Pipeline
from pipeline.torch.loader import Loader

__all__ = ["SentenceTransformerTrainer"]


class SentenceTransformerTrainer(TrainerMixin, sentence_transformers.SentenceTransformerTrainer):
    """Takes recipes that end in `Tokenize(model.tokenizer, [columns]) | Batch | Collate`."""

    _label_key = "label"
    train_dataset: Any
    eval_dataset: Any

    def preprocess_dataset(self, dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, (Pipeline, Loader)):
            return dataset
        return super().preprocess_dataset(dataset, *args, **kwargs)

    def add_model_card_callback(self, *args: Any, **kwargs: Any) -> None:
        """The card describes its datasets by indexing them, which a stream does not allow."""
        datasets = self.train_dataset, self.eval_dataset
        self.train_dataset, self.eval_dataset = (
            None if isinstance(dataset, (Pipeline, Loader)) else dataset for dataset in datasets
        )
        super().add_model_card_callback(*args, **kwargs)
        self.train_dataset, self.eval_dataset = datasets
