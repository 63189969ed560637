"""Collating with a function of the user's, such as a transformers collator or processor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.data import columns
from pipeline.data.fields import IDS, IGNORED, LABELS
from pipeline.data.rows import Item, Rows
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.util.randomness import RandomState


def collate_with(fn: Callable[..., Any], stage: Stage, rows: Rows, run: slice, valid: Any) -> Item:
    """The batch that `fn` makes of a run of the rows, without labels for its filler.

    Nothing says which of the labels belong to which row. So the real rows are collated again, and
    the axis along which there are then fewer labels tells.
    """
    rows = rows[run]
    batch = Item(_collated(fn, stage, rows), rows.index.copy(), valid)
    names = [] if valid.all() else [name for name in batch if name.endswith(("label", LABELS))]
    if names and valid.any():
        with RandomState():
            real = _collated(fn, stage, rows.take(np.flatnonzero(valid)))
        tokens = [len(record.get(IDS, ())) for record in rows.to_dicts(stage)]
    for name in names:
        if not valid.any():
            batch[name] = _unlabelled(batch[name], (...,))
        elif place := _place_of_filler(_shape(batch[name]), _shape(real[name]), valid, tokens):
            batch[name] = _unlabelled(batch[name], place)
        elif _values(batch[name]) != _values(real[name]):  # else the filler has none
            raise ValueError(f"{stage} gives labels in which those of filler rows cannot be found.")
    return batch


def _collated(fn: Callable[..., Any], stage: Stage, rows: Rows) -> Mapping[str, Any]:
    records = rows.to_dicts(stage)
    with blame(stage, rows):
        made = fn(records)
    if not isinstance(made, Mapping):
        raise TypeError(f"{stage} must return a mapping, not a {type(made).__name__}.")
    return made


def _shape(labels: Any) -> tuple[int, ...]:
    return (len(labels),) if isinstance(labels, list) else tuple(np.shape(labels))


def _values(labels: Any) -> Any:
    return [*map(_values, labels)] if isinstance(labels, list) else np.asarray(labels).tolist()


def _place_of_filler(
    whole: tuple[int, ...], real: tuple[int, ...], valid: np.ndarray, tokens: list[int]
) -> tuple[Any, ...] | None:
    """An index for the filler's labels, given the labels' shape with it and without."""
    real_tokens = np.repeat(valid, tokens)
    for axis, sizes in enumerate(zip(whole, real, strict=False)):
        if sizes[0] == sizes[1]:
            continue
        last = np.arange(sizes[0]) < sizes[1]  # if filler comes last, so do its labels
        for mask in (valid, real_tokens, *[last] * bool(valid[: valid.sum()].all())):
            if sizes == (len(mask), mask.sum()):
                return (*[slice(None)] * axis, ~mask)
        break
    return None


def _unlabelled(labels: Any, place: tuple[Any, ...]) -> Any:
    if isinstance(labels, list):
        filler = np.zeros(len(labels), bool)
        filler[place] = True
        pairs = zip(labels, filler, strict=True)
        return [_ignored(each) if is_filler else each for each, is_filler in pairs]
    if columns.as_array(labels).dtype.kind not in "iu":
        return labels
    labels = labels.long().clone() if columns.is_tensor(labels) else labels.astype(np.int64)
    labels[place] = IGNORED
    return labels


def _ignored(given: Any) -> Any:
    labels = np.asarray(given)
    return (np.full(labels.shape, IGNORED) if labels.dtype.kind in "iu" else labels).tolist()
