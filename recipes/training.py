"""What the recipes share: their options, a tiny model, and the training loop."""

import argparse
import contextlib
import os
from collections.abc import Callable, Sequence
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
from samples import train_tokenizer
from tokenizers import Tokenizer
from torch import nn

from pipeline import Loader, Pipeline
from stages import ReadParquet, SplitByNode, Take


def options(description: str | None, text: bool = True) -> argparse.ArgumentParser:
    """The options that the recipes share."""
    parser = argparse.ArgumentParser(description=description)
    if text:
        parser.add_argument("--data", nargs="+", help="Parquet files, folders, globs or URLs")
        parser.add_argument("--tokenizer", help="a file or a hub name; else one is trained")
    else:
        parser.add_argument("--data", nargs="+", help="folders, with a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro", type=int, help="the most rows that a rank takes at a time")
    return parser


def get_tokenizer(name: str | None, data: Sequence[str], columns: list[str]) -> Tokenizer:
    """The named tokenizer, or one trained on the data."""
    if name:
        return (
            Tokenizer.from_file(name) if os.path.isfile(name) else Tokenizer.from_pretrained(name)
        )
    rows = ReadParquet(data, columns) | SplitByNode(0, 1) | Take(10_000)
    return train_tokenizer(text for row in rows for text in row.values() if text)


class Block(nn.Module):
    """Token embeddings and one layer of attention."""

    def __init__(self, vocabulary: int, width: int = 64, longest: int = 4096) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(longest, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 2 * width, 0.0, batch_first=True)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, allowed: torch.Tensor) -> Any:
        """Hidden states. `allowed[row, i, j]` says whether token i may look at token j."""
        itself = torch.eye(ids.shape[1], dtype=torch.bool)
        return self.layer(self.tokens(ids) + self.positions(positions), ~(allowed | itself))


class LanguageModel(nn.Module):
    """Predicts the next token, within a document."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.block, self.head = Block(vocabulary), nn.Linear(64, vocabulary)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The summed loss. A batch of filler alone has no labels, and gives zero."""
        ids, targets = batch["input_ids"], batch["shift_labels"]
        positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
        documents = (positions == 0).cumsum(1)
        states = self.block(ids, positions, (documents[:, :, None] == documents[:, None]).tril())
        learnt = targets != -100
        logits = self.head(states[learnt])
        return nn.functional.cross_entropy(logits, targets[learnt], reduction="sum")


def backward(model: nn.Module, step: Any) -> float:
    """Add up the gradients of one step. Returns this rank's part of its loss.

    A model gives the summed loss of a micro-batch, or the mean loss of a plain batch.
    """
    batches, weight = (step, step.loss_weight) if isinstance(step, list) else ([step], 1.0)
    total = 0.0
    for batch in batches:
        waits = batch is not batches[-1] and hasattr(model, "no_sync")
        with model.no_sync() if waits else contextlib.nullcontext():
            loss = model(batch) * weight
            loss.backward()
        total += loss.item()
    return total


def join_ranks() -> None:
    """Start the process group, under torchrun."""
    if "RANK" in os.environ and not dist.is_initialized():
        dist.init_process_group("gloo")


def train(build: Callable[[], nn.Module], recipe: Pipeline, epochs: int) -> None:
    """Train a model that turns a batch into a loss, alone or under torchrun."""
    torch.manual_seed(0)
    model = build()
    join_ranks()
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    loader = Loader(recipe.prepare(), progress=True)
    if recipe.meta.rank == 0:
        print(recipe.explain(), end="\n\n", flush=True)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(epochs):
        for step in loader:
            losses.append(backward(model, step))
            optimizer.step()
            optimizer.zero_grad()
    if recipe.meta.rank == 0:
        few = max(len(losses) // 10, 1)
        print(
            f"Loss: {mean(losses[:few]):.2f} -> {mean(losses[-few:]):.2f}"
            if losses
            else "No steps."
        )
    if dist.is_initialized():
        dist.destroy_process_group()
