"""Supervised fine-tuning: from a function's signature to its docstring, or on conversations."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samples import conversations, functions, write_shards
from tokenizers import Tokenizer
from training import LanguageModel, get_tokenizer, options, train

from pipeline import Pipeline
from stages import Collate, GlobalBatch, ReadParquet, Shuffle, SplitByNode, Tokenize

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def recipe(
    data: Sequence[str],
    tokenizer: Tokenizer,
    prompt: str,
    completion: str,
    size: int,
    micro: int | None = None,
) -> Pipeline:
    """Updates whose labels cover the completions only."""
    return (
        ReadParquet(data, columns=[prompt, completion])
        | Shuffle(seed=0)
        | SplitByNode()
        | Tokenize(tokenizer, prompt=prompt, completion=completion)
        | GlobalBatch(size, micro)
        | Collate(max_length=96, shift_labels=True)
    )


def chat_recipe(
    data: Sequence[str],
    tokenizer: Any,
    messages: str,
    tools: str | None,
    size: int,
    micro: int | None = None,
) -> Pipeline:
    """Updates whose labels cover all that the assistant wrote, tool calls included."""
    return (
        ReadParquet(data, columns=[messages, *filter(None, [tools])])
        | Shuffle(seed=0)
        | SplitByNode()
        | Tokenize(tokenizer, messages=messages, tools=tools)
        | GlobalBatch(size, micro)
        | Collate(max_length=1024, shift_labels=True)
    )


def from_completions(args: argparse.Namespace, folder: Path) -> tuple[Pipeline, int]:
    """The recipe for two columns of text, and the size of its vocabulary."""
    if not args.data:
        pairs = [(f["signature"], f["docstring"]) for f in functions() if f["docstring"]]
        rows = [{args.prompt: f"{a}\n", args.completion: b} for a, b in pairs]
        args.data = [write_shards(rows, folder)]
    tokenizer = get_tokenizer(args.tokenizer, args.data, [args.prompt, args.completion])
    batches = recipe(
        args.data, tokenizer, args.prompt, args.completion, args.batch_size, args.micro
    )
    return batches, tokenizer.get_vocab_size()


def from_conversations(args: argparse.Namespace, folder: Path) -> tuple[Pipeline, int]:
    """The recipe for a column of conversations, and the size of its vocabulary."""
    from transformers import AutoTokenizer

    if not args.data:
        args.tools = args.tools or "tools"
        rows = [{args.messages: chat, args.tools: tools} for chat, tools in conversations()]
        args.data = [write_shards(rows, folder)]
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer or CHAT_TOKENIZER)
    if args.chat_template:
        tokenizer.chat_template = args.chat_template.read_text(encoding="utf-8")
    batches = chat_recipe(
        args.data, tokenizer, args.messages, args.tools, args.batch_size, args.micro
    )
    return batches, len(tokenizer)


def main() -> None:
    """Train on the given files, or on samples."""
    parser = options(__doc__)
    parser.add_argument("--prompt", default="prompt", help="the column of prompts")
    parser.add_argument("--completion", default="completion", help="the column of completions")
    parser.add_argument("--messages", help="the column of conversations, in place of those two")
    parser.add_argument("--tools", help="the column of the tools that each may call")
    parser.add_argument("--chat-template", type=Path, help="a file, in place of the tokenizer's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        build = from_conversations if args.messages else from_completions
        batches, vocabulary = build(args, Path(folder, "sft"))
        train(lambda: LanguageModel(vocabulary), batches, args.epochs)


if __name__ == "__main__":
    main()
