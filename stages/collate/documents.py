"""What a batch carries so that a model keeps the documents in one of its rows apart.

transformers tells documents apart by `position_ids` that restart, but only without a cache. Flash
attention also needs their bounds. All values are arrays, so that `value.to(device)` works on each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.data.fields import BOUNDS, NO_CACHE

DOCUMENT_FIELDS = (NO_CACHE, *BOUNDS)


def document_fields(positions: np.ndarray, with_bounds: bool) -> dict[str, Any]:
    """The fields for a batch with these `position_ids`. Its rows count as laid end to end."""
    fields = {NO_CACHE: np.array(False)}
    if with_bounds:
        firsts = positions == 0
        firsts[:, :1] = True
        bounds = np.append(np.flatnonzero(firsts), firsts.size).astype(np.int32)
        longest = np.diff(bounds).max(initial=0)
        for side in "qk":
            fields[f"cu_seq_lens_{side}"] = bounds.copy()
            fields[f"max_length_{side}"] = np.array(longest, np.int64)
    return fields
