"""Finding the assistant's turns in a conversation's text, for a template that does not mark them.

A turn begins where the prompt that asks for it ends, and ends where the conversation would end if
it were the last. Often both of those texts are prefixes of the whole. But many templates rewrite
earlier turns, say by dropping their reasoning. Then the texts are lined up at *anchors*: numbered
marks that are put into the messages for a second rendering, and show where the texts are at the
same word.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.util.memo import lazy
from stages.tokenize.conversations import Message

Render = Callable[[list[Message], bool], str]
"""Gives the text of some messages, with or without the prompt for an answer."""

_ANCHOR = re.compile("\ufdd0([0-9]+)\ufdd1")  # Unicode keeps these characters out of all text
_WORD_OR_TAG = re.compile(r"<[^<>]*>|([^\s<>]+)")
_TAG = re.compile(r"<[^<>\s]+>")
_WRITTEN = ("reasoning_content", "thinking", "reasoning", "content", "text", "tool_calls")
_ANSWER_MARK = "\ufdd2"
_TURNS = [("user", "?"), ("assistant", _ANSWER_MARK)]
_IN_PARTS: list[Message] = [
    {"role": role, "content": [{"type": "text", "text": text}]} for role, text in _TURNS
]


class UnplacedLabelsError(ValueError):
    """The template gives no way to tell where a turn is."""

    def __init__(self, turn: int, why: str) -> None:
        super().__init__(
            f"the labels of message {turn} cannot be placed, since the chat template {why}. Mark "
            "the assistant's turns in the template with {% generation %}"
        )


class _Anchored:
    """A text, and where each anchor stood in it. One may be shown twice, or not at all."""

    def __init__(self, marked: str) -> None:
        parts = _ANCHOR.split(marked)
        self.text = "".join(parts[::2])
        self.places: dict[int, int] = {}
        for number, place in zip(
            parts[1::2], itertools.accumulate(map(len, parts[::2])), strict=False
        ):
            self.places.setdefault(int(number), place)


class Habits:
    """How a template writes a plain exchange."""

    def __init__(self, render: Render) -> None:
        question, answer = self.question, self.answer = _exchange(render)
        asked, prompted = (render([question], prompt) for prompt in (False, True))
        answered = render([question, answer], False)
        between = render([question, answer, question], False).partition(_ANSWER_MARK)[2]
        self.header = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        self.closer = tag[0] if (tag := _TAG.search(between)) else None
        # Then a model stops by writing the next turn's header, as in GLM's templates.
        self.closes_nothing = (
            _ANSWER_MARK in answered and not answered.partition(_ANSWER_MARK)[2].strip()
        )
        self.always_prompts = answered == render([question, answer], True)
        self.takes_parts = False  # as opposed to printing them as a list, or failing
        with contextlib.suppress(Exception):  # a template may raise anything
            in_parts = render(_IN_PARTS, False)
            self.takes_parts = _ANSWER_MARK in in_parts and "'type': " not in in_parts


class Turns:
    """The places of the turns in one conversation's `text`."""

    def __init__(
        self,
        render: Render,
        messages: list[Message],
        text: str,
        habits: Habits,
        tokens: Sequence[str],
    ) -> None:
        """`tokens` are the tokenizer's added tokens, of which one may end a turn."""
        self._render, self._messages, self._text = render, messages, text
        self._habits, self._tokens = habits, tokens

    def spans(self, turn: int) -> list[tuple[int, int]]:
        """Where the text of an assistant's message starts and stops. It is seldom in two parts."""
        text, habits = self._text, self._habits
        prompt = self._render(self._messages[:turn], True) if turn else None
        answered = self._render(self._messages[: turn + 1], False)
        if prompt and text.startswith(prompt) and text.startswith(answered):
            start, stop = len(prompt), len(answered)
        else:
            start = self.start(turn)
            stop = self._stop(turn, start)
            later = itertools.chain.from_iterable(self._anchors[turn + 1 :])
            places = [self._whole.places.get(number, 0) for number in later]
            if inside := [place for place in places if start < place <= stop]:
                return self._around_results(turn, max(inside), stop)
        if habits.header and text.startswith(habits.header, start):
            start += len(habits.header)
        if habits.always_prompts and habits.closer:
            _, closer, rest = text[start:stop].rpartition(habits.closer)
            stop -= len(rest) if closer and rest.strip() else 0
        if habits.closes_nothing and not self._continues(turn):
            stop = self._after_token(stop)
        return [(start, stop)]

    def _around_results(self, turn: int, last_result: int, stop: int) -> list[tuple[int, int]]:
        """The two parts of a message whose content is shown after the results of its calls."""
        later = self._messages[turn + 1 :]
        results = itertools.takewhile(lambda each: each["role"] == "tool", later)
        messages = [*self._messages[:turn], {**self._messages[turn], "content": ""}, *results]
        text = self._render(messages, False)
        if (
            not self._messages[turn].get("content")
            or _common_length(text, self._text) < last_result
        ):
            raise UnplacedLabelsError(turn, "shows other messages in the middle of it")
        calls = Turns(self._render, messages, text, self._habits, self._tokens).spans(turn)
        return [*calls, (_common_length(text, self._text), stop)]

    def start(self, turn: int) -> int:
        """Where the assistant begins to write a message."""
        marked = self._marked[:turn]
        if turn:
            prompt = _Anchored(self._render(marked, True))
            start, rest = self._lined_up(prompt, turn)
            plain = all(message.keys() <= {"role", "content"} for message in self._messages)
            if not rest and (self._text.startswith(prompt.text) or not plain):
                return start
        # The prompt holds what this turn lacks, such as an opening of reasoning. So go by what
        # comes before a plain answer in its place.
        later = [self._habits.question] * (turn + 1 < len(self._messages))
        before, found, _ = self._render([*marked, self._habits.answer, *later], False).partition(
            _ANSWER_MARK
        )
        if not found:
            raise UnplacedLabelsError(turn, "leaves it out")
        return self._lined_up(_Anchored(before), turn)[0]

    def _stop(self, turn: int, start: int) -> int:
        answered = _Anchored(self._render(self._marked[: turn + 1], False))
        shown = [self._whole.places.get(n) for n in self._anchors[turn] if n in answered.places]
        if any(place is not None and place < start for place in shown):
            raise UnplacedLabelsError(turn, "moves it into the prompt")
        stop, rest = self._lined_up(answered, turn + 1)
        if not any(shown):  # an empty answer, or one of which the template shows nothing
            closer = self._text.find(self._habits.closer or "", start)
            return self._after_token(max(closer, start))
        closed = self._text[:stop].rstrip().endswith(self._habits.closer or ())
        closed = closed or self._text.startswith(self._habits.header or (), stop)
        if rest.strip() and not self._continues(turn) and not closed:
            return self._after_token(stop)  # the last turn ends with another token than the others
        return start + len(self._text[start:stop].rstrip())

    def _lined_up(self, other: _Anchored, turn: int) -> tuple[int, str]:
        """How far the whole text agrees with another, and what is then left of the other.

        They are compared from the last anchor that both have, among the messages before `turn`.
        """
        anchors = itertools.chain.from_iterable(self._anchors[:turn])
        shared = [(self._whole.places.get(n), other.places.get(n)) for n in anchors]
        here, there = max(((a, b) for a, b in shared if a and b), default=(0, 0))
        ours, theirs = self._text[here:], other.text[there:]
        same = _common_length(theirs, ours)
        return here + same, theirs[same:]

    def _after_token(self, place: int) -> int:
        """The end of the special token that comes next, if only blank space lies before it."""
        at = len(self._text) - len(self._text[place:].lstrip())
        lengths = [len(token) for token in self._tokens if self._text.startswith(token, at)]
        tag = _TAG.match(self._text, at)
        return at + max(lengths) if lengths else tag.end() if tag else place

    def _continues(self, turn: int) -> bool:
        following = self._messages[turn + 1 : turn + 2]
        return not following or following[0]["role"] == "assistant"

    @lazy
    def _marked(self) -> list[Message]:
        numbers = itertools.count()
        return [_with_anchors(message, numbers) for message in self._messages]

    @lazy
    def _anchors(self) -> list[list[int]]:
        """The numbers of each message's anchors."""
        return [list(map(int, _ANCHOR.findall(_strings(message)))) for message in self._marked]

    @lazy
    def _whole(self) -> _Anchored:
        whole = _Anchored(self._render(self._marked, False))
        if whole.text != self._text:
            raise UnplacedLabelsError(0, "rewrites the messages' words")
        return whole


def _exchange(render: Render) -> list[Message]:
    """A question and an answer, with their content as text or as parts, as the template wants."""
    plain = [{"role": role, "content": text} for role, text in _TURNS]
    with contextlib.suppress(Exception):  # a template may raise anything
        if _ANSWER_MARK in render(plain, False):
            return plain
    return _IN_PARTS


def _with_anchors(value: Any, numbers: Iterator[int]) -> Any:
    """A message with an anchor after the last word of each text in it, and of each call's name.

    Templates trim a text's ends and look for tags in it, so an anchor keeps clear of both.
    """
    if isinstance(value, str):
        found = list(_WORD_OR_TAG.finditer(value))
        ends = [each.end() for each in found if each[1]] or [each.end() for each in found]
        return (
            f"{value[: ends[-1]]}\ufdd0{next(numbers)}\ufdd1{value[ends[-1] :]}" if ends else value
        )
    if isinstance(value, list):
        return [_with_anchors(each, numbers) for each in value]
    if not isinstance(value, dict):
        return value
    names = (*_WRITTEN, "function", *["name"] * ("arguments" in value))
    return {key: _with_anchors(v, numbers) if key in names else v for key, v in value.items()}


def _strings(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "".join(map(_strings, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def _common_length(a: str, b: str) -> int:
    """How many leading characters two texts share. Tags that only begin alike share none.

    >>> _common_length("Hi <think>", "Hi <tool>")
    3
    """
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    same = next(differences, min(len(a), len(b)))
    opened = a.rfind("<", 0, same)
    tag = _TAG.match(a, opened) if opened >= 0 else None
    return opened if tag and tag.end() > same else same
