"""Rows of like length into batches of a like number of tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.datatypes import is_list, is_numeric
from pipeline.data.ragged import refuse_null
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.arranging import UnfitRowError, arranged
from pipeline.stage.base import Batching
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints


@dataclasses.dataclass(frozen=True, repr=False)
class BatchByTokens(Batching):
    """Batches whose rows, padded to their longest, have at most `max_tokens` tokens.

    Ranks are evened by whole steps of filler.

    Args:
        column: It holds lists, or numbers that are the rows' lengths, such as a clip's frames.
        max_length: Where `Collate` will cut the rows. Without it, a row over the budget is an
            error.
        window: The rows that are sorted by length together. Their batches come in a random order.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"input_ids": [1] * n} for n in (1, 6, 2, 5, 2)))
    >>> sorted([len(ids) for ids in batch["input_ids"]] for batch in rows | BatchByTokens(10))
    [[2, 1], [5, 2], [6]]
    """

    max_tokens: int
    _: dataclasses.KW_ONLY
    column: str = "input_ids"
    max_length: int | None = None
    window: int | None = None
    seed: int = 0
    version: str | int | None = None

    def __post_init__(self) -> None:
        self._require_count("max_tokens")
        self._require_count("max_length", optional=True)
        self._require_count("window", optional=True)
        self._require_count("seed", least=0)

    def measure(self, rows: pa.RecordBatch) -> pa.Array:
        values = rows[self.column]
        return (
            pc.list_value_length(values)
            if is_list(values.type)
            else pc.ceil(values).cast(pa.int64())
        )

    def arrange(self, facts: Ints, rng: np.random.RandomState) -> Iterator[Ints]:
        lengths = np.clip(facts, 1, self.max_length)
        order = np.argsort(-lengths, kind="stable")
        if (longest := lengths[order[0]]) > self.max_tokens:
            fix = "Raise max_tokens, or give this stage and Collate a max_length."
            raise UnfitRowError(int(order[0]), f"alone has {longest} tokens. {fix}")
        fitting, edges = (self.max_tokens // lengths[order]).tolist(), [0]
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
        lengths = self._census(
            upstream, context, self._measured, [self.column], ("tokens", self.column)
        )
        plan = arranged(lengths, self, context, width=self.max_tokens)
        plan.order_key = {
            "max_tokens": self.max_tokens,
            "max_length": self.max_length,
            **(plan.order_key or {}),
        }
        return plan

    def _measured(self, rows: Rows) -> pa.Array:
        values = rows.arrow(self.column, self)
        refuse_null(values, rows, self.column, self)
        if not (is_list(values.type) or is_numeric(values.type)):
            raise TypeError(
                f"{self} needs lists or numbers in column {self.column!r}, not {values.type}."
            )
        return super()._measured(rows.holding({self.column: values}))
