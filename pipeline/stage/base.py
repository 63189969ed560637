"""`Stage`: what a user may define, and what the built-in stages have in common."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from pipeline.census.facts import CensusPlan
from pipeline.data.rows import Rows, columns_of
from pipeline.planning.context import Context
from pipeline.planning.order import CODE, METHODS, Mark, class_code, code_mark, fields_mark
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.stage.arranging import arranged, chosen, integers
from pipeline.stage.failures import blame, without_failures
from pipeline.stage.options import Options
from pipeline.stage.traits import Traits
from pipeline.util.distributed import Topology
from pipeline.util.integers import Ints

Swaps = Mapping[int, "Stage"]
"""Stages to put in the places of others, by the `id` of those."""

_METHODS = ("select", "transform", "measure", "arrange")
_DECLARATIONS = ("columns_read", "columns_written", "thread_safe")
_ALIKE = 0.85  # `difflib`'s ratio, from which a name is taken for a misspelt one


class _for_users:
    """A method for users to override. A built-in stage that is not written on it has none."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, stage: Any, kind: Any) -> Any:
        if kind._plan is not vars(Stage)["_plan"]:
            raise AttributeError(f"{kind.__name__} has no {self._method.__name__}")
        return self._method.__get__(stage, kind)


class Stage(Options):
    """A step in a recipe. Subclass it as a frozen dataclass, and define what it does:

    - `transform` changes rows,
    - `select` chooses and orders items,
    - `measure` with `arrange` makes batches.

    Lengths, splitting, workers and resuming then work with no more code. A stage runs quicker if it
    states `columns_read` and `columns_written`, and if it is `thread_safe`.

    >>> from dataclasses import dataclass
    >>> from stages import Batch, FromIterable
    >>> @dataclass(frozen=True)
    ... class Reverse(Stage):
    ...     def select(self, size, epoch):
    ...         return range(size - 1, -1, -1)
    >>> list(FromIterable(lambda: ({"x": x} for x in range(3))) | Reverse() | Batch(2))
    [{'x': [2, 1]}, {'x': [0]}]
    """

    _is_source: ClassVar[bool] = False
    _follows_collate: ClassVar[bool] = False  # whether the stage may stand after `Collate`
    _counts_per_rank: ClassVar[bool] = False  # whether, after a split, it goes by the rank's count
    _only_picks: ClassVar[bool] = False  # whether it picks items by their places alone, each once
    _limits: ClassVar[bool] = False  # whether it only ends the stream, at `Plan.size_bound` items
    _stores: ClassVar[bool] = False  # whether it keeps its upstream's rows for other recipes too
    _packs: ClassVar[bool] = False  # whether it joins documents into one row
    _makes_updates: ClassVar[bool] = False  # whether it is an `Updating`

    @_for_users
    def transform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """These rows with other columns. Each row must be treated on its own."""
        return rows

    @_for_users
    def select(self, size: int, epoch: int) -> Iterable[int]:
        """Which of the `size` upstream items to yield, in order. The others count as dropped."""
        return range(size)

    @_for_users
    def measure(self, rows: pa.RecordBatch) -> Any:
        """An integer for each row. They are taken once, and kept in a census."""
        raise NotImplementedError

    @_for_users
    def arrange(self, facts: Ints) -> Iterable[Sequence[int]]:
        """Given the integers of one window of rows, yield each batch as a list of places in it.

        A row that is in no batch counts as dropped. If the method takes `rng`, that is a
        `numpy.random.RandomState` for this window and epoch.
        """
        raise NotImplementedError

    def __or__(self, other: Any) -> Any:
        from pipeline.core import Pipeline

        return Pipeline((self,)) | other

    # What follows is how a stage plans. The built-in stages override some of it.

    @property
    def _is_rowwise(self) -> bool:
        """Whether rows stay in their order, and what comes of each depends on that row alone."""
        return not self._defines("select") and not self._defines("arrange")

    def _traits(self, upstream: Traits) -> Traits:
        """The traits after this stage. Raises if it cannot follow such an upstream."""
        self._require_methods()
        safe = getattr(self, "thread_safe", False)
        if self._defines("select"):
            if upstream.endless:
                self._refuse(upstream.endless, "it selects from a finite stream", "before")
            upstream = upstream.needing_length(self)
            upstream = upstream.but(shuffled=self, multiplied=self, uneven=self)
            upstream = upstream.but(reshuffled=(*upstream.reshuffled, self))
        if self._defines("transform"):
            upstream = upstream.running(self, safe, by_row=self._declared("columns_read") is None)
        if self._defines("arrange"):
            upstream = self._counting(upstream).running(self, safe, by_row=False).but(batched=self)
        return upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        """This stage bound to its upstream's plan, for the context's epoch and rank."""
        plan = upstream
        if self._defines("select"):
            plan = chosen(plan, self, context)
        if self._defines("transform"):
            plan = self._transforming(plan, self)
        if self._defines("arrange"):
            census = self._census(
                plan, context, self._measured, self._declared("columns_read"), self
            )
            plan = arranged(census, self, context)
            plan.order_key = {"fields": fields_mark(self), **(plan.order_key or {})}
            plan.order_key[METHODS] = self._class_mark(context)
        elif self._defines("select"):
            plan.order_key = {"fields": fields_mark(self), CODE: self._class_mark(context)}
        return plan

    def _class_mark(self, context: Context) -> Mark:
        return code_mark(lambda: context.once("class code", lambda: class_code(type(self))))

    def _renewed(self, swaps: Swaps) -> Stage:
        """This stage, its replacement, or a copy if an argument has changed since it was used."""
        return swaps.get(id(self), self)

    def _followed_by(self, later: Sequence[Stage]) -> Stage:
        """This stage, or a copy whose defaults suit the stages that follow it."""
        return self

    def _fixes_order(self, upstream: Sequence[Stage]) -> bool:
        """Whether the order after this stage has to be the same, whatever follows."""
        return False

    def _token_run(self, upstream: Traits) -> int | None:
        """The length of a row, if rows are plain runs of the upstream's tokens."""
        return None

    def _defines(self, method: str) -> bool:
        """Whether a user's subclass has its own `select`, `transform`, `measure` or `arrange`."""
        owners = (kind for kind in type(self).__mro__ if method in vars(kind))
        return next(owners) is not Stage

    def _require_methods(self) -> None:
        """Raise if a user's stage has a method that would never be called, or has none."""
        defined = list(filter(self._defines, _METHODS))
        if not defined:
            raise TypeError(
                f"{self} does nothing: define select, transform, or measure and arrange."
            )
        for method, partner in (("measure", "arrange"), ("arrange", "measure")):
            if method in defined and partner not in defined:
                raise TypeError(
                    f"{self} defines {method}, so it needs {partner} too. If {method} is only a "
                    "helper, give it another name."
                )
        kind: Any = type(self)
        if slip := _slip_in(kind):
            raise TypeError(f"{self} defines {slip[0]}, which looks like a slip for {slip[1]}.")

    def _declared(self, name: str) -> list[str] | None:
        """The names in `columns_read` or `columns_written`, if the stage has that."""
        names = getattr(self, name, None)
        return None if names is None else [names] if isinstance(names, str) else list(names)

    def _transforming(self, upstream: Plan, content_key: Any) -> Mapped:
        """The plan that applies `transform`, with the schema that the stage's declarations give."""
        reads, writes = self._declared("columns_read"), self._declared("columns_written")
        upstream.layout.require(self, reads or ())
        schema, types = upstream.layout.schema, getattr(self, "columns_written", None)
        if schema is None or writes is None or (writes and not isinstance(types, Mapping)):
            schema = None
        elif isinstance(types, Mapping):
            merged = dict(zip(schema.names, schema.types, strict=True)) | dict(types)
            schema = pa.schema({name: kind for name, kind in merged.items() if kind is not None})
        return Mapped(
            upstream,
            self._transformed,
            content_key=content_key,
            schema=schema,
            reads=reads,
            writes=writes,
        )

    def _transformed(self, rows: Rows) -> Rows:
        reads, writes = self._declared("columns_read"), self._declared("columns_written")
        batch = rows.to_batch(self, reads)
        with blame(self, rows):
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
        made = columns_of(result)
        if writes is None:
            return rows.holding(made if reads is None else {**rows.columns, **made})
        return self._written(rows, made, set(batch.schema.names))

    def _written(self, rows: Rows, made: dict[str, Any], given: set[str]) -> Rows:
        """The rows with the columns that the stage says it writes. A type of None removes one."""
        types = getattr(self, "columns_written", None)
        types = types if isinstance(types, Mapping) else {}
        removed = [name for name, kind in types.items() if kind is None]
        written = [name for name in self._declared("columns_written") or () if name not in removed]
        if odd := sorted(set(written) - made.keys()) or sorted(made.keys() - given - set(written)):
            raise ValueError(
                f"{self} must return the columns in columns_written, but {odd} differ."
            )
        fields = {n: made[n].cast(types[n]) if n in types else made[n] for n in written}
        return rows.holding({**rows.without(removed).columns, **fields})

    def _measured(self, rows: Rows) -> pa.Array:
        batch = rows.to_batch(self, self._declared("columns_read"))
        with blame(self, rows):
            return integers(self.measure(batch), len(rows), self)

    def _census(
        self,
        upstream: Plan,
        context: Context,
        measure: Callable[[Rows], pa.Array],
        reads: Iterable[str] | None,
        content_key: Any,
    ) -> CensusPlan:
        """The upstream's rows with a fact about each, which `measure` takes from `reads`."""
        rows = self._good_rows(upstream, context)
        return CensusPlan(rows, self, context, measure, reads, content_key)

    def _good_rows(self, upstream: Plan, context: Context) -> Plan:
        """The upstream without the rows that a function has failed on, which cannot be counted."""
        failing = self._upstream_traits(context).failing
        return without_failures(upstream, failing, self, context) if failing else upstream

    def _upstream_traits(self, context: Context) -> Traits:
        """The traits of the stream that comes into the stage which the context is for."""
        return context.once("upstream traits", lambda: Traits.of(context.upstream))

    def _traits_within(self, context: Context) -> Traits:
        """The traits of the stream that comes out of this stage."""
        return context.once("traits", lambda: Traits.of((*context.upstream, self)))

    def _refuse(self, other: Stage, why: str, where: str) -> None:
        """Raise, since this stage cannot follow another. It belongs "before" or "after" that."""
        name, other_name = type(self).__name__, type(other).__name__
        raise ValueError(f"{self} cannot follow {other}: {why}. Put {name} {where} {other_name}.")

    def _require_rows(self, upstream: Traits) -> None:
        if upstream.batched:
            self._refuse(upstream.batched, "it works on rows, not on batches", "before")

    def _counting(self, upstream: Traits) -> Traits:
        """The traits after a stage that has a census. Raises if none can be taken here."""
        self._require_rows(upstream)
        if upstream.random:
            self._refuse(
                upstream.random[0], "its census would not hold in the next epoch", "before"
            )
        if upstream.uncountable:
            name = type(self).__name__
            batches = isinstance(self, Batching) or self._defines("arrange")
            instead = "" if batches else f", or put {name} before Pack"
            raise ValueError(
                f"{self} cannot follow {upstream.uncountable}: a census describes source rows, not "
                f"packs. Put Cache between them, with any Shuffle or split after it{instead}."
            )
        counted = None if upstream.endless else self
        return upstream.but(counted=counted, quota=None, uneven=self, failing=None)


@functools.lru_cache(256)
def _slip_in(kind: type) -> tuple[str, str] | None:
    """A name in a user's class that is nearly one of the protocol's, and that one."""
    own = [name for each in kind.__mro__ if each not in Stage.__mro__ for name in vars(each)]
    unused = [name for name in (*_METHODS, *_DECLARATIONS) if name not in own]
    for name in own:
        for meant in difflib.get_close_matches(name, unused, 1, _ALIKE):
            is_derived = meant in name and meant in _METHODS  # such as `_select`, or `selected`
            if not is_derived:
                return name, meant
    return None


class Split(Stage):
    """A stage after which each rank has a stream of its own."""

    level: str
    even: bool
    split_batches: bool

    _group_name: int | None = None  # see `distributed.name_group`
    _only_picks = True
    _is_rowwise = False

    @property
    def _in_step(self) -> bool:
        """Whether the ranks go through the upstream side by side."""
        return self.level == "sample" or self.split_batches

    def _topology(self) -> Topology:
        """This process's rank and the world size, as stated or as detected now."""
        raise NotImplementedError

    def _divide(self, upstream: Plan, context: Context) -> Plan:
        """The part of any plan that falls to the context's rank."""
        raise NotImplementedError


class Batching(Stage):
    """A stage that turns rows into batches."""

    _is_rowwise = False

    def _run_length(self) -> int | None:
        """The size of a batch, if batches are plain runs of the upstream's rows."""
        return None


def cuts_runs(stage: Stage) -> bool:
    """Whether a stage makes batches that are plain runs of rows."""
    return isinstance(stage, Batching) and bool(stage._run_length())


class Updating(Stage):
    """A stage whose items are optimizer steps. It reads virtual ranks: see `epoch/virtual.py`."""

    _makes_updates = True
    _is_rowwise = False

    def _virtual_ranks(self, upstream: Traits) -> int:
        """The number of ranks that the stages before this one are planned for."""
        raise NotImplementedError
