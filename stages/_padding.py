"""Cutting and padding lists into rectangles."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from pipeline.integers import Ints, ceil_div
from stages._tokens import Ragged


class Shape(NamedTuple):
    """How to cut and pad."""

    limit: int | None = None
    least: int = 0  # width
    multiple: int = 1  # of the width
    pad_left: bool = False
    cut_left: bool = False


class Frame(NamedTuple):
    """Where one batch's tokens are. All fields of a group use one, which keeps them aligned."""

    starts: Ints  # of the `width` values that each row is copied from
    kept: Ints
    width: int
    pad_left: bool

    def mask(self, dtype: Any = bool, tokens: bool = True) -> np.ndarray:
        """True where there is a token, or with `tokens=False` where there is none."""
        masks: np.ndarray = _masks(self.width, self.pad_left, tokens, dtype)[self.kept]
        return masks


class Sequences:
    """The lengths of some rows' lists, once they are cut.

    >>> ids = Ragged(np.array([1, 2, 3, 4]), np.array([0, 3, 4]))
    >>> sequences = Sequences(ids, Shape(limit=2, pad_left=True))
    >>> Padder(ids, sequences, pad=0).fill(sequences.frame(slice(0, 2))).tolist()
    [[1, 2], [0, 4]]
    """

    def __init__(self, ids: Ragged, shape: Shape) -> None:
        self.ids, self._shape, lengths = ids, shape, ids.lengths
        self.kept = lengths if shape.limit is None else np.minimum(lengths, shape.limit)
        self.widest = self._width(self.kept)
        first = ids.bounds[1:] - self.kept if shape.cut_left else ids.bounds[:-1]
        self._anchors: Any = self.widest + (first + self.kept if shape.pad_left else first)

    def frame(self, run: slice) -> Frame:
        """The frame of a batch of the rows."""
        kept, anchors, left = self.kept[run], self._anchors[run], self._shape.pad_left
        width = self._width(kept)
        return Frame(anchors - width if left else anchors, kept, width, left)

    def _width(self, kept: Ints) -> int:
        return max(
            ceil_div(max(kept.tolist()), self._shape.multiple) * self._shape.multiple,
            self._shape.least,
        )


class Padder:
    """One field's values with a margin, so that each row can be copied at the full width.

    That is one `memcpy` a row. What it takes from the neighbours is then overwritten by `pad`.
    """

    def __init__(self, field: Ragged, sequences: Sequences, pad: Any, dtype: Any = None) -> None:
        values, margin = field.values, sequences.widest
        roomy = np.result_type(
            values.dtype, pad if isinstance(pad, float) else np.min_scalar_type(pad)
        )
        fits = np.array(pad).astype(values.dtype) == pad
        edge = np.zeros((margin, *values.shape[1:]), values.dtype if fits else roomy)
        self._values = np.concatenate([edge, values, edge])
        self._pad, self._dtype = pad, dtype or edge.dtype

    def fill(self, frame: Frame) -> np.ndarray:
        """A batch of the field, as a new array."""
        values = self._values
        shape = (len(values) - frame.width + 1, frame.width, *values.shape[1:])
        rows = np.ndarray(shape, values.dtype, values, 0, (values.strides[0], *values.strides))
        padded: np.ndarray = rows[frame.starts]
        padded[frame.mask(tokens=False)] = self._pad
        return padded.astype(self._dtype, copy=False)


@functools.lru_cache(256)
def _masks(width: int, pad_left: bool, tokens: bool, dtype: Any) -> np.ndarray:
    """Row n is the mask of n tokens. The rows overlap in memory, so this is small."""
    ramp = ((np.arange(2 * width) < width) ^ pad_left == tokens).astype(dtype)
    windows = np.ndarray((width + 1, width), dtype, ramp, 0, ramp.strides * 2)
    return windows if pad_left else windows[::-1]
