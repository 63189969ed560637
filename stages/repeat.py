"""Going through the rows again."""

from __future__ import annotations

import dataclasses

from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.short_passes import passes_of
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS


@dataclasses.dataclass(frozen=True, repr=False)
class Repeat(Stage):
    """The upstream `times` over, or without end. A `Shuffle` upstream gives each pass a new order.

    >>> from stages import Batch, FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(3)))
    >>> [batch["x"] for batch in rows | Repeat(2) | Batch(4)]
    [[0, 1, 2, 0], [1, 2]]
    """

    times: int | None = None

    def __post_init__(self) -> None:
        self._require_count("times", least=0, optional=True)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Repeat(ENDLESS if self.times is None else self.times),)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.endless:
            raise ValueError(
                f"{self} cannot follow {upstream.endless}, which never ends. Remove one."
            )
        if self.times is None:
            is_steady = not (upstream.reshuffled or upstream.multiplied)
            upstream = upstream.but(endless=self, continuous=self, counted=None)
            upstream = upstream.but(steady=self if is_steady else None)
        return upstream.but(multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        plan = passes_of(upstream, ENDLESS if self.times is None else self.times, context)
        plan.order_key = {"times": self.times}
        return plan
