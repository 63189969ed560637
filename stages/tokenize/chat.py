"""A conversation as token ids, with labels on what the assistant wrote."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pipeline.data.fields import IGNORED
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
    ) -> tuple[list[int], list[int]]:
        """The ids, with labels on these of the assistant's messages, which are its last ones."""
        render, messages = functools.partial(self._render, tools), with_parsed_arguments(given)
        try:
            text = render(messages, False)
        except TypeError:  # a few templates take a call's arguments only as text
            messages, text = given, render(given, False)
        encoding = self._encoder.backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        ends = np.maximum(ends, starts + 1)
        template = self._tokenizer.get_chat_template(tools=tools)

        def places() -> Turns:
            if template not in self._habits:
                self._habits[template] = Habits(render)
            return Turns(render, messages, text, self._habits[template], self._encoder.added_tokens)

        learnt = np.zeros(len(encoding), bool)
        if not _MARKS_TURNS.search(template):
            for start, stop in itertools.chain.from_iterable(map(places().spans, turns)):
                learnt |= (ends > start) & (starts < stop)
        elif all(m["role"] != "assistant" for m in messages[: turns[0] if turns else None]):
            learnt = self._marked_by_template(messages, tools)
        elif turns:
            late = ends > places().start(turns[0])
            learnt = _runs_from(self._marked_by_template(messages, tools), late)
        return encoding.ids, np.where(learnt, encoding.ids, IGNORED).tolist()

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> Any:
        template = _on_date(self._tokenizer.get_chat_template(tools=tools), self._encoder.date)
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, **options
        )

    def _render(self, tools: Tools, messages: list[Message], prompt: bool) -> str:
        text: str = self._apply(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)
        return text

    def _marked_by_template(self, messages: list[Message], tools: Tools) -> np.ndarray:
        with self._encoder.guard:
            result = self._apply(
                messages, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
        return np.array(result["assistant_masks"], bool)


def _runs_from(mask: np.ndarray, late: np.ndarray) -> np.ndarray:
    """Those runs of a mask that reach into `late`, each of them whole.

    >>> _runs_from(np.array([1, 0, 1, 1], bool), np.array([0, 0, 0, 1], bool)).tolist()
    [False, False, True, True]
    """
    run = np.cumsum(~mask)
    return np.asarray(mask & np.isin(run, run[mask & late]))
