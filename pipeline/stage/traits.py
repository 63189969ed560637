"""What is known about a chain of stages as soon as it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

from pipeline.util.memo import Record

Cause: TypeAlias = Any
"""The stage that gave a stream some trait, or None if the stream does not have it."""


@dataclasses.dataclass(frozen=True)
class Traits(Record):
    """What a stream has become by some point in a recipe."""

    split: Cause = None
    batched: Cause = None
    collated: Cause = None
    flattened: Cause = None  # puts all of a batch's tokens in one row
    tokenizing: Cause = None
    labelled: Cause = None  # joins prompts and answers
    packed: Cause = None
    uncountable: Cause = None  # a census cannot see past it
    endless: Cause = None
    named: Cause = None  # a mix whose rows say which source they are from
    phased: Cause = None  # a mix whose shares change along the way
    alternating: Cause = None  # a mix of batches
    multiplied: Cause = None  # a source row may be in several rows
    reordered: Cause = None  # rows no longer stand where they do in their files
    shuffled: Cause = None
    reshuffled: Cause = None  # a shuffle that changes with the epoch
    implicit_reshuffle: Cause = None  # one that does so without having been told to
    random: tuple[Cause, ...] = ()  # maps that change with the epoch

    python: Cause = None  # runs a user's code, so workers may pay off
    by_row: Cause = None  # code that is slow enough to be given few rows at a time
    serial: Cause = None  # code that has to stay on the calling thread
    sequential: Cause = None  # a source that is such code
    in_bulk: Cause = None  # code that sees several rows, which must not depend on the workers
    failing: Cause = None  # leaves rows on which its function has failed

    uneven: Cause = None  # the number of items may differ from one pass to the next
    counted: Cause = None  # has a census, and the stream's items depend on it
    quota: Cause = None  # states the stream's length although it is counted
    runs_of: Cause = None  # a split that needs that length, if there are several ranks
    waits: str | None = None  # why a whole census has to come before the first step

    @classmethod
    def of(cls, stages: Iterable[Any]) -> Traits:
        """The traits after these stages. Raises if they cannot stand in this order."""
        traits = cls()
        for stage in stages:
            if traits.collated and not stage._follows_collate:
                stage._refuse(traits.collated, "only Map and Take can", "before")
            if traits.alternating and not (stage._is_rowwise or stage._limits):
                raise ValueError(
                    f"{stage} cannot follow {traits.alternating}, which mixes batches. Put "
                    f"{type(stage).__name__} into each of its sources."
                )
            traits = stage._traits(traits)
            if not (stage._is_source or stage._is_rowwise):
                traits = traits.but(reordered=traits.reordered or stage)
        return traits

    def running(self, stage: Any, thread_safe: bool = False, by_row: bool = True) -> Traits:
        """The traits after a stage that runs a user's code."""
        return self.but(
            python=stage,
            by_row=stage if by_row else self.by_row,
            serial=self.serial if thread_safe or self.collated else stage,
        )

    def needing_length(self, stage: Any) -> Traits:
        """The traits after a stage that cannot begin without the length of this stream."""
        if not self.counted or self.waits:
            return self
        name, other = type(stage).__name__, type(self.counted).__name__
        return self.but(waits=f"{name} needs the count of {other}. Put {name} before {other}")
