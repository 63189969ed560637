"""Conversations and tools as data sets store them, turned into what a template expects."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import is_list

Message = dict[str, Any]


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
    messages = dicts_of(value)
    if not messages or not all(message.get("role") for message in messages):
        raise TypeError(f"it must hold lists of {{role, content}} dicts, not {value!r:.80}")
    for message in messages:
        if isinstance(message.get("tool_calls"), (str, list)):
            message["tool_calls"] = dicts_of(message["tool_calls"] or [])
            if message["tool_calls"] is None:
                raise TypeError("its tool_calls must be a list of dicts, or JSON text for one")
    return messages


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
