"""Keeping some rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.census.counted import Kept
from pipeline.data.rows import Rows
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

    An expression is much the quicker, and its census reads only the columns that it names.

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

    def _traits(self, upstream: Traits) -> Traits:
        traits = self._counting(upstream, past_random=isinstance(self.predicate, pc.Expression))
        if isinstance(self.predicate, pc.Expression):
            return traits
        return traits.running(self).but(in_bulk=self if self.batched else traits.in_bulk)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        schema, reads = upstream.layout.schema, None
        if isinstance(self.predicate, pc.Expression) and schema is not None:
            reads = context.once("reads", lambda: Expression(self.predicate, self).reads(schema))
        elif self._upstream_traits(context).random:
            reads = Expression(self.predicate, self).among(upstream.layout.known_columns)
        return Kept(
            self._census(upstream, context, self._keeps, reads, self), context, "filtered out"
        )

    def _keeps(self, rows: Rows) -> pa.Array:
        if isinstance(self.predicate, pc.Expression):
            return pa.array(Expression(self.predicate, self).keeps(rows).view(np.uint8))
        answers = self._answers(rows)
        if any(isinstance(answer, Mapping) for answer in answers):
            raise TypeError(f"{self} returns a dict, as a Map would. It must return True or False.")
        with blame(self, rows):
            return pa.array(np.fromiter(map(bool, answers), np.uint8))

    def _answers(self, rows: Rows) -> list[Any]:
        """What the function says of each row."""
        if not self.batched:
            answers = []
            for at, row in enumerate(as_rows(rows, self.format, self)):
                with blame(self, rows, at):
                    answers.append(self.predicate(row))
            return answers
        batch = as_batch(rows, self.format, self)
        with blame(self, rows):
            answers = self.predicate(batch)
        if isinstance(answers, Mapping):
            return [answers]
        together = np.asarray(answers)
        if together.shape != (len(rows),):
            raise ValueError(f"{self} got {len(rows)} rows, and must return as many booleans.")
        return list(together.tolist())
