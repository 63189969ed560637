"""Deciding how each column of some rows is cut, padded or stacked, and doing it for each batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data import columns
from pipeline.data.columns import Column
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK, POSITIONS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Item, Rows, require_columns
from pipeline.data.stacking import kind_of, stacked
from pipeline.stage.failures import Failure
from pipeline.util.integers import offsets, span
from pipeline.util.memo import lazy
from stages.collate.documents import document_fields
from stages.collate.names import (
    LABEL_FIELDS,
    OTHER_TOKEN_FIELDS,
    SIGNALS,
    TOKEN_FIELDS,
    is_labels,
    is_picture,
    prefix_of,
    prefixes_of,
)
from stages.collate.padding import Frame, Padder, Sequences, Shape, flattened

if TYPE_CHECKING:
    from stages.collate.collator import Collator

_Field = Callable[[slice, dict[str, Frame]], Any]


class Converter:
    """Made once for some columns of some rows, and then called for each batch of them.

    `around` are those rows and their neighbours, which may tell what one batch cannot.
    """

    def __init__(self, collator: Collator, rows: Rows, names: list[str], around: Rows) -> None:
        self._collator, self._rows, self._around = collator, rows, around
        stage = self._stage = collator.stage
        self._prefixes = prefixes_of(rows)
        causal = stage.causal_labels or stage.shift_labels
        if causal or stage.padding == "flatten":
            require_columns(stage, [IDS], rows.columns)
        self._groups: dict[str, Sequences] = {}
        self._fields: dict[str, _Field] = {}
        self._own_lengths: list[str] = []  # the sequences that are neither tokens nor labels
        self._unlabelled = np.zeros(len(rows), bool)  # the rows that have nothing left to learn
        self._names = names
        self._sequences = {*collator.limits, *_with_masks_asked_for(rows, stage.columns or ())}
        self._masked = None if self._prefixes else _described_by_mask(rows, names, stage)
        for name in sorted(names, key=lambda name: name != self._masked):
            self._fields[name] = _in_its_type(self._field(name), rows.columns[name])
            mask = name.removesuffix(IDS) + MASK
            if name.endswith(IDS) and not collator.packed and mask in (stage.columns or [mask]):
                self._fields.setdefault(mask, _attention_mask(name))
        if self._masked:
            self._fields = {name: self._fields[name] for name in names}
        self._add_masks()
        self._copies_labels = causal and LABELS not in self._fields
        if self._copies_labels:
            self._fields[LABELS] = self._padded(self._group(IDS).ids, IDS, IGNORED, np.int64)
        labels = {prefix + name for prefix in ("", *self._prefixes) for name in LABEL_FIELDS}
        self._labels = labels & self._fields.keys()
        self._has_unlabelled = bool(self._unlabelled.any())
        self._lacks_pad_id = self._classifies() and collator.pad_id is None
        if not self._fields:
            raise ValueError(
                f"{stage} finds no token ids or numbers among {list(rows.columns)}. "
                "Add Tokenize before it, or name what to give in columns=[...]."
            )

    def __call__(self, run: slice, valid: Any) -> Item:
        stage = self._stage
        frames = {name: group.frame(run) for name, group in self._groups.items()}
        if self._lacks_pad_id and not frames[IDS].is_full:
            raise ValueError(
                f"{stage} needs pad_id, since a classifier finds a row's last token by it. Pass "
                "the model's pad_token_id."
            )
        batch = {name: field(run, frames) for name, field in self._fields.items()}
        failures = self._mark_unlabelled(run, valid) if self._has_unlabelled else None
        for name in self._labels:
            if isinstance(batch[name], np.ndarray) and batch[name].dtype.kind in "iu":
                batch[name] = _signed(batch[name], name, self._rows, run, stage)
                batch[name][~valid] = IGNORED
        if self._labels and IDS in batch and np.shape(batch.get(LABELS, ())) == batch[IDS].shape:
            self._finish_labels(batch, frames[IDS])
        is_flat = stage.padding == "flatten"
        if is_flat:
            tokens = self._tokens(batch, frames[IDS])
            batch = flattened(batch, tokens, stage.pad_to_multiple_of or 1, self._pad_of)
        if (is_flat or self._collator.packed) and np.ndim(batch.get(POSITIONS, 0)) == 2:
            batch |= document_fields(batch[POSITIONS], with_bounds=not self._has_pictures)
        if stage.columns is not None:
            require_columns(stage, stage.columns, {**self._rows.columns, **batch})
            batch = {name: batch[name] for name in stage.columns}
        item = Item(batch, self._rows.index[run].copy(), valid)
        if is_flat:
            item._row_tokens = tokens.sum(axis=1).tolist()
        if failures:
            item._errors = failures
        return item

    @lazy
    def _has_pictures(self) -> bool:
        """Some models would hand the text's bounds on to their vision tower."""
        return self._collator.has_pictures or any(n.startswith("pixel_") for n in self._fields)

    def _classifies(self) -> bool:
        """Whether each row of token ids has one label, and the ids are to be padded by default."""
        if IDS not in self._fields or IDS in self._collator.pad_values:
            return False
        if (
            self._stage.padding == "flatten"
            or self._stage.causal_labels
            or self._stage.shift_labels
        ):
            return False
        kinds = {n: kind_of(self._rows.columns[n]) for n in LABEL_FIELDS if n in self._names}
        return "whole" in kinds.values() or not kinds.keys().isdisjoint(self._stage.per_row or ())

    def _mark_unlabelled(self, run: slice, valid: Any) -> list[Failure | None] | None:
        """Make filler of the real rows that have no label. Returns a report for each real row."""
        lost = self._unlabelled[run] & valid
        if not lost.any():
            return None
        rows, failures = self._rows[run], list[Failure | None]()
        for at in np.flatnonzero(valid).tolist():
            message = (
                f"{self._stage} finds no label left in {rows.where(at)}: it has no answer, or that "
                "is cut away. Raise max_length, or drop such rows with Filter."
            )
            row = rows.file(at), int(rows.index[at])
            failures.append(Failure(row, message) if lost[at] else None)
        valid[lost] = False
        return failures

    def _pad_of(self, name: str) -> Any:
        """What a per-token field of a flattened batch is padded with."""
        usual = IGNORED if name.endswith(LABELS) else (self._collator.pad_id or 0) * (name == IDS)
        return self._collator.pad_values.get(name, usual)

    def _add_masks(self) -> None:
        """The main sequence's mask is `attention_mask`. Others have `<column>_attention_mask`."""
        stated, names = self._stage.columns, self._own_lengths
        signals = [name for name in names if self._is_signal(name, self._groups[name].ids)]
        has_main = not self._prefixes and MASK not in self._rows.columns
        main = (signals or names) if has_main else []
        for name in names:
            mask = f"{name}_{MASK}"
            if main == [name] and "." not in name and mask not in (stated or ()):
                mask = MASK
            if stated is None or mask in stated:
                self._fields.setdefault(mask, _attention_mask(name))
            elif np.ptp(self._groups[name].kept) and not self._has_own_pad(name, signals):
                raise ValueError(
                    f"{self._stage} would pad {name!r} without a mask. Name {mask!r} in columns "
                    f"too, or state what to pad with in pad_values={{{name!r}: ...}}."
                )

    def _has_own_pad(self, name: str, signals: list[str]) -> bool:
        by_id = self._stage.pad_id is not None and name not in signals
        return by_id or name in self._collator.pad_values

    @staticmethod
    def _is_signal(name: str, values: Ragged) -> bool:
        """Whether a column holds measurements, such as a waveform, and not ids."""
        return values.values.dtype.kind not in "iu" or values.values.ndim > 1 or name in SIGNALS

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
            pad = collator.pad_values.get(name, collator.pad_id or 0)
            return self._padded(self._group(name).ids, name, pad, np.int64)
        prefix, kind = prefix_of(name, self._prefixes), kind_of(rows.columns[name])
        field = name.removeprefix(prefix or "")
        known = field in (*TOKEN_FIELDS, *LABEL_FIELDS) or name in collator.pad_values
        if kind == "blank" and collator.is_numeric(name) and _is_all_null(rows.columns[name]):
            return lambda run, _: np.full(len(rows[run]), np.nan)
        if kind == "blank" and (known or collator.is_numeric(name)):
            kind = "list"
        if kind in ("other", "blank"):
            return lambda run, _: rows[run].converted(name, columns.to_python, self._stage)
        told = name in self._sequences or name in collator.pad_values
        if kind != "whole" or _may_be_padded(name, rows.columns[name], told):
            values = Ragged.of(rows, name, self._stage)
            is_whole = not told and is_picture(name, values.values.shape[1:])
            if not is_whole and (group := self._group_of(name, prefix, kind, values)):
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
        if name in self._sequences or (name in SIGNALS and kind != "vector"):
            return name
        if name == LABELS and integers and name not in (self._stage.per_row or ()):
            if "decoder_" in self._prefixes:
                return "decoder_" + IDS
            if self._stage.seq2seq:
                return name
        if prefix is None or name in (self._stage.per_row or ()):
            is_vector = kind == "vector" or (is_labels(name) and not integers and uniform)
            return None if is_vector and not told else name
        field, ids = name.removeprefix(prefix), prefix + IDS
        is_token_field = (field in TOKEN_FIELDS and integers) or field in OTHER_TOKEN_FIELDS
        if told or (is_token_field and kind == "list"):
            return ids
        if kind == "vector" and field not in TOKEN_FIELDS:
            return None
        if self._goes_with(name, values, ids, is_token_field):
            return ids
        if kind == "whole":
            return name
        return None if uniform else ids  # which is refused, with advice

    def _goes_with(self, name: str, values: Ragged, ids: str, is_likely: bool = False) -> bool:
        """Whether a column has a value for each of another's. It has in all rows, or in none.

        Lists that are all as long as the other's may be so by chance. If it matters, and no other
        rows have told, that is refused.
        """
        known, theirs = self._collator.per_token, Ragged.of(self._rows, ids, self._stage)
        verdict = _is_aligned(values, theirs)
        if verdict is None and name not in known:
            with contextlib.suppress(TypeError, ValueError):  # other batches are judged in turn
                verdict = _is_aligned(*(Ragged.of(self._around, n, None) for n in (name, ids)))
        if verdict is not None or name in known:
            return known.setdefault(name, bool(verdict))
        width = Sequences(theirs, self._collator.shape(ids)).frame(slice(None)).width
        if width == values.lengths[0] or is_likely or self._collator.packed:
            return True
        fix = f"pad_values={{{name!r}: 0}}" if self._prefixes else "max_length={...} with the other"
        raise ValueError(
            f"{self._stage} cannot tell whether to cut and pad {name!r} along with {ids!r}, which "
            f"is as long in {self._rows.where(0)}. If so, name it in {fix}, and else in "
            "per_row=[...]."
        )

    def _shape_of(self, name: str, values: Ragged) -> Shape:
        """How to cut and pad a sequence that has a length of its own."""
        collator = self._collator
        if name in (self._stage.per_row or ()):
            return Shape()
        if name in collator.limits or (name == LABELS and self._stage.seq2seq):
            return collator.shape(name)
        if self._prefixes:  # beside tokens, a number for max_length counts tokens
            return Shape()
        if name in (*SIGNALS, self._masked) or not self._is_signal(name, values):
            return collator.shape(name)
        # Beside a list of ids, floats may be one for each id, or else a vector such as an
        # embedding.
        ids = next(filter(self._is_list_of_ids, self._names), None)
        is_apart = ids is not None and not self._goes_with(name, values, ids)
        return Shape() if is_apart else collator.shape(name)

    def _is_list_of_ids(self, name: str) -> bool:
        if kind_of(self._rows.columns[name]) != "list" or is_labels(name):
            return False
        return not self._is_signal(name, Ragged.of(self._rows, name, self._stage))

    def _sequence(self, name: str, field: str, values: Ragged, group: str) -> _Field:
        collator, integers = self._collator, values.values.dtype.kind in "iu"
        if integers and (
            field in TOKEN_FIELDS or is_labels(name) or collator.pad_values.get(name, 0) < 0
        ):
            values = values.signed(self._rows, name, self._stage)
        if group == name:
            self._groups[name] = Sequences(values, self._shape_of(name, values))
            if not (is_labels(name) or name.endswith("mask") or name == self._masked):
                self._own_lengths.append(name)
        target = "a target sequence, pass seq2seq=True; if it is " if name == LABELS else ""
        fix = f"If it is {target}not per token, name it in per_row=[...]."
        values.require_like(self._group(group).ids, (name, group), self._rows, self._stage, fix)
        are_ids = integers and not self._prefixes and not name.endswith("mask")
        pad = (collator.pad_id or 0) if are_ids else 0
        if is_labels(name) and integers:
            pad = IGNORED
            self._note_unlabelled(values, self._group(group))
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

    def _note_unlabelled(self, labels: Ragged, sequences: Sequences) -> None:
        """Note the rows whose labels are all cut away, and conversations that have no answer."""
        needs_one = self._collator.labelled and not self._collator.packed
        if labels.values.ndim > 1 or not (needs_one or (sequences.kept < labels.lengths).any()):
            return
        before, (starts, stops) = offsets(labels.values != IGNORED), sequences.own_tokens()
        had_one = np.diff(before[labels.bounds]) > 0
        self._unlabelled |= (before[stops] == before[starts]) & (had_one | needs_one)


def _is_aligned(values: Ragged, other: Ragged) -> bool | None:
    """Whether two columns' lists are as long in each row. None if that may be by chance."""
    if not np.array_equal(values.bounds, other.bounds):
        return False
    return True if np.ptp(values.lengths) else None


def _is_all_null(column: Column) -> bool:
    return all(value is None for value in columns.to_python(column))


def _may_be_padded(name: str, column: Column, told: bool) -> bool:
    """Whether a column holds arrays that differ at most in their first axis, and no pictures."""
    if not isinstance(column, list) or not all(getattr(value, "ndim", 0) for value in column):
        return False
    shapes = {tuple(value.shape[1:]) for value in column}
    return len(shapes) == 1 and (told or not is_picture(name, *shapes))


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
        listed = kind_of(column) in ("list", "vector") or _may_be_padded(name, column, told=True)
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


def _attention_mask(group: str) -> _Field:
    return lambda _, frames: frames[group].mask
