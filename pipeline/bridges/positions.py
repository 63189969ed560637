"""Positions for models that count an image's tokens in several dimensions."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.fields import IDS, MASK, POSITIONS

__all__ = ["document_positions"]


def document_positions(model: torch.nn.Module, batch: Mapping[str, Any]) -> torch.Tensor:
    """The `position_ids` that give each document of a packed batch those that it has alone.

    For a model with multimodal rotary positions, such as Qwen2-VL, they have four layers: the
    batch's own, by which the model keeps the documents apart, and then time, height and width.
    For any other they are the batch's own. The bridges call this by themselves.
    """
    positions: torch.Tensor = batch[POSITIONS]
    owner: Any = next((each for each in model.modules() if hasattr(each, "get_rope_index")), None)
    if owner is None:
        return positions
    names = inspect.signature(owner.get_rope_index).parameters
    given = {name: batch[name] for name in names if batch.get(name) is not None}
    per_token = [name for name in given if name == IDS or name.endswith("type_ids")]
    if len(per_token) == len(given):  # there is no image
        return positions.repeat(4, 1, 1)
    firsts = positions == 0
    firsts[:, 0] = True
    starts = firsts.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([firsts.numel()])).tolist()

    def apart(field: torch.Tensor) -> torch.Tensor:
        return pad_sequence(list(torch.split(field.flatten(), lengths)), batch_first=True)

    mask = apart(torch.ones_like(positions))
    given |= {name: apart(given[name]) for name in per_token} | {MASK: mask}
    layers = owner.get_rope_index(**given)[0][:, mask.bool()]
    return torch.cat([positions[None], layers.view(-1, *positions.shape).to(positions.dtype)])
