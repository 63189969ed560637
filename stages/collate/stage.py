"""A batch's rows into the arrays that a model takes."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pipeline.planning.context import Context
from pipeline.planning.layout import Padding
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.functions import require_function
from pipeline.stage.traits import Traits
from stages.collate.collator import Collator, counts_filler
from stages.collate.custom import collate_with
from stages.collate.media import MediaCollator

# What `columns` may name although no row has it.
_MADE = re.compile(
    r".*attention_mask|(shift_)?labels|position_ids|use_cache|(cu_seq_lens|max_length)_[qk]"
)


@dataclasses.dataclass(frozen=True, repr=False)
class Collate(Stage):
    """Cuts, pads and stacks each batch, and adds `attention_mask`.

    Where there are token ids, it gives `input_ids`, `attention_mask`, `token_type_ids`,
    `position_ids`, `label` and `labels`, with integers 64 bits wide, and what else transformers'
    models take by name, such as `pixel_values`. Each `<prefix>input_ids` has fields, a width and a
    mask of its own. Other columns are left out, but one with pictures, a list of floats or a mask
    is refused until `columns` decides. Packs also get `use_cache`, `cu_seq_lens_*` and
    `max_length_*`, which keep their documents apart in `model(**batch)`.

    Where there are no ids, it gives every numeric column. Decimals become floats, a null float
    becomes NaN except in labels, and a struct becomes a nested dict. Lists, and arrays of one or
    two axes, are padded along the first, and get a mask: `attention_mask` for the main one, and
    else `<column>_attention_mask`. Pictures and Arrow's vectors of a fixed size are stacked.

    Args:
        max_length: Where to cut: a number, or a dict by column for fields with lengths of their
            own. The special tokens that close a sequence are kept. A row that the cut leaves
            without a label becomes filler, with a warning.
        pad_id: By default the pad token of an upstream `Tokenize`, or else its EOS. Without one it
            is 0, but rows with one label each need it stated.
        columns: Exactly what to give, the masks included. What is not numeric comes as a list.
        padding: `"flatten"` puts all tokens in one row, with the same fields as a pack.
        pad_to_multiple_of: Rounds the width up. A flattened batch's padding is a document of its
            own.
        padding_side: It must be stated if the tokenizer pads on the left.
        pad_values: Pad values by field. Naming a field marks it as per-token and as wanted.
        per_row: Lists that are never cut, such as multi-hot labels. Any other list counts as
            per-token if it is as long as the ids in every row.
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
        if self.seq2seq and upstream.labelled:
            raise ValueError(
                f"{upstream.labelled} puts the answer in input_ids, where the encoder would see "
                "it. For seq2seq, use Map(lambda rows: tokenizer(rows[source], "
                "text_target=rows[target]), batched=True) instead."
            )
        upstream = upstream.but(collated=self)
        upstream = upstream.running(self) if self.fn else upstream
        return (
            upstream.but(packed=upstream.packed or self) if self.padding == "flatten" else upstream
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        plan, layout, traits = Plan(upstream), upstream.layout, self._upstream_traits(context)
        remainder = getattr(traits.batched, "remainder", layout.remainder)
        if remainder not in ("pad", "drop"):  # which promise batches of one shape
            layout = layout.but(counts_filler=functools.partial(counts_filler, self))
        if self.fn:
            collate = functools.partial(functools.partial, collate_with, self.fn, self)
            plan.layout = layout.but(collate=collate, schema=None)
            return plan
        stored = [n for n in self.columns or () if not _MADE.fullmatch(n)]
        options = [n for n in (*(self.pad_values or ()), *(self.per_row or ())) if "." not in n]
        layout.require(self, [*stored, *options])
        self._require_side(layout.padding, traits)
        given = self, traits, upstream.layout
        collator = MediaCollator(*given, layout.media) if layout.media else Collator(*given)
        plan.layout = layout.but(collate=collator)
        return plan

    def _require_side(self, tokenizer: Padding | None, upstream: Traits) -> None:
        is_padded = self.padding != "flatten" and not upstream.packed
        if tokenizer and tokenizer.side == "left" and is_padded and self.padding_side is None:
            raise ValueError(
                f"{self} needs padding_side, since the tokenizer pads on the left. Training "
                "usually wants 'right', and generation 'left'."
            )
