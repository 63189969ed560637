"""The global random generators, which a user's code may draw from."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np


class RandomState:
    """The generators of `random`, numpy and torch as they are now. A `with` block restores them.

    With `device`, it also holds that of torch's current accelerator.
    """

    def __init__(self, device: bool = False) -> None:
        self._setters: list[tuple[Any, Any]] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),  # noqa: NPY002
        ]
        if torch := sys.modules.get("torch"):
            on_device = device and torch.accelerator.is_available()
            for owner in [torch, *([torch.get_device_module()] if on_device else [])]:
                self._setters.append((owner.set_rng_state, owner.get_rng_state()))

    def restore(self) -> None:
        """Set the generators back to this state."""
        for set_state, state in self._setters:
            set_state(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()
