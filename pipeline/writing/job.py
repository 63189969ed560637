"""Writing a folder: which parts it has, which of those are missing, and making this rank's."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.rows import ERROR, Rows
from pipeline.keys import KEYS
from pipeline.planning.context import Context
from pipeline.scanning.shards import in_runs
from pipeline.stage.base import Stage
from pipeline.stage.failures import Failures
from pipeline.storage.fingerprint import FingerprintError, digest
from pipeline.storage.folder import Folder
from pipeline.storage.listing import BESIDE_SHARDS
from pipeline.util import jobs
from pipeline.util.integers import ceil_div, run_sizes, runs
from pipeline.util.sizes import SIZES
from pipeline.writing import records, values
from pipeline.writing.making import Making

_ENOUGH_PARTS = 32  # for ranks to share a small source, and for a kill to cost little
_GROUP_BYTES = 16 * 2**20


class Written(NamedTuple):
    """The rows in this rank's parts."""

    written: int
    """Those that this call made."""
    existing: int
    """Those that were there already."""


class Target(NamedTuple):
    """The arguments of `Pipeline.write`."""

    folder: Folder
    columns: Sequence[str] | None
    schema: pa.Schema | Mapping[str, pa.DataType] | None
    version: str | int | None


class _Part(NamedTuple):
    number: int
    name: str
    start: int  # in the source's rows
    stop: int


def write(stages: Sequence[Stage], context: Context, target: Target) -> Written:
    """Make this rank's missing parts. Every `world_size`-th part is this rank's."""
    job = _Job(stages, context, target)
    own = job.parts[context.rank :: context.world_size]
    names = job.checked_names()
    there = [part for part in own if part.name in names]
    existing = sum(jobs.mapped(job.rows_in, there, jobs.REQUESTS * target.folder.remote))
    written = job.make([part for part in own if part.name not in names])
    target.folder.clear_drafts(job.checked_names())  # another job may have come meanwhile
    return Written(written, existing)


class _Job:
    def __init__(self, stages: Sequence[Stage], context: Context, target: Target) -> None:
        self._folder, given = target.folder, target.columns
        self._names = [given] if isinstance(given, str) else given and list(given)
        if self._names == []:
            raise ValueError("write needs at least one column. Leave columns out to write all.")
        self._making = making = Making(stages, context, self._names)
        self._stated = {field.name: field.type for field in pa.schema(target.schema or [])}
        self._is_whole_schema = isinstance(target.schema, pa.Schema)
        try:
            key = KEYS.of_written(making.fact, making.shards, target.version)
        except FingerprintError as error:
            raise ValueError(
                f"write needs version=, since it cannot tell when the recipe changes: {error}"
            ) from None
        self._guard, self._failures = threading.Lock(), Failures("is written as nulls")
        self._schema: pa.Schema | None = None
        self._earlier = self._adopt_finished()
        # Parts keep their size, however many files are appended to the source.
        share = 1 << ceil_div(making.shards.size, _ENOUGH_PARTS).bit_length()
        rows = min(max(share, SIZES.written_part_rows), making.shards.layout.window())
        recipe = digest([key, {name: str(kind) for name, kind in self._stated.items()}])
        rows = self._earlier.part_rows if self._earlier else rows
        self.parts = list(self._parts(recipe, rows))
        sources = sorted(making.shards.alignment().all)
        if making.traits.multiplied:  # as many rows may come out, but not each beside its own
            sources = [f"{making.shards.size} rows that have moved"]
        self._record = records.Record(recipe, rows, len(self.parts), sources)

    def _parts(self, recipe: str, rows: int) -> Iterator[_Part]:
        shards, numbers = self._making.shards, itertools.count()
        stored = {records.number_of(name): name for name in self._folder.names()}
        for shard, (first, end) in enumerate(itertools.pairwise(shards.shard_bounds.tolist())):
            for start in range(first, end, rows):
                number, stop = next(numbers), min(start + rows, end)
                place = start - first, stop - first, end - first
                identities = KEYS.of_shard_so_far(shards, shard, self._making.fact.reads_index)
                names = (records.name_of(number, digest([recipe, i, *place])) for i in identities)
                name = next(names)
                if stored.get(number, name) != name and stored[number] in names:
                    name = stored[number]
                yield _Part(number, name, start, stop)

    def _adopt_finished(self) -> records.Record | None:
        """The record of a finished part, if there is one. From then on its schema is the one."""
        names = (name for name in self._folder.names() if records.number_of(name) is not None)
        if (name := min(names, default=None)) is None or not (file := self._folder.file(name)):
            return None
        if (record := records.read(file)) is None:
            raise ValueError(f"{file.name} is damaged, or was not made by write. Remove it.")
        schema = records.metadata_of(file).schema.to_arrow_schema().remove_metadata()
        if self._schema not in (None, schema):
            raise TypeError(
                f"The parts of {self._folder} differ in their types: {self._schema} and {schema}. "
                "State the types with schema=, and write to a new folder."
            )
        self._schema = schema
        return record

    def checked_names(self) -> set[str]:
        """The names in the folder. Raises if one is of another job, or would be read as rows."""
        names = self._folder.names()
        for name in sorted(names - {part.name for part in self.parts}):
            if records.number_of(name) is not None:
                same = self._earlier and self._earlier.recipe == self._record.recipe
                what = (
                    "other files, or ones that were since moved or touched"
                    if same
                    else "another recipe"
                )
                ranks = (
                    ""
                    if same
                    else " If a function differs by rank, as in its device, pass version=."
                )
                raise ValueError(
                    f"{self._folder} was written from {what}: {name} is no part of this job. "
                    f"Only files that come last may be added. Write to a new folder.{ranks}"
                )
            if name[0] != "_" and not re.fullmatch(BESIDE_SHARDS.companions, name, re.I):
                raise ValueError(
                    f"{self._folder} holds {name}, which write did not make. Use a new folder."
                )
        return names

    def rows_in(self, part: _Part) -> int:
        """The number of rows in a finished part."""
        file: Any = self._folder.file(part.name)
        return int(records.metadata_of(file).num_rows)

    def make(self, parts: list[_Part]) -> int:
        """Write some parts. Returns their rows."""
        traits, bounds = self._making.traits, self._making.shards.group_bounds
        # Parts that begin in one row group are read in one go, since a group has only one start.
        by_group = itertools.groupby(
            parts, lambda part: np.searchsorted(bounds, part.start, "right")
        )
        tasks = [list(task) for _, task in by_group]
        is_serial = traits.serial or traits.sequential
        rows = [sum(part.stop - part.start for part in task) for task in tasks]
        options: Any = {"total": sum(rows), "unit": " rows", "unit_scale": True}
        with jobs.Progress(
            desc=f"Writing {self._folder}", delay=jobs.PATIENCE, **options
        ) as self._bar:
            made = list(
                jobs.mapped(self._make_in_order, tasks, 0 if is_serial else jobs.cores() - 1)
            )
        counts = dict(itertools.chain.from_iterable(made))
        for part in (
            part for part in parts if counts[part] is None
        ):  # it has no rows to tell types
            self._publish(part, iter([self._settled().empty_table()]))
        return sum(count or 0 for count in counts.values())

    def _make_in_order(self, parts: list[_Part]) -> list[tuple[_Part, int | None]]:
        making = self._making
        starts, stops = np.array([(part.start, part.stop) for part in parts]).T
        pieces = making.shards.pieces(
            runs(starts, stops - starts), making.fact.columns, jobs.current_stop()
        )
        sizes = [run_sizes(count, making.run_rows(count)) for count in (stops - starts).tolist()]
        with contextlib.closing(pieces):
            sources = in_runs(pieces, itertools.chain(*sizes))
            return [
                (part, self._publish(part, self._row_groups(itertools.islice(sources, len(own)))))
                for part, own in zip(parts, sizes, strict=True)
            ]

    def _row_groups(self, sources: Iterator[Rows]) -> Iterator[pa.Table]:
        """What the recipe makes of some runs of rows. Types are told from a whole group."""
        held: list[Rows] = []
        for source in itertools.chain(sources, [None]):
            if source is not None:
                made = self._making(source)
                with self._guard:
                    self._bar.update(len(source))
                    if made is not None and self._making.traits.failing:
                        self._failures.report(list(made.marks.get(ERROR, [None])))
                held += [made] if made is not None and len(made) else []
            is_full = (
                sum(map(len, held)) >= SIZES.written_block_rows
                or sum(map(Rows.weight, held)) >= _GROUP_BYTES
            )
            if held and (is_full or source is None):
                yield self._table(held)
                held = []

    def _table(self, held: list[Rows]) -> pa.Table:
        # Rows that have all failed have no columns. They borrow a good row's, which are not stored.
        good = next((rows for rows in held if not rows.failed().all()), None)
        if good is None:
            count = sum(map(len, held))
            return pa.table([pa.nulls(count, f.type) for f in self._settled()], self._settled())
        rows = Rows.concat(
            [
                rows.holding(good.take(rows.index * 0).columns) if rows.failed().all() else rows
                for rows in held
            ]
        )
        if unknown := [name for name in self._stated if name not in rows.columns]:
            raise ValueError(
                f"write: schema names {unknown}, but the columns are {[*rows.columns]}."
            )
        with self._guard:
            if self._schema is None:
                self._adopt_finished()
            if self._schema is None:
                self._schema = values.table_of(rows, self._stated, None).schema
            rows = self._with_new_columns(rows)
            schema = self._schema
        return values.table_of(rows, self._stated, schema)

    def _with_new_columns(self, rows: Rows) -> Rows:
        """Add to the schema the columns that appended files have brought, once a row tells a type.

        Returns the rows without those that are still all null. Earlier parts read as null there
        too.
        """
        known = self._making.shards.column_names() or () if self._earlier else ()
        schema: Any = self._schema
        new = [name for name in rows.columns if name in known and name not in schema.names]
        blank = [name for name in new if rows.arrow(name, "write").type == pa.null()]
        if told := {name: rows.columns[name] for name in new if name not in blank}:
            self._schema = pa.schema(
                [*schema, *values.table_of(rows.holding(told), {}, None).schema]
            )
        return rows.without(blank)

    def _settled(self) -> pa.Schema:
        """The schema, for a part whose rows cannot tell it."""
        with self._guard:
            if self._schema is None and not self._adopt_finished():
                known = self._making.layout.schema or pa.schema([])
                types = dict(zip(known.names, known.types, strict=True)) | self._stated
                # Unless they are named, the source's columns are presumably among those written.
                is_told = self._is_whole_schema or self._making.layout.schema is not None
                needed = self._names or (not is_told and self._making.shards.column_names()) or ()
                if not types or not set(needed) <= types.keys():
                    raise TypeError(
                        "write has no row to tell the columns' types. Name the columns, and state "
                        "the type of each with schema=."
                    )
                fields = (pa.field(name, types[name]) for name in self._names or types)
                self._schema = pa.schema(map(values.as_stored, fields))
        return self._schema

    def _publish(self, part: _Part, tables: Iterator[pa.Table]) -> int | None:
        """Store a part, whole or not at all. Returns its rows, or None if there is no table."""
        if (first := next(tables, None)) is None:
            return None
        schema = first.schema.with_metadata({records.KEY: msgspec.json.encode(self._record)})
        count = 0
        try:
            with self._folder.creating(part.name, replace=False) as draft:
                with _parquet_file(draft, schema) as append:
                    for table in filter(len, itertools.chain([first], tables)):
                        if table.schema.names != schema.names:
                            raise TypeError(
                                f"write learns of {table.schema.names[-1]!r} only in the middle of "
                                f"{part.name}. Name the columns to write, or use a new folder."
                            )
                        append(table)
                        count += len(table)
                self._require_agreement()
        except FileNotFoundError:
            # Another job has finished this part first, and has cleared the draft away.
            if next(tables, None) is not None or not self._folder.file(part.name):
                raise
        return count

    def _require_agreement(self) -> None:
        """Another rank or job may have finished the folder's first part meanwhile."""
        if not self._earlier:
            with self._guard:
                self._earlier = self._adopt_finished()
            self.checked_names()


@contextlib.contextmanager
def _parquet_file(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Open a Parquet file, and give a function that appends a table to it.

    A thread encodes each table while the caller makes the next. If that fails, the error is raised
    by the next append, or at the end of the block.
    """
    with (
        pq.ParquetWriter(path, schema, write_page_checksum=True) as writer,
        ThreadPoolExecutor(1, jobs.BACKGROUND) as encoder,
    ):
        pending: list[Future[None]] = []

        def wait() -> None:
            while pending:
                pending.pop().result()

        def append(table: pa.Table) -> None:
            wait()
            pending.append(encoder.submit(writer.write_table, table, 2 * SIZES.written_block_rows))

        yield append
        wait()
