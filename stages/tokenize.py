"""Text into token ids."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipeline import columns
from pipeline.context import Context
from pipeline.datatypes import is_text, leaf_type
from pipeline.plan import Mapped, Plan
from pipeline.rows import Rows, require_columns
from pipeline.stage import Stage, Traits, blame
from stages._chat import encode_chat
from stages._encoder import Encoder, is_tokenizer
from stages._tokens import IGNORED, refuse_null

_IDS = pa.list_(pa.int32())


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tokenize(Stage):
    """Adds `input_ids`, or for a list of columns `<column>_input_ids` for each.

    `tokenizer` is a `tokenizers.Tokenizer`, a fast `transformers` tokenizer, a file, a folder or a
    hub name. `prompt` with `completion`, or `messages`, name columns that make one sequence, with
    `labels` on the completion or the assistant's turns only. `add_eos` ends each sequence with the
    tokenizer's EOS or `eos_token`. `max_length` cuts the text and keeps the special tokens.
    """

    tokenizer: Any
    columns: str | Sequence[str] = "text"
    _: dataclasses.KW_ONLY
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    add_eos: bool = False
    eos_token: str | None = None
    add_special_tokens: bool = True
    max_length: int | None = None

    def __post_init__(self) -> None:
        if not is_tokenizer(self.tokenizer):
            raise TypeError(
                "Tokenize takes a tokenizers.Tokenizer, a fast transformers tokenizer, a file or a "
                f"hub name, not a {type(self.tokenizer).__name__}."
            )
        if not isinstance(self.columns, str):
            self._require_names("columns")
        self._require_count("max_length", optional=True)
        if (self.prompt is None) != (self.completion is None):
            raise ValueError("Tokenize: prompt and completion go together.")
        if (self.columns != "text") + bool(self.prompt) + bool(
            self.messages
        ) > 1 or not self.columns:
            raise ValueError("Tokenize takes one of: columns, prompt with completion, or messages.")
        if self.max_length and (self.prompt or self.messages):
            raise ValueError("Tokenize: to cut sequences with labels, use Collate(max_length=...).")

    def _show(self, value: Any) -> str:
        return super()._show(os.fspath(value) if isinstance(value, os.PathLike) else value)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(python=self) if self.messages else upstream

    @property
    def _inputs(self) -> list[str]:
        named = [name for name in (self.prompt, self.completion, self.messages) if name]
        return named or ([self.columns] if isinstance(self.columns, str) else list(self.columns))

    @property
    def _outputs(self) -> list[str]:
        if self.prompt or self.messages:
            return ["input_ids", "labels"]
        return (
            ["input_ids"]
            if isinstance(self.columns, str)
            else [f"{n}_input_ids" for n in self.columns]
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self._inputs)
        schema = upstream.layout.schema
        if schema is not None:
            for name in () if self.messages else self._inputs:
                self._require_text(name, schema.field(name).type)
            schema = pa.schema(
                {f.name: f.type for f in schema} | dict.fromkeys(self._outputs, _IDS)
            )
        encoder = context.once("encoder", self._encoder)
        options = (
            self.columns,
            self.prompt,
            self.completion,
            self.messages,
            self.add_eos,
            self.add_special_tokens,
        )
        plan = Mapped(
            upstream,
            functools.partial(self._apply, encoder),
            recipe=(encoder.recipe, options),
            schema=schema,
            reads=self._inputs,
            writes=self._outputs,
        )
        plan.layout = plan.layout.but(pad_id=encoder.pad_id)
        return plan

    def _encoder(self) -> Encoder:
        room = self.max_length and max(self.max_length - self.add_eos, 1)
        encoder = Encoder(self.tokenizer, self.eos_token, room)
        if self.add_eos and encoder.eos_id is None:
            raise ValueError(
                f"{self} finds no EOS token. Give one of the tokenizer's as eos_token."
            )
        if self.messages and not getattr(encoder.wrapper, "chat_template", None):
            raise ValueError(f"{self} needs a transformers tokenizer that has a chat template.")
        return encoder

    def _apply(self, encoder: Encoder, rows: Rows) -> Rows:
        if self.messages:
            fields = self._conversations(encoder, rows, self.messages)
        elif self.prompt:
            fields = self._completions(encoder, rows)
        else:
            fields = [
                encoder.ids(self._texts(rows, n), self.add_special_tokens) for n in self._inputs
            ]
        if self.add_eos:
            for together in [fields] if self.prompt or self.messages else [[f] for f in fields]:
                _end_with(encoder.eos_id, *together)
        made = {
            name: pa.array(field, _IDS) for name, field in zip(self._outputs, fields, strict=True)
        }
        return rows.holding({**rows.columns, **made})

    def _completions(self, encoder: Encoder, rows: Rows) -> list[Any]:
        """The two parts are encoded apart, as they are when the model is later prompted."""
        before, after = encoder.frame if self.add_special_tokens else ([], [])
        prompts, completions = (
            encoder.ids(self._texts(rows, name), False) for name in self._inputs
        )
        pairs = [(before + p, c + after) for p, c in zip(prompts, completions, strict=True)]
        return [[p + c for p, c in pairs], [[IGNORED] * len(p) + c for p, c in pairs]]

    def _conversations(self, encoder: Encoder, rows: Rows, name: str) -> list[Any]:
        require_columns(self, [name], rows.columns)
        encoded = []
        for at, messages in enumerate(columns.to_python(rows.columns[name])):
            with blame(self, rows.index[at : at + 1]):
                if not isinstance(messages, list) or not all(
                    isinstance(m, dict) and m.get("role") for m in messages
                ):
                    raise TypeError(
                        f"Column {name!r} must hold lists of messages with a role and content."
                    )
                encoded.append(encode_chat(encoder, messages))
        return [[ids for ids, _ in encoded], [labels for _, labels in encoded]]

    def _texts(self, rows: Rows, name: str) -> list[str]:
        texts = rows.arrow(name, self)
        refuse_null(texts, rows.index, name, self)
        self._require_text(name, texts.type)
        return list(texts.to_numpy(zero_copy_only=False))

    def _require_text(self, name: str, kind: pa.DataType) -> None:
        if not is_text(leaf_type(kind) if pa.types.is_dictionary(kind) else kind):
            raise TypeError(
                f"{self} needs text in column {name!r}, not {kind}. Convert it with Map."
            )


def _end_with(eos: int | None, ids: list[list[Any]], *labels: list[list[Any]]) -> None:
    """Append EOS to the sequences that do not end in it already, and to their labels."""
    for sequences in zip(ids, *labels, strict=True):
        if sequences[0][-1:] != [eos]:
            for sequence in sequences:
                sequence.append(eos)
