"""Sequences with labels, from a prompt and its completions or from a conversation."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IDS, IGNORED, LABELS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows, require_columns
from pipeline.planning.layout import Layout
from pipeline.stage.functions import NamedColumns
from stages.tokenize.chat import Chat, Chats
from stages.tokenize.conversations import (
    Message,
    as_written,
    dicts_of,
    is_learnt,
    messages_of,
    shared_length,
    template_arguments_of,
    tools_of,
)
from stages.tokenize.pictures import pictures_in
from stages.tokenize.processor import PixelField, Pixels
from stages.tokenize.sequences import Piece, joined, merged, stacked
from stages.tokenize.setup import Setup

Fields = tuple[Ragged, Ragged]
"""Some rows' ids and labels."""

USUAL_COLUMNS = {"tools": "tools", "template_kwargs": "chat_template_kwargs", "system": "system"}
"""The column that each option stands for if it is not given, as in trl."""

_TELLING_LENGTH = 20  # a shorter prompt may begin its completions by chance
_LAST_WORD = re.compile(r" ?\w*\Z")


class Examples:
    """Joins each row's prompt with each of its sides. Only a side has anything to learn."""

    def __init__(self, setup: Setup, upstream: Layout) -> None:
        self._setup, self._stage = setup, setup.stage
        self._struct_fields = upstream.struct_fields
        self._named = NamedColumns(setup.stage, upstream.known_columns)
        self._sides = list(self._setup.answers.values())

    def of(self, rows: Rows) -> list[Fields]:
        """The ids and labels of each side. A mix may have rows of text beside conversations."""
        stage = self._stage
        require_columns(stage, self._setup.inputs, rows.columns)
        chats = np.any([_are_chats(rows.columns[name]) for name in self._setup.inputs], axis=0)
        places = [np.flatnonzero(chats | bool(stage.messages))]
        places.append(np.setdiff1d(np.arange(len(rows)), places[0]))
        if not len(places[1]):
            return (
                self._conversations(rows) if len(rows) else [(stacked([]),) * 2] * len(self._sides)
            )
        if not len(places[0]):
            return self._completions(rows)
        both = self._conversations(rows.take(places[0])), self._completions(rows.take(places[1]))
        return [
            (merged([a[0], b[0]], places), merged([a[1], b[1]], places))
            for a, b in zip(*both, strict=True)
        ]

    def _completions(self, rows: Rows) -> list[Fields]:
        """The two parts are encoded apart, as they are when the model is later prompted."""
        stage, encoder, made = self._stage, self._setup.encoder, []
        prompts, sides = self._texts(rows)
        self._setup.require_eos(encoder)
        questions = encoder.ids(prompts)
        for texts in sides:
            answers = encoder.continuations(prompts, texts)
            whole = joined(Piece.of(questions), Piece.of(answers))
            before, after = encoder.framing(whole, whole, stage.add_special_tokens)
            lengths = before.lengths + questions.lengths
            unlearnt = Piece.constant(np.full(lengths.max(), IGNORED), lengths)
            answered = [Piece.of(answers), after]
            if self._setup.ends:
                answered.append(encoder.endings(joined(Piece.of(whole), after)))
            ids = joined(before, Piece.of(questions), *answered)
            made.append((ids, joined(unlearnt, *answered)))
        return made

    def _texts(self, rows: Rows) -> tuple[list[str], list[list[str]]]:
        """The prompts, and each side without its prompt."""
        stage = self._stage
        sides = [self._setup.texts(rows, name).to_pylist() for name in self._sides]
        each_row = list(zip(*sides, strict=True))
        if stage.prompt:
            prompts = self._setup.texts(rows, stage.prompt).to_pylist()
            starts = list(map(_repeated_length, prompts, each_row))
        else:
            prompts = list(map(_shared_prompt, each_row))
            starts = list(map(len, prompts))
        return prompts, [[t[n:] for n, t in zip(starts, side, strict=True)] for side in sides]

    def with_images(self, rows: Rows) -> dict[str, Column]:
        """All the fields of a processor, for a column of conversations."""
        stage, processor = self._stage, self._setup.processor
        require_columns(stage, self._setup.inputs, rows.columns)
        chats, tokens, pixels = Chats(self._setup.encoder, stage.drop or ()), [], []
        self._named.require("images", filter(None, [stage.images]), rows.columns)
        each = zip(self._chats(rows), self._read(rows, stage.images, pictures_in), strict=True)
        for at, ((chat,), images) in enumerate(each):
            with self._blaming(str(stage.images or stage.messages), rows, at):
                chat = chat._replace(messages=processor.in_parts(chat.messages, len(images or ())))
                expansion = processor.expansion(
                    self._setup.encoder, images or [], stage.add_special_tokens
                )
            labels = self._encoded(chats, chat, self._sides[0], rows, at, expansion)[1]
            tokens.append(expansion.finished(labels))
            pixels.append(images and Pixels(self._setup, images, expansion, rows.where(at)))
        names, media = (IDS, LABELS, *processor.media.token_fields), processor.media.fields
        lengths = [len(fields[0]) for fields in tokens]
        made: dict[str, Column] = {
            name: columns.as_lists(np.concatenate(field), lengths)
            for name, field in zip(names, zip(*tokens, strict=True), strict=True)
        }
        return made | {n: [PixelField(each, n) if each else None for each in pixels] for n in media}

    def _conversations(self, rows: Rows) -> list[Fields]:
        stage, encoder = self._stage, self._setup.encoder
        self._setup.require_template(encoder)
        chats, made = Chats(encoder, stage.drop or ()), [list[Any]() for _ in self._sides]
        for at, sides in enumerate(self._chats(rows)):
            for name, chat, side in zip(self._sides, sides, made, strict=True):
                side.append(self._ended(chat, *self._encoded(chats, chat, name, rows, at, encoder)))
        return [
            (stacked([ids for ids, _ in s]), stacked([labels for _, labels in s])) for s in made
        ]

    def _chats(self, rows: Rows) -> Iterator[list[Chat]]:
        """For each row, the whole conversation of each side."""
        stage, given = self._stage, self._stage.template_kwargs
        parse = functools.partial(messages_of, roles=stage.roles or {})
        prompts = self._read(rows, stage.prompt, functools.partial(_prompt_of, parse))
        tools = self._optional(rows, "tools", tools_of)
        arguments = self._optional(rows, "template_kwargs", template_arguments_of)
        systems = self._optional(rows, "system", self._system_of)
        sides = zip(*(self._read(rows, name, parse) for name in self._sides), strict=True)
        for prompt, each, usable, own, system in zip(
            prompts, sides, tools, arguments, systems, strict=True
        ):
            own = given if isinstance(given, dict) else own or {}
            parted = [([], each[0])] if stage.messages else _parted(prompt, each)
            chats = (Chat([*asked, *rest], len(asked), usable, own) for asked, rest in parted)
            yield [chat.with_system(system) for chat in chats]

    def _system_of(self, value: Any) -> str | None:
        if value and self._stage.system is None:
            raise ValueError(
                "it may be the conversation's system prompt. Pass system='system' to use it, or "
                "system=False"
            )
        if not isinstance(value, (str, type(None))):
            raise TypeError(f"it must hold text, not {value!r:.80}")
        return value

    def _read(self, rows: Rows, name: Any, parse: Callable[[Any], Any]) -> list[Any]:
        """A column's values, or None for each row if there is no such column."""
        if not isinstance(name, str) or name not in rows.columns:
            return [None] * len(rows)
        fields = self._struct_fields
        return rows.converted(name, lambda c: list(map(parse, as_written(c, fields))), self._stage)

    def _optional(self, rows: Rows, option: str, parse: Callable[[Any], Any]) -> list[Any]:
        """The values of the column that an option names, or by default of its usual one."""
        name = getattr(self._stage, option)
        if isinstance(name, str):
            self._named.require(option, [name], rows.columns)
        return self._read(rows, USUAL_COLUMNS[option] if name is None else name, parse)

    def _encoded(
        self, chats: Chats, chat: Chat, name: str, rows: Rows, at: int, tokenizing: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        messages, is_last = chat.messages, self._stage.learn == "last"
        turns = [n for n in range(chat.first, len(messages)) if messages[n]["role"] == "assistant"]
        with self._blaming(name, rows, at):
            learnt = [turn for turn in turns if is_learnt(messages[turn])]
            ids, labels = chats.encode(chat, learnt[-1:] if is_last else learnt, tokenizing)
            if learnt and (labels == IGNORED).all():
                raise ValueError("it has no labels, since the template shows none of its answers")
        return ids, labels

    def _ended(self, chat: Chat, ids: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        """With `add_eos`, the fields with an EOS, unless they have one."""
        encoder, last = self._setup.encoder, chat.messages[-1]
        if not self._stage.add_eos or encoder.has_ended(ids) or encoder.eos_id in ids[-2:]:
            return ids, labels
        answered = last["role"] == "assistant" and is_learnt(last)
        label = encoder.eos_id if answered else IGNORED
        return np.append(ids, encoder.eos_id), np.append(labels, label)

    @contextlib.contextmanager
    def _blaming(self, name: str, rows: Rows, at: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template, or a picture's decoder, may raise anything
            raise ValueError(
                f"{self._stage} cannot encode column {name!r} in {rows.where(at)}: {error}."
            ) from error


def _prompt_of(parse: Callable[[Any], list[Message]], value: Any) -> list[Message] | str:
    return value if isinstance(value, str) and not dicts_of(value) else parse(value)


def _repeated_length(prompt: str, sides: Sequence[str]) -> int:
    """The length of a prompt if both sides of a pair begin with it again, and else 0."""
    is_telling = len(sides) > 1 and len(prompt) >= _TELLING_LENGTH
    return len(prompt) if is_telling and all(text.startswith(prompt) for text in sides) else 0


def _shared_prompt(sides: Sequence[str]) -> str:
    """What the sides of a pair begin with, up to the last whole word.

    >>> _shared_prompt(["Tea? Sure", "Tea? Sorry"]), _shared_prompt(["A cat.", "A cat!"])
    ('Tea?', 'A cat')
    """
    count = shared_length(sides)
    shared = sides[0][:count]
    if any(text[count : count + 1].isalnum() for text in sides):
        return shared[: _LAST_WORD.search(shared, max(count - 200, 0)).start()]  # type: ignore[union-attr]
    return shared.removesuffix(" ")  # which belongs to the next word


def _parted(
    prompt: list[Message] | str | None, sides: tuple[list[Message], ...]
) -> list[tuple[list[Message], list[Message]]]:
    """Each side's prompt and the rest. A side may be the whole conversation, with its prompt."""
    if isinstance(prompt, list):
        count = len(prompt)
        return [(prompt, s[count:] if s[:count] == prompt and s[count:] else s) for s in sides]
    if prompt and all(side[0]["role"] == "assistant" for side in sides):
        return [([{"role": "user", "content": prompt}], side) for side in sides]
    count = shared_length(sides)  # a text beside whole conversations only repeats their question
    return [(side[:count], side[count:]) for side in sides]


def holds_messages(kind: pa.DataType) -> bool:
    """Whether a column of this type has conversations, and not text."""
    return is_list(kind) or isinstance(kind, (pa.JsonType, pa.StructType))


def _are_chats(values: Column) -> np.ndarray:
    """Which values are conversations. Text stays text, even if it looks like JSON."""
    if isinstance(values, list):
        return np.array(
            [isinstance(each, (list, tuple, dict, np.ndarray)) for each in values], bool
        )
    return np.full(len(values), holds_messages(values.type))
