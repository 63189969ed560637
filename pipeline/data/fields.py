"""What models call the fields of a batch of tokens."""

import re

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
LABELS = "labels"

NO_CACHE = "use_cache"
BOUNDS = ("cu_seq_lens_q", "max_length_q", "cu_seq_lens_k", "max_length_k")

IGNORED = -100
"""The label that torch's losses leave out."""

LOSS_MASKS = ("completion_mask", "assistant_masks")
"""trl's masks of the tokens that are to be learnt."""

_INPUTS = re.compile(
    r"pixel_(values|mask|attention_mask)(_\w+)?|input_(values|features)(_mask)?|inputs_embeds"
    r"|(image|video)_(grid_thw|sizes|attention_mask)|aspect_ratio_(ids|mask)|mm_token_type_ids"
    r"|(feature|cross|global)_attention_mask|(start|end)_positions|next_sentence_label|bbox"
)


def is_model_input(name: str) -> bool:
    """Whether transformers' models take an argument of this name beside the token ids."""
    return bool(_INPUTS.fullmatch(name))
