"""Walking through a tar archive.

`tarfile` takes longer for a member's header than a small member takes to read, and it takes an
archive that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

_BLOCK = 512
_END = bytes(_BLOCK)
_FILES, _LINKS, _PAX, _LONG_NAME = b"0\x007", b"12S", ord("x"), ord("L")
_MOST_HEADER_BYTES = 2**24


class Member(NamedTuple):
    """A file in an archive."""

    start: int  # where its first header is
    name: str
    at: int  # where its content is
    size: int
    content: bytes | None  # None if it was not wanted
    is_link: bool


def members(stream: Any, wanted: Callable[[str], bool] | None, whole: bool) -> Iterator[Member]:
    """The files in a stream. If it is a `whole` archive, its checksums and its end are checked."""
    start = at = 0
    extended, ended, seekable = dict[bytes, bytes](), False, stream.seekable()
    while header := stream.read(_BLOCK):
        at += _BLOCK
        if ended := header == _END:  # another archive may follow
            start = at
            continue
        if len(header) < _BLOCK or (whole and not _adds_up(header)):
            raise pa.ArrowInvalid(f"there is no sound header at byte {at - _BLOCK}")
        kind, size = header[156], _number(header[124:136])
        if kind in (_PAX, _LONG_NAME):
            text = _read(stream, min(size, _MOST_HEADER_BYTES))
            extended |= _records(text) if kind == _PAX else {b"path": text.rstrip(b"\0")}
            at += size + -size % _BLOCK
            continue
        size, content = _number(extended[b"size"], 10) if b"size" in extended else size, None
        name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
        if wanted and kind in _FILES and wanted(name):
            content = _read(stream, size)
        elif seekable:
            stream.seek(size + -size % _BLOCK, io.SEEK_CUR)
        else:
            _read(stream, size)
        if kind in _FILES or kind in _LINKS:
            yield Member(start, name, at, size, content, kind in _LINKS)
        start = at = at + size + -size % _BLOCK
        extended = {}
    if whole and not ended:
        raise pa.ArrowInvalid("it lacks the blocks that end an archive")


def _read(stream: Any, size: int) -> bytes:
    content: bytes = stream.read(size)
    if len(content) + len(stream.read(-size % _BLOCK)) < size + -size % _BLOCK:
        raise pa.ArrowInvalid("it ends within a member")
    return content


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _number(field: bytes, base: int = 8) -> int:
    """Digits, or for 8 GiB and more, a flag and binary."""
    if field.startswith(b"\x80"):
        return int.from_bytes(field[1:])
    if (digits := field.strip(b" \0")).strip(b"0123456789"[:base]):
        raise pa.ArrowInvalid(f"a header has {digits!r} for a number")
    return int(digits or b"0", base)


def _adds_up(header: bytes) -> bool:
    total = sum(header.translate(None, b"\0"))  # most of it is zeros
    return _number(header[148:156]) == total - sum(header[148:156]) + 8 * ord(" ")


def _records(text: bytes) -> dict[bytes, bytes]:
    """What a pax header says about the next member's name and size, if anything."""
    found = {}
    while b" path=" in text or b" size=" in text:
        digits, _, rest = text.partition(b" ")
        if not digits.isdigit() or int(digits) <= len(digits):
            raise pa.ArrowInvalid("an extended header is damaged")
        key, _, value = rest[: int(digits) - len(digits) - 2].partition(b"=")
        found[key], text = value, text[int(digits) :]
    return found
