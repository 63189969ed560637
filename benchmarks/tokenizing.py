"""From text to batches, packs and a census, in one pass over text that no cache has seen."""

import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import contenders
import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, headline, isolated, medians, show, versus
from tokenizers import Tokenizer

from pipeline import Loader
from stages import (
    Batch,
    Collate,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
    Tokenize,
)

LENGTH, CHAT_TOKENIZER, OTHER_TOKENIZER = (
    2048,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
)
TEXT = data.FOLDER / "text"


def _timed(run: Callable[[], object]) -> Result:
    began = time.perf_counter()
    run()
    return {"seconds": time.perf_counter() - began}


def _tokenizer(name: str | None) -> Tokenizer:
    return Tokenizer.from_pretrained(name) if name else Tokenizer.from_file(str(data.TOKENIZER))


def _loaded(tokenizer: Any = None, **options: Any) -> Tokenize:
    """A stage whose engine has been loaded, as the peers' tokenizers have.

    Before `Pack` it has to be told `add_eos`, or the recipe would have a new stage in its place.
    """
    stage = Tokenize(tokenizer or _tokenizer(None), **options)
    stage._setup.encoder.sequences(["a"], True)
    return stage


def _packs() -> int:
    """The steps of 8 packs that one pass fills."""
    ids = pq.read_table(data.files("tokens")[0])["input_ids"]
    return len(ids.combine_chunks().flatten()) // LENGTH // 8


def _chunks() -> list[list[str]]:
    texts = pq.read_table(TEXT)["text"].to_pylist()
    np.random.default_rng(0).shuffle(texts)
    return [texts[at : at + 1024] for at in range(0, len(texts), 1024)]


def loading() -> Result:
    """What the quick engine adds before the first batch."""
    encoder = Tokenize(Tokenizer.from_file(str(data.TOKENIZER)))._setup.encoder
    return _timed(lambda: encoder.ids(["a"]))


def padded(name: str | None = None) -> Result:
    """Shuffled text to batches of 64, cut to 512."""
    recipe = (
        ReadParquet(TEXT)
        | Shuffle()
        | _loaded(_tokenizer(name))
        | Batch(64)
        | Collate(512, pad_id=0)
    )
    return _timed(lambda: sum(1 for _ in Loader(recipe)))


def packed() -> Result:
    """The recipe that starts at once, with no census. The time is scaled to a whole pass.

    It stops short of the end, where the loader would begin to load the next pass.
    """
    rows = ReadParquet(TEXT) | Shuffle() | SplitByNode() | Repeat() | _loaded(add_eos=True)
    recipe = rows | Pack(LENGTH) | Batch(8) | Collate(pad_id=0) | Take(int(_packs() * 0.85))
    return {"seconds": _timed(lambda: sum(1 for _ in Loader(recipe)))["seconds"] / 0.85}


def census(engine: str) -> Result:
    """Every document's number of tokens."""
    recipe = ReadParquet(TEXT) | _loaded(engine=engine, add_eos=True) | Pack(LENGTH)
    return _timed(lambda: len(recipe))


def tokenizers_alone(name: str | None = None) -> Result:
    """Text in memory, on all cores."""
    given = _tokenizer(name)
    given.no_truncation()
    chunks = _chunks()
    return _timed(lambda: sum(len(given.encode_batch_fast(chunk)) for chunk in chunks))


def fastokens_alone() -> Result:
    """Text in memory, on all cores."""
    import fastokens

    engine, chunks = fastokens.Tokenizer.from_file(str(data.TOKENIZER)), _chunks()
    return _timed(lambda: sum(len(engine.encode_batch_flat(chunk)) for chunk in chunks))


def datasets_packing() -> Result:
    """`datasets` streaming, with a batched map that tokenizes and packs."""
    import datasets

    tokenizer = Tokenizer.from_file(str(data.TOKENIZER))

    def packs(batch: dict[str, Any]) -> dict[str, Any]:
        ids = np.concatenate([each.ids for each in tokenizer.encode_batch_fast(batch["text"])])
        return {"input_ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    rows = datasets.load_dataset("parquet", data_files=data.files("text"), streaming=True)["train"]
    rows = rows.shuffle(0, buffer_size=contenders.BUFFER)
    rows = rows.map(packs, batched=True, remove_columns="text")
    return _timed(lambda: sum(1 for _ in torch.utils.data.DataLoader(rows, 8)))


def conversations(folder: str, ours: bool) -> Result:
    """Ids and the assistant's labels, in as many processes as there are cores."""
    from transformers import AutoTokenizer

    tokenizer, cores = AutoTokenizer.from_pretrained(CHAT_TOKENIZER), os.cpu_count() or 1
    answer = "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        f"{answer}{{% else %}}{{{{ m.content }}}}<|im_end|>\n{{% endif %}}{{% endfor %}}"
    )
    if ours:
        recipe = ReadParquet(folder) | _loaded(tokenizer, messages="messages") | Batch(8)
        return _timed(lambda: sum(1 for _ in Loader(recipe | Collate(), cores)))
    import datasets
    import transformers
    import trl

    rows = datasets.load_dataset("parquet", data_dir=folder, split="train")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    options = {"assistant_only_loss": True, "dataset_num_proc": cores, "max_length": None}
    config = trl.SFTConfig(f"{folder}-out", use_cpu=True, report_to=[], **options)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows.take(2), processing_class=tokenizer)
    return _timed(lambda: trainer._prepare_dataset(rows, tokenizer, config, False, None, "train"))


def _write_conversations(folder: Path) -> str:
    texts, roles = pq.read_table(data.files("text"))["text"].to_pylist(), ["user", "assistant"] * 2
    chats = [
        [
            {"role": role, "content": text}
            for role, text in zip(roles, texts[at : at + 4], strict=True)
        ]
        for at in range(0, len(texts) - 4, 4)
    ]
    data.write(pa.table({"messages": chats}), folder)
    return str(folder)


def measures(root: Path, rounds: int) -> Iterator[list[str]]:
    """Each ratio of rates beside its target."""
    chats = _write_conversations(root / "chats")
    calls = {
        "loading": (loading,),
        "padded": (padded,),
        "packed": (packed,),
        "`tokenizers` alone": (tokenizers_alone,),
        "`fastokens` alone": (fastokens_alone,),
        "`datasets` streaming": (datasets_packing,),
        "census": (census, "auto"),
        "the same with `tokenizers`": (census, "tokenizers"),
        "chats": (conversations, chats, True),
        "trl's preparation": (conversations, chats, False),
        "other": (padded, OTHER_TOKENIZER),
        "that tokenizer alone": (tokenizers_alone, OTHER_TOKENIZER),
    }
    runs = {name: functools.partial(isolated, *call) for name, call in calls.items()}
    seconds = {name: result["seconds"] for name, result in medians(runs, rounds).items()}
    for label, ours, peer, target in [
        ("Text to padded batches", "padded", "`tokenizers` alone", 8),
        ("Text to packs, cold", "packed", "`tokenizers` alone", 8),
        ("Text to packs, cold", "packed", "`datasets` streaming", 10),
        ("A whole census", "census", "the same with `tokenizers`", 6),
        ("Conversations", "chats", "trl's preparation", 3),
        ("Padded batches with T5's tokenizer", "other", "that tokenizer alone", 0.9),
    ]:
        label = f"{label} ({seconds[ours]:.2f} s), over {peer}"
        yield [label, *versus(seconds[peer] / seconds[ours], target)]
    yield [
        "Text to packs, over `fastokens` alone",
        f"{seconds['`fastokens` alone'] / seconds['packed']:.2f}x",
    ]
    headline(
        "Text to batches", "tokenizers alone", seconds["`tokenizers` alone"] / seconds["padded"]
    )
    headline(
        "Text to packs", "datasets streaming", seconds["`datasets` streaming"] / seconds["packed"]
    )
    yield ["Loading the quick engine", f"{seconds['loading']:.2f} s"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = int(sys.argv[1]) if sys.argv[1:] else 3
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder), rounds))
