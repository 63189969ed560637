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

WEIGHT_KEYS = ("weight", "train", "loss", "loss_mask", "loss_weight", "masked")
"""The keys by which data sets say whether a turn is learnt. The last says the opposite."""

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function-response"), "tool"),
    "tool_response": "tool",
    "function_call": "tool_call",
}
_WRITTEN_KEYS = re.compile(r"reasoning|think|thought|tool_calls|function_call|refusal")
_TAG = re.compile(r"</?[\w|]+>")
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


def messages_of(value: Any, roles: Mapping[str, str]) -> list[Message]:
    """A conversation, or a single message. Raises unless it is one. `roles` renames some roles."""
    turns = [value] if isinstance(value, dict) else dicts_of(value)
    if turns == [] or value is None:
        raise TypeError("the conversation is empty. Drop such rows with Filter, before Tokenize")
    given = [_from_sharegpt(turn) for turn in turns or ()]
    if not given or not all(isinstance(message.get("role"), str) for message in given):
        raise TypeError(f"it must hold lists of {{role, content}} dicts, not {value!r:.80}")
    messages: list[Message] = []
    for message in given:
        message["role"] = _role_of(message["role"], roles)
        if is_in_parts(message):
            message["content"] = list(map(_with_text_key, message["content"]))
        if isinstance(message.get("tool_calls"), (str, list)):
            message["tool_calls"] = dicts_of(message["tool_calls"] or [])
            if message["tool_calls"] is None:
                raise TypeError("its tool_calls must be a list of dicts, or JSON text for one")
        if message["role"] == "tool_call":
            _add_calls(messages, message)
        else:
            messages.append(message)
    return messages


def _from_sharegpt(message: Message) -> Message:
    """A message with `from` and `value` as one with `role` and `content`.

    >>> _from_sharegpt({"from": "gpt", "value": "Hello", "weight": 0})
    {'role': 'gpt', 'content': 'Hello', 'weight': 0}
    """
    if message.get("role") or not isinstance(who := message.get("from"), str):
        return dict(message)
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    has_content = others.keys() & {"content", "tool_calls", "function_call"}
    if message.get("value") is None and not has_content:
        raise TypeError(f"a turn from {who!r} has no value. Drop such rows with Filter")
    return {"role": who, "content": message.get("value"), **others}


def _role_of(given: str, roles: Mapping[str, str]) -> str:
    if given in roles:
        return roles[given]
    role = _ROLES.get(given.lower(), given.lower())
    if role not in (*_USUAL_ROLES, "tool_call"):
        raise ValueError(
            f"the role {given!r} is unknown. If it is the one to learn, pass roles={{{given!r}: "
            f"'assistant'}}. To hand it to the template as it is, pass roles={{{given!r}: "
            f"{given!r}}}"
        )
    return role


def _with_text_key(part: dict[str, Any]) -> dict[str, Any]:
    """A part whose text or reasoning is under `text`, which some data sets call `value`."""
    if part["type"] not in ("text", "reasoning") or isinstance(part.get("text"), str):
        return part
    text = next((part[key] for key in ("value", "content") if isinstance(part.get(key), str)), None)
    if text is None and len(part) > 1 and "text" not in part:
        raise TypeError(f"a part of type {part['type']!r} has no text, but {list(part)}")
    return part if text is None else {"type": part["type"], "text": text}


def _add_calls(messages: list[Message], message: Message) -> None:
    """Add a turn that is only calls. Calls in neighbouring turns are made together."""
    parsed = _parsed(message.get("content"))
    calls = [parsed] if isinstance(parsed, dict) else dicts_of(parsed)
    if not calls:
        raise TypeError(f"a tool call must be a dict or JSON for one, not {parsed!r:.80}")
    calls = [
        call if "function" in call else {"type": "function", "function": call} for call in calls
    ]
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and is_learnt(last) == is_learnt(message):
        last["tool_calls"] = [*(last.get("tool_calls") or ()), *calls]
    else:
        messages.append({**message, "role": "assistant", "content": "", "tool_calls": calls})


def is_learnt(message: Message) -> bool:
    """Whether a turn of the assistant's gets labels. Raises if its weight is neither 0 nor 1."""
    for key in WEIGHT_KEYS:
        if (weight := message.get(key)) is None:
            continue
        if weight not in (0, 1):
            raise ValueError(
                f"a turn has {key}={weight!r:.40}, and a label is either learnt or not. Make that "
                "0 or 1 with Map"
            )
        if bool(weight) == (key == "masked"):
            return False
    return True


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


def unshown(messages: list[Message], last: int | None, text: str, template: str) -> dict[str, str]:
    """What some messages hold that their text lacks, as far as a quick look tells.

    It gives a description of each thing, by its name for `Tokenize(drop=...)`. Many templates drop
    the reasoning of earlier answers on purpose, so of the answers only the `last` is looked into.
    """
    found: dict[str, str] = {}
    for number, message in enumerate(messages):
        if number == last:
            found |= _unshown_in_answer(message, text, template)
        elif message.get("tool_calls") and "tool_calls" not in template:
            found["tool_calls"] = "the key 'tool_calls'"
        role = message["role"]
        for part in _parts_of(message):
            kind = str(part.get("type", "text"))
            if not isinstance(words := part.get("text"), str):
                if kind != "text" and kind.partition("_")[0] not in template:
                    found[kind] = f"parts of type {kind!r}"
            elif role != "assistant" and not _is_shown(words, text):
                found[role] = f"the content of a message with the role {role!r}"
    return found


def _unshown_in_answer(message: Message, text: str, template: str) -> dict[str, str]:
    found = {}
    for key in filter(_WRITTEN_KEYS.search, message):
        value = message[key]
        names = _REASONING if key in _REASONING else [key]
        is_lost = isinstance(value, str) and key in _REASONING and not _is_shown(value, text)
        is_written = value and isinstance(value, (str, list, dict))
        if is_written and (is_lost or not any(name in template for name in names)):
            found["reasoning" if key in _REASONING else key] = f"the key {key!r}"
    for part in _parts_of(message):
        *earlier, rest = _TAG.split(part.get("text") or "")
        if not all(_is_shown(words, text) for words in earlier):
            found["reasoning"] = "the reasoning in the last answer"
        if not _is_shown(rest, text):
            found["assistant"] = "the content of the last answer"
    return found


def _parts_of(message: Message) -> list[dict[str, Any]]:
    if is_in_parts(message):
        return list(message["content"])
    content = message.get("content")
    return [{"text": content}] if isinstance(content, str) else []


def _is_shown(words: str, text: str) -> bool:
    """Whether a text has the last of some words. A template may trim or escape the others."""
    found = _WORD.findall(words[-40:])
    return not found or found[-1] in text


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
    return [_with_parsed(tool, "parameters") for tool in tools] or None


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
