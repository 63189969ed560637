"""What is known about a chain of stages as soon as it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from pipeline.util.memo import Record

Cause: TypeAlias = Any
"""The stage that gave a stream some trait, or None if the stream does not have it."""


@dataclasses.dataclass(frozen=True)
class Traits(Record):
    """What a stream has become by some point in a recipe. A refusal names the stage in a field."""

    # What the items are.
    batched: Cause = None  # the stage that makes batches, or a mix of batches
    collated: Cause = None
    tokenizing: Cause = None
    labelled: Cause = None  # the `Tokenize` that gives labels, on completions or on turns
    packed: Cause = None  # the stage that puts several documents in one row of the model's input
    failing: Cause = None  # the `Map` whose failed rows are still in the stream

    # Which rows come, and in what order.
    split: Cause = None
    endless: Cause = None
    steady: Cause = None  # a `Repeat` whose passes all hold the same rows of a source, each once
    named: tuple[Cause, ...] = ()  # the mixes whose sources have names
    changed: Cause = None  # the first stage after which rows are not those of one plain source
    multiplied: Cause = None  # a stage after which one source row may be in several rows
    reordered: Cause = None  # the first stage after which rows are not in their files' order
    shuffled: Cause = None
    fixed: Cause = None  # the last shuffle, if it has one order for all epochs
    per_rank: Cause = None  # a `Take` or `Skip` after the split, which counts on each rank
    continuous: Cause = None  # what makes an epoch a stretch of one long run, and not a pass
    reshuffled: tuple[Cause, ...] = ()  # the stages whose order changes with the epoch
    random: tuple[Cause, ...] = ()  # the maps whose results change with the epoch

    # Where a user's code may run.
    python: Cause = None  # the last stage that runs any, so that workers may pay off
    by_row: Cause = None  # one whose code is slow enough to be given few rows at a time
    serial: Cause = None  # one whose code has to stay on the calling thread
    sequential: Cause = None  # a source that has to be read on the calling thread
    in_bulk: Cause = None  # one that sees several rows at once, the same ones with any workers

    # What has to be counted.
    uncountable: Cause = None  # the stage, such as `Pack`, after which rows match no source rows
    uneven: Cause = None  # a stage after which two passes may differ in their number of items
    counted: Cause = None  # the last stage whose census decides the stream's length
    quota: Cause = None  # a mix that states its length, although its sources are counted
    runs_of: Cause = None  # a shard-level split, which needs the length of a counted stream
    waits: str | None = None  # why a whole census has to come before the first step

    @classmethod
    def of(cls, stages: Iterable[Any]) -> Traits:
        """The traits after these stages. Raises if they cannot stand in this order."""
        traits = cls()
        for stage in stages:
            if traits.collated and not stage._follows_collate:
                stage._refuse(traits.collated, "only Map and Take can", "before")
            in_place = stage._is_rowwise or stage._limits
            if traits.updating and not in_place:
                if stage._makes_updates:
                    raise ValueError(f"{stage} cannot follow {traits.updating}. Remove one.")
                stage._refuse(traits.updating, "updates would depend on the ranks", "before")
            if traits.alternating and not (in_place or stage._makes_updates):
                raise ValueError(
                    f"{stage} cannot follow {traits.alternating}, which mixes batches. Put "
                    f"{type(stage).__name__} into each of its sources."
                )
            before, traits = traits, stage._traits(traits)
            if before.steady and traits.multiplied is not before.multiplied:
                traits = traits.but(steady=None)
            if not stage._is_source or traits.reordered:
                traits = traits.but(changed=traits.changed or stage)
            if not (stage._is_source or stage._is_rowwise):
                traits = traits.but(reordered=traits.reordered or stage)
        return traits

    @classmethod
    def joined(cls, each: Sequence[Traits]) -> Traits:
        """Every trait that any of several streams has."""
        fields = {}
        for field in dataclasses.fields(cls):
            values = [getattr(traits, field.name) for traits in each]
            several = field.default == ()
            fields[field.name] = sum(values, ()) if several else next(filter(None, values), None)
        return cls().but(**fields)

    @property
    def alternating(self) -> Cause:
        """The mix whose sources take turns to give whole batches."""
        return self.batched if self.batched and self.batched._is_source else None

    @property
    def updating(self) -> Cause:
        """The stage that makes updates, each a list of micro-batches."""
        return self.batched if self.batched and self.batched._makes_updates else None

    @property
    def phased(self) -> Cause:
        """A mix whose shares change along the way."""
        return next((mix for mix in self.named if mix._later), None)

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


def split_place(stages: Sequence[Any]) -> int:
    """The number of leading stages that all ranks have in common."""
    places = range(len(stages))
    return next((place for place in places if Traits.of(stages[: place + 1]).split), len(stages))
