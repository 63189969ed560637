"""Supervised fine-tuning: from a function's signature to its docstring."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from samples import functions, write_shards
from tokenizers import Tokenizer
from training import LanguageModel, get_tokenizer, options, train

from pipeline import Pipeline
from stages import Batch, Collate, ReadParquet, Shuffle, SplitByNode, Tokenize


def recipe(
    data: Sequence[str], tokenizer: Tokenizer, prompt: str, completion: str, size: int
) -> Pipeline:
    """Batches whose labels cover the completions only."""
    return (
        ReadParquet(data, columns=[prompt, completion])
        | Shuffle(seed=0)
        | SplitByNode()
        | Tokenize(tokenizer, prompt=prompt, completion=completion)
        | Batch(size)
        | Collate(max_length=96, shift_labels=True)
    )


def main() -> None:
    """Train on the given files, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--prompt", default="prompt", help="the column of prompts")
    parser.add_argument("--completion", default="completion", help="the column of completions")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            pairs = [(f["signature"], f["docstring"]) for f in functions() if f["docstring"]]
            rows = [{args.prompt: f"{a}\n", args.completion: b} for a, b in pairs]
            args.data = [write_shards(rows, Path(folder, "sft"))]
        tokenizer = get_tokenizer(args.tokenizer, args.data, [args.prompt, args.completion])
        batches = recipe(args.data, tokenizer, args.prompt, args.completion, args.batch_size)
        train(lambda: LanguageModel(tokenizer.get_vocab_size()), batches, args.epochs)


if __name__ == "__main__":
    main()
