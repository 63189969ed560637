"""The share of its time that a small Llama on a GPU waits for data. It downloads nothing."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import show
from transformers import LlamaConfig, LlamaForCausalLM

from pipeline import Loader
from stages import Collate, GlobalBatch, Pack, ReadParquet, Repeat, Shuffle, Take, Tokenize

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from samples import functions, train_tokenizer, write_shards

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS, LENGTH, STEPS = (768, 12, 1024, 100) if DEVICE == "cuda" else (64, 2, 128, 5)


def seconds(model: LlamaForCausalLM, updates: object) -> float:
    """The time to train on some updates, from the end of the first."""
    optimizer, began = torch.optim.AdamW(model.parameters(), 1e-4), None
    for update in updates:
        for batch in update:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        began = began or (loss.item(), time.perf_counter())[1]
    loss.item()  # which waits for the device
    return time.perf_counter() - began


def main() -> None:
    """Compare a run from text files with one on the same updates, already on the device."""
    texts = [each["source"] for each in functions()]
    tokenizer = train_tokenizer(texts)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    config = LlamaConfig(vocab_size=tokenizer.get_vocab_size(), num_attention_heads=8, **sizes)
    model = LlamaForCausalLM(config).to(DEVICE)
    with tempfile.TemporaryDirectory() as folder:
        rows = ReadParquet(write_shards([{"text": text} for text in texts], Path(folder, "text")))
        packs = rows | Shuffle() | Tokenize(tokenizer) | Repeat() | Pack(LENGTH)
        recipe = packs | GlobalBatch(32, 16) | Collate(causal_labels=True) | Take(STEPS)
        streamed = seconds(model, loader := Loader(recipe, device=DEVICE))
        ready = seconds(model, list(Loader(recipe, device=DEVICE)))
    show(
        ["Device", "Time lost to data", "`loader.waited`, with the start"],
        [[DEVICE, f"{1 - ready / streamed:.1%}", f"{loader.waited:.1%}"]],
    )


if __name__ == "__main__":
    main()
