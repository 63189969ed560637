"""A batch's rows into the arrays that a model takes."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pipeline.data.fields import IDS
from pipeline.planning.context import Context
from pipeline.planning.layout import Padding
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.functions import require_function
from pipeline.stage.traits import Traits
from stages.collate.collator import Collator
from stages.collate.custom import collate_with
from stages.collate.media import MediaCollator

# What `columns` may name although no row has it.
_MADE = re.compile(r".*attention_mask|(shift_)?labels|position_ids|(cu_seq_lens|max_length)_[qk]")


@dataclasses.dataclass(frozen=True, repr=False)
class Collate(Stage):
    """Cuts, pads and stacks each batch, and adds `attention_mask`.

    Where there are token ids it gives `input_ids`, `attention_mask`, `token_type_ids`,
    `position_ids`, `label`, `labels` and a processor's media fields, with integers 64 bits wide.
    Each `<prefix>input_ids` has fields, a width and a mask of its own. Where there are no ids it
    gives every numeric column: lists of integers are cut and padded, arrays of one shape are
    stacked, and arrays whose first axis differs are padded.

    Args:
        max_length: Where to cut: a number, or a dict by column for fields with lengths of their
            own.
        pad_id: By default that of an upstream `Tokenize`, else 0.
        columns: Exactly what to give, the mask included. What is not numeric comes as a list.
        padding: `"flatten"` puts all tokens in one row, with `position_ids` and the `cu_seq_lens_*`
            and `max_length_*` of variable-length attention.
        pad_to_multiple_of: Rounds the width up. A flattened batch's padding is a document of its
            own.
        padding_side: It must be stated if the tokenizer pads on the left.
        pad_values: Pad values by field. Naming a field marks it as per-token and as wanted.
        per_row: Lists that are never cut, such as multi-hot labels. Any other list counts as
            per-token if it is as long as the ids in every row of a batch.
        causal_labels: Makes `labels` from the ids, if the rows have none, heeding trl's
            `completion_mask` and `assistant_masks`. They are not shifted, since transformers does
            that.
        shift_labels: Makes those, and also `shift_labels`: the target at each position.
        seq2seq: `labels` is a sequence of its own. A column `decoder_input_ids` implies that.
        fn: A collator to use instead, from a list of rows to a mapping. To find the labels of
            filler, it is also called on the real rows alone.

    >>> from stages import Batch, FromIterable
    >>> rows = FromIterable(lambda: [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9]}])
    >>> (batch,) = rows | Batch(2) | Collate(max_length=3, causal_labels=True)
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[5, 6, 7], [9, 0, 0]], [[5, 6, 7], [9, -100, -100]])
    """

    max_length: int | Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    pad_id: int | None = None
    columns: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    padding: Literal["longest", "max_length", "flatten"] = "longest"
    pad_to_multiple_of: int | None = None
    padding_side: Literal["right", "left"] | None = None
    truncation_side: Literal["right", "left"] = "right"
    pad_values: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)
    per_row: Sequence[str] | None = None
    causal_labels: bool = False
    shift_labels: bool = False
    seq2seq: bool = False
    fn: Callable[[list[dict[str, Any]]], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        if self.fn is not None:
            require_function(self, self.fn)
            others = [
                f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default
            ]
            if others != ["fn"]:
                raise ValueError(f"Collate: fn does all the collating, so leave {others[0]} out.")
        if isinstance(self.max_length, Mapping):
            self._settle(
                "max_length", {n: Collate(v).max_length for n, v in self.max_length.items()}
            )
        else:
            self._require_count("max_length", optional=True)
        self._require_count("pad_id", least=-sys.maxsize, optional=True)
        self._require_count("pad_to_multiple_of", optional=True)
        self._require_choice("padding", ("longest", "max_length", "flatten"))
        self._require_choice("padding_side", ("right", "left", None))
        self._require_choice("truncation_side", ("right", "left"))
        self._require_names("columns")
        self._require_names("per_row")
        self._settle("pad_values", self.pad_values and dict(self.pad_values))
        if self.padding == "max_length" and not self.max_length:
            raise ValueError("Collate: padding='max_length' needs max_length.")
        limits: Any = (
            self.max_length.values() if isinstance(self.max_length, dict) else [self.max_length]
        )
        if any((limit or 0) % (self.pad_to_multiple_of or 1) for limit in limits):
            raise ValueError("Collate: max_length must be a multiple of pad_to_multiple_of.")
        if self.seq2seq and (self.causal_labels or self.shift_labels or self.padding == "flatten"):
            raise ValueError(
                "Collate: causal_labels, shift_labels and 'flatten' are not for seq2seq."
            )

    def _traits(self, upstream: Traits) -> Traits:
        if not upstream.batched:
            raise ValueError(f"{self} needs batches. Put Batch or BatchByTokens before Collate.")
        upstream = upstream.but(collated=self)
        upstream = upstream.running(self) if self.fn else upstream
        return (
            upstream.but(packed=upstream.packed or self) if self.padding == "flatten" else upstream
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        plan = Plan(upstream)
        if self.fn:
            collate = functools.partial(functools.partial, collate_with, self.fn, self)
            plan.layout = upstream.layout.but(collate=collate, schema=None)
            return plan
        stored = [n for n in self.columns or () if not _MADE.fullmatch(n)]
        upstream.layout.require(self, [*stored, *(self.pad_values or ()), *(self.per_row or ())])
        traits = self._upstream_traits(context)
        if self.seq2seq and traits.labelled:
            warnings.warn(
                f"{traits.labelled} puts the answer in input_ids, where the encoder would see "
                "it. For seq2seq, use Map(lambda rows: tokenizer(rows[source], "
                "text_target=rows[target]), batched=True) instead.",
                stacklevel=1,
            )
        pad_id = context.once("pad id", lambda: self._pad_id(upstream.layout.padding))
        settings, media = (self, pad_id, bool(traits.packed)), upstream.layout.media
        collator = MediaCollator(*settings, media) if media else Collator(*settings)
        plan.layout = upstream.layout.but(collate=collator)
        return plan

    def _pad_id(self, tokenizers: Padding | None) -> int:
        """The id to pad with. Warns where padding would not be as the tokenizer does it."""
        own, side, zero = tokenizers or Padding(None, None, None)
        pad_id = own if self.pad_id is None else self.pad_id
        if self.padding == "flatten":
            return pad_id or 0
        if pad_id is None and zero is not None and IDS not in (self.pad_values or ()):
            warnings.warn(
                f"{self} pads with id 0, which is the real token {zero!r}, since the tokenizer has "
                "no pad token. Pass pad_id, such as the id of its EOS.",
                stacklevel=1,
            )
        if side == "left" and self.padding_side is None:
            warnings.warn(
                f"{self} pads on the right, and the tokenizer on the left. Say which is meant with "
                "padding_side.",
                stacklevel=1,
            )
        return pad_id or 0
