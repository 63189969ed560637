"""Keeping all ranks in a sharded vision tower when only some of them have a picture.

FSDP and ZeRO-3 gather a module's weights as it runs, so a rank that skipped the tower would leave
the others waiting. Such a rank borrows another's batch instead, as further rows without labels.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pipeline.data.columns import is_tensor
from pipeline.data.fields import BOUNDS, IDS, IGNORED, LABELS, POSITIONS
from pipeline.data.rows import changed, moved
from pipeline.util.distributed import DataParallel, Team


@contextlib.contextmanager
def towers_in_step(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Within the block, the sharded vision models among these run their towers on all ranks."""
    library = sys.modules.get("transformers.modeling_utils")
    with contextlib.ExitStack() as hooks:
        for model in models if library and Team.of(None).size > 1 else ():
            borrower = _Borrower(model)
            for module in model.modules():  # wrappers such as PEFT's skip the outermost's hooks
                if hasattr(getattr(module, "config", None), "vision_config"):
                    before = module.register_forward_pre_hook(borrower.before, with_kwargs=True)
                    after = module.register_forward_hook(borrower.after, always_call=True)
                    hooks.callback(before.remove)
                    hooks.callback(after.remove)
        yield


def _is_sharded(model: torch.nn.Module) -> bool:
    names = (type(module).__name__ for module in model.modules())
    by_fsdp = any(name.startswith(("FSDP", "FullySharded")) for name in names)
    return by_fsdp or any(hasattr(each, "ds_id") for each in model.parameters())


class _Borrower:
    """Hooks that add another rank's rows to a model's input, and cut them from its output."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._is_sharded = functools.cache(lambda: _is_sharded(model))  # a trainer shards it later
        self._outermost = None
        self._shapes: tuple[torch.Size, torch.Size] | None = None  # its own, and with those rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, model: Any, args: Any, options: dict[str, Any]) -> Any:
        if self._outermost is not None or options.get(IDS) is None or not self._is_sharded():
            return None
        self._outermost, team = model, Team.of(None)
        if options.get("past_key_values") is not None:  # it is generating
            return None
        has_pictures = options.get("pixel_values") is not None
        if DataParallel(team.size).sum(has_pictures) in (0, team.size):
            return None
        lender = team.share(has_pictures).index(True)
        tensors = {name: value for name, value in options.items() if is_tensor(value)}
        lent: Any = team.share(moved(tensors, "cpu") if team.rank == lender else {})[lender]
        if has_pictures:
            return None
        joined = _joined(options, moved(lent, options[IDS].device))
        self._shapes = options[IDS].shape, joined[IDS].shape
        return args, joined

    def after(self, model: Any, args: Any, output: Any) -> Any:
        if model is not self._outermost:
            return None
        shapes, self._shapes, self._outermost = self._shapes, None, None
        if shapes is None:
            return None
        (rows, width), joined = shapes
        return changed(
            output,
            lambda values: values[:rows, :width],
            lambda value: is_tensor(value) and value.shape[:2] == joined,
        )


def _joined(own: Mapping[str, Any], lent: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """A model's arguments, with another batch's pictures and rows. Those rows have no labels."""
    joined = {**lent, **{name: value for name, value in own.items() if value is not None}}
    width = max(own[IDS].shape[1], lent[IDS].shape[1])
    for name, theirs in lent.items():
        if theirs.shape != lent[IDS].shape or name.startswith(("pixel_", "image_")):
            continue
        is_labels = name.endswith(LABELS)
        mine = theirs.new_zeros(own[IDS].shape) if own.get(name) is None else own[name]
        parts = mine, torch.full_like(theirs, IGNORED) if is_labels else theirs
        joined[name] = torch.cat([_widened(name, part, width) for part in parts])
    return {name: value for name, value in joined.items() if name not in BOUNDS}


def _widened(name: str, values: torch.Tensor, width: int) -> torch.Tensor:
    """A field with more columns. In a pack they are a document of their own."""
    more = values.new_full((len(values), width - values.shape[1]), IGNORED * name.endswith(LABELS))
    if name == POSITIONS:
        more += torch.arange(more.shape[1], device=more.device)
    return torch.cat([values, more], dim=1)
