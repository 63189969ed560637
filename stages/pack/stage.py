"""Documents into rows of a fixed number of tokens."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from pipeline.census.facts import CensusPlan
from pipeline.data.columns import ABSENT
from pipeline.data.datatypes import is_list, is_numeric
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK, POSITIONS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows
from pipeline.data.stacking import is_media, kind_of
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.functions import warn_of_unknown
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints, offsets, runs
from stages.pack.plans import (
    Concatenated,
    Fitted,
    packed_type,
)

_REPLACED = (MASK, POSITIONS)


@dataclasses.dataclass(frozen=True, repr=False)
class Pack(Stage):
    """Rows of up to `length` tokens, with `position_ids` that restart at each document.

    The label at a document's first token is -100. Padding that an `attention_mask` marks is
    removed, and documents without tokens are dropped. A pack's `index` is its first document's.

    Args:
        strategy: `"concat"` joins the documents and cuts the result, so it loses no token and only
            the last pack is short. `"best_fit"` keeps documents whole.
        separator: A token id to put after each document.
        overlong: What `"best_fit"` does with a document that is longer than a pack.
        columns: What to pack along with `input_ids`; by default every list of numbers, and a
            processor's media fields. Other columns are left behind.
        window: The documents among which `"best_fit"` chooses; by default four times `length`, and
            at least 4,096.

    >>> from stages import FromIterable
    >>> documents = FromIterable(lambda: [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    >>> for pack in documents | Pack(4):
    ...     print(pack)
    {'input_ids': [1, 2, 3, 4], 'position_ids': [0, 1, 2, 0]}
    {'input_ids': [5], 'position_ids': [0]}
    """

    length: int
    strategy: Literal["concat", "best_fit"] = "concat"
    _: dataclasses.KW_ONLY
    separator: int | None = None
    overlong: Literal["split", "truncate", "error"] = "split"
    columns: Sequence[str] | None = None
    window: int | None = None
    version: str | int | None = None

    _is_rowwise = False

    def __post_init__(self) -> None:
        self._require_count("length")
        self._require_count("separator", least=0, optional=True)
        if (self.separator or 0) >= 2**63:
            raise ValueError(f"Pack: separator must fit in 64 bits, not {self.separator}.")
        self._require_count("window", optional=True)
        self._require_choice("strategy", ("concat", "best_fit"))
        self._require_choice("overlong", ("split", "truncate", "error"))
        self._require_names("columns")
        if self.strategy == "concat" and (self.overlong != "split" or self.window):
            raise ValueError("Pack: overlong and window apply to strategy='best_fit' only.")

    def _token_run(self) -> int | None:
        return self.length if self.strategy == "concat" else None

    def _traits(self, upstream: Traits) -> Traits:
        return self._counting(upstream).but(packed=self, uncountable=self, multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self.columns or ())
        schema = upstream.layout.schema
        reads = [IDS, MASK] if schema is None or MASK in schema.names else [IDS]
        content_key = ("tokens" if self.separator is None else "separated tokens", *reads)
        rows, indexed = self._good_rows(upstream, context), (IDS, self._with_separators)
        lengths = CensusPlan(
            rows,
            self,
            context,
            self._lengths,
            reads,
            content_key,
            None if MASK in reads else indexed,
        )
        lengths.keeps_text = self.columns is not None  # then one that is named is warned of
        if self.strategy == "concat" and self._upstream_traits(context).labelled:
            context.once("warned", self._warn_of_parting)
        return (Concatenated if self.strategy == "concat" else Fitted)(lengths, self, context)

    def _warn_of_parting(self) -> None:
        warnings.warn(
            f"{self} cuts conversations in two, and an answer is then learnt without its question. "
            "Use strategy='best_fit' with overlong='truncate', or a greater length.",
            stacklevel=1,
        )

    def _lengths(self, rows: Rows) -> pa.Array:
        ids = self._unpadded(rows, {IDS: self._flat(rows, IDS)})[IDS]
        return self._with_separators(ids.lengths)

    def _flat(self, rows: Rows, name: str) -> Ragged:
        field = Ragged.of(rows, name, self)
        if field.values.ndim > 1:
            raise TypeError(f"{self} needs one flat list per row in {name!r}, not nested lists.")
        return field

    def _with_separators(self, lengths: Ints) -> pa.Array:
        separators = 0 if self.separator is None else lengths > 0
        return pa.array((lengths + separators).astype(np.int32))

    def _unpadded(self, rows: Rows, fields: dict[str, Ragged]) -> dict[str, Ragged]:
        """The fields without the padding that an `attention_mask` marks, in rows that have one."""
        if MASK not in rows.columns:
            return fields
        ids, (masked, mask) = fields[IDS], Ragged.beside(rows, MASK, IDS, self)
        real = np.ones(len(ids.values), bool)
        real[runs(ids.bounds[masked], mask.lengths)] = mask.values
        bounds = offsets(real)[ids.bounds]
        return {name: Ragged(field.values[real], bounds) for name, field in fields.items()}

    def _packs_column(self, name: str, kind: pa.DataType) -> bool:
        if name == IDS or name in _REPLACED:
            return name == IDS
        if self.columns is not None:
            return name in self.columns
        fixed = isinstance(kind, pa.FixedSizeListType) and name != LABELS
        return is_list(kind) and is_numeric(kind) and not is_list(kind.value_type) and not fixed

    def _tokens(self, documents: Rows) -> dict[str, Ragged]:
        """The per-token fields, with their separators."""
        ids, fields = self._flat(documents, IDS), {}
        for name, column in documents.columns.items():
            if self.columns is not None and name not in (IDS, *self.columns):
                continue
            objects = isinstance(column, list)
            if objects and kind_of([value for value in column if value is not ABSENT]) != "list":
                continue
            if self._packs_column(name, documents.arrow(name, self).type):
                field = self._flat(documents, name)
                field = field.signed(documents, name, self) if name == LABELS else field
                dtype = packed_type(field.values.dtype, name, self.separator)
                fields[name] = Ragged(field.values.astype(dtype, copy=False), field.bounds)
                fix = "If it is not per token, name those that are in Pack(columns=[...])."
                field.require_like(ids, (name, IDS), documents, self, fix)
        self._warn_of_losses(documents.without({*fields, *_REPLACED}), documents)
        fields = self._unpadded(documents, fields)
        if self.separator is None:
            return fields
        return {name: self._separated(name, field) for name, field in fields.items()}

    def _warn_of_losses(self, left_behind: Rows, documents: Rows) -> None:
        warn_of_unknown(self, "columns", self.columns or (), documents.columns)
        lost = [
            name
            for name, column in left_behind.columns.items()
            if (is_media(column) if self.columns is None else name in self.columns)
        ]
        if lost:
            warnings.warn(
                f"{self} leaves {lost} behind, since it packs only flat lists with a number for "
                "each token. If that is meant, name what to pack in columns=[...].",
                stacklevel=1,
            )

    def _separated(self, name: str, field: Ragged) -> Ragged:
        """The separator is learnt if the token before it is, and shares its other fields."""
        values, ends = field.values, field.bounds[1:]
        added = values[ends - 1]
        if name in (IDS, LABELS):
            added[added != IGNORED] = self.separator
        return Ragged(np.insert(values, ends, added, axis=0), offsets(field.lengths + 1))
