"""Score a corpus with a small model, and then train on its better half.

Kill it at any time. Run again with the same `--folder`, on any number of ranks, it scores only
what is missing.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
import torch.distributed as dist
from samples import functions, write_shards
from tokenizers import Tokenizer
from training import LanguageModel, get_tokenizer, join_ranks, options, train

from pipeline import Pipeline
from stages import (
    Collate,
    Filter,
    GlobalBatch,
    Map,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Tokenize,
    Zip,
)

LENGTH = 64


def write_scores(corpus: ReadParquet, tokenizer: Tokenizer, folder: Path) -> None:
    """This rank's part of the scores. Put a trained classifier in the place of this random one."""
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(tokenizer.get_vocab_size(), 1)

    @torch.no_grad()
    def score(rows: dict[str, Any]) -> dict[str, Any]:
        ids = [torch.tensor(each, dtype=torch.long) for each in rows["input_ids"]]
        starts = torch.tensor([0, *map(len, ids[:-1])]).cumsum(0)
        return {"quality": model(torch.cat(ids), starts)[:, 0].numpy()}

    tokens = corpus | SplitByNode() | Tokenize(tokenizer, max_length=LENGTH)
    scored = tokens | Map(score, batched=True, batch_size=256)
    print(scored.write(folder, ["quality"], version="random weights"), flush=True)


def better_half(corpus: ReadParquet, folder: Path) -> Pipeline:
    """The rows above the median score. Counting them reads no text."""
    scores = ReadParquet(folder)
    median = np.median([row["quality"] for row in scores])
    return Zip(corpus, scores) | Filter(pc.field("quality") > median)


def main() -> None:
    """Score and train on the given files, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--folder", type=Path, help="where the scores go; all ranks must see it")
    args = parser.parse_args()
    join_ranks()
    if dist.is_initialized() and not args.folder:
        parser.error("Several ranks need --folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not args.data:
            args.data = [folder / "corpus"]
            is_first = not dist.is_initialized() or dist.get_rank() == 0
            if is_first and not args.data[0].exists():
                rows = [{"text": each["source"]} for each in functions()]
                Path(write_shards(rows, folder / "unfinished")).rename(args.data[0])
            wait_for_ranks()
        corpus = ReadParquet(args.data, ["text"])
        tokenizer = get_tokenizer(args.tokenizer, args.data, ["text"])
        write_scores(corpus, tokenizer, folder / "scores")
        wait_for_ranks()
        rows = better_half(corpus, folder / "scores") | Shuffle() | SplitByNode()
        tokens = rows | Tokenize(tokenizer, max_length=LENGTH)
        updates = tokens | GlobalBatch(args.batch_size, args.micro) | Collate(shift_labels=True)
        train(lambda: LanguageModel(tokenizer.get_vocab_size()), updates, args.epochs)


def wait_for_ranks() -> None:
    """Go on once every rank is here."""
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":
    main()
