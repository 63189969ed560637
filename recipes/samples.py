"""Real text that every machine has: the functions of Python's standard library."""

import ast
import itertools
import sysconfig
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def functions(pattern: str = "*.py") -> Iterator[dict[str, str]]:
    """Each function's name, signature, docstring and source, from the files that match."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.glob(pattern)):
        if "site-packages" in path.relative_to(root).parts:
            continue
        try:
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                text = file.read()
                tree = ast.parse(text)
        except (SyntaxError, ValueError):  # the library's tests include broken files
            continue
        lines = text.split("\n")
        for node in ast.walk(tree):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                yield {
                    "name": node.name,
                    "signature": lines[node.lineno - 1].strip(),
                    "docstring": ast.get_docstring(node) or "",
                    "source": "\n".join(lines[node.lineno - 1 : node.end_lineno]),
                }


def conversations(count: int = 400) -> Iterator[tuple[list[Any], list[Any]]]:
    """Conversations in which the assistant looks a function up with a tool, and their tools."""
    documented = (function for function in functions() if function["docstring"])
    for number, function in enumerate(itertools.islice(documented, count)):
        tool, key = ("look_up", "name") if number % 2 else ("search", "query")
        name, summary = function["name"], function["docstring"].splitlines()[0]
        call = {"type": "function", "function": {"name": tool, "arguments": {key: name}}}
        parameters = {"type": "object", "properties": {key: {"type": "string"}}}
        chat = [
            {"role": "user", "content": f"What does {name} do?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": summary},
            {"role": "assistant", "content": f"Its manual says: {summary}"},
        ]
        yield chat, [{"type": "function", "function": {"name": tool, "parameters": parameters}}]


def write_shards(rows: list[dict[str, Any]], folder: Path, count: int = 4) -> str:
    """Write the rows as Parquet files, and return their folder."""
    folder.mkdir(parents=True)
    table = pa.Table.from_pylist(rows)
    for number in range(count):
        part = table[number * len(rows) // count : (number + 1) * len(rows) // count]
        pq.write_table(part, folder / f"{number}.parquet", row_group_size=256)
    return str(folder)


def train_tokenizer(texts: Iterable[str], size: int = 2000) -> Tokenizer:
    """A byte-level BPE tokenizer, trained on the first texts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<pad>", "<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(itertools.islice(texts, 20_000), trainer)
    return tokenizer
