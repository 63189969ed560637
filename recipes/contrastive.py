"""Contrastive pairs: match each function's name with its docstring, among those of a batch."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from samples import functions, write_shards
from tokenizers import Tokenizer
from torch import nn
from training import get_tokenizer, options, train

from pipeline import Pipeline
from stages import Batch, Collate, ReadParquet, Shuffle, SplitByNode, Tokenize


def recipe(data: Sequence[str], tokenizer: Tokenizer, columns: list[str], size: int) -> Pipeline:
    """Full batches in which no text repeats, since a repeat would be a false negative."""
    return (
        ReadParquet(data, columns=columns)
        | Shuffle(seed=0)
        | Batch(size, remainder="drop", dedup=columns)
        | SplitByNode()
        | Tokenize(tokenizer, columns)
        | Collate(max_length=64)
    )


class Matcher(nn.Module):
    """Embeds a text as the mean of its tokens."""

    def __init__(self, vocabulary: int, columns: list[str]) -> None:
        super().__init__()
        self.tokens, self.columns = nn.Embedding(vocabulary, 128), columns

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The loss of telling each anchor's positive from the others."""
        anchors, positives = (self.embed(batch, column) for column in self.columns)
        return nn.functional.cross_entropy(10 * anchors @ positives.T, torch.arange(len(anchors)))

    def embed(self, batch: dict[str, torch.Tensor], column: str) -> torch.Tensor:
        """A unit vector per row."""
        mask = batch[f"{column}_attention_mask"][..., None]
        return nn.functional.normalize((self.tokens(batch[f"{column}_input_ids"]) * mask).sum(1))


def main() -> None:
    """Train on the given files, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--columns", nargs=2, default=["anchor", "positive"])
    parser.set_defaults(epochs=6, batch_size=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            pairs = [
                (f["name"].replace("_", " "), f["docstring"]) for f in functions() if f["docstring"]
            ]
            rows = [dict(zip(args.columns, pair, strict=True)) for pair in pairs]
            args.data = [write_shards(rows, Path(folder, "pairs"))]
        tokenizer = get_tokenizer(args.tokenizer, args.data, args.columns)
        batches = recipe(args.data, tokenizer, args.columns, args.batch_size)
        if args.micro:
            parser.error("--micro would take negatives away: each row needs its whole batch")
        train(lambda: Matcher(tokenizer.get_vocab_size(), args.columns), batches, args.epochs)


if __name__ == "__main__":
    main()
