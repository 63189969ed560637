"""One schema for many files, with the columns that their folders' names add."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from pipeline.data.datatypes import SchemaConflictError, common_type
from pipeline.storage.listing import Found

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def unify(
    named: Iterable[tuple[str, dict[str, pa.DataType]]], columns: Sequence[str] | None
) -> pa.Schema:
    """The schema that holds the given columns, or all of them, of files with these types."""
    files = list(named)
    fields = {}
    for column in columns or dict.fromkeys(column for _, types in files for column in types):
        try:
            fields[column] = _type_of(column, files)
        except SchemaConflictError:
            # pandas stores its row labels for some frames and not for others.
            if columns or not _PANDAS_INDEX.fullmatch(column):
                raise
    return pa.schema(fields)


def union(
    named: Iterable[tuple[str, dict[str, pa.DataType]]], columns: Sequence[str] | None
) -> pa.Schema:
    """`unify` for formats in which a row may lack any column. A type of null means that all do."""
    files, types = list(named), dict[str, pa.DataType]()
    for _, each in files:
        types |= {n: kind for n, kind in each.items() if n not in types and kind != pa.null()}
    if missing := [column for column in columns or () if column not in types]:
        others = f", which has {list(types)}" if types else ""
        raise ValueError(
            f"There is no column {missing[0]!r} in {files[0][0]}{others}, or any other file."
        )
    own = [(file, {n for n, kind in each.items() if kind != pa.null()}) for file, each in files]
    holders = collections.Counter(name for _, names in own for name in names)
    for file, names in own if len(own) > 1 else ():
        if names.isdisjoint(columns or [name for name in names if holders[name] > 1]):
            which = "none of the columns" if columns else "no column in common with the others"
            warnings.warn(f"{file} has {which}. If it is no shard, leave it out.", stacklevel=1)
    return pa.schema({column: types[column] for column in columns or types})


def _type_of(column: str, files: list[tuple[str, dict[str, pa.DataType]]]) -> pa.DataType:
    holder = next((name for name, types in files if column in types), None)
    if holder is None:
        raise ValueError(f"There is no column {column!r}: {files[0][0]} has {list(files[0][1])}.")
    kind, decider = pa.null(), ""
    for name, types in files:
        if column not in types:
            raise SchemaConflictError(
                f"Column {column!r} is in {holder} but not in {name}. Leave it out "
                "with columns=[...], or read the files as two sources and Mix them."
            )
        try:
            wider = common_type(kind, types[column])
        except SchemaConflictError:
            raise SchemaConflictError(
                f"Column {column!r} is {kind} in {decider} but {types[column]} in {name}. "
                "Rewrite one of them, or leave it out with columns=[...]."
            ) from None
        kind, decider = wider, decider if wider == kind else name
    return kind


def partitions(
    files: Sequence[Found], asked: Collection[str], unasked: bool
) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
    """Each file's values from `key=value` folders, and each key's type.

    Keys that are not asked for by name count if `unasked`, and only below the folder that was
    searched. A key is an integer if all its values are written as integers are, so `007` stays
    text.
    """
    values = [_keys(found, asked, unasked) for found in files]
    types = {}
    for key in dict.fromkeys(key for keys in values for key in keys):
        given = [keys for keys in values if keys.get(key) is not None]
        numeric = given and all(_PLAIN_INTEGER.fullmatch(keys[key]) for keys in given)
        types[key] = pa.int64() if numeric else pa.string()
        for keys in given if numeric else ():
            keys[key] = int(keys[key])
    return values, types


def _keys(found: Found, asked: Collection[str], unasked: bool) -> dict[str, Any]:
    path = found.file.path
    if "=" not in path:
        return {}
    folders = path.split("/")[:-1]
    above = len(folders) if found.root is None else found.root.rstrip("/").count("/") + 1
    keys = {}
    for depth, folder in enumerate(folders):
        key, equals, value = map(unquote, folder.partition("="))
        if key and equals and ((unasked and depth >= above) or key in asked):
            keys[key] = None if value == _HIVE_NULL else value
    return keys
