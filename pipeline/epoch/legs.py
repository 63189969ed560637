"""The parts of an epoch between changes, and what is left of a rank's items after one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.planning.plan import Partial, Plan, RowFetcher
from pipeline.planning.plans import Junction
from pipeline.util.integers import ENDLESS, Ints, find, groups, offsets, span


class Leg(NamedTuple):
    """Steps of an epoch that were taken with one world size, batch size and mix.

    Where steps are updates, the world size is that of the virtual ranks, and the batch size is the
    length of the packs, if that may change.
    """

    world_size: int
    batch_size: int | None  # None unless batches are plain runs of rows
    steps: Any  # for a source of a mix, it may be a tuple with a number for each rank
    mixed: Any = None  # what a named mix gave: its `Steerable.progress`
    taken: int = 0  # where steps are updates, the items that they took of each virtual rank
    spread_to: int = 0  # if it ended among batches that a `Spread` had cut, that one's steps

    def steps_of(self, rank: int) -> int:
        """The steps that a rank took."""
        return int(self.steps[rank] if isinstance(self.steps, tuple) else self.steps)


class Run(NamedTuple):
    """Neighbouring items of a plan that some rank had before a change. `origin` names the plan."""

    origin: Hashable
    start: int
    stop: int
    given: Partial = ()  # if the run is one row, the part of that row which has been given


def between(runs: Sequence[Run], start: int, stop: int) -> list[Run]:
    """The part of some runs, laid end to end, that lies between two places.

    >>> [run[:3] for run in between([Run("a", 5, 8), Run("b", 0, 4)], 2, 5)]
    [('a', 7, 8), ('b', 0, 2)]
    """
    part, at = [], 0
    for run in runs:
        size = run.stop - run.start
        if at >= stop:
            break
        if start <= at < at + size <= stop:
            part.append(run)
        elif (low := max(start - at, 0)) < (high := min(stop - at, size)):
            part.append(run._replace(start=run.start + low, stop=run.start + high))
        at += size
    return part


class Joined(Junction):
    """Runs end to end. They refer to the first leg's plans, so further legs add no depth.

    `plan_of` gives an origin's plan, and `like` is any plan of the same stages.
    """

    def __init__(self, runs: Sequence[Run], plan_of: Callable[[Any], Plan], like: Plan) -> None:
        self._plan_of, self._like = plan_of, like
        numbers: dict[Hashable, int] = {}
        lines = [(numbers.setdefault(run.origin, len(numbers)), *run[1:3]) for run in runs]
        self._numbers, self._starts, self._stops = np.array(lines, np.int64).reshape(-1, 3).T
        self._origins, self._bounds = list(numbers), offsets(self._stops - self._starts)
        self._before: dict[Any, Ints] = {}  # for each fact, its totals before the first runs
        self._given = [run.given for run in runs if run.given]  # such runs come first
        super().__init__(int(self._bounds[-1]), like.layout)

    def partly_given(self) -> Sequence[Partial]:
        return self._given

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        run, within = find(self._bounds, items)
        return self._numbers[run], self._starts[run] + within

    def branch(self, number: int) -> Plan:
        return self._plan_of(self._origins[number])

    def inputs(self) -> Sequence[Plan]:
        return [self._like]

    def totals(self, key: Any, items: Ints) -> Ints | None:
        if key not in self._before:
            plans = map(self._plan_of, self._origins)
            if not self.size or any(plan.totals(key, span(0, 1)) is None for plan in plans):
                return None
            self._before[key] = np.zeros((1, 2), np.int64)
        run, within = find(self._bounds[:-1], items)
        before = self._before[key]
        if len(before) <= run.max(initial=0):  # only as far as is asked, since runs may be many
            new = slice(len(before) - 1, run.max())
            inside = self._totals_between(key, new, self._stops[new])
            before = self._before[key] = np.concatenate([before, before[-1] + inside.cumsum(0)])
        totals: Ints = before[run]
        run, at = run[within > 0], within > 0
        totals[at] += self._totals_between(key, run, self._starts[run] + within[at])
        return totals

    def _totals_between(self, key: Any, runs: Any, stops: Ints) -> Ints:
        """The totals of some runs, each from its start to a place in its origin."""
        totals = np.zeros((len(stops), 2), np.int64)
        for number, at in groups(self._numbers[runs]):
            edges = np.concatenate([self._starts[runs][at], stops[at]])
            first, last = np.split(np.asarray(self.branch(number).totals(key, edges)), 2)
            totals[at] = last - first
        return totals


class Turns(Junction):
    """Endless streams, an item of each in turn. Each is read with windows of its own."""

    def __init__(self, streams: Sequence[Plan]) -> None:
        super().__init__(ENDLESS, streams[0].layout)
        self._streams, self.endless = streams, True

    def count(self, limit: int) -> int:
        return self._streams[0].count(limit)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        there, number = np.divmod(items, len(self._streams))
        return number, there

    def branch(self, number: int) -> Plan:
        return self._streams[number]

    def fetcher_of(self, number: int, fetcher: RowFetcher) -> RowFetcher:
        return fetcher.stream(number)

    def inputs(self) -> Sequence[Plan]:
        return self._streams
