"""Going on with an endless stream in which each rank repeats a part of its own.

When a leg ends, each rank is somewhere in some pass. For every pass that any rank has begun, what
all ranks have left of it is joined and divided anew. Later passes are split as usual.

What is left is named as early in the recipe as it can be: in documents, not in the packs that they
would become. So nothing is counted that was not consumed.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.census.counted import Children
from pipeline.epoch.legs import Joined, Leg, Run, between
from pipeline.epoch.schedule import Chain, on_rank
from pipeline.planning.context import Context
from pipeline.planning.passes import Passes, pass_context, salted
from pipeline.planning.plan import Consumed, Partial, Plan, Work
from pipeline.planning.plans import Junction
from pipeline.planning.shape import Shape
from pipeline.planning.short_passes import passes_of
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, PrefixSums, groups, span
from pipeline.util.memo import Recent


class _Left(NamedTuple):
    """What is left of the passes after some legs."""

    runs: Sequence[dict[int, list[Run]]]  # for each rank, its runs in each pass that was begun
    fresh: int  # the number of the first pass that no rank has begun


def path_to(upstream: Plan, plan: Plan) -> list[Plan] | None:
    """The plans from one up to another, if each is made of its upstream's items in their order."""
    path = []
    while plan is not upstream:
        if plan.consumed_upstream(Consumed(0)) is None:
            return None
        path.append(plan)
        plan = plan.upstream
    return path


def _consumed(plan: Plan, depth: int, consumed: Consumed) -> Consumed:
    """How far a reader of a plan has got in the plan that is `depth` plans upstream of it."""
    for _ in range(depth):
        plan, consumed = plan.upstream, plan.consumed_upstream(consumed) or Consumed(0)
    return consumed


def _keeps_rows_whole(upstream: Plan, plan: Plan) -> bool:
    """Whether what is left can be named before a stage. That of `FlatMap` is named after it."""
    return bool(path_to(upstream, plan)) and not isinstance(plan, Children)


class Leftovers:
    """Plans the steps after some legs. `stages[place]` is the `Repeat`; `plans` are any rank's."""

    def __init__(
        self, stages: Sequence[Stage], place: int, plans: Sequence[Plan], context: Context
    ) -> None:
        self._stages, self._place, self._context = tuple(stages), place, context
        self._head = place  # the number of stages whose items make the runs
        while self._head > 1 and _keeps_rows_whole(plans[self._head - 2], plans[self._head - 1]):
            self._head -= 1
        self._depth_before = len(path_to(plans[self._head - 1], plans[place - 1]) or ())
        self._depth_after = len(path_to(plans[place], plans[-1]) or ())
        self._common = min(Shape(stages).split_place, self._head)
        traits = Traits.of(stages[:place])
        self._varies = bool(traits.reshuffled or traits.random)
        self._commons, self._origins = Recent(8), Recent(256)

    def chain(self, legs: tuple[Leg, ...]) -> Chain:
        """A function that plans for any rank of the context's world."""
        context = self._context
        key = (
            "leftovers",
            context.epoch,
            context.passes,
            context.world_size,
            legs,
            context.settings,
        )
        left = context.once(key, lambda: self._after(legs))
        return lambda rank: self._bind(self._stages, on_rank(context, rank), left)

    def _after(self, legs: Sequence[Leg]) -> _Left:
        left = _Left([{}] * legs[0].world_size, 0)
        later = [*(leg.world_size for leg in legs[1:]), self._context.world_size]
        with self._context.activity.waited_for(resuming=True):
            for leg, world_size in zip(legs, later, strict=True):
                left = self._divided(*self._tails(leg, left), world_size)
        return left

    def _tails(self, leg: Leg, left: _Left) -> tuple[dict[int, list[Run]], int]:
        """What all ranks have left of each pass after a leg, and the first pass not begun."""
        stages, ranks = Shape(self._stages).with_batch_size(leg.batch_size), leg.world_size
        reached = []
        for rank in range(ranks):
            context = self._context.but(rank=rank, world_size=ranks, peer=True)
            reached.append(self._reached(self._bind(stages, context, left), leg.steps_of(rank)))
        fresh = max(left.fresh, *(number + 1 for number, _ in reached))
        tails: dict[int, list[Run]] = defaultdict(list)
        for rank, (current, (touched, cut)) in enumerate(reached):
            unsplit = range(max(left.fresh, current), fresh)
            for number, runs in (*left.runs[rank].items(), *self._whole(unsplit, ranks, rank)):
                if number == current and cut:
                    (document,) = between(runs, touched - 1, touched)
                    tails[number].append(document._replace(given=cut))
                if number >= current:
                    tails[number] += between(runs, touched * (number == current), ENDLESS)
        return tails, fresh

    def _whole(self, numbers: range, ranks: int, rank: int) -> Iterator[tuple[int, list[Run]]]:
        for number in numbers:
            origin = number if self._varies else 0, ranks, rank
            yield number, [Run(origin, 0, self._origin(origin).size)]

    def _reached(self, plans: list[Plan], steps: int) -> tuple[int, Consumed]:
        """The number of the pass in which some steps end, and how far they get in its runs."""
        passes: Any = plans[self._place]
        items, cut = _consumed(plans[-1], self._depth_after, Consumed(plans[-1].count(steps)))
        if not items:
            return -1, Consumed(0)
        number, plan, within = passes.pass_of(items - 1)
        return number, _consumed(plan, self._depth_before, Consumed(within + 1, cut))

    def _divided(self, tails: dict[int, list[Run]], fresh: int, ranks: int) -> _Left:
        """Equal parts of each pass for the ranks. Partly given rows come first in the earliest."""
        numbers = sorted(number for number in tails if tails[number])
        cut = [run for number in numbers for run in tails[number] if run.given]
        parts: list[dict[int, list[Run]]] = [{} for _ in range(ranks)]
        for number in numbers:
            runs = [run for run in tails[number] if not run.given]
            each, longer = divmod(sum(run.stop - run.start for run in runs), ranks)
            for rank, own in enumerate(parts):
                start, stop = (n * each + min(n, longer) for n in (rank, rank + 1))
                if mine := cut[rank::ranks] + between(runs, start, stop):
                    own[number] = mine
            cut = []
        return _Left(parts, fresh)

    def _bind(self, stages: Sequence[Stage], context: Context, left: _Left) -> list[Plan]:
        head, place = tuple(stages[: self._place]), self._place
        plans = self._pass(context, left.fresh).bind(head, self._shared(left.fresh))
        begun = {}
        for number, runs in left.runs[context.rank].items():
            rest = Joined(runs, self._origin, plans[self._head - 1])
            done = [*plans[: self._head - 1], rest]
            begun[number] = self._pass(context, number).bind(head, done)[-1]
        repeating = context.but(path=(*context.path, place), upstream=head)
        later = passes_of(plans[-1], ENDLESS, repeating, left.fresh)
        return context.bind(stages, [*plans, _Continued(begun, later) if begun else later])

    def _pass(self, context: Context, number: int) -> Context:
        return pass_context(context, self._place, number * self._varies)

    def _shared(self, number: int) -> list[Plan]:
        """The plans before the split for one pass. All ranks' runs share them and their windows."""
        return self._commons(self._bind_common, number * self._varies)

    def _bind_common(self, number: int) -> list[Plan]:
        return self._pass(self._context, number).bind(self._stages[: self._common])

    def _origin(self, origin: tuple[int, int, int]) -> Plan:
        return self._origins(self._bind_origin, origin)

    def _bind_origin(self, origin: tuple[int, int, int]) -> Plan:
        number, ranks, rank = origin
        context = self._pass(self._context, number).but(rank=rank, world_size=ranks, peer=True)
        return context.bind(self._stages[: self._head], self._shared(number))[-1]


class _Continued(Junction):
    """What is left of the passes that were begun, and then all later ones.

    It has an end if the later ones hold nothing for this rank.
    """

    repeats = True

    def __init__(self, begun: dict[int, Plan], later: Passes) -> None:
        self._numbers, self._later = list(begun), later
        self._parts = [*begun.values(), later]
        super().__init__(ENDLESS, self._parts[0].layout)
        self.endless, self._sums = bool(later.count(1)), PrefixSums(self._size_of)

    @property
    def in_first_pass(self) -> int:
        return 0 if self._numbers[0] else self._parts[0].size

    def pass_of(self, item: int) -> tuple[int, Plan, int]:
        part, within = (int(each[0]) for each in self.route(span(item, item + 1)))
        if part == len(self._numbers):
            return self._later.pass_of(within)
        return self._numbers[part], self._parts[part], within

    def count(self, limit: int) -> int:
        return limit if self.endless else self._sums.count(limit)

    def _size_of(self, part: int, limit: int) -> int | None:
        return self._parts[part].count(limit) if part < len(self._parts) else None

    def partly_given(self) -> Sequence[Partial]:
        return self._parts[0].partly_given()

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        return self._sums.find(items)

    def branch(self, number: int) -> Plan:
        return self._parts[number]

    def labelled(self, work: Work, number: int) -> Work:
        begun = number < len(self._numbers)
        return functools.partial(salted, work, self._numbers[number]) if begun else work

    def inputs(self) -> Sequence[Plan]:
        return [self._later]

    def totals(self, key: Any, items: Ints) -> Ints | None:
        if not self.endless or any(part.totals(key, span(0, 1)) is None for part in self._parts):
            return None
        parts: Any = self._parts
        numbers, within = self.route(items)
        passed = parts[: numbers.max(initial=0)]
        ends = [part.totals(key, span(part.size, part.size + 1))[0] for part in passed]
        before = np.cumsum([(0, 0), *ends], axis=0)
        totals: Any = before[numbers]
        for number, at in groups(numbers):
            totals[at] += parts[number].totals(key, within[at])
        return np.asarray(totals)
