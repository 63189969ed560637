"""What `Pack` does to the fields of its documents."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pipeline.data.columns import ABSENT
from pipeline.data.datatypes import is_list, is_numeric
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK, POSITIONS, is_model_input
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows
from pipeline.data.stacking import is_media, kind_of
from pipeline.stage.functions import NamedColumns
from pipeline.util.integers import Ints, offsets, runs

if TYPE_CHECKING:
    from stages.pack.stage import Pack

_REPLACED = (MASK, POSITIONS)


def packed_type(dtype: np.dtype, name: str, separator: int | None) -> np.dtype:
    """A field's type in a pack. Ids and labels need room for the separator, and labels for -100."""
    if name not in (IDS, LABELS) or (name == IDS and dtype == np.uint64):
        return dtype
    wide = dtype == np.uint64 or (separator or 0) >= 2**31
    return np.dtype(np.int64) if wide else np.promote_types(dtype, np.int32)


class Packer:
    """A `Pack` as the user wrote it, and `settled`: the same with its defaults filled in."""

    def __init__(self, stage: Pack, settled: Pack, known_columns: Iterable[str]) -> None:
        self.stage, self.settled = stage, settled
        self.length, self.separator, self.columns = stage.length, stage.separator, stage.columns
        self.strategy, self.overlong = settled.strategy, settled.overlong
        self._named = NamedColumns(stage, known_columns)

    def lengths(self, rows: Rows) -> pa.Array:
        """Each document's number of tokens in a pack."""
        ids = self._unpadded(rows, {IDS: self._flat(rows, IDS)})[IDS]
        return self.with_separators(ids.lengths)

    def _flat(self, rows: Rows, name: str) -> Ragged:
        field = Ragged.of(rows, name, self.stage)
        if field.values.ndim > 1:
            raise TypeError(
                f"{self.stage} needs one flat list per row in {name!r}, not nested lists."
            )
        return field

    def with_separators(self, lengths: Ints) -> pa.Array:
        separators = 0 if self.separator is None else lengths > 0
        return pa.array((lengths + separators).astype(np.int32))

    def _unpadded(self, rows: Rows, fields: dict[str, Ragged]) -> dict[str, Ragged]:
        """The fields without the padding that an `attention_mask` marks, in rows that have one."""
        if MASK not in rows.columns:
            return fields
        ids, (masked, mask) = fields[IDS], Ragged.beside(rows, MASK, IDS, self.stage)
        real = np.ones(len(ids.values), bool)
        real[runs(ids.bounds[masked], mask.lengths)] = mask.values
        bounds = offsets(real)[ids.bounds]
        return {name: Ragged(field.values[real], bounds) for name, field in fields.items()}

    def packs_column(self, name: str, kind: pa.DataType) -> bool:
        if name == IDS or name in _REPLACED:
            return name == IDS
        if self.columns is not None:
            return name in self.columns
        fixed = isinstance(kind, pa.FixedSizeListType) and name != LABELS
        return is_list(kind) and is_numeric(kind) and not is_list(kind.value_type) and not fixed

    def tokens(self, documents: Rows, more: Collection[str] = ()) -> dict[str, Ragged]:
        """The per-token fields, with their separators. `more` are packed in any case."""
        ids, fields = self._flat(documents, IDS), {}
        for name, column in documents.columns.items():
            if self.columns is not None and name not in (IDS, *self.columns, *more):
                continue
            objects = isinstance(column, list)
            if objects and kind_of([value for value in column if value is not ABSENT]) != "list":
                continue
            if name in more or self.packs_column(name, documents.arrow(name, self.stage).type):
                field = self._flat(documents, name)
                field = field.signed(documents, name, self.stage) if name == LABELS else field
                dtype = packed_type(field.values.dtype, name, self.separator)
                fields[name] = Ragged(field.values.astype(dtype, copy=False), field.bounds)
                fix = "If it is not per token, name those that are in Pack(columns=[...])."
                field.require_like(ids, (name, IDS), documents, self.stage, fix)
        self._require_nothing_lost(documents.without({*fields, *_REPLACED}), documents)
        fields = self._unpadded(documents, fields)
        if self.separator is None:
            return fields
        return {name: self._separated(name, field) for name, field in fields.items()}

    def _require_nothing_lost(self, left_behind: Rows, documents: Rows) -> None:
        self._named.require("columns", self.columns or (), documents.columns)
        for name, column in left_behind.columns.items():
            is_wanted = name in (self.columns or ())
            if is_wanted or (self.columns is None and (is_model_input(name) or is_media(column))):
                raise ValueError(
                    f"{self.stage} cannot pack {name!r}: it packs only flat lists with a number "
                    "for each token, and what a processor in Tokenize gives. To leave it behind, "
                    "name what to pack in columns=[...]."
                )

    def _separated(self, name: str, field: Ragged) -> Ragged:
        """The separator is learnt if the token before it is, and shares its other fields."""
        values, ends = field.values, field.bounds[1:]
        added = values[ends - 1]
        if name in (IDS, LABELS):
            added[added != IGNORED] = self.separator
        return Ragged(np.insert(values, ends, added, axis=0), offsets(field.lengths + 1))
