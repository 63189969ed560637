"""Choosing the columns that `Collate` gives, and which rows can be converted together."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.data.columns import Column
from pipeline.data.datatypes import leaf_type
from pipeline.data.fields import IDS, LABELS, LOSS_MASKS, MASK, POSITIONS, is_model_input
from pipeline.data.rows import Item, Rows
from pipeline.data.stacking import holds_floats, is_media, kind_of
from pipeline.planning.layout import Batches, Layout, Padding
from pipeline.stage.functions import NamedColumns
from pipeline.stage.traits import Traits
from stages.collate import numbers
from stages.collate.converter import Converter
from stages.collate.documents import DOCUMENT_FIELDS
from stages.collate.masks import with_masked_labels
from stages.collate.names import (
    LABEL_FIELDS,
    SIGNALS,
    TOKEN_FIELDS,
    is_labels,
    prefix_of,
    prefixes_of,
)
from stages.collate.padding import Shape

if TYPE_CHECKING:
    from stages.collate.stage import Collate

_SCORES = ("score", "scores")  # sentence-transformers' labels
_WEIGHTS = re.compile(r"((sample|loss)_)?weights?")
_PANDAS_INDEX = "__index_level_0__"
_NEEDLESS_MASKS = (*LOSS_MASKS, "special_tokens_mask")


class Collator:
    """A `Collate` stage, with what it has learnt from its upstream and from earlier batches.

    What it remembers of those never changes a value. It only decides whether a batch that cannot be
    understood by itself is refused.
    """

    def __init__(self, stage: Collate, upstream: Traits, layout: Layout) -> None:
        self.stage, self.packed, self.labelled = (
            stage,
            bool(upstream.packed),
            bool(upstream.labelled),
        )
        self.has_pictures = layout.media is not None
        self._tokenizer = layout.padding or Padding(None, None)
        self.pad_id = self._tokenizer.id if stage.pad_id is None else stage.pad_id
        self.pad_values = stage.pad_values or {}
        self.limits = stage.max_length if isinstance(stage.max_length, dict) else {}
        self.per_token: dict[str, bool] = {}  # for the columns of lists that no option tells about
        self._named = NamedColumns(stage, layout.known_columns)
        self._numeric: set[str] = set()
        self._keys: frozenset[str] | None = None

    def shape(self, name: str) -> Shape:
        """How to cut and pad the sequences of a column."""
        stage, tokenizer = self.stage, self._tokenizer
        limit: Any = self.limits.get(name) if self.limits else stage.max_length
        cut_left = stage.truncation_side == "left"
        special = tokenizer.opening if cut_left else tokenizer.closing
        return Shape(
            limit,
            least=limit or 0 if stage.padding == "max_length" else 0,
            multiple=stage.pad_to_multiple_of or 1,
            pad_left=stage.padding_side == "left",
            cut_left=cut_left,
            spared=special if name.endswith(IDS) and not self.packed else (),
        )

    def __call__(self, rows: Rows) -> Batches:
        """Where types alone do not decide, a batch's own values do."""
        if self.stage.causal_labels or self.stage.shift_labels:
            rows = with_masked_labels(rows, self.stage)
        prefixes, paths = prefixes_of(rows), numbers.Paths()
        if not prefixes and self.stage.columns is None:
            rows, paths = numbers.unnested(rows, self.stage)
        self._require_named(rows, prefixes)
        names = self._inputs(rows, prefixes)
        rows = numbers.with_floats(rows, names, list(filter(is_labels, names)))
        batches: Batches
        if all(self._told_by_type(name, rows.columns[name], prefixes) for name in names):
            batches = Converter(self, rows, names, rows)
        else:
            batches = functools.partial(self._one_batch, rows, names)
        return functools.partial(self._finished, batches, paths)

    def _require_named(self, rows: Rows, prefixes: list[str]) -> None:
        made = {LABELS, *(prefix + MASK for prefix in prefixes)}
        named = {
            "max_length": self.limits,
            "pad_values": self.pad_values,
            "per_row": self.stage.per_row or (),
        }
        for option, given in named.items():
            self._named.require(option, [name for name in given if name not in made], rows.columns)

    def _inputs(self, rows: Rows, prefixes: list[str]) -> list[str]:
        """The columns to convert."""
        if self.stage.columns is not None:
            wanted = self._needed_for(self.stage.columns)
        elif prefixes:
            wanted = self._beside_tokens(rows, prefixes)
        else:
            # A column stays numeric where all its values happen to be null or empty.
            self._numeric.update(name for name, c in rows.columns.items() if _is_numeric(c))
            wanted = self._numeric - {_PANDAS_INDEX}
        return [name for name in rows.columns if name in wanted]

    def is_numeric(self, name: str) -> bool:
        """Whether any rows so far have had numbers in a column."""
        return name in self._numeric

    def _beside_tokens(self, rows: Rows, prefixes: list[str]) -> set[str]:
        """The columns that a model takes. Raises if another may be one of them too."""
        inputs = {name for name in rows.columns if is_model_input(name)}
        wanted = {prefix + field for prefix in prefixes for field in TOKEN_FIELDS}
        wanted.update(inputs, LABEL_FIELDS, self.pad_values, self.limits, self.stage.per_row or ())
        if "" not in prefixes:
            wanted.update(_SCORES)
        is_decoded = any(name in SIGNALS or name.startswith("pixel_") for name in inputs)
        for name, column in rows.without(wanted).columns.items():
            if _may_be_an_input(name, column, is_decoded):
                raise ValueError(
                    f"{self.stage} cannot tell whether the model needs {name!r}. Name all that it "
                    "needs in columns=[...], or leave that column out before Collate."
                )
        return wanted

    def _needed_for(self, names: Sequence[str]) -> set[str]:
        """The named columns, and those that they are made from."""
        stage, flat = self.stage, self.stage.padding == "flatten"
        needed = {*names, *(n.removesuffix(MASK) + IDS for n in names if n.endswith(MASK))}
        if "shift_labels" in names:
            needed.add(LABELS)
        if flat or stage.causal_labels or stage.shift_labels:
            needed |= {IDS, MASK}
        if flat or (self.packed and not needed.isdisjoint((LABELS, *DOCUMENT_FIELDS))):
            needed |= {IDS, POSITIONS}
        return needed

    def _one_batch(self, rows: Rows, names: list[str], run: slice, valid: Any) -> Item:
        own = rows[run]
        own = own.holding(own.present())
        present = [name for name in names if name in own.columns]
        return Converter(self, own, present, rows)(slice(None), valid)

    def _finished(self, batches: Batches, paths: numbers.Paths, run: slice, valid: Any) -> Item:
        batch = batches(run, valid)
        self._keys = self._keys or frozenset(batch)
        if batch.keys() != self._keys:
            raise ValueError(
                f"{self.stage} would give {sorted(batch.keys() ^ self._keys)} in some batches and "
                f"not in others, as in the one with source row {batch.index[0]}. Give every row "
                "those columns with Map, or name what to give in columns=[...]."
            )
        return batch.holding(numbers.nested(batch, paths, f"_{MASK}")) if paths else batch

    def _told_by_type(self, name: str, column: Column, prefixes: list[str]) -> bool:
        if isinstance(column, list):
            return False
        if name in (self.stage.per_row or ()) or name in SIGNALS:
            return False
        if kind_of(column) in ("other", "whole") or name in self.pad_values:
            return True
        field = name.removeprefix(prefix_of(name, prefixes) or "")
        integers = pa.types.is_integer(leaf_type(column.type))
        return bool(prefixes) and field in TOKEN_FIELDS and integers and kind_of(column) == "list"


def counts_filler(stage: Collate, rows: Rows) -> bool:
    """Whether a loss would count these rows' filler, since -100 means nothing in their labels."""
    prefixes = prefixes_of(rows)
    for name in LABEL_FIELDS:
        if name not in rows.columns or name not in (stage.columns or LABEL_FIELDS):
            continue
        column = rows.columns[name]
        are_tokens = prefix_of(name, prefixes) is not None and name not in (stage.per_row or ())
        are_lists = kind_of(column) in ("list", "vector")
        if holds_floats(column) or numbers.is_decimal(column) or (are_lists and not are_tokens):
            return True
    return False


def _is_numeric(column: Column) -> bool:
    return kind_of(column) not in ("other", "blank") or numbers.is_decimal(column)


def _may_be_an_input(name: str, column: Column, is_decoded: bool) -> bool:
    """Whether a column holds pictures, features, a mask or weights, and not a row's data.

    Where the rows have a model's pixels or features already, media are what those were made from.
    """
    if is_media(column):
        return not is_decoded
    if _WEIGHTS.fullmatch(name):
        return _is_numeric(column)
    if kind_of(column) not in ("list", "vector") or name in _NEEDLESS_MASKS:
        return False
    return holds_floats(column) or name.endswith(("_mask", "_masks"))
