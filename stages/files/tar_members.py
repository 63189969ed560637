"""Walking through a tar archive.

`tarfile` takes longer for a member's header than a small member takes to read, and it takes an
archive that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_BLOCK = 512
_END = bytes(_BLOCK)
_FILES, _INCOMPLETE = b"0\x007", b"12S"
_SPARSE, _PAX, _LONG_NAME = b"SxL"
_MOST_READ_BYTES = 2**24
_MOST_MEMBER_BYTES = 2**43  # file systems refuse to seek much further
_ADLER_MODULUS = 65_521
_FIELDS = struct.Struct("100s24x12s20xB100x6s82x155s12x")  # name, size, kind, magic and folder
_RECORD = re.compile(rb"(\d{1,9}) ([^=]*)=")  # its length, and its key
_NAME_OR_SIZE = re.compile(rb" (?:path|size|GNU\.sparse\.(?:name|size))=")


Member = tuple[int, str, int, int, bool]
"""Where a file's first header is, its name, where its content is, its size, and whether that
content is incomplete, as a link's or a sparse file's is."""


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
        name, digits, kind, magic, folder = _FIELDS.unpack(header)
        size = _number(digits)
        if kind in (_PAX, _LONG_NAME):
            if size > _MOST_READ_BYTES:
                raise pa.ArrowInvalid("an extended header is damaged")
            text = stream.read(padded := size + -size % _BLOCK)[:size]
            at += padded
            extended |= _records(text) if kind == _PAX else {b"path": text.rstrip(b"\0")}
            continue
        name = name.partition(b"\0")[0]
        if folder[0] and magic == b"ustar\0":
            name = folder.partition(b"\0")[0] + b"/" + name
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
            kind = _SPARSE if any(key.startswith(b"GNU.sparse.") for key in extended) else kind
            size = _number(extended[b"size"], 10) if b"size" in extended else size
            extended = {}
        if size > _MOST_MEMBER_BYTES:
            raise pa.ArrowInvalid(f"a header says that {name!r:.80} has {size} bytes")
        if kind in _FILES or kind in _INCOMPLETE:
            yield start, name.decode("utf-8", "backslashreplace"), at, size, kind in _INCOMPLETE
        skip(padded := size + -size % _BLOCK, io.SEEK_CUR)
        start = at = at + padded
    if whole and (header or not ended):
        raise pa.ArrowInvalid("it lacks the blocks that end an archive")


def _read_past(stream: Any, size: int) -> None:
    while passed := len(stream.read(min(size, _MOST_READ_BYTES))):
        size -= passed


def _number(field: bytes, base: int = 8) -> int:
    """Digits, or for 8 GiB and more, a flag and binary."""
    try:
        if (number := int(field.rstrip(b" \0") or b"0", base)) >= 0:
            return number
    except ValueError:
        if field.startswith(b"\x80"):
            return int.from_bytes(field[1:])
    raise pa.ArrowInvalid(f"a header has {field!r} for a number")


def _adds_up(header: bytes) -> bool:
    """The checksum counts its own place as spaces. Adler's lower half is a quick sum of bytes."""
    total = zlib.adler32(header[:148] + b" " * 8 + header[156:], 0) & 0xFFFF
    return _number(header[148:156]) % _ADLER_MODULUS == total


def _records(text: bytes) -> dict[bytes, bytes]:
    """What a pax header says about the next member's name and size."""
    found, at = {}, 0
    last = max((match.start() for match in _NAME_OR_SIZE.finditer(text)), default=-1)
    while at <= last:
        record = _RECORD.match(text, at)
        if not record or (end := at + int(record[1])) <= record.end():
            raise pa.ArrowInvalid("an extended header is damaged")
        if record[2] in (b"path", b"size") or record[2].startswith(b"GNU.sparse."):
            found[record[2]] = text[record.end() : end - 1]
        at = end
    return found
