"""A conversation as token ids, with labels on what the assistant wrote."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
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

GENERATION_PROMPT = "add_generation_prompt"
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TELLS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


_NO_CLOCK = "strftime_now_without_a_date"  # undefined in any template


@functools.lru_cache(64)
def _on_date(template: str, date: datetime.date | None) -> str:
    """A template with a date in place of each call that asks for the time, or else with no clock.

    A template's arguments can only be plain data, so no other function can be passed for that.
    """
    if date is None:
        return template.replace("strftime_now", _NO_CLOCK)
    dated = _TELLS_DATE.sub(lambda call: json.dumps(date.strftime(call[2])), template)
    return dated.replace("strftime_now(", f"{_NO_CLOCK}(")


class Chat(NamedTuple):
    """A conversation, and all else that its template is given."""

    messages: list[Message]
    first: int  # the messages before this one are the prompt, whose own answers are not learnt
    tools: list[dict[str, Any]] | None
    arguments: Mapping[str, Any]

    def with_system(self, prompt: str | None) -> Chat:
        """This conversation with a system turn, unless it has one."""
        if not prompt or any(message["role"] == "system" for message in self.messages):
            return self
        messages = [{"role": "system", "content": prompt}, *self.messages]
        return self._replace(messages=messages, first=self.first + 1)


class Chats:
    """Encodes conversations by a tokenizer's chat template. That may leave out only `dropped`."""

    def __init__(self, encoder: Encoder, dropped: Collection[str]) -> None:
        self._encoder, self._dropped = encoder, dropped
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
        arguments = dict(chat.arguments)
        is_prompt = bool(arguments.pop(GENERATION_PROMPT, False))
        chat = chat._replace(arguments=arguments)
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
            text = render(messages := with_parsed_arguments(shown), is_prompt)
        except TypeError:  # a few templates take a call's arguments only as text
            text = render(messages := shown, is_prompt)
        self._require_shown(chat._replace(messages=given), turns, text, template)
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
        options = {"chat_template": template, GENERATION_PROMPT: prompt, "tokenize": False}
        apply = self._tokenizer.apply_chat_template
        try:
            return str(apply(messages, tools=chat.tools, **options, **chat.arguments))
        except Exception as error:  # jinja2's, which is no dependency without transformers
            if _NO_CLOCK not in str(error):
                raise
            raise ValueError(
                "its chat template asks strftime_now for the date, which would change the tokens "
                "from day to day. State one, as in Tokenize(date='2025-01-31')"
            ) from None

    def _require_shown(self, chat: Chat, turns: Sequence[int], text: str, template: str) -> None:
        if chat.tools and "tools" not in template:
            raise ValueError(
                "the chat template does not show its tools. To go without, pass tools=False"
            )
        is_final = bool(turns) and turns[-1] == len(chat.messages) - 1
        found = unshown(chat.messages, turns[-1] if is_final else None, text, template)
        for name in sorted(found.keys() - set(self._dropped)):
            raise ValueError(
                f"the chat template does not show {found[name]}. Use a template that does, or to "
                f"go without it, pass drop={[*self._dropped, name]}"
            )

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
