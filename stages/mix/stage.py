"""Several sources as one."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

from pipeline.core import Pipeline, Source
from pipeline.planning import order
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.traits import Traits
from pipeline.util.integers import (
    ENDLESS,
)
from stages.mix.weaving import Woven
from stages.repeat import Passes


@dataclasses.dataclass(frozen=True, repr=False)
class Mix(Source):
    """The rows of several pipelines, woven so that their shares hold all through the epoch.

    Without weights, every row comes once. Weights count rows, and need `until`: `"first"` stops
    when a source runs out, `"all"` when the last one has, and a number after so many rows. A source
    that runs out starts again, with a new order if it has a `Shuffle`. `index` counts through the
    sources as if they were one.

    >>> from stages import FromIterable
    >>> a, b = FromIterable(lambda: [{"x": "a"}] * 6), FromIterable(lambda: [{"x": "b"}])
    >>> [len(Mix([a, b], [2, 1], until)) for until in ("first", "all", 100)]
    [3, 9, 100]
    """

    pipelines: Sequence[Pipeline]
    weights: Sequence[float] | None = None
    until: Literal["first", "all"] | int | None = None
    _: dataclasses.KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        given = () if isinstance(self.pipelines, Pipeline) else tuple(self.pipelines)
        if not given or not all(isinstance(each, Pipeline) for each in given):
            raise TypeError("Mix takes a list of one or more pipelines.")
        self._settle("pipelines", given)
        self._require_count("seed", least=0)
        if isinstance(self.until, numbers.Number):
            self._require_count("until", least=0)
        else:
            self._require_choice("until", ("first", "all", None))
        if self.weights is not None:
            weights = tuple(map(float, self.weights))
            self._settle("weights", weights)
            usable = any(weights) and all(0 <= weight < math.inf for weight in weights)
            if len(weights) != len(given) or not usable:
                raise ValueError(
                    f"Mix needs a weight of 0 or more for each of its {len(given)} pipelines, and "
                    f"not all 0, but got {list(weights)}."
                )
            if self.until is None:
                raise ValueError(
                    "Mix with weights needs until: 'first', 'all' or a number of rows."
                )
        self._traits(Traits())

    @property
    def _inner(self) -> Sequence[Pipeline]:
        return self.pipelines

    def _show(self, value: Any) -> str:
        return f"{len(value)} sources" if value is self.pipelines else super()._show(value)

    def _traits(self, upstream: Traits) -> Traits:
        each = [pipeline._traits_so_far() for pipeline in self.pipelines]
        for traits in each:
            self._require_rows(traits)
            if traits.endless and (self.weights is None or self.until == "all"):
                raise ValueError(
                    f"{self} would never end, because of {traits.endless}. Remove that, and give "
                    "Mix weights and a number for until: it repeats its sources by itself."
                )
        if all(traits.endless for traits in each) and self.until == "first":
            raise ValueError(f"No source of {self} runs out. Give until a number of rows.")
        splits = {t.split and dataclasses.replace(t.split, level="shard") for t in each}
        if len(splits) > 1:
            raise ValueError(
                f"The sources of {self} are split differently. Put SplitByNode after Mix."
            )
        merged = {
            field.name: next(filter(None, (getattr(traits, field.name) for traits in each)), None)
            for field in dataclasses.fields(Traits)
        }
        random = tuple(stage for traits in each for stage in traits.random)
        multiplied = merged["multiplied"] or (None if self.until in (None, "first") else self)
        traits = Traits().but(**merged).but(random=random, multiplied=multiplied, reordered=self)
        stated = self.weights is not None and isinstance(self.until, int)
        traits = traits if stated else traits.needing_length(self)
        return traits.but(endless=None, quota=self if stated and traits.counted else None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        sources, firsts, orders = [], [], []
        for number, pipeline in enumerate(self.pipelines):
            inside, stages = context.but(path=(*context.path, number)), pipeline._stages
            chain = inside.bind(stages)
            end = inside.but(path=(*inside.path, len(stages)), upstream=stages)
            sources.append(Passes(chain[-1], ENDLESS, end))
            firsts.append(chain[-1])
            orders.append(order.ordering(stages, chain))
        context.once("warned", lambda: self._warn_of_twins(firsts))
        plan = Woven(sources, firsts, functools.partial(self._counts, firsts), self.seed, context)
        plan.most = self.until if isinstance(self.until, int) else ENDLESS
        options = {"weights": self.weights, "until": self.until, "seed": self.seed}
        plan.order_key = options | {"sources": _sources_mark(orders)}
        return plan

    def _warn_of_twins(self, plans: list[Plan]) -> None:
        seen: dict[tuple[Any, ...], int] = {}
        for number, (pipeline, plan) in enumerate(zip(self.pipelines, plans, strict=True)):
            traits, rows = pipeline._traits_so_far(), plan.layout.source_rows
            for stage in (traits.shuffled, *traits.random) if rows > 1 else ():
                key = type(stage), getattr(stage, "seed", None), rows
                if key[1] is not None and seen.setdefault(key, number) != number:
                    warnings.warn(
                        f"Sources {seen[key]} and {number} of {self} have as many rows, and the "
                        f"same seed in {stage}, so they draw the same order or random numbers. "
                        "Give each its own seed, or name them, as in Mix({'a': ..., 'b': ...}).",
                        stacklevel=1,
                    )
                    return

    def _counts(self, plans: list[Plan]) -> list[int]:
        """How many rows to take from each source."""
        stated = self.weights is not None and isinstance(self.until, int)
        sizes = [plan.count(1) if stated else plan.size for plan in plans]
        split = plans[0].layout.split
        if self.weights is not None:
            most = max(self.weights)
            weights = [Fraction(each / most).limit_denominator(10**9) for each in self.weights]
        elif isinstance(self.until, int):
            weights = [Fraction(size) for size in sizes]
        else:
            return sizes
        for number, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
            if not size and (weight or not any(weights)) and self.until not in ("first", 0):
                where = " on some rank; put SplitByNode after Mix" if split else ""
                raise ValueError(f"Source {number} of {self} has a share, but no rows{where}.")
        shares = [weight / (sum(weights) or 1) for weight in weights]
        ends = [size / share for size, share in zip(sizes, shares, strict=True) if share]
        total = self.until
        if not isinstance(total, int):
            total = math.floor(min(ends)) if total == "first" else math.ceil(max(ends))
        counts = [math.floor(total * share) for share in shares]
        by_remainder = sorted(range(len(sizes)), key=lambda n: counts[n] - total * shares[n])
        for number in by_remainder[: total - sum(counts)]:
            counts[number] += 1
        return counts


def _sources_mark(orders: list[order.Ordering]) -> order.Mark:
    """Stands for the stages that order each source's rows."""

    def differs(saved: list[Any]) -> str:
        if len(saved) != len(orders):
            return f"{len(saved)} sources"
        found = enumerate(map(order.difference, saved, orders))
        return next(
            f"another source {number}, whose state {text}" for number, text in found if text
        )

    return order.Mark(
        lambda: [[order.first_values(plan) for _, plan in each] for each in orders],
        lambda: list(map(order.describe, orders)),
        differs,
    )
