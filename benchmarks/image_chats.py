"""Conversations with images, against trl's collator, with a small processor of Qwen2-VL's kind."""

import functools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import data
import pyarrow as pa
import tiny_vlm
import torch
from harness import Result, isolated, medians, show, versus

from pipeline import Loader
from stages import Batch, Collate, Map, Pack, ReadParquet, Shuffle, Tokenize
from stages.tokenize import pictures

CHATS, SIZE, SIDE, LENGTH = 2400, 8, 112, 1024


def _tokens(folder: str) -> Any:
    tokenize = Tokenize(tiny_vlm.build("qwen2_vl", SIDE)[0], messages="messages", images="images")
    return ReadParquet(folder) | Shuffle() | tokenize


def _decoded(row: dict[str, Any]) -> dict[str, Any]:
    return {**row, "images": [pictures.decoded(each["bytes"]) for each in row["images"]]}


def padded(folder: str, contender: str) -> Result:
    """Conversations a second, in one pass on two workers."""
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    collator = DataCollatorForVisionLanguageModeling(tiny_vlm.build("qwen2_vl", SIDE)[0])
    if contender == "Tokenize":
        loader = Loader(_tokens(folder) | Batch(SIZE) | Collate(), 2)
    elif contender == "Collate":
        rows = ReadParquet(folder) | Shuffle() | Map(_decoded)
        loader = Loader(rows | Batch(SIZE) | Collate(fn=collator), 2)
    else:
        rows = datasets.load_dataset("parquet", data_dir=folder, split="train")
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
        loader = torch.utils.data.DataLoader(rows, SIZE, True, num_workers=2, collate_fn=collator)
    began = time.perf_counter()
    count = sum(len(batch["input_ids"]) for batch in loader)
    return {"rate": count / (time.perf_counter() - began)}


def packed(folder: str) -> Result:
    """The pictures decoded for each that is delivered, and the shares of real tokens."""
    tokens, shown, slots = _tokens(folder), 0, 0
    with mock.patch.object(pictures, "decoded", wraps=pictures.decoded) as decode:
        for batch in tokens | Pack(LENGTH, "best_fit") | Batch(2) | Collate():
            shown += len(batch.get("image_grid_thw", ()))
            slots += batch["input_ids"].size
    masks = [batch["attention_mask"] for batch in tokens | Batch(SIZE) | Collate()]
    real = int(sum(mask.sum() for mask in masks))
    padded_share = real / sum(mask.size for mask in masks)
    return {"decoded": decode.call_count / shown, "packed": real / slots, "padded": padded_share}


def measures(root: Path, rounds: int) -> Iterator[list[str]]:
    """Each measurement beside its target."""
    chats = tiny_vlm.questions(CHATS, (100, 640), "JPEG")
    for chat in chats:
        chat["images"] = [{**image, "path": ""} for image in chat["images"]]
    data.write(pa.Table.from_pylist(chats), root)
    run = functools.partial(isolated, padded, str(root))
    runs = {name: functools.partial(run, name) for name in ("Tokenize", "DataLoader")}
    ours, peer = (result["rate"] for result in medians(runs, rounds).values())
    yield [f"Conversations a second ({ours:.0f}), over trl's", *versus(ours / peer, 0.95)]
    packs = isolated(packed, str(root))
    yield ["Pictures decoded over delivered", *versus(packs["decoded"], 1.1, at_most=True)]
    label = f"Real tokens in packs ({packs['padded']:.2f} in padded batches)"
    yield [label, *versus(packs["packed"], 0.97, "")]
    ours, peer = (run(name, memory=True)["memory"] for name in ("Tokenize", "Collate"))
    yield ["Peak memory, over `Collate(fn=...)`", *versus(ours / peer, 1.3, at_most=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = int(sys.argv[1]) if sys.argv[1:] else 3
        show(["Measure", "Result", "Target", "Met"], measures(Path(folder), rounds))
