"""Packing documents whole, by best fit decreasing."""

from __future__ import annotations

import bisect

import numpy as np

from pipeline.util.integers import Ints, runs, span


def best_fit(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Pieces as (document, first token, tokens), pack by pack, and the number in each pack.

    A document longer than a pack is split. Packs come in the order of their first documents.

    >>> pieces, sizes = best_fit(np.array([3, 6, 9, 4]), 8)
    >>> pieces.tolist(), sizes.tolist()
    ([[0, 0, 3], [2, 8, 1], [3, 0, 4], [1, 0, 6], [2, 0, 8]], [3, 1, 1])
    """
    counts = -(-lengths // capacity)
    documents, starts = np.repeat(span(0, len(lengths)), counts), runs(0, counts) * capacity
    tokens = np.minimum(lengths[documents] - starts, capacity)
    longest_first = np.argsort(-tokens, kind="stable")
    packs = np.empty_like(tokens)
    packs[longest_first] = _assign(tokens[longest_first].tolist(), capacity)
    firsts = np.unique(packs, return_index=True)[1]
    order = np.argsort(firsts[packs], kind="stable")
    pieces = np.column_stack([documents, starts, tokens])
    return pieces[order], np.bincount(packs)[np.argsort(firsts)]


def _assign(lengths: list[int], capacity: int) -> list[int]:
    """The pack of each piece: the fullest one that it fits in."""
    most = len(lengths)
    gaps: list[int] = []  # gap * most + pack, ascending
    packs, count = [], 0
    for length in lengths:
        at = bisect.bisect_left(gaps, length * most)
        if at < len(gaps):
            entry = gaps.pop(at) - length * most
        else:
            entry, count = (capacity - length) * most + count, count + 1
        packs.append(entry % most)
        if entry >= most:
            bisect.insort(gaps, entry)
    return packs
