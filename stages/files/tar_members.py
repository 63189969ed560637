"""Walking through a tar archive.

`tarfile` takes longer for a member's header than a small member takes to read, and it takes an
archive that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

_BLOCK = 512
_END = bytes(_BLOCK)
_FILES, _LINKS, _PAX, _LONG_NAME = b"0\x007", b"12S", ord("x"), ord("L")
_MOST_READ_BYTES = 2**24
_ADLER_MODULUS = 65_521


class Member(NamedTuple):
    """A file in an archive."""

    start: int  # where its first header is
    name: str
    at: int  # where its content is
    size: int
    is_link: bool


def members(stream: Any, at: int = 0, whole: bool = False) -> Iterator[Member]:
    """The files in a stream, whose next byte counts as byte `at`.

    A `whole` archive has its checksums and its end checked. A part of one may stop anywhere.
    """
    start, extended, ended = at, dict[bytes, bytes](), False
    skip = stream.seek if stream.seekable() else lambda size, _: _read_past(stream, size)
    while len(header := stream.read(_BLOCK)) == _BLOCK:
        at += _BLOCK
        if ended := header == _END:  # another archive may follow
            start = at
            continue
        if whole and not _adds_up(header):
            raise pa.ArrowInvalid(f"there is no sound header at byte {at - _BLOCK}")
        kind, size = header[156], _number(header[124:136])
        if kind in (_PAX, _LONG_NAME):
            if size > _MOST_READ_BYTES:
                raise pa.ArrowInvalid("an extended header is damaged")
            text = stream.read(size + -size % _BLOCK)[:size]
            extended |= _records(text) if kind == _PAX else {b"path": text.rstrip(b"\0")}
            at += size + -size % _BLOCK
            continue
        size = _number(extended[b"size"], 10) if b"size" in extended else size
        if kind in _FILES or kind in _LINKS:
            name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
            yield Member(start, name, at, size, kind in _LINKS)
        skip(size + -size % _BLOCK, io.SEEK_CUR)
        start = at = at + size + -size % _BLOCK
        extended = {}
    if whole and (header or not ended):
        raise pa.ArrowInvalid("it lacks the blocks that end an archive")


def _read_past(stream: Any, size: int) -> None:
    while passed := len(stream.read(min(size, _MOST_READ_BYTES))):
        size -= passed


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
    """The checksum counts its own place as spaces. Adler's lower half is a quick sum of bytes."""
    total = zlib.adler32(header[:148] + b" " * 8 + header[156:], 0) & 0xFFFF
    return _number(header[148:156]) % _ADLER_MODULUS == total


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
