"""Media fields, such as `pixel_values`: arrays that belong to some of a row's tokens.

They have no entry for each row. Those of a pack or a batch are its rows' own, joined along the
first axis in the order of the tokens. A row without any has None.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Deferred
from pipeline.data.fields import IDS
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows
from pipeline.util.integers import Ints, offsets


class Media(NamedTuple):
    """What the rows of a stream have besides text."""

    fields: tuple[str, ...]
    token_fields: tuple[str, ...]  # those with a number for each token, which is 0 for text
    token_ids: tuple[int, ...]  # the tokens that a model replaces with its view of the media

    @classmethod
    def of_all(cls, each: Iterable[Media | None]) -> Media | None:
        """What the rows of several streams have."""
        parts = zip(*filter(None, each), strict=True)
        names = [tuple(dict.fromkeys(sum(part, ()))) for part in parts]
        return cls(*names) if names else None

    def apart(self, rows: Rows, stage: object) -> tuple[Rows, dict[str, list[Any]]]:
        """The rows without their media fields, and those. Rows of text get the `token_fields`."""
        blank = [None] * len(rows)
        own = {name: rows.columns.get(name, blank) for name in self.fields}
        own = {n: c if isinstance(c, list) else columns.to_python(c) for n, c in own.items()}
        fields = dict(rows.without(self.fields).columns)
        for name in self.token_fields:
            if isinstance(column := fields.get(name, blank), list):
                lengths = Ragged.of(rows, IDS, stage).lengths.tolist()
                pairs = zip(column, lengths, strict=True)
                fields[name] = [[0] * n if v is None or v is ABSENT else v for v, n in pairs]
        return rows.holding(fields), own

    def kept_by(
        self, rows: Rows, which: Ints, starts: Ints, lengths: Ints, stage: object, fix: str
    ) -> np.ndarray:
        """For a run of tokens in each of some rows, whether the row's media go with it.

        Raises if it has only some of the row's media tokens.
        """
        ids = Ragged.of(rows, IDS, stage)
        before, firsts = offsets(np.isin(ids.values, self.token_ids)), ids.bounds[which] + starts
        inside = before[firsts + lengths] - before[firsts]
        whole = np.diff(before[ids.bounds])[which]
        for row in which[(inside > 0) & (inside < whole)][:1]:
            raise ValueError(
                f"{stage} would cut through the images of {rows.where(row)}, which has "
                f"{ids.lengths[row]:,} tokens. {fix}, give the processor a smaller size, or filter "
                "such rows out."
            )
        return np.asarray(inside == whole)


class Joined(Deferred):
    """The values that several rows have for one media field."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self.nbytes = sum(getattr(value, "nbytes", 0) for value in values)

    @classmethod
    def of(cls, values: Iterable[Any]) -> Joined | None:
        """None if none of the rows has any."""
        present = [value for value in values if value is not None and value is not ABSENT]
        return cls(present) if present else None

    def array(self, is_last_use: bool = False) -> np.ndarray:
        """Other axes, such as that of an image's tiles, are padded with 0, as processors do."""
        arrays = [
            v.array(is_last_use) if isinstance(v, Deferred) else np.asarray(columns.as_array(v))
            for v in self._values
        ]
        shapes = np.array([array.shape for array in arrays])
        if (shapes[:, 1:] == shapes[0, 1:]).all():
            return np.concatenate(arrays)
        joined = np.zeros((shapes[:, 0].sum(), *shapes[:, 1:].max(axis=0)), arrays[0].dtype)
        for first, array in zip(offsets(shapes[:, 0]).tolist(), arrays, strict=False):
            joined[(slice(first, first + len(array)), *map(slice, array.shape[1:]))] = array
        return joined
