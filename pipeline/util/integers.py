"""Integer arithmetic that plans are made of."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.util.memo import Guard

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]

ENDLESS = sys.maxsize
"""The size of something that never ends. It is the largest size, so `min` and `max` work."""

_MOST_EMPTY_PARTS = 1000


def span(start: int, stop: int, step: int = 1) -> Ints:
    """`range` as an array, 64 bits wide on every platform."""
    return np.arange(start, stop, step, dtype=np.int64)


def capped(count: int) -> int:
    """A count, or `ENDLESS` if it is beyond that."""
    return min(count, ENDLESS)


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


def run_sizes(count: int, most: int) -> list[int]:
    """The sizes of the runs that so many things are cut into.

    >>> run_sizes(7, 3), run_sizes(0, 3)
    ([3, 3, 1], [])
    """
    return [min(most, count - start) for start in range(0, count, most)]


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
    if (labels[:-1] <= labels[1:]).all():
        order = span(0, len(labels))
    else:  # numpy sorts 8-bit and 16-bit keys by radix, in linear time
        order = np.argsort((labels - low).astype(np.min_scalar_type(high - low)), kind="stable")
        labels = labels[order]
    edges = [0, *(np.flatnonzero(labels[:-1] != labels[1:]) + 1).tolist(), len(labels)]
    for start, stop in itertools.pairwise(edges):
        yield int(labels[start]), order[start:stop]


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


def permuted(items: Ints, size: int, *seed: int | str) -> Ints:
    """Where a random permutation of `size` items, which needs no table, takes some of them.

    It is a Feistel network on the next even number of bits, repeated for results that are too
    large.

    >>> sorted(permuted(span(0, 5), 5, "seed").tolist())
    [0, 1, 2, 3, 4]
    """
    half = np.uint64(-(-max(size - 1, 1).bit_length() // 2))
    mask, keys = (
        (np.uint64(1) << half) - np.uint64(1),
        generator(*seed).randint(2**62, size=6, dtype=np.int64),
    )
    values, outside = items.astype(np.uint64), span(0, len(items))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right, key) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def endless_search(stage: object) -> ValueError:
    """The error for a stage that would look for its next item for ever."""
    return ValueError(
        f"{stage} keeps searching an endless pipeline and finds nothing to yield. Put Repeat last "
        "to see what one pass holds."
    )


class PrefixSums:
    """Running totals over parts whose sizes take work to learn. They are counted as far as asked.

    `size_of(part, limit)` gives a part's size, or None after the last part. Unless it is `exact`,
    it stops counting at `limit`. `searcher` is the stage to blame if parts never end.

    >>> sums = PrefixSums(lambda part, limit: min(5, limit) if part < 3 else None)
    >>> sums.count(7), sums.bounds.tolist(), sums.count(ENDLESS)
    (7, [0, 5], 15)
    """

    def __init__(
        self,
        size_of: Callable[[int, int], int | None],
        searcher: object = None,
        exact: bool = False,
    ) -> None:
        self._size_of, self._searcher, self._exact, self._guard = size_of, searcher, exact, Guard()
        self.bounds, self.finished = offsets([]), False
        self._reached = 0  # perhaps within a part that is not counted to its end

    def count(self, limit: int) -> int:
        """The total of all parts, or `limit` if it is that much."""
        with self._guard:
            totals = [int(self.bounds[-1])]
            try:
                while self._reached < limit and not self.finished:
                    self._count_next(totals, limit)
            finally:
                if len(totals) > 1:
                    self.bounds = np.concatenate([self.bounds, totals[1:]])
            return min(self._reached, limit)

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The part that holds each position, and the place in that part."""
        self.count(int(positions.max(initial=-1)) + 1)
        return find(self.bounds, positions)

    def _count_next(self, totals: list[int], limit: int) -> None:
        left = ENDLESS if limit == ENDLESS else limit - totals[-1]
        size = self._size_of(len(self.bounds) + len(totals) - 2, left)
        self.finished, self._reached = size is None, totals[-1] + (size or 0)
        if size is not None and (self._exact or size < left):
            totals.append(self._reached)
        long = len(totals) > _MOST_EMPTY_PARTS and totals[-1] == totals[-_MOST_EMPTY_PARTS]
        if long and self._searcher:
            raise endless_search(self._searcher)
