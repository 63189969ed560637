"""Which source each row of a mix comes from. A pattern knows only counts, and no plan."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from pipeline.util.integers import Ints, generator, inverse, runs, seed_from, span

_NEIGHBOURS = 16
_REMEMBERED = 2**16  # a steered run lays all its patterns out again at each change
_CIRCLE = 2**64

# As a share of the circle, it and its multiples by the usual world sizes are far from any fraction
# with a small denominator. So every rank of a sample-level split sees the shares too.
_STRIDE = 0xDD43F1F08E289A61


class Pattern:
    """The sources of `size` rows."""

    size: int

    def taken(self, rows: int) -> Ints:
        """How many of the first rows each source gives."""
        raise NotImplementedError

    def window(self, number: int, window: int) -> Ints:
        """The source, and the item there, for each row of one of its windows."""
        raise NotImplementedError

    def staggered(self, rank: int, ranks: int) -> Pattern:
        """The pattern of one of some ranks whose rows in each slot should hold the shares too."""
        return self

    def going_on(self, start: int, size: int, weights: Sequence[float] | None) -> Pattern:
        """So many rows from some row on, perhaps with other weights."""
        raise NotImplementedError


class Quotas(Pattern):
    """An exact number of rows from each source, spread evenly over the whole."""

    def __init__(self, counts: Sequence[int], seed: int) -> None:
        self._counts, self._seed, self.size = counts, seed, sum(counts)

    def taken(self, rows: int) -> Ints:
        """At the edges of windows: each source's share of what the earlier ones have left."""
        taken, left = [], self.size
        for count in self._counts:
            taken.append(rows * count // left if left else 0)
            rows, left = rows - taken[-1], left - count
        return np.array(taken)

    def window(self, number: int, window: int) -> Ints:
        """A source's rows fall in equal intervals, and then trade places with their neighbours.

        Without that they could fall in step with a sample-level split, and give each rank other
        shares.
        """
        before, after = (self.taken(min(n * window, self.size)) for n in (number, number + 1))
        counts, random = after - before, generator("mix", self._seed, number)
        jitter, trade = random.random_sample((2, counts.sum()))
        spaced = np.argsort((runs(0, counts) + jitter) / np.repeat(counts, counts), kind="stable")
        traded = np.argsort(span(0, len(spaced)) // _NEIGHBOURS + trade, kind="stable")
        return _numbered(np.repeat(span(0, len(counts)), counts)[spaced[traded]], before)


class Shares(Pattern):
    """Rows in proportion to weights, in an order that does not depend on how many there will be.

    Each source has an arc of a circle, and row after row goes round it by a fixed stride. `first`
    is the number of rows that have gone round before.

    >>> Shares([3, 1], 1000, first=0, seed=0).taken(1000).tolist()
    [749, 251]
    """

    def __init__(self, weights: Sequence[float], size: int, first: int, seed: int) -> None:
        self.size, self._origin = size, (seed_from("shares", seed) + first * _STRIDE) % _CIRCLE
        self._origin_of_rank_0 = self._origin
        self._ends = _ends_of_arcs(tuple(weights))

    def going_on(self, start: int, size: int, weights: Sequence[float] | None) -> Pattern:
        other = copy.copy(self)
        other.size, other._ends = size, _ends_of_arcs(tuple(weights)) if weights else self._ends
        other._origin = (self._origin + start * _STRIDE) % _CIRCLE
        other._origin_of_rank_0 = (self._origin_of_rank_0 + start * _STRIDE) % _CIRCLE
        return other

    def staggered(self, rank: int, ranks: int) -> Pattern:
        other = copy.copy(self)
        other._origin = (self._origin_of_rank_0 + rank * _CIRCLE // ranks) % _CIRCLE
        return other

    def taken(self, rows: int) -> Ints:
        laps = [_floor_sum(rows, self._origin + _CIRCLE - end) for end in (0, *self._ends)]
        return np.array([more - fewer for more, fewer in itertools.pairwise(laps)])

    def window(self, number: int, window: int) -> Ints:
        rows = span(number * window, min((number + 1) * window, self.size)).astype(np.uint64)
        places = rows * np.uint64(_STRIDE) + np.uint64(self._origin)
        ends = np.array([end for end in self._ends if end < _CIRCLE], np.uint64)
        return _numbered(np.searchsorted(ends, places, side="right"), self.taken(number * window))


@functools.lru_cache(_REMEMBERED)
def _ends_of_arcs(weights: tuple[float, ...]) -> list[int]:
    sums = list(itertools.accumulate(map(Fraction, weights)))
    return [math.floor(each / (sums[-1] or 1) * _CIRCLE) for each in sums]


def _numbered(sources: Ints, before: Ints) -> Ints:
    items = runs(before, np.bincount(sources, minlength=len(before)))
    return np.stack([sources, items[inverse(np.argsort(sources, kind="stable"))]])


@functools.lru_cache(_REMEMBERED)
def _floor_sum(count: int, start: int, stride: int = _STRIDE, circle: int = _CIRCLE) -> int:
    """The sum of `(start + n * stride) // circle` for n below `count`, in the steps of Euclid."""
    total = 0
    while count:
        total += stride // circle * (count * (count - 1) // 2) + start // circle * count
        stride %= circle
        count, start = divmod(stride * count + start % circle, circle)
        stride, circle = circle, stride
    return total


def apportioned(
    sizes: Sequence[int], weights: Sequence[float | Fraction], until: int | str
) -> list[int]:
    """How many rows each source gives: `until` in all, or until the `"first"` or `"all"` run out.

    >>> apportioned([6, 1], [2, 1], "first"), apportioned([6, 1], [2, 1], "all")
    ([2, 1], [6, 3])
    """
    whole = sum(Fraction(weight) for weight in weights) or 1
    shares = [Fraction(weight) / whole for weight in weights]
    ends = [size / share for size, share in zip(sizes, shares, strict=True) if share]
    total = until
    if not isinstance(total, int):
        total = math.floor(min(ends)) if total == "first" else math.ceil(max(ends))
    counts = [math.floor(total * share) for share in shares]
    by_remainder = sorted(range(len(sizes)), key=lambda n: counts[n] - total * shares[n])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


def rounded(weights: Sequence[float]) -> list[Fraction]:
    """Weights as the simple fractions that were meant, so that 0.1 is a tenth."""
    return [Fraction(each / max(weights)).limit_denominator(10**9) for each in weights]
