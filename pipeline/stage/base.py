"""The stage protocol."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa

from pipeline.data.rows import Rows, columns_of
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped, Selection
from pipeline.planning.windows import Windowed
from pipeline.stage.options import Options, brief
from pipeline.stage.traits import Traits
from pipeline.util.distributed import Topology
from pipeline.util.integers import Ints, distinct

if TYPE_CHECKING:
    from pipeline.core import Pipeline


class Stage(Options):
    """A step in a recipe. Subclass it as a frozen dataclass, and define one method or both.

    Lengths, splitting, workers and resuming then work with no more code.

    >>> from dataclasses import dataclass
    >>> from stages import Batch, FromIterable
    >>> @dataclass(frozen=True)
    ... class Reverse(Stage):
    ...     def select(self, size, epoch):
    ...         return range(size - 1, -1, -1)
    >>> list(FromIterable(lambda: ({"x": x} for x in range(3))) | Reverse() | Batch(2))
    [{'x': [2, 1]}, {'x': [0]}]
    """

    _follows_collate: ClassVar[bool] = False
    _is_source: ClassVar[bool] = False
    _counts_per_rank: ClassVar[bool] = False

    def select(self, size: int, epoch: int) -> Iterable[int]:
        """Which of the `size` upstream items to yield, in order. The others count as dropped."""
        return range(size)

    def transform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """These rows with other columns. Each row must be treated on its own."""
        return rows

    def __or__(self, other: Stage | Pipeline) -> Pipeline:
        from pipeline.core import Pipeline

        return Pipeline((self,)) | other

    def _traits(self, upstream: Traits) -> Traits:
        """The traits after this stage. Raises if it cannot follow such an upstream."""
        if self._defines("select"):
            if upstream.endless:
                self._refuse(upstream.endless, "it selects from a finite stream", "before")
            upstream = upstream.but(shuffled=self, reshuffled=self, multiplied=self)
        return upstream.but(python=self) if self._defines("transform") else upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        """This stage bound to its upstream."""
        if not self._defines("select") and not self._defines("transform"):
            warnings.warn(f"{self} does nothing: define select or transform.", stacklevel=1)
        plan = upstream
        if self._defines("select"):
            plan = _Chosen(plan, self, context.epoch)
            plan = Windowed(plan, plan.layout.items_in(plan.layout.window()), context)
        if self._defines("transform"):
            plan = Mapped(plan, self._transformed, content_key=self)
        if self._defines("select"):
            plan.order_key = [str(self)]
        return plan

    def _runs_python(self, context: Context) -> bool:
        return bool(Traits.of((*context.upstream, self)).python)

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Stage, method)

    def _transformed(self, rows: Rows) -> Rows:
        batch = rows.to_batch(self)
        with blame(self, rows.index):
            result = self.transform(batch)
        if not isinstance(result, (pa.RecordBatch, pa.Table)):
            raise TypeError(
                f"{self} must return a pyarrow.RecordBatch, not a {type(result).__name__}."
            )
        if result.num_rows != len(rows):
            raise ValueError(
                f"{self} turned {len(rows)} rows into {result.num_rows}. A transform keeps the "
                "count: use Filter or FlatMap to change it."
            )
        return rows.holding(columns_of(result))

    def _refuse(self, other: Stage, why: str, where: str) -> None:
        name, other_name = type(self).__name__, type(other).__name__
        raise ValueError(f"{self} cannot follow {other}: {why}. Put {name} {where} {other_name}.")

    def _require_rows(self, upstream: Traits) -> None:
        if upstream.batched:
            self._refuse(upstream.batched, "it works on rows, not on batches", "before")

    def _require_census(self, upstream: Traits) -> None:
        self._require_rows(upstream)
        if upstream.random:
            self._refuse(
                upstream.random[0], "its census would not hold in the next epoch", "before"
            )
        if upstream.uncountable:
            name = type(self).__name__
            instead = "" if isinstance(self, Batching) else f", or put {name} before Pack"
            raise ValueError(
                f"{self} cannot follow {upstream.uncountable}: a census describes source rows, not "
                f"packs. Put Cache between them, with any Shuffle or split after it{instead}."
            )


class Split(Stage):
    """A stage after which each rank has a stream of its own."""

    level: str
    even: bool
    split_batches: bool

    def _topology(self) -> Topology:
        raise NotImplementedError


class Batching(Stage):
    """A stage that turns rows into batches."""

    def _run_length(self) -> int | None:
        """The size of a batch, if batches are plain runs of the upstream's rows."""
        return None


class blame:
    """Adds the stage and the source rows to an error in a user's function."""

    def __init__(self, stage: Stage, index: Ints) -> None:
        self.stage, self.index = stage, index

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            rows = self.index.tolist()
            where = f"row {rows[0]}" if len(rows) == 1 else f"rows {brief(rows)}"
            error.add_note(f"Raised in {self.stage}, on source {where}.")


class _Chosen(Selection):
    def __init__(self, upstream: Plan, stage: Stage, epoch: int) -> None:
        chosen = stage.select(upstream.size, epoch)
        self._items = np.array(chosen if isinstance(chosen, np.ndarray) else list(chosen))
        whole = not len(self._items) or np.issubdtype(self._items.dtype, np.integer)
        if not whole or ((self._items < 0) | (self._items >= upstream.size)).any():
            hint = " For a mask, return numpy.flatnonzero(mask)." * (self._items.dtype == bool)
            raise ValueError(f"{stage} must select integers from 0 to {upstream.size - 1}.{hint}")
        self._items = self._items.astype(np.int64)
        super().__init__(upstream, len(self._items))
        self.lost = upstream.rows() - int(upstream.sizes(distinct(self._items)).sum())

    def pick(self, items: Ints) -> Ints:
        return self._items[items]
