"""Turning a request's rows into items, and dealing with the rows that a function failed on."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.rows import ERROR, SOURCE, Item, Rows
from pipeline.epoch.schedule import Schedule
from pipeline.planning.layout import Batches
from pipeline.planning.scan import Scan
from pipeline.runtime.requests import Made
from pipeline.stage.failures import MOST_FAILURES, Failures
from pipeline.util.integers import Ints, offsets, span


class ItemMaker(NamedTuple):
    """All that it takes to make items out of rows. It can be sent to a worker."""

    last_stage: Any
    batched: bool
    collate: Callable[[Rows], Batches] | None

    @classmethod
    def of(cls, schedule: Schedule) -> ItemMaker:
        """The one for a schedule."""
        layout = schedule.layout
        return cls(schedule.stages[-1], layout.batched, layout.collate)

    def items(self, made: Made, heights: Ints) -> Iterator[Item]:
        """An item for each step. That of a step with no good row is empty: see `Mender`."""
        bounds, failed = offsets(heights).tolist(), made.rows.failed()
        for empty, run in itertools.groupby(range(len(heights)), lambda n: failed[bounds[n]]):
            steps = list(run)
            span_of_rows = slice(bounds[steps[0]], bounds[steps[-1] + 1])
            rows, valid = made.rows[span_of_rows], made.valid[span_of_rows]
            maker = ItemMaker(self.last_stage, self.batched, None) if empty else self
            items = maker._items(rows.holding({}) if empty else rows, valid, heights[steps])
            for step, item in zip(steps, items, strict=True):
                if step in made.errors:
                    item._errors, item._empty = made.errors[step], bool(empty)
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
        for start, stop in itertools.pairwise(offsets(heights).tolist()):
            item = batches(slice(start, stop), valid[start:stop].copy())
            if sources is not None:
                item.source = sources[start:stop].tolist()
            yield item

    def _lists(self, rows: Rows, run: slice, valid: Any) -> Item:
        return Item(rows[run].to_columns(self.last_stage), rows.index[run].copy(), valid)


class Mender:
    """Sees the items in their order, reports failed rows, and fills steps that have no good one."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._failures = schedule, Failures("becomes filler")

    def mended(self, item: Item, step: int) -> Item | None:
        """What to yield in place of an item, if it is empty."""
        if item._errors is None:
            self._failures.in_a_row = 0
            return None
        self._failures.report(self._with_files(item._errors, step))
        if not item._empty:
            return None
        index = np.atleast_1d(np.asarray(item.index))
        rows = self._nearest_good_row(step).take(index * 0)
        rows = rows.but(index=index, marks={n: v for n, v in rows.marks.items() if n != ERROR})
        made = Made(rows, np.zeros(len(rows), bool), {})
        (filler,) = ItemMaker.of(self._schedule).items(made, np.array([len(rows)]))
        filler.source = item.source
        return filler

    def _with_files(self, errors: list[str | None], step: int) -> list[str | None]:
        """The errors of a step's rows, each with the file that its row is from."""
        plan = self._schedule.plan
        if not errors:  # it is a step of filler
            return errors
        origins = plan.trace(plan.positions(span(step, step + 1)))
        files = origins.file[np.unique(origins.at, return_index=True)[1]]  # a pack's first piece
        return [
            f"{error} It is from {file}." if error and file else error
            for error, file in zip(errors, files, strict=True)
        ]

    def _nearest_good_row(self, step: int) -> Rows:
        """It depends on the step alone, so it is the same with any workers and after a resume."""
        plan = (
            self._schedule.plan
            if self._schedule.plan.count(1)
            else self._schedule.filler_source(step)[0]
        )
        kinds = plan.layout.by_kind
        ((kind, _),) = kinds(span(step, step + 1))
        step, error, tried = min(step, plan.count(step + 1)), None, 0
        with contextlib.closing(Scan()) as scan:
            for distance in itertools.count(1):
                near = [
                    n
                    for n in (step - distance, step + distance)
                    if 0 <= n < plan.count(max(n + 1, 0))
                ]
                if not near or tried > 2 * MOST_FAILURES + 2 * plan.layout.width:
                    break
                for other in near:
                    ((its_kind, _),) = kinds(item := span(other, other + 1))
                    if its_kind is kind and len(positions := plan.positions(item)):
                        rows = plan.read(positions, scan.fetcher())()
                        if len(good := np.flatnonzero(~rows.failed())):
                            return rows.take(good[-1:] if other < step else good[:1])
                        error, tried = rows.marks[ERROR][0], tried + len(rows)
        raise RuntimeError(f"No good row is left to copy as filler in step {step}. {error or ''}")
