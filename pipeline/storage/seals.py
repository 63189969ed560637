"""Bytes that carry their own checksum, so that damage on a disk or in a bucket is noticed."""

from __future__ import annotations

import json
from typing import Any

import xxhash

_JSON_HEAD = b'{"checksum": "%s", "content": '
_MARK_BYTES = 32


def checksum(content: Any, name: str = "") -> str:
    """A hash of some bytes. With `name`, it also tells if they are those of another place."""
    return xxhash.xxh3_128_hexdigest(content, xxhash.xxh3_64_intdigest(name.encode()))


def seal(content: bytes, name: str) -> bytes:
    """The content behind its checksum."""
    return checksum(content, name).encode() + content


def unseal(sealed: bytes | None, name: str) -> bytes | None:
    """The content, or None if it is damaged.

    >>> unseal(seal(b"rows", "a"), "a"), unseal(seal(b"rows", "a")[:-1], "a")
    (b'rows', None)
    """
    mark, content = (sealed or b"")[:_MARK_BYTES], (sealed or b"")[_MARK_BYTES:]
    return content if mark == checksum(content, name).encode() else None


def seal_json(value: Any, name: str) -> bytes:
    """A JSON object that holds the value, and the checksum of its text."""
    text = json.dumps(value).encode()
    return _JSON_HEAD % checksum(text, name).encode() + text + b"}"


def unseal_json(sealed: bytes | None, name: str) -> Any:
    """The value, or None if it is damaged."""
    text = (sealed or b"")[len(_JSON_HEAD % bytes(_MARK_BYTES)) : -1]
    intact = sealed == _JSON_HEAD % checksum(text, name).encode() + text + b"}"
    return json.loads(text) if intact else None
