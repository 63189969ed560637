"""A file as it was listed, and the local disk behind the interface that remote stores share."""

from __future__ import annotations

import dataclasses
import os
import stat
import threading
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pipeline.storage.fingerprint import digest
from pipeline.storage.retry import FileChangedError, redact, unsigned


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file or folder as it was when it was listed."""

    system: System
    path: str = dataclasses.field(repr=False)
    is_folder: bool
    size: int | None
    version: str | None  # None where the store gives no way to tell that it changed
    stamp: str = ""  # also changes when the content may not have
    etag: str | None = None
    beside: File | None = None  # a companion without which it cannot be read, such as an index

    @property
    def name(self) -> str:
        """The path, fit to be shown."""
        return self.system.show(self.path)

    @property
    def identity(self) -> str:
        """A hash that changes whenever the content may have. Copies of its bytes go by this."""
        place = unsigned(self.system.address(self.path))
        return self._hash(place, self.stamp + (self.beside.identity if self.beside else ""))

    @property
    def content_mark(self) -> str:
        """The same without a local file's time of change, which also moves with its permissions.

        What is costly to make again goes by this, together with a hash of the file's footer.
        """
        stamp = self.stamp * self.system.remote + (self.beside.content_mark if self.beside else "")
        return self._hash(redact(self.system.address(self.path)), stamp)

    def _hash(self, place: str, stamp: str) -> str:
        return digest(f"{place}\0{self.size}\0{self.version}\0{stamp}".encode(errors="replace"))

    def check(self, now: File | None) -> None:
        """Raise unless the file is still the same."""
        if now is None:
            raise FileNotFoundError(f"{self.name} has been deleted since its rows were counted.")
        if (now.size, now.version) != (self.size, self.version):
            raise FileChangedError(
                f"{self.name} has changed since its rows were counted. Build the recipe again to "
                "read the new file."
            )


class System:
    """The local file system. `Remote` overrides every method."""

    remote = False

    def address(self, path: str) -> str:
        """A path in full."""
        return path

    def show(self, path: str) -> str:
        """A path in full, without credentials."""
        return path

    def info(self, path: str, stop: threading.Event | None = None) -> File | None:
        """What is at a path, if anything."""
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_folder = stat.S_ISDIR(found.st_mode)
        return File(
            self, path, is_folder, found.st_size, str(found.st_mtime_ns), str(found.st_ctime_ns)
        )

    def children(self, path: str) -> list[File]:
        """What is in a folder. A broken link counts as a file, so that opening it complains."""
        with os.scandir(path) as entries:
            return [self.info(e.path) or File(self, e.path, False, None, None) for e in entries]

    def read(self, file: File, start: int, end: int, stop: threading.Event | None = None) -> bytes:
        """A range of a file's bytes."""
        with open(file.path, "rb", buffering=0) as handle:
            handle.seek(start)
            return handle.read(end - start)

    def open(
        self, file: File, stop: threading.Event, ranges: Sequence[tuple[int, int]] | None = None
    ) -> Any:
        """A file for pyarrow. `ranges` are the bytes that will be read, each from its start."""
        return pa.memory_map(file.path) if ranges is None else pa.OSFile(file.path)

    def check(self, file: File) -> None:
        """Raise if what has just been read may be from another version of the file."""
        file.check(self.info(file.path))
