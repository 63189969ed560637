"""What models call the fields of a batch of tokens."""

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
LABELS = "labels"

IGNORED = -100
"""The label that torch's losses leave out."""
