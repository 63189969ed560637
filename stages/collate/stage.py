"""A batch's rows into the arrays that a model takes."""

from __future__ import annotations

import dataclasses
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from stages.collate.collator import Collator
from stages.tokenize.stage import Tokenize

# What `columns` may name although no row has it.
_MADE = re.compile(r".*attention_mask|(shift_)?labels|position_ids|(cu_seq_lens|max_length)_[qk]")


@dataclasses.dataclass(frozen=True, repr=False)
class Collate(Stage):
    """Cuts, pads and stacks each batch, and adds `attention_mask`.

    By default it gives the token fields with `label` and `labels`, or where there are no token ids
    every numeric column. `columns` names exactly what to give. Each `<prefix>input_ids` is a
    sequence of its own, and with `seq2seq` so is `labels`. The manual describes every option.

    >>> from stages import Batch, FromIterable
    >>> rows = FromIterable(lambda: [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9]}])
    >>> (batch,) = rows | Batch(2) | Collate(max_length=3, causal_labels=True)
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[5, 6, 7], [9, 0, 0]], [[5, 6, 7], [9, -100, -100]])
    """

    max_length: int | None = None
    pad_id: int | None = None
    columns: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    padding: Literal["longest", "max_length", "flatten"] = "longest"
    pad_to_multiple_of: int | None = None
    padding_side: Literal["right", "left"] = "right"
    truncation_side: Literal["right", "left"] = "right"
    pad_values: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)
    per_row: Sequence[str] | None = None
    causal_labels: bool = False
    shift_labels: bool = False
    seq2seq: bool = False

    def __post_init__(self) -> None:
        self._require_count("max_length", optional=True)
        self._require_count("pad_id", least=-sys.maxsize, optional=True)
        self._require_count("pad_to_multiple_of", optional=True)
        self._require_choice("padding", ("longest", "max_length", "flatten"))
        self._require_choice("padding_side", ("right", "left"))
        self._require_choice("truncation_side", ("right", "left"))
        self._require_names("columns")
        self._require_names("per_row")
        self._settle("pad_values", self.pad_values and dict(self.pad_values))
        if self.padding == "max_length" and not self.max_length:
            raise ValueError("Collate: padding='max_length' needs max_length.")
        if (self.max_length or 0) % (self.pad_to_multiple_of or 1):
            raise ValueError("Collate: max_length must be a multiple of pad_to_multiple_of.")
        if self.seq2seq and (self.causal_labels or self.shift_labels or self.padding == "flatten"):
            raise ValueError(
                "Collate: causal_labels, shift_labels and 'flatten' are not for seq2seq."
            )

    def _traits(self, upstream: Traits) -> Traits:
        if not upstream.batched:
            raise ValueError(f"{self} needs batches. Put Batch or BatchByTokens before Collate.")
        return upstream.but(collated=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        stored = [n for n in self.columns or () if not _MADE.fullmatch(n)]
        upstream.layout.require(self, [*stored, *(self.pad_values or ()), *(self.per_row or ())])
        pad_id = upstream.layout.pad_id if self.pad_id is None else self.pad_id
        traits = Traits.of(context.upstream)
        if self.seq2seq and isinstance(traits.tokenizing, Tokenize) and traits.tokenizing._labelled:
            warnings.warn(
                f"{traits.tokenizing} puts the answer in input_ids, where the encoder would see "
                "it. For seq2seq, use Map(lambda rows: tokenizer(rows[source], "
                "text_target=rows[target]), batched=True) instead.",
                stacklevel=1,
            )
        plan = Plan(upstream)
        plan.layout = upstream.layout.but(collate=Collator(self, pad_id or 0, bool(traits.packed)))
        return plan
