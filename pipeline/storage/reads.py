"""The files and environment variables that a user's functions read as they run.

A key cannot see those, since it is made before the function runs. So they are noted while it does,
stored beside its results, and compared before those are used again. Each has a name, which is
`$NAME` for a variable and else a path, and a hash of its content.

Files are seen through Python's audit hook, so those that compiled code opens by itself are not.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

from pipeline.storage.fingerprint import digest
from pipeline.util.warning import is_users

MOST_FILES = 100
"""A function that opens more files than this is taken to read its rows' own data from them."""

_HASHED_BYTES = 64 * 2**20  # a larger file counts by its size and time
_ABSENT = "absent"
STORED_FOLDER = "stored-v1"
"""Where the files of a stage's `store` are kept. It holds the version of their format."""

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
# These say where a process runs. They differ between ranks, whose rows must be the same.
_OF_THE_JOB = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE|VISIBLE_DEVICES)|(SLURM|OMPI|PMI|MASTER|EVENFEED)_\w+|TMPDIR"
)

Hashes = Mapping[str, str]
"""For the name of each file or variable, a hash of its content."""

watched: ContextVar[Reads | None] = ContextVar("reads", default=None)
"""Where to note what the code on this thread reads."""


class Reads:
    """What the functions of one stage have read so far."""

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}
        self._stamps: dict[str, Any] = {}  # of each file, when it was last hashed
        self._written: set[str] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _listen()  # in a helper process

    def note(self, name: str) -> None:
        """A function is about to read a file or a variable."""
        if name.startswith("$"):
            self.hashes[name] = hash_of(name)
        elif name not in self._written and len(self._stamps) <= MOST_FILES:
            stamp = _stamp(name)
            if name not in self._stamps or self._stamps[name] != stamp:
                self._stamps[name], self.hashes[name] = stamp, hash_of(name)

    def note_writing(self, path: str) -> None:
        """A file that a function writes is no input of it, even if it reads that back."""
        if len(self._written) <= MOST_FILES:
            self._written.add(path)
        self.hashes.pop(path, None)


def watch(stage: Any) -> Reads:
    """From now on, note what a stage's functions read. `blame` does it, as they run."""
    _listen()
    reads: Reads = vars(stage).setdefault("_reads", Reads())
    return reads


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A block of Evenfeed's own work inside a user's function. What it reads is no input."""
    token = watched.set(None)
    try:
        yield
    finally:
        watched.reset(token)


def merged(each: Iterable[Hashes]) -> dict[str, str]:
    """All of some reads, sorted by name. The files are left out if they are too many."""
    hashes = {name: value for one in each for name, value in list(one.items())}
    return within(hashes, MOST_FILES)


def within(hashes: Hashes, most_files: int) -> dict[str, str]:
    """Some reads, sorted by name: all of them, or with too many files only the variables."""
    variables = [name for name in hashes if name.startswith("$")]
    names = variables if len(hashes) - len(variables) > most_files else hashes
    return {name: hashes[name] for name in sorted(names)}


def changed(hashes: Hashes, known: Hashes | None = None) -> list[str]:
    """The names whose content is no longer the same. `known` stands in for the present."""
    now = known or {}
    return [name for name in hashes if hashes[name] != (now.get(name) or hash_of(name))]


@unwatched()
def hash_of(name: str) -> str:
    """A hash of what a file or a variable holds now."""
    try:
        if name.startswith("$"):
            return digest([name, os.environ.get(name[1:])])[:16]
        found = os.stat(name)
        if found.st_size > _HASHED_BYTES or not stat.S_ISREG(found.st_mode):
            return digest([found.st_size, found.st_mtime_ns])[:16]
        return digest(Path(name).read_bytes())[:16]
    except OSError:
        return _ABSENT


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ino


@functools.cache
def _listen() -> None:
    """Begin to hear of opened files, and of variables, for which there is no audit event."""
    sys.addaudithook(_on_event)
    plain: Any = type(os.environ)

    def look_up(environment: Any, name: str) -> Any:
        reads = watched.get()
        if reads is not None and _is_asked_by_user() and not _OF_THE_JOB.fullmatch(name):
            reads.note(f"${name}")
        return plain.__getitem__(environment, name)

    members = {"__getitem__": look_up, "__module__": "os"}
    os.environ.__class__ = type(plain.__name__, (plain,), members)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (reads := watched.get()) is None or isinstance(arguments[0], int):
        return
    path, flags = os.fsdecode(arguments[0]), arguments[2]
    path = f"./{path}" if path.startswith("$") else path
    if flags & (os.O_WRONLY | os.O_CREAT):
        reads.note_writing(path)
    elif is_users(path) and not _is_no_input(path) and not _is_importing():
        reads.note(path)


def _is_no_input(path: str) -> bool:
    """What a stage's `store` has made is in the keys already, by what it was made of."""
    return path.startswith(_SYSTEM_FOLDERS) or f"{os.sep}{STORED_FOLDER}{os.sep}" in path


def _is_asked_by_user() -> bool:
    """Whether the user's own code looks a variable up, by itself or through `os` and `Mapping`."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


def _is_importing() -> bool:
    """Whether a file is opened to import it, or to show its lines in a traceback or a warning."""
    names = (sys._getframe(depth).f_globals.get("__name__") for depth in (2, 3))
    return any(name in ("importlib._bootstrap_external", "linecache") for name in names)
