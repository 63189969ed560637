import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.census import taking
from pipeline.census.facts import CensusPlan
from stages import FromIterable
from stages.cache.parts import Parts

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
WORDS = ["<unk>", "<pad>", "<s>", "</s>", *"abcdefgh", "user", "assistant", "system"]
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


class Writer:
    """Writes shards into new folders."""

    def __init__(self, root):
        self.root, self.count = root, itertools.count()

    def __call__(self, *sizes, group=None, **columns):
        """Files of these sizes, with an `id` that counts through them, and columns made of it."""
        edges = list(itertools.accumulate(sizes, initial=0))
        everything = range(max(edges[-1], 1))
        table = pa.table({"id": everything, **{n: map_(f, everything) for n, f in columns.items()}})
        return self.tables(*(table[a:b] for a, b in itertools.pairwise(edges)), group=group)

    def tables(self, *tables, group=None, **options):
        folder = self.root / f"data{next(self.count)}"
        folder.mkdir()
        for number, table in enumerate(tables):
            table = pa.table(table) if isinstance(table, dict) else table
            pq.write_table(table, folder / f"{number:03}.parquet", group, **options)
        return folder


def map_(function, values):
    return pa.array([function(value) for value in values])


class Log:
    """Records calls from any process, in a way that does not change a function's fingerprint."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, row):
        with open(self.path, "a") as file:
            file.write(f"{row['id']} {os.getpid()}\n")

    def drain(self, field=0):
        path = Path(self.path)
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [int(line.split()[field]) for line in lines]


def source(*rows):
    return FromIterable(lambda: rows)


def plain(item):
    """An item as lists, with its attributes."""
    fields = {**item, "@index": item.index, "@valid": item.valid}
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in fields.items()}


def plains(items):
    return [plain(item) for item in items]


def real(items, column="id"):
    """One column of all the rows that are not filler."""
    values = []
    for item in plains(items):
        if np.ndim(item["@valid"]):
            values += itertools.compress(item[column], item["@valid"])
        elif item["@valid"]:
            values.append(item[column])
    return values


@contextlib.contextmanager
def watching_what_is_made():
    """A list that gains an entry whenever facts are measured, or a part of a Cache is written."""
    made = []

    def watched(method):
        return lambda *arguments: made.append(method.__name__) or method(*arguments)

    with contextlib.ExitStack() as stack:
        for owner, name in [(CensusPlan, "_measure"), (taking, "_scan"), (Parts, "write")]:
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield made


def save_encoder(folder, tokenizer):
    """A tiny BERT with this tokenizer."""
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, set_seed

    set_seed(0)
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(WORDS) + 1, hidden_size=16, **layers)).save_pretrained(
        folder
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<s>"}
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT, **special)
    wrapper.save_pretrained(folder)


def python(*arguments, cwd=ROOT, check=True, timeout=300, **environment):
    """Run Python in another process."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
