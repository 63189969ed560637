"""What is known about a chain of stages as soon as it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from pipeline.planning import nodes
from pipeline.util.memo import Record

Cause: TypeAlias = Any
"""The stage that gave a stream some trait, or None if the stream does not have it."""


@dataclasses.dataclass(frozen=True)
class Traits(Record):
    """What a stream has become by some point in a recipe. A refusal names the stage in a field."""

    # What the items are.
    batched: Cause = None  # the stage that makes batches, or a mix of batches
    alternating: Cause = None  # that mix, whose sources take turns to give whole batches
    updating: Cause = None  # the stage that makes updates, each a list of micro-batches
    collated: Cause = None
    tokenizing: Cause = None
    enlarging: Cause = None  # a stage that adds values from a table, which no source's size shows
    labelled: Cause = None  # the `Tokenize` that gives labels, on completions or on turns
    packed: Cause = None  # the stage that puts several documents in one row of the model's input
    token_run: int | None = None  # the length of its packs, if they are plain runs of tokens
    failing: Cause = None  # the `Map` whose failed rows are still in the stream

    # Which rows come, and in what order.
    split: Cause = None
    endless: Cause = None
    steady: Cause = None  # a `Repeat` whose passes all hold the same rows of a source, each once
    named: tuple[Cause, ...] = ()  # the mixes whose sources have names
    phased: Cause = None  # one whose shares change along the way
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
    lazy: Cause = None  # a source that counts its files only as they are read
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
            own: tuple[nodes.Node, ...] = stage._nodes
            traits._require_place(stage, own)
            before, traits = traits, stage._traits(traits)
            is_source = isinstance(own[0], nodes.Source)
            if before.steady and traits.multiplied is not before.multiplied:
                traits = traits.but(steady=None)
            if not is_source or traits.reordered:
                traits = traits.but(changed=traits.changed or stage)
            if not is_source and not all(node.is_rowwise for node in own):
                traits = traits.but(reordered=traits.reordered or stage)
        return traits

    def _require_place(self, stage: Any, own: Sequence[nodes.Node]) -> None:
        """Raise if a stage with these nodes cannot take this stream's items."""
        if self.collated and not all(node.takes_collated for node in own):
            stage._refuse(self.collated, "only Map and Take can", "before")
        if not (self.updating or self.alternating) or all(map(_stays_in_place, own)):
            return
        makes_updates = isinstance(own[-1], nodes.Gather)
        if self.updating and makes_updates:
            raise ValueError(f"{stage} cannot follow {self.updating}. Remove one.")
        if self.updating:
            stage._refuse(self.updating, "updates would depend on the ranks", "before")
        if not makes_updates:
            raise ValueError(
                f"{stage} cannot follow {self.alternating}, which mixes batches. Put "
                f"{type(stage).__name__} into each of its sources."
            )

    @classmethod
    def joined(cls, each: Sequence[Traits]) -> Traits:
        """Every trait that any of several streams has."""
        fields = {}
        for field in dataclasses.fields(cls):
            values = [getattr(traits, field.name) for traits in each]
            several = field.default == ()
            fields[field.name] = sum(values, ()) if several else next(filter(None, values), None)
        return cls().but(**fields)

    def require_counted_files(self, asker: object) -> None:
        """Raise if something that goes through all of the source's files has a lazy source."""
        if self.lazy:
            raise ValueError(
                f"{asker} needs the count of every file. Leave lazy out of {self.lazy}."
            )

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
        remedy = self.remedy(f"Put {name} before {other}")
        return self.but(waits=f"{name} needs the count of {other}.{remedy}")

    def remedy(self, advice: str) -> str:
        """Some advice to reorder rows before the counted stage, unless that stage would refuse."""
        try:
            if self.counted:
                self.counted._traits(Traits(changed=advice, reordered=advice))
        except ValueError:
            return ""
        return f" {advice} to start at once."


def _stays_in_place(node: nodes.Node) -> bool:
    return node.is_rowwise or (isinstance(node, nodes.Slice) and node.is_limit)
