"""Arranging one window of rows into batches in which no key repeats."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.keys import NULL
from pipeline.util.integers import Hashes, Ints, ceil_div, generator, inverse, offsets, runs, span

_FREE = -1  # in place of a key that no other row has, or of a batch for a row that has none
_FEW = 8  # when at most one row in so many can clash, the others are left in their order
_ATTEMPTS = 16
_FEW_COLUMNS = 8  # so many are quicker to compare pair by pair than to sort


class Arrangement(NamedTuple):
    """The rows batch by batch, the batches' sizes, and the commonest key with its count."""

    order: Ints
    sizes: Ints
    commonest: int
    occurrences: int


def arrange(hashes: Hashes, size: int, drop: bool, seed: int = 0) -> Arrangement:
    """Batches for rows that each have some keys. With `drop`, only full ones.

    >>> order, sizes, *_ = arrange(np.array([[7], [7], [7], [8], [9]], np.uint64), 4, drop=False)
    >>> order.tolist(), sizes.tolist()
    ([0, 3, 1, 4, 2], [2, 2, 1])
    """
    rows = len(hashes)
    keys, counts, commonest = _shared_keys(hashes)
    most = int(counts.max(initial=1))
    batches = span(0, rows) // size
    if _clashes(keys, batches):
        batches = _batches(keys, counts, size, drop, seed)
    placed = np.flatnonzero(batches != _FREE)
    sizes = np.bincount(batches[placed])
    if drop:
        placed, sizes = placed[sizes[batches[placed]] == size], sizes[sizes == size]
    numbers = batches[placed].astype(np.min_scalar_type(batches.max(initial=0)))
    return Arrangement(
        placed[np.argsort(numbers, kind="stable")], sizes[sizes > 0], commonest, most
    )


def _batches(keys: Ints, counts: Ints, size: int, drop: bool, seed: int) -> Ints:
    """Each row's batch. Dealing is quick and optimal, but heeds only each row's commonest key."""
    by_count = np.append(counts * len(counts) + span(0, len(counts)), _FREE)[keys.T].max(axis=0)
    main = np.where(by_count == _FREE, _FREE, by_count % len(counts))
    room = _room(len(keys), size, np.bincount(main[main != _FREE]), drop)
    fitted = None
    if np.count_nonzero(main != _FREE) <= max(len(keys) // _FEW, 64):
        fitted = _first_fit(keys, room, size, drop)
        if np.array_equal(np.bincount(fitted[fitted != _FREE]), room):
            return fitted
    dealt = _dealt(main, room, seed)
    if not _clashes(keys[dealt != _FREE], dealt[dealt != _FREE]):
        return dealt
    return _first_fit(keys, room, size, drop) if fitted is None else fitted


def _shared_keys(hashes: Hashes) -> tuple[Ints, Ints, int]:
    """Number the keys that several rows have. Also gives their counts, and the commonest's hash."""
    columns = hashes.T.copy()
    if len(columns) <= _FEW_COLUMNS:
        for first, second in itertools.combinations(columns, 2):
            second[second == first] = NULL  # a repeat inside one row is no clash
    else:
        _drop_repeats(columns)
    ordered = np.sort(columns, axis=None)
    values, counts = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    values, counts = values[values != NULL], counts[values != NULL] + 1
    # Column by column in memory, which makes reducing across the few columns quick.
    numbers = pc.index_in(columns.ravel(), pa.array(values)).fill_null(_FREE)
    keys = numbers.to_numpy().astype(np.int64).reshape(columns.shape).T
    return keys, counts, int(values[counts.argmax()]) if len(values) else NULL


def _drop_repeats(columns: Hashes) -> None:
    """Make null each key that an earlier column has in the same row."""
    order = np.argsort(columns, axis=0, kind="stable")
    ordered = np.take_along_axis(columns, order, axis=0)
    ordered[1:][ordered[1:] == ordered[:-1]] = NULL
    np.put_along_axis(columns, order, ordered, axis=0)


def _clashes(keys: Ints, batches: Ints) -> bool:
    pairs = np.sort((keys.T * (batches.max(initial=0) + 1) + batches)[keys.T != _FREE])
    return bool((pairs[1:] == pairs[:-1]).any())


def _room(rows: int, size: int, counts: Ints, drop: bool) -> Ints:
    """The best batch sizes, which can always be met if no row has two shared keys."""
    batches = rows // size if drop else ceil_div(rows, size)
    if drop:
        # A key can give each batch one row. Find the most batches that are then left enough.
        common = np.sort(counts[counts > 1])
        candidates, sums = span(0, batches + 1), offsets(common)
        fitting = np.searchsorted(common, candidates, side="right")
        excess = sums[-1] - sums[fitting] - (len(common) - fitting) * candidates
        return np.full(np.flatnonzero(rows - excess >= candidates * size).max(initial=0), size)
    last = rows - (batches - 1) * size
    if counts.max() <= batches and np.count_nonzero(counts == batches) <= last:
        return np.append(np.full(batches - 1, size), last)
    batches = max(batches, int(counts.max()))
    return rows // batches + (span(0, batches) < rows % batches)


def _dealt(keys: Ints, room: Ints, seed: int) -> Ints:
    """Each row's batch, for rows with one key at most. It always fills `room` exactly.

    Rows are lined up key by key, and dealt in rounds that give every batch with room one row. A key
    is thus in at most two rounds, and in the second it avoids the batches that it had in the first.
    """
    rows, count = len(keys), len(room)
    batches = np.full(rows, _FREE)
    keys = np.where(keys == _FREE, keys.max() + 1 + span(0, rows), keys)
    line = np.sort(keys * rows + span(0, rows)) % rows
    counts = np.bincount(keys)
    line = line[runs(0, counts) < count]  # a key's rows beyond one per batch
    if len(line) > room.sum():
        line = line[line <= np.sort(line)[room.sum() - 1]] if count else line[:0]
    # Keys that are in every batch go first, while all batches still have room.
    line = line[np.argsort(counts[keys[line]] < count, kind="stable")]
    random, lined = generator("dedup", seed), keys[line]
    start, targets = 0, span(0, count)
    for turn in range(int(room.max(initial=0))):
        had = targets[lined[start - len(targets) : start] == lined[start]] if turn else targets[:0]
        targets = random.permutation(targets)
        if len(had):
            needs = np.count_nonzero(lined[start : start + count] == lined[start])
            taken = np.zeros(count, bool)
            taken[had] = True
            first = np.flatnonzero(~taken[targets])[:needs]
            targets = np.concatenate([targets[first], np.delete(targets, first)])
        targets = targets[: np.count_nonzero(room > turn)]
        batches[line[start : start + len(targets)]] = targets
        start += len(targets)
    # Which batches left the deal early was chance. Number them so that those come last.
    fullest_first = np.argsort(-np.bincount(batches[line], minlength=count), kind="stable")
    batches[line] = inverse(fullest_first)[batches[line]]
    return batches


def _first_fit(keys: Ints, room: Ints, size: int, drop: bool) -> Ints:
    """Each row's batch, by `_fit`. When dropping, fewer batches may give more full ones."""
    if not drop:
        return _fit(keys, room, size, drop)
    count = len(room)
    best, best_full = np.full(len(keys), _FREE), 0
    for _ in range(_ATTEMPTS):
        if count <= best_full:
            break
        batches = _fit(keys, np.full(count, size), size, drop)
        sizes = np.bincount(batches[batches != _FREE])
        if (full := int((sizes == size).sum())) > best_full:
            best, best_full = batches, full
        if best_full >= 0.99 * (sizes.sum() // size) and best_full:
            break
        count = min(int(sizes.sum()) // size, count - 1)
    return best


def _fit(keys: Ints, room: Ints, size: int, drop: bool) -> Ints:
    """Put each row that can clash in the first batch, from its own on, that can take it.

    Sets of batches are the bits of Python integers. The other rows then fill the gaps in order.
    """
    rows, left = len(keys), room.tolist()
    bound = np.flatnonzero((keys != _FREE).any(axis=1))
    homes = np.repeat(span(0, len(room)), room)[bound % max(int(room.sum()), 1)]
    vacant, chosen = (1 << len(left)) - 1, []
    holding = [0] * (int(keys.max()) + 2)  # per key, its batches; the last is that of _FREE
    for home, row in zip(homes.tolist(), zip(*keys[bound].T.tolist(), strict=True), strict=True):
        barred = 0
        for key in row:
            barred |= holding[key]
        allowed = vacant & ~barred
        if later := allowed >> home:
            batch = home + (later & -later).bit_length() - 1
        elif allowed:
            batch = (allowed & -allowed).bit_length() - 1
        elif drop:
            chosen.append(_FREE)
            continue
        else:  # one batch more, and the gaps that are left stay empty
            batch = len(left)
            left.append(size)
            vacant |= 1 << batch
        bit = 1 << batch
        for key in row:
            holding[key] |= bit
        holding[_FREE] = 0
        left[batch] -= 1
        if not left[batch]:
            vacant ^= bit
        chosen.append(batch)
    batches = np.full(rows, _FREE)
    batches[bound] = chosen
    free, gaps = np.flatnonzero((keys == _FREE).all(axis=1)), np.array(left)
    short = drop and len(free) < gaps.sum()  # then complete the fullest batches
    order = np.argsort(gaps, kind="stable") if short else span(0, len(gaps))
    slots = np.repeat(order, gaps[order])[: len(free)]
    batches[free[: len(slots)]] = slots
    return batches
