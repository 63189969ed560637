"""Pretraining on weighted sources: the standard library's code, and its prose."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc
from samples import functions, write_shards
from tokenizers import Tokenizer
from training import LanguageModel, get_tokenizer, options, train

from pipeline import Pipeline
from stages import (
    Batch,
    Cache,
    Collate,
    Filter,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Tokenize,
)


def packs(data: str, column: str, tokenizer: Tokenizer, cache: str | Path) -> Pipeline:
    """One source as packs. It is tokenized once, however many epochs and runs follow."""
    return (
        ReadParquet(data, columns=[column])
        | Filter(pc.utf8_length(pc.field(column)) >= 40)
        | Tokenize(tokenizer, column)
        | Cache(cache)
        | Shuffle(seed=0)
        | Pack(128)
    )


def recipe(sources: Sequence[Pipeline], weights: Sequence[float], size: int) -> Pipeline:
    """Packed before they are mixed, so the weights are shares of tokens."""
    return (
        Mix(sources, weights, until="first")
        | SplitByNode()
        | Batch(size)
        | Collate(shift_labels=True)
    )


def main() -> None:
    """Train on the given sources, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--weights", nargs="+", type=float, help="one for each source in --data")
    parser.add_argument("--column", default="text")
    parser.add_argument("--cache", help="where to keep the tokens; else in a temporary folder")
    parser.set_defaults(epochs=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            found = list(functions())
            args.data = [
                write_shards([{args.column: f[part]} for f in found], Path(folder, part))
                for part in ("source", "docstring")
            ]
            args.weights = args.weights or [2, 1]
        tokenizer = get_tokenizer(args.tokenizer, args.data, [args.column])
        cache = args.cache or Path(folder, "tokens")
        sources = [packs(data, args.column, tokenizer, cache) for data in args.data]
        batches = recipe(sources, args.weights or [1] * len(sources), args.batch_size)
        train(lambda: LanguageModel(tokenizer.get_vocab_size()), batches, args.epochs)


if __name__ == "__main__":
    main()
