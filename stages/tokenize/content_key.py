"""What decides the rows that `Tokenize` gives: its part of the name of a census or a `Cache`.

A key changes only where the rows may have: see `ContentKey.corrections`. So what users have stored
is found again unless it may be wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.datatypes import is_text
from stages.tokenize.conversations import WEIGHT_KEYS
from stages.tokenize.examples import holds_messages
from stages.tokenize.processor import is_processor
from stages.tokenize.setup import Setup


class ContentKey(NamedTuple):
    """It is spelt out only when something is stored, which takes a while."""

    setup: Setup
    ends: bool | None  # whether sequences get an EOS; None if only those of plain text do
    corrections: frozenset[int]
    """The format versions, of a census or `Cache`, in which these rows were made right.

    3 is for weights, function calls and content in parts. 4 is for the usual columns, other keys
    for a weight, other roles, the prompts of pairs, and pictures that are transparent.
    """

    @classmethod
    def of(
        cls,
        setup: Setup,
        inputs: Sequence[pa.DataType] | None,
        has_template: bool,
        usual_columns: Sequence[str],
    ) -> ContentKey:
        """`inputs` are the types of the columns that are tokenized, if those are known."""
        stage = setup.stage
        is_any = inputs is None or any(map(holds_messages, inputs))
        may_chat = has_template and bool(stage.messages or (stage.completion and is_any))
        kind = getattr(inputs[0], "value_type", None) if inputs and stage.messages else None
        fields = {f.name: f.type for f in kind} if isinstance(kind, pa.StructType) else {}
        is_plain = "content" in fields and is_text(fields["content"])

        corrections = set()
        if may_chat and not (is_plain and fields.keys().isdisjoint(("weight", "function_call"))):
            corrections.add(3)
        is_pair = isinstance(stage.completion, tuple) and len(stage.completion) > 1
        has_more = not is_plain or usual_columns or fields.keys() & set(WEIGHT_KEYS[1:])
        if (may_chat and has_more) or is_pair or stage.images:
            corrections.add(4)

        ends: bool | None = setup.ends
        if may_chat and stage.add_eos is None and ends:
            ends = None if inputs is None else False
        return cls(setup, ends, frozenset(corrections))

    def uncorrected(self) -> ContentKey:
        """The key that version 3 had for the same recipe."""
        return self._replace(ends=bool(self.ends), corrections=self.corrections - {4})

    def __reduce__(self) -> tuple[Any, ...]:
        s, encoder = self.setup.stage, self.setup.encoder
        options = (s.columns, s.prompt, s.completion, s.messages, self.ends, s.add_special_tokens)
        key = [encoder.content_key, options]
        tools, arguments = s.tools or None, s.template_kwargs or None
        # Version 1 of a census or Cache holds wrong tokens for these, and must not be found.
        if s.messages or tools or s.learn != "all" or (s.prompt and encoder.unspaced):
            key.append([2, tools, s.learn])
        if 3 in self.corrections or arguments:
            key.append([3, arguments])
        if is_processor(s.tokenizer):
            key.append([s.images, self.setup.processor.content_key])
        if self.setup.is_labelled and encoder.tells_date:
            key.append(encoder.date and encoder.date.isoformat())
        if 4 in self.corrections:
            key.append([4, s.tools, s.template_kwargs])
        if s.system or s.roles:
            key.append([s.system, s.roles])
        return tuple, (key,)
