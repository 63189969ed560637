"""Pretraining on a mix whose weights follow the model: a source with a higher loss gets more."""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from samples import functions, train_tokenizer, write_shards
from training import LanguageModel, backward, join_ranks

from pipeline import Loader, Pipeline
from stages import (
    Collate,
    GlobalBatch,
    Holdout,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
    Tokenize,
)

LENGTH, EVERY = 128, 20
COLLATE = Collate(shift_labels=True)


@torch.no_grad()
def loss_on(model: LanguageModel, held_out: Pipeline) -> float:
    """The mean loss on some held-out packs. Every rank has the same ones, and so the same loss."""
    (update,) = Loader(held_out | GlobalBatch(16) | COLLATE | Take(1))
    return sum(model(batch).item() for batch in update) / update.targets


def main() -> None:
    """Train on the standard library's code and prose."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, found = parser.parse_args().steps, list(functions())
    join_ranks()
    tokenizer = train_tokenizer(each["source"] for each in found)
    torch.manual_seed(0)
    model = LanguageModel(tokenizer.get_vocab_size())
    parallel = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    with tempfile.TemporaryDirectory() as folder:
        sources, held_out = {}, {}
        for name in ("source", "docstring"):
            rows = ReadParquet(write_shards([{"text": f[name]} for f in found], Path(folder, name)))
            kept, held = (rows | Holdout(0.1, "text", side) for side in ("train", "test"))
            packs = Tokenize(tokenizer) | Repeat() | Pack(LENGTH)
            sources[name], held_out[name] = (
                kept | Shuffle() | SplitByNode() | packs,
                held | SplitByNode(0, 1) | packs,
            )
        mix = Mix(sources, dict.fromkeys(sources, 1), "never")
        loader = Loader(mix | GlobalBatch(16) | COLLATE | Take(steps))
        for step, update in enumerate(loader, 1):
            backward(parallel, update)
            optimizer.step()
            optimizer.zero_grad()
            if step % EVERY == 0:
                # Rounded, so that ranks whose sums differ in the last digit still agree.
                losses = {name: round(loss_on(model, each), 2) for name, each in held_out.items()}
                loader.steer(weights={name: 2**loss for name, loss in losses.items()})
                tokens = {name: each["tokens"] for name, each in loader.seen().items()}
                print(f"Step {step}: losses {losses}, tokens so far {tokens}")


if __name__ == "__main__":
    main()
