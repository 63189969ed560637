"""Files of one format, read as one table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import OBJECTS, schema_without_views, with_wide_dictionaries
from pipeline.planning.layout import piece_rows
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.util.integers import Ints, find, groups, offsets, span
from stages.files.footers import Footer, Format, decode_schema, is_damage
from stages.files.foreign import BadFileError

Fields = dict[str, Column]


class Shard(NamedTuple):
    """A file, its footer, and the values that its place gives all its rows."""

    file: File
    footer: Footer
    constants: Mapping[str, Any]


class FileSet:
    """Its row groups are numbered through all the files."""

    def __init__(
        self,
        shards: Sequence[Shard],
        kind: Format,
        names: Sequence[str] | None,
        constant_types: Mapping[str, pa.DataType],
        skipped: Sequence[str] = (),
    ) -> None:
        self.shards, self._kind, self.skipped = shards, kind, skipped
        examples = {(shard.footer.schema, *shard.constants): shard for shard in reversed(shards)}
        named = [(s.file.name, _types(s, constant_types)) for s in reversed(examples.values())]
        schema = kind.unify(named, names)
        if len(shards) > 1:
            schema = pa.schema(f.with_type(with_wide_dictionaries(f.type)) for f in schema)
        self.names: list[str] = schema.names
        self._fields = list(schema_without_views(schema))
        # Where some values come as Python objects, no schema describes the rows.
        self.schema = None if OBJECTS in schema.types else schema
        self.whole_blocks = any(kind.has_whole_blocks(shard.footer) for shard in shards)
        self._first_groups = offsets([len(shard.footer.groups) for shard in shards])
        self._first_rows = offsets([sum(shard.footer.groups) for shard in shards])
        self._piece_rows = piece_rows(self.row_bytes(self.names))

    def row_bytes(self, names: Collection[str] | None) -> int:
        """About how many bytes a row takes in some columns, or in all of them."""
        texts = {shard.footer.schema for shard in self.shards}
        read = {t: [names is None or n in names for n in decode_schema(t).names] for t in texts}
        total = sum(
            sum(footer.groups) * sum(itertools.compress(footer.weights, read[footer.schema]))
            for _, footer, _ in self.shards
        )
        return max(total // max(int(self._first_rows[-1]), 1), 1)

    def locate(self, block: int) -> tuple[Shard, int]:
        """The file that a row group is in, and its number there."""
        shard, group = find(self._first_groups, span(block, block + 1))
        return self.shards[shard[0]], int(group[0])

    def version(self, shard: Shard) -> str:
        """Text that changes whenever the rows that are read from a file do."""
        return digest([shard.file.content_mark, shard.footer.digest, shard.constants, self.names])

    def former_identity(self, shard: Shard) -> Any:
        """What stood for `version` in the keys of version 1."""
        return [shard.file.former_identity, dict(shard.constants), list(self.names)]

    def read(self, block: int, names: Collection[str] | None) -> Generator[Fields, None, None]:
        """The named columns of a row group, or all of them, a few megabytes at a time."""
        shard, group = self.locate(block)
        fields = [field for field in self._fields if names is None or field.name in names]
        fields, left = fields or self._fields[:1], shard.footer.groups[group]
        needed = self._stored(shard, fields)
        pieces = self._kind.batches(shard.file, shard.footer, group, needed, self._piece_rows)
        with self._blaming(shard, f" in row group {group}"), contextlib.closing(pieces):
            for piece in pieces:
                shard.file.system.check(shard.file)
                made = self._conformed(piece, shard, fields)
                if (left := left - len(made[fields[0].name])) < 0:
                    break
                yield made
            if left:
                stated = shard.footer.groups[group]
                raise pa.ArrowInvalid(f"it does not hold the {stated} rows it should")

    def can_take(self, shard: Shard) -> bool:
        """Whether single rows of a file are cheap to read."""
        return not shard.file.system.remote and self._kind.can_take(shard.file, shard.footer)

    def take(self, rows: Ints) -> Fields:
        """The rows with these ascending numbers."""
        numbers, within = find(self._first_rows, rows)
        parts = []
        for number, at in groups(numbers):
            shard = self.shards[number]
            needed = self._stored(shard, self._fields)
            with self._blaming(shard, ""):
                shard.file.system.check(shard.file)
                for piece in self._kind.take(shard.file, shard.footer, within[at], needed):
                    parts.append(self._conformed(piece, shard, self._fields))
        return {name: columns.concat([part[name] for part in parts]) for name in parts[0]}

    def _stored(self, shard: Shard, fields: list[pa.Field]) -> list[str]:
        """The columns of a file to read for some fields."""
        stored = decode_schema(shard.footer.schema).names
        return [field.name for field in fields if field.name in stored] or stored[:1]

    def _conformed(self, piece: Piece, shard: Shard, fields: list[pa.Field]) -> Fields:
        """Some of a file's rows, with the columns and types that the whole set has."""
        if isinstance(piece, pa.RecordBatch):
            piece = dict(zip(piece.schema.names, piece.columns, strict=True))
        count, made = len(next(iter(piece.values()))), {}
        for field in fields:
            column = piece.get(field.name)
            if column is None:
                column = pa.repeat(shard.constants.get(field.name), count)
            if field.type != OBJECTS:
                column = _cast(columns.to_arrow(column), field.type)
            elif isinstance(column, list) or column.type not in columns.LOSSLESS:
                # As Arrow only where that changes nothing.
                column = columns.from_python(
                    column if isinstance(column, list) else columns.to_python(column)
                )
            made[field.name] = column
        return made

    @contextlib.contextmanager
    def _blaming(self, shard: Shard, where: str) -> Iterator[None]:
        """Name the file in an error about its content."""
        try:
            yield
        except Exception as error:
            if not is_damage(error) and not isinstance(error, FileNotFoundError):
                raise
            shard.file.system.check(shard.file)
            if isinstance(error, FileNotFoundError):
                raise
            raise self._damaged(shard, f"{shard.file.name} is damaged{where}: {error}") from error

    def _damaged(self, shard: Shard, message: str) -> Exception:
        return BadFileError(message)


def _types(shard: Shard, constant_types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
    schema = decode_schema(shard.footer.schema)
    types = dict(zip(schema.names, schema.types, strict=True))
    if len(types) != len(schema):
        raise ValueError(f"{shard.file.name} has two columns of one name, among {schema.names}.")
    return types | {key: constant_types[key] for key in shard.constants if key not in types}


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(kind):
        column = column.dictionary_decode()
    return column.cast(kind)
