"""Changing rows with a function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from operator import is_
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.rows import ERROR, Item, Rows, columns_from, columns_of, require_columns
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.layout import Batches
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.stage.base import Stage
from pipeline.stage.failures import Failure, blame
from pipeline.stage.functions import (
    FORMATS,
    NamedColumns,
    as_batch,
    as_column,
    as_rows,
    is_same,
    require_function,
    snapshot,
)
from pipeline.stage.traits import Traits
from pipeline.util import jobs
from pipeline.util.integers import seed_from
from pipeline.util.memo import Guard
from pipeline.util.randomness import RandomState

_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])


class _FailureError(Exception):
    """Stands for its cause, an error in a function whose rows may fail."""


@dataclasses.dataclass(frozen=True, repr=False)
class Map(Stage):
    """Updates each row with the columns that `fn` returns. After `Collate`, `fn` gets the batch.

    The values may be strings, lists, numpy arrays or tensors of any shape, or other objects. An
    edit that `fn` makes in place counts too. An error keeps its type and traceback, and gains a
    note with the stage, the row and its file.

    Args:
        batched: `fn` gets many rows as columns. It must treat each on its own, and keep their
            count.
        batch_size: The most rows for one call. Under `write` it is exact, but for a part's last.
        with_rng: Also passes a numpy generator, seeded by `seed`, the row and the epoch. A batched
            function gets a list of them.
        seed_globals: Seeds `random`, numpy and torch's CPU generator in that way instead, and
            restores them. It is for libraries such as torchvision, and rules `threads` out.
        with_index: Calls `fn(row, index)`, or `fn(row, index, rng)`.
        threads: Runs `fn` on so many threads, which helps if it releases the GIL.
        on_error: With `"filler"`, a row on which `fn` raises becomes filler, with a warning, and
            the other rows keep their places. Before a census stage it is dropped and counted
            instead. 100 different rows that fail one after another end the run.

    >>> from stages import FromIterable
    >>> words = FromIterable(lambda: [{"word": "even"}])
    >>> list(words | Map(lambda row: {"letters": len(row["word"])}))
    [{'word': 'even', 'letters': 4}]
    """

    fn: Callable[..., Any]
    batched: bool = False
    format: Literal["python", "numpy", "arrow"] = "python"
    remove_columns: Sequence[str] = ()
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    with_rng: bool = False
    seed_globals: bool = False
    seed: int = 0
    with_index: bool = False
    threads: int | None = dataclasses.field(default=None, metadata={"key": False})
    on_error: Literal["raise", "filler"] = "raise"

    def __post_init__(self) -> None:
        require_function(self, self.fn)
        self._require_choice("format", FORMATS)
        self._settle("remove_columns", self.remove_columns or ())
        self._require_names("remove_columns")
        self._require_count("seed", least=0)
        self._require_count("threads", optional=True)
        self._require_choice("on_error", ("raise", "filler"))
        self._require_count("batch_size", optional=True)
        if self.batch_size and not self.batched:
            raise ValueError("Map: batch_size needs batched=True.")
        if self.seed_globals and self.threads:
            raise ValueError("Map cannot seed the global generators on threads. Use with_rng=True.")
        if self.seed_globals and self.batched:
            raise ValueError(
                "Map cannot seed the global generators for each row of a batched function. "
                "Use with_rng=True, which passes a generator per row."
            )

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Map(batch_size=self.batch_size, threads=self.threads, takes_collated=True),)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.collated and self.batch_size:
            self._refuse(upstream.collated, "there it gets each batch whole", "before")
        if upstream.collated and self.on_error == "filler":
            self._refuse(upstream.collated, "only rows can become filler", "before")
        traits = upstream.running(self, thread_safe=bool(self.threads))
        if self.on_error == "filler":
            traits = traits.but(failing=self)
        if self.batched and not upstream.collated:
            traits = traits.but(in_bulk=self)
        return (
            traits.but(random=(*traits.random, self))
            if self.with_rng or self.seed_globals
            else traits
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        # Two random maps in a recipe must not draw the same numbers.
        earlier = len(self._upstream_traits(context).random)
        seed = seed_from("map", self.seed, earlier, context.epoch, *context.passes, *context.names)
        if collate := upstream.layout.collate:
            plan = Plan(upstream)
            after = functools.partial(self._after_collate, collate, seed)
            plan.layout = upstream.layout.but(schema=None, collate=after)
            return plan
        upstream.layout.require(self, self.remove_columns)
        places = context.once("threads", lambda: Guard(self.threads))
        named = context.once("named", lambda: NamedColumns(self, upstream.layout.known_columns))
        change = functools.partial(self._changed, named, seed, places)
        plan = Mapped(upstream, change, content_key=self)
        plan.reads_index = self.with_index
        plan.is_random = self.with_rng or self.seed_globals
        return plan

    def _changed(self, named: NamedColumns, seed: int, places: Guard, rows: Rows) -> Rows:
        made = self._apply(seed, places, rows)
        if self.remove_columns and len(rows) and not made.failed().all():
            named.require("remove_columns", self.remove_columns, {**rows.columns, **made.columns})
        return made

    def _apply(self, seed: int, places: Guard, rows: Rows) -> Rows:
        if len(rows) > (size := self.batch_size or len(rows)):
            runs = (rows[start : start + size] for start in range(0, len(rows), size))
            return Rows.concat([self._apply(seed, places, run) for run in runs])
        if self.batched:
            with places:
                outcome = self._attempt(self._on_all, seed, rows, 0)
                if not isinstance(outcome, Failure):
                    return outcome  # type: ignore[no-any-return]
                singles = (rows[at : at + 1] for at in range(len(rows)))
                outcomes = [self._attempt(self._on_all, seed, row, 0) for row in singles]
        else:
            outcomes = self._on_each(seed, places, rows)
            if self.on_error == "raise":
                return self._updated(rows, outcomes)
        errors = [each if isinstance(each, Failure) else None for each in outcomes]
        good = np.flatnonzero([error is None for error in errors])
        if len(good) == len(rows) and not self.batched:
            return self._updated(rows, outcomes)
        results = [outcomes[at] for at in good.tolist()]
        join = Rows.concat if self.batched else functools.partial(self._updated, rows.take(good))
        return rows.marked(ERROR, errors).with_results(good, join(results) if results else None)

    def _attempt(self, call: Callable[..., Any], seed: int, rows: Rows, at: int, *more: Any) -> Any:
        """The result of a call, or if `fn` raises and that may be, the failure of one row."""
        jobs.stop_if_unwanted()
        try:
            return call(seed, rows, *more)
        except _FailureError as failure:
            return Failure.of(self, rows, at, failure.__cause__)

    def _on_all(self, seed: int, rows: Rows) -> Rows:
        batch = as_batch(rows, self.format, self)
        given = dict(batch) if isinstance(batch, dict) else {}
        more: list[Any] = [rows.index.tolist()] if self.with_index else []
        if self.with_rng:
            more.append([np.random.default_rng([seed, each]) for each in rows.identity.tolist()])
        with blame(self, rows):
            returned = self._call(batch, *more)
            edits = self._edits(given, batch, returned, lambda: as_batch(rows, self.format, self))
            result = {**edits, **self._result(batch, returned)}
        kept = rows.without(self.remove_columns).columns
        kept = {name: c for name, c in kept.items() if name not in given or name in batch}
        return rows.holding(kept | self._columns(result, len(rows)))

    def _on_each(self, seed: int, places: Guard, rows: Rows) -> list[Any]:
        """For each row, the columns that change or a `Failure`."""
        records, stop = as_rows(rows, self.format, self), jobs.current_stop()
        has_extras = self.with_rng or self.with_index or self.seed_globals
        if not (has_extras or self.threads or self.format == "arrow" or self.on_error == "filler"):
            return self._on_plain_rows(rows, records)

        def one(at: int) -> Any:
            record, records[at] = records[at], None
            return self._attempt(self._on_one, seed, rows, at, at, record)

        def guarded(at: int) -> Any:
            with places, jobs.stopped_by(stop):
                return one(at)

        if not self.threads:
            with self._globals_restored():
                return list(map(one, range(len(rows))))
        pool = ThreadPoolExecutor(self.threads, "evenfeed-map")
        try:
            return list(pool.map(guarded, range(len(rows))))
        finally:
            pool.shutdown(cancel_futures=True)

    def _on_plain_rows(self, rows: Rows, records: list[Any]) -> list[Any]:
        """`_on_each` without any option. A quick function costs less than a call of ours would."""
        fn, results = self.fn, list[Any]()
        with blame(self, rows, 0) as place:
            for at, given in enumerate(records):
                place.at, records[at] = at, None
                returned = fn(row := given.copy())
                is_untouched = list(row) == list(given) and all(
                    map(is_, row.values(), given.values())
                )
                if is_untouched and type(returned) is dict and returned is not row:
                    is_flat = _IMMUTABLE.issuperset(map(type, returned.values()))
                    results.append(returned.copy() if is_flat else snapshot(returned))
                else:
                    results.append(self._changes(rows, at, given, row, returned))
        return results

    def _changes(self, rows: Rows, at: int, given: Any, row: Any, returned: Any) -> dict[str, Any]:
        """What a call has made of a row. `given` is a shallow copy of that from before."""

        def as_given() -> Any:
            return as_rows(rows[at : at + 1], self.format, self)[0]

        edits = self._edits(given, row, returned, as_given)
        result = snapshot({**edits, **self._result(row, returned)})
        deleted = given and given.keys() - row.keys()
        return dict.fromkeys(deleted, ABSENT) | result if deleted else result

    def _on_one(self, seed: int, rows: Rows, at: int, row: Any) -> dict[str, Any]:
        given = dict(row) if isinstance(row, dict) else {}
        with blame(self, rows, at):
            more = self._extras(int(rows.index[at]), [seed, int(rows.identity[at])])
            return self._changes(rows, at, given, row, self._call(row, *more))

    def _updated(self, rows: Rows, results: list[Any]) -> Rows:
        """The rows with what the function returned for each of them."""
        kept = dict(rows.without(self.remove_columns).columns)
        if self.format == "arrow":
            singles = [
                rows[at : at + 1].holding(self._columns(r, 1)) for at, r in enumerate(results)
            ]
            return rows.holding(kept | dict(Rows.concat(singles).columns))
        for name in kept.keys() & set().union(*results):
            if not all(name in result for result in results):
                for result, old in zip(results, columns.to_python(kept[name]), strict=True):
                    result.setdefault(name, old)
        made = kept | columns_from(results)
        gone = [n for n, c in made.items() if isinstance(c, list) and all(v is ABSENT for v in c)]
        return rows.holding(made).without(gone)

    def _edits(
        self, given: dict[str, Any], now: Any, returned: Any, as_given: Callable[[], Any]
    ) -> dict[str, Any]:
        """The columns that a function has changed in place. `given` is a shallow copy from before.

        Changes inside a value are looked for only if the function returns nothing, since one that
        returns columns may have used the value as scratch space.
        """
        if returned is now or not isinstance(now, dict):
            return {}
        names = [name for name, value in now.items() if given.get(name, ABSENT) is not value]
        if returned is None:
            before = as_given()
            names += [n for n in now.keys() & before.keys() if not is_same(before[n], now[n])]
        return {name: now[name] for name in names if name not in self.remove_columns}

    def _after_collate(self, collate: Callable[[Rows], Batches], seed: int, rows: Rows) -> Batches:
        batches = collate(rows)
        return lambda run, valid: self._on_batch(seed, batches(run, valid), rows.holding({})[run])

    def _on_batch(self, seed: int, batch: Item, rows: Rows) -> Item:
        require_columns(self, self.remove_columns, batch)
        given = batch.copy()
        with self._globals_restored(), blame(self, rows):
            result = self._result(
                given,
                self._call(given, *self._extras(batch.index, [seed, *rows.identity.tolist()])),
            )
        kept = {name: value for name, value in given.items() if name not in self.remove_columns}
        return batch.holding(kept | snapshot(result))

    def _call(self, *arguments: Any) -> Any:
        if self.on_error == "raise":
            return self.fn(*arguments)
        try:
            return self.fn(*arguments)
        except Exception as error:
            raise _FailureError from error

    def _extras(self, index: Any, seed: list[int]) -> list[Any]:
        """The arguments after the row. This also seeds the global generators, if that is wanted."""
        if self.seed_globals:
            import torch

            bits = seed_from(*seed)
            random.seed(bits)
            np.random.seed(bits % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(bits >> 64)
        return [index] * self.with_index + ([np.random.default_rng(seed)] if self.with_rng else [])

    def _globals_restored(self) -> contextlib.AbstractContextManager[None]:
        if not self.seed_globals:
            return contextlib.nullcontext()
        import torch  # noqa: F401  (whose generator is about to be seeded)

        return RandomState()

    def _result(self, argument: Any, result: Any) -> Mapping[str, Any]:
        """The columns that a function returned. Handing its input back undoes no removal."""
        same = result is argument
        if isinstance(result, (pa.Table, pa.RecordBatch)):
            result = columns_of(result)
        if result is not None and not isinstance(result, Mapping):
            raise TypeError(f"{self} must return a dict of columns, not a {type(result).__name__}.")
        if same and result is not None:
            return {
                name: value for name, value in result.items() if name not in self.remove_columns
            }
        return result or {}

    def _columns(self, result: Mapping[str, Any], count: int) -> dict[str, Column]:
        for name, values in result.items():
            sized = isinstance(values, Sized) and getattr(values, "ndim", 1) > 0
            if not sized or isinstance(values, (str, bytes, Mapping)) or len(values) != count:
                raise ValueError(
                    f"{self} got {count} rows, and must return as many values for {name!r}. "
                    "Use Filter or FlatMap to change the number of rows."
                )
        return {name: as_column(values) for name, values in result.items()}
