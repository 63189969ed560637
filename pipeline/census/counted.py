"""Plans whose items are counted row by row: the rows that are kept, or that one row turns into."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.counts import RemainingCounts, RowCounts
from pipeline.census.facts import CensusPlan
from pipeline.data import columns
from pipeline.data.rows import Rows, columns_from
from pipeline.planning.context import Context
from pipeline.planning.plan import Consumed, Fact, Partial, RowFetcher, SourceFact, Work
from pipeline.planning.plans import Selection
from pipeline.util.integers import ENDLESS, Ints, runs, span
from pipeline.util.memo import lazy

CHILDREN = "children"
"""The column in which a row holds the dicts that it turns into."""

PARENTS = "parents"
"""Where several rows are taken as one, the column with the `index` of each child."""


class _Counted(Selection):
    rowwise = True

    _Counts: type[RowCounts] = RowCounts

    def __init__(self, census: CensusPlan, context: Context, why: str) -> None:
        super().__init__(census)
        self._census, self._counts, self._why = census, self._Counts(census, context), why
        self.order_key, self.size_bound = census.marks, ENDLESS

    def count(self, limit: int) -> int:
        return self._counts.count(limit)

    def pick(self, items: Ints) -> Ints:
        return self._counts.find(items)[0]

    @lazy
    def dropped_here(self) -> int:
        return self._counts.empty_rows()

    def outputs_before(self, items: Ints) -> Ints:
        return self._counts.before(items)

    def reach(self, stop: int) -> int:
        return int(self.pick(span(stop - 1, stop))[0]) + 1

    def inverse(self, there: Ints, stop: int) -> Ints:
        firsts, ends = (self.outputs_before(each).clip(max=stop) for each in (there, there + 1))
        return runs(firsts, ends - firsts)

    def seek_points(self) -> Ints | None:
        _ = self.size  # which takes the census at once, and not row by row
        return super().seek_points()

    def notes(self) -> Mapping[str, int | str]:
        return {"why": self._why} if self.dropped_here else {}


class Kept(_Counted):
    """The rows whose fact is 1."""

    def consumed_upstream(self, consumed: Consumed) -> Consumed:
        items, partly = consumed
        return (
            Consumed(int(self.pick(span(items - 1, items))[0]) + 1, partly) if items else consumed
        )

    def partly_given(self) -> Sequence[Partial]:
        given = self.upstream.partly_given()
        if all(given):  # a row of which a part was given has been kept
            return given
        return list(itertools.compress(given, self._census.values(span(0, len(given)))))

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        keeps = self._census.fact
        measure = partial(_of_kept_rows, keeps.measure, self._keep, fact.measure)
        return super().at_sources(fact.through(keeps.content_key, measure, keeps.columns))

    @lazy
    def _keep(self) -> Any:
        return partial(_kept_rows, self._census.fact.measure)

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        # The dropped rows beside these are recorded as null, so that the census can be complete.
        rows = self.pick(positions)
        starts = np.where(positions > 0, self.pick(np.maximum(positions - 1, 0)) + 1, 0)
        dropped = runs(starts, rows - starts)
        if self._counts.finished and positions.max() == self.size - 1:
            dropped = np.append(dropped, span(rows.max() + 1, self.upstream.size))
        facts = pa.concat_arrays([facts, pa.nulls(len(dropped), facts.type)])
        self.upstream.record(key, np.append(rows, dropped), facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        return self.upstream.totals(key, self._counts.rows_with(items))


def _kept_rows(keeps: Any, rows: Rows) -> Rows:
    return rows.take(np.flatnonzero(rows.derived(keeps).to_numpy()))


def _of_kept_rows(keeps: Any, keep: Any, measure: Any, rows: Rows) -> pa.Array:
    """A fact for the rows that pass and null for the others, which later stages never see."""
    kept = rows.derived(keeps).to_numpy().astype(bool)
    if not kept.any():
        return pa.nulls(len(rows))
    facts = rows.derived(keep).derived(measure)
    return facts.take(pa.array(np.cumsum(kept) - 1, mask=~kept))


class Children(_Counted):
    """The rows in each upstream row's `CHILDREN`. Their facts are stored as a list for that row."""

    _Counts = RemainingCounts
    _counts: RemainingCounts

    def __init__(self, families: CensusPlan, context: Context) -> None:
        super().__init__(families, context, "turned into no rows")
        self._key = context.path

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        parents, ordinals = self._counts.find(positions)
        needed, which, taken = np.unique(parents, return_inverse=True, return_counts=True)
        work = fetcher.share(self._key, self.upstream, needed, taken < self._counts.counts(needed))
        return partial(_some_children, work, which, ordinals)

    def consumed_upstream(self, consumed: Consumed) -> Consumed:
        return self._counts.consumed(consumed)

    def partly_given(self) -> Sequence[Partial]:
        given = self.upstream.partly_given()
        if all(len(parts) < 2 for parts in given):  # no child was cut in its turn
            return ()
        left = np.diff(self._counts.before(span(0, len(given) + 1))).tolist()
        return [
            () if n else parts[1:]
            for parts, count in zip(given, left, strict=True)
            for n in range(count)
        ]

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        measure = partial(_of_each_child, fact.measure)
        return super().at_sources(fact.through("each child", measure, None).but(listed=True))

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        _, facts, _, places = self._families(key, positions)
        return facts.take(places)

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        parents, known, counts, places = self._families(key, positions)
        chosen = span(0, len(known))
        chosen[places] = len(known) + span(0, len(places))
        together: Any = columns.concat([known, facts])
        self.upstream.record(key, parents, columns.as_lists(together.take(chosen), counts))

    def _families(self, key: Any, positions: Ints) -> tuple[Ints, pa.Array, Ints, Ints]:
        """These rows' parents, all their children's facts and counts, and these rows' places."""
        parents, ordinals = self._counts.find(positions)
        needed, which = np.unique(parents, return_inverse=True)
        counts, lists = self._counts.counts(needed), self.upstream.facts(key, needed)
        if lists.null_count == len(lists):
            facts = pa.nulls(int(counts.sum()))
        else:
            elements, bounds = columns.flatten(lists)
            unknown = np.repeat(lists.is_null().to_numpy(zero_copy_only=False), counts)
            facts = elements.take(pa.array(runs(bounds[:-1], counts), mask=unknown))
        return needed, facts, counts, (np.cumsum(counts) - counts)[which] + ordinals


def family_sizes(families: Rows) -> pa.Array:
    """The fact that `Children` needs."""
    return pa.array(map(len, families.columns[CHILDREN]), pa.int32())


def _some_children(work: Work, which: Ints, ordinals: Ints) -> Rows:
    return _children(work(), which, ordinals)


def _children(families: Rows, which: Ints, ordinals: Ints) -> Rows:
    def each(name: str) -> list[Any]:
        lists = families.columns[name]
        return [lists[row][n] for row, n in zip(which.tolist(), ordinals.tolist(), strict=True)]

    rows = families.holding({}).take(which).holding(columns_from(each(CHILDREN))).salted(ordinals)
    return rows.but(index=np.array(each(PARENTS))) if PARENTS in families.columns else rows


def _all_children(families: Rows) -> Rows:
    counts = family_sizes(families).to_numpy().astype(np.int64)
    return _children(families, np.repeat(span(0, len(counts)), counts), runs(0, counts))


def _of_each_child(measure: Any, families: Rows) -> pa.Array:
    counts = family_sizes(families).to_numpy().astype(np.int64)
    facts = families.derived(_all_children).derived(measure) if counts.any() else pa.nulls(0)
    return columns.as_lists(facts, counts)
