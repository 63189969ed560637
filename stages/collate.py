"""A batch's rows into the arrays that a model takes."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline import columns
from pipeline.columns import Column
from pipeline.context import Context
from pipeline.datatypes import is_list, is_numeric
from pipeline.integers import ceil_div
from pipeline.plan import Plan
from pipeline.rows import Item, Rows, require_columns
from pipeline.stage import Stage, Traits
from stages._padding import Frame
from stages._tokens import IGNORED, Ragged, refuse_null

_IDS, _MASK = "input_ids", "attention_mask"
_TOKEN_FIELDS = (_IDS, _MASK, "token_type_ids", "position_ids", "labels")
_LABELS = ("label", "labels")
_MADE = (
    "labels",
    "shift_labels",
    "position_ids",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)


@dataclasses.dataclass(frozen=True, repr=False)
class Collate(Stage):
    """Cuts, pads and stacks each batch, and adds `attention_mask`.

    By default it gives the token fields with `label` and `labels`, or where there are no token ids
    every numeric column. `columns` names exactly what to give. Each `<prefix>input_ids` is a
    sequence of its own, and with `seq2seq` so is `labels`. The manual describes every option.

    >>> from stages import Batch, FromIterable
    >>> rows = FromIterable(lambda: [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9]}])
    >>> (batch,) = rows | Batch(2) | Collate(max_length=3, causal_labels=True)
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[5, 6, 7], [9, 0, 0]], [[5, 6, 7], [9, -100, -100]])
    """

    max_length: int | None = None
    pad_id: int | None = None
    columns: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    padding: Literal["longest", "max_length", "flatten"] = "longest"
    pad_to_multiple_of: int | None = None
    padding_side: Literal["right", "left"] = "right"
    truncation_side: Literal["right", "left"] = "right"
    pad_values: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)
    causal_labels: bool = False
    shift_labels: bool = False
    seq2seq: bool = False

    def __post_init__(self) -> None:
        self._require_count("max_length", optional=True)
        self._require_count("pad_id", least=-sys.maxsize, optional=True)
        self._require_count("pad_to_multiple_of", optional=True)
        self._require_choice("padding", ("longest", "max_length", "flatten"))
        self._require_choice("padding_side", ("right", "left"))
        self._require_choice("truncation_side", ("right", "left"))
        self._require_names("columns")
        self._settle("pad_values", self.pad_values and dict(self.pad_values))
        if self.padding == "max_length" and not self.max_length:
            raise ValueError("Collate: padding='max_length' needs max_length.")
        if (self.max_length or 0) % (self.pad_to_multiple_of or 1):
            raise ValueError("Collate: max_length must be a multiple of pad_to_multiple_of.")
        if self.seq2seq and (self.causal_labels or self.shift_labels or self.padding == "flatten"):
            raise ValueError(
                "Collate: causal_labels, shift_labels and 'flatten' are not for seq2seq."
            )

    def _traits(self, upstream: Traits) -> Traits:
        if not upstream.batched:
            raise ValueError(f"{self} needs batches. Put Batch or BatchByTokens before Collate.")
        return upstream.but(collated=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        stored = [n for n in self.columns or () if n not in _MADE and not n.endswith(_MASK)]
        upstream.layout.require(self, [*stored, *(self.pad_values or ())])
        pad_id = upstream.layout.pad_id if self.pad_id is None else self.pad_id
        packed = bool(Traits.of(context.upstream).packed)
        plan = Plan(upstream)
        plan.layout = upstream.layout.but(collate=_Collator(self, pad_id or 0, packed))
        return plan


class _Collator:
    def __init__(self, stage: Collate, pad_id: int, packed: bool) -> None:
        self._stage, self._pad_id, self._packed = stage, pad_id, packed
        self._pad_values = stage.pad_values or {}
        self._warned = False

    def __call__(self, rows: Rows, valid: Any) -> Item:
        stage, rows = self._stage, rows.holding(rows.present())
        prefixes = [name.removesuffix(_IDS) for name in rows.columns if name.endswith(_IDS)]
        if not prefixes and (
            stage.causal_labels or stage.shift_labels or stage.padding == "flatten"
        ):
            require_columns(stage, [_IDS], rows.columns)
        frames = {prefix: self._frame(Ragged.of(rows, prefix + _IDS, stage)) for prefix in prefixes}
        batch: dict[str, Any] = {}
        for name in self._inputs(rows, prefixes):
            prefix = max((p for p in prefixes if name.startswith(p)), key=len, default=None)
            batch[name] = self._column(rows, name, prefix, frames)
            if name.endswith(_IDS) and not self._packed and stage.padding != "flatten":
                batch.setdefault(f"{prefix}{_MASK}", frames[prefix or ""].mask.astype(np.int64))
        if "" in frames and _IDS in batch:
            self._add_labels(batch, frames[""])
        for name in (*_LABELS, "shift_labels"):
            if isinstance(batch.get(name), np.ndarray) and batch[name].dtype.kind in "iu":
                batch[name] = batch[name].astype(np.int64, copy=False)
                batch[name][~valid] = IGNORED
        if stage.padding == "flatten":
            require_columns(stage, [_IDS], batch)
            batch = _flattened(batch, frames[""].mask)
        if stage.columns is not None:
            require_columns(stage, stage.columns, {**rows.columns, **batch})
            batch = {name: batch[name] for name in stage.columns}
        if not batch:
            raise ValueError(
                f"{stage} finds no token ids or numbers among {list(rows.columns)}. "
                "Add Tokenize before it, or name what to give in columns=[...]."
            )
        return Item(batch, rows.index.copy(), valid)

    def _inputs(self, rows: Rows, prefixes: list[str]) -> list[str]:
        """The columns to convert. The ids are always among them, since other fields derive from them."""
        if self._stage.columns is not None:
            wanted = {*self._stage.columns, *(prefix + _IDS for prefix in prefixes), "position_ids"}
            wanted |= {"labels"} if "shift_labels" in wanted else set()
        elif prefixes:
            fields = (prefix + field for prefix in prefixes for field in _TOKEN_FIELDS)
            wanted = {*fields, *_LABELS, *self._pad_values}
        else:
            return [name for name, column in rows.columns.items() if _is_numeric(column)]
        return [name for name in rows.columns if name in wanted]

    def _column(self, rows: Rows, name: str, prefix: str | None, frames: dict[str, Frame]) -> Any:
        stage, column = self._stage, rows.columns[name]
        field = name.removeprefix(prefix or "")
        if field == _IDS:
            frame = frames[prefix or ""]
            if frame.ids.values.ndim > 1 or frame.ids.values.dtype.kind not in "iu":
                raise TypeError(f"{stage} needs one flat list of integers per row in {name!r}.")
            return frame.fill(frame.ids, self._pad_values.get(name, self._pad_id), np.int64)
        if not _is_numeric(column) and not (field in _TOKEN_FIELDS and _is_blank(column)):
            return columns.to_python(column)
        layout = _layout(column)
        if layout == "single" and (field in _LABELS or field not in _TOKEN_FIELDS):
            return _stacked(rows, name, stage)
        values = Ragged.of(rows, name, stage)
        integers = values.values.dtype.kind in "iu"
        pad = self._pad_values.get(name, IGNORED if field in _LABELS and integers else 0)
        known = field in _TOKEN_FIELDS and (field != "labels" or (integers and layout == "list"))
        dtype = np.int64 if integers and field in _TOKEN_FIELDS else None
        uniform = (values.lengths == values.lengths[0]).all()
        if name == "labels" and (stage.seq2seq or "decoder_" in frames) and integers:
            prefix = "decoder_" if "decoder_" in frames else None
        elif prefix is not None and not known and name not in self._pad_values:
            aligned = np.array_equal(values.bounds, frames[prefix].ids.bounds)
            if uniform and (not aligned or (layout == "fixed" and field != "labels")):
                return _stacked(rows, name, stage)
        elif prefix is None and name not in self._pad_values:
            if uniform and (frames or layout != "list" or not integers or values.values.ndim > 1):
                return _stacked(rows, name, stage)
            pad = pad or (self._pad_id if integers else 0)
        frame = self._frame(values) if prefix is None else frames[prefix]
        fix = (
            "For a target sequence, pass seq2seq=True."
            if name == "labels"
            else "They must be equal."
        )
        values.require_like(frame.ids, (name, f"{prefix}{_IDS}"), rows, stage, fix)
        padded = frame.fill(values, pad, dtype)
        if field == "labels" and integers:
            self._warn_of_lost_labels(rows, values, padded, frame)
        return padded

    def _frame(self, ids: Ragged) -> Frame:
        stage, multiple = self._stage, self._stage.pad_to_multiple_of or 1
        width = limit = stage.max_length or sys.maxsize
        if stage.padding != "max_length":
            width = min(ceil_div(int(ids.lengths.max()), multiple) * multiple, limit)
        return Frame(
            ids,
            stage.max_length,
            width,
            stage.padding_side == "left",
            stage.truncation_side == "left",
        )

    def _add_labels(self, batch: dict[str, Any], frame: Frame) -> None:
        stage = self._stage
        if (stage.causal_labels or stage.shift_labels) and "labels" not in batch:
            batch["labels"] = frame.fill(frame.ids, IGNORED, np.int64)
        if np.shape(batch.get("labels")) != frame.mask.shape:
            return
        if self._packed and "position_ids" in batch:
            batch["labels"][batch["position_ids"] == 0] = IGNORED
        if stage.shift_labels:
            batch["shift_labels"] = shifted = np.full_like(batch["labels"], IGNORED)
            np.copyto(shifted[:, :-1], batch["labels"][:, 1:], where=frame.mask[:, :-1])

    def _warn_of_lost_labels(
        self, rows: Rows, labels: Ragged, padded: np.ndarray, frame: Frame
    ) -> None:
        for row in () if self._warned else frame.cut_rows:
            before = labels.values[labels.bounds[row] : labels.bounds[row + 1]]
            if (padded[row] == IGNORED).all() and (before != IGNORED).any():
                self._warned = True
                warnings.warn(
                    f"{self._stage} cuts away every label of source row {rows.index[row]}, and "
                    "perhaps of others. Raise max_length, or cut on the other side.",
                    stacklevel=1,
                )
                return


def _flattened(batch: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """All tokens in one row, with the boundaries that variable-length attention takes."""
    positions = np.cumsum(mask, axis=1) - 1
    firsts = (positions == 0) | (batch.get("position_ids", positions) == 0)
    batch = {name: values for name, values in batch.items() if name != _MASK}
    flat = {
        name: values[mask][None]
        if np.shape(values)[:2] == mask.shape
        else values
        if isinstance(values, np.ndarray)
        else values
        for name, values in batch.items()
    }
    bounds = np.append(np.flatnonzero(firsts[mask]), mask.sum()).astype(np.int32)
    lengths = np.diff(bounds)
    flat["position_ids"] = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths))[None]
    if np.shape(flat.get("labels")) == flat[_IDS].shape:
        flat["labels"][0, bounds[:-1]] = IGNORED
    longest = int(lengths.max(initial=0))
    return flat | {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _example(column: list[Any]) -> Any:
    return next((value for value in column if value is not None and not _is_empty(value)), None)


def _is_empty(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not value


def _is_blank(column: Column) -> bool:
    """Whether there is no value to tell the type by."""
    return (
        _example(column) is None if isinstance(column, list) else column.null_count == len(column)
    )


def _is_numeric(column: Column) -> bool:
    if not isinstance(column, list):
        return is_numeric(column.type)
    value = _example(column)
    if isinstance(value, (list, tuple)):
        return _is_numeric(list(value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (int, float)) or columns.is_tensor(value)


def _layout(column: Column) -> Literal["single", "fixed", "list"]:
    """Whether a row holds something to stack as it is, a vector of a fixed size, or a list."""
    if not isinstance(column, list):
        if isinstance(column.type, pa.FixedSizeListType):
            return "fixed"
        return "list" if is_list(column.type) else "single"
    if any(isinstance(value, (list, tuple)) for value in column):
        return "list"
    value = _example(column)
    if getattr(value, "ndim", 0) != 1 or _is_bfloat(value):
        return "single"
    return "list"


def _is_bfloat(value: Any) -> bool:
    return columns.is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16


def _stacked(rows: Rows, name: str, stage: Collate) -> Any:
    column = rows.columns[name]
    if isinstance(column, list):
        refuse_null(
            pa.array([None if value is None else 0 for value in column], pa.int8()),
            rows.index,
            name,
            stage,
        )
        if _is_bfloat(column[0]):  # which numpy cannot hold
            return sys.modules["torch"].stack(column)
    else:
        refuse_null(column, rows.index, name, stage)
    stacked = columns.to_numpy(column)
    if stacked.dtype == object:
        shapes = [np.asarray(value, dtype=object).shape for value in columns.to_python(column)]
        row = next((row for row, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise ValueError(
            f"{stage} cannot stack column {name!r}: it has shape {shapes[row]} in source row "
            f"{rows.index[row]} and {shapes[0]} in source row {rows.index[0]}, or holds a null."
        )
    return stacked
