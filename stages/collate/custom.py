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


def collate_with(fn: Callable[..., Any], stage: Stage, rows: Rows, run: slice, valid: Any) -> Item:
    """The batch that `fn` makes of a run of the rows, without labels for its filler."""
    records, index = rows[run].to_dicts(stage), rows.index[run].copy()
    tokens = [len(record.get(IDS, ())) for record in records]
    with blame(stage, index):
        made = fn(records)
    if not isinstance(made, Mapping):
        raise TypeError(f"{stage} must return a mapping, not a {type(made).__name__}.")
    batch = Item(made, index, valid)
    for name in [] if valid.all() else [n for n in batch if n.endswith(("label", LABELS))]:
        batch[name] = _unlabelled(batch[name], valid, tokens, stage)
    return batch


def _unlabelled(labels: Any, valid: Any, tokens: list[int], stage: Stage) -> Any:
    if isinstance(labels, list) and len(labels) == len(valid):
        pairs = zip(labels, valid, strict=True)
        return [each if real else _ignored(np.asarray(each)).tolist() for each, real in pairs]
    flattened = np.shape(labels) == (1, sum(tokens))
    if not flattened and np.shape(labels)[:1] != valid.shape:
        raise ValueError(f"{stage} gives labels in which those of filler rows cannot be found.")
    filler = ~(np.repeat(valid, tokens)[None] if flattened else valid)
    if columns.as_array(labels).dtype.kind not in "iu":
        return labels
    labels = labels.long().clone() if columns.is_tensor(labels) else labels.astype(np.int64)
    labels[filler] = IGNORED
    return labels


def _ignored(labels: np.ndarray) -> np.ndarray:
    return np.full(labels.shape, IGNORED) if labels.dtype.kind in "iu" else labels
