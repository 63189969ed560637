"""Collecting one step's results from all ranks, without the filler."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data.columns import is_tensor
from pipeline.data.rows import Item
from pipeline.util.distributed import Team, named_group


def gather(batch: Item, values: Any, group: Any = None, *, pad_value: float = -100) -> Any:
    """The real rows of `values` from all ranks, in rank order. Every rank must call it.

    `values` is a tensor, array or list with an entry per row of the batch, or dicts, tuples and
    lists of those. Where the ranks' widths differ, the narrower are padded with `pad_value` (with
    0 if the type is unsigned). `group` is by default that of the recipe's `SplitByNode`.

    >>> batch = Item({}, index=np.array([7, 7]), valid=np.array([True, False]))
    >>> gather(batch, {"id": ["a", "a"], "index": batch.index})
    {'id': ['a'], 'index': array([7])}
    """
    if getattr(batch, "valid", None) is None:
        raise TypeError(
            "gather needs the batch as Evenfeed yielded it, with its `valid` attribute. "
            "A dict rebuilt from it has none: move a batch with batch.to(device)."
        )
    group = named_group(getattr(batch, "_group", None)) if group is None else group
    sent = Item({"values": values}, valid=batch.valid).apply(
        lambda t: t.detach().to("cpu", copy=True)
    )
    valid, parts = zip(*Team.of(group).share((sent.valid, sent["values"])), strict=True)
    return _join(values, parts, [np.atleast_1d(np.asarray(mask)) for mask in valid], pad_value)


def _join(own: Any, parts: Sequence[Any], valid: list[np.ndarray], pad_value: float) -> Any:
    if own is None:
        return None
    if isinstance(own, Mapping):
        return {
            key: _join(own[key], [part[key] for part in parts], valid, pad_value) for key in own
        }
    counts = [len(mask) for mask in valid]
    lengths = [len(part) if _has_rows(part) else None for part in parts]
    nested = isinstance(own, (list, tuple)) and all(v is None or _has_rows(v) for v in own)
    if nested and (isinstance(own, tuple) or lengths != counts):
        joined = [
            _join(mine, theirs, valid, pad_value) for mine, *theirs in zip(own, *parts, strict=True)
        ]
        return type(own)(*joined) if hasattr(own, "_fields") else type(own)(joined)
    if lengths != counts:
        raise ValueError(
            f"gather needs an entry per row. The ranks' batches have {counts} rows, and their "
            f"{type(own).__name__} values have {lengths} entries. For a loss, use reduction='none'."
        )
    if isinstance(own, (list, tuple)):
        return [
            part[row]
            for part, mask in zip(parts, valid, strict=True)
            for row in np.flatnonzero(mask)
        ]
    real = [part[np.flatnonzero(mask)] for part, mask in zip(parts, valid, strict=True)]
    return _stack(real, pad_value).to(own.device) if is_tensor(own) else _stack(real, pad_value)


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple, Mapping)) or getattr(value, "ndim", 0) > 0


def _stack(parts: list[Any], pad_value: float) -> Any:
    library = sys.modules["torch"] if is_tensor(parts[0]) else np
    shapes = np.array([part.shape for part in parts])
    if (shapes[:, 1:] == shapes[0, 1:]).all():
        return library.concatenate(parts)
    dtype = parts[0].dtype
    signed = dtype.kind in "if" if library is np else dtype.is_signed
    shape = (int(shapes[:, 0].sum()), *shapes[:, 1:].max(axis=0).tolist())
    joined, row = library.full(shape, pad_value if signed else 0, dtype=dtype), 0
    for part in parts:
        joined[(slice(row, row + len(part)), *map(slice, part.shape[1:]))] = part
        row += len(part)
    return joined
