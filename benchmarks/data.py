"""The benchmark's files: the standard library's functions, as text and as GPT-2 tokens."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from samples import functions

FOLDER = Path(__file__).parent / "data"
TOKENIZER = FOLDER / "gpt2.json"
FILES, GROUP_ROWS, TOKEN_ROWS = 8, 1000, 470_000


def files(kind: str) -> list[str]:
    """The files of "text", "tokens" or "named" (tokens with the function's name)."""
    if not TOKENIZER.exists():
        _build()
    return sorted(map(str, (FOLDER / kind).glob("*.parquet")))


def write(table: pa.Table, folder: Path, count: int = FILES, group_rows: int = GROUP_ROWS) -> None:
    """A table as equal files."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        part = table[number * len(table) // count : (number + 1) * len(table) // count]
        pq.write_table(part, folder / f"{number:05}.parquet", row_group_size=group_rows)


def _build() -> None:
    found = list(functions("**/*.py"))
    texts, tokenizer = (
        [f["source"] for f in found],
        Tokenizer.from_pretrained("openai-community/gpt2"),
    )
    ids = pa.array([each.ids for each in tokenizer.encode_batch_fast(texts)], pa.list_(pa.int32()))
    once = pa.table({"input_ids": ids, "name": [f["name"] for f in found]})
    named = pa.concat_tables([once] * max(round(TOKEN_ROWS / len(once)), 1))
    write(pa.table({"text": texts}), FOLDER / "text")
    write(named.select(["input_ids"]), FOLDER / "tokens")
    write(named, FOLDER / "named")
    tokenizer.save(str(TOKENIZER))
