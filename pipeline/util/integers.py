"""Integer arithmetic that plans are made of."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]

ENDLESS = sys.maxsize
"""The size of something that never ends. It is the largest size, so `min` and `max` work."""

_MOST_EMPTY_PARTS = 1000


def span(start: int, stop: int, step: int = 1) -> Ints:
    """`range` as an array, 64 bits wide on every platform."""
    return np.arange(start, stop, step, dtype=np.int64)


def ceil_div(count: int, by: int) -> int:
    """How many parts of `by` hold `count`."""
    return ENDLESS if count == ENDLESS else -(-count // by)


def offsets(lengths: Any) -> Ints:
    """Where each run starts when they are laid end to end, then where the last one stops.

    >>> offsets([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    result = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def runs(starts: Ints | int, lengths: Ints) -> Ints:
    """The ranges that begin at `starts`, joined.

    >>> runs(np.array([10, 5, 20]), np.array([2, 0, 3])).tolist()
    [10, 11, 20, 21, 22]
    """
    bounds = offsets(lengths)
    return np.repeat(starts - bounds[:-1], lengths) + span(0, int(bounds[-1]))


def find(bounds: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """The run that holds each position, and the place in that run. Empty runs hold nothing.

    >>> [x.tolist() for x in find(offsets([2, 0, 3]), np.array([1, 2, 4]))]
    [[0, 2, 2], [1, 0, 2]]
    """
    run = np.searchsorted(bounds, positions, side="right") - 1
    return run, positions - bounds[run]


def distinct(values: Ints) -> Ints:
    """Each value once, in ascending order. Several times quicker than `np.unique`."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def inverse(permutation: Ints) -> Ints:
    """The permutation that undoes this one."""
    result = np.empty_like(permutation)
    result[permutation] = span(0, len(permutation))
    return result


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each label in ascending order, with the places where it stands.

    >>> [(label, at.tolist()) for label, at in groups(np.array([7, 3, 7]))]
    [(3, [1]), (7, [0, 2])]
    """
    if not len(labels):
        return
    low, high = int(labels.min()), int(labels.max())
    if low == high:
        yield low, span(0, len(labels))
        return
    # numpy sorts 16-bit keys by radix, in linear time.
    keys = (labels - low).astype(np.uint16) if high - low < 2**16 else labels
    order = np.argsort(keys, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(labels[order])) + 1).tolist(), len(labels)]
    for start, stop in itertools.pairwise(edges):
        yield int(labels[order[start]]), order[start:stop]


def seed_from(*parts: int | str) -> int:
    """One seed from several parts. Unlike their sum, it tells (1, 2) from (2, 1)."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def generator(*parts: int | str) -> np.random.RandomState:
    """Random numbers that every numpy version draws alike, which `Generator` does not promise."""
    return np.random.RandomState(np.random.PCG64(seed_from(*parts)))


def scramble(values: Hashes, salt: Ints | int) -> Hashes:
    """A well-spread hash of each value and its salt. One salt never makes two values equal."""
    bits = values + (np.atleast_1d(salt).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31), dtype=np.uint64)


class PrefixSums:
    """Running totals over parts whose sizes take work to learn.

    A finite number of parts is counted at once, an endless one as far as it is asked about.
    """

    def __init__(self, size_of: Callable[[int], int], parts: int, owner: object) -> None:
        self._size_of, self._parts, self._owner = size_of, parts, owner
        self._bounds = offsets([] if parts == ENDLESS else [size_of(i) for i in range(parts)])
        self.total = ENDLESS if parts == ENDLESS else int(self._bounds[-1])

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The part that holds each position, and the place in that part."""
        if self._parts == ENDLESS and len(positions):
            self._count_past(int(positions.max()))
        return find(self._bounds, positions)

    def start(self, part: int) -> int:
        """The total before a part that has been counted."""
        return int(self._bounds[part])

    def _count_past(self, position: int) -> None:
        known = self._bounds
        totals = [int(known[-1])]
        while totals[-1] <= position:
            totals.append(totals[-1] + self._size_of(len(known) + len(totals) - 2))
            if len(totals) > _MOST_EMPTY_PARTS and totals[-1] == totals[-_MOST_EMPTY_PARTS]:
                raise ValueError(
                    f"{self._owner} keeps searching an endless pipeline and finds nothing to "
                    "yield. Put Repeat last to see what one pass holds."
                )
        if len(totals) > 1:
            self._bounds = np.concatenate([known, totals[1:]])
