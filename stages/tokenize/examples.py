"""Sequences with labels, from a prompt and its completions or from a conversation."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IDS, IGNORED, LABELS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows, require_columns
from pipeline.stage.functions import warn_of_unknown
from stages.tokenize.chat import Chat, Chats
from stages.tokenize.conversations import (
    Message,
    as_written,
    dicts_of,
    messages_of,
    shared_length,
    template_arguments_of,
    tools_of,
)
from stages.tokenize.pictures import pictures_in
from stages.tokenize.processor import PixelField, Pixels
from stages.tokenize.sequences import Piece, joined, merged, stacked

if TYPE_CHECKING:
    from stages.tokenize.stage import Tokenize

Fields = tuple[Ragged, Ragged]
"""Some rows' ids and labels."""

_USUAL_COLUMNS = {"tools": "tools", "template_kwargs": "chat_template_kwargs"}
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_TELLING_LENGTH = 20  # a shorter prompt may begin its completions by chance


class Examples:
    """Joins each row's prompt with each of its sides. Only a side has anything to learn."""

    def __init__(self, stage: Tokenize, struct_fields: Collection[str]) -> None:
        self._stage, self._struct_fields = stage, struct_fields
        self._sides = list(stage._answers.values())

    def of(self, rows: Rows) -> list[Fields]:
        """The ids and labels of each side. A mix may have rows of text beside conversations."""
        stage = self._stage
        require_columns(stage, stage._inputs, rows.columns)
        chats = np.any([_are_chats(rows.columns[name]) for name in stage._inputs], axis=0)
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
        stage, encoder, made = self._stage, self._stage._encoder, []
        prompts, sides = self._texts(rows)
        before, after = encoder.framing(len(rows), stage.add_special_tokens)
        asked = [before, Piece.of(encoder.ids(prompts))]
        lengths = before.lengths + asked[1].lengths
        unlearnt = Piece.constant(np.full(lengths.max(), IGNORED), lengths)
        for texts in sides:
            answered = [Piece.of(encoder.continuations(prompts, texts)), after]
            if stage.add_eos:
                answered.append(encoder.endings(joined(*asked, *answered)))
            made.append((joined(*asked, *answered), joined(unlearnt, *answered)))
        return made

    def _texts(self, rows: Rows) -> tuple[list[str], list[list[str]]]:
        """The prompts and each side. Without a column, a prompt is what the sides share."""
        stage = self._stage
        sides = [stage._checked(rows, name).to_pylist() for name in self._sides]
        if not stage.prompt:
            shared = [each[0][: shared_length(each)] for each in zip(*sides, strict=True)]
            prompts = [text.removesuffix(" ") for text in shared]  # which belongs to the next word
            return prompts, [[t[len(p) :] for p, t in zip(prompts, s, strict=True)] for s in sides]
        prompts = stage._checked(rows, stage.prompt).to_pylist()
        if sides[1:] and any(
            len(prompt) >= _TELLING_LENGTH and all(text.startswith(prompt) for text in texts)
            for prompt, *texts in zip(prompts, *sides, strict=True)
        ):
            self._warn(
                "the completions repeat their prompt, so it is there twice. Leave prompt out."
            )
        return prompts, sides

    def with_images(self, rows: Rows) -> dict[str, Column]:
        """All the fields of a processor, for a column of conversations."""
        stage, processor = self._stage, self._stage._processor
        require_columns(stage, stage._inputs, rows.columns)
        chats, tokens, pixels = Chats(stage._encoder), [], []
        warn_of_unknown(stage, "images", filter(None, [stage.images]), rows.columns)
        each = zip(self._chats(rows), self._read(rows, stage.images, pictures_in), strict=True)
        for at, ((chat,), images) in enumerate(each):
            with self._blaming(str(stage.images or stage.messages), rows, at):
                chat = chat._replace(messages=processor.in_parts(chat.messages, len(images or ())))
                expansion = processor.expansion(
                    stage._encoder, images or [], stage.add_special_tokens
                )
            labels = self._encoded(chats, chat, self._sides[0], rows, at, expansion)[1]
            tokens.append(expansion.finished(labels))
            pixels.append(images and Pixels(stage, images, expansion, rows.where(at)))
        self._warn_of_unshown(chats)
        names, media = (IDS, LABELS, *processor.media.token_fields), processor.media.fields
        lengths = [len(fields[0]) for fields in tokens]
        made: dict[str, Column] = {
            name: columns.as_lists(np.concatenate(field), lengths)
            for name, field in zip(names, zip(*tokens, strict=True), strict=True)
        }
        return made | {n: [PixelField(each, n) if each else None for each in pixels] for n in media}

    def _conversations(self, rows: Rows) -> list[Fields]:
        stage, encoder = self._stage, self._stage._encoder
        stage._require_template(encoder)
        chats, made = Chats(encoder), [list[Any]() for _ in self._sides]
        for at, sides in enumerate(self._chats(rows)):
            for name, chat, side in zip(self._sides, sides, made, strict=True):
                side.append(self._ended(chat, *self._encoded(chats, chat, name, rows, at, encoder)))
        self._warn_of_unshown(chats)
        return [
            (stacked([ids for ids, _ in s]), stacked([labels for _, labels in s])) for s in made
        ]

    def _chats(self, rows: Rows) -> Iterator[list[Chat]]:
        """For each row, the whole conversation of each side."""
        stage, given = self._stage, self._stage.template_kwargs
        prompts = self._read(rows, stage.prompt, _prompt_of)
        tools = self._optional(rows, "tools", tools_of)
        arguments = self._optional(rows, "template_kwargs", template_arguments_of)
        sides = zip(*(self._read(rows, name, messages_of) for name in self._sides), strict=True)
        for prompt, each, usable, own in zip(prompts, sides, tools, arguments, strict=True):
            own = given if isinstance(given, dict) else own or {}
            parted = [([], each[0])] if stage.messages else _parted(prompt, each)
            yield [Chat([*asked, *rest], len(asked), usable, own) for asked, rest in parted]

    def _read(self, rows: Rows, name: Any, parse: Callable[[Any], Any]) -> list[Any]:
        """A column's values, or None for each row if there is no such column."""
        if not isinstance(name, str) or name not in rows.columns:
            return [None] * len(rows)
        fields = self._struct_fields
        return rows.converted(name, lambda c: list(map(parse, as_written(c, fields))), self._stage)

    def _optional(self, rows: Rows, option: str, parse: Callable[[Any], Any]) -> list[Any]:
        """The column that an option names. Without that, warns of one that trl would have used."""
        name, usual = getattr(self._stage, option), _USUAL_COLUMNS[option]
        if isinstance(name, str):
            warn_of_unknown(self._stage, option, [name], rows.columns)
        elif name is None and usual in rows.columns:
            values = columns.to_python(rows.columns[usual])
            if any(
                isinstance(v, (str, list, dict)) and v not in ("", "[]", "{}", [], {})
                for v in values
            ):
                self._warn(f"the column {usual!r} is not used. To use it, pass {option}={usual!r}.")
        return self._read(rows, name, parse)

    def _encoded(
        self, chats: Chats, chat: Chat, name: str, rows: Rows, at: int, tokenizing: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        messages, is_last = chat.messages, self._stage.learn == "last"
        turns = [n for n in range(chat.first, len(messages)) if messages[n]["role"] == "assistant"]
        weights = [messages[turn].get("weight") for turn in turns]
        if any(weight not in (None, 0, 1) for weight in weights):
            self._warn("a turn's weight counts as 1 unless it is 0.")
        learnt = [turn for turn, weight in zip(turns, weights, strict=True) if weight != 0]
        with self._blaming(name, rows, at):
            ids, labels = chats.encode(chat, learnt[-1:] if is_last else learnt, tokenizing)
        if (labels == IGNORED).all() and (learnt or not turns):
            self._warn_of_no_labels(messages[chat.first :], rows.where(at))
        elif odd := {str(message["role"]) for message in messages} - _USUAL_ROLES:
            self._warn(
                f"turns with the roles {sorted(odd)} have no labels. If they are the assistant's, "
                "rename the roles with Map."
            )
        return ids, labels

    def _ended(self, chat: Chat, ids: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        """With `add_eos`, the fields with an EOS, unless they have one."""
        encoder, last = self._stage._encoder, chat.messages[-1]
        if not self._stage.add_eos or encoder.has_ended(ids) or encoder.eos_id in ids[-2:]:
            return ids, labels
        answered = last["role"] == "assistant" and last.get("weight") != 0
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

    def _warn_of_unshown(self, chats: Chats) -> None:
        if chats.unshown:
            self._warn(f"the chat template does not show {' or '.join(sorted(chats.unshown))}.")

    def _warn_of_no_labels(self, messages: list[Message], where: str) -> None:
        roles = sorted({str(message["role"]) for message in messages})
        fix = "Rename the roles with Map" if set(roles) - _USUAL_ROLES else "Drop those with Filter"
        self._warn(
            f"{where} has no labels, since the template shows none of its answers."
            if "assistant" in roles
            else f"a conversation with the roles {roles} has no labels, since only turns with the "
            f"role 'assistant' are learnt. {fix}."
        )

    def _warn(self, problem: str) -> None:
        warnings.warn(f"{self._stage}: {problem}", stacklevel=1)


def _prompt_of(value: Any) -> list[Message] | str:
    return value if isinstance(value, str) and not dicts_of(value) else messages_of(value)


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
    return is_list(kind) or isinstance(kind, pa.JsonType)


def _are_chats(values: Column) -> np.ndarray:
    """Which values are conversations. Text stays text, even if it looks like JSON."""
    if isinstance(values, list):
        return np.array([isinstance(each, (list, tuple, np.ndarray)) for each in values], bool)
    return np.full(len(values), holds_messages(values.type))
