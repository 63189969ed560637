"""Planning an epoch, or what is left of it after the world size, a size or a mix has changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.epoch.leftovers import Leftovers, path_to
from pipeline.epoch.legs import Joined, Leg, Run, between
from pipeline.epoch.schedule import Chain, Schedule, bind_ranks, on_rank
from pipeline.epoch.virtual import VirtualRanks
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Slice, Steerable
from pipeline.stage.base import Batching, Split, Stage, cuts_runs
from pipeline.stage.traits import Traits, split_place
from pipeline.util.integers import ENDLESS


def bind(stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...] = ()) -> Chain:
    """A function that plans, for any rank, what is left of an epoch after some legs."""
    updating = Traits.of(stages).updating
    whole = _in_updates(stages, context, ()) if updating else bind_ranks(stages, context)
    if not legs:
        return whole
    plans = whole(context.rank)
    end = final_take(stages, plans)
    if updating:
        rest = _in_updates(stages[:end], context, legs)
    else:
        rest = _Rest(stages[:end], context, legs, plans[:end]).chain()
    if end == len(stages):
        return rest
    left = max(plans[end].size_bound - sum(leg.steps for leg in legs), 0)

    def chain(rank: int) -> list[Plan]:
        before = rest(rank)
        return on_rank(context, rank).bind(stages, [*before, Slice(before[-1], 0, left)])

    return chain


def schedule_of(stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...] = ()) -> Schedule:
    """The schedule of an epoch, or of what is left of it after some legs."""
    return Schedule(stages, context, bind(stages, context, legs))


def _in_updates(stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...]) -> Chain:
    """A rank's chain begins with the plans of the first virtual rank that it reads."""
    place = next(place for place, stage in enumerate(stages) if stage._makes_updates)
    virtual = VirtualRanks(stages[:place], stages[place], context, legs)
    context = context.but(feeding=virtual)
    return lambda rank: on_rank(context, rank).bind(stages, virtual.chain(virtual.read_by(rank)[0]))


def final_take(stages: Sequence[Stage], plans: Sequence[Plan]) -> int:
    """The place of a `Take` that counts the steps of the whole run, or else `len(stages)`."""
    last = max((place for place, plan in enumerate(plans) if plan.order_key), default=0)
    return last if stages[last]._limits else len(stages)


def batch_size(stages: Sequence[Stage]) -> int | None:
    """The size of a batch, if batches are plain runs of rows."""
    batching = Traits.of(stages).batched
    return batching._run_length() if isinstance(batching, Batching) else None


def obstacle(stages: Sequence[Stage], plans: Sequence[Plan]) -> tuple[Stage, str, str] | None:
    """The stage, if any, that keeps a named mix from changing mid-epoch; why; and what works.

    A mix can change only if the steps so far are its first rows.
    """
    for stage, plan in zip(stages[1 : final_take(stages, plans)], plans[1:], strict=False):
        if isinstance(stage, Split):
            if not stage.even:
                return stage, "its ranks do not keep step", "Use even=True"
            if not stage._in_step:
                instead = "Use level='sample', or split each source of the mix"
                return stage, "each rank is in another part of the mix", instead
        elif plan.order_key and not (cuts_runs(stage) or stage._makes_updates):
            instead = f"Put {type(stage).__name__} into each source, before Mix"
            return stage, "it chooses or orders the rows of the mix", instead
    return None


def as_planned(schedule: Schedule) -> list[Stage]:
    """A schedule's stages. Virtual ranks may be split at another level than the recipe says."""
    before = schedule.updates.virtual.stages if schedule.updates else ()
    return [*before, *schedule.stages[len(before) :]]


def leg_of(schedule: Schedule, steps: int) -> Leg:
    """The leg that some steps of a schedule make."""
    stages, plans = as_planned(schedule), schedule.chain(schedule.context.rank)
    if updates := schedule.updates:
        taken = updates.ramp.items_in(steps) - updates.ramp.items_in(0)
        leg = Leg(updates.virtual.count, updates.virtual.pack_length, steps, taken=taken)
        rows = taken * (batch_size(updates.virtual.stages) or 1)
    else:
        leg = Leg(schedule.context.world_size, batch_size(stages), steps)
        rows = steps * (leg.batch_size or 1)
    if not isinstance(plans[0], Steerable) or obstacle(stages, plans):
        return leg
    split = next((stage for stage in stages if isinstance(stage, Split)), None)
    return leg._replace(mixed=plans[0].progress(rows * _turns(split, leg)))


def _turns(split: Split | None, leg: Leg) -> int:
    """How many ranks took items of one stream in each step."""
    return 1 if split is None or split.split_batches else leg.world_size


class _Rest:
    """Chooses how to plan what is left of an epoch, by where the recipe's split stands."""

    def __init__(
        self, stages: Sequence[Stage], context: Context, legs: tuple[Leg, ...], plans: list[Plan]
    ) -> None:
        self.stages, self.context, self.legs, self.plans = stages, context, legs, plans
        self.place = split_place(stages)
        self.split: Any = stages[self.place] if self.place < len(stages) else None
        self.ordering = [place for place, plan in enumerate(plans) if plan.order_key]
        self.size = batch_size(stages)
        # The place of a Batch that cuts plain runs. Place 0, the source's, means none.
        self.batch = max(n for n, s in enumerate(stages) if not n or cuts_runs(s))

    def chain(self) -> Chain:
        stages, split = self.stages, self.split
        if not getattr(Traits.of(stages).split, "even", True):
            raise self.refusal(split, "its ranks do not keep step", "Use even=True")
        if self.legs[-1].mixed is not None:  # a named mix knows where each of its sources is
            return bind_ranks(stages, self.context.but(legs=self.legs))
        if split is not None and not isinstance(split, Split):
            if isinstance(self.plans[0], Steerable) and (found := obstacle(stages, self.plans)):
                raise self.refusal(*found)
            instead = "Name the sources, as in Mix({'a': ...}), or split after mixing"
            raise self.refusal(split, "its sources are split one by one", instead)
        endless = Traits.of(stages).endless
        repeat = max(n for n, stage in enumerate(stages) if not n or stage is endless)
        resized = any(leg.batch_size != self.size for leg in self.legs)
        if repeat > self.place or (split is None and resized and 0 < self.batch < repeat):
            return self.repeated(repeat)
        return self.skipped() if split is None or split._in_step else self.dealt()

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
        regrouped = any(self.batch < place < self.place for place in self.ordering)
        in_rows = bool(self.batch) and not regrouped
        consumed = sum(self.items(leg, in_rows) * _turns(self.split, leg) for leg in self.legs)
        common = self.plans[: min(self.batch, self.place) if in_rows else self.place]
        common[-1] = Slice(common[-1], consumed)
        return lambda rank: on_rank(self.context, rank).bind(self.stages, common)

    def dealt(self) -> Chain:
        """Each rank has consumed a prefix of its own order: join their tails, and split those."""
        self.require_no_counting(self.stages[self.place :])
        in_rows = self.batch > self.place and self.batch == self.ordering[-1]
        head = self.stages[: self.batch] if in_rows else self.stages
        first = bind_ranks(head, self.context.but(world_size=self.legs[0].world_size, peer=True))
        origins = [first(rank)[-1] for rank in range(self.legs[0].world_size)]
        later = [*(leg.world_size for leg in self.legs[1:]), self.context.world_size]
        runs = [[Run(rank, 0, plan.size)] for rank, plan in enumerate(origins)]
        for leg, world_size in zip(self.legs, later, strict=True):
            taken = self.items(leg, in_rows)
            tails = [run for own in runs for run in between(own, taken, ENDLESS)]
            joined = Joined(tails, origins.__getitem__, origins[0])
            contexts = (self.context.but(rank=r, world_size=world_size) for r in range(world_size))
            plans = [self.split._divide(joined, context) for context in contexts]
            runs = [between(tails, *plan.bounds) for plan in plans]
        done = first(0)[:-1]
        return lambda rank: on_rank(self.context, rank).bind(self.stages, [*done, plans[rank]])

    def repeated(self, repeat: int) -> Chain:
        """Each rank repeats its own part: see `leftovers.py`."""
        self.require_no_counting(self.stages[self.place : repeat])
        for place in range(repeat + 1, len(self.stages)):
            if not path_to(self.plans[place - 1], self.plans[place]):
                stage = self.stages[place]
                why = "it has taken rows from here and there in each rank's endless stream"
                raise self.refusal(stage, why, f"Put {type(stage).__name__} before Repeat")
        reordered = not path_to(self.plans[self.batch - 1], self.plans[repeat - 1])
        for leg in self.legs if 0 < self.batch < repeat and reordered else ():
            self.items(leg, in_rows=False)
        return Leftovers(self.stages, repeat, self.plans, self.context).chain(self.legs)

    def require_no_counting(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage._counts_per_rank:
                raise self.refusal(
                    stage,
                    "after the split it counts per rank",
                    f"Put {type(stage).__name__} before {type(self.split).__name__}",
                )

    def items(self, leg: Leg, in_rows: bool) -> int:
        """How many batches a leg took of each rank's stream, or `in_rows` how many rows."""
        if in_rows:
            return leg.steps_of(0) * (leg.batch_size or 1)
        if leg.batch_size != self.size:
            raise self.refusal(
                self.stages[self.batch],
                f"the rest of the epoch is already in batches of {leg.batch_size}",
                "Keep the size, or put Batch after the stages that order or split rows",
            )
        return leg.steps_of(0)

    def refusal(self, stage: Stage, why: str, instead: str) -> ValueError:
        then, now = self.legs[-1].world_size, self.context.world_size
        if then == now:
            return ValueError(
                f"The batch size cannot change mid-epoch, because of {stage}: {why}. {instead}."
            )
        return ValueError(
            f"A state from {then} ranks cannot go on mid-epoch on {now}, because of {stage}: "
            f"{why}. {instead}, or resume on {then} ranks until the epoch ends."
        )
