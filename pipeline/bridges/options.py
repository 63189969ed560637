"""Trainers' options about data. A recipe decides the batches, so each is met by it or reported.

An option that would have changed what is learnt is refused. One that concerns only speed or memory
gives a warning.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from pipeline.stage.traits import Traits
from pipeline.util.warning import CostWarning, warn


class Option(NamedTuple):
    """How a recipe does what one of a trainer's options asks for."""

    advice: str
    is_met: Callable[[Any, Traits], Any] = lambda value, traits: False
    affects_training: Callable[[Traits], Any] = lambda traits: True


def _never(traits: Traits) -> bool:
    return False


def _has_size(size: int, traits: Traits) -> bool:
    return getattr(traits.batched, "micro" if traits.updating else "size", None) == size


def _cuts_to(length: int | None, traits: Traits) -> bool:
    stages = (
        (traits.collated, "max_length"),
        (traits.tokenizing, "max_length"),
        (traits.packed, "length"),
    )
    limits = (getattr(stage, name, None) for stage, name in stages)
    return length is None or any(isinstance(limit, int) and limit <= length for limit in limits)


def _labels_only_answers(wanted: bool, traits: Traits) -> bool:
    """Rows that are tokenized elsewhere may bring their labels or a mask along."""
    return not traits.tokenizing or bool(traits.labelled) == wanted


def _drawn_as(sampler: Any, traits: Traits) -> bool:
    asks_for_dedup = "no_duplicates" in str(getattr(sampler, "value", ""))
    return asks_for_dedup and bool(traits.alternating or getattr(traits.batched, "dedup", None))


FOR_TRAINING = {
    "per_device_train_batch_size": Option(
        "use Batch(size), or GlobalBatch's micro", _has_size, lambda traits: not traits.updating
    ),
    "auto_find_batch_size": Option("use Batch(size)", affects_training=_never),
    "data_seed": Option(
        "use Shuffle(seed)", lambda seed, t: getattr(t.shuffled, "seed", None) == seed
    ),
    "train_sampling_strategy": Option(
        "use Shuffle, or BatchByTokens for rows of like length",
        lambda name, t: (
            not t.shuffled if name == "sequential" else hasattr(t.batched, "max_tokens")
        ),
    ),
    "shuffle_dataset": Option("use Shuffle()", lambda _, traits: traits.shuffled),
    "packing": Option("add Pack to it"),
    "batch_sampler": Option("use Batch(size, dedup=...) or Batch(size, by=...)", _drawn_as),
    "multi_dataset_batch_sampler": Option("give Mix equal weights, and until='first'"),
}
FOR_EVALUATION = {
    "per_device_eval_batch_size": Option("use Batch(size)", _has_size, _never),
    "eval_packing": Option("add Pack to it", lambda on, traits: on == bool(traits.packed)),
}
FOR_BOTH = {
    "dataloader_drop_last": Option(
        "use Batch(size, 'drop')", lambda _, t: getattr(t.batched, "remainder", None) == "drop"
    ),
    "split_batches": Option(
        "use SplitByNode(split_batches=True)", lambda _, t: getattr(t.split, "split_batches", False)
    ),
    "dispatch_batches": Option("each rank reads for itself", lambda on, _: not on, _never),
    "dataset_text_field": Option(
        "use Tokenize(tokenizer, column)",
        lambda name, t: getattr(t.tokenizing, "columns", name) == name,
    ),
    "max_length": Option("use Collate(max_length)", _cuts_to),
    "pad_to_multiple_of": Option(
        "use Collate(pad_to_multiple_of=...)",
        lambda n, traits: n in (None, getattr(traits.collated, "pad_to_multiple_of", None)),
        _never,
    ),
    "truncation_mode": Option(
        "use Collate(truncation_side='left')",
        lambda _, traits: getattr(traits.collated, "truncation_side", None) == "left",
    ),
    "padding_free": Option("use Collate(padding='flatten')"),
    "completion_only_loss": Option(
        "labels are on the completion after Tokenize(prompt=..., completion=...), and only then",
        _labels_only_answers,
    ),
    "assistant_only_loss": Option("use Tokenize(messages=...)", _labels_only_answers),
    "precompute_ref_log_probs": Option("a stream has no rows to store them in"),
    "prompts": Option("put each prompt before its text with Map", lambda given, _: not given),
}


def check_options(
    arguments: Any, traits: Traits, training: bool, self_set: Collection[str] = ()
) -> None:
    """Raise or warn for each option that a trainer's arguments set, and that a recipe ignores.

    `self_set` names the options that the trainer sets by itself, which say nothing of the user.
    """
    known = FOR_BOTH | (FOR_TRAINING if training else FOR_EVALUATION)
    options = {name: option for name, option in known.items() if name not in self_set}
    for holder in filter(
        dataclasses.is_dataclass, (arguments, getattr(arguments, "accelerator_config", None))
    ):
        for field in dataclasses.fields(holder):
            option = options.get(field.name)
            value = option and getattr(holder, field.name)
            if option is None or value == field.default or option.is_met(value, traits):
                continue
            if option.affects_training(traits):
                raise ValueError(
                    f"{field.name} does not work with a recipe: {option.advice}, or leave "
                    f"{field.name} out."
                )
            warn(CostWarning, f"{field.name} has no effect on a recipe: {option.advice}.")
