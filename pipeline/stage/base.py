"""`Stage`: what a user may define, and what the built-in stages have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa

from pipeline.census.facts import CensusPlan
from pipeline.data.rows import Rows, columns_of
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.nodes import Node
from pipeline.planning.order import CODE, METHODS, Mark, class_code, code_mark, fields_mark
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.planning.steering import Switched
from pipeline.stage.arranging import arranged, as_facts, chosen, naming_rows
from pipeline.stage.copying import Window, copied
from pipeline.stage.failures import blame, without_failures
from pipeline.stage.options import Options
from pipeline.stage.protocol import require_methods
from pipeline.stage.sliding import slid
from pipeline.stage.storing import stored
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints

Swaps = Mapping[int, "Stage"]
"""Stages to put in the places of others, by the `id` of those."""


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
    - `measure` with `arrange` makes batches,
    - `measure` with `copies` leaves rows out, or repeats them,
    - `slide` gives a row values from its neighbours,
    - `store` makes files of another recipe's rows, for `transform` to read.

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

    @_for_users
    def transform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """These rows with other columns. Each row must be treated on its own."""
        return rows

    @_for_users
    def select(self, size: int, epoch: int) -> Iterable[int]:
        """Which of the `size` upstream items to yield, in order. The others count as dropped.

        Under `Repeat` or `Mix`, `epoch` goes up by one with each pass. If the method takes `rng`,
        that is a `numpy.random.RandomState` for this epoch and pass.
        """
        return range(size)

    @_for_users
    def measure(self, rows: pa.RecordBatch) -> Any:
        """A number for each row, or a row of floats. They are taken once, and kept in a census."""
        raise NotImplementedError

    @_for_users
    def arrange(self, facts: Ints) -> Iterable[Sequence[int]]:
        """Given the facts of one window of rows, yield each batch as a list of places in it.

        A row that is in no batch counts as dropped. If the method takes `rng`, that is a
        `numpy.random.RandomState` for this window and epoch.
        """
        raise NotImplementedError

    @_for_users
    def copies(self, facts: Any, window: Window) -> Any:
        """Given the facts of one window of rows, how often each row comes in this pass."""
        raise NotImplementedError

    @_for_users
    def slide(self, rows: pa.RecordBatch, own: range) -> pa.RecordBatch:
        """New columns for the rows at the places `own`, among their neighbours in the source.

        The attribute `reach` says how many neighbours it needs, before and after a row. Where the
        attribute `keeps` names one of the new columns, rows in which that is false are dropped.
        """
        raise NotImplementedError

    @_for_users
    def store(self, rows: Iterator[pa.RecordBatch], folder: Path) -> None:
        """Make files in a folder of all rows of the recipe in the attribute `table`.

        It runs once on a machine for that recipe's files. `transform` then gets the folder too.
        """
        raise NotImplementedError

    def __or__(self, other: Any) -> Any:
        return Tail((self,)) | other

    # What follows is how a stage plans. The built-in stages override some of it.

    @property
    def _nodes(self) -> tuple[Node, ...]:
        """What the stage does to a stream, in the words of `planning/nodes.py`."""
        found: list[Node] = []
        if self._defines("slide"):
            found.append(nodes.Map(reads_neighbours=True))
            if getattr(self, "keeps", None):
                found.append(nodes.Expand())
        if self._defines("select"):
            found.append(nodes.Permute())
        if self._defines("transform"):
            found.append(nodes.Map(steerable=tuple(self._declared("steerable") or ())))
        if self._defines("copies"):
            found.append(nodes.Permute())
        if self._defines("arrange"):
            found.append(nodes.Group())
        return tuple(found) or (nodes.Map(),)

    def _traits(self, upstream: Traits) -> Traits:
        """The traits after this stage. Raises if it cannot follow such an upstream."""
        require_methods(self, Stage)
        safe = getattr(self, "thread_safe", False)
        if self._defines("slide"):
            if upstream.changed:
                self._refuse(upstream.changed, "it takes a row's neighbours in a source", "before")
            upstream.require_counted_files(self)
            upstream = upstream if safe else upstream.but(sequential=self)
            upstream = self._counting(upstream) if getattr(self, "keeps", None) else upstream
        if self._defines("select"):
            if upstream.endless:
                self._refuse(upstream.endless, "it selects from a finite stream", "before")
            upstream = upstream.needing_length(self)
            upstream = upstream.but(shuffled=self, multiplied=self, uneven=self)
            upstream = upstream.but(reshuffled=(*upstream.reshuffled, self))
        if self._defines("transform"):
            upstream = upstream.running(self, safe, by_row=self._declared("columns_read") is None)
        if self._defines("store"):
            upstream = upstream.but(enlarging=self)
        if self._defines("copies"):
            upstream = self._counting(upstream).running(self, safe, by_row=False)
            upstream = upstream.but(multiplied=self, reshuffled=(*upstream.reshuffled, self))
        if self._defines("arrange"):
            upstream = self._counting(upstream).running(self, safe, by_row=False).but(batched=self)
        return upstream

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        """This stage bound to its upstream's plan, for the context's epoch and rank."""
        plan, order_key = upstream, dict[str, Any]()
        if self._defines("slide"):
            plan = slid(plan, self, context)
        if self._defines("select"):
            plan = chosen(plan, self, context)
            order_key |= plan.order_key or {}
        if self._defines("transform"):
            plan = self._with_transform(plan, context)
        if self._defines("measure"):
            reads = self._declared("columns_read")
            census = self._census(plan, context, self._measured, reads, self)
            plan = (arranged if self._defines("arrange") else copied)(census, self, context)
            order_key = {**(plan.order_key or {}), METHODS: self._class_mark(context), **order_key}
        elif self._defines("select"):
            order_key = {CODE: self._class_mark(context), **order_key}
        if order_key:
            plan.order_key = {"fields": fields_mark(self), **order_key}
        return plan

    def _with_transform(self, upstream: Plan, context: Context) -> Plan:
        """Each change of the stage's `steerable` fields begins a stretch with a copy of it."""
        stages: list[Any] = [self]
        firsts, names = [0], self._declared("steerable") or ()
        for cut in context.cuts.get(context.path, ()):
            if own := {name: value for name, value in cut.settings.items() if name in names}:
                stages.append(dataclasses.replace(stages[-1], **own))
                firsts.append(cut.item)
        plans = [stage._plain_transform(upstream, context) for stage in stages]
        return Switched(plans, firsts) if plans[1:] else plans[0]

    def _plain_transform(self, upstream: Plan, context: Context) -> Plan:
        if not self._defines("store"):
            return self._transforming(upstream, self)
        key, folder = context.once("stored", lambda: stored(self, context))
        plan = self._transforming(upstream, key)
        plan.change_by(functools.partial(self._transformed_with, {"folder": folder}))
        return plan

    def _class_mark(self, context: Context) -> Mark:
        return code_mark(lambda: context.once("class code", lambda: class_code(type(self))))

    def _renewed(self, swaps: Swaps) -> Stage:
        """This stage, its replacement, or a copy if an argument has changed since it was used."""
        return swaps.get(id(self), self)

    def _followed_by(self, later: Sequence[Stage]) -> Stage:
        """This stage, or a copy whose defaults suit the stages that follow it."""
        return self

    def _defines(self, method: str) -> bool:
        """Whether a user's subclass has its own version of one of the protocol's methods."""
        owners = (kind for kind in type(self).__mro__ if method in vars(kind))
        return next(owners) is not Stage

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
        return self._transformed_with({}, rows)

    def _transformed_with(self, more: Mapping[str, Any], rows: Rows) -> Rows:
        reads, writes = self._declared("columns_read"), self._declared("columns_written")
        batch = rows.to_batch(self, reads)
        with naming_rows(self, rows), blame(self, rows):
            result = self.transform(batch, **more)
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
        with naming_rows(self, rows), blame(self, rows):
            return as_facts(self.measure(batch), len(rows), self)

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

    def _counting(self, upstream: Traits, past_random: bool = False) -> Traits:
        """The traits after a stage that has a census. Raises if none can be taken here.

        With `past_random`, the stage keeps clear of random maps itself: see `planning/chance.py`.
        """
        self._require_rows(upstream)
        if upstream.random and not past_random:
            self._refuse(
                upstream.random[0], "its census would not hold in the next epoch", "before"
            )
        if upstream.uncountable:
            name = type(self).__name__
            batches = isinstance(self._nodes[-1], nodes.Group)
            instead = "" if batches else f", or put {name} before Pack"
            raise ValueError(
                f"{self} cannot follow {upstream.uncountable}: a census describes source rows, not "
                f"packs. Put Cache between them, with any Shuffle or split after it{instead}."
            )
        counted = None if upstream.endless else self
        return upstream.but(counted=counted, quota=None, uneven=self, failing=None)


@dataclasses.dataclass(frozen=True, repr=False)
class Tail:
    """Stages without a source, to be put after one."""

    _stages: tuple[Stage, ...]

    def __or__(self, other: Any) -> Tail:
        return Tail((*self._stages, *stages_of(other)))

    def __repr__(self) -> str:
        return " | ".join(map(str, self._stages))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} has no source. Begin with one, as in ReadParquet(...) | ...")

    __len__ = __iter__

    def __bool__(self) -> bool:
        return True


def stages_of(joined: Any) -> tuple[Stage, ...]:
    """The stages in what stands to the right of `|`. Raises unless they can follow others."""
    stages: tuple[Stage, ...] = getattr(joined, "_stages", (joined,))
    stages = stages if isinstance(stages, tuple) else (joined,)  # a class has it as a property
    if not isinstance(stages[0], Stage):
        raise TypeError(
            f"Only stages can be joined with |, not {joined!r}. Wrap a function in Map(...), "
            "and call a stage's class, as in Shuffle()."
        )
    if isinstance(stages[0]._nodes[0], nodes.Source):
        raise ValueError(f"{stages[0]} is a source, so it comes first. Join sources with Mix.")
    return stages
