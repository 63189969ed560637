"""Errors in a user's function: saying where they happened, and going on without the row."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.rows import ERROR, Rows
from pipeline.planning.context import Context
from pipeline.planning.counted import Kept
from pipeline.planning.facts import CensusPlan
from pipeline.planning.plan import Plan
from pipeline.stage.options import brief
from pipeline.util.integers import Ints

MOST_FAILURES = 100
"""So many rows that fail one after another end a run: then the fault is not in the rows."""


class blame:
    """Adds the stage and the source rows to an error in a user's function."""

    def __init__(self, stage: object, index: Ints) -> None:
        self.stage, self.index = stage, index

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            rows = self.index.tolist()
            where = f"row {rows[0]}" if len(rows) == 1 else f"rows {brief(rows)}"
            error.add_note(f"Raised in {self.stage}, on source {where}.")


class Failures:
    """Warns of each row that has failed, and raises when too many in a row have."""

    def __init__(self, fate: str) -> None:
        self._fate, self.in_a_row = fate, 0

    def report(self, errors: Iterable[str | None]) -> None:
        """Take note of the next rows, each with its error or None."""
        for error in errors:
            self.in_a_row = self.in_a_row + 1 if error else 0
            if self.in_a_row >= MOST_FAILURES:
                raise RuntimeError(f"{MOST_FAILURES} rows in a row have failed. The last: {error}")
            if error:
                warnings.warn(f"{error} The row {self._fate}.", stacklevel=1)


def without_failures(upstream: Plan, failing: Any, stage: Any, context: Context) -> Plan:
    """The upstream's rows that have not failed. It has a census of its own, for `stage`."""
    if stage._upstream_traits(context).uncountable:
        raise ValueError(f"{stage} cannot drop the packs that {failing} fails on. Map before Pack.")
    own = context.but(path=(*context.path, "good rows"))
    measure = partial(_are_good, upstream.layout.source_rows)
    return Kept(CensusPlan(upstream, stage, own, measure, None, "good rows"), own, "failed")


def _are_good(source_rows: int, rows: Rows) -> pa.Array:
    failed = rows.failed()
    if failed.all() and len(rows) >= source_rows:
        raise RuntimeError(f"Every row has failed. The first: {rows.marks[ERROR][0]}")
    Failures("is dropped").report(rows.marks.get(ERROR, ()))
    return pa.array((~failed).view(np.uint8))
