"""Dividing what is left of an epoch among another number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.epoch.schedule import Chain, bind_ranks, on_rank, split_place
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Junction, Slice
from pipeline.stage.base import Batching, Split, Stage
from pipeline.util.integers import ENDLESS, Ints, find, offsets


class Leg(NamedTuple):
    """Steps of an epoch that were taken on one topology."""

    world_size: int
    batch_size: int | None  # None unless batches are plain runs of rows
    steps: int


def bind(stages: Sequence[Stage], context: Context, legs: Sequence[Leg] = ()) -> Chain:
    """A function that plans, for any rank, what is left of an epoch after some legs."""
    whole = bind_ranks(stages, context)
    return _Rest(stages, context, legs, whole(0)).chain() if legs else whole


class _Rest:
    def __init__(
        self, stages: Sequence[Stage], context: Context, legs: Sequence[Leg], plans: list[Plan]
    ) -> None:
        self.stages, self.context, self.legs = stages, context, legs
        self.place = split_place(stages)
        self.order_keys = [plan.order_key for plan in plans]
        self.ordering = [place for place, plan in enumerate(plans) if plan.order_key]
        # The place and size of a Batch that cuts plain runs. Place 0, the source's, means none.
        self.batch, self.size = 0, None
        for place, stage in enumerate(stages):
            if isinstance(stage, Batching) and stage._run_length():
                self.batch, self.size = place, stage._run_length()
        split = stages[self.place]
        if not isinstance(split, Split):
            raise self.refusal(split, "its sources are split one by one", "Split after mixing")
        if not split.even:
            raise self.refusal(split, "its ranks do not keep step", "Use even=True")
        self.split = split

    def chain(self) -> Chain:
        in_step = self.split.level == "sample" or self.split.split_batches
        return self.skipped() if in_step else self.dealt()

    def skipped(self) -> Chain:
        """The ranks have consumed a prefix of the common order: skip it, and split as usual."""
        for place in self.ordering:
            if place > self.place and place != self.batch:
                stage = self.stages[place]
                raise self.refusal(
                    stage,
                    "it follows the split, so each rank has an order of its own",
                    f"Put {type(stage).__name__} before {type(self.split).__name__}",
                )
        between = any(self.batch < place < self.place for place in self.ordering)
        in_rows = bool(self.batch) and not between
        consumed = sum(
            self.items(leg, in_rows) * (1 if self.split.split_batches else leg.world_size)
            for leg in self.legs
        )
        common = self.context.bind(
            self.stages[: min(self.batch, self.place) if in_rows else self.place]
        )
        common[-1] = Slice(common[-1], consumed)
        common[-1].order_key = self.order_keys[len(common) - 1]
        return lambda rank: on_rank(self.context, rank).bind(self.stages, common)

    def dealt(self) -> Chain:
        """Each rank has consumed a prefix of its own order: join their tails, and split those."""
        for stage in self.stages[self.place :]:
            if stage._counts_per_rank:
                raise self.refusal(
                    stage,
                    "after the split it counts per rank",
                    f"Put {type(stage).__name__} before {type(self.split).__name__}, with "
                    "level='sample' if the stream is endless",
                )
        in_rows = self.batch > self.place and self.batch == self.ordering[-1]
        head = self.stages[: self.batch] if in_rows else self.stages
        first = bind_ranks(head, self.context.but(world_size=self.legs[0].world_size, peer=True))
        plans: list[Any] = [first(rank)[-1] for rank in range(self.legs[0].world_size)]
        later = [*(leg.world_size for leg in self.legs[1:]), self.context.world_size]
        runs = [[(rank, 0, plan.size)] for rank, plan in enumerate(plans)]
        origins = plans
        for leg, world_size in zip(self.legs, later, strict=True):
            taken = self.items(leg, in_rows)
            tails = _Joined(origins, [run for own in runs for run in _cut(own, taken, ENDLESS)])
            contexts = (self.context.but(rank=r, world_size=world_size) for r in range(world_size))
            plans = [self.split._divide(tails, context) for context in contexts]
            runs = [_cut(tails.runs, *plan.bounds) for plan in plans]
        done = first(0)[:-1]
        plans[0].order_key = self.order_keys[len(done)]
        return lambda rank: on_rank(self.context, rank).bind(self.stages, [*done, plans[rank]])

    def items(self, leg: Leg, in_rows: bool) -> int:
        """How much a leg consumed of one stream."""
        if in_rows:
            return leg.steps * (leg.batch_size or 1)
        if leg.batch_size != self.size:
            raise self.refusal(
                self.stages[self.batch],
                f"the rest of the epoch is already in batches of {leg.batch_size}",
                f"Keep the size, or put Batch last, after {type(self.split).__name__}",
            )
        return leg.steps

    def refusal(self, stage: Stage, why: str, instead: str) -> ValueError:
        return ValueError(
            f"A state from {self.legs[-1].world_size} ranks cannot go on mid-epoch on "
            f"{self.context.world_size}, because of {stage}: {why}. {instead}, or resume on "
            f"{self.legs[-1].world_size} ranks until the epoch ends."
        )


_Run = tuple[int, int, int]  # a rank of the first leg, and the items from and to of its plan


def _cut(runs: list[_Run], start: int, stop: int) -> list[_Run]:
    """The part of some runs, laid end to end, that lies between two places.

    >>> _cut([(0, 5, 8), (1, 0, 4)], 2, 5)
    [(0, 7, 8), (1, 0, 2)]
    """
    part, at = [], 0
    for rank, first, last in runs:
        low, high = max(start - at, 0), min(stop - at, last - first)
        part += [(rank, first + low, first + high)] * (low < high)
        at += last - first
    return part


class _Joined(Junction):
    """Runs of the first leg's plans, end to end. However many legs follow, it stays this flat."""

    def __init__(self, plans: Sequence[Plan], runs: list[_Run]) -> None:
        self._plans, self.runs = plans, runs
        self._ranks, self._starts, stops = np.array(runs, np.int64).reshape(-1, 3).T
        self._bounds = offsets(stops - self._starts)
        super().__init__(int(self._bounds[-1]), plans[0].layout)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        run, within = find(self._bounds, items)
        return self._ranks[run], self._starts[run] + within

    def branch(self, number: int) -> Plan:
        return self._plans[number]
