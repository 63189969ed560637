"""Windows of neighbouring rows, as a time series or a robot's episodes need them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import Stage

_IS_WHOLE = "has all its neighbours"


@dataclasses.dataclass(frozen=True, repr=False)
class Neighbours(Stage):
    """Replaces columns by their values in the rows around each row. It follows a source.

    Args:
        offsets: For each column, the rows to take it from: 0 is the row itself, and -1 the one
            before it. They reach across row groups and files.
        within: A column, such as an episode's number. A window stays in the run of rows that have
            the same value in it.
        edge: Where a window reaches past its run, `"pad"` repeats the last row there, and a column
            `<column>_is_pad` says where. `"drop"` leaves such a row out.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(3)))
    >>> [(row["x"], row["x_is_pad"]) for row in rows | Neighbours({"x": [0, 1]})]
    [([0, 1], [False, False]), ([1, 2], [False, False]), ([2, 2], [False, True])]
    """

    offsets: Mapping[str, Iterable[int]] = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    within: str | None = None
    edge: Literal["pad", "drop"] = "pad"

    thread_safe = True

    def __post_init__(self) -> None:
        try:
            offsets = {
                name: tuple(map(operator.index, each)) for name, each in self.offsets.items()
            }
        except (AttributeError, TypeError):
            offsets = {}
        if not offsets or not all(offsets.values()):
            raise TypeError(
                "Neighbours takes integers by column, as in {'action': range(16)}, not "
                f"{self.offsets!r}."
            )
        if self.edge not in ("pad", "drop"):
            raise ValueError(f"Neighbours: edge must be 'pad' or 'drop', not {self.edge!r}.")
        object.__setattr__(self, "offsets", offsets)

    @property
    def reach(self) -> tuple[int, int]:
        """How many rows before and after a row it needs."""
        every = [0, *(offset for each in self.offsets.values() for offset in each)]
        return -min(every), max(every)

    @property
    def keeps(self) -> str | None:
        """The column that says which rows stay."""
        return _IS_WHOLE if self.edge == "drop" else None

    @property
    def columns_read(self) -> list[str]:
        """The columns with windows, and the one that bounds them."""
        return list(dict.fromkeys(filter(None, [*self.offsets, self.within])))

    @property
    def columns_written(self) -> list[str]:
        """The windows, and what says where they are padded."""
        marks = [self.keeps] if self.keeps else [f"{name}_is_pad" for name in self.offsets]
        return [*self.offsets, *marks]

    def slide(self, rows: pa.RecordBatch, own: range) -> pa.RecordBatch:
        """Each window is clipped to its row's run."""
        places = np.asarray(own)[:, None]
        edges = self._edges_of_runs(rows)
        run = np.searchsorted(edges, places, side="right")
        made: dict[str, Any] = {}
        is_whole = np.ones(len(own), bool)
        for name, offsets in self.offsets.items():
            wanted = places + np.array(offsets)
            taken = np.clip(wanted, edges[run - 1], edges[run] - 1)
            made[name] = _lists(rows[name].take(taken.ravel()), len(own))
            is_whole &= (taken == wanted).all(axis=1)
            if not self.keeps:
                made[f"{name}_is_pad"] = _lists(pa.array((taken != wanted).ravel()), len(own))
        return pa.record_batch(made | ({self.keeps: is_whole} if self.keeps else {}))

    def _edges_of_runs(self, rows: pa.RecordBatch) -> np.ndarray:
        """The place at which each run begins, and then the end."""
        if self.within is None:
            return np.array([0, rows.num_rows])
        codes = pc.dictionary_encode(rows[self.within], null_encoding="encode").indices
        changes = np.flatnonzero(np.diff(codes.fill_null(-1).to_numpy())) + 1
        return np.concatenate([[0], changes, [rows.num_rows]])


def _lists(values: pa.Array, count: int) -> pa.Array:
    """So many equally long lists. Their type says so, and `Collate` then only stacks them."""
    return pa.FixedSizeListArray.from_arrays(values, len(values) // count)
