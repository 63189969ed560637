"""Making rows with a generator that sees a run of them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pipeline.census.counted import CHILDREN, PARENTS, Children, family_sizes
from pipeline.census.facts import CensusPlan
from pipeline.census.source_plan import SourcePlan
from pipeline.data.rows import FILE, Rows
from pipeline.keys import KEYS
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Fact, Plan, RowFetcher, SourceFact, Work, rowwise_chain
from pipeline.scanning.scan import Scan
from pipeline.scanning.shards import Shards
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.stage.functions import require_function, snapshot
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import fingerprint_if_possible
from pipeline.util.integers import Ints, distinct, find, offsets, runs, span
from pipeline.util.memo import lazy

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Generate(Stage):
    """Yields what `fn` makes of an iterator of rows, so it can join, split and look back.

    `fn` starts afresh for each run of `run` source rows. Runs are counted from a file's first row,
    and never cross its end. A new row's `index` is that of the last row which `fn` had taken.

    >>> from stages import FromIterable
    >>> def pairs(rows):
    ...     for a, b in itertools.pairwise(rows):
    ...         yield {"pair": a["x"] + b["x"]}
    >>> letters = FromIterable(lambda: ({"x": x} for x in "abcde"))
    >>> [row["pair"] for row in letters | Generate(pairs, run=3)]
    ['ab', 'bc', 'de']
    """

    fn: Callable[[Iterator[Row]], Iterable[Mapping[str, Any]]]
    run: int = 1024
    _: dataclasses.KW_ONLY
    version: str | int | None = None

    def __post_init__(self) -> None:
        require_function(self, self.fn)
        self._require_count("run")

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Expand(),)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.reordered:
            self._refuse(upstream.reordered, "its runs are those of the source's rows", "before")
        upstream.require_counted_files(self)
        return self._counting(upstream).running(self).but(multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        runs = SourcePlan(_Runs(self._good_rows(upstream, context), self), context)
        families = CensusPlan(runs, self, context, family_sizes, None, self)
        families.few = 1
        plan = _Generated(families, context)
        plan.layout = upstream.layout.but(schema=None)
        return plan

    def _families(self, work: Work | None, sizes: Ints, numbers: Ints) -> Rows:
        """For each of some runs, a row that holds all the rows which it turns into."""
        rows = work() if work else Rows.at(numbers[:0], {})
        each = [rows[a:b] for a, b in itertools.pairwise(offsets(sizes).tolist())]
        children, parents = map(list, zip(*[self._family(run) for run in each], strict=True))
        families = Rows.at(numbers, {CHILDREN: children, PARENTS: parents})
        return families.marked(FILE, [run.file(0) if len(run) else None for run in each])

    def _family(self, rows: Rows) -> tuple[list[Row], list[int]]:
        records, children, parents = rows.to_dicts(self), list[Row](), list[int]()
        place = blame(self, rows, 0)

        def given() -> Iterator[Row]:
            for at, record in enumerate(records):
                place.at = at
                yield record

        with place:
            for child in self.fn(given()) if records else ():
                if not isinstance(child, Mapping):
                    raise TypeError(f"{self} must yield dicts, one for each new row.")
                children.append(snapshot(child))
                parents.append(int(rows.index[place.at]))
        return children, parents


class _Runs(Shards):
    """A source of its own, whose rows are the runs of another's."""

    sample_rows = 1

    def __init__(self, upstream: Plan, stage: Generate) -> None:
        self._rows, self._stage = upstream, stage
        origin, *self._steps = rowwise_chain(upstream)
        assert isinstance(origin, SourcePlan)
        self._source = source = origin.shards
        groups = []
        for a, b in itertools.pairwise(source.first_groups.tolist()):
            edges = source.group_bounds[a : b + 1] - source.group_bounds[a]
            groups.append(np.diff(distinct(-(-edges // stage.run))).tolist())
        weight = upstream.layout.row_bytes * stage.run
        super().__init__(groups, upstream.layout.but(schema=None, row_bytes=weight))
        self.seekable, self.first_indices = source.seekable, source.first_indices
        self.index_is_position = source.index_is_position
        self.content_key = [
            source.content_key,
            [step.content_key for step in self._steps],
            stage.run,
        ]

    def spans(self, positions: Ints) -> tuple[Ints, Ints]:
        """Where some runs start among the upstream's rows, and how many of those they have."""
        shards, within = find(self.shard_bounds, positions)
        starts = self._source.shard_bounds[shards] + within * self._stage.run
        stops = np.minimum(starts + self._stage.run, self._source.shard_bounds[shards + 1])
        edges: Any = np.concatenate([starts, stops])
        for step in self._steps:
            edges = step.outputs_before(edges)
        return edges[: len(starts)], edges[len(starts) :] - edges[: len(starts)]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        fetcher.note(self, positions)
        starts, sizes = self.spans(positions)
        work = self._rows.read(runs(starts, sizes), fetcher) if sizes.any() else None
        return partial(self._stage._families, work, sizes, positions)

    def pieces(
        self, positions: Ints, names: Collection[str] | None, stop: threading.Event
    ) -> Generator[Rows, None, None]:
        with contextlib.closing(Scan()) as scan:
            for at in range(len(positions)):
                yield self.read(positions[at : at + 1], scan.fetcher())()

    def trace(self, positions: Ints) -> Origins:
        """What a generator makes is traced to the first row of its run."""
        return self._rows.trace(self.spans(positions)[0])

    def before_census(self) -> None:
        _ = self._rows.size

    def identity(self, shard: int) -> Any:
        rows = KEYS.of_shard(self._source, shard, any(step.reads_index for step in self._steps))
        return None if rows is None or self._key is None else [self._key, rows]

    def inputs(self) -> Sequence[Plan]:
        return [self._rows]

    def dropped(self) -> int:
        return self._rows.dropped()

    @lazy
    def _key(self) -> str | None:
        return fingerprint_if_possible(self.content_key)


class _Generated(Children):
    def at_sources(self, fact: Fact) -> list[SourceFact]:
        return super().at_sources(fact.through(self._census.content_key, fact.measure, None))

    @lazy
    def dropped_here(self) -> int:
        """The rows of the runs that yield nothing."""
        source: Any = self.upstream.upstream
        _ = self.size  # which takes the census
        every = span(0, source.size)
        return int(source.shards.spans(every[self._census.values(every) == 0])[1].sum())
