"""The node of a stage that weaves several recipes into one stream."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.planning.nodes import Source


class Phase(NamedTuple):
    """A weight for each source, and how long they hold."""

    weights: tuple[float, ...] | None
    until: Any  # a number of rows, "first", "all", "never" or None


@dataclasses.dataclass(frozen=True, eq=False)
class Weave(Source):
    """The items of several chains of stages, in shares that may change from phase to phase."""

    stage: object  # for messages
    sources: Sequence[tuple[Any, ...]]  # the stages of each
    names: list[str]  # none if the sources have no names
    phases: tuple[Phase, ...]
    seed: int
    is_reshuffled: bool  # whether a later stage gives its items a new order in each epoch

    def __str__(self) -> str:
        return str(self.stage)

    @property
    def gives_each_once(self) -> bool:
        """Whether every item of every source comes once."""
        weights, until = self.phases[0]
        return weights is None and until in (None, "first", "all")

    @property
    def holds_shares(self) -> bool:
        """Whether any run of neighbouring items holds the shares to within a few items."""
        weights, until = self.phases[0]
        return bool(self.names and weights) and until not in ("first", "all")

    @property
    def has_phases(self) -> bool:
        """Whether the shares change along the way."""
        return len(self.phases) > 1

    def name_of(self, number: int) -> str:
        """How a message names a source."""
        return repr(self.names[number]) if self.names else str(number)

    def by_name(self, weights: Sequence[float] | None) -> dict[str, float]:
        """Those of some weights that are not 0."""
        pairs = zip(self.names, weights or (), strict=False)
        return {name: weight for name, weight in pairs if weight}

    def has_share(self, name: str, steered: Mapping[str, float] | None) -> bool:
        """Whether a source has one, now or later. Steered weights last until a phase begins."""
        if steered and name in steered:
            return True
        if steered and not self.has_phases:
            return False
        return any(name in self.by_name(phase.weights) for phase in self.phases)


def checked_weights(given: Any, names: Sequence[str], count: int) -> tuple[float, ...]:
    """A weight for each of `count` sources, from a user's list, or a dict if they have names."""
    if isinstance(given, Mapping) != bool(names):
        raise TypeError("Mix takes its pipelines and its weights both as lists, or as dicts.")
    if names:
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"Mix has a weight for {unknown[0]!r}, but its sources are {names}.")
        given = [given.get(name, 0) for name in names]
    weights = tuple(map(float, given))
    are_usable = any(weights) and all(0 <= weight < math.inf for weight in weights)
    if len(weights) != count or not are_usable:
        raise ValueError(
            f"Mix needs a weight of 0 or more for each of its {count} pipelines, "
            f"and not all 0, but got {list(weights)}."
        )
    return weights
