"""The disk cache of fetched bytes, shared by all processes on a machine.

Whatever goes wrong with the disk, the bytes are still fetched and served.
"""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path

import filelock
import platformdirs

_DEFAULT_GB = 20.0
_LOCKS = 1024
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
        setting = os.environ.get("EVENFEED_DOWNLOADS_GB") or _DEFAULT_GB
        try:
            self._limit = int(float(setting) * 1e9)
        except ValueError:
            raise ValueError(f"EVENFEED_DOWNLOADS_GB must be a number, not {setting!r}.") from None

    def get(
        self, key: str, fetch: Callable[[], bytes], stop: threading.Event | None = None
    ) -> bytes:
        """The bytes under a key. Of the processes that miss at once, only one fetches."""
        if self._limit <= 0:
            return fetch()
        path = self._root / "blocks" / key
        if (content := _read(path)) is not None:
            return content
        with locked(self._root / "locks" / str(zlib.crc32(key.encode()) % _LOCKS), stop):
            if (content := _read(path)) is None:
                content = fetch()
                with contextlib.suppress(OSError):
                    self._write(path, content)
        return content

    def _write(self, path: Path, content: bytes) -> None:
        size = len(content) + 4
        if size > self._limit * _EVICT_TO:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        ledger = self._root / "bytes"
        with locked(self._root / "locks" / "ledger"):
            # Counted before it is written, so that a kill can only leave the count too high.
            recorded = _read(ledger)
            used = self._limit if recorded is None else int(recorded)
            if used + size > self._limit:
                used = _evict(path.parent, int(self._limit * _EVICT_TO) - size)
            _save(ledger, str(used + size).encode())
            _save(path, content)


@contextlib.contextmanager
def locked(path: Path, stop: threading.Event | None = None) -> Iterator[None]:
    """Hold a lock that ends with its process. Where none can be had, go on without."""
    lock = filelock.FileLock(path)
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.1, poll_interval=0.005)
        except filelock.Timeout:
            if stop and stop.is_set():
                raise CancelledError from None
            continue
        except (OSError, NotImplementedError):
            pass
        break
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum, content = file.read(4), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content if checksum == zlib.crc32(content).to_bytes(4) else None


def _save(path: Path, content: bytes) -> None:
    try:
        with path.open("wb") as file:
            file.writelines([zlib.crc32(content).to_bytes(4), content])
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _evict(folder: Path, most: int) -> int:
    """Delete the oldest files until at most so many bytes are left, and return how many are."""
    files = sorted(
        (file.stat().st_mtime_ns, file.stat().st_size, file) for file in folder.iterdir()
    )
    used = sum(size for _, size, _ in files)
    for _, size, file in files:
        if used <= most:
            break
        file.unlink(missing_ok=True)
        used -= size
    return used
