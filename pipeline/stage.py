"""The stage protocol, and what is known about a chain of stages as soon as it is built."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline.context import Context
from pipeline.distributed import Topology
from pipeline.integers import Ints, distinct
from pipeline.plan import Mapped, Plan, Selection
from pipeline.rows import Rows, columns_of
from pipeline.windows import Held

if TYPE_CHECKING:
    from pipeline.core import Pipeline

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxtuple = _brief.maxlist = 4


@dataclasses.dataclass(frozen=True)
class Traits:
    """Each field holds the stage that gave the stream this trait, if one has."""

    split: Split | None = None
    batched: Stage | None = None
    collated: Stage | None = None
    packed: Stage | None = None
    tokenizing: Stage | None = None
    uncountable: Stage | None = None  # a census cannot see past it
    endless: Stage | None = None
    multiplied: Stage | None = None  # a source row may be in several rows
    shuffled: Stage | None = None
    reshuffled: Stage | None = None  # a shuffle that changes with the epoch
    unsettled: Stage | None = None  # one that does so without having been told to
    random: tuple[Stage, ...] = ()  # maps that change with the epoch
    python: Stage | None = None  # runs a user's code, so it stays on the calling thread
    sequential: Stage | None = None  # a source that is a user's code

    @classmethod
    def of(cls, stages: Iterable[Stage]) -> Traits:
        """The traits after these stages. Raises if they cannot stand in this order."""
        traits = cls()
        for stage in stages:
            if traits.collated and not stage._follows_collate:
                stage._refuse(traits.collated, "only Map and Take can", "before")
            traits = stage._traits(traits)
        return traits

    def but(self, **changes: Any) -> Traits:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)


class Stage:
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

    def __str__(self) -> str:
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        shown: list[str] = []
        for field in fields:
            value = getattr(self, field.name)
            if not field.repr:
                continue
            if field.default is dataclasses.MISSING:
                shown.append(self._show(value))
            elif type(value) is not type(field.default) or value != field.default:
                shown.append(f"{field.name}={self._show(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"

    __repr__ = __str__

    def _show(self, value: Any) -> str:
        if isinstance(value, functools.partial):
            return self._show(value.func)
        if isinstance(value, (str, numbers.Number, tuple, dict, type(None))):
            return _brief.repr(list(value) if isinstance(value, tuple) else value)
        return str(getattr(value, "__name__", type(value).__name__))

    def _traits(self, upstream: Traits) -> Traits:
        """The traits after this stage. Raises if it cannot follow such an upstream."""
        if self._defines("select"):
            if upstream.endless:
                self._refuse(upstream.endless, "it selects from a finite stream", "before")
            upstream = upstream.but(shuffled=self, reshuffled=self, multiplied=self)
        return upstream.but(python=self) if self._defines("transform") else upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        """This stage bound to its upstream."""
        plan = upstream
        if self._defines("select"):
            plan = _Chosen(plan, self, context.epoch)
            plan = Held(plan, plan.layout.items_in(plan.layout.window()), context)
        if self._defines("transform"):
            plan = Mapped(plan, self._transformed, recipe=self)
        if self._defines("select"):
            plan.signature = [str(self)]
        return plan

    def _runs_python(self, context: Context) -> bool:
        return bool(Traits.of((*context.upstream, self)).python)

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Stage, method)

    def _transformed(self, rows: Rows) -> Rows:
        batch = rows.to_batch(self)
        with blame(self, rows.index):
            result = self.transform(batch)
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

    def _require_count(self, name: str, least: int = 1, optional: bool = False) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{type(self).__name__}: {name} must be an integer, not {value!r}.")
        if value < least:
            raise ValueError(f"{type(self).__name__}: {name} must be {least} or more, not {value}.")
        self._settle(name, int(value))

    def _require_choice(self, name: str, choices: Sequence[str | None]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ValueError(
                f"{type(self).__name__}: {name} must be one of {list(choices)}, not {value!r}."
            )

    def _require_names(self, name: str) -> None:
        """Keep one column name or several as a tuple, which a caller cannot change later."""
        if (value := getattr(self, name)) is not None:
            self._settle(name, (value,) if isinstance(value, str) else tuple(dict.fromkeys(value)))

    def _settle(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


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
            where = f"row {rows[0]}" if len(rows) == 1 else f"rows {_brief.repr(rows)}"
            error.add_note(f"Raised in {self.stage}, on source {where}.")


class _Chosen(Selection):
    def __init__(self, upstream: Plan, stage: Stage, epoch: int) -> None:
        chosen = stage.select(upstream.size, epoch)
        self._items = np.array(chosen if isinstance(chosen, np.ndarray) else list(chosen))
        whole = not len(self._items) or np.issubdtype(self._items.dtype, np.integer)
        if not whole or ((self._items < 0) | (self._items >= upstream.size)).any():
            raise ValueError(f"{stage} must select integers from 0 to {upstream.size - 1}.")
        self._items = self._items.astype(np.int64)
        super().__init__(upstream, len(self._items))
        self.lost = upstream.rows() - int(upstream.sizes(distinct(self._items)).sum())

    def pick(self, items: Ints) -> Ints:
        return self._items[items]
