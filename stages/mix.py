"""Several sources as one."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline.context import Context
from pipeline.core import Pipeline, Source
from pipeline.datatypes import SchemaConflictError, common_type
from pipeline.integers import (
    ENDLESS,
    Ints,
    distinct,
    generator,
    groups,
    inverse,
    offsets,
    runs,
    span,
)
from pipeline.plan import Junction, Layout, Mapped, Plan
from pipeline.rows import Rows
from pipeline.stage import Traits
from stages.repeat import Passes
from stages.shuffle import LANES

_WINDOW = 8192
_NEIGHBOURS = 16


@dataclasses.dataclass(frozen=True, repr=False)
class Mix(Source):
    """The rows of several pipelines, woven so that their shares hold all through the epoch.

    Without weights, every row comes once. Weights count rows, and need `until`: `"first"` stops
    when a source runs out, `"all"` when the last one has, and a number after so many rows. A source
    that runs out starts again, with a new order if it has a `Shuffle`. `index` counts through the
    sources as if they were one.

    >>> from stages import FromIterable
    >>> a, b = FromIterable(lambda: [{"x": "a"}] * 6), FromIterable(lambda: [{"x": "b"}])
    >>> [len(Mix([a, b], [2, 1], until)) for until in ("first", "all", 100)]
    [3, 9, 100]
    """

    pipelines: Sequence[Pipeline]
    weights: Sequence[float] | None = None
    until: Literal["first", "all"] | int | None = None
    _: dataclasses.KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        given = () if isinstance(self.pipelines, Pipeline) else tuple(self.pipelines)
        if not given or not all(isinstance(each, Pipeline) for each in given):
            raise TypeError("Mix takes a list of one or more pipelines.")
        self._settle("pipelines", given)
        self._require_count("seed", least=0)
        if isinstance(self.until, numbers.Number):
            self._require_count("until", least=0)
        else:
            self._require_choice("until", ("first", "all", None))
        if self.weights is not None:
            weights = tuple(map(float, self.weights))
            self._settle("weights", weights)
            if (
                len(weights) != len(given)
                or not any(weights)
                or not all(0 <= w < math.inf for w in weights)
            ):
                raise ValueError(
                    f"Mix needs a weight of 0 or more for each of its {len(given)} pipelines, and "
                    f"not all 0, but got {list(weights)}."
                )
            if self.until is None:
                raise ValueError(
                    "Mix with weights needs until: 'first', 'all' or a number of rows."
                )
        self._traits(Traits())

    def _show(self, value: Any) -> str:
        return f"{len(value)} sources" if value is self.pipelines else super()._show(value)

    def _traits(self, upstream: Traits) -> Traits:
        each = [pipeline._traits_so_far() for pipeline in self.pipelines]
        for traits in each:
            self._require_rows(traits)
            if traits.endless and (self.weights is None or self.until == "all"):
                raise ValueError(
                    f"{self} would never end, because of {traits.endless}. Remove that, and give "
                    "Mix weights and a number for until: it repeats its sources by itself."
                )
        if all(traits.endless for traits in each) and self.until == "first":
            raise ValueError(f"No source of {self} runs out. Give until a number of rows.")
        splits = {t.split and dataclasses.replace(t.split, level="shard") for t in each}  # type: ignore[type-var]
        if len(splits) > 1:
            raise ValueError(
                f"The sources of {self} are split differently. Put SplitByNode after Mix."
            )
        merged = {
            field.name: next(filter(None, (getattr(traits, field.name) for traits in each)), None)
            for field in dataclasses.fields(Traits)
        }
        random = tuple(stage for traits in each for stage in traits.random)
        multiplied = merged["multiplied"] or (None if self.until in (None, "first") else self)
        return Traits().but(
            **{**merged, "endless": None, "random": random, "multiplied": multiplied}
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        sources, firsts, order = [], [], []
        for number, pipeline in enumerate(self.pipelines):
            inside, stages = context.but(path=(*context.path, number)), pipeline._stages
            chain = inside.bind(stages)
            end = inside.but(path=(*inside.path, len(stages)), upstream=stages)
            sources.append(Passes(chain[-1], ENDLESS, end))
            firsts.append(chain[-1])
            order.append([plan.signature for plan in chain if plan.signature])
        counts = self._counts(
            [plan.size for plan in firsts], split=bool(self._traits(Traits()).split)
        )
        plan = _Woven(sources, firsts, counts, self.seed, context)
        plan.signature = [self.weights, self.until, self.seed, order]
        return plan

    def _counts(self, sizes: list[int], split: bool) -> list[int]:
        """How many rows to take from each source."""
        given = sizes if self.weights is None else self.weights
        weights = [
            Fraction(weight / (max(given) or 1)).limit_denominator(10**9) for weight in given
        ]
        if self.weights is None:
            if not isinstance(self.until, int):
                return sizes
            weights = [Fraction(size) for size in sizes]
        for number, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
            if not size and (weight or not any(weights)) and self.until not in ("first", 0):
                where = " on some rank; put SplitByNode after Mix" if split else ""
                raise ValueError(f"Source {number} of {self} has a share, but no rows{where}.")
        shares = [weight / (sum(weights) or 1) for weight in weights]
        ends = [size / share for size, share in zip(sizes, shares, strict=True) if share]
        total = self.until
        if not isinstance(total, int):
            total = math.floor(min(ends)) if total == "first" else math.ceil(max(ends))
        counts = [math.floor(total * share) for share in shares]
        by_remainder = sorted(range(len(sizes)), key=lambda n: counts[n] - total * shares[n])
        for number in by_remainder[: total - sum(counts)]:
            counts[number] += 1
        return counts


class _Woven(Junction):
    def __init__(
        self,
        sources: list[Passes],
        firsts: list[Plan],
        counts: list[int],
        seed: int,
        context: Context,
    ) -> None:
        layouts = [source.layout for source in sources]
        self._starts = offsets([layout.source_rows for layout in layouts])
        total, schema = sum(counts), _union([layout.schema for layout in layouts])
        weight = sum(layout.row_bytes for layout in layouts) // len(layouts)
        super().__init__(
            total,
            Layout(
                schema,
                source_rows=int(self._starts[-1]),
                row_bytes=weight,
                shuffled_rows=max(layout.shuffled_rows for layout in layouts),
                remote=any(layout.remote for layout in layouts),
                pad_id=next((each.pad_id for each in layouts if each.pad_id is not None), None),
            ),
        )
        self._sources, self._firsts, self._counts, self._seed = sources, firsts, counts, seed
        self._branches = [_conformed(source, schema) for source in sources]
        self._recent = context.recent("weaves", 3 * LANES)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        numbers, within = np.divmod(items, _WINDOW)
        routes = np.empty((2, len(items)), np.int64)
        for number, at in groups(numbers):
            routes[:, at] = self._recent(self._weave, number)[:, within[at]]
        return routes[0], routes[1]

    def branch(self, number: int) -> Plan:
        return self._branches[number]

    def label(self, rows: Rows, number: int) -> Rows:
        return Rows(rows.columns, rows.index + self._starts[number], rows.identity).salted(number)

    def inputs(self) -> Sequence[Plan]:
        return self._branches

    def cuts(self) -> Ints | None:
        """Few enough blocks that starting each inside a row group of every source costs little."""
        cuts = [plan.cuts() for plan in self._firsts]
        if any(each is None for each in cuts):
            return None
        count = sum(len(each) - 1 for each in cuts if each is not None)
        blocks = max(min(count, LANES), count // (4 * len(cuts)), 1)
        return distinct(span(0, blocks + 1) * self.size // blocks)

    def dropped(self) -> int:
        total = 0
        for source, first, count in zip(self._sources, self._firsts, self._counts, strict=True):
            passes = int(source.route(span(count - 1, count))[0][0]) + 1 if count else 1
            unused = 0 if first.size == ENDLESS else max(first.size - count, 0)
            total += source.dropped_in(passes) + unused
        return total

    def notes(self) -> Mapping[str, int | str]:
        return {
            f"source {number}": f"{count / max(self.size, 1):.1%} share "
            f"in {count / max(first.size, 1):.2f} passes"
            for number, (first, count) in enumerate(zip(self._firsts, self._counts, strict=True))
        }

    def _taken(self, rows: int) -> Ints:
        """How many of the first rows each source gives: its share of what earlier ones left."""
        taken, left = [], self.size
        for count in self._counts:
            taken.append(rows * count // left if left else 0)
            rows, left = rows - taken[-1], left - count
        return np.array(taken)

    def _weave(self, number: int) -> Ints:
        """The source and the item there, for each row of a window.

        A source's rows fall in equal intervals, and then trade places with their neighbours. A
        pattern could fall in step with a sample-level split, and give each rank other shares.
        """
        before, after = (self._taken(min(n * _WINDOW, self.size)) for n in (number, number + 1))
        counts, random = after - before, generator("mix", self._seed, number)
        jitter, trade = random.random_sample((2, counts.sum()))
        spaced = np.argsort((runs(0, counts) + jitter) / np.repeat(counts, counts), kind="stable")
        traded = np.argsort(span(0, len(spaced)) // _NEIGHBOURS + trade, kind="stable")
        sources = np.repeat(span(0, len(counts)), counts)[spaced[traded]]
        items = runs(before, counts)[inverse(np.argsort(sources, kind="stable"))]
        return np.stack([sources, items])


def _union(schemas: list[pa.Schema | None]) -> pa.Schema | None:
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        if schema is None:
            return None
        for field in schema:
            try:
                types[field.name] = common_type(types.get(field.name, pa.null()), field.type)
            except SchemaConflictError:
                return None  # such values travel as Python objects
    return pa.schema(types)


def _conformed(source: Plan, schema: pa.Schema | None) -> Plan:
    """A source with the types of the mix, and nulls in the columns that only others have."""
    own = source.layout.schema
    if schema is None or own is None or schema == own:
        return source
    added = [name for name in schema.names if name not in own.names]
    change = functools.partial(_conform, schema)
    return Mapped(source, change, recipe=str(schema), schema=schema, reads=(), writes=added)


def _conform(schema: pa.Schema, rows: Rows) -> Rows:
    def column(field: pa.Field) -> pa.Array:
        if field.name in rows.columns:
            return rows.arrow(field.name, "Mix").cast(field.type)
        return pa.nulls(len(rows), field.type)

    return rows.holding({field.name: column(field) for field in schema})
