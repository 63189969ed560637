"""The disk cache of fetched bytes, shared by all processes on a machine.

Whatever goes wrong with the disk, the bytes are still fetched and served.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from pipeline.util.jobs import LOG

_DEFAULT_GB = 20.0
_UNIT_BYTES = 4096
_WHOLE_BLOCK_BYTES = 4 * 2**20
_EVICT_TO = 0.8


def local_root() -> Path:
    """The folder for what is kept on this machine."""
    chosen = os.environ.get("EVENFEED_CACHE", "").removeprefix("file://")
    if chosen and "://" not in chosen:
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("evenfeed")


class Downloads:
    """Files that each hold some bytes and their CRC. The least recently used make way."""

    def __init__(self) -> None:
        self._root = local_root() / "downloads-v1"
        self._spooled: dict[str, Any] = {}
        setting = os.environ.get("EVENFEED_DOWNLOADS_GB") or _DEFAULT_GB
        try:
            self._limit = int(float(setting) * 1e9)
        except ValueError:
            raise ValueError(f"EVENFEED_DOWNLOADS_GB must be a number, not {setting!r}.") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spooled": {}}

    def get(
        self, key: str, size: int, fetch: Callable[[], bytes], stop: threading.Event | None = None
    ) -> bytes:
        """The bytes under a key. Of the processes that miss at once, only one fetches."""
        if self._limit <= 0:
            return fetch()
        path = self._root / "blocks" / key
        if len(content := _read(path)) == size:
            return content
        with self.claim(key, stop):
            if len(content := _read(path)) != size:
                content = fetch()
                self._write(path, content)
        return content

    @contextlib.contextmanager
    def claim(self, key: str, stop: threading.Event | None) -> Iterator[None]:
        """Keep others from fetching the same. Nobody waits for anything but the bytes they want."""
        path = self._root / "locks" / key
        with locked(path, stop):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()

    def keep_whole(self, key: str, content: bytes) -> None:
        """Keep a file from a server that ignores ranges: if not in the cache, then for this run."""
        if len(content) <= self._limit // 4:
            starts = range(0, len(content), _WHOLE_BLOCK_BYTES)
            blocks = [(f"{key}-from-{at}", content[at:][:_WHOLE_BLOCK_BYTES]) for at in starts]
            if all(self._write(self._root / "blocks" / name, block) for name, block in blocks):
                return
        with contextlib.suppress(OSError):
            spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, spool.close)
            spool.write(content)
            self._spooled[key] = spool

    def part_of(self, key: str, start: int, end: int) -> bytes | None:
        """A range of what `keep_whole` was given, if that is still there."""
        if key in self._spooled:
            content = os.pread(self._spooled[key].fileno(), end - start, start)
            return content if len(content) == end - start else None
        parts = []
        for at in range(start - start % _WHOLE_BLOCK_BYTES, end, _WHOLE_BLOCK_BYTES):
            block = _read(self._root / "blocks" / f"{key}-from-{at}")
            parts.append(block[max(start - at, 0) : end - at])
        return content if len(content := b"".join(parts)) == end - start else None

    def _write(self, path: Path, content: bytes) -> bool:
        if len(content) + 4 > self._limit * _EVICT_TO:
            return False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _save(path, content)
            self._count(len(content) + 4)
        except OSError:
            return False
        return True

    def _count(self, size: int) -> None:
        """Add to the space in use, and make room if that is too much.

        The count is the length of a file that all processes append to, which takes no lock.
        """
        lock = filelock.FileLock(self._root / "evicting")
        with (self._root / "used").open("ab", buffering=0) as used:
            unknown = not used.tell()
            used.write(bytes(-(-size // _UNIT_BYTES)))
            while (
                before := os.fstat(used.fileno()).st_size
            ) * _UNIT_BYTES > self._limit or unknown:
                with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=0):
                    left = _evict(self._root / "blocks", int(self._limit * _EVICT_TO))
                    meanwhile = os.fstat(used.fileno()).st_size - before
                    used.truncate(left // _UNIT_BYTES + max(meanwhile, 0))
                    unknown = False
                    continue
                return  # another process is making room


@contextlib.contextmanager
def locked(path: Path, stop: threading.Event | None = None, waiting: str = "") -> Iterator[None]:
    """Hold a lock that ends with its process. Where none can be had, go on without.

    `waiting` is logged if it takes a while.
    """
    lock = filelock.FileLock(path)
    for attempt in itertools.count(1):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.1, poll_interval=0.005)
        except filelock.Timeout:
            if stop and stop.is_set():
                raise CancelledError from None
            if waiting and attempt == 10:
                LOG.warning(waiting)
            continue
        except (OSError, NotImplementedError):
            pass
        break
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> bytes:
    """A file's bytes, or none if it is damaged or gone."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(4), file.read()
    except OSError:
        return b""
    with contextlib.suppress(OSError):
        os.utime(path)
    return content if checksum == zlib.crc32(content).to_bytes(4) else b""


def _save(path: Path, content: bytes) -> None:
    try:
        with path.open("wb") as file:
            file.writelines([zlib.crc32(content).to_bytes(4), content])
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _evict(folder: Path, most: int) -> int:
    """Delete the oldest files until at most so many bytes are left, and return how many are."""
    files = []
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            found = file.stat()
            files.append((found.st_mtime_ns, found.st_size, file))
    files.sort()
    used = sum(size for _, size, _ in files)
    for _, size, file in files:
        if used <= most:
            break
        file.unlink(missing_ok=True)
        used -= size
    return used
