"""What a column's name says about how it is collated."""

from __future__ import annotations

import re

from pipeline.data.fields import IDS, LABELS, MASK, POSITIONS
from pipeline.data.rows import Rows

TOKEN_FIELDS = (IDS, MASK, "token_type_ids", POSITIONS, LABELS)
OTHER_TOKEN_FIELDS = ("bbox", "global_attention_mask", "mm_token_type_ids", "inputs_embeds")
LABEL_FIELDS = ("label", LABELS)
SIGNALS = ("input_values", "input_features")  # what transformers' audio models take

_PICTURES = re.compile(r"pixel|image|img|picture")
_WHISPER_FRAMES = 3000


def is_labels(name: str) -> bool:
    """Whether a column holds targets, which are padded with -100 and get no mask."""
    return name.endswith(LABEL_FIELDS)


def is_picture(name: str, inner_shape: tuple[int, ...]) -> bool:
    """Whether arrays are stacked as they are, given their shape after the first axis.

    The first axis of a picture is its channels or its height, and that of Whisper's features is
    their frequencies. Padding along those would be wrong.
    """
    is_spectrum = name in SIGNALS and inner_shape == (_WHISPER_FRAMES,)
    return len(inner_shape) > 1 or is_spectrum or bool(inner_shape and _PICTURES.search(name))


def prefixes_of(rows: Rows) -> list[str]:
    """What comes before `input_ids` in the name of each column of token ids."""
    return [name.removesuffix(IDS) for name in rows.columns if name.endswith(IDS)]


def prefix_of(name: str, prefixes: list[str]) -> str | None:
    """The longest of the prefixes that a column's name begins with."""
    return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)
