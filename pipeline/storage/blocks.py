"""A remote file that fetches the ranges it will be asked for, a block ahead."""

from __future__ import annotations

import bisect
import io
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any

BLOCK_BYTES = 4 * 2**20
_POLL_SECONDS = 0.05


class BlockReader(io.RawIOBase):
    """Reads within `ranges` come from blocks that cover those ranges and nothing else."""

    def __init__(
        self,
        fetch: Callable[[int, int], bytes],
        size: int,
        ranges: Sequence[tuple[int, int]],
        stop: threading.Event,
    ) -> None:
        self._fetch, self._size, self._stop, self._at = fetch, size, stop, 0
        self._blocks = _blocks(ranges)
        self._fetched: dict[int, Future[bytes]] = {}  # the most recently used last
        self._most = 2 * len(ranges) + 1
        self._threads: list[threading.Thread] = []
        if len(ranges) > 1:
            for start, _ in ranges:
                self._request(self._block_at(start))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._at + size, self._size)
        parts: list[bytes | memoryview] = []
        while self._at < end:
            number = self._block_at(self._at)
            start, stop = self._blocks[number]
            if start <= self._at < stop:
                parts.append(memoryview(self._block(number))[self._at - start : end - start])
            else:
                parts.append(self._fetch(self._at, end))
            self._at += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        for thread in self._threads if self._stop.is_set() else ():
            if thread is not threading.current_thread():
                thread.join(_POLL_SECONDS)
        self._fetched.clear()
        super().close()

    def _block_at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._blocks, offset, key=lambda block: block[0]) - 1, 0)

    def _block(self, number: int) -> bytes:
        future = self._request(number)
        if number + 1 < len(self._blocks):
            self._request(number + 1)
        while not wait([future], _POLL_SECONDS).done:
            if self._stop.is_set():
                raise CancelledError
        return future.result()

    def _request(self, number: int) -> Future[bytes]:
        future = self._fetched.pop(number, None)
        if future is None:
            future = Future()
            # A daemon, since a request that hangs must not keep the process from ending.
            thread = threading.Thread(
                target=self._download, args=(number, future), name="evenfeed-fetch", daemon=True
            )
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._fetched[number] = future
        if len(self._fetched) > self._most:
            del self._fetched[next(iter(self._fetched))]
        return future

    def _download(self, number: int, future: Future[bytes]) -> None:
        try:
            future.set_result(self._fetch(*self._blocks[number]))
        except Exception as error:
            future.set_exception(error)


def _blocks(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the ranges that touch, and cut the result into blocks."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(joined.pop()[1], end)
        joined.append((start, end))
    return [
        (at, min(at + BLOCK_BYTES, end))
        for start, end in joined
        for at in range(start, end, BLOCK_BYTES)
    ]
