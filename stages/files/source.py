"""What `ReadParquet` and `ReadArrow` have in common."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import os
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from pipeline.core import Source
from pipeline.data.datatypes import with_wide_dictionaries
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.planning.shards import Pieces, Shards
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import find_files
from pipeline.storage.retry import redact
from pipeline.storage.systems import File
from stages.files.footers import (
    BadFileError,
    Footer,
    Format,
    decode_schema,
    is_damage,
    read_footers,
)
from stages.files.schemas import partitions, unify

PathLike = str | os.PathLike[str]


class Shard(NamedTuple):
    """A file, its footer, and the values that its place gives all its rows."""

    file: File
    footer: Footer
    constants: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class FileSource(Source):
    """A source that reads files."""

    paths: PathLike | Sequence[PathLike]
    columns: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )
    on_bad_file: Literal["error", "skip"] = "error"

    def __post_init__(self) -> None:
        given = [self.paths] if isinstance(self.paths, (str, os.PathLike)) else self.paths
        paths = tuple(os.fspath(path) for path in given)
        self._settle("paths", paths[0] if len(paths) == 1 else paths)
        self._settle("storage_options", copy.copy(self.storage_options))
        self._require_names("columns")
        self._require_choice("on_bad_file", ("error", "skip"))
        if not paths or self.columns == ():
            raise ValueError(
                f"{type(self).__name__} needs at least one {'column' if paths else 'path'}."
            )

    def _format(self) -> Format:
        raise NotImplementedError

    def _show(self, value: Any) -> str:
        if value is self.paths and isinstance(value, tuple):
            return f"[{self._show(value[0])}, and {len(value) - 1} more]"
        return super()._show(redact(value) if isinstance(value, str) else value)

    def _open(self, context: Context) -> Shards:
        with context.team.together():
            shards = self._catalogue()
        views = context.team.share((shards.order_key, shards.size, shards.skipped))
        for rank, (signature, size, skipped) in enumerate(views):
            if signature != views[0][0]:
                raise ValueError(
                    f"The ranks see different files in {self}: rank 0 finds {views[0][1]} rows and "
                    f"skips {views[0][2]}, while rank {rank} finds {size} and skips {skipped}."
                )
        return shards

    def _catalogue(self) -> FileShards:
        patterns: Any = (self.paths,) if isinstance(self.paths, str) else self.paths
        found, kind = find_files(patterns, self.storage_options or {}), self._format()
        label = [redact(p) if "://" in p else os.path.abspath(p) for p in patterns]
        results = read_footers([each.file for each in found], kind, label)
        good, skipped = [], []
        for each, result in zip(found, results, strict=True):
            if isinstance(result, Footer):
                good.append((each, result))
            elif self.on_bad_file == "skip":
                warnings.warn(f"{result}. It is skipped.", stacklevel=1)
                skipped.append(each.file.name)
            else:
                raise BadFileError(f"{result}. To go on without it, pass on_bad_file='skip'.")
        if not good:
            raise BadFileError(f"None of the {len(found)} files of {self} can be read.")
        # Writers often do not know the types when there are no rows.
        good = [pair for pair in good if sum(pair[1].groups)] or good[:1]
        values, types = partitions([each for each, _ in good], self.columns or ())
        shards = [
            Shard(each.file, footer, keys)
            for (each, footer), keys in zip(good, values, strict=True)
        ]
        return FileShards(shards, kind, self.columns, types, skipped)


class FileShards(Shards):
    """Files of one format, read as one schema."""

    _unify = staticmethod(unify)

    def __init__(
        self,
        shards: Sequence[Shard],
        kind: Format,
        columns: Sequence[str] | None,
        constant_types: Mapping[str, pa.DataType],
        skipped: Sequence[str] = (),
    ) -> None:
        self._shards, self._kind, self.skipped = shards, kind, skipped
        examples = {(shard.footer.schema, *shard.constants): shard for shard in reversed(shards)}
        named = [(s.file.name, _types(s, constant_types)) for s in reversed(examples.values())]
        schema = self._unify(named, columns)
        if len(shards) > 1:
            schema = pa.schema(f.with_type(with_wide_dictionaries(f.type)) for f in schema)
        wanted = set(schema.names)
        read = {
            text: [name in wanted for name in decode_schema(text).names] for text, *_ in examples
        }
        total = sum(
            sum(footer.groups) * sum(itertools.compress(footer.weights, read[footer.schema]))
            for _, footer, _ in shards
        )
        rows = sum(sum(shard.footer.groups) for shard in shards)
        remote = any(shard.file.system.remote for shard in shards)
        layout = Layout(schema, row_bytes=max(total // max(rows, 1), 1), remote=remote)
        super().__init__([shard.footer.groups for shard in shards], layout)
        self.order_key = [digest([shard.footer.digest for shard in shards])]

    def identity(self, shard: int) -> Any:
        file, _, constants = self._shards[shard]
        return [file.identity, constants, self.held_schema.names]

    def notes(self) -> Mapping[str, int | str]:
        skipped = {"skipped": ", ".join(self.skipped)} if self.skipped else {}
        return {"files": len(self._shards), "row groups": len(self.group_bounds) - 1, **skipped}

    def decode(self, group: int, names: Collection[str] | None, stop: threading.Event) -> Pieces:
        shard, number = self.shard_of(group)
        file, footer, constants = self._shards[shard]
        fields = [field for field in self.held_schema if names is None or field.name in names]
        fields = fields or [self.held_schema.field(0)]
        stored = decode_schema(footer.schema).names
        needed = [field.name for field in fields if field.name in stored] or stored[:1]
        left = footer.groups[number]
        batches = self._kind.batches(file, footer, number, needed, self.piece_rows, stop)
        try:
            with contextlib.closing(batches):
                for batch in batches:
                    file.system.check(file)
                    if (left := left - batch.num_rows) < 0:
                        break
                    yield {field.name: _column(batch, field, constants) for field in fields}
            if left:
                raise pa.ArrowInvalid(
                    f"it does not hold the {footer.groups[number]} rows it should"
                )
        except Exception as error:
            if not is_damage(error):
                raise
            file.system.check(file)
            raise BadFileError(f"{file.name} is damaged in row group {number}: {error}") from error


def _types(shard: Shard, constant_types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
    schema = decode_schema(shard.footer.schema)
    types = dict(zip(schema.names, schema.types, strict=True))
    if len(types) != len(schema):
        raise ValueError(f"{shard.file.name} has two columns of one name, among {schema.names}.")
    return types | {key: constant_types[key] for key in shard.constants if key not in types}


def _column(batch: pa.RecordBatch, field: pa.Field, constants: Mapping[str, Any]) -> pa.Array:
    place = batch.schema.get_field_index(field.name)
    column = (
        batch.column(place) if place >= 0 else pa.repeat(constants.get(field.name), batch.num_rows)
    )
    if column.type == field.type:
        return column
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), field.type)
    if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(field.type):
        column = column.dictionary_decode()
    return column.cast(field.type)
