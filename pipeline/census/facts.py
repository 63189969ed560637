"""The plan of a stage that needs a fact about each row, such as whether a filter keeps it.

Where a count depends on the data, plans are made from these facts and not from the rows. A fact is
looked up in the census. If it is not there, its row is read and measured, and the row is kept until
it is delivered, so that the work of making it is done once.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.kept import KeptRows
from pipeline.data import columns
from pipeline.data.datatypes import is_text
from pipeline.data.rows import Rows
from pipeline.keys import outline
from pipeline.legacy.state import cannot_be_compared
from pipeline.planning.context import Context
from pipeline.planning.order import CODE, SAMPLE, Code, Mark, code_mark
from pipeline.planning.plan import Fact, Plan, RowFetcher, Work, ancestry
from pipeline.planning.plans import woven
from pipeline.scanning.scan import Scan, source_positions
from pipeline.storage import reads
from pipeline.storage.fingerprint import (
    digest,
    fingerprint,
    fingerprint_if_possible,
    without_versions,
)
from pipeline.storage.folder import census_folder
from pipeline.util import jobs
from pipeline.util.integers import Ints, ceil_div, distinct, find, groups, span
from pipeline.util.memo import Guard
from pipeline.util.sizes import SIZES
from pipeline.util.warning import CostWarning, warn

_FEW_ROWS_BYTES = 4 * 2**20
_MOST_FILES_IN_STATE = 8  # more are the rows' own, which differ from rank to rank
_OF_LISTS = "lists "
_REMEMBERED_ROWS = 2**15
_PLANNED_ROWS = 2**20  # at a time, to find which source rows get to a stage


class CensusMismatchError(RuntimeError):
    """A row is not as the census found it."""


class CensusPlan(Plan):
    """Rows with a fact about each. Those that stream by are checked against it."""

    rowwise = True
    keeps_text = True  # whether the stage needs a measured row's columns of text
    reports = False  # whether its measure warns or raises, and so has to run in the rank's process

    def __init__(
        self,
        upstream: Plan,
        stage: Any,
        context: Context,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        content_key: Any,
        from_lengths: Any = None,
    ) -> None:
        super().__init__(upstream)
        upstream.layout.require(stage, reads or ())
        version = getattr(stage, "version", None)
        self.content_key = content_key if version is None else (content_key, version)
        self.stage, self._context, self._guard = stage, context, Guard()
        traits = stage._traits_within(context)
        self.has_steady_passes = traits.steady is not None  # then one empty pass tells of all
        self.common = not (traits.split or context.handed.share)  # every rank needs the same facts
        self.peer = (context.rank, context.world_size) if context.peer else None
        self.runs_code = bool(traits.python or upstream.layout.python)  # which workers could do
        python = self.runs_code or bool(traits.sequential)
        self.fact = Fact(
            context.path,
            context.once("name", stage.__str__),
            measure,
            None if reads is None else frozenset(reads),
            (self.content_key,),
            python=python,
            reads=context.watched(stage) if python else (),
            endless=upstream.endless,
            from_lengths=from_lengths,
            avoids_chance=bool(traits.random),
        )
        self.sources = upstream.at_sources(self.fact)
        self._scan: Scan | None = None
        self._window = upstream.layout.shuffled_rows or upstream.layout.window()
        self._kept, self.is_complete = KeptRows(), False
        # The rows measured since the last save, by rank: one save serves all virtual ranks.
        self._unsaved = context.once("unsaved", collections.Counter[int])
        self._latest: tuple[int, Any] = 0, np.zeros(0, np.int8)  # a position, and facts from there
        self.few = max(min(SIZES.measured_rows, _FEW_ROWS_BYTES // upstream.layout.row_bytes), 1)

    @property
    def marks(self) -> dict[str, Mark]:
        """The options that stand for these facts in an `order_key`."""
        sample = Mark(self._sample_digest, self._difference, self)
        return {SAMPLE: sample, CODE: code_mark(self._code, self)}

    def _code(self) -> Code:
        censuses = [source.census(fact.key) for source, fact in self.sources]
        text, versions = self._context.once("code text", self._code_text)
        read = reads.within(reads.merged(each.reads() for each in censuses), _MOST_FILES_IN_STATE)
        return Code([each.key for each in censuses], text, versions, list(map(list, read.items())))

    def _code_text(self) -> tuple[str, str]:
        contents = [fact.content_key for _, fact in self.sources]
        with without_versions() as versions:
            text = fingerprint_if_possible(contents) or fingerprint(outline(contents))
        return text[:8], digest(sorted(versions))[:8]

    def known(self, positions: Ints) -> Any:
        """The facts of as many of the first of these rows as are in the census."""
        facts = self.upstream.facts(self.fact.key, positions[:1])
        if not facts.null_count:  # in a cold run, one look is enough
            facts = self.upstream.facts(self.fact.key, positions)
        if facts.null_count:
            facts = facts[: int(np.argmax(facts.is_null().to_numpy(zero_copy_only=False)))]
        return as_numpy(facts) if len(facts) else np.zeros(0, np.int64)

    def values(self, positions: Ints) -> Any:
        """The facts of these rows, as a numpy array. Those that are not known are measured."""
        if not len(positions):
            return np.zeros(0, np.int64)
        first, latest = self._latest
        if first <= positions.min() and positions.max() < first + len(latest):
            return latest[positions - first]
        facts = self.upstream.facts(self.fact.key, positions)
        if facts.null_count > 2 * (enough := max(self.layout.source_rows, self.few)):
            self.values(positions[:enough])  # these are many passes, and the first tell of the rest
            facts = self.upstream.facts(self.fact.key, positions)
        if facts.null_count:
            unknown = facts.is_null().to_numpy(zero_copy_only=False)
            wanted = distinct(positions[unknown])
            with self._guard:
                found = self._measure(wanted).take(np.searchsorted(wanted, positions[unknown]))
            places = [np.flatnonzero(~unknown), np.flatnonzero(unknown)]
            facts = columns.merge([facts.drop_null(), found], places)
        return as_numpy(facts)

    def counts_between(self, start: int, stop: int) -> Ints:
        """`values` of neighbouring rows, where those are counts.

        The latest are remembered: their rows are about to be read, and after a shuffle the census
        has them far apart.
        """
        counts: Ints = self.values(span(start, stop))
        first, latest = self._latest
        if self.peer is None and not first <= start < stop <= first + len(latest):
            before = latest[-_REMEMBERED_ROWS:] if first + len(latest) == start else counts[:0]
            self._latest = start - len(before), np.concatenate([before, counts])
        return counts

    def is_stored(self) -> bool:
        """Whether every row's fact is in the census."""
        return self.is_complete or all(s.is_complete(self.fact.key) for s, _ in self.sources)

    def has_totals(self) -> bool:
        """Whether the census is complete, and sums of its facts come without a look at each."""
        complete = all(source.is_complete(self.fact.key) for source, _ in self.sources)
        return complete and self.upstream.totals(self.fact.key, span(0, 1)) is not None

    def is_void(self) -> bool:
        """Whether the census is complete, and the fact is 0 for every row."""
        ends = [s.totals(self.fact.key, span(s.size, s.size + 1)) for s, _ in self.sources]
        return all(end is not None and not end.any() for end in ends) and self.has_totals()

    def complete(self) -> None:
        """Compute or load the facts of all rows at once, which is quicker than a few at a time."""
        if self.is_complete:
            return
        for source, fact in self.sources:
            source.take(fact, None if fact.part is None else self._reaching(source, fact.part))
        self.is_complete = True

    def about_to_count_all(self) -> None:
        """Ranks that work together must all take the census now, whatever each of them has."""
        if self._context.team.size > 1:
            self.complete()

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        if fetcher.rehearsing:
            return self.upstream.read(positions, fetcher)
        facts = self.values(positions)
        with self._guard:
            parts, places, others = self._kept.take(positions)
        if len(others):
            work = self.upstream.read(positions[others], fetcher)
            stages = (*self._context.upstream[1:], self.stage)  # a source does not travel
            parts.append(partial(_checked, work, self.fact.measure, facts[others], stages))
            places.append(others)
        return woven(parts, places)

    def where(self, position: int) -> str:
        """How a message names a row. This reads the row, so it is for errors only."""
        self._context.about_to_read(self.fact.python)
        with contextlib.closing(Scan()) as scan:
            return self.upstream.read(span(position, position + 1), scan.fetcher())().where(0)

    def save(self) -> None:
        """Store the facts that are only in memory."""
        self._unsaved.clear()
        for source, _ in self.sources:
            source.census(self.fact.key).save()

    def close(self) -> None:
        """Store the facts, close the files, and let the rows go."""
        with self._guard:
            self.save()
            if self._scan:
                self._scan.close()
            self._scan, self._kept = None, KeptRows()

    def _measure(self, positions: Ints) -> pa.Array:
        context, activity = self._context, self._context.activity
        is_slight = self._is_slight()
        context.about_to_read(self.fact.python and not self._workers and not is_slight)
        if self.peer is not None:
            activity.turn_to_peer(self.peer)
        activity.plans.add(self)
        if activity.resuming and positions[0] < SIZES.measured_rows:
            warn(
                CostWarning,
                f"To find its place, the resumed run measures the rows that {self.stage} has had "
                "already. A function has changed, or EVENFEED_CACHE is not the earlier run's.",
            )
        facts = self._from_columns(positions) if is_slight else self._from_rows(positions)
        self._unsaved[context.rank] += len(positions)
        if self._unsaved.total() >= self._window * context.streams:
            self.save()
        return facts

    def _is_slight(self) -> bool:
        """Whether whole row groups can be measured in passing, on any thread."""
        is_safe = not self.fact.python or getattr(self.stage, "thread_safe", False)
        return is_safe and all(source.is_slight(fact) for source, fact in self.sources)

    def _from_columns(self, positions: Ints) -> pa.Array:
        """Read only the columns that the fact is about. That is quicker than to keep the rows."""
        wanted = source_positions(self.upstream, positions)
        for source, fact in self.sources:
            source.learn_groups(fact, wanted.get(source.shards, positions[:0]))
        return self.upstream.facts(self.fact.key, positions)

    def _from_rows(self, positions: Ints) -> pa.Array:
        """Make the rows, and keep them until they are due."""
        found = []
        for run, (rows, facts) in self._made(positions):
            found.append(facts)
            if not self._context.peer:
                self._kept.add(run, rows, facts, 2 * max(self._window, len(positions)))
            if self._context.activity.progress is not None:
                self._context.activity.progress.update(len(run))
        facts = columns.concat(found)
        self.upstream.record(self.fact.key, positions, facts)
        return facts

    @property
    def helpers(self) -> int:
        """How many threads or processes can measure side by side."""
        if not self.fact.python:
            return max(jobs.cores(), 2)
        return int(self._workers.count) if self._workers else 1

    @property
    def _workers(self) -> Any:
        return self._context.activity.workers if self.runs_code else None

    def _made(self, positions: Ints) -> Iterator[tuple[Ints, tuple[Rows, pa.Array]]]:
        """Runs of some positions, each with its rows and their facts."""
        decoders = 0 if self.fact.python else max(jobs.cores() - 1, 3)
        self._scan = self._scan or Scan(partial(jobs.mapped, helpers=decoders))
        workers = self._workers
        size = max(self.few, len(positions) // (2 * self.helpers))
        if self.fact.python:
            size = min(self.few, ceil_div(len(positions), self.helpers))
        runs = np.split(positions, range(size, len(positions), size))
        fetcher = self._scan.fetcher()
        works = (self.upstream.read(run, fetcher) for run in runs)
        made = partial(_measured, self.fact.measure, self.keeps_text)
        results = self._by_workers(workers, list(works)) if workers else None
        return zip(runs, results or jobs.mapped(made, works, self.helpers - 1), strict=True)

    def _by_workers(self, workers: Any, works: list[Work]) -> list[tuple[Rows, pa.Array]]:
        """What cannot be sent to a worker is made here."""
        measure = self.fact.measure
        there = None if self.reports else measure
        stages = self._context.running(self.stage)
        tasks = [partial(_in_a_worker, there, self.keeps_text, stages, work) for work in works]
        results = []
        for task, answer in zip(tasks, workers.results(tasks), strict=True):
            if answer is None:
                self._context.about_to_read(python=True)
            rows, facts, names = answer or task()
            for source, _ in self.sources:
                source.census(self.fact.key).note_reads(names)
            results.append((rows, measure(rows) if facts is None else facts))
        return results

    def _reaching(self, source: Any, part: Plan) -> dict[int, np.ndarray]:
        """For each shard of a source, which of its rows are among those of a `Take` or `Skip`."""
        finite = next(plan for plan in list(ancestry(part))[::-1] if not plan.endless)
        _ = finite.size  # for which a lazy source may count further files
        bounds, masks = source.shards.shard_bounds, {}
        for start in range(0, finite.size, _PLANNED_ROWS):
            items = span(start, min(start + _PLANNED_ROWS, finite.size))
            shards, rows = find(
                bounds, source_positions(finite, items).get(source.shards, items[:0])
            )
            for shard, at in groups(shards):
                if shard not in masks:
                    masks[shard] = np.zeros(bounds[shard + 1] - bounds[shard], bool)
                masks[shard][rows[at]] = True
        return masks

    def _sample_digest(self) -> str | None:
        """A hash of the facts of a few rows, which are the same rows on all ranks."""
        context, is_part = self._context, self.sources[0].fact.part is not None
        key = ("sample", context.epoch, context.settings) if is_part else "sample"
        return context.once(key, self._measure_sample)

    def _measure_sample(self) -> str | None:
        for source, fact in self.sources:
            if fact.part is not None and fact.part.layout.split:
                continue
            plan = fact.part or source.shards
            positions = span(0, plan.count(min(SIZES.sample_rows, source.shards.sample_rows)))
            if fact.part is not None and len(positions):
                positions = source_positions(plan, positions).get(source.shards, positions[:0])
            if len(positions):
                return _OF_LISTS * fact.listed + str(
                    source.sample_digest(fact, distinct(positions))
                )
        return None

    def _difference(self, saved: str) -> str | None:
        fits = cannot_be_compared(saved, self._sample_digest() or "")
        return None if fits else "other rows to order"


def _measured(
    measure: Callable[[Rows], pa.Array], keeps_text: bool, work: Work
) -> tuple[Rows, pa.Array]:
    rows = work()
    facts = measure(rows)
    arrays = {} if keeps_text else rows.columns
    texts = [n for n, c in arrays.items() if isinstance(c, pa.Array) and is_text(c.type)]
    return rows.without(texts) if texts else rows, facts


def _in_a_worker(
    measure: Any, keeps_text: bool, stages: Iterable[Any], work: Work
) -> tuple[Rows, pa.Array | None, list[str]]:
    """The rows, their facts if there is a `measure`, and the names of what functions have read."""
    watched = list(map(reads.watch, stages))
    rows, facts = _measured(measure, keeps_text, work) if measure else (work(), None)
    return rows.holding(rows.columns), facts, list(reads.merged(each.hashes for each in watched))


def as_numpy(facts: Any) -> Any:
    """Facts as one array. Where each is any number of keys, the fewer have zeros before them."""
    if not isinstance(facts, pa.LargeListArray):
        return columns.to_numpy(facts)
    keys, bounds = columns.flatten(facts)
    lengths = np.diff(bounds)
    width = int(lengths.max(initial=0))
    table = np.zeros((len(facts), width), np.uint64)
    table[span(0, width) >= (width - lengths)[:, None]] = keys.to_numpy()
    return table


def from_census(facts: np.ndarray) -> np.ndarray:
    """A copy of a census's values, as a user's `measure` gave them."""
    if facts.ndim == 2:
        return facts.astype(np.uint64).view(np.float64)
    return facts.astype(np.float64 if facts.dtype.kind == "f" else np.int64)


def _widened(table: np.ndarray, width: int) -> np.ndarray:
    return (
        table if table.shape[1] == width else np.pad(table, [(0, 0), (width - table.shape[1], 0)])
    )


def _checked(
    work: Work, measure: Callable[[Rows], pa.Array], then: Any, stages: tuple[Any, ...]
) -> Rows:
    rows = work()
    now, before = (each.reshape(len(rows), -1) for each in (as_numpy(measure(rows)), then))
    width = max(now.shape[1], before.shape[1])
    differs = (_widened(now, width) != _widened(before, width)).any(axis=1)
    if differs.any():
        raise CensusMismatchError(
            f"{stages[-1]} planned with other facts about {rows.where(differs.argmax())} than "
            f"it sees on this second reading. A function in {' | '.join(map(str, stages))} is not "
            "deterministic, or what it reads has changed since the census. Move random maps after "
            f"{stages[-1]}; after a change, give it a new version or delete {census_folder()}."
        )
    return rows
