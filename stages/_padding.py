"""Cutting and padding lists into a rectangle."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pipeline.integers import Ints
from stages._tokens import Ragged


class Frame:
    """Where the tokens of one group of fields go. Using one for all of them keeps them aligned.

    >>> ids = Ragged(np.array([1, 2, 3, 4]), np.array([0, 3, 4]))
    >>> Frame(ids, 2, width=2, pad_left=True, cut_left=False).fill(ids, 0).tolist()
    [[1, 2], [0, 4]]
    """

    def __init__(
        self, ids: Ragged, limit: int | None, width: int, pad_left: bool, cut_left: bool
    ) -> None:
        self.ids, lengths = ids, ids.lengths
        kept = lengths if limit is None else np.minimum(lengths, limit)
        self.cut_rows = np.flatnonzero(kept < lengths)
        self.mask = _masks(width, pad_left)[kept]
        # What survives the cuts is a few long runs of the values.
        starts, excess = ids.bounds[self.cut_rows], (lengths - kept)[self.cut_rows]
        gaps: Ints = starts if cut_left else starts + kept[self.cut_rows]
        self._runs = list(zip([0, *(gaps + excess).tolist()], [*gaps.tolist(), None], strict=True))

    def fill(self, field: Ragged, pad: Any, dtype: Any = None) -> np.ndarray:
        """A field as a new array, with `pad` where there is no token."""
        values = field.values
        if len(self._runs) > 1:
            values = np.concatenate([values[start:stop] for start, stop in self._runs])
        if dtype is None:
            dtype = np.result_type(values.dtype, np.min_scalar_type(pad)) if pad else values.dtype
        shape = (*self.mask.shape, *values.shape[1:])
        padded = np.full(shape, pad, dtype) if pad else np.zeros(shape, dtype)
        padded[self.mask] = values
        return padded


@functools.lru_cache(256)
def _masks(width: int, pad_left: bool) -> np.ndarray:
    """Row n is the mask of n tokens. The rows overlap in memory, so this is small."""
    ramp = (np.arange(2 * width) < width) != pad_left
    windows = np.lib.stride_tricks.sliding_window_view(ramp, width)
    return windows if pad_left else windows[::-1]
