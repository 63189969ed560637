"""What `GlobalBatch` saves by sorting an update's rows, and what that costs."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator

import data
import numpy as np
import torch
from harness import Result, isolated, medians, show, timed, versus

from pipeline import Loader, Pipeline
from stages import Collate, GlobalBatch, Pack, ReadParquet, Repeat, Shuffle, SplitByNode, Take

SIZE, MICRO, RANKS = 64, 8, 8


def _padded(balance: bool) -> Pipeline:
    rows = ReadParquet(data.files("tokens")) | Shuffle()
    return rows | GlobalBatch(SIZE, MICRO, balance=balance) | Collate(1024)


def loading(balance: bool) -> Result:
    """Rows a second, and the share of the micro-batches' tokens that are real."""
    recipe = _padded(balance)
    masks = [batch["attention_mask"] for update in recipe | Take(200) for batch in update]
    real = sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)
    return {"real": float(real), **timed(lambda: (SIZE for _ in Loader(recipe)))}


def training(balance: bool) -> Result:
    """The time that a small Llama takes for the gradients of ten updates."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes))
    batches = list(itertools.chain.from_iterable(Loader(_padded(balance) | Take(10))))
    began = time.perf_counter()
    for batch in batches:
        ids, mask = batch["input_ids"] % 1024, batch["attention_mask"]
        model(ids, mask, labels=torch.where(mask == 1, ids, -100)).loss.backward()
    return {"seconds": time.perf_counter() - began}


def waiting(balance: bool) -> float:
    """The attention cost of the slowest rank in each micro-step, over the mean of the ranks."""

    def costs(rank: int) -> list[float]:
        documents = ReadParquet(data.files("tokens")) | Shuffle() | SplitByNode(rank, RANKS)
        updates = documents | Repeat() | Pack(32_768) | GlobalBatch(SIZE, 1, balance=balance)
        batches = itertools.chain.from_iterable(updates | Collate() | Take(20))
        return [(np.diff(batch["cu_seq_lens_q"]) ** 2.0).sum() for batch in batches]

    steps = list(zip(*map(costs, range(RANKS)), strict=True))
    return sum(map(max, steps)) / sum(map(statistics.mean, steps))


def _with_and_without(function: object) -> list[Result]:
    runs = {str(each): functools.partial(isolated, function, each) for each in (True, False)}
    return list(medians(runs, 3).values())


def measures() -> Iterator[list[str]]:
    """Each measurement beside its target."""
    ours, plain = _with_and_without(loading)
    yield [f"Real tokens (without: {plain['real']:.2f})", *versus(ours["real"], 0.75, "")]
    yield ["The loader's rate, over without", *versus(ours["rate"] / plain["rate"], 0.9)]
    ours, plain = _with_and_without(training)
    ratio = ours["seconds"] / plain["seconds"]
    yield ["Training time, over without", *versus(ratio, 0.65, at_most=True)]
    label = f"The slowest of 8 ranks over their mean (without: {waiting(False):.2f})"
    yield [label, *versus(waiting(True), 1.8, at_most=True)]


if __name__ == "__main__":
    show(["Measure", "Result", "Target", "Met"], measures())
