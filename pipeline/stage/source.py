"""What a source has to define, and turning that into the shards that plans are made of."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from pipeline.census.source_plan import SourcePlan
from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import without_views
from pipeline.data.fields import MASK
from pipeline.data.rows import Rows
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.order import Mark, fields_mark, files_mark
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Plan
from pipeline.scanning.shards import Pieces, Shards
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.stage.options import brief
from pipeline.stage.traits import Traits
from pipeline.storage.fingerprint import digest, fingerprint_if_possible
from pipeline.storage.libraries import is_evenfeed
from pipeline.util.integers import Ints, find, groups
from pipeline.util.memo import lazy

Piece: TypeAlias = "pa.RecordBatch | Mapping[str, Any]"
"""Some rows: as Arrow, or where the values do not fit Arrow, as a dict with a list per column."""


class BlockSource(Stage):
    """The methods of `Source`, without those of a pipeline."""

    def sizes(self) -> Sequence[int]:
        """The number of rows in each block. A block is what can be read by itself."""
        raise NotImplementedError(f"{self} must define sizes and read.")

    def read(self, block: int, columns: Sequence[str] | None) -> Iterable[Piece]:
        """Yield a block's rows, a few at a time, with at least these columns; None means all."""
        raise NotImplementedError(f"{self} must define sizes and read.")

    def version(self, block: int) -> str | None:
        """Text that changes whenever a block's rows do. Without it, no census is stored."""
        return None

    def take(self, rows: Ints) -> Piece:
        """The rows with these ascending numbers. Define it if that is cheap for any rows."""
        raise NotImplementedError

    def lengths(self, block: int, column: str) -> Any:
        """The length of each of a block's lists in a column, if an index tells. `Pack` asks."""
        return None

    def describe(self) -> Mapping[str, Any]:
        """Whichever of these are known.

        - `schema`: the rows' `pyarrow.Schema`.
        - `row_bytes`: about how large a row is. Default windows go by it.
        - `files`: a name and a number of blocks for each file. A file's blocks have one version.
        - `file_of`: where each row is a file, a function from a row's number to that file's name.
        - `contents`: a name and a hash, in hex, for each file. A saved state then holds these in
          place of the source's fields and versions, so it survives when the files are copied.
        - `whole_blocks`: true if blocks are so long that reading should begin only at their starts.
        - `remote`: true if reading mostly waits, so that many blocks should be read at once.
        - `take`: false if `take` is defined, but does not work for this data.
        """
        return {}

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Source(),)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream if getattr(self, "thread_safe", False) else upstream.but(sequential=self)

    def _open(self, context: Context) -> Shards:
        """Find out what the source holds. This happens once for a pipeline."""
        return SourceShards(self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return SourcePlan(context.once("shards", lambda: self._open(context)), context)


class SourceShards(Shards):
    """A source's blocks as row groups. Each file is a shard, or else each block."""

    def __init__(self, source: BlockSource) -> None:
        with _blamed(source):
            sizes, known = list(source.sizes()), source.describe()
        if any(not isinstance(size, int) or size < 0 for size in map(_plain, set(sizes))):
            raise ValueError(f"{source} must give a number of rows, 0 or more, for each block.")
        files = known.get("files") or [(None, 1)] * len(sizes)
        edges = list(itertools.accumulate((count for _, count in files), initial=0))
        if edges[-1] != len(sizes):
            raise ValueError(f"{source} has {len(sizes)} blocks, and {edges[-1]} in its files.")
        weight, remote = max(known.get("row_bytes", 1), 1), known.get("remote", False)
        layout = Layout(known.get("schema"), row_bytes=weight, remote=remote)
        layout = layout.but(whole_blocks=known.get("whole_blocks", False))
        super().__init__([sizes[a:b] for a, b in itertools.pairwise(edges)], layout)
        self.source, self.content_key = source, source
        self._names = np.array([name for name, _ in files], object)
        self.random_access = type(source).take is not BlockSource.take and known.get("take", True)
        blocks = Mark(self._digest_blocks, lambda _: "other data")
        self.order_key = {"fields": fields_mark(source), "blocks": blocks}
        if contents := known.get("contents"):
            self.order_key = {"files": files_mark(*zip(*contents, strict=True))}
        self._file_of = known.get("file_of")
        if self._file_of or any(self._names):
            self.layout = self.layout.but(files_of=self._files_of)

    def decode(self, group: int, names: Collection[str] | None) -> Pieces:
        stated, found = int(self.group_bounds[group + 1] - self.group_bounds[group]), 0
        if names and self.layout.schema is not None:  # the others are made further on
            names = set(names).intersection(self.layout.schema.names)
        elif MASK in (names or ()):
            names = None  # `Pack` asks for a mask in case there is one
        with _blamed(self.source, f"on block {group}"), contextlib.ExitStack() as stack:
            pieces = iter(self.source.read(group, sorted(names) if names else None))
            stack.callback(getattr(pieces, "close", tuple))
            for fields in map(self._columns, pieces):
                count = len(next(iter(fields.values())))
                if (found := found + count) > stated:
                    break
                if count:
                    yield fields
        if found != stated:
            raise ValueError(
                f"Block {group} of {self.source} should have {stated} rows, but yields "
                f"{'more' if found > stated else found}."
            )

    def rows_at(self, positions: Ints) -> Rows:
        with _blamed(self.source, "on source rows " + brief(positions[:5].tolist())):
            fields = self._columns(self.source.take(positions))
        if (found := len(next(iter(fields.values())))) != len(positions):
            raise ValueError(f"{self.source} is to take {len(positions)} rows, and gives {found}.")
        return Rows.at(positions, fields)

    def lengths_at(self, positions: Ints, column: str) -> Ints | None:
        blocks, within = find(self.group_bounds, positions)
        lengths = np.empty_like(positions)
        for block, at in groups(blocks):
            if (known := self.source.lengths(block, column)) is None:
                return None
            lengths[at] = np.asarray(known)[within[at]]
        return lengths

    def trace(self, positions: Ints) -> Origins:
        origins = super().trace(positions)
        return origins._replace(row=positions * 0) if self._file_of else origins

    def identity(self, shard: int) -> Any:
        first, last = self.first_groups[shard : shard + 2].tolist()
        version = self.source.version(first) if first < last else ""
        if version is None or self._code is None:
            return None
        size = int(self.shard_bounds[shard + 1] - self.shard_bounds[shard])
        return [self._code, self._names[shard] or shard, size, str(version)]

    def _files_of(self, index: Ints) -> Any:
        if self._file_of:
            return list(map(self._file_of, index.tolist()))
        return self._names[find(self.shard_bounds, index)[0]]

    @lazy
    def _code(self) -> str | None:
        """A hash of the source's class and fields."""
        return fingerprint_if_possible([type(self.source), fields_mark(self.source).value()])

    def _digest_blocks(self) -> str:
        filled = self.first_groups[:-1][self.first_groups[:-1] < self.first_groups[1:]]
        versions = [str(self.source.version(block)) for block in filled.tolist()]
        return digest([digest(self.group_bounds.astype("<i8").tobytes()), versions])[:12]

    def _columns(self, piece: Any) -> dict[str, Column]:
        if isinstance(piece, (pa.RecordBatch, pa.Table)):
            piece = dict(zip(piece.schema.names, piece.columns, strict=True))
        values: Any = piece.values() if isinstance(piece, Mapping) else [None]
        listed = all(hasattr(v, "__len__") and not isinstance(v, (str, bytes)) for v in values)
        if not listed or len(set(map(len, values))) != 1:
            raise TypeError(f"{self.source} must yield pyarrow.RecordBatch, not {piece!r:.80}.")
        return {name: _column(values) for name, values in piece.items()}


def _blamed(source: BlockSource, place: str = "") -> contextlib.AbstractContextManager[Any]:
    """A block that runs a source's methods. A built-in source's errors say where they are."""
    return contextlib.nullcontext() if is_built_in(source) else blame(source, place)


def is_built_in(source: BlockSource) -> bool:
    """Whether a source's class is one of Evenfeed's, and no user's subclass of one."""
    return is_evenfeed(getattr(sys.modules.get(type(source).__module__), "__file__", None))


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def _column(values: Any) -> Column:
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        return list(values)
    plain = without_views(values.type)
    return columns.unchunked(values if plain == values.type else values.cast(plain))
