"""The plan of a `Mix` whose sources are given as a list."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data.rows import Rows
from pipeline.planning import order
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins, SourceRow
from pipeline.planning.passes import Passes
from pipeline.planning.plan import Fact, Plan, SourceFact, Work
from pipeline.planning.short_passes import passes_of
from pipeline.planning.weave import Weave
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, distinct, find, groups, offsets, span
from pipeline.util.memo import lazy
from stages.mix.patterns import Pattern, Quotas, apportioned, rounded
from stages.mix.weaving import Woven, without_rows
from stages.shuffle import LANES


class Listed(Woven):
    """So many rows of each source, spread evenly. `index` counts through all the sources."""

    def __init__(self, mix: Weave, context: Context) -> None:
        self._mix, self._sources, self._firsts, orders = mix, list[Passes](), [], []
        places = [context.but(path=(*context.path, n)) for n in range(len(mix.sources))]
        chains = [at.bind(each) for at, each in zip(places, mix.sources, strict=True)]
        apart = context.setting("twins apart", True)
        for twin in _twins(mix.sources, [chain[-1] for chain in chains]) if apart.value else ():
            places[twin] = places[twin].but(names=(*context.names, f"source {twin}"))
            chains[twin] = places[twin].bind(mix.sources[twin])
        for inside, chain, stages in zip(places, chains, mix.sources, strict=True):
            end = inside.but(path=(*inside.path, len(stages)), upstream=stages)
            self._sources.append(passes_of(chain[-1], ENDLESS, end))
            self._firsts.append(chain[-1])
            orders.append(order.ordering(stages, chain))
        super().__init__(self._sources, mix, context)
        self._context = context
        self._indices = offsets([plan.layout.indices for plan in self._firsts])
        files = [plan.layout.files_of for plan in self._firsts]
        self.layout = self.layout.but(files_of=functools.partial(_files_of, files, self._indices))
        if any(plan.layout.index_limit for plan in self._firsts):
            self.layout = self.layout.but(index_limit=int(self._indices[-1]))
        weights, until = mix.phases[0]
        self.size_bound = until if isinstance(until, int) else ENDLESS
        options = {"weights": weights, "until": until, "seed": mix.seed}
        self.order_key = options | {"sources": _sources_mark(orders), apart.name: apart}
        self.order_key |= self.settings

    @lazy
    def patterns(self) -> Sequence[Pattern]:
        return [Quotas(self._counts, self._mix.seed)]

    def labelled(self, work: Work, number: int) -> Work:
        return functools.partial(_labelled, work, int(self._indices[number]), number)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        found = []
        for plan, first in zip(self.inputs(), self._indices.tolist(), strict=False):
            own = fact
            if fact.reads_index:  # it sees the `index` that counts through all the sources
                measure = functools.partial(_measure_from, first, fact.measure)
                own = fact.through(("first index", first), measure, ())
            found += plan.at_sources(own)
        return found

    def traced(self, origins: Origins, number: int) -> Origins:
        return origins._replace(index=origins.index + self._indices[number])

    def within(self, row: SourceRow, number: int) -> SourceRow | None:
        first, stop = self._indices[number : number + 2].tolist()
        return row._replace(index=row.index - first) if first <= row.index < stop else None

    def seek_points(self) -> Ints | None:
        """Few enough blocks that starting each inside a row group of every source costs little."""
        cuts = [plan.seek_points() for plan in self._firsts]
        if any(each is None for each in cuts) or any(p.layout.whole_blocks for p in self._firsts):
            return None
        count = sum(len(each) - 1 for each in cuts if each is not None)
        blocks = max(min(count, LANES), count // (4 * len(cuts)), 1)
        return distinct(span(0, blocks + 1) * self.size // blocks)

    def dropped(self) -> int:
        return sum(map(Passes.dropped_until, self._sources, self._counts))

    def notes(self) -> Mapping[str, int | str]:
        return {
            f"source {number}": f"{count / max(self.size, 1):.1%} share "
            f"in {count / max(first.size, 1):.2f} passes"
            for number, (first, count) in enumerate(zip(self._firsts, self._counts, strict=True))
        }

    @lazy
    def _counts(self) -> list[int]:
        """How many rows to take from each source."""
        given, until = self._mix.phases[0]
        is_stated = given is not None and isinstance(until, int)
        sizes = [plan.count(1) if is_stated else plan.size for plan in self._firsts]
        if until is None or (given is None and not isinstance(until, int)):
            return sizes
        weights: Any = sizes if given is None else rounded(given)
        for number, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
            if not size and (weight or not any(weights)) and until not in ("first", 0):
                raise without_rows(self._mix, number, self.layout.split, self._context)
        return apportioned(sizes, weights, until)

    def first_pass(self, number: int, limit: int) -> int:
        return self._firsts[number].count(limit)


def _twins(sources: Sequence[Sequence[Any]], plans: Sequence[Plan]) -> set[int]:
    """The sources that have as many rows as an earlier one, and the same seed for them."""
    first_with: dict[tuple[Any, ...], int] = {}
    twins = set()
    for number, (stages, plan) in enumerate(zip(sources, plans, strict=True)):
        traits = Traits.of(stages)
        for stage in (*traits.reshuffled, *traits.random):
            key = type(stage), getattr(stage, "seed", None), plan.layout.source_rows
            if first_with.setdefault(key, number) != number:
                twins.add(number)
    return twins


def _files_of(each: Sequence[Any], first_indices: Ints, index: Ints) -> np.ndarray:
    files, (sources, within) = np.full(len(index), None), find(first_indices, index)
    for source, at in groups(sources):
        files[at] = each[source] and each[source](within[at])
    return files


def _measure_from(first_index: int, measure: Any, rows: Rows) -> Any:
    return measure(rows.but(index=rows.index + first_index))


def _labelled(work: Work, first_index: int, number: int) -> Rows:
    rows = work()
    return rows.but(index=rows.index + first_index).salted(number)


def _sources_mark(orders: list[order.Ordering]) -> order.Mark:
    """Stands for the stages that order each source's rows."""

    def differs(saved: list[Any]) -> str | None:
        if len(saved) != len(orders):
            return f"{len(saved)} sources"
        found = enumerate(map(order.difference, saved, orders))
        texts = (f"another source {number}, whose state {text}" for number, text in found if text)
        return next(texts, None)

    def inner(saved: Any) -> Iterable[tuple[list[Any], order.Ordering]]:
        return zip(saved, orders, strict=False) if isinstance(saved, list) else ()

    return order.Mark(lambda: list(map(order.describe, orders)), differs, orders, inner)
