"""A source's rows as the planner sees them: in row groups, and the row groups in shards.

A row group (or block) can be read forward from its start. A shard is a file, or whatever else is
replaced as a whole, and a census is stored per shard.
"""

from __future__ import annotations

import threading
from collections.abc import (
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.columns import Column
from pipeline.data.datatypes import struct_fields, without_views
from pipeline.data.rows import FILE, Rows
from pipeline.planning.layout import Layout, piece_rows
from pipeline.planning.origins import Origins, SourceRow
from pipeline.planning.plan import Fact, Root, RowFetcher, Work
from pipeline.planning.plans import done, then
from pipeline.util import jobs
from pipeline.util.integers import Ints, distinct, find, groups, offsets, span

Pieces = Generator[Mapping[str, Column], None, None]

_WORTH_KEEPING = 0.25  # the share of a piece that is in use
_OPEN_FILE_BYTES = 2 * 2**20  # about a page and a dictionary


class Alignment(NamedTuple):
    """Marks that each stand for some rows in their order, wherever those are kept.

    A mark begins with the number of those rows, and a space.
    """

    own: frozenset[str]
    written_from: frozenset[str]  # those that `write` has made these of, row for row, at any remove

    @classmethod
    def of(cls, size: int, own: Iterable[str], written_from: Iterable[str] = ()) -> Alignment:
        """Given hashes of `size` rows. Rows do not line up with more or fewer that they came of."""
        alike = (mark for mark in written_from if mark.startswith(f"{size} "))
        return cls(frozenset(f"{size} {each}" for each in own), frozenset(alike))

    @property
    def all(self) -> frozenset[str]:
        """The marks of all that these rows line up with."""
        return self.own | self.written_from


class Shards(Root):
    """A source's rows. It is made once for a pipeline, and serves all its epochs and ranks."""

    index_is_position = True
    """Whether a row's `index` is its position here. A `Cache` keeps the one from upstream."""

    seekable = True
    """Whether a row group can be read without those before it."""

    random_access = False
    """Whether `rows_at` works."""

    sample_rows = 2**20
    """How many rows are cheap to read for a look."""

    def __init__(self, shards: Sequence[Sequence[int]], layout: Layout) -> None:
        """`shards` lists the sizes of each shard's row groups."""
        sizes = np.concatenate([np.zeros(0, np.int64), *shards]).astype(np.int64)
        self.group_bounds = offsets(sizes)
        self.first_groups = offsets([len(sizes) for sizes in shards])
        self.shard_bounds = self.group_bounds[self.first_groups]
        self.first_indices = self.shard_bounds  # what each shard's `index` values count from
        size, declared = int(self.group_bounds[-1]), list(layout.schema or ())
        fields = layout.struct_fields | struct_fields(declared)
        super().__init__(
            size, layout.but(source_rows=size, source_blocks=len(sizes), struct_fields=fields)
        )
        self.piece_rows = piece_rows(layout.row_bytes)
        # Rows cannot be taken from view types, so those are decoded to plain ones and cast back.
        views = [field for field in declared if without_views(field.type) != field.type]
        self.finish: Callable[[Rows], Rows] | None = partial(_cast, views) if views else None

    def decode(self, group: int, names: Collection[str] | None) -> Pieces:
        """A row group in pieces of a few megabytes, with at least the named columns."""
        raise NotImplementedError

    def rows_at(self, positions: Ints) -> Rows:
        """The rows at these ascending positions, without decoding the others."""
        raise NotImplementedError

    def lengths_at(self, positions: Ints, column: str) -> Ints | None:
        """The lengths of these rows' lists, if they are known without reading the rows."""
        return None

    def before_census(self) -> None:
        """Do once whatever each helper in a census would otherwise do for itself."""

    def identity(self, shard: int) -> Any:
        """Something that changes whenever a shard's rows do; None if there is no such thing."""
        return None

    def earlier_identities(self, shard: int) -> Iterator[Any]:
        """What a shard's `identity` may have been before later shards brought further columns."""
        return iter(())

    def column_names(self) -> Collection[str] | None:
        """The columns, if they are known without reading a row."""
        return self.layout.schema and self.layout.schema.names

    def alignment(self) -> Alignment:
        """Which files these rows are known to line up with."""
        return Alignment(frozenset(), frozenset())

    def labelled(self, rows: Rows) -> Rows:
        """Rows that have just been decoded, each marked with its file."""
        files_of = self.layout.files_of
        return rows.marked(FILE, files_of(rows.index)) if files_of else rows

    def is_quick_to_measure(self, fact: Fact) -> bool:
        """Whether a fact about all rows can be had without reading them, as from an index."""
        first = span(0, self.count(1))
        return bool(fact.from_lengths and self.lengths_at(first, fact.from_lengths[0]) is not None)

    def are_slight(self, names: Collection[str]) -> bool:
        """Whether some columns of a row group cost next to nothing to read, beside its rows."""
        return False

    def cursor(
        self, group: int, stop: threading.Event, names: Collection[str] | None = None
    ) -> Cursor:
        """A cursor at the start of a row group."""
        start, end = self.group_bounds[group : group + 2].tolist()
        return Cursor(self.decode(group, names), start, end, stop)

    def pieces(
        self, positions: Ints, names: Collection[str] | None, stop: threading.Event
    ) -> Generator[Rows, None, None]:
        """The rows at ascending positions, a few at a time and in their declared types."""
        for group, at in groups(find(self.group_bounds, positions)[0]):
            cursor = self.cursor(group, stop, names)
            try:
                for rows in map(self.labelled, cursor.read(positions[at])):
                    yield self.finish(rows) if self.finish else rows
            finally:
                cursor.close()

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        rows = fetcher.fetch(self, positions)
        work = done(rows if fetcher.rehearsing else self.labelled(rows))
        return then(work, self.finish) if self.finish else work

    def trace(self, positions: Ints) -> Origins:
        files_of, rows = self.layout.files_of, find(self.shard_bounds, positions)[1]
        return Origins.of(positions, files_of(positions) if files_of else [None] * len(rows), rows)

    def holding(self, row: SourceRow, stop: int) -> Ints:
        if self.inputs() or not self.index_is_position:
            return super().holding(row, stop)
        is_here = row.source is None and 0 <= row.index < self.count(stop)
        return span(row.index, row.index + is_here)

    def seek_points(self) -> Ints | None:
        return distinct(self.group_bounds) if self.seekable else None


def in_runs(pieces: Iterator[Rows], sizes: Iterable[int]) -> Iterator[Rows]:
    """The rows of some pieces, cut anew into runs of these sizes."""
    held: list[Rows] = []
    for size in sizes:
        count = sum(map(len, held))
        while count < size:
            held.append(next(pieces))
            count += len(held[-1])
        cut = len(held[-1]) - (count - size)
        run, held = [*held[:-1], held[-1][:cut]], [held[-1][cut:]] * (count > size)
        yield Rows.concat(run)


def _cast(fields: list[pa.Field], rows: Rows) -> Rows:
    present = [field for field in fields if field.name in rows.columns]
    cast = {field.name: rows.arrow(field.name, "The source").cast(field.type) for field in present}
    return rows.holding({**rows.columns, **cast})


class Cursor:
    """Moves forward through one row group, and keeps the piece that it decoded last."""

    def __init__(self, pieces: Pieces, start: int, end: int, stop: threading.Event) -> None:
        self._pieces, self._group, self._stop = pieces, (start, end), stop
        self._piece, self._open = Rows.at(span(start, start), {}), True
        self._start = self._end = self._next = start
        self.weight = 0  # about how many bytes it holds

    @property
    def passed(self) -> int:
        """How many rows a new cursor would have to decode to get here."""
        return self._next - self._group[0]

    def can_read(self, positions: Ints) -> bool:
        """Whether the rows at these ascending positions are still ahead."""
        return bool(self._start <= positions[0] and (self._open or positions[-1] < self._end))

    def read(self, positions: Ints) -> Iterator[Rows]:
        """The rows at these ascending positions, piece by piece."""
        while len(positions):
            while positions[0] >= self._end:
                self._advance()
            count = int(positions.searchsorted(self._end))
            here, positions = positions[:count], positions[count:]
            first, stop = int(here[0]) - self._start, int(here[-1]) + 1 - self._start
            self._next = self._start + stop
            # A slice keeps the whole piece in memory, so a few rows of it are copied.
            if stop - first == count and count >= _WORTH_KEEPING * len(self._piece):
                yield self._piece[first:stop]
            else:
                yield self._piece.take(here - self._start)

    def shrink(self, most_bytes: int) -> None:
        """Close the file, and keep only as many of the next rows as fit in so many bytes."""
        self.close()
        fitting = most_bytes * len(self._piece) // max(self._piece.weight(), 1)
        kept = span(self._next, min(self._next + fitting, self._end))
        self._piece = self._piece.take(kept - self._start)
        self._start, self._end, self.weight = (
            self._next,
            self._next + len(kept),
            self._piece.weight(),
        )

    def close(self) -> None:
        """Close the file."""
        self._open = False
        self._pieces.close()

    def _advance(self) -> None:
        with jobs.stopped_by(self._stop):
            jobs.stop_if_unwanted()
            fields = next(self._pieces)
            self._start, self._end = self._end, self._end + len(next(iter(fields.values())))
            self._piece = Rows.at(span(self._start, self._end), fields)
            if self._end == self._group[1]:
                next(self._pieces, None)  # lets the source make its last checks, and close
                self._open = False
        self.weight = self._piece.weight() + _OPEN_FILE_BYTES * self._open
