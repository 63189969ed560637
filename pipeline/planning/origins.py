"""Which source rows some rows of a plan come from."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.util.integers import Ints, span

Tally = collections.Counter[tuple[str | None, str]]
"""For each source's name, the `"rows"` that were begun and the `"tokens"` in packs."""


class SourceRow(NamedTuple):
    """One row, as `Origins` names it."""

    source: str | None
    index: int  # type: ignore[assignment]


class Origins(NamedTuple):
    """A line for each row that was asked about, or for each piece of a pack."""

    at: Ints  # which of those rows the line belongs to
    source: np.ndarray  # the arrays without a type hold Python objects, and None
    index: Ints  # type: ignore[assignment]
    file: np.ndarray
    row: Ints
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, index: Ints, files: Sequence[str | None], rows: Ints) -> Origins:
        """Rows of a source."""
        nothing = np.full(len(index), None)
        return cls(
            span(0, len(index)), nothing, index, np.array(files, object), rows, nothing, nothing
        )

    @classmethod
    def merge(cls, parts: Sequence[Origins], places: Sequence[Ints]) -> Origins:
        """The origins of several groups of rows, each of which stands at some places."""
        moved = [part._replace(at=at[part.at]) for part, at in zip(parts, places, strict=True)]
        fields = [np.concatenate(field) for field in zip(*moved, strict=True)]
        order = np.argsort(fields[0], kind="stable")
        return cls(*(field[order] for field in fields))
