"""Pretraining on weighted sources, with annealing: the standard library's code and prose."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from samples import functions, write_shards
from tokenizers import Tokenizer
from training import LanguageModel, get_tokenizer, options, train

from pipeline import Pipeline
from stages import (
    Cache,
    Collate,
    Filter,
    GlobalBatch,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Tokenize,
)

LENGTH, ANNEALING = 128, 0.2


def packs(data: str, column: str, tokenizer: Tokenizer, cache: str | Path | None) -> Pipeline:
    """One source as this rank's packs. Documents are tokenized as the steps need them.

    With a cache they are all tokenized first instead, once for all runs.
    """
    rows, order = ReadParquet(data, columns=[column]), Shuffle(seed=0) | SplitByNode()
    tokens = Filter(pc.utf8_length(pc.field(column)) >= 40) | Tokenize(tokenizer, column)
    documents = rows | tokens | Cache(cache) | order if cache else rows | order | tokens
    return documents | Repeat() | Pack(LENGTH)  # so that no pass ends in a short pack


def recipe(
    sources: Sequence[Pipeline],
    weights: Sequence[float],
    size: int,
    tokens: int = 400_000,
    anneal: Sequence[float] | None = None,
    micro: int | None = None,
) -> Pipeline:
    """Packed before they are mixed, so the weights are shares of tokens. It starts at once."""

    def by_name(values: Sequence[Any]) -> dict[str, Any]:
        names = (f"source {number}" for number in range(len(sources)))
        return dict(zip(names, values, strict=True))

    last = round(tokens * ANNEALING) // LENGTH
    mix = Mix(by_name(sources), by_name(weights), until=tokens // LENGTH - last)
    annealed = mix.then(by_name(anneal or weights), last)
    return annealed | GlobalBatch(size, micro) | Collate(shift_labels=True)


def main() -> None:
    """Train on the given sources, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--weights", nargs="+", type=float, help="one for each source in --data")
    parser.add_argument("--anneal", nargs="+", type=float, help="the weights of the last fifth")
    parser.add_argument("--tokens", type=int, default=400_000, help="in an epoch, on all ranks")
    parser.add_argument("--column", default="text")
    parser.add_argument("--cache", help="a folder, to tokenize everything ahead and keep it")
    parser.set_defaults(epochs=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            found = list(functions())
            args.data = [
                write_shards([{args.column: f[part]} for f in found], Path(folder, part))
                for part in ("source", "docstring")
            ]
            args.weights, args.anneal = args.weights or [4, 1], args.anneal or [1, 1]
        tokenizer = get_tokenizer(args.tokenizer, args.data, [args.column])
        sources = [packs(data, args.column, tokenizer, args.cache) for data in args.data]
        weights = args.weights or [1] * len(sources)
        batches = recipe(sources, weights, args.batch_size, args.tokens, args.anneal, args.micro)
        train(lambda: LanguageModel(tokenizer.get_vocab_size()), batches, args.epochs)


if __name__ == "__main__":
    main()
