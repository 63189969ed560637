"""Several sources side by side."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Collection, Generator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core import Source
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Fact, Plan, RowFetcher, Work
from pipeline.planning.shape import Shape
from pipeline.scanning.shards import Alignment, Shards, in_runs
from pipeline.stage.base import Swaps
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints, run_sizes, span


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Zip(Source):
    """A source with the columns of several, joined by position. They may have any files.

    A census reads only the sources whose columns it needs. A folder that `write` made is refused
    beside other files than those that it was made from.

    >>> import datasets
    >>> from stages import FromDataset
    >>> a, b = (FromDataset(datasets.Dataset.from_dict(c)) for c in ({"x": [1, 2]}, {"y": [3, 4]}))
    >>> list(Zip(a, b))
    [{'x': 1, 'y': 3}, {'x': 2, 'y': 4}]
    """

    sources: tuple[Source, ...]

    def __init__(self, *sources: Source) -> None:
        for source in sources:
            if not isinstance(source, Source) or Shape([source]).weave:
                raise TypeError(
                    f"Zip takes plain sources, such as ReadParquet(...), not {source!r}. Put other "
                    "stages after Zip, or write their rows first."
                )
            source._traits_so_far().require_counted_files("Zip")
        if len(sources) < 2:
            raise TypeError("Zip takes two or more sources, as in Zip(corpus, scores).")
        self._settle("sources", sources)

    def _show(self, value: Any) -> str:
        return ", ".join(map(str, value))

    def _traits(self, upstream: Traits) -> Traits:
        return Traits.joined([source._traits(upstream) for source in self.sources])

    def _renewed(self, swaps: Swaps) -> Zip:
        sources: list[Any] = [source._renewed(swaps) for source in self.sources]
        return self if all(map(operator.is_, sources, self.sources)) else Zip(*sources)

    def _open(self, context: Context) -> Shards:
        places = (context.but(path=(*context.path, number)) for number in range(len(self.sources)))
        sides = [source._open(place) for source, place in zip(self.sources, places, strict=True)]
        self._require_fitting(sides)
        return _Zipped(sides)

    def _require_fitting(self, sides: list[Shards]) -> None:
        for source, side in zip(self.sources, sides, strict=True):
            if not side.seekable:
                raise ValueError(f"Zip cannot seek in {source}. Write its rows to files first.")
            if side.size != sides[0].size:
                raise ValueError(
                    f"Zip joins rows by position, but {self.sources[0]} has {sides[0].size:,} rows "
                    f"and {source} has {side.size:,}."
                )
        # What was written from other rows must go back to a side that was not, if there is one.
        marks = [side.alignment() for side in sides]
        origins = [each.all for each in marks if each.written_from <= each.own] or [marks[0].all]
        for source, own in zip(self.sources, marks, strict=True):
            if all(origin and not origin & own.all for origin in origins) and own.written_from:
                raise ValueError(
                    f"Zip: {source} was written from other files than those beside it, or from "
                    "another order of them, or through a FlatMap, or its parts are out of order. "
                    "So its rows do not line up with theirs."
                )
        _require_apart([side.column_names() or () for side in sides])


class _Zipped(Shards):
    """Its shards and row groups are those of the side in which it is costliest to seek."""

    def __init__(self, sides: Sequence[Shards]) -> None:
        self._sides, layouts = sides, [side.layout for side in sides]
        lead = max(sides, key=lambda side: _cost_of_seeking(side, side.layout.row_bytes))
        widest = max(sides, key=lambda side: _cost_of_seeking(side, side.layout.most_row_bytes))
        sizes: Any = np.split(np.diff(lead.group_bounds), lead.first_groups[1:-1])
        schemas: list[Any] = [layout.schema for layout in layouts]
        layout = layouts[0].but(
            schema=None if None in schemas else pa.schema(f for each in schemas for f in each),
            struct_fields=frozenset().union(*(each.struct_fields for each in layouts)),
            row_bytes=sum(each.row_bytes for each in layouts),
            widest_row_bytes=sum(each.widest_row_bytes for each in layouts),
            moving=next(filter(None, (each.moving for each in layouts)), None),
            remote=any(each.remote for each in layouts),
            whole_blocks=lead.layout.whole_blocks,
            blocks_vary=not np.array_equal(lead.group_bounds, widest.group_bounds),
        )
        super().__init__(sizes, layout)
        self.content_key = [side.content_key for side in sides]
        self.order_key = {"the source whose row groups count": sides.index(lead)}
        for number, side in enumerate(sides):
            options = (side.order_key or {}).items()
            self.order_key |= {f"{name} of source {number}": option for name, option in options}

    def inputs(self) -> Sequence[Plan]:
        return self._sides

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        fetcher.note(self, positions)
        return functools.partial(_made, [side.read(positions, fetcher) for side in self._sides])

    def pieces(
        self, positions: Ints, names: Collection[str] | None, stop: threading.Event
    ) -> Generator[Rows, None, None]:
        sizes = run_sizes(len(positions), self.piece_rows)
        with contextlib.ExitStack() as stack:
            each = [
                stack.enter_context(contextlib.closing(side.pieces(positions, names, stop)))
                for side in self._holding(names)
            ]
            yield from map(_joined, zip(*(in_runs(pieces, sizes) for pieces in each), strict=True))

    def _holding(self, names: Collection[str] | None) -> Sequence[Shards]:
        """The sides that may have one of some columns, or else the lightest."""
        if names is None:
            return self._sides
        known = ((side, side.column_names()) for side in self._sides)
        sides = [side for side, own in known if own is None or not set(own).isdisjoint(names)]
        return sides or [min(self._sides, key=lambda side: side.layout.row_bytes)]

    def lengths_at(self, positions: Ints, column: str) -> Ints | None:
        side, *others = self._holding([column])
        return None if others else side.lengths_at(positions, column)

    def is_quick_to_measure(self, fact: Fact) -> bool:
        side, *others = self._holding(fact.columns)
        return not others and side.is_quick_to_measure(fact)

    def before_census(self) -> None:
        for side in self._sides:
            side.before_census()

    def identity(self, shard: int) -> Any:
        """For each side, its shards that hold these rows, and where in the first they begin."""
        start, stop = self.shard_bounds[shard : shard + 2].tolist()
        identities: list[Any] = [stop - start]
        for side in self._sides:
            first = int(np.searchsorted(side.shard_bounds, start, "right")) - 1
            last = int(np.searchsorted(side.shard_bounds, stop))
            own = [side.identity(number) for number in span(first, last).tolist()]
            if None in own:
                return None
            identities.append([start - int(side.shard_bounds[first]), own])
        return identities

    def column_names(self) -> Collection[str] | None:
        each = [side.column_names() for side in self._sides]
        return None if None in each else [name for names in each for name in names or ()]

    def alignment(self) -> Alignment:
        each = zip(*(side.alignment() for side in self._sides), strict=True)
        return Alignment(*(frozenset().union(*marks) for marks in each))

    def trace(self, positions: Ints) -> Origins:
        return self._sides[0].trace(positions)


def _cost_of_seeking(side: Shards, row_bytes: int) -> tuple[bool, int]:
    groups = max(len(side.group_bounds) - 1, 1)
    return side.layout.whole_blocks, row_bytes * side.size // groups


def _made(works: Sequence[Work]) -> Rows:
    return _joined([make() for make in works])


def _joined(sides: Sequence[Rows]) -> Rows:
    fields = {name: column for rows in sides for name, column in rows.columns.items()}
    if len(fields) < sum(len(rows.columns) for rows in sides):
        _require_apart([rows.columns for rows in sides])
    return sides[0].holding(fields)


def _require_apart(each: Sequence[Collection[str]]) -> None:
    names = [name for own in each for name in own]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"Zip: several sources have {twice}. Leave those out of one, with columns."
        )
