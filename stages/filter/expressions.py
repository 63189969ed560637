"""Applying a `pyarrow.compute` expression to rows, also to those that hold Python objects.

Arrow would infer one type for the objects that happen to travel together, and a row's fate must not
depend on its neighbours. So only what the expression names is converted, and rows whose values
differ in type are filtered apart.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.columns import ABSENT, Column
from pipeline.data.datatypes import schema_without_views
from pipeline.data.rows import Rows
from pipeline.util.integers import Ints, span

_ROW = "__evenfeed_row__"
_NESTED = re.compile(r"FieldRef\.Nested\(FieldRef\.Name\((.*?)\)\)")
_TYPES_OF_NULL = (pa.null(), pa.string(), pa.bool_(), pa.int64(), pa.list_(pa.null()))

Path = tuple[str, ...]
"""A column's name, and then keys within its dicts."""


class Expression:
    """An expression, and the stage to name in its errors. Only its text shows what it reads."""

    def __init__(self, expression: pc.Expression, stage: object) -> None:
        self._expression, self._stage, self._text = expression, stage, str(expression)

    def reads(self, schema: pa.Schema) -> list[str]:
        """The columns that it may read. Raises unless it fits the schema."""
        self._filtered(schema.empty_table(), schema.names)
        return _named(schema.names, self._text)

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of some columns that it may read."""
        return _named(sorted(names), self._text)

    def keeps(self, rows: Rows) -> np.ndarray:
        """For each row, whether the expression is true."""
        leaves = {path: _leaf(rows.columns[path[0]], path[1:]) for path in self._paths(rows)}
        alike: dict[Any, Any] = {(): span(0, len(rows))}
        if objects := [leaf for leaf in leaves.values() if isinstance(leaf, list)]:
            alike = collections.defaultdict(list)
            for row, types in enumerate(zip(*(map(type, leaf) for leaf in objects), strict=True)):
                alike[types].append(row)
        keeps = np.zeros(len(rows), bool)
        named = rows.holding({".".join(path): leaf for path, leaf in leaves.items()})
        for at in map(np.asarray, alike.values()):
            some = named.take(at) if len(alike) > 1 else named
            arrays = {path: some.arrow(".".join(path), self._stage) for path in leaves}
            keeps[self._kept(arrays, at, rows.columns)] = True
        return keeps

    def _paths(self, rows: Rows) -> Iterable[Path]:
        whole = _named(rows.columns, _NESTED.sub("", self._text))
        nested = [tuple(each.split(") FieldRef.Name(")) for each in _NESTED.findall(self._text)]
        for name in _named(rows.columns, self._text):
            own = sorted({path for path in nested if path[0] == name})
            overlap = any(b[: len(a)] == a for a, b in itertools.pairwise(own))
            in_parts = isinstance(rows.columns[name], list) and name not in whole and not overlap
            yield from own if in_parts and own else [(name,)]

    def _kept(self, arrays: dict[Path, pa.Array], at: Ints, names: Iterable[str]) -> Any:
        """The rows that are kept. Nulls alone have no type, so they are given one that fits."""
        untyped = [path for path, array in arrays.items() if pa.types.is_null(array.type)]
        for types in itertools.product(_TYPES_OF_NULL, repeat=len(untyped)) if untyped else ():
            nulls = {p: pa.nulls(len(at), kind) for p, kind in zip(untyped, types, strict=True)}
            with contextlib.suppress(ValueError):
                return self._filtered(pa.table({**_nested(arrays | nulls), _ROW: at}), names)[_ROW]
        return self._filtered(pa.table({**_nested(arrays), _ROW: at}), names)[_ROW]

    def _filtered(self, table: pa.Table, names: Iterable[str]) -> pa.Table:
        try:  # few kernels take string views, which is how Polars writes text
            return table.cast(schema_without_views(table.schema)).filter(self._expression)
        except (pa.ArrowException, TypeError) as error:
            problem = str(error)
            if _ROW in problem:
                problem = f"{problem.partition(' in ')[0]}. The columns are {list(names)}."
            raise ValueError(f"{self._stage} does not fit the rows: {problem}") from None


def _named(names: Iterable[str], text: str) -> list[str]:
    if "FieldPath(" in text:  # it goes by the columns' places
        return list(names)
    return [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?![\w(])", text)]


def _leaf(column: Column, keys: Path) -> Column:
    if not isinstance(column, list):
        return column
    for key in keys:
        column = [value.get(key) if isinstance(value, Mapping) else None for value in column]
    return [None if value is ABSENT else value for value in column]


def _nested(arrays: dict[Path, pa.Array]) -> dict[str, pa.Array]:
    """Columns, with structs that lead to the arrays."""
    made = {}
    for name in dict.fromkeys(path[0] for path in arrays):
        inner = {path[1:]: array for path, array in arrays.items() if path[0] == name}
        made[name] = inner[()] if () in inner else pa.record_batch(_nested(inner)).to_struct_array()
    return made
