"""What `write` stores beside the rows: each part's name, and a record in its Parquet metadata.

There is no other file, so that any tool reads the folder as it is. A part is named
`part-<number>-<hash>.parquet`, and the hash stands for all that decides its rows.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import threading
from collections.abc import Iterable

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.storage.files import File
from pipeline.storage.folder import Folder

FORMAT = 1
KEY = b"evenfeed"

_NAME = re.compile(r"part-(\d{8})-[0-9a-f]{16}\.parquet")


class Record(msgspec.Struct):
    """What the job that wrote a part knew."""

    recipe: str  # a hash of its stages and options
    part_rows: int  # the most source rows in a part
    parts: int  # how many the folder had to have
    sources: list[str]  # the marks of the files that the rows line up with: see `Alignment`
    version: int = FORMAT


def name_of(number: int, key: str) -> str:
    """The name of a part's file."""
    return f"part-{number:08}-{key[:16]}.parquet"


def number_of(name: str) -> int | None:
    """The number of the part with this file name, if it is one."""
    return int(found[1]) if (found := _NAME.fullmatch(name)) else None


def are_in_order(files: Iterable[File]) -> bool:
    """Whether the parts among some files follow one another in the order of their rows."""
    places = (file.path.rpartition("/")[::2] for file in files)
    return all(a[0] != b[0] or a[1] < b[1] for a, b in itertools.pairwise(places))


def metadata_of(file: File) -> pq.FileMetaData:
    """A Parquet file's footer."""
    with contextlib.closing(file.system.open(file, threading.Event())) as handle:
        return pq.read_metadata(handle)


def read(file: File) -> Record | None:
    """A file's record, if it is a part that `write` made."""
    if number_of(file.path.rpartition("/")[2]) is None:
        return None
    try:
        content = msgspec.json.decode((metadata_of(file).metadata or {})[KEY])
        if content["version"] <= FORMAT:
            return msgspec.convert(content, Record)
    except (pa.ArrowInvalid, msgspec.MsgspecError, LookupError, TypeError):
        return None
    raise ValueError(
        f"{file.name} was written in format version {content['version']}, and this Evenfeed reads "
        f"versions up to {FORMAT}. Upgrade Evenfeed."
    )


def require_finished(files: Iterable[File]) -> None:
    """Raise if one of some files is in a folder that `write` has yet to finish."""
    places = ((file.system, *file.path.rpartition("/")) for file in files)
    folders = {path: system for system, path, _, name in places if number_of(name) is not None}
    for folder in (Folder(system, path) for path, system in folders.items()):
        names = sorted(name for name in folder.names() if number_of(name) is not None)
        last, numbers = folder.file(names[-1]), collections.Counter(map(number_of, names))
        if len(numbers) < len(names):
            raise ValueError(
                f"{folder} has two parts numbered {numbers.most_common(1)[0][0]}, so two different "
                "jobs have written to it at once. Write to a new folder."
            )
        if (record := last and read(last)) and len(names) < record.parts:
            raise ValueError(
                f"{folder} is unfinished: {record.parts - len(names):,} of its {record.parts:,} "
                "parts are missing. Wait for all ranks, or run write again to make the rest."
            )
