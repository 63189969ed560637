"""Deciding how each column of some rows is cut, padded or stacked, and doing it for each batch."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK, POSITIONS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Item, Rows, require_columns
from pipeline.data.stacking import kind_of, stacked
from pipeline.util.integers import span
from stages.collate.padding import Frame, Padder, Sequences, Shape, flattened

if TYPE_CHECKING:
    from stages.collate.collator import Collator

TOKEN_FIELDS = (IDS, MASK, "token_type_ids", POSITIONS, LABELS)
LABEL_FIELDS = ("label", LABELS)
SIGNALS = ("input_values", "input_features")  # what transformers' audio models take

_Field = Callable[[slice, dict[str, Frame]], Any]


class Converter:
    """Made once for some rows, and then called for each batch of them."""

    def __init__(self, collator: Collator, rows: Rows) -> None:
        self._collator, self._rows, self._stage = collator, rows, collator.stage
        stage, self._prefixes = collator.stage, prefixes_of(rows)
        causal = stage.causal_labels or stage.shift_labels
        if causal or stage.padding == "flatten":
            require_columns(stage, [IDS], rows.columns)
        self._groups: dict[str, Sequences] = {}
        self._fields: dict[str, _Field] = {}
        self._signals: list[str] = []  # sequences that are no tokens, and may get a mask
        names = collator.inputs(rows, self._prefixes)
        self._sequences = {*collator.limits, *_with_masks_asked_for(rows, stage.columns or ())}
        self._masked = None if self._prefixes else _described_by_mask(rows, names, stage)
        for name in sorted(names, key=lambda name: name != self._masked):
            self._fields[name] = _in_its_type(self._field(name), rows.columns[name])
            mask = name.removesuffix(IDS) + MASK
            if name.endswith(IDS) and not collator.packed and mask in (stage.columns or [mask]):
                self._fields.setdefault(mask, _attention_mask(name))
        if self._masked:
            self._fields = {name: self._fields[name] for name in names}
        self._add_masks_of_signals()
        self._copies_labels = causal and LABELS not in self._fields
        if self._copies_labels:
            self._fields[LABELS] = self._padded(self._group(IDS).ids, IDS, IGNORED, np.int64)
        labels = {prefix + name for prefix in ("", *self._prefixes) for name in LABEL_FIELDS}
        self._labels = labels & self._fields.keys()
        if not self._fields:
            raise ValueError(
                f"{stage} finds no token ids or numbers among {list(rows.columns)}. "
                "Add Tokenize before it, or name what to give in columns=[...]."
            )

    def __call__(self, run: slice, valid: Any) -> Item:
        stage = self._stage
        frames = {name: group.frame(run) for name, group in self._groups.items()}
        batch = {name: field(run, frames) for name, field in self._fields.items()}
        for name in self._labels:
            if isinstance(batch[name], np.ndarray) and batch[name].dtype.kind in "iu":
                batch[name] = _signed(batch[name], name, self._rows, run, stage)
                batch[name][~valid] = IGNORED
        if self._labels and IDS in batch and np.shape(batch.get(LABELS, ())) == batch[IDS].shape:
            self._finish_labels(batch, frames[IDS])
        if stage.padding == "flatten":
            tokens = self._tokens(batch, frames[IDS])
            batch = flattened(batch, tokens, stage.pad_to_multiple_of or 1, self._pad_of)
        if stage.columns is not None:
            require_columns(stage, stage.columns, {**self._rows.columns, **batch})
            batch = {name: batch[name] for name in stage.columns}
        item = Item(batch, self._rows.index[run].copy(), valid)
        if stage.padding == "flatten":
            item._row_tokens = tokens.sum(axis=1).tolist()
        return item

    def _pad_of(self, name: str) -> Any:
        """What a per-token field of a flattened batch is padded with."""
        usual = IGNORED if name.endswith(LABELS) else self._collator.pad_id * (name == IDS)
        return self._collator.pad_values.get(name, usual)

    def _add_masks_of_signals(self) -> None:
        """A lone signal's mask is `attention_mask`. Others have `<column>_attention_mask`."""
        asked = self._stage.columns or ()
        for name in self._signals:
            lone = len(self._signals) == 1 and not self._prefixes
            mask = MASK if lone and f"{name}_{MASK}" not in asked else f"{name}_{MASK}"
            column = self._rows.columns[name]
            if mask in asked or name in self._collator.limits or kind_of(column) == "whole":
                self._fields.setdefault(mask, _attention_mask(name))
            masked = mask in self._fields or name == self._masked
            self._collator.warn_of_padding(name, self._groups[name].ids, masked)

    def _group(self, name: str) -> Sequences:
        """The sequences of a column of ids, which is looked at only if a field goes by it."""
        if name not in self._groups:
            ids = Ragged.of(self._rows, name, self._stage)
            if ids.values.ndim > 1 or ids.values.dtype.kind not in "iu":
                raise TypeError(
                    f"{self._stage} needs one flat list of integers per row in {name!r}."
                )
            ids = ids.signed(self._rows, name, self._stage)
            self._groups[name] = Sequences(ids, self._collator.shape(name))
        return self._groups[name]

    def _field(self, name: str) -> _Field:
        collator, rows = self._collator, self._rows
        if name.endswith(IDS):
            pad = collator.pad_values.get(name, collator.pad_id)
            return self._padded(self._group(name).ids, name, pad, np.int64)
        prefix, kind = prefix_of(name, self._prefixes), kind_of(rows.columns[name])
        field = name.removeprefix(prefix or "")
        known = field in (*TOKEN_FIELDS, *LABEL_FIELDS) or name in collator.pad_values
        if kind == "blank" and known:
            kind = "list"
        if kind in ("other", "blank"):
            return lambda run, _: rows[run].converted(name, columns.to_python, self._stage)
        if kind != "whole" or _is_sequence(rows.columns[name], name in self._sequences):
            values = Ragged.of(rows, name, self._stage)
            if group := self._group_of(name, prefix, kind, values):
                return self._sequence(name, field, values, group)
        array = stacked(rows, name, self._stage)
        is_own = array.flags.writeable
        return lambda run, _: array if is_own and run == slice(None) else array[run].copy()

    def _group_of(self, name: str, prefix: str | None, kind: str, values: Ragged) -> str | None:
        """The column whose lengths a column of lists goes by; None if it is to be stacked."""
        integers, told = values.values.dtype.kind in "iu", name in self._collator.pad_values
        uniform = (values.lengths == values.lengths[0]).all()
        if self._masked and name in (MASK, self._masked):
            return self._masked
        if name in self._sequences or (name in SIGNALS and not uniform):
            return name
        if name in (self._stage.per_row or ()):
            return None if uniform else name
        if name == LABELS and integers and "decoder_" in self._prefixes:
            return "decoder_" + IDS
        if name == LABELS and integers and self._stage.seq2seq:
            return name
        if prefix is None:
            tokens = not self._prefixes and kind == "list" and integers and values.values.ndim == 1
            return name if told or tokens or not uniform else None
        field = name.removeprefix(prefix)
        aligned = np.array_equal(values.bounds, self._group(prefix + IDS).ids.bounds)
        if kind == "whole" and not aligned and not told:
            return name
        if told or not uniform or (field in TOKEN_FIELDS and integers and kind == "list"):
            return prefix + IDS
        per_token = integers if field == LABELS else kind == "list" or field in TOKEN_FIELDS
        return prefix + IDS if aligned and per_token else None

    def _sequence(self, name: str, field: str, values: Ragged, group: str) -> _Field:
        collator, integers = self._collator, values.values.dtype.kind in "iu"
        if integers and (field in TOKEN_FIELDS or collator.pad_values.get(name, 0) < 0):
            values = values.signed(self._rows, name, self._stage)
        if group == name:
            signal = not integers or values.values.ndim > 1 or name in SIGNALS
            self._signals += [name] * signal
            # Beside tokens, a number for max_length counts tokens.
            uncut = signal and self._prefixes and name not in collator.limits
            if signal and not uncut and name not in self._sequences and name != self._masked:
                collator.warn_of_uneven_cuts(name)
            whole = uncut or name in (self._stage.per_row or ())
            self._groups[name] = Sequences(values, Shape() if whole else collator.shape(name))
        target = "a target sequence, pass seq2seq=True; if it is " if name == LABELS else ""
        fix = f"If it is {target}not per token, name it in per_row=[...]."
        values.require_like(self._group(group).ids, (name, group), self._rows, self._stage, fix)
        pad = collator.pad_id if integers and not self._prefixes and name != MASK else 0
        if field in LABEL_FIELDS and integers:
            pad = IGNORED
            self._warn_of_lost_labels(values, self._group(group))
        dtype = np.int64 if integers and field in TOKEN_FIELDS else None
        return self._padded(values, group, collator.pad_values.get(name, pad), dtype)

    def _padded(self, values: Ragged, group: str, pad: Any, dtype: Any) -> _Field:
        padder = Padder(values, pad, dtype)
        return lambda _, frames: padder.fill(frames[group])

    def _tokens(self, batch: dict[str, Any], frame: Frame) -> np.ndarray:
        """Where there are tokens. The rows may have come with padding, and a mask for it."""
        mask: np.ndarray = batch[MASK] if MASK in self._rows.columns else frame.mask
        return mask.astype(bool)

    def _finish_labels(self, batch: dict[str, Any], frame: Frame) -> None:
        if self._copies_labels and MASK in self._rows.columns:
            batch[LABELS][batch[MASK] == 0] = IGNORED
        if self._collator.packed and POSITIONS in batch:
            batch[LABELS][batch[POSITIONS] == 0] = IGNORED
        if self._stage.shift_labels:
            batch["shift_labels"] = shifted = np.full_like(batch[LABELS], IGNORED)
            tokens = self._tokens(batch, frame)
            np.copyto(shifted[:, :-1], batch[LABELS][:, 1:], where=tokens[:, :-1])

    def _warn_of_lost_labels(self, labels: Ragged, sequences: Sequences) -> None:
        for row in np.flatnonzero(sequences.kept < labels.lengths):
            if self._collator.warned:
                return
            learnt = labels.values[labels.bounds[row] : labels.bounds[row + 1]] != IGNORED
            kept_first = learnt[::-1] if self._stage.truncation_side == "left" else learnt
            if learnt.any() and not kept_first[: sequences.kept[row]].any():
                self._collator.warned = True
                warnings.warn(
                    f"{self._stage} cuts away every label of {self._rows.where(row)}, "
                    "and perhaps of others. Raise max_length, or cut on the other side.",
                    stacklevel=1,
                )


def _is_sequence(column: Column, told: bool) -> bool:
    """Whether a column holds arrays that have to be padded along their first axis."""
    if not isinstance(column, list) or not all(getattr(value, "ndim", 0) for value in column):
        return False
    alike = len({value.shape[1:] for value in column}) == 1
    return alike and (told or len({len(value) for value in column}) > 1)


def _with_masks_asked_for(rows: Rows, asked: Sequence[str]) -> list[str]:
    """The columns that are sequences, even where all are as long, since a mask is to be made."""
    masks = set(asked) - rows.columns.keys()
    lone = MASK in masks and IDS not in rows.columns
    return [n for n in rows.columns if f"{n}_{MASK}" in masks or (lone and n in SIGNALS)]


def _described_by_mask(rows: Rows, names: list[str], stage: object) -> str | None:
    """In rows without token ids, the column that their `attention_mask` is the mask of."""
    if MASK not in names or kind_of(rows.columns[MASK]) != "list":
        return None
    bounds = Ragged.of(rows, MASK, stage).bounds
    for name in sorted(names, key=lambda name: name not in SIGNALS):
        column = rows.columns[name]
        listed = kind_of(column) in ("list", "vector") or _is_sequence(column, told=True)
        if name != MASK and listed and np.array_equal(Ragged.of(rows, name, stage).bounds, bounds):
            return name
    return None


def _in_its_type(field: _Field, column: Column) -> _Field:
    """Tensors of a type that numpy lacks are collated as float32, and then turned back."""
    if not isinstance(column, list) or not columns.is_foreign(column[0]):
        return field
    from_numpy = sys.modules["torch"].from_numpy
    return lambda run, frames: from_numpy(field(run, frames)).to(column[0].dtype)


def _signed(labels: np.ndarray, name: str, rows: Rows, run: slice, stage: object) -> np.ndarray:
    if labels.dtype == np.uint64:
        Ragged(labels, span(0, len(labels) + 1)).signed(rows[run], name, stage)
    return labels.astype(np.int64, copy=False)


def prefixes_of(rows: Rows) -> list[str]:
    """What comes before `input_ids` in the name of each column of token ids."""
    return [name.removesuffix(IDS) for name in rows.columns if name.endswith(IDS)]


def prefix_of(name: str, prefixes: list[str]) -> str | None:
    """The longest of the prefixes that a column's name begins with."""
    return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)


def _attention_mask(group: str) -> _Field:
    return lambda _, frames: frames[group].mask
