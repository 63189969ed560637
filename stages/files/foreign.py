"""Saying what a file is, when it is not what its reader takes."""

from __future__ import annotations

import contextlib
import re

import pyarrow as pa

from pipeline.storage.files import File
from stages.files.streams import codec_of, head_of, opened

# How a file begins, what it then is, and what reads it.
_KINDS = [
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`", None),
    (rb"PK\x03\x04", "a zip archive, or a spreadsheet; unpack it, or save it as CSV", None),
    (rb"\xfd7zXZ\x00", "compressed with xz; unpack it", None),
    (rb"PARE", "an encrypted Parquet file", None),
    (rb"PAR1", "Parquet", "ReadParquet"),
    (rb"ARROW1", "an Arrow file", "ReadArrow"),
    (rb"\xff{4}", "an Arrow stream", "ReadArrow"),
    (rb"MMIDIDX", "the index of a Megatron token file", "ReadTokens"),
    (rb".{257}ustar", "a tar archive", "ReadTar"),
    (rb"\xff\xd8\xff|\x89PNG|RIFF|fLaC|OggS|ID3", "a picture or a sound", "ReadFiles"),
    (rb"\xff\xfe|\xfe\xff", "text in UTF-16; save it as UTF-8", None),
    (rb"\s*<", "an HTML or XML page, perhaps the error page of a failed download", None),
    (rb"\s*[{[]", "JSON or JSON Lines", "ReadJson"),
    (rb"[^\x00-\x08\n]*[,;\t][^\x00-\x08\n]*\n", "CSV, or other text", "ReadCsv"),
]
_NAMES = [
    (r"\.[ct]sv(\.\w+)?", "CSV", "ReadCsv"),
    (r"\.(bin|ds|npy)", "perhaps tokens", "ReadTokens"),
]


class BadFileError(ValueError):
    """A file's content is not what it should be. A fault in reaching the file is never one."""

    is_foreign = False  # whether it is a sound file that another reader takes


def diagnosis(file: File, expected: str, reader: str, error: object) -> BadFileError:
    """Why a reader has failed on a file, with the right reader if it is another."""
    head, codec = head_of(file), codec_of(file)
    if codec:
        head = b""
        with contextlib.suppress(OSError, pa.ArrowException), opened(file) as stream:
            head = stream.read(512)
    start = head.removeprefix(b"\xef\xbb\xbf")
    found = [(what, by) for magic, what, by in _KINDS if re.match(magic, start, re.DOTALL)]
    found += [(what, by) for name, what, by in _NAMES if re.search(f"{name}$", file.path)]
    what, right = found[0] if found else (f"in another format, and begins with {head[:16]!r}", None)
    if not file.size:
        what, right = "empty, as a failed download or write leaves it", None
    elif (
        codec
        and reader not in ("ReadCsv", "ReadJson", "ReadTar", "ReadText")
        and right in (reader, None)
    ):
        what, right = f"compressed with {codec}; unpack it", None
    elif codec == "zstd" and "too much memory" in str(error):
        what, right = "compressed with zstd --long above 27; compress it again without that", None
    elif right == reader or (codec and not head):
        what, right = f"cut short or damaged, as by an unfinished download or write ({error})", None
    advice = f"; read it with {right}" if right else ""
    bad = BadFileError(f"{file.name} cannot be read as {expected}: it is {what}{advice}")
    bad.is_foreign = bool(right)
    return bad


def undecodable(file: File, encoding: str, error: UnicodeError) -> BadFileError:
    """The error for a file that is not in the encoding which it was read in."""
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f", at {bytes(error.object[max(error.start - 20, 0) : error.end + 10])!r}"
    return BadFileError(
        f"{file.name} is not {encoding.upper()}{near}. State its encoding=, such as 'cp1252' or "
        "'utf-16'"
    )
