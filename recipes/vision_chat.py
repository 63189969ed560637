"""Fine-tuning on conversations with images, packed: which colours are in these pictures?"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import tiny_vlm
import transformers
from samples import write_shards

from pipeline import Pipeline
from pipeline.bridges.transformers import Trainer
from stages import Collate, GlobalBatch, Pack, ReadParquet, Shuffle, SplitByNode, Tokenize


def recipe(data: Sequence[str], processor: Any, length: int, size: int) -> Pipeline:
    """Packs are planned from the pictures' headers, and each picture is decoded once."""
    chats = ReadParquet(data, ["messages", "images"]) | Shuffle() | SplitByNode()
    tokens = chats | Tokenize(processor, messages="messages", images="images")
    return tokens | Pack(length, "best_fit") | GlobalBatch(size, micro=2) | Collate()


def main() -> None:
    """Train the given model on the given files, or a tiny one on drawn pictures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", help="Parquet files with messages and images")
    parser.add_argument("--model", help="a folder or a hub name; else a tiny one is made")
    parser.add_argument("--length", type=int, default=256, help="the tokens in a pack")
    parser.add_argument("--batch-size", type=int, default=4, help="the packs in an update")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if args.model:
        processor = transformers.AutoProcessor.from_pretrained(args.model)
        model = transformers.AutoModelForImageTextToText.from_pretrained(args.model)
    else:
        processor, model = tiny_vlm.build("qwen2_vl")
    with tempfile.TemporaryDirectory() as folder:
        data = args.data or [write_shards(tiny_vlm.questions(200), Path(folder, "questions"))]
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=args.epochs,
            learning_rate=2e-5 if args.model else 1e-2,
            logging_steps=1,
            save_strategy="no",
            ddp_find_unused_parameters=True,  # a micro-batch may have no picture
            report_to=[],
        )
        trainer = Trainer(
            model, arguments, train_dataset=recipe(data, processor, args.length, args.batch_size)
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(f"Loss: {mean(losses[:3]):.2f} -> {mean(losses[-3:]):.2f}")


if __name__ == "__main__":
    main()
