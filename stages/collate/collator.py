"""Choosing the columns that `Collate` gives, and which rows can be converted together."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.datatypes import leaf_type
from pipeline.data.fields import IDS, LABELS, MASK, POSITIONS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Item, Rows
from pipeline.data.stacking import is_media, kind_of
from pipeline.planning.layout import Batches
from pipeline.stage.functions import warn_of_unknown
from stages.collate.converter import (
    LABEL_FIELDS,
    SIGNALS,
    TOKEN_FIELDS,
    Converter,
    prefix_of,
    prefixes_of,
)
from stages.collate.masks import LOSS_MASKS, with_masked_labels
from stages.collate.padding import Shape

if TYPE_CHECKING:
    from stages.collate.stage import Collate

_MOST_CHANNELS = 4
_INTEGER_INPUTS = re.compile(r"pixel_.*|image_.*(thw|sizes)|(start|end)_positions|bbox|scores?")


class Collator:
    """A `Collate` stage, with what it has learnt from its upstream."""

    def __init__(self, stage: Collate, pad_id: int, packed: bool) -> None:
        self.stage, self.pad_id, self.packed = stage, pad_id, packed
        self.pad_values = stage.pad_values or {}
        self.limits = stage.max_length if isinstance(stage.max_length, dict) else {}
        self.warned = False
        self._left_out: set[str] = set()
        self._uneven: set[str] = set()
        self._padded: set[str] = set()

    def shape(self, name: str) -> Shape:
        """How to cut and pad the sequences of a column."""
        stage = self.stage
        limit: Any = self.limits.get(name) if self.limits else stage.max_length
        return Shape(
            limit,
            least=limit or 0 if stage.padding == "max_length" else 0,
            multiple=stage.pad_to_multiple_of or 1,
            pad_left=stage.padding_side == "left",
            cut_left=stage.truncation_side == "left",
        )

    def __call__(self, rows: Rows) -> Batches:
        """Where types alone do not decide, a batch's own values do, and never its neighbours'."""
        if self.stage.causal_labels or self.stage.shift_labels:
            rows = with_masked_labels(rows, self.stage)
        prefixes = prefixes_of(rows)
        known = {*rows.columns, LABELS, *(prefix + MASK for prefix in prefixes)}
        named = {
            "max_length": self.limits,
            "pad_values": self.pad_values,
            "per_row": self.stage.per_row,
        }
        for option, given in named.items():
            warn_of_unknown(self.stage, option, set(given or ()) - known, rows.columns)
        names = self.inputs(rows, prefixes) if prefixes else rows.columns
        if all(self._told_by_type(name, rows.columns[name], prefixes) for name in names):
            return Converter(self, rows)
        return functools.partial(self._one_batch, rows)

    def inputs(self, rows: Rows, prefixes: list[str]) -> list[str]:
        """The columns to convert."""
        if self.stage.columns is not None:
            wanted = self._needed_for(self.stage.columns)
        elif prefixes:
            fields = (prefix + field for prefix in prefixes for field in TOKEN_FIELDS)
            wanted = {*fields, *LABEL_FIELDS, *self.pad_values, *(self.stage.per_row or ())}
            wanted.update(self.limits)
            self._warn_of_inputs(rows.without(wanted | self._left_out))
        else:
            kinds = {name: kind_of(column) for name, column in rows.columns.items()}
            wanted = {name for name, kind in kinds.items() if kind not in ("other", "blank")}
            wanted.discard("__index_level_0__")  # pandas' row labels
        return [name for name in rows.columns if name in wanted]

    def warn_of_uneven_cuts(self, name: str) -> None:
        """A column is taken for a sequence only because its arrays differ in this batch."""
        if isinstance(self.stage.max_length, int) and name not in self._uneven:
            self._uneven.add(name)
            warnings.warn(
                f"{self.stage} cuts {name!r}, but not in a batch whose arrays are all as long. For "
                f"every batch, pass max_length={{{name!r}: {self.stage.max_length}}}.",
                stacklevel=1,
            )

    def warn_of_padding(self, name: str, values: Ragged, masked: bool) -> None:
        """Warn if arrays are padded where a model cannot tell, or pictures get further channels."""
        if name in self.pad_values or name in self._padded or not np.ptp(values.lengths):
            return
        if values.values.ndim == 3 and values.lengths.max() <= _MOST_CHANNELS:
            problem = "along their channels. Convert the pictures to one mode, such as RGB"
        elif not masked:
            problem = f"without a mask. To get one, name {name + '_' + MASK!r} in columns=[...]"
        else:
            return
        self._padded.add(name)
        warnings.warn(f"{self.stage} pads the arrays in {name!r} {problem}.", stacklevel=1)

    def _warn_of_inputs(self, others: Rows) -> None:
        """Warn of columns that are left out although they look like a model's input."""
        self._left_out.update(others.columns)
        names = [name for name, column in others.columns.items() if _is_an_input(name, column)]
        if names:
            warnings.warn(
                f"{self.stage} leaves out {names}, since beside token ids it gives only the token "
                "fields and labels. Name all that the model needs in columns=[...].",
                stacklevel=1,
            )

    def _needed_for(self, names: Sequence[str]) -> set[str]:
        """The named columns, and those that they are made from."""
        stage, flat = self.stage, self.stage.padding == "flatten"
        needed = {*names, *(n.removesuffix(MASK) + IDS for n in names if n.endswith(MASK))}
        if "shift_labels" in names:
            needed.add(LABELS)
        if flat or stage.causal_labels or stage.shift_labels:
            needed |= {IDS, MASK}
        if flat or (self.packed and LABELS in needed):
            needed |= {IDS, POSITIONS}
        return needed

    def _one_batch(self, rows: Rows, run: slice, valid: Any) -> Item:
        own = rows[run]
        return Converter(self, own.holding(own.present()))(slice(None), valid)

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


def _is_an_input(name: str, column: Column) -> bool:
    """Whether a column holds pixels, features or scores, as opposed to text or a row's id."""
    if is_media(column):
        return True
    if kind_of(column) in ("other", "blank") or name in LOSS_MASKS:
        return False
    if isinstance(column, list):
        first = np.asarray(next((columns.as_array(v) for v in column if v is not None), 0), object)
        floats = first.ndim > 1 or any(isinstance(v, (float, np.floating)) for v in first.flat[:1])
    else:
        floats = pa.types.is_floating(leaf_type(column.type))
    return bool(floats or _INTEGER_INPUTS.fullmatch(name))
