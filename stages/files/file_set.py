"""Files of one format, read as one table."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import (
    OBJECTS,
    SchemaConflictError,
    is_bytes,
    is_list,
    is_text,
    leaf_type,
    schema_without_views,
    with_wide_dictionaries,
)
from pipeline.planning.layout import piece_rows
from pipeline.stage.source import BlockSource, Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import Ints, find, offsets, span
from pipeline.util.sizes import SIZES
from stages.files.footer_store import Footer
from stages.files.footers import Format, decode_schema, is_damage
from stages.files.foreign import BadFileError

_CONSTANT_ROWS = 2**16

Fields = dict[str, Column]
Types = Mapping[str, Any]
"""Each column's Arrow type, or None where its values come as Python objects."""

_MOST_SLIGHT_ROWS = 2**20  # in a row group


class Shard(NamedTuple):
    """A file, its footer, and the values that its place gives all its rows."""

    file: File
    footer: Footer
    constants: Mapping[str, Any]


class Files(BlockSource):
    """The files that a `FileSource` has found, as a source of their own."""

    thread_safe = True

    skipped: Sequence[str] = ()
    """The names of the bad files that were left out."""

    constant_names: Set[str] = frozenset()
    """The columns whose values follow from a file's path, so that no file is read for them."""

    def identity(self, number: int) -> str:
        """Text that changes whenever the rows of the shard with this number do."""
        raise NotImplementedError

    def earlier_identities(self, number: int) -> Iterator[str]:
        """What `identity` may have been before later files brought further columns."""
        return iter(())

    def widest_row_bytes(self) -> int:
        """About how many bytes a row would take with all the columns that the files have."""
        return 0

    def are_slight(self, names: Collection[str]) -> bool:
        """See `Shards.are_slight`."""
        return False


class FileSet(Files):
    """Files with row groups, which are numbered through all the files."""

    def __init__(
        self,
        shards: Sequence[Shard],
        kind: Format,
        names: Sequence[str] | None,
        constant_types: Mapping[str, pa.DataType],
    ) -> None:
        self.shards, self._kind = shards, kind
        examples = {(shard.footer.schema, *shard.constants): shard for shard in reversed(shards)}
        named = [(s.file.name, _types(s, constant_types)) for s in reversed(examples.values())]
        schema = kind.unify(named, names)
        if len(shards) > 1:
            schema = pa.schema(f.with_type(with_wide_dictionaries(f.type)) for f in schema)
        self.names: list[str] = schema.names
        plain = schema_without_views(schema)
        self.types = {field.name: None if field.type == OBJECTS else field.type for field in plain}
        stored = {
            name for shard in examples.values() for name in _stored_names(shard.footer.schema)
        }
        self.constant_names = constant_types.keys() - stored
        # Where some values come as Python objects, no schema describes the rows.
        self.schema = None if OBJECTS in schema.types else schema
        self._widened: dict[str, list[str]] = {}
        self._first_groups = offsets([len(shard.footer.groups) for shard in shards])
        self._first_rows = offsets([sum(shard.footer.groups) for shard in shards])
        self._piece_rows = piece_rows(self.row_bytes(self.names))

    def sizes(self) -> Sequence[int]:
        return [rows for shard in self.shards for rows in shard.footer.groups]

    def describe(self) -> Mapping[str, Any]:
        kind, shards = self._kind, self.shards
        remote = any(shard.file.system.remote for shard in shards)
        return {
            "schema": self.schema,
            "row_bytes": self.row_bytes(self.names),
            "files": [(file.name, len(footer.groups)) for file, footer, _ in shards],
            "contents": [(file.name, footer.digest) for file, footer, _ in shards],
            "whole_blocks": any(kind.has_whole_blocks(footer) for _, footer, _ in shards),
            "remote": remote,
            "take": not remote and all(kind.can_take(file, footer) for file, footer, _ in shards),
        }

    def widest_row_bytes(self) -> int:
        return self.row_bytes(None)

    def are_slight(self, names: Collection[str]) -> bool:
        if not self._kind.is_columnar or max(self.sizes(), default=0) > _MOST_SLIGHT_ROWS:
            return False
        return self.row_bytes(names) <= SIZES.slight_share * self.row_bytes(self.names)

    def row_bytes(self, names: Collection[str] | None) -> int:
        """About how many bytes a row takes in some columns, or in all of them."""
        texts = {shard.footer.schema for shard in self.shards}
        read = {t: [names is None or n in names for n in decode_schema(t).names] for t in texts}
        total = sum(
            sum(footer.groups) * sum(itertools.compress(footer.weights, read[footer.schema]))
            for _, footer, _ in self.shards
        )
        return max(total // max(int(self._first_rows[-1]), 1), 1)

    def locate(self, block: int) -> tuple[int, int]:
        """The number of the file that a row group is in, and the group's number there."""
        shard, group = find(self._first_groups, span(block, block + 1))
        return int(shard[0]), int(group[0])

    def version(self, block: int) -> str:
        return self.identity(self.locate(block)[0])

    def identity(self, number: int) -> str:
        return self._identity(self.shards[number], self.names)

    def earlier_identities(self, number: int) -> Iterator[str]:
        shard = self.shards[number]
        return (self._identity(shard, self.names[:count]) for count in range(1, len(self.names)))

    def _identity(self, shard: Shard, names: list[str]) -> str:
        file, footer, constants = shard
        plain = {k: v if isinstance(v, str | int | None) else repr(v) for k, v in constants.items()}
        options = self._kind.value_key(footer)
        return digest(
            [file.content_mark, footer.digest, plain, names, *self.widened(shard), *options]
        )

    def widened(self, shard: Shard) -> list[str]:
        """The types that other files give this one's columns, where its values show that."""
        if shard.footer.schema not in self._widened:
            fields = (f for f in decode_schema(shard.footer.schema) if f.type != pa.null())
            types = ((field.type, self.types.get(field.name)) for field in fields)
            self._widened[shard.footer.schema] = [
                _of_values(ours)
                for own, ours in types
                if ours and _of_values(own) != _of_values(ours)
            ]
        return self._widened[shard.footer.schema]

    def lengths(self, block: int, column: str) -> Any:
        number, group = self.locate(block)
        file, footer, _ = self.shards[number]
        return self._kind.lengths(file, footer, group)

    def read(self, block: int, names: Collection[str] | None) -> Generator[Fields, None, None]:
        number, group = self.locate(block)
        shard = self.shards[number]
        types = {name: kind for name, kind in self.types.items() if names is None or name in names}
        types, left = types or dict([next(iter(self.types.items()))]), shard.footer.groups[group]
        if types.keys() <= self.constant_names:  # the folders' names tell, so nothing is read
            for start in range(0, left, _CONSTANT_ROWS):
                count = min(left - start, _CONSTANT_ROWS)
                yield {
                    n: pa.repeat(pa.scalar(shard.constants.get(n), types[n]), count) for n in types
                }
            return
        needed = self._needed(shard, types)
        pieces = self._kind.batches(shard.file, shard.footer, group, needed, self._piece_rows)
        with self._blaming(lambda: shard, f" in row group {group}"), contextlib.closing(pieces):
            for piece in pieces:
                shard.file.system.check(shard.file)
                made = _compact(self._conformed(piece, shard, types))
                if (left := left - len(next(iter(made.values())))) < 0:
                    break
                yield made
            if left:
                stated = shard.footer.groups[group]
                raise pa.ArrowInvalid(f"it does not hold the {stated} rows it should")

    def take(self, rows: Ints) -> Fields:
        numbers, within = (each.tolist() for each in find(self._first_rows, rows))
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        parts = []
        with self._blaming(lambda: shard, ""):
            for start, stop in itertools.pairwise(edges):
                shard = self.shards[numbers[start]]
                needed = self._needed(shard, self.types)
                shard.file.system.check(shard.file)
                for piece in self._kind.take(shard.file, shard.footer, within[start:stop], needed):
                    parts.append(self._conformed(piece, shard, self.types))
        return _compact({name: columns.concat([part[name] for part in parts]) for name in parts[0]})

    def _needed(self, shard: Shard, types: Types) -> list[str]:
        """The columns of a file to read for some of the set's. One of them counts the rows."""
        stored = _names(shard.footer.schema)
        return [name for name in types if name in stored] or [next(iter(stored))]

    def _conformed(self, piece: Piece, shard: Shard, types: Types) -> Fields:
        """Some of a file's rows, with the columns and types that the whole set has."""
        if isinstance(piece, pa.RecordBatch):
            piece = dict(zip(piece.schema.names, piece.columns, strict=True))
        count, made = len(next(iter(piece.values()))), {}
        stored = _stored_names(shard.footer.schema)
        for name, kind in types.items():
            column = piece.get(name)
            if column is None or (name in shard.constants and name not in stored):
                column = pa.repeat(shard.constants.get(name), count)
            if kind is not None:
                column = self._cast(shard, name, columns.to_arrow(column), kind)
            elif not isinstance(column, list) and column.type not in columns.LOSSLESS:
                column = columns.to_python(column)
            made[name] = column
        return made

    def _cast(self, shard: Shard, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        try:
            return self._kind.cast(name, column, kind)
        except pa.ArrowInvalid as error:
            if not pa.types.is_integer(leaf_type(column.type)):
                raise
            raise SchemaConflictError(
                f"Column {name!r} is {kind} in other files, which would change an integer of "
                f"{shard.file.name}: {error}. Rewrite those, or leave it out with columns=[...]."
            ) from None

    @contextlib.contextmanager
    def _blaming(self, current: Callable[[], Shard], where: str) -> Iterator[None]:
        """Name the file that is being read in an error about its content."""
        try:
            yield
        except Exception as error:
            if not is_damage(error) and not isinstance(error, FileNotFoundError):
                raise
            shard = current()
            shard.file.system.check(shard.file)
            if isinstance(error, FileNotFoundError):
                raise
            raise self._damaged(shard, f"{shard.file.name} is damaged{where}: {error}") from error

    def _damaged(self, shard: Shard, message: str) -> Exception:
        return BadFileError(message)


@functools.lru_cache(2**14)
def _names(schema: str) -> dict[str, None]:
    return dict.fromkeys(decode_schema(schema).names)


@functools.lru_cache(2**14)
def _stored_names(schema: str) -> frozenset[str]:
    """The columns that a file has values for. A partition key takes the place of any other."""
    return frozenset(field.name for field in decode_schema(schema) if field.type != pa.null())


def _of_values(kind: pa.DataType) -> str:
    """A type as text, without what concerns only its layout in memory."""
    if isinstance(kind, pa.DictionaryType):
        return _of_values(kind.value_type)
    if is_list(kind):
        return f"list of {_of_values(kind.value_type)}"
    if isinstance(kind, pa.StructType):
        return str({field.name: _of_values(field.type) for field in kind})
    return "text" if is_text(kind) else "bytes" if is_bytes(kind) else str(kind)


def _compact(fields: Fields) -> Fields:
    """The columns with their Python objects as Arrow, where that changes nothing."""
    return {n: columns.from_python(c) if isinstance(c, list) else c for n, c in fields.items()}


def _types(shard: Shard, constant_types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
    schema = decode_schema(shard.footer.schema)
    types = dict(zip(schema.names, schema.types, strict=True))
    if len(types) != len(schema):
        raise ValueError(f"{shard.file.name} has two columns of one name, among {schema.names}.")
    stored = _stored_names(shard.footer.schema)
    return types | {key: constant_types[key] for key in shard.constants if key not in stored}
