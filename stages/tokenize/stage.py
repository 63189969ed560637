"""Text into token ids."""

from __future__ import annotations

import array
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.datatypes import is_list, is_text, leaf_type
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK
from pipeline.data.ragged import refuse_null
from pipeline.data.rows import Rows, require_columns
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.stage.base import Stage, blame
from pipeline.stage.traits import Traits
from stages.tokenize.chat import encode_chat
from stages.tokenize.encoder import Encoder, is_tokenizer

_ID_LISTS = pa.list_(pa.int32())
_Fields = tuple[list[int], ...]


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
        forms = [self.columns != "text", bool(self.prompt), bool(self.messages)]
        if sum(forms) > 1 or not self.columns:
            raise ValueError("Tokenize takes one of: columns, prompt with completion, or messages.")
        if self.max_length and self._labelled:
            raise ValueError("Tokenize: to cut sequences with labels, use Collate(max_length=...).")

    def _show(self, value: Any) -> str:
        return super()._show(os.fspath(value) if isinstance(value, os.PathLike) else value)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(tokenizing=self, python=self if self.messages else upstream.python)

    @property
    def _inputs(self) -> list[str]:
        named = [name for name in (self.prompt, self.completion, self.messages) if name]
        return named or ([self.columns] if isinstance(self.columns, str) else list(self.columns))

    @property
    def _labelled(self) -> bool:
        return bool(self.prompt or self.messages)

    @property
    def _outputs(self) -> list[str]:
        if self._labelled:
            return [IDS, LABELS]
        return [IDS] if isinstance(self.columns, str) else [f"{n}_input_ids" for n in self.columns]

    @property
    def _outdated(self) -> list[str]:
        """Fields that described the ids that these replace."""
        prefixes = [name.removesuffix(IDS) for name in self._outputs if name != LABELS]
        return [p + field for p in prefixes for field in (MASK, "token_type_ids")]

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self._inputs)
        schema = upstream.layout.schema
        if schema is not None:
            for name in () if self.messages else self._inputs:
                self._require_text(name, schema.field(name).type)
            schema = pa.schema(
                {f.name: f.type for f in schema if f.name not in self._outdated}
                | dict.fromkeys(self._outputs, _ID_LISTS)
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
            content_key=_Recipe(encoder, options),
            schema=schema,
            reads=self._inputs,
            writes=self._outputs + self._outdated,
        )
        plan.layout = plan.layout.but(pad_id=encoder.pad_id)
        return plan

    def _encoder(self) -> Encoder:
        encoder = Encoder(self.tokenizer, self.eos_token)
        if self.max_length:
            ends_itself = self.add_special_tokens and encoder.frame[1][-1:] == [encoder.eos_id]
            encoder.cut_to(max(self.max_length - (self.add_eos and not ends_itself), 1))
        if self.add_eos and encoder.eos_id is None:
            raise ValueError(
                f"{self} finds no EOS token. Give one of the tokenizer's as eos_token."
            )
        if self.messages and not getattr(encoder.wrapper, "chat_template", None):
            raise ValueError(f"{self} needs a transformers tokenizer that has a chat template.")
        return encoder

    def _apply(self, encoder: Encoder, rows: Rows) -> Rows:
        eos = encoder.eos_id if self.add_eos else None
        if self.messages:
            made = _as_columns(self._conversations(encoder, rows, self.messages, eos), 2, None)
        elif self.prompt:
            made = _as_columns(self._completions(encoder, rows), 2, eos)
        else:
            each = (
                encoder.ids(self._texts(rows, n), self.add_special_tokens) for n in self._inputs
            )
            made = [_as_columns(zip(ids, strict=True), 1, eos)[0] for ids in each]
        kept = rows.without(self._outdated).columns
        return rows.holding({**kept, **dict(zip(self._outputs, made, strict=True))})

    def _completions(self, encoder: Encoder, rows: Rows) -> Iterator[_Fields]:
        """The two parts are encoded apart, as they are when the model is later prompted."""
        before, after = encoder.frame if self.add_special_tokens else ([], [])
        parts = (encoder.ids(self._texts(rows, name), special=False) for name in self._inputs)
        for prompt, completion in zip(*parts, strict=True):
            asked, answered = before + prompt, completion + after
            yield asked + answered, [IGNORED] * len(asked) + answered

    def _conversations(
        self, encoder: Encoder, rows: Rows, name: str, eos: int | None
    ) -> Iterator[_Fields]:
        require_columns(self, [name], rows.columns)
        for at, messages in enumerate(columns.to_python(rows.columns[name])):
            with blame(self, rows.index[at : at + 1]):
                if not _is_conversation(messages):
                    raise TypeError(f"Column {name!r} must hold lists of {{role, content}} dicts.")
                ids, labels = encode_chat(encoder, list(messages))
            roles = sorted({str(message["role"]) for message in messages})
            if "assistant" not in roles and set(labels) <= {IGNORED}:
                warnings.warn(
                    f"{self}: a conversation with the roles {roles} has no labels, since only "
                    "turns with the role 'assistant' are learnt. Rename the roles with Map.",
                    stacklevel=1,
                )
            # Templates often put a newline after the EOS that ends the last turn.
            ending = [] if eos is None or eos in ids[-2:] else [eos]
            yield ids + ending, labels + ending

    def _texts(self, rows: Rows, name: str) -> list[str]:
        texts = rows.arrow(name, self)
        refuse_null(texts, rows.index, name, self)
        self._require_text(name, texts.type)
        return list(texts.to_numpy(zero_copy_only=False))

    def _require_text(self, name: str, kind: pa.DataType) -> None:
        if not is_text(leaf_type(kind) if pa.types.is_dictionary(kind) else kind):
            chat = is_list(kind) and pa.types.is_struct(kind.value_type)
            fix = f"For conversations, pass messages={name!r}" if chat else "Convert it with Map"
            raise TypeError(f"{self} needs text in column {name!r}, not {kind}. {fix}.")


class _Recipe(NamedTuple):
    """Spelling a tokenizer out takes a while, so it waits until something is to be keyed by it."""

    encoder: Encoder
    options: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([self.encoder.content_key, self.options],)


def _is_conversation(value: object) -> bool:
    return isinstance(value, (list, np.ndarray)) and all(
        isinstance(message, dict) and message.get("role") for message in value
    )


def _as_columns(rows: Iterable[_Fields], count: int, eos: int | None) -> list[pa.Array]:
    """Each row's ids, and perhaps its labels, as columns. EOS is added where it is missing."""
    # `array` takes unsigned numbers three times as quickly, and only labels can be negative.
    values, lengths = [array.array(code) for code in "Ii"[:count]], []
    for fields in rows:
        ending = [] if eos is None or fields[0][-1:] == [eos] else [eos]
        for column, field in zip(values, fields, strict=True):
            column.fromlist(field + ending if ending else field)
        lengths.append(len(fields[0]) + len(ending))
    return [columns.as_lists(np.frombuffer(column, np.int32), lengths) for column in values]
