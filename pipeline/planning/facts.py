"""One small fact per source row.

Where a count depends on the data, plans are made from these facts and not from the rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, Work
from pipeline.planning.scan import RowFetcher, Scan
from pipeline.storage.folder import census_folder
from pipeline.util.integers import Ints, span

if TYPE_CHECKING:
    from pipeline.stage.base import Stage


class CensusMismatchError(RuntimeError):
    """A row is not as the census found it."""


@dataclasses.dataclass(frozen=True)
class Fact:
    """Something to know about every row."""

    key: Any  # the place of the stage that asks
    stage: str
    measure: Callable[[Rows], pa.Array]
    columns: frozenset[str] | None  # what `measure` reads; None for everything
    content_key: tuple[Any, ...]
    python: bool  # whether measuring runs a user's function

    def after(
        self,
        content_key: Any,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        writes: Iterable[str] = (),
    ) -> Fact:
        """This fact, measured on the rows that go into a row-wise stage."""
        known = self.columns is not None and reads is not None
        needed = frozenset(self.columns or ()).difference(writes).union(reads or ())
        return dataclasses.replace(
            self,
            measure=measure,
            columns=needed if known else None,
            content_key=(content_key, *self.content_key),
        )


class CensusPlan(Plan):
    """Rows with a fact known about each. Those that stream by are checked against it."""

    rowwise = True

    def __init__(
        self,
        upstream: Plan,
        stage: Stage,
        context: Context,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        content_key: Any,
    ) -> None:
        super().__init__(upstream)
        upstream.layout.require(stage, reads or ())
        self.stage, self.content_key, self._upstream_stages = stage, content_key, context.upstream
        needed = None if reads is None else frozenset(reads)
        self.fact = Fact(
            context.path, str(stage), measure, needed, (content_key,), stage._runs_python(context)
        )
        self.digest = upstream.take_census(self.fact)

    def values(self, positions: Ints) -> Any:
        """The facts of these rows, as a numpy array."""
        if not len(positions):
            return np.zeros(0, np.int64)
        return columns.to_numpy(self.upstream.facts(self.fact.key, positions))

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        work = self.upstream.read(positions, fetcher)
        return lambda: self._checked(work(), positions)

    def source_row(self, position: int) -> int:
        """Where a row came from. This reads the row, so it is for error messages only."""
        with contextlib.closing(Scan()) as scan:
            return int(self.read(span(position, position + 1), scan.fetcher())().index[0])

    def _checked(self, rows: Rows, positions: Ints) -> Rows:
        now, then = columns.to_numpy(self.fact.measure(rows)), self.values(positions)
        differs = (now != then).reshape(len(rows), -1).any(axis=1)
        if differs.any():
            chain = " | ".join(map(str, (*self._upstream_stages, self.stage)))
            raise CensusMismatchError(
                f"{self.stage} planned with other facts about source row "
                f"{rows.index[differs][0]} than it sees on this second reading. A function in "
                f"{chain} is not deterministic, or what it reads has changed since the census. "
                f"Move random maps after {self.stage}; after a change, delete {census_folder()}."
            )
        return rows
