"""Text into token ids."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from pipeline.data.fields import IDS, LABELS, MASK
from pipeline.data.rows import Rows, columns_of
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout, Padding
from pipeline.planning.plan import Plan
from pipeline.planning.shape import Shape
from pipeline.stage.base import Stage, Swaps
from pipeline.stage.traits import Traits
from pipeline.util.integers import span
from pipeline.util.memo import lazy
from stages.tokenize.chat import GENERATION_PROMPT
from stages.tokenize.content_key import ContentKey
from stages.tokenize.encoder import Encoder, is_tokenizer
from stages.tokenize.examples import USUAL_COLUMNS, Examples, holds_messages
from stages.tokenize.processor import is_processor
from stages.tokenize.sequences import Piece, as_column, joined
from stages.tokenize.setup import Setup

_ID_LISTS = pa.list_(pa.int32())


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tokenize(Stage):
    """Adds `input_ids`, or for a list of columns `<column>_input_ids` for each.

    Tokenizers of the byte-level kinds of GPT-2, Llama 3, Qwen and SmolLM2 run in a much quicker
    engine, `fastokens`, which gives the same ids. It uses up to 8 of the rank's cores, with a cache
    of about 100 MB at most for each. All else goes through `tokenizers`. Version 1 of that works
    for text and prompts, but its ids may differ from those of 0.23 on rare Unicode.

    Args:
        tokenizer: A `tokenizers.Tokenizer`, a fast transformers tokenizer or a processor, a file, a
            folder or a hub name. Its own padding and truncation are not used.
        prompt: A column of text or conversations. It is joined to `completion` with nothing
            between, and has no labels.
        completion: A column of the same kind. A list such as `["chosen", "rejected"]` gives
            `<column>_input_ids` and `<column>_labels` for each; without `prompt`, what they share
            is the prompt.
        messages: A column of conversations, which get `labels` on the assistant's turns.
        images: A column of one or several pictures for each conversation. It needs a processor, and
            the rows then have all its fields, such as `pixel_values`.
        tools: A column of the tools that each conversation may call. By default it is `tools`, if
            the rows have that. `False` means none.
        system: A column of system prompts, for the conversations that have no system turn. Rows
            with a column `system` are refused until this names it, or is `False`.
        roles: What the template calls each role that is not a usual one, as in
            `{"bot": "assistant"}`. Only the assistant's turns are learnt.
        drop: What the template may leave out, by the name that the error gives, such as
            `"reasoning"` or `"system"`. Otherwise a conversation that would lose it is refused.
        learn: With `"last"`, only the assistant's last turn has labels.
        add_eos: Ends each sequence that lacks it with the tokenizer's EOS, or `eos_token`. By
            default that is done for completions of plain text, and for texts that are packed.
        max_length: Cuts plain columns, and keeps their special tokens.
        template_kwargs: Arguments for the chat template, or the name of a column of those. By
            default that is `chat_template_kwargs`, if the rows have it. `False` means none.
            `{"add_generation_prompt": True}` gives prompts to generate from, without labels.
        date: The date that a template tells, such as "2025-01-31". Without it the template is
            told none, so that its tokens are the same every day.
        engine: `"tokenizers"` turns the quick engine off.
    """

    tokenizer: Any
    columns: str | Sequence[str] = "text"
    _: dataclasses.KW_ONLY
    prompt: str | None = None
    completion: str | Sequence[str] | None = None
    messages: str | None = None
    images: str | None = None
    tools: str | Literal[False] | None = None
    system: str | Literal[False] | None = None
    roles: Mapping[str, str] | None = None
    drop: Sequence[str] | None = dataclasses.field(default=None, metadata={"key": False})
    learn: Literal["all", "last"] = "all"
    add_eos: bool | None = None
    eos_token: str | None = None
    add_special_tokens: bool = True
    max_length: int | None = None
    template_kwargs: Mapping[str, Any] | str | Literal[False] | None = None
    date: datetime.date | str | None = None
    engine: Literal["auto", "tokenizers"] = dataclasses.field(
        default="auto", metadata={"key": False}
    )
    # What a later `Pack` has between documents: "nothing", or its "separator". None without one.
    _packed_with: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not is_tokenizer(self.tokenizer):
            raise TypeError(
                "Tokenize takes a tokenizers.Tokenizer, a fast transformers tokenizer, a "
                f"processor, a file or a hub name, not a {type(self.tokenizer).__name__}."
            )
        for name in ("columns", "completion"):
            if not isinstance(getattr(self, name), str):
                self._require_names(name)
        self._require_count("max_length", optional=True)
        if isinstance(self.date, str):
            self._settle("date", datetime.datetime.fromisoformat(self.date))
        if not isinstance(self.date, (datetime.date, type(None))):
            raise TypeError(f"Tokenize: date must be a date or its ISO text, not {self.date!r}.")
        is_pair = isinstance(self.completion, tuple) and len(self.completion) > 1
        if bool(self.prompt) != bool(self.completion) and not is_pair:
            raise ValueError("Tokenize: prompt and completion go together, unless that is a pair.")
        if isinstance(self.template_kwargs, Mapping):
            self._settle("template_kwargs", copy.deepcopy(dict(self.template_kwargs)))
        elif self.template_kwargs and not isinstance(self.template_kwargs, str):
            raise TypeError("Tokenize: template_kwargs must be a dict, or the name of a column.")
        forms = [self.columns != "text", bool(self.completion), bool(self.messages)]
        if sum(forms) > 1 or not self.columns:
            raise ValueError("Tokenize takes one of: columns, prompt with completion, or messages.")
        self._require_choice("learn", ("all", "last"))
        self._require_choice("engine", ("auto", "tokenizers"))
        self._require_names("drop")
        self._settle("roles", self.roles and dict(self.roles))
        for_chats = (self.tools, self.template_kwargs, self.system, self.roles, self.drop)
        if (any(for_chats) or self.learn != "all") and not self._setup.is_labelled:
            raise ValueError(
                "Tokenize: tools and learn need messages, or prompt with completion, and so do "
                "template_kwargs, system, roles and drop."
            )
        if (self.images or is_processor(self.tokenizer)) and (
            not (self.messages and is_processor(self.tokenizer)) or self.add_eos
        ):
            raise ValueError(
                "Tokenize: images need a transformers processor, and a processor needs messages "
                "and no add_eos. For text, pass its tokenizer."
            )
        if self.max_length and self._setup.is_labelled:
            raise ValueError("Tokenize: to cut sequences with labels, use Collate(max_length=...).")

    def _show(self, value: Any) -> str:
        if isinstance(value, datetime.date):
            return repr(value.isoformat().removesuffix("T00:00:00"))
        return super()._show(os.fspath(value) if isinstance(value, os.PathLike) else value)

    @property
    def columns_read(self) -> list[str]:
        optional = (self.images, self.tools, self.template_kwargs, self.system)
        return [*self._setup.inputs, *(name for name in optional if isinstance(name, str))]

    @property
    def columns_written(self) -> dict[str, pa.DataType | None]:
        return dict.fromkeys(self._outdated) | dict.fromkeys(self._outputs, _ID_LISTS)

    def transform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self._setup.is_labelled:
            given = Rows.at(span(0, len(rows)), columns_of(rows))
            made = self._with_labels(Examples(self._setup, Layout()), given)
            return made.to_batch(self, self._outputs)
        return pa.record_batch(
            [self._of_texts(rows[name]) for name in self._setup.inputs], self._outputs
        )

    def _of_texts(self, texts: pa.Array) -> pa.Array:
        ids = self._setup.encoder.sequences(texts.to_pylist(), self.add_special_tokens)
        return as_column(
            joined(Piece.of(ids), self._setup.encoder.endings(ids)) if self._setup.ends else ids
        )

    def _followed_by(self, later: Sequence[Stage]) -> Tokenize:
        pack = Shape(later).first(nodes.Join)
        if pack is None or self._packed_with or self.add_eos is not None or self.messages:
            return self
        between = "separator" if pack.has_separator else "nothing"
        return dataclasses.replace(self, _packed_with=between)

    @lazy
    def _setup(self) -> Setup:
        return Setup(self, self._packed_with)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Map(tokenizing=lambda: self._setup),)

    def _traits(self, upstream: Traits) -> Traits:
        traits = upstream.but(
            tokenizing=self,
            labelled=self if self._setup.is_labelled and not self._makes_prompts else None,
        )
        return traits.running(self) if self.messages else traits

    @property
    def _outputs(self) -> list[str]:
        if self._setup.is_labelled:
            return [prefix + field for prefix in self._setup.answers for field in (IDS, LABELS)]
        return [IDS] if isinstance(self.columns, str) else [f"{n}_input_ids" for n in self.columns]

    @property
    def _outdated(self) -> list[str]:
        """Fields that described the ids that these replace."""
        prefixes = [name.removesuffix(IDS) for name in self._outputs if name.endswith(IDS)]
        return [p + field for p in prefixes for field in (MASK, "token_type_ids")]

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        schema = upstream.layout.schema
        upstream.layout.require(self, self._setup.inputs)
        plan = self._transforming(upstream, self._content_key(schema))
        known = schema if self.completion else None
        chats = [
            name for name in self._setup.inputs if known and holds_messages(known.field(name).type)
        ]
        if schema is not None and not self.messages and not chats:
            for name in self._setup.inputs:
                self._setup.require_text(name, schema.field(name).type)
        encoder, is_text_alone = self._setup.encoder, not (self.messages or chats)
        if self._setup.is_labelled:  # the usual columns are read too, if the rows have them
            usual = self._usual_columns(schema)
            plan.reads = None if schema is None else [*self.columns_read, *usual]
        padding = self._padding(encoder) if is_text_alone else encoder.padding
        plan.layout = plan.layout.but(padding=padding, python=plan.layout.python or bool(chats))
        plan.details = lambda: {"engine": encoder.engine}
        examples = Examples(self._setup, upstream.layout)
        if self._makes_prompts:
            plan.layout = plan.layout.but(schema=None)
        if is_processor(self.tokenizer):
            media = self._setup.processor.media
            plan.writes = [*(plan.writes or ()), *media.fields, *media.token_fields]
            plan.layout = plan.layout.but(schema=None, media=media)
            plan.change_by(functools.partial(self._with_images, examples))
        elif self._setup.is_labelled:
            plan.change_by(functools.partial(self._with_labels, examples))
        return plan

    def _padding(self, encoder: Encoder) -> Padding:
        """How the tokenizer pads, and the special tokens around each sequence of plain text."""
        before, after = encoder.frame if self.add_special_tokens else ([], [])
        if after and self._setup.ends and after[-1] != encoder.eos_id:
            after = [*after, encoder.eos_id]
        eos = encoder.eos_id if self._setup.ends else None
        return encoder.padding._replace(opening=tuple(before), closing=tuple(after), eos=eos)

    def _usual_columns(self, schema: pa.Schema | None) -> list[str]:
        """The columns that no option names, and that conversations would heed if they had them."""
        names = [name for option, name in USUAL_COLUMNS.items() if getattr(self, option) is None]
        return [name for name in names if schema is None or name in schema.names]

    def _content_key(self, schema: pa.Schema | None) -> ContentKey:
        has_template = bool(getattr(self._setup.encoder.wrapper, "chat_template", None))
        inputs = (
            None if schema is None else [schema.field(name).type for name in self._setup.inputs]
        )
        usual = self._usual_columns(schema)
        return ContentKey.of(self._setup, inputs, has_template, usual)

    def _renewed(self, swaps: Swaps) -> Tokenize:
        return dataclasses.replace(self) if self._setup.is_stale() else self

    def _transformed(self, rows: Rows) -> Rows:
        return super()._transformed(
            rows.holding(
                {**rows.columns, **{n: self._setup.texts(rows, n) for n in self._setup.inputs}}
            )
        )

    def _with_labels(self, examples: Examples, rows: Rows) -> Rows:
        made = [as_column(field) for side in examples.of(rows) for field in side]
        rows = self._written(rows, dict(zip(self._outputs, made, strict=True)), set())
        return rows.without([LABELS]) if self._makes_prompts else rows

    @property
    def _makes_prompts(self) -> bool:
        """Whether each conversation ends where the model is to go on, and needs no labels."""
        options = self.template_kwargs
        return isinstance(options, Mapping) and bool(options.get(GENERATION_PROMPT))

    def _with_images(self, examples: Examples, rows: Rows) -> Rows:
        made = examples.with_images(rows) if len(rows) else {}
        return rows.holding({**rows.without([self.images or "", *self._outdated]).columns, **made})
