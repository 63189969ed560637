"""Labels for rows that say by a mask which of their tokens are to be learnt, as trl's do."""

from __future__ import annotations

import numpy as np

from pipeline.data import columns
from pipeline.data.fields import IDS, IGNORED, LABELS, LOSS_MASKS, MASK
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows
from pipeline.util.integers import runs


def with_masked_labels(rows: Rows, stage: object) -> Rows:
    """The rows with `labels` of -100 wherever a mask is 0. A row without a mask is learnt whole."""
    masks = [name for name in LOSS_MASKS if name in rows.columns]
    if not masks:
        return rows
    origin = LABELS if LABELS in rows.columns else IDS
    if origin == IDS and MASK in rows.columns:
        masks.append(MASK)
    tokens = Ragged.of(rows, origin, stage).signed(rows, origin, stage)
    labels = tokens.values.astype(np.int64)
    for name in masks:
        having, mask = Ragged.beside(rows, name, origin, stage)
        labels[runs(tokens.bounds[having], mask.lengths)[mask.values == 0]] = IGNORED
    return rows.holding({**rows.columns, LABELS: columns.as_lists(labels, tokens.lengths)})
