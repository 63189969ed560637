"""Putting sequences of ids together, with no Python object for a token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.ragged import Ragged
from pipeline.data.spans import take_runs
from pipeline.util.integers import Ints, inverse, offsets


class Piece(NamedTuple):
    """For each row, a run of some ids."""

    values: np.ndarray
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, ids: Ragged, most: Ints | None = None, side: str = "right") -> Piece:
        """Each row's ids, cut on one side to at most so many."""
        lengths = ids.lengths if most is None else np.minimum(ids.lengths, most)
        starts = ids.bounds[:-1] if side == "right" else ids.bounds[1:] - lengths
        return cls(ids.values, starts, lengths)

    @classmethod
    def constant(cls, ids: Sequence[int] | np.ndarray, lengths: Ints) -> Piece:
        """For each row, so many of the same ids."""
        return cls(np.asarray(ids, np.int32), np.zeros_like(lengths), lengths)


def joined(*pieces: Piece) -> Ragged:
    """Each row's pieces, end to end.

    >>> ids = Ragged(np.array([5, 6, 7], np.int32), np.array([0, 2, 3]))
    >>> as_column(joined(Piece.of(ids), Piece.constant([9], np.array([0, 1])))).to_pylist()
    [[5, 6], [7, 9]]
    """
    bounds = offsets(sum(piece.lengths for piece in pieces))
    used = [piece for piece in pieces if piece.lengths.any()] or pieces[:1]
    if (
        len(used) == 1
        and len(used[0].values) == bounds[-1]
        and (used[0].starts == bounds[:-1]).all()
    ):
        return Ragged(used[0].values, bounds)
    firsts = offsets([len(piece.values) for piece in used])
    starts = np.stack([piece.starts for piece in used], axis=1) + firsts[:-1]
    lengths = np.stack([piece.lengths for piece in used], axis=1)
    values = np.concatenate([piece.values for piece in used])
    return Ragged(take_runs(values, starts.ravel(), lengths.ravel()), bounds)


def merged(parts: Sequence[Ragged], places: Sequence[Ints]) -> Ragged:
    """The rows of several parts, each at the places given for them."""
    order = inverse(np.concatenate(places))
    lengths = np.concatenate([part.lengths for part in parts])
    values = np.concatenate([part.values for part in parts])
    return joined(Piece(values, offsets(lengths)[:-1][order], lengths[order]))


def stacked(rows: Sequence[np.ndarray]) -> Ragged:
    """Some rows of ids, end to end."""
    values = np.concatenate([np.zeros(0, np.int32), *rows], dtype=np.int32)
    return Ragged(values, offsets(list(map(len, rows))))


def as_column(ids: Ragged) -> pa.Array:
    """The rows as Arrow lists. The ids are not copied."""
    return columns.as_lists(ids.values, ids.lengths)
