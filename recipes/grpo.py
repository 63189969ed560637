"""GRPO on a tiny model, in which a prompt is taken out of the run once it has been solved."""

import argparse
import tempfile
from typing import Any

import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.bridges.trl import GRPOTrainer
from stages import FromIterable, GlobalBatch, Repeat, Shuffle, SplitByNode

WORDS = ["<end>", "even", "odd", *map(str, range(200))]
PROMPTS, GENERATIONS, MICRO = 4, 4, 4


class Solved(transformers.TrainerCallback):
    """Rewards the right word, and blocks the prompts to which all completions had it."""

    def __init__(self) -> None:
        self.right: dict[int, list[bool]] = {}
        self.blocked: list[int] = []

    def reward(self, completions: list[str], answer: list[str], index: list[int], **_: Any) -> Any:
        """1 for each completion that is its prompt's answer."""
        found = [text.strip() == word for text, word in zip(completions, answer, strict=True)]
        for row, is_right in zip(index, found, strict=True):
            self.right.setdefault(row, []).append(is_right)
        return list(map(float, found))

    def on_step_end(self, *_: Any, train_dataloader: Any, **__: Any) -> None:
        """Every rank names the prompts that it has seen solved."""
        solved = [row for row, each in self.right.items() if len(each) >= GENERATIONS and all(each)]
        train_dataloader.steer(block=solved)
        self.right, self.blocked = {}, self.blocked + solved


def build(folder: str, steps: int, callback: Solved, **options: Any) -> GRPOTrainer:
    """A trainer that learns whether a number is even."""
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    rows = FromIterable(
        lambda: ({"prompt": str(n), "answer": WORDS[1 + n % 2]} for n in range(200))
    )
    arguments = trl.GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=1e-2,
        num_generations=GENERATIONS,
        generation_batch_size=PROMPTS * GENERATIONS,
        per_device_train_batch_size=MICRO,
        max_completion_length=1,
        generation_kwargs={"suppress_tokens": [0, *range(3, len(WORDS))]},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to=[],
        **options,
    )
    return GRPOTrainer(
        transformers.LlamaForCausalLM(config),
        callback.reward,
        arguments,
        train_dataset=rows | Shuffle() | SplitByNode() | Repeat() | GlobalBatch(PROMPTS),
        processing_class=tokenizer,
        callbacks=[callback],
    )


def main() -> None:
    """Train, and say what was taken out."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=160)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(folder, parser.parse_args().steps, solved := Solved(), logging_steps=40)
        trainer.train()
    print(f"Blocked {len(solved.blocked)} prompts. Seen: {trainer.get_train_dataloader().seen()}")


if __name__ == "__main__":
    main()
