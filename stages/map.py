"""Changing rows with a function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column
from pipeline.data.rows import Item, Rows, columns_from, columns_of, require_columns
from pipeline.planning.context import Context
from pipeline.planning.layout import Batches
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.stage.base import Stage, blame
from pipeline.stage.functions import (
    FORMATS,
    as_batch,
    as_column,
    as_rows,
    require_function,
    snapshot,
)
from pipeline.stage.traits import Traits
from pipeline.util.integers import seed_from


@dataclasses.dataclass(frozen=True, repr=False)
class Map(Stage):
    """Updates each row with the columns that `fn` returns. After `Collate`, `fn` gets the batch.

    A batched function gets many rows as columns, treats each on its own, and keeps their count.
    `with_rng` also passes a numpy generator (or a list of them) seeded by `seed`, the row and the
    epoch. `seed_globals` seeds `random`, numpy and torch in that way instead, and restores them.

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
    with_rng: bool = False
    seed_globals: bool = False
    seed: int = 0

    _follows_collate = True

    def __post_init__(self) -> None:
        require_function(self, self.fn)
        self._require_choice("format", FORMATS)
        self._settle("remove_columns", self.remove_columns or ())
        self._require_names("remove_columns")
        self._require_count("seed", least=0)
        if self.seed_globals and self.batched:
            raise ValueError(
                "Map cannot seed the global generators for each row of a batched function. "
                "Use with_rng=True, which passes a generator per row."
            )

    def _traits(self, upstream: Traits) -> Traits:
        drawing = (self,) if self.with_rng or self.seed_globals else ()
        return upstream.but(python=self, random=upstream.random + drawing)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        # Two random maps in a recipe must not draw the same numbers.
        earlier = len(Traits.of(context.upstream).random)
        seed = seed_from("map", self.seed, earlier, context.epoch, *context.passes)
        if collate := upstream.layout.collate:
            plan = Plan(upstream)
            after = functools.partial(self._after_collate, collate, seed)
            plan.layout = upstream.layout.but(schema=None, collate=after)
            return plan
        upstream.layout.require(self, self.remove_columns)
        return Mapped(upstream, functools.partial(self._apply, seed), content_key=self)

    def _apply(self, seed: int, rows: Rows) -> Rows:
        kept = dict(rows.without(self.remove_columns).columns)
        seeds = [[seed, identity] for identity in rows.identity.tolist()]
        return (self._on_all if self.batched else self._on_each)(rows, kept, seeds)

    def _on_all(self, rows: Rows, kept: dict[str, Column], seeds: list[list[int]]) -> Rows:
        rng = [[np.random.default_rng(each) for each in seeds]] if self.with_rng else []
        batch = as_batch(rows, self.format, self)
        given = set(batch) if isinstance(batch, dict) else set()
        with blame(self, rows.index):
            result = self._result(batch, self.fn(batch, *rng))
        kept = {name: c for name, c in kept.items() if name not in given or name in batch}
        return rows.holding(kept | self._columns(result, len(rows)))

    def _on_each(self, rows: Rows, kept: dict[str, Column], seeds: list[list[int]]) -> Rows:
        results = []
        with self._globals_restored():
            for at, row in enumerate(as_rows(rows, self.format, self)):
                given = set(row) if isinstance(row, dict) else set()
                with blame(self, rows.index[at : at + 1]):
                    result = snapshot(self._result(row, self._call(row, seeds[at])))
                deleted = given and given.difference(row)
                results.append(dict.fromkeys(deleted, ABSENT) | result if deleted else result)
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

    def _after_collate(self, collate: Callable[[Rows], Batches], seed: int, rows: Rows) -> Batches:
        batches = collate(rows)
        return lambda run, valid: self._on_batch(seed, batches(run, valid), rows.holding({})[run])

    def _on_batch(self, seed: int, batch: Item, rows: Rows) -> Item:
        require_columns(self, self.remove_columns, batch)
        given = batch.copy()
        with self._globals_restored(), blame(self, rows.index):
            result = self._result(given, self._call(given, [seed, *rows.identity.tolist()]))
        kept = {name: value for name, value in given.items() if name not in self.remove_columns}
        return batch.holding(kept | snapshot(result))

    def _call(self, argument: Any, seed: list[int]) -> Any:
        if self.seed_globals:
            import torch

            bits = seed_from(*seed)
            random.seed(bits)
            np.random.seed(bits % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(bits >> 64)
        rng = [np.random.default_rng(seed)] if self.with_rng else []
        return self.fn(argument, *rng)

    @contextlib.contextmanager
    def _globals_restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            if self.seed_globals:
                import torch

                restore.callback(random.setstate, random.getstate())
                restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
                restore.callback(torch.set_rng_state, torch.get_rng_state())
            yield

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
