"""Errors in a user's function: saying where they happened, and going on without the row."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.counted import Kept
from pipeline.census.facts import CensusPlan
from pipeline.data.rows import ERROR, Rows
from pipeline.planning.context import Context
from pipeline.planning.passes import Passes
from pipeline.planning.plan import Plan, rowwise_chain
from pipeline.stage.options import brief
from pipeline.storage import reads
from pipeline.util.integers import distinct, span
from pipeline.util.memo import lazy
from pipeline.util.warning import SkipWarning, warn

MOST_FAILURES = 100
"""So many rows that fail one after another end a run: then the fault is not in the rows."""

_FEW_REPEATED_ROWS = 4


class blame:
    """A block that runs a user's code. An error in it gains a note with the stage and the rows.

    `place` is the rows that the code was given, of which `at` may pick one, or else a text. A
    `StopIteration` becomes a `RuntimeError`, as in a generator: any loop on the way out would take
    it for its own end. If the stage's results are stored, what the code reads is noted.
    """

    def __init__(self, stage: object, place: Rows | str = "", at: int | None = None) -> None:
        self._stage, self._place, self.at = stage, place, at

    def __enter__(self) -> blame:
        noted = getattr(self._stage, "_reads", None)
        self._watching = noted and reads.watched.set(noted)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._watching:
            reads.watched.reset(self._watching)
        if error is None or isinstance(error, (KeyboardInterrupt, GeneratorExit, CancelledError)):
            return
        note = f"Raised in {self._stage}{self._where()}."
        if isinstance(error, StopIteration):
            raise RuntimeError(f"A function raised StopIteration. {note}") from error
        error.add_note(note)

    def _where(self) -> str:
        rows = self._place
        if isinstance(rows, str):
            return rows and f", {rows}"
        if self.at is not None or len(rows) == 1:
            return f", on {rows.where(self.at or 0)}"
        files = list(dict.fromkeys(filter(None, map(rows.file, range(len(rows))))))
        more = f" and {len(files) - 3} more files" * (len(files) > 3)
        inside = f" (in {', '.join(files[:3])}{more})" * bool(files)
        return f", on source rows {brief(rows.index.tolist())}{inside}"


@dataclasses.dataclass(frozen=True)
class Failure:
    """The `ERROR` mark of a row on which a function has raised."""

    row: Hashable  # the same for all copies of a source row
    message: str

    @classmethod
    def of(cls, stage: object, rows: Rows, at: int, error: BaseException | None) -> Failure:
        """The failure of a stage on one of some rows."""
        file, index = rows.file(at), int(rows.index[at])
        origin = f" It is from {file}." * bool(file)
        return cls((file, index), f"{stage} failed on source row {index} with {error!r}.{origin}")

    def __str__(self) -> str:
        return self.message


class Failures:
    """Warns of each row that has failed, and raises when too many different ones do in a row."""

    def __init__(self, fate: str) -> None:
        self._fate, self._streak = fate, set[Hashable]()

    def report(self, failures: Iterable[Failure | None]) -> None:
        """Take note of the next rows, each with its failure or None."""
        for failure in failures:
            if failure is None:
                self._streak.clear()
                continue
            self._streak.add(failure.row)
            if len(self._streak) >= MOST_FAILURES:
                raise RuntimeError(
                    f"{MOST_FAILURES} rows in a row have failed. The last: {failure}"
                )
            warn(SkipWarning, f"{failure} The row {self._fate}.")


def without_failures(upstream: Plan, failing: Any, stage: Any, context: Context) -> Plan:
    """The upstream's rows that have not failed. It has a census of its own, for `stage`."""
    if stage._upstream_traits(context).uncountable:
        raise ValueError(f"{stage} cannot drop the packs that {failing} fails on. Map before Pack.")
    own = context.but(path=(*context.path, "good rows"))
    measure = partial(_are_good, upstream.layout.source_rows)
    census = CensusPlan(upstream, stage, own, measure, None, "good rows")
    census.reports = True
    return _GoodRows(census, own, "failed")


class _GoodRows(Kept):
    """A rank that repeats nothing but a bad row has no rows, and so gets filler."""

    def count(self, limit: int) -> int:
        return 0 if self._repeats_only_bad_rows else super().count(limit)

    @lazy
    def _repeats_only_bad_rows(self) -> bool:
        passes, *steps = rowwise_chain(self._census)
        if not (isinstance(passes, Passes) and passes.endless and self.layout.split):
            return False
        rows = passes.repeated_rows(most=_FEW_REPEATED_ROWS)
        if rows is None:
            return False
        end: Any = span(rows, rows + 1)
        for step in steps:
            end = step.outputs_before(end)
        return not self._census.values(span(0, int(end[0]))).any()


def _are_good(source_rows: int, rows: Rows) -> pa.Array:
    failed = rows.failed()
    if failed.all() and len(distinct(rows.index)) >= max(source_rows, 2):
        raise RuntimeError(f"Every row has failed. The first: {rows.marks[ERROR][0]}")
    Failures("is dropped").report(rows.marks.get(ERROR, ()))
    return pa.array((~failed).view(np.uint8))
