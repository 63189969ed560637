"""Keeping packed and flattened documents from attending to each other in transformers' models.

transformers tells documents apart by `position_ids` that restart, but only if the model keeps no
cache, and under flash attention only in a batch of one row. Some architectures never do.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pipeline.data.fields import MASK, POSITIONS
from pipeline.torch.loader import Loader

_RECURRENT = re.compile("linear|mamba|conv")
_MASKS_BY_POSITION = re.compile(
    r"(causal_mask|mask_function)\([^)]*position_ids=|\"position_ids\": position_ids"
)


@contextlib.contextmanager
def documents_apart(models: Iterable[torch.nn.Module], loader: Loader | None) -> Iterator[None]:
    """Within the block, the transformers models among these keep the loader's documents apart.

    One that cannot raises when it is given them, before it computes anything.
    """
    traits = loader and loader.pipeline._traits_so_far()
    library = sys.modules.get("transformers.modeling_utils")
    with contextlib.ExitStack() as hooks:
        for model in models if library and traits and traits.packed else ():
            for module in model.modules():  # wrappers such as PEFT's skip the outermost's hooks
                if library and isinstance(module, library.PreTrainedModel):
                    hook = module.register_forward_pre_hook(_Separator(), with_kwargs=True)
                    hooks.callback(hook.remove)
        yield


class _Separator:
    """A hook that completes a model's arguments whenever they hold several documents in a row."""

    checked = False

    def __call__(self, model: Any, args: Any, options: dict[str, Any]) -> Any:
        positions = options.get(POSITIONS)
        others = (options.get(name) for name in (MASK, "past_key_values"))
        if positions is None or positions.ndim != 2 or any(each is not None for each in others):
            return None
        flash = "flash" in str(model.config._attn_implementation)
        if not self.checked:
            _require_separable(model, flash)
            self.checked = True
        options = {**options, "use_cache": False}
        if flash and len(positions) > 1 and options.get("cu_seq_lens_q") is None:
            options = {**options, **_boundaries(positions)}
        return args, options


def _boundaries(positions: torch.Tensor) -> dict[str, Any]:
    """What variable-length attention takes, for all rows laid end to end."""
    firsts = torch.nn.functional.pad(positions.flatten() == 0, (0, 1), value=True)
    firsts[:: positions.shape[1]] = True
    bounds, longest = firsts.nonzero()[:, 0].int(), positions.shape[1]
    names = {"cu_seq_lens": bounds, "max_length": longest}
    return {f"{name}_{side}": value for name, value in names.items() for side in "qk"}


def _require_separable(model: Any, flash: bool) -> None:
    decoder = model.get_decoder()
    decoder = decoder if hasattr(decoder, "config") else model
    inner = {type(module) for module in decoder.modules() if hasattr(module, "get_decoder")}
    kinds = [kind for each in inner for kind in each.__mro__ if "forward" in vars(kind)]
    kinds = [kind for kind in kinds if kind is not torch.nn.Module]
    encoder, why = (
        getattr(decoder.config, "is_decoder", True) is False and not model.can_generate(),
        None,
    )
    if POSITIONS not in inspect.signature(decoder.forward).parameters:
        why = "it takes no position_ids"
    elif getattr(decoder.config, "alibi", False):
        why = "ALiBi ignores position_ids"
    elif _RECURRENT.search(str(getattr(decoder.config, "layer_types", ""))) or any(
        isinstance(m, torch.nn.Conv1d) for m in decoder.modules()
    ):
        why = "its convolutions or recurrent layers ignore position_ids"
    elif not flash and (encoder or not any(map(_masks_by_position, kinds))):
        why = "its attention mask ignores position_ids"
    if why:
        raise ValueError(
            f"{type(model).__name__} cannot keep packed or flattened documents apart: {why}. Give "
            "it padded batches, without Pack or padding='flatten'. If documents may see each "
            "other, leave the positions out with Collate(columns=['input_ids', 'labels'])."
        )


def _masks_by_position(kind: type) -> bool:
    """Whether a class hands `position_ids` to the function that makes its mask."""
    try:
        return bool(_MASKS_BY_POSITION.search(inspect.getsource(kind)))
    except OSError:  # it was typed in, so its author will know
        return True
