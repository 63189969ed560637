"""A file as a stream of bytes, unpacked if it is compressed."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.storage.files import File
from pipeline.util import jobs

UTF_8 = "utf-8"


_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",  # pzstd begins with a frame to skip
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bz2",  # in full, since a tar begins with any name
}


def head_of(file: File, size: int = 512) -> bytes:
    """A file's first bytes."""
    return file.system.read(file, 0, min(file.size, size)) if file.size else b""


def pooled(size: int) -> memoryview:
    """Room for so many bytes. Arrow's pool reuses memory, where malloc would ask for new pages."""
    return memoryview(pa.allocate_buffer(size)).cast("B")


def part_of(file: File, start: int, stop: int) -> memoryview:
    """A few megabytes of a file."""
    if file.system.remote:
        return memoryview(file.system.read(file, start, stop))
    with open(file.path, "rb") as handle:
        handle.seek(start)
        room = pooled(stop - start)
        return room[: handle.readinto(room)]


def codec_of(file: File) -> str | None:
    """What a file is compressed with, whatever its name says."""
    head = head_of(file)
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def opened(file: File, encoding: str = UTF_8) -> Iterator[Any]:
    """A buffered stream from a file's start, which gives text of another encoding as UTF-8.

    It can seek unless the file is compressed, or has such an encoding.
    """
    with _unpacked(file) as stream:
        if encoding == UTF_8:
            yield stream
        else:
            yield io.BufferedReader(
                pa.transcoding_input_stream(pa.PythonFile(stream), encoding, UTF_8)
            )


def encoding_named(stage: object, name: str) -> str:
    """The one name of an encoding that has several. Raises if there is no such encoding."""
    try:
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f"{type(stage).__name__}: there is no encoding {name!r}.") from None


@contextlib.contextmanager
def _unpacked(file: File) -> Iterator[Any]:
    raw = file.system.open(file, jobs.current_stop(), [(0, file.size or 0)])
    with contextlib.closing(raw):
        codec = codec_of(file)
        if codec == "gzip" and _ends_in_zeros(file):
            yield io.BufferedReader(_PaddedGzip(fileobj=raw, mode="rb"))
        else:
            unpacked = pa.CompressedInputStream(raw, codec) if codec else raw
            yield io.BufferedReader(unpacked)


def _ends_in_zeros(file: File) -> bool:
    size = file.size or 0
    return file.system.read(file, max(size - 4096, 0), size).endswith(bytes(4))


class _PaddedGzip(gzip.GzipFile):
    """Arrow, which is quicker, takes the zeros that fill a tape's or a disk's block for damage."""

    def seekable(self) -> bool:
        return False

    def read(self, size: int | None = -1) -> bytes:
        try:
            return super().read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise pa.ArrowInvalid(str(error)) from error
