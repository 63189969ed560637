"""What is known about a chain of stages as soon as it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.stage.base import Split, Stage


@dataclasses.dataclass(frozen=True)
class Traits:
    """Each field holds the stage that gave the stream this trait, if one has."""

    split: Split | None = None
    batched: Stage | None = None
    collated: Stage | None = None
    flattened: Stage | None = None  # puts all of a batch's tokens in one row
    labelled: Stage | None = None  # joins prompts and answers
    packed: Stage | None = None
    tokenizing: Stage | None = None
    uncountable: Stage | None = None  # a census cannot see past it
    endless: Stage | None = None
    multiplied: Stage | None = None  # a source row may be in several rows
    shuffled: Stage | None = None
    reshuffled: Stage | None = None  # a shuffle that changes with the epoch
    implicit_reshuffle: Stage | None = None  # one that does so without having been told to
    random: tuple[Stage, ...] = ()  # maps that change with the epoch
    python: Stage | None = None  # runs a user's code, so it stays on the calling thread
    sequential: Stage | None = None  # a source that is a user's code

    @classmethod
    def of(cls, stages: Iterable[Stage]) -> Traits:
        """The traits after these stages. Raises if they cannot stand in this order."""
        traits = cls()
        for stage in stages:
            if traits.collated and not stage._follows_collate:
                stage._refuse(traits.collated, "only Map and Take can", "before")
            traits = stage._traits(traits)
        return traits

    def but(self, **changes: Any) -> Traits:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)
