"""Noticing that accelerate, or a `Trainer` through it, has got a recipe without the bridge.

Nothing here imports accelerate, or changes it.
"""

from __future__ import annotations

import sys
from typing import Any

_ADVICE = (
    "Use pipeline.bridges.accelerate.prepare_loader(accelerator, Loader(recipe)), or the Trainer "
    "of pipeline.bridges.transformers."
)


def require_no_second_split(dataset: Any) -> None:
    """Raise if one of accelerate's loaders is dealing out a dataset that is split already."""
    state = sys.modules.get("accelerate.state")
    for loader in state.GradientState().dataloader_references if state else ():
        given = getattr(loader, "dataset", None)  # which may be within a shard of accelerate's
        if dataset is given or dataset is getattr(given, "dataset", None):
            raise ValueError(
                "The recipe is split among the ranks, and accelerate would split each part again, "
                f"and lose rows. {_ADVICE}"
            )


class NotForPrepare:
    """What `accelerator.prepare` would hand back as it is, in silence.

    All that it does with an unknown object is to ask for its class, so that is where it is refused.
    """

    _is_bridged = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe(1).f_globals.get("__name__")
        if asker == "accelerate.accelerator" and not self._is_bridged:
            raise TypeError(
                "accelerator.prepare does nothing for a Loader, so gather_for_metrics would count "
                f"its filler. {_ADVICE}"
            )
        return type(self)
