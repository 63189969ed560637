"""Rows of like length into batches of a like number of tokens."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from pipeline.data.ragged import token_counts
from pipeline.planning.context import Context
from pipeline.planning.facts import CensusPlan
from pipeline.planning.plan import Plan
from pipeline.planning.windows import Regrouped
from pipeline.stage.base import Batching
from pipeline.stage.traits import Traits
from pipeline.util.integers import Ints, generator, runs


@dataclasses.dataclass(frozen=True, repr=False)
class BatchByTokens(Batching):
    """Batches whose rows, padded to their longest, have at most `max_tokens` tokens.

    Each window is sorted by the length of `column`, and its batches come in a random order. Give
    `max_length` if `Collate` will cut the rows. Ranks are evened by whole steps of filler.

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

    def __post_init__(self) -> None:
        self._require_count("max_tokens")
        self._require_count("max_length", optional=True)
        self._require_count("window", optional=True)
        self._require_count("seed", least=0)

    def _traits(self, upstream: Traits) -> Traits:
        self._require_census(upstream)
        return upstream.but(batched=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        measure = functools.partial(token_counts, self.column, self)
        lengths = CensusPlan(
            upstream, self, context, measure, [self.column], ("tokens", self.column)
        )
        window = self.window or upstream.layout.window()
        varies = Traits.of(context.upstream).reshuffled
        seed = (self.seed, context.epoch, *context.passes) if varies else (self.seed,)
        arrange = functools.partial(self._arrange, lengths, window, seed)
        plan = Regrouped(
            lengths, window, arrange, context, width=self.max_tokens, remainder="ragged"
        )
        plan.order_key = [self.max_tokens, self.max_length, window, self.seed, lengths.digest]
        return plan

    def _arrange(
        self, plan: CensusPlan, window: int, seed: tuple[int, ...], number: int, lengths: Ints
    ) -> tuple[Ints, Ints]:
        lengths = np.clip(lengths, 1, self.max_length)
        order = np.argsort(-lengths, kind="stable")
        if lengths[order[0]] > self.max_tokens:
            raise ValueError(
                f"{self}: source row {plan.source_row(number * window + int(order[0]))} alone has "
                f"{lengths[order[0]]} tokens. Raise max_tokens, or give this stage and Collate a "
                "max_length."
            )
        fitting, edges = (self.max_tokens // lengths[order]).tolist(), [0]
        while edges[-1] < len(order):
            edges.append(min(edges[-1] + fitting[edges[-1]], len(order)))
        shuffled = generator("batches", *seed, number).permutation(len(edges) - 1)
        sizes = np.diff(edges)[shuffled]
        return order[runs(np.array(edges)[shuffled], sizes)], sizes
