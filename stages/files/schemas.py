"""One schema for many files, with the columns that their folders' names add."""

from __future__ import annotations

import collections
import re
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
    """The schema that holds the given columns, or all of them, of files with these types.

    A column that a file lacks is null there.
    """
    files = list(named)
    _require_related([(file, set(types)) for file, types in files], None)
    fields = {}
    for column in columns or dict.fromkeys(column for _, types in files for column in types):
        is_index = not columns and _PANDAS_INDEX.fullmatch(column)
        if is_index and not all(column in types for _, types in files):
            continue  # pandas stores its row labels for some frames and not for others
        try:
            fields[column] = _type_of(column, files)
        except SchemaConflictError:
            if not is_index:
                raise
    return pa.schema(fields)


def _require_related(files: list[tuple[str, set[str]]], columns: Sequence[str] | None) -> None:
    """Raise if a file has none of the `columns`, or else none that another file has."""
    holders = collections.Counter(name for _, names in files for name in names)
    shared = columns or [name for name, count in holders.items() if count > 1]
    for file, names in files[::-1] if len(files) > 1 else ():  # of two, the first sets the rule
        if names and names.isdisjoint(shared):
            which = "none of the columns" if columns else "no column in common with the others"
            raise SchemaConflictError(
                f"{file} has {which}, so its rows would be all null. If it is no shard, leave it "
                "out with a pattern. Otherwise read it as a source of its own, and Mix them."
            )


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
    _require_related([(file, names or {""}) for file, names in own] if columns else own, columns)
    return pa.schema({column: types[column] for column in columns or types})


def _type_of(column: str, files: list[tuple[str, dict[str, pa.DataType]]]) -> pa.DataType:
    holder = next((name for name, types in files if column in types), None)
    if holder is None:
        raise ValueError(f"There is no column {column!r}: {files[0][0]} has {list(files[0][1])}.")
    kind, decider = pa.null(), ""
    for name, types in files:
        if column not in types:
            _require_no_other_spelling(column, holder, name, types)
            continue
        try:
            wider = common_type(kind, types[column], as_floats=True)
        except SchemaConflictError:
            raise SchemaConflictError(
                f"Column {column!r} is {kind} in {decider} but {types[column]} in {name}. "
                "Rewrite one of them, or leave it out with columns=[...]."
            ) from None
        kind, decider = wider, decider if wider == kind else name
    return kind


def _require_no_other_spelling(column: str, holder: str, file: str, names: Iterable[str]) -> None:
    for name in names:
        if name.casefold() == column.casefold():
            raise SchemaConflictError(
                f"Column {column!r} of {holder} is spelt {name!r} in {file}. Rewrite one of them, "
                "or read the files as two sources and Mix them."
            )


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
