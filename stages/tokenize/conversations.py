"""Conversations and tools as data sets store them, turned into what a template expects."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function-response"), "tool"),
    "system": "system",
}
_NOT_FOR_THE_MODEL = {"role", "content", "id", "tool_call_id"}
_REASONING = (
    "reasoning_content",
    "thinking",
    "reasoning",
)  # transformers passes each as the others
_WORD = re.compile(r"(?<![<\w/|])[A-Za-z0-9]+")


def as_written(column: Column, struct_fields: Collection[str]) -> list[Any]:
    """A column's values without the keys that Arrow added to them.

    Arrow gives every struct the keys of all, as nulls, and a template asks whether a key is there.
    Values that have passed through a function are Python dicts already. There a `None` is dropped
    only if its key is among `struct_fields`, the fields of the source's structs.

    >>> as_written(pa.array([{"port": "Oban"}, {"day": 3}]), ())
    [{'port': 'Oban'}, {'day': 3}]
    """
    if isinstance(column, list):
        return [_without_nulls(value, struct_fields) for value in column]
    return [_from_arrow(value, column.type) for value in columns.to_python(column)]


def _from_arrow(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _from_arrow(value[field.name], field.type) for field in present}
    if isinstance(kind, pa.MapType):
        return {key: _from_arrow(each, kind.item_type) for key, each in value}
    return [_from_arrow(each, kind.value_type) for each in value] if is_list(kind) else value


def _without_nulls(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, Mapping):
        kept = {key: each for key, each in value.items() if each is not None or key not in names}
        return {key: _without_nulls(each, names) for key, each in kept.items()}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_without_nulls(each, names) for each in value]
    return None if value is columns.ABSENT else value


def dicts_of(value: Any) -> list[dict[str, Any]] | None:
    """A list of dicts, from itself or from JSON text for all of it or for each. Else None.

    >>> dicts_of('[{"a": 1}]'), dicts_of(['{"a": 1}']), dicts_of("Hello")
    ([{'a': 1}], [{'a': 1}], None)
    """
    value = _parsed(value)
    found: list[Any] = [_parsed(each) for each in value] if isinstance(value, list) else [None]
    return found if all(isinstance(each, dict) for each in found) else None


def messages_of(value: Any) -> list[Message]:
    """A conversation. Raises unless it is one."""
    if (turns := dicts_of(value)) == [] or value is None:
        raise TypeError("the conversation is empty. Drop such rows with Filter, before Tokenize")
    messages = [_from_sharegpt(message) for message in turns or ()]
    if not messages or not all(message.get("role") for message in messages):
        raise TypeError(f"it must hold lists of {{role, content}} dicts, not {value!r:.80}")
    for message in messages:
        if isinstance(message.get("tool_calls"), (str, list)):
            message["tool_calls"] = dicts_of(message["tool_calls"] or [])
            if message["tool_calls"] is None:
                raise TypeError("its tool_calls must be a list of dicts, or JSON text for one")
    return messages


def _from_sharegpt(message: Message) -> Message:
    """A message with `from` and `value` as one with `role` and `content`.

    >>> _from_sharegpt({"from": "gpt", "value": "Hello", "weight": 0})
    {'role': 'assistant', 'content': 'Hello', 'weight': 0}
    """
    if message.get("role") or not isinstance(who := message.get("from"), str):
        return dict(message)
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    if message.get("value") is None and not others.keys() & {
        "content",
        "tool_calls",
        "function_call",
    }:
        raise TypeError(f"a turn from {who!r} has no value. Drop such rows with Filter")
    if who == "function_call":
        calls = _parsed(message.get("value"))
        calls = [
            {"type": "function", "function": c}
            for c in (calls if isinstance(calls, list) else [calls])
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls, **others}
    return {"role": _ROLES.get(who.lower(), who), "content": message.get("value"), **others}


def with_tool_calls(messages: list[Message]) -> list[Message]:
    """The messages with each `function_call`, the older form, as their one tool call."""

    def newer(message: Message) -> Message:
        call = _parsed(message.get("function_call"))
        if not isinstance(call, dict) or message.get("tool_calls"):
            return message
        others = {key: value for key, value in message.items() if key != "function_call"}
        return {**others, "tool_calls": [{"type": "function", "function": call}]}

    return list(map(newer, messages))


def with_joined_texts(messages: list[Message]) -> list[Message]:
    """The messages with one text for a content that is in parts. Other parts are left out."""
    return [
        {**message, "content": "".join(map(_text_of, message["content"]))}
        if is_in_parts(message)
        else message
        for message in messages
    ]


def is_in_parts(message: Message) -> bool:
    """Whether a message's content is a list of parts, such as texts and images."""
    content = message.get("content")
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _text_of(part: dict[str, Any]) -> str:
    return str(part.get("text") or "")


def unshown(messages: list[Message], text: str, template: str) -> list[str]:
    """What some messages hold that their text lacks, as far as a quick look tells."""
    found = set()
    for message in messages:
        keys = (key for key in message.keys() - _NOT_FOR_THE_MODEL if message[key])
        for key in (key for key in keys if isinstance(message[key], (str, list, dict))):
            if not any(name in template for name in (_REASONING if key in _REASONING else [key])):
                found.add(f"the key {key!r}")
        parts = message["content"] if is_in_parts(message) else [{"text": message.get("content")}]
        for part in parts:
            if not isinstance(words := part.get("text"), str):
                kind = str(part.get("type", "text"))
                if kind != "text" and kind.partition("_")[0] not in template:
                    found.add(f"parts of type {kind!r}")
            elif (last := _WORD.findall(words[-40:])) and last[-1] not in text:
                found.add(f"the content of some messages with the role {message['role']!r}")
    return sorted(found)


def shared_length(sides: Sequence[Sequence[Any]]) -> int:
    """How many leading messages or characters the sides of a pair share. Each keeps its last.

    >>> shared_length(["Hi. Yes", "Hi. No"]), shared_length(["abc", "abc"])
    (4, 2)
    """
    firsts = zip(*(side[:-1] for side in sides), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda each: each[1:] == each[:-1], firsts))


def template_arguments_of(value: Any) -> dict[str, Any]:
    """A row's arguments for the chat template. Raises unless they are a dict, or JSON for one."""
    if not isinstance(arguments := _parsed(value) or {}, dict):
        raise TypeError(f"it must hold dicts, or JSON text for one, not {value!r:.80}")
    return arguments


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    """The tools that a conversation may call, if there are any. Raises unless they are tools."""
    if _parsed(value) in (None, ""):
        return None
    tools = dicts_of(value)
    if tools is None:
        raise TypeError(f"it must hold lists of dicts, or JSON text for one, not {value!r:.80}")
    return [_with_parsed(tool, "parameters") for tool in tools]


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """The messages with dicts for those arguments of tool calls that are JSON text."""
    return [
        {**message, "tool_calls": [_with_parsed(call, "arguments") for call in calls]}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]


def _with_parsed(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """A tool or a call, with or without the `function` wrapper, whose `key` may be JSON text."""
    if isinstance(entry.get("function"), dict):
        return {**entry, "function": _with_parsed(entry["function"], key)}
    parsed = _parsed(entry.get(key))
    return {**entry, key: parsed} if isinstance(parsed, dict) else entry


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(value)
    return value
