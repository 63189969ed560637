"""Turning a request's rows into items, and dealing with the rows that a function failed on."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.rows import ERROR, SOURCE, Item, Rows
from pipeline.data.targets import Targets, count_targets
from pipeline.data.update import Update
from pipeline.epoch import elastic
from pipeline.epoch.schedule import Schedule
from pipeline.planning.layout import Batches
from pipeline.planning.plan import Plan, row_positions
from pipeline.runtime.requests import Made, Request
from pipeline.scanning.scan import Scan
from pipeline.stage.failures import MOST_FAILURES, Failures
from pipeline.util.distributed import DataParallel
from pipeline.util.integers import Ints, offsets, span


class ItemMaker(NamedTuple):
    """All that it takes to make items out of rows. It can be sent to a worker."""

    last_stage: Any
    batched: bool
    collate: Callable[[Rows], Batches] | None
    without_filler: bool  # whether a batch that has real rows is made of those alone
    counts_filler: Callable[[Rows], bool] | None  # whether that is so for some rows, in any case
    count_targets: Callable[[Item], Targets] | None  # if the batches are those of updates

    @classmethod
    def of(cls, schedule: Schedule, without_filler: bool = False) -> ItemMaker:
        """The one for a schedule."""
        layout, collate, count = schedule.layout, schedule.traits.collated, None
        if gather := schedule.shape.gather:
            count = functools.partial(count_targets, rule=gather.targets, collate=collate)
        shedding = without_filler, layout.counts_filler
        return cls(schedule.stages[-1], layout.batched, layout.collate, *shedding, count)

    def items(self, made: Made, heights: Ints) -> Iterator[Item]:
        """An item for each step. That of a step with no good row is empty: see `_Mender`."""
        bounds, failed = offsets(heights).tolist(), made.rows.failed()
        for empty, run in itertools.groupby(range(len(heights)), lambda n: failed[bounds[n]]):
            steps = list(run)
            span_of_rows = slice(bounds[steps[0]], bounds[steps[-1] + 1])
            rows, valid = made.rows[span_of_rows], made.valid[span_of_rows]
            maker = self._replace(collate=None) if empty else self
            items = maker._items(rows.holding({}) if empty else rows, valid, heights[steps])
            for step, item in zip(steps, items, strict=True):
                if step in made.errors:
                    item._errors = [*made.errors[step], *filter(None, item._errors or ())]
                    item._empty = bool(empty)
                if self.count_targets:
                    item._targets, item._is_guess = self.count_targets(item)
                yield item

    def _items(self, rows: Rows, valid: np.ndarray, heights: Ints) -> Iterator[Item]:
        sources = rows.marks.get(SOURCE)
        if not self.batched:
            items = map(Item, rows.to_dicts(self.last_stage), rows.index.tolist(), valid.tolist())
            for at, item in enumerate(items):
                if sources is not None:
                    item.source = sources[at]
                yield item
            return
        batches = self.collate(rows) if self.collate else functools.partial(self._lists, rows)
        has_filler = not valid.all()
        for start, stop in itertools.pairwise(offsets(heights).tolist()):
            if has_filler and self._sheds_filler(rows[start:stop], valid[start:stop]):
                real = start + np.flatnonzero(valid[start:stop])
                yield from self._items(rows.take(real), valid[real], np.array([len(real)]))
                continue
            item = batches(slice(start, stop), valid[start:stop].copy())
            if sources is not None:
                item.source = sources[start:stop].tolist()
            yield item

    def _sheds_filler(self, rows: Rows, valid: np.ndarray) -> bool:
        if valid.all() or not valid.any():
            return False
        return self.without_filler or bool(self.counts_filler and self.counts_filler(rows))

    def _lists(self, rows: Rows, run: slice, valid: Any) -> Item:
        return Item(rows[run].to_columns(self.last_stage), rows.index[run].copy(), valid)


def delivered(
    schedule: Schedule,
    made: Iterable[tuple[Request, Iterable[tuple[Any, Item]]]],
    finish: Callable[[Item], Any] = lambda item: item,
) -> Iterator[tuple[Any, bool]]:
    """What each step yields, with whether it is the last.

    `made` has each request with its batches, and each of those with an item that has its
    attributes. `finish` makes such a batch of the filler that stands in for failed rows.
    """
    mender, split = _Mender(schedule), schedule.shape.split
    ranks = DataParallel(schedule.context.world_size, split.group if split else None)
    batches, marks = [], []
    for request, results in made:
        steps = request.steps.tolist()
        following = [*steps[1:], None if request.whole else steps[-1]]
        for step, after, (batch, attributes) in zip(steps, following, results, strict=True):
            if (filler := mender.mended(attributes, step)) is not None:
                attributes, batch = filler.holding({}), finish(filler)
            if ranks.group is not None:
                attributes._group = ranks.group
                if isinstance(batch, Item):
                    batch._group = ranks.group
            if not schedule.updates:
                yield batch, request.ends and after is None
                continue
            batches.append(batch)
            marks.append(attributes.holding({}))
            if after != step:
                update, batches, marks = Update(batches, marks, ranks), [], []
                yield update, request.ends and after is None


class _Mender:
    """Sees the items in their order, reports failed rows, and fills steps that have no good one."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._failures = schedule, Failures("becomes filler")

    def mended(self, item: Item, step: int) -> Item | None:
        """What to yield in place of an item, if it is empty."""
        if item._errors is None:
            self._failures.report([None])
            return None
        self._failures.report(item._errors)
        if not item._empty:
            return None
        index = np.atleast_1d(np.asarray(item.index))
        rows = self._nearest_good_row(step).take(index * 0)
        rows = rows.but(index=index, marks={n: v for n, v in rows.marks.items() if n != ERROR})
        made = Made(rows, np.zeros(len(rows), bool), {})
        (filler,) = ItemMaker.of(self._schedule).items(made, np.array([len(rows)]))
        filler.source = item.source
        return filler

    def _nearest_good_row(self, step: int) -> Rows:
        """It depends on the step alone, so it is the same with any workers and after a resume."""
        kind, failure = _kind_of(self._schedule.plan, step), None
        for plan in self._donors():
            with contextlib.closing(Scan()) as scan:
                tried = 0
                for other in _steps_around(plan, step):
                    positions = row_positions(plan, span(other, other + 1))
                    if len(positions) and _kind_of(plan, other) == kind:
                        rows = plan.read(positions, scan.fetcher())()
                        if len(good := np.flatnonzero(~rows.failed())):
                            return rows.take(good[-1:] if other < step else good[:1])
                        failure, tried = rows.marks[ERROR][0], tried + len(rows)
                    if tried > 2 * MOST_FAILURES + 2 * plan.layout.width:
                        break
        raise RuntimeError(f"No good row is left to copy as filler in step {step}. {failure or ''}")

    def _donors(self) -> Iterator[Plan]:
        """Where to look for a good row: on this rank, on the others, and among the rows given."""
        schedule, context = self._schedule, self._schedule.context
        yield schedule.plan
        whole_epoch = elastic.bind(schedule.stages, context)
        for chain in (schedule.chain, whole_epoch):
            yield from (chain(rank)[-1] for rank in range(context.world_size))


def _steps_around(plan: Plan, step: int) -> Iterator[int]:
    """A plan's steps by their distance from one, the earlier first."""
    for distance in itertools.count():
        near = dict.fromkeys(min(step, plan.count(step + 1)) + d for d in (-distance, distance))
        present = [other for other in near if 0 <= other < plan.count(max(other + 1, 0))]
        if distance and not present:
            return
        yield from present


def _kind_of(plan: Plan, step: int) -> Hashable:
    """In a mix of batches, the source that a step is from. Its rows have columns of their own."""
    return plan.layout.kinds and next(iter(plan.layout.kinds(span(step, step + 1))))[0].source
