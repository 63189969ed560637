"""Keeping some rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.census.counted import Kept
from pipeline.data.rows import Rows
from pipeline.planning import nodes
from pipeline.planning.chance import by_chance, stale
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.stage.functions import FORMATS, as_batch, as_rows, require_function
from pipeline.stage.traits import Traits
from stages.filter.expressions import Expression


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Filter(Stage):
    """Keeps the rows for which a function or a `pyarrow.compute` expression is true.

    An expression is much the quicker, and its census reads only the columns that it names. A
    filter may follow a random `Map` if it reads no column which that one, or a later one, writes.

    >>> from stages import FromIterable
    >>> odd = FromIterable(lambda: ({"x": x} for x in range(5))) | Filter(lambda row: row["x"] % 2)
    >>> len(odd), odd.meta.dropped
    (2, 3)
    """

    predicate: Callable[[Any], Any] | pc.Expression
    batched: bool = False
    _: dataclasses.KW_ONLY
    format: Literal["python", "numpy", "arrow"] = "python"
    version: str | int | None = None

    def __post_init__(self) -> None:
        self._require_choice("format", FORMATS)
        if not isinstance(self.predicate, pc.Expression):
            require_function(self, self.predicate)

    def _show(self, value: Any) -> str:
        if isinstance(value, pc.Expression):
            return " ".join(str(value).split())[:80]
        return super()._show(value)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Expand(),)

    def _traits(self, upstream: Traits) -> Traits:
        traits = self._counting(upstream, past_random=True)
        if isinstance(self.predicate, pc.Expression):
            return traits
        return traits.running(self).but(in_bulk=self if self.batched else traits.in_bulk)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        schema, reads = upstream.layout.schema, None
        if isinstance(self.predicate, pc.Expression) and schema is not None:
            reads = context.once("reads", lambda: Expression(self.predicate, self).reads(schema))
        return Kept(
            self._census(upstream, context, self._keeps, reads, self), context, "filtered out"
        )

    def _keeps(self, rows: Rows) -> pa.Array:
        random = by_chance(rows)
        if isinstance(self.predicate, pc.Expression):
            expression = Expression(self.predicate, self)
            for name in expression.among(random):
                raise stale(self, random[name], name)
            return pa.array(expression.keeps(rows).view(np.uint8))
        answers = self._answers(rows, random)
        if any(isinstance(answer, Mapping) for answer in answers):
            raise TypeError(f"{self} returns a dict, as a Map would. It must return True or False.")
        with blame(self, rows):
            return pa.array(np.fromiter(map(bool, answers), np.uint8))

    def _answers(self, rows: Rows, random: Mapping[str, str]) -> list[Any]:
        """What the function says of each row. It may not look at the `random` columns."""
        if random and self.format == "arrow":
            name = min(random)
            raise stale(self, random[name], name)
        if not self.batched:
            answers = []
            for at, row in enumerate(as_rows(rows, self.format, self)):
                with blame(self, rows, at):
                    answers.append(self.predicate(_Guarded(row, self, random) if random else row))
            return answers
        batch = as_batch(rows, self.format, self)
        with blame(self, rows):
            answers = self.predicate(_Guarded(batch, self, random) if random else batch)
        if isinstance(answers, Mapping):
            return [answers]
        together = np.asarray(answers)
        if together.shape != (len(rows),):
            raise ValueError(f"{self} got {len(rows)} rows, and must return as many booleans.")
        return list(together.tolist())


class _Guarded(Mapping[str, Any]):
    """A row or a batch that raises when one of its random columns is looked at."""

    def __init__(self, given: Mapping[str, Any], stage: Filter, random: Mapping[str, str]) -> None:
        self._given, self._stage, self._random = given, stage, random

    def __getitem__(self, name: str) -> Any:
        if name in self._random:
            raise stale(self._stage, self._random[name], name)
        return self._given[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)
