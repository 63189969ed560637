"""The plan of a `Mix`: which source each row comes from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from pipeline.data.datatypes import SchemaConflictError, common_type
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Junction, Mapped
from pipeline.util.integers import (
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
from pipeline.util.memo import lazy
from stages.repeat import Passes
from stages.shuffle import LANES

_WINDOW = 8192
_NEIGHBOURS = 16


class Woven(Junction):
    """So many rows of each source, spread evenly over the whole."""

    def __init__(
        self,
        sources: list[Passes],
        firsts: list[Plan],
        counts: Callable[[], list[int]],
        seed: int,
        context: Context,
    ) -> None:
        layouts = [source.layout for source in sources]
        self._starts = offsets([layout.source_rows for layout in layouts])
        schema = _union([layout.schema for layout in layouts])
        weight = sum(layout.row_bytes for layout in layouts) // len(layouts)
        paddings = [layout.padding for layout in layouts if layout.padding]
        super().__init__(
            ENDLESS,
            Layout(
                schema,
                source_rows=int(self._starts[-1]),
                row_bytes=weight,
                shuffled_rows=max(layout.shuffled_rows for layout in layouts),
                split=layouts[0].split,
                python=any(layout.python for layout in layouts),
                remote=any(layout.remote for layout in layouts),
                padding=min(paddings, key=lambda each: each.id is None, default=None),
                struct_fields=frozenset().union(*(each.struct_fields for each in layouts)),
            ),
        )
        self._sources, self._firsts, self._count, self._seed = sources, firsts, counts, seed
        self._branches = [_conformed(source, schema) for source in sources]
        self._recent = context.recent("weaves", 3 * LANES)

    @lazy
    def _counts(self) -> list[int]:
        return self._count()

    def count(self, limit: int) -> int:
        return min(sum(self._counts), limit)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        numbers, within = np.divmod(items, _WINDOW)
        routes = np.empty((2, len(items)), np.int64)
        for number, at in groups(numbers):
            routes[:, at] = self._recent(self._weave, number)[:, within[at]]
        return routes[0], routes[1]

    def branch(self, number: int) -> Plan:
        return self._branches[number]

    def labelled(self, work: Work, number: int) -> Work:
        return functools.partial(_labelled, work, int(self._starts[number]), number)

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


def _labelled(work: Work, first_index: int, number: int) -> Rows:
    rows = work()
    return rows.but(index=rows.index + first_index).salted(number)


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
    return Mapped(source, change, content_key=str(schema), schema=schema, reads=(), writes=added)


def _conform(schema: pa.Schema, rows: Rows) -> Rows:
    def column(field: pa.Field) -> pa.Array:
        if field.name in rows.columns:
            return rows.arrow(field.name, "Mix").cast(field.type)
        return pa.nulls(len(rows), field.type)

    return rows.holding({field.name: column(field) for field in schema})
