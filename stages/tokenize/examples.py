"""Sequences with labels, from a prompt and its completion or from a conversation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IGNORED
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows, require_columns
from pipeline.stage.functions import warn_of_unknown
from stages.tokenize.chat import Chats
from stages.tokenize.conversations import Message, as_written, messages_of, tools_of
from stages.tokenize.sequences import Piece, joined, merged, stacked

if TYPE_CHECKING:
    from stages.tokenize.stage import Tokenize

Fields = tuple[Ragged, Ragged]
"""Some rows' ids and labels."""


class Examples:
    """Joins the `inputs` columns of each row. Only the last of them has anything to learn."""

    def __init__(self, stage: Tokenize, inputs: list[str], struct_fields: Collection[str]) -> None:
        self._stage, self._inputs, self._struct_fields = stage, inputs, struct_fields

    def of(self, rows: Rows) -> Fields:
        """Each row's ids and labels. A mix may have prompts of text beside conversations."""
        require_columns(self._stage, self._inputs, rows.columns)
        chats = (
            np.ones(len(rows), bool)
            if self._stage.messages
            else _are_chats(rows.columns[self._inputs[0]])
        )
        if not chats.any():
            return self._completions(rows)
        places = np.flatnonzero(chats), np.flatnonzero(~chats)
        ids, labels = map(stacked, zip(*self._conversations(rows.take(places[0])), strict=True))
        if chats.all():
            return ids, labels
        more_ids, more_labels = self._completions(rows.take(places[1]))
        return merged([ids, more_ids], places), merged([labels, more_labels], places)

    def _completions(self, rows: Rows) -> Fields:
        """The two parts are encoded apart, as they are when the model is later prompted."""
        if not len(rows):
            return stacked([]), stacked([])
        encoder = self._stage._encoder
        before, after = encoder.framing(len(rows), self._stage.add_special_tokens)
        prompts, texts = (self._stage._checked(rows, name).to_pylist() for name in self._inputs)
        asked = [before, Piece.of(encoder.ids(prompts))]
        answered = [Piece.of(encoder.continuations(prompts, texts)), after]
        if self._stage.add_eos:
            answered.append(encoder.endings(joined(*asked, *answered)))
        lengths = before.lengths + asked[1].lengths
        unlearnt = Piece.constant(np.full(lengths.max(), IGNORED), lengths)
        return joined(*asked, *answered), joined(unlearnt, *answered)

    def _conversations(self, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        encoder = self._stage._encoder
        self._stage._require_template(encoder)

        def read(name: str, parse: Callable[[Any], Any]) -> list[Any]:
            return rows.converted(
                name,
                lambda column: list(map(parse, as_written(column, self._struct_fields))),
                self._stage,
            )

        chats = Chats(encoder)
        warn_of_unknown(self._stage, "tools", filter(None, [self._stage.tools]), rows.columns)
        parts = [read(name, messages_of) for name in self._inputs]
        tools = (
            read(self._stage.tools, tools_of)
            if self._stage.tools and self._stage.tools in rows.columns
            else [None] * len(rows)
        )
        for at, (usable, *both) in enumerate(zip(tools, *parts, strict=True)):
            messages = [message for part in both for message in part]
            first = len(messages) - len(both[-1])  # a prompt's own answers are not learnt
            turns = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
            try:
                ids, labels = chats.encode(
                    messages, usable, turns[-1:] if self._stage.learn == "last" else turns
                )
            except Exception as error:  # a template may raise anything
                raise ValueError(
                    f"{self._stage} cannot encode column {self._inputs[-1]!r} in "
                    f"{rows.where(at)}: {error}."
                ) from error
            if (labels == IGNORED).all():
                self._warn_of_no_labels(messages[first:], rows.where(at))
            if (
                self._stage.add_eos
                and not encoder.has_ended(ids)
                and encoder.eos_id not in ids[-2:]
            ):
                answered = messages[-1]["role"] == "assistant"
                ids = np.append(ids, encoder.eos_id)
                labels = np.append(labels, encoder.eos_id if answered else IGNORED)
            yield ids, labels

    def _warn_of_no_labels(self, messages: list[Message], where: str) -> None:
        roles = sorted({str(message["role"]) for message in messages})
        problem = (
            f"{where} has no labels, since the template shows none of its answers."
            if "assistant" in roles
            else f"a conversation with the roles {roles} has no labels, since only turns with the "
            "role 'assistant' are learnt. Rename the roles with Map."
        )
        warnings.warn(f"{self._stage}: {problem}", stacklevel=1)


def holds_messages(kind: pa.DataType) -> bool:
    """Whether a column of this type has conversations, and not text."""
    return is_list(kind) or isinstance(kind, pa.JsonType)


def _are_chats(prompts: Column) -> np.ndarray:
    """Which prompts are conversations. Text stays text, even if it looks like JSON."""
    if isinstance(prompts, list):
        return np.array([isinstance(each, (list, tuple, np.ndarray)) for each in prompts])
    return np.full(len(prompts), holds_messages(prompts.type))
