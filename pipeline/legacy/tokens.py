"""Telling whether tokens that version 1 stored are right.

With `add_eos`, version 1 holds a second EOS after one that only blank space follows.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.fields import IDS
from pipeline.data.rows import Rows


def setups_with_eos(content_keys: Iterable[Any]) -> list[Any]:
    """The `Setup` of each `Tokenize` that adds an EOS, among the stages behind some keys."""
    return [key.setup for key in content_keys if getattr(key, "ends", False)]


def would_end_twice(setup: Any, rows: Rows) -> bool:
    """Whether one of some source rows has a text to which version 1 gave a second EOS."""
    eos = re.escape(setup.encoder.encoding.id_to_token(setup.encoder.eos_id) or "")
    texts = rows.arrow(setup.inputs[-1], setup.stage).cast(pa.large_string())
    return bool(pc.any(pc.match_substring_regex(texts, rf"{eos}\s+$")).as_py())


def end_twice(setup: Any, rows: pa.RecordBatch) -> bool:
    """Whether some stored ids have an EOS, then only blank space, and then another."""
    for name in (name for name in rows.schema.names if name.endswith(IDS)):
        ids = rows[name].flatten().to_numpy(zero_copy_only=False)
        for a, b in itertools.pairwise(np.flatnonzero(ids == setup.encoder.eos_id).tolist()):
            if 1 < b - a < 16 and all(map(setup.encoder.is_blank, ids[a + 1 : b].tolist())):
                return True
    return False
