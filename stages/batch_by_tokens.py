"""Rows of like length into batches of a like number of tokens."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.datatypes import is_list, is_numeric
from pipeline.data.fields import IDS
from pipeline.data.ragged import refuse_null
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.arranging import RowError, arranged
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints

_ROUNDING = 1e-6  # so that ten clips of 0.1 seconds fit in one, also as 32-bit floats


@dataclasses.dataclass(frozen=True, repr=False)
class BatchByTokens(Stage):
    """Batches whose rows, padded to their longest, have at most `max_tokens` tokens.

    To even the ranks, one with too few batches cuts its last ones into more.

    Args:
        column: It holds lists, or numbers that are the rows' lengths, such as a clip's seconds.
            Those and the budget may be floats.
        max_rows: The most rows in a batch, however short they are.
        max_length: Where `Collate` will cut the rows. Without it, a row over the budget is an
            error.
        window: The rows that are sorted by length together. Their batches come in a random order.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"input_ids": [1] * n} for n in (1, 6, 2, 5, 2)))
    >>> sorted([len(ids) for ids in batch["input_ids"]] for batch in rows | BatchByTokens(10))
    [[2, 1], [5, 2], [6]]
    """

    max_tokens: float
    _: dataclasses.KW_ONLY
    column: str = "input_ids"
    max_length: int | None = None
    max_rows: int | None = None
    window: int | None = None
    seed: int = 0
    version: str | int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.max_tokens, float) and 0 < self.max_tokens < math.inf):
            self._require_count("max_tokens")
        self._require_count("max_rows", optional=True)
        self._require_count("max_length", optional=True)
        self._require_count("window", optional=True)
        self._require_count("seed", least=0)

    def measure(self, rows: pa.RecordBatch) -> pa.Array:
        values = rows[self.column]
        return pc.list_value_length(values) if is_list(values.type) else values

    def arrange(self, facts: Ints, rng: np.random.RandomState) -> Iterator[Ints]:
        is_whole = facts.dtype.kind == "i"
        lengths = np.clip(facts, 1 if is_whole else self.max_tokens / len(facts), self.max_length)
        order = np.argsort(-lengths, kind="stable")
        if (longest := lengths[order[0]]) > self.max_tokens:
            fix = "Raise max_tokens, or give this stage and Collate a max_length."
            raise RowError(int(order[0]), f"alone has {longest:.10g} tokens. {fix}")
        budget = self.max_tokens if is_whole else self.max_tokens * (1 + _ROUNDING)
        fitting = (
            (budget // lengths[order])
            .astype(np.int64)
            .clip(max=self.max_rows or len(facts))
            .tolist()
        )
        edges = [0]
        while edges[-1] < len(order):
            edges.append(min(edges[-1] + fitting[edges[-1]], len(order)))
        for batch in rng.permutation(len(edges) - 1).tolist():
            yield order[edges[batch] : edges[batch + 1]]

    @property
    def columns_read(self) -> str:
        return self.column

    def _traits(self, upstream: Traits) -> Traits:
        return self._counting(upstream).but(batched=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        keeping = context.setting("keeps fractions", True)
        has_fractions = keeping.value and self._may_have_fractions(upstream.layout.schema)
        measure = functools.partial(self._lengths, np.float64 if has_fractions else np.int64)
        key = "lengths" if has_fractions else "tokens", self.column
        lengths = self._census(upstream, context, measure, [self.column], key)
        width = self.max_rows or (None if has_fractions else math.ceil(self.max_tokens))
        plan = arranged(lengths, self, context, width)
        options = {"max_tokens": self.max_tokens, "max_length": self.max_length}
        options |= {"max_rows": self.max_rows} if self.max_rows else {}
        plan.order_key = {**options, **(plan.order_key or {}), keeping.name: keeping}
        return plan

    def _may_have_fractions(self, schema: pa.Schema | None) -> bool:
        if schema is None or self.column not in schema.names:
            return not self.column.endswith(IDS)
        kind = schema.field(self.column).type
        return not (is_list(kind) or pa.types.is_integer(kind))

    def _lengths(self, dtype: type, rows: Rows) -> pa.Array:
        values = rows.arrow(self.column, self)
        refuse_null(values, rows, self.column, self)
        if not (is_list(values.type) or is_numeric(values.type)):
            raise TypeError(
                f"{self} needs lists or numbers in column {self.column!r}, not {values.type}."
            )
        lengths = self._measured(rows.holding({self.column: values})).to_numpy()
        return pa.array((np.ceil(lengths) if dtype is np.int64 else lengths).astype(dtype))
