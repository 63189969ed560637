"""What is left of an epoch after some legs, dealt to the ranks that there are now.

There is one rule: go as far upstream as some node can say what remains of it, and deal that anew.
Take ten rows, of which two ranks have had two each, and let three ranks go on.

- If they took turns, they had rows 0 to 3. What remains is a slice from row 4 on, before the split.
- If each had a run, they had rows 0, 1, 5 and 6. What remains is the tail of each rank's stream:
  rows 2, 3, 4, 7, 8 and 9. Those are joined, and cut into three runs.

The second way needs to know nothing about the stages, so it serves any recipe. A named mix and an
endless `Repeat` can say more: the place of each source, and what remains of each pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from pipeline.epoch.leftovers import Leftovers, path_to
from pipeline.epoch.legs import Joined, Leg, Run, Turns, between
from pipeline.epoch.schedule import Chain, bind_ranks, on_rank
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, count_rows
from pipeline.planning.plans import Slice
from pipeline.planning.shape import Shape
from pipeline.planning.shares import EqualRun, EveryNth
from pipeline.planning.spread import Spread
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS


def remainder(shape: Shape, context: Context, legs: tuple[Leg, ...]) -> Chain:
    """A function that plans, for any rank, what some legs have left of a recipe's items."""
    if not legs:
        return bind_ranks(shape.stages, context)
    return _Remainder(shape, context, legs).chain()


def turns_in(shape: Shape, leg: Leg) -> int:
    """How many ranks took items of one stream in each step of a leg."""
    split = shape.first(nodes.Split)
    return leg.world_size if split and split.deals != "parts of batches" else 1


class _Remainder:
    """The ways to plan it, and the choice among them."""

    def __init__(self, shape: Shape, context: Context, legs: tuple[Leg, ...]) -> None:
        self._shape, self._stages = shape, shape.stages
        self._context, self._legs = context, legs
        self._batch = shape.runs_place
        self._is_endless = bool(Traits.of(shape.stages).endless)

    def chain(self) -> Chain:
        if not self._shape.is_even:
            raise self._refusal(
                self._shape.split_place, "its ranks do not keep step", "Use even=True"
            )
        if cut := [number for number, leg in enumerate(self._legs) if leg.spread_to]:
            return self._of_streams(cut[-1])  # no other way knows of batches that were cut
        if self._legs[-1].mixed is not None:  # a named mix knows where each of its sources is
            return bind_ranks(self._stages, self._context.but(legs=self._legs))
        plans = bind_ranks(self._stages, self._context)(self._context.rank)
        if repeat := self._own_repeat(plans):
            return self._of_passes(repeat, plans)
        if self._took_a_prefix():
            return self._before_split(plans)
        self._require_whole_items(plans[-1])
        return self._of_endless_streams() if self._is_endless else self._of_streams(0)

    # What remains before the split.

    def _took_a_prefix(self) -> bool:
        """Whether the ranks together have had the first items of the stream that they share."""
        shape, split = self._shape, self._shape.first(nodes.Split)
        if split is None:
            return shape.split is None
        return split.is_in_step and shape.keeps_positions(shape.split_place + 1, len(self._stages))

    def _before_split(self, plans: list[Plan]) -> Chain:
        """Skip that prefix, and split as usual."""
        end = self._shape.split_place
        in_rows = bool(self._batch) and self._shape.keeps_positions(self._batch, end)
        taken = sum(self._taken(leg, in_rows) * turns_in(self._shape, leg) for leg in self._legs)
        common = plans[: min(self._batch, end) if in_rows else end]
        common[-1] = Slice(common[-1], taken)
        return lambda rank: on_rank(self._context, rank).bind(self._stages, common)

    # What remains of each pass.

    def _own_repeat(self, plans: list[Plan]) -> int | None:
        """The place of an endless `Repeat` that ranks, or sizes of batch, go through apart."""
        repeats = self._shape.find(nodes.Repeat) if self._is_endless else ()
        place = max((place for place, node in repeats if node.times == ENDLESS), default=0)
        if not place or path_to(plans[place], plans[-1]) is None:
            return None
        if self._shape.split:
            return place if place > self._shape.split_place else None
        is_resized = any(leg.batch_size != self._shape.batch_size for leg in self._legs)
        return place if is_resized and 0 < self._batch < place else None

    def _of_passes(self, repeat: int, plans: list[Plan]) -> Chain:
        """Each pass that a rank has begun is dealt anew: see `leftovers.py`."""
        if 0 < self._batch < repeat and not path_to(plans[self._batch - 1], plans[repeat - 1]):
            for leg in self._legs:
                self._require_same_batch_size(leg)
        return Leftovers(self._stages, repeat, plans, self._context).chain(self._legs)

    # What remains of each rank's own stream.

    @property
    def _ends_in_runs(self) -> bool:
        """Whether a rank's batches are plain runs of its rows. Then rows are dealt, not batches."""
        return self._shape.split_place < self._batch == self._shape.ordering_places[-1]

    @property
    def _dealt_stages(self) -> Sequence[object]:
        return self._stages[: self._batch] if self._ends_in_runs else self._stages

    def _of_streams(self, start: int) -> Chain:
        """Join the tails of the streams of one of the legs, and cut them into equal runs."""
        first, *later = self._legs[start:]
        then = self._context.but(world_size=first.world_size, rank=0, peer=True)
        shape = Shape(self._shape.with_batch_size(first.batch_size))
        chains = list(map(remainder(shape, then, self._legs[:start]), range(first.world_size)))
        origins = [plans[-1] for plans in chains]
        if first.spread_to:
            origins = [Spread(plan, lambda: first.spread_to) for plan in origins]
        last = len(self._dealt_stages) - 1
        if self._ends_in_runs:
            starts = [count_rows(plan, 0, first.steps_of(0)) for plan in origins]
            origins = [plans[last] for plans in chains]
        else:
            starts = [self._taken(first, in_rows=False)] * len(origins)
        tails = [Run(rank, start, origins[rank].size) for rank, start in enumerate(starts)]
        tails = [run for run in tails if run.start < run.stop]
        for leg in later:
            shares = _equal_runs(tails, origins, leg.world_size)
            taken = self._taken(leg, self._ends_in_runs)
            runs = [between(tails, *share.bounds) for share in shares]
            tails = [run for own in runs for run in between(own, taken, ENDLESS)]
        shares = _equal_runs(tails, origins, self._context.world_size)
        return self._ending_in(chains[0][:last], shares.__getitem__)

    def _of_endless_streams(self) -> Chain:
        """The first leg's streams go on, as virtual ranks do, and take turns in one stream."""
        first, *later = self._legs
        context, stages = self._context, self._dealt_stages
        side_by_side = first.world_size // math.gcd(first.world_size, context.world_size)
        then = context.but(world_size=first.world_size, rank=0, streams=side_by_side)
        common = then.bind(stages[: self._shape.split_place])

        @functools.cache
        def chain(number: int, is_peer: bool) -> list[Plan]:
            return then.but(rank=number, peer=is_peer).bind(stages, common)

        numbers = [n for n in range(first.world_size) if chain(n, True)[-1].count(1)]
        taken = self._taken(first, self._ends_in_runs) * len(numbers)
        taken += sum(self._taken(leg, self._ends_in_runs) * leg.world_size for leg in later)

        def share(rank: int) -> Plan:
            streams = [chain(n, on_rank(context, rank).peer)[-1] for n in numbers or [0]]
            return EveryNth(Slice(Turns(streams), taken), rank, context.world_size)

        return self._ending_in(chain(0, True)[:-1], share)

    def _ending_in(self, before: list[Plan], share: Callable[[int], Plan]) -> Chain:
        return lambda rank: on_rank(self._context, rank).bind(self._stages, [*before, share(rank)])

    # What cannot be dealt anew.

    def _require_whole_items(self, last: Plan) -> None:
        split = self._shape.split
        if split and split.deals == "parts of batches":
            why = "it orders or drops the parts of batches that were cut for those ranks"
            instead = "Put it before the split"
        elif last.layout.kinds:
            why, instead = "it ends a mix of batches early", "Leave it out"
        else:
            return
        raise self._refusal(self._shape.ordering_places[-1], why, instead)

    def _taken(self, leg: Leg, in_rows: bool) -> int:
        """How many batches a leg took of each rank's stream, or `in_rows` how many rows."""
        if in_rows:
            return leg.steps_of(0) * (leg.batch_size or 1)
        self._require_same_batch_size(leg)
        return leg.steps_of(0)

    def _require_same_batch_size(self, leg: Leg) -> None:
        if leg.batch_size != self._shape.batch_size:
            raise self._refusal(
                self._batch,
                f"the rest of the epoch is already in batches of {leg.batch_size}",
                "Keep the size, or put Batch after the stages that order or split rows",
            )

    def _refusal(self, place: int, why: str, instead: str) -> ValueError:
        then, now = self._legs[-1].world_size, self._context.world_size
        cause = f"because of {self._stages[place]}: {why}. {instead}"
        if then == now:
            return ValueError(f"The batch size cannot change mid-epoch, {cause}.")
        return ValueError(
            f"A state from {then} ranks cannot go on mid-epoch on {now}, {cause}, or resume on "
            f"{then} ranks until the epoch ends."
        )


def _equal_runs(tails: Sequence[Run], origins: Sequence[Plan], ranks: int) -> list[EqualRun]:
    joined = Joined(tails, origins.__getitem__, origins[0])
    return [EqualRun(joined, rank, ranks) for rank in range(ranks)]
