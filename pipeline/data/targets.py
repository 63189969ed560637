"""What a loss counts in a batch: the number by which its mean divides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.data.columns import is_tensor
from pipeline.data.fields import IDS, IGNORED, LABELS
from pipeline.data.rows import Item

Rule = Literal["tokens", "rows"] | Callable[[Item], int] | None


class Targets(NamedTuple):
    """A batch's count."""

    number: int
    is_guess: bool = False  # whether a loss may as well count rows, as CTC's does


def count_targets(batch: Item, rule: Rule, collate: Any) -> Targets:
    """The count by `GlobalBatch`'s `targets`. `collate` is the recipe's `Collate`, if any."""
    valid = np.asarray(batch.valid)
    rows = Targets(int(valid.sum()))
    if rule == "rows" or not rows.number:
        return rows
    if callable(rule):
        return Targets(int(rule(batch)))
    labels = batch.get("shift_labels", batch.get(LABELS))
    ids: Any = batch.get(IDS)
    if labels is None or isinstance(labels, Mapping):
        if rule:
            raise ValueError(f"targets='tokens' counts labels, but the batch has {list(batch)}.")
        return rows
    if collate is None or not hasattr(labels, "shape"):  # lists, whose filler is not masked
        ids = [None] * len(valid) if ids is None else ids
        real = [(labels[row], ids[row]) for row in np.flatnonzero(valid)]
        return Targets(sum(_count(own) - _has_unused_first(own, tokens) for own, tokens in real))

    is_seq2seq = bool(collate.seq2seq) or "decoder_input_ids" in batch
    is_per_token = labels.ndim > 1 and tuple(labels.shape[:2]) == getattr(ids, "shape", None)
    if "float" in str(labels.dtype) and len(labels) == len(valid):
        if not (is_per_token or rule):  # scores, or a distribution over the classes
            return rows
        return Targets(_count(labels[np.flatnonzero(valid)]), is_guess=not rule)
    number = _count(labels)
    if is_per_token and not is_seq2seq and "shift_labels" not in batch:
        unused = labels[:, 0] != IGNORED
        number -= int(sum(unused if collate.causal_labels else map(_has_unused_first, labels, ids)))
    return Targets(number, is_guess=not (rule or labels.ndim == 1 or is_per_token or is_seq2seq))


def _has_unused_first(labels: Any, ids: Any) -> bool:
    """Whether a row's labels copy its ids, as for a causal model, which never learns the first."""
    if not hasattr(labels, "__len__") or ids is None:
        return False
    if not is_tensor(labels):
        labels, ids = np.asarray(labels), np.asarray(ids)
    if labels.shape != ids.shape or not len(ids) or labels[0] != ids[0]:
        return False
    return bool(((labels == ids) | (labels == IGNORED)).all())


def _count(labels: Any) -> int:
    if isinstance(labels, (list, tuple)):
        return sum(map(_count, labels))
    if isinstance(labels, np.ndarray) or is_tensor(labels):
        return int((labels != IGNORED).sum())
    return labels is not None and bool(labels != IGNORED)
