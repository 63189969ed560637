"""A conversation as token ids, with labels on what the assistant wrote."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from pipeline.data.fields import IGNORED
from pipeline.util.integers import Ints
from stages.tokenize.conversations import Message, with_parsed_arguments
from stages.tokenize.encoder import Encoder
from stages.tokenize.turns import Habits, Turns

Tools = list[dict[str, Any]] | None

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TELLS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@functools.lru_cache(64)
def _on_date(template: str, date: datetime.date) -> str:
    """A template with a date in place of each call that asks for the time.

    A template's arguments can only be plain data, so no other function can be passed for that.
    """
    return _TELLS_DATE.sub(lambda call: json.dumps(date.strftime(call[2])), template)


class Chats:
    """Encodes conversations by a tokenizer's chat template."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tokenizer = cast(Any, encoder.wrapper)
        self._habits: dict[str, Habits] = {}  # a tokenizer may have another template for tools

    def encode(
        self, given: list[Message], tools: Tools, turns: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with labels on these of the assistant's messages, which are its last ones."""
        render, messages = functools.partial(self._render, tools), with_parsed_arguments(given)
        try:
            text = render(messages, False)
        except TypeError:  # a few templates take a call's arguments only as text
            messages, text = given, render(given, False)
        ids, starts, stops = self._encoder.with_offsets(text)
        ends = np.maximum(stops, starts + 1)
        template = self._tokenizer.get_chat_template(tools=tools)

        def places() -> Turns:
            if template not in self._habits:
                self._habits[template] = Habits(render)
            return Turns(render, messages, text, self._habits[template], self._encoder.added_tokens)

        learnt = np.zeros(len(ids), bool)
        if not _MARKS_TURNS.search(template):
            spans = itertools.chain.from_iterable(map(places().spans, turns))
            learnt = _overlapping(starts, ends, spans)
        elif all(m["role"] != "assistant" for m in messages[: turns[0] if turns else None]):
            learnt = _overlapping(starts, stops, self._marked_spans(messages, tools, text))
        elif turns:
            marked = _overlapping(starts, stops, self._marked_spans(messages, tools, text))
            learnt = _runs_from(marked, ends > places().start(turns[0]))
        return ids, np.where(learnt, ids, IGNORED)

    def _template(self, tools: Tools) -> str:
        return _on_date(self._tokenizer.get_chat_template(tools=tools), self._encoder.date)

    def _render(self, tools: Tools, messages: list[Message], prompt: bool) -> str:
        options = {"chat_template": self._template(tools), "add_generation_prompt": prompt}
        return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **options))

    def _marked_spans(self, messages: list[Message], tools: Tools, text: str) -> Any:
        """The characters that the template marks as the assistant's."""
        from transformers.utils.chat_template_utils import render_jinja_template

        (again,), (spans,) = render_jinja_template(
            [messages],
            tools,
            chat_template=self._template(tools),
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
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
