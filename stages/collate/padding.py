"""Cutting and padding lists into rectangles, and taking the padding out again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.fields import IDS, IGNORED, LABELS, MASK, POSITIONS
from pipeline.data.ragged import Ragged
from pipeline.util.integers import Ints, ceil_div
from pipeline.util.memo import lazy


class Shape(NamedTuple):
    """How to cut and pad."""

    limit: int | None = None
    least: int = 0  # width
    multiple: int = 1  # of the width
    pad_left: bool = False
    cut_left: bool = False
    spared: tuple[int, ...] = ()  # special tokens that stay at the end which is cut, such as [SEP]


class Frame:
    """Where one batch's tokens are. All fields of a group use one, which keeps them aligned."""

    def __init__(self, starts: Ints, kept: Ints, width: int, pad_left: bool, is_full: bool) -> None:
        self.starts = starts  # of the `width` values that each row is copied from
        self.width, self._kept, self._pad_left = width, kept, pad_left
        self.is_full = is_full
        # The rows and columns that get spared tokens, and where those are among the values.
        self.spared: tuple[Ints, Ints, Ints] | None = None

    @lazy
    def mask(self) -> np.ndarray:
        """1 where there is a token."""
        mask: np.ndarray = _masks(self.width, self._pad_left, padding=False)[self._kept]
        return mask

    def padding(self) -> np.ndarray:
        """True where `mask` is 0."""
        padding: np.ndarray = _masks(self.width, self._pad_left, padding=True)[self._kept]
        return padding


class Sequences:
    """The lengths of some rows' lists, once they are cut.

    >>> ids = Ragged(np.array([1, 2, 3, 4]), np.array([0, 3, 4]))
    >>> sequences = Sequences(ids, Shape(limit=2, pad_left=True))
    >>> Padder(ids, pad=0).fill(sequences.frame(slice(0, 2))).tolist()
    [[1, 2], [0, 4]]
    """

    def __init__(self, ids: Ragged, shape: Shape) -> None:
        self.ids, self._shape, lengths = ids, shape, ids.lengths
        self.kept = lengths if shape.limit is None else np.minimum(lengths, shape.limit)
        self._kept: list[int] = self.kept.tolist()
        first = ids.bounds[1:] - self.kept if shape.cut_left else ids.bounds[:-1]
        self._anchors: Any = first + self.kept if shape.pad_left else first
        self._sparing = self._rows_that_spare() if shape.spared else None

    def _rows_that_spare(self) -> np.ndarray | None:
        """Which rows are cut, and have the special tokens at that end. None if no row is."""
        count = len(self._shape.spared)
        sparing = (self.kept < self.ids.lengths) & (self.kept > count)
        ends = self.ids.values[self._spared_places(np.flatnonzero(sparing))]
        sparing[sparing] = (ends == self._shape.spared).all(axis=1)
        return sparing if sparing.any() else None

    def _spared_places(self, rows: Ints) -> Ints:
        """For each of some rows, where the tokens at the end that is cut are among the values."""
        count, bounds = len(self._shape.spared), self.ids.bounds
        first = bounds[rows] if self._shape.cut_left else bounds[rows + 1] - count
        return first[:, None] + np.arange(count)

    def own_tokens(self) -> tuple[Ints, Ints]:
        """Where each row's kept values start and stop, not counting tokens that are spared."""
        kept, bounds = self.kept, self.ids.bounds
        if self._sparing is not None:
            kept = kept - len(self._shape.spared) * self._sparing
        starts = bounds[1:] - kept if self._shape.cut_left else bounds[:-1]
        return starts, starts + kept

    def frame(self, run: slice) -> Frame:
        """The frame of a batch of the rows."""
        kept, anchors, shape = self.kept[run], self._anchors[run], self._shape
        lengths = self._kept[run]
        width = max(ceil_div(max(lengths), shape.multiple) * shape.multiple, shape.least)
        starts = anchors - width if shape.pad_left else anchors
        frame = Frame(starts, kept, width, shape.pad_left, is_full=min(lengths) == width)
        if self._sparing is not None and len(rows := np.flatnonzero(self._sparing[run])):
            count = len(shape.spared)
            first = (width - kept[rows]) * shape.pad_left + (kept[rows] - count) * (
                not shape.cut_left
            )
            places = self._spared_places(rows + (run.start or 0))
            frame.spared = rows[:, None], first[:, None] + np.arange(count), places
        return frame


class Padder:
    """Copies each row at the full width, with one `memcpy`, and masks what is its neighbours'."""

    def __init__(self, field: Ragged, pad: Any, dtype: Any = None) -> None:
        own = field.values.dtype
        fits = np.array(pad).astype(own) == pad
        roomy = np.result_type(own, pad if isinstance(pad, float) else np.min_scalar_type(pad))
        self._values, self._pad = np.ascontiguousarray(field.values, own if fits else roomy), pad
        self._dtype = dtype or self._values.dtype
        self._zeroing = not pad and self._dtype == np.int64 and self._values.ndim == 1

    def fill(self, frame: Frame) -> np.ndarray:
        """A batch of the field, as a new array."""
        batch = self._copied(frame)
        if frame.spared is not None:
            rows, columns, places = frame.spared
            batch[rows, columns] = self._values[places]
        return batch

    def _copied(self, frame: Frame) -> np.ndarray:
        first, count = frame.starts[0], len(frame.starts)
        if frame.is_full and frame.starts[-1] - first == (count - 1) * frame.width:  # as packs are
            run = self._values[first : first + count * frame.width]
            return run.reshape(count, frame.width, *run.shape[1:]).astype(self._dtype)
        rows = _rows(self._values, frame.starts, frame.width)
        if self._zeroing:  # which takes one pass
            return np.asarray(np.multiply(rows, frame.mask, dtype=np.int64, casting="unsafe"))
        rows[frame.padding()] = self._pad
        return rows.astype(self._dtype, copy=False)


def flattened(
    batch: dict[str, Any], mask: np.ndarray, multiple: int, pad_of: Callable[[str], Any]
) -> dict[str, Any]:
    """All tokens in one row, with `position_ids` that restart at each document.

    The row is padded to a multiple. That padding is a document of its own, without labels.
    """
    positions, tokens = np.cumsum(mask, axis=1) - 1, int(mask.sum())
    firsts, spare = (positions == 0) | (batch.get(POSITIONS, positions) == 0), -tokens % multiple
    ends = [tokens, tokens + spare] if spare else [tokens]
    bounds = np.append(np.flatnonzero(firsts[mask]), ends).astype(np.int32)
    lengths, flat = np.diff(bounds), {name: batch[name] for name in batch if name != MASK}
    for name, values in flat.items():
        if getattr(values, "shape", ())[:2] == mask.shape:
            flat[name] = values[mask][None]
            if spare:
                flat[name] = flat[name][:, np.arange(tokens + spare) % tokens]
                flat[name][:, tokens:] = pad_of(name)
    flat[POSITIONS] = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths))[None]
    if np.shape(flat.get(LABELS, ())) == flat[IDS].shape:
        flat[LABELS][0, bounds[:-1]] = IGNORED
    return flat


def _rows(values: np.ndarray, starts: Ints, width: int) -> np.ndarray:
    """`width` values from each of some ascending starts, with zeros beyond either end."""
    low, high = int(starts[0]), int(starts[-1]) + width
    if low < 0 or high > len(values):
        margin = np.zeros((width, *values.shape[1:]), values.dtype)
        values = np.concatenate([margin, values[max(low, 0) : high], margin])
        starts = starts - max(low, 0) + width
    shape = (len(values) - width + 1, width, *values.shape[1:])
    windows = np.ndarray(shape, values.dtype, values, 0, (values.strides[0], *values.strides))
    rows: np.ndarray = windows[starts]
    return rows


@functools.lru_cache(256)
def _masks(width: int, pad_left: bool, padding: bool) -> np.ndarray:
    """Row n is the mask of n tokens, or of their padding. The rows overlap, so this is small."""
    tokens = (np.arange(2 * width) < width) ^ pad_left
    ramp = ~tokens if padding else tokens.astype(np.int64)
    windows = np.ndarray((width + 1, width), ramp.dtype, ramp, 0, ramp.strides * 2)
    return windows if pad_left else windows[::-1]
