"""A conversation as token ids, with labels on what the assistant wrote."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.data.fields import IGNORED
from pipeline.util.integers import Ints
from stages.tokenize.conversations import (
    Message,
    is_in_parts,
    unshown,
    with_joined_texts,
    with_parsed_arguments,
    with_tool_calls,
)
from stages.tokenize.encoder import Encoder
from stages.tokenize.turns import Habits, Turns

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TELLS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@functools.lru_cache(64)
def _on_date(template: str, date: datetime.date) -> str:
    """A template with a date in place of each call that asks for the time.

    A template's arguments can only be plain data, so no other function can be passed for that.
    """
    return _TELLS_DATE.sub(lambda call: json.dumps(date.strftime(call[2])), template)


class Chat(NamedTuple):
    """A conversation, and all else that its template is given."""

    messages: list[Message]
    first: int  # the messages before this one are the prompt, whose own answers are not learnt
    tools: list[dict[str, Any]] | None
    arguments: Mapping[str, Any]


class Chats:
    """Encodes conversations by a tokenizer's chat template. `unshown` notes what it leaves out."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.unshown = encoder, set[str]()
        self._tokenizer = cast(Any, encoder.wrapper)
        self._known: dict[tuple[str, str], Habits] = {}  # by template and arguments

    def encode(
        self, chat: Chat, turns: Sequence[int], tokenizing: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with labels on these of the assistant's messages.

        `tokenizing` is the encoder, or an `Expansion` where there are images.
        """
        # A tokenizer may have another template for tools.
        template = _on_date(self._tokenizer.get_chat_template(tools=chat.tools), self._encoder.date)
        render = functools.partial(self._render, template, chat)

        def habits() -> Habits:
            if (key := (template, repr(chat.arguments))) not in self._known:
                self._known[key] = Habits(render)
            return self._known[key]

        given = chat.messages if "function_call" in template else with_tool_calls(chat.messages)
        shown = given
        if any(map(is_in_parts, given)) and not habits().takes_parts:
            shown = with_joined_texts(given)
        try:
            text = render(messages := with_parsed_arguments(shown), False)
        except TypeError:  # a few templates take a call's arguments only as text
            text = render(messages := shown, False)
        self.unshown.update(unshown(given, text, template))
        self.unshown.update(["the tools"] * bool(chat.tools and "tools" not in template))
        ids, starts, stops = tokenizing.with_offsets(text)
        ends = np.maximum(stops, starts + 1)

        def places() -> Turns:
            return Turns(render, messages, text, habits(), self._encoder.added_tokens)

        def in_turns() -> np.ndarray:
            return _overlapping(starts, ends, itertools.chain(*map(places().spans, turns)))

        if not turns or not _MARKS_TURNS.search(template):
            return ids, np.where(bool(turns) and in_turns(), ids, IGNORED)
        learnt = _overlapping(starts, stops, self._marked_spans(template, chat, messages, text))
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if answers[-len(turns) :] != list(turns):
            learnt = _runs_from(learnt, in_turns())
        elif answers != list(turns):
            learnt = _runs_from(learnt, ends > places().start(turns[0]))
        return ids, np.where(learnt, ids, IGNORED)

    def _render(self, template: str, chat: Chat, messages: list[Message], prompt: bool) -> str:
        options = {"chat_template": template, "add_generation_prompt": prompt, "tokenize": False}
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools=chat.tools, **options, **chat.arguments))

    def _marked_spans(self, template: str, chat: Chat, messages: list[Message], text: str) -> Any:
        """The characters that the template marks as the assistant's."""
        from transformers.utils.chat_template_utils import render_jinja_template

        (again,), (spans,) = render_jinja_template(
            [messages],
            chat.tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **{**self._tokenizer.special_tokens_map, **chat.arguments},
        )
        if again != text:
            raise ValueError("its chat template gives another text each time")
        return spans


def _overlapping(starts: Ints, stops: Ints, spans: Iterable[tuple[int, int]]) -> np.ndarray:
    """Which tokens have a character in one of some spans."""
    found = np.zeros(len(starts), bool)
    for start, stop in spans:
        found |= (stops > start) & (starts < stop)
    return found


def _runs_from(mask: np.ndarray, late: np.ndarray) -> np.ndarray:
    """Those runs of a mask that reach into `late`, each of them whole.

    >>> _runs_from(np.array([1, 0, 1, 1], bool), np.array([0, 0, 0, 1], bool)).tolist()
    [False, False, True, True]
    """
    run = np.cumsum(~mask)
    return np.asarray(mask & np.isin(run, run[mask & late]))
