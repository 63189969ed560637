"""What the plans of all mixes have in common: following patterns through several sources."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.data.datatypes import SchemaConflictError, common_type
from pipeline.data.media import Media
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan, RowFetcher, Work
from pipeline.planning.plans import Junction, Mapped
from pipeline.planning.weave import Weave
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Ints, capped, find, groups, offsets
from pipeline.util.memo import lazy
from pipeline.util.sizes import SIZES
from stages.mix.patterns import Pattern
from stages.mix.token_shares import TokenShares
from stages.shuffle import LANES


class Woven(Junction):
    """The items of several endless plans, in one pattern after another."""

    def __init__(self, sources: Sequence[Plan], mix: Weave, context: Context) -> None:
        layouts = [source.layout for source in sources]
        paddings = [layout.padding for layout in layouts if layout.padding]
        schema = None if layouts[0].batched else _union([layout.schema for layout in layouts])
        super().__init__(
            ENDLESS,
            Layout(
                schema,
                source_rows=sum(layout.source_rows for layout in layouts),
                row_bytes=sum(layout.row_bytes for layout in layouts) // len(layouts),
                shuffled_rows=max(layout.shuffled_rows for layout in layouts),
                widest_row_bytes=sum(each.most_row_bytes for each in layouts) // len(layouts),
                known_columns=frozenset().union(*(each.known_columns for each in layouts)),
                moving=next(filter(None, (each.moving for each in layouts)), None),
                is_plain=not mix.names and all(layout.is_plain for layout in layouts),
                split=layouts[0].split,
                media=Media.of_all(layout.media for layout in layouts),
                window_parts=context.window_parts,
                python=any(layout.python for layout in layouts),
                remote=any(layout.remote for layout in layouts),
                padding=min(paddings, key=lambda each: each.id is None, default=None),
                struct_fields=frozenset().union(*(each.struct_fields for each in layouts)),
            ),
        )
        self._schema = schema
        self._branches = self._conformed(sources)
        self._recent = context.recent("weaves", 3 * LANES)
        self._mix, self._epoch = mix, context.epoch
        self._going_on = context.setting("sources go on", True)
        checking = context.setting("checks shares", True)
        self.settings = {each.name: each for each in (self._going_on, checking)}
        self._token_shares = TokenShares(mix, sources if checking.value else (), context)

    def _conformed(self, sources: Sequence[Plan]) -> list[Plan]:
        return [_conformed(source, self._schema) for source in sources]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        if self._token_shares.unchecked and not fetcher.rehearsing and not self.layout.batched:
            for number, there, _ in self._routes(positions):
                self._token_shares.check(number, int(there.max()))
        return super().read(positions, fetcher)

    def first_pass(self, number: int, limit: int) -> int:
        """The items in one pass over a source, or `limit` if there are that many."""
        raise NotImplementedError

    @lazy
    def _skipped(self) -> Ints:
        """For each source, the items that earlier epochs took and that this one goes on after.

        That is for a source in a fixed order, of which an epoch uses a part. If nothing in the
        recipe changes with the epoch, as in an evaluation, the same part is what is meant.
        """
        mix, skipped = self._mix, np.zeros(len(self._branches), np.int64)
        each = list(map(Traits.of, mix.sources))
        varies = mix.is_reshuffled or any(traits.reshuffled for traits in each)
        if not (self._epoch and self._going_on.value and varies) or mix.gives_each_once:
            return skipped
        for number, traits in enumerate(each):
            if traits.reshuffled or self.endless:
                continue
            count = int(self.taken(self.size)[number])
            if count and self.first_pass(number, count + 1) > count:
                if mix.is_reshuffled:
                    skipped[number] = count * self._epoch
                elif not traits.shuffled:
                    raise self._refusal_of_part(number)
        return skipped

    def _refusal_of_part(self, number: int) -> ValueError:
        name = self._mix.name_of(number)
        return ValueError(
            f"Each epoch would use the same first rows of source {name} of {self._mix}, and never "
            "its others. Give that source a Shuffle, or Take if those rows are meant."
        )

    @lazy
    def patterns(self) -> Sequence[Pattern]:
        """Each goes on in every source where the one before it stopped."""
        raise NotImplementedError

    def count(self, limit: int) -> int:
        return min(capped(sum(pattern.size for pattern in self.patterns)), limit)

    def route(self, items: Ints) -> tuple[Ints, Ints]:
        routes = np.empty((2, len(items)), np.int64)
        phases, within = find(self._starts, items)
        for phase, inside in groups(phases):
            numbers, places = np.divmod(within[inside], SIZES.weave_rows)
            for number, at in groups(numbers):
                routes[:, inside[at]] = self._recent(self._window, (phase, number))[:, places[at]]
        return routes[0], routes[1] + self._skipped[routes[0]]

    def branch(self, number: int) -> Plan:
        return self._branches[number]

    def inputs(self) -> Sequence[Plan]:
        return self._branches

    def taken(self, items: int) -> Ints:
        """How many of the first items each source gives."""
        phase, within = (int(each[0]) for each in find(self._starts, np.array([items])))
        number, place = divmod(within, SIZES.weave_rows)
        taken = self._before[phase] + self.patterns[phase].taken(number * SIZES.weave_rows)
        if place:
            sources = self._recent(self._window, (phase, number))[0, :place]
            taken += np.bincount(sources, minlength=len(taken))
        return np.asarray(taken)

    @lazy
    def _starts(self) -> Ints:
        return offsets([pattern.size for pattern in self.patterns[:-1]])

    @lazy
    def _before(self) -> np.ndarray:
        """For each pattern, how many items each source has given before it."""
        counts = [pattern.taken(pattern.size) for pattern in self.patterns[:-1]]
        return np.cumsum([np.zeros(len(self._branches), np.int64), *counts], axis=0)

    def _window(self, key: tuple[int, int]) -> Ints:
        sources, items = self.patterns[key[0]].window(key[1], SIZES.weave_rows)
        return np.stack([sources, items + self._before[key[0]][sources]])


def without_rows(mix: Weave, number: int, is_split: bool, context: Context) -> ValueError:
    """The error for a source that has a share, and nothing to fill it with."""
    where = " on some rank; put SplitByNode after Mix" if is_split else ""
    if is_split and context.virtual_ranks > 1:
        where += f", or give GlobalBatch fewer virtual_ranks than {context.virtual_ranks}"
    return ValueError(f"Source {mix.name_of(number)} of {mix} has a share, but no rows{where}.")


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
