"""Turning each row into any number of rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows, columns_from
from pipeline.planning.context import Context
from pipeline.planning.facts import CensusPlan, Fact
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Mapped, Selection
from pipeline.planning.scan import RowFetcher
from pipeline.planning.windows import RowCounts
from pipeline.stage.base import Stage, blame
from pipeline.stage.functions import require_function, snapshot
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, runs, span

_CHILDREN = "children"


@dataclasses.dataclass(frozen=True, repr=False)
class FlatMap(Stage):
    """Makes a row of each dict that `fn(row)` returns or yields. Each updates a copy of the row.

    >>> from stages import FromIterable
    >>> lines = FromIterable(lambda: [{"text": "a b"}, {"text": ""}, {"text": "c"}])
    >>> words = lines | FlatMap(lambda row: [{"text": word} for word in row["text"].split()])
    >>> [(word["text"], word.index) for word in words], words.meta.dropped
    ([('a', 0), ('b', 0), ('c', 2)], 1)
    """

    fn: Callable[[dict[str, Any]], Iterable[Mapping[str, Any]]]
    remove_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_function(self, self.fn)
        self._settle("remove_columns", self.remove_columns or ())
        self._require_names("remove_columns")

    def _traits(self, upstream: Traits) -> Traits:
        self._require_census(upstream)
        return upstream.but(python=self, multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self.remove_columns)
        families = Mapped(upstream, self._families, content_key=self)
        return _Children(
            CensusPlan(families, self, context, _family_sizes, None, "children"), context
        )

    def _families(self, rows: Rows) -> Rows:
        """The same rows, each holding the list of those that it turns into."""
        families = []
        for at, row in enumerate(rows.to_dicts(self)):
            kept = snapshot({name: v for name, v in row.items() if name not in self.remove_columns})
            family = []
            with blame(self, rows.index[at : at + 1]):
                made = self.fn(row)
                for child in made if isinstance(made, Iterable) else [made]:
                    if not isinstance(child, Mapping):
                        raise TypeError(f"{self} must return or yield dicts, one for each new row.")
                    family.append(kept | snapshot(child))
            families.append(family)
        return rows.holding({_CHILDREN: families})


class _Children(Selection):
    rowwise = True

    def __init__(self, families: CensusPlan, context: Context) -> None:
        self._counts, self._key = RowCounts(families, context), context.path
        super().__init__(families, self._counts.total)
        self.lost, self.order_key = self._counts.empty_rows, [families.digest]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        parents, ordinals = self._counts.find(positions)
        needed, which, taken = np.unique(parents, return_inverse=True, return_counts=True)
        work = fetcher.share(self._key, self.upstream, needed, taken < self._counts.counts(needed))
        return lambda: _children(work(), which, ordinals)

    def before(self, items: Ints) -> Ints:
        return self._counts.before(items)

    def take_census(self, fact: Fact, stop: int = ENDLESS) -> str:
        measure = functools.partial(_of_each_child, fact)
        return self.upstream.take_census(fact.after("each child", measure, None))

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        parents, ordinals = self._counts.find(positions)
        needed, which = np.unique(parents, return_inverse=True)
        facts, bounds = columns.flatten(self.upstream.facts(key, needed))
        return columns.take(facts, bounds[which] + ordinals)

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "turned into no rows"} if self.lost else {}


def _family_sizes(families: Rows) -> pa.Array:
    return pa.array(map(len, families.columns[_CHILDREN]), pa.int32())


def _children(families: Rows, which: Ints, ordinals: Ints) -> Rows:
    lists = families.columns[_CHILDREN]
    records = [lists[row][n] for row, n in zip(which.tolist(), ordinals.tolist(), strict=True)]
    return families.holding({}).take(which).holding(columns_from(records)).salted(ordinals)


def _of_each_child(fact: Fact, families: Rows) -> pa.Array:
    counts = _family_sizes(families).to_numpy().astype(np.int64)
    if not counts.any():
        return columns.as_lists(pa.nulls(0), counts)
    children = _children(families, np.repeat(span(0, len(counts)), counts), runs(0, counts))
    return columns.as_lists(fact.measure(children), counts)
