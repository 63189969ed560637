"""One source of a named mix, and the place that it has reached in earlier legs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.epoch import elastic, virtual
from pipeline.epoch.cuts import placed
from pipeline.epoch.legs import Leg
from pipeline.planning import nodes, order
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Slice
from pipeline.planning.shape import Shape
from pipeline.planning.steering import Cut
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS
from stages.repeat import Repeat


class Progress(NamedTuple):
    """What a named mix gave in one leg. A loader state holds it."""

    done: int  # the rows of the whole run so far, as `until` counts them
    first_end: int | None  # where a first phase that had no number for `until` ended
    slots: int  # how far the pattern of `Shares` has got
    sources: tuple[tuple[str, int | None, Any], ...]  # name, batch size, and items on each rank


class _Again(Repeat):
    """What a mix puts after a source, which may end in `Collate`."""

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Repeat(takes_collated=True),)


class Member:
    """A source as an endless stream, from where it stood when this leg began."""

    def __init__(self, name: str, stages: tuple[Any, ...], context: Context) -> None:
        self.name, self._stages = name, stages
        traits = Traits.of(stages)
        self.batch_size, self._endless = Shape(stages).batch_size, bool(traits.endless)
        inside = context.but(
            path=(*context.path, name), names=(*context.names, name), legs=(), cuts={}
        )
        self._context = inside if traits.split else inside.but(rank=0, world_size=1)
        self.ranks = self._context.world_size
        stages = self._stages if self._endless else (*self._stages, _Again())
        legs = _merged(self._own_legs(context.legs, bool(traits.split)))
        if context.virtual_ranks and (length := virtual.pack_length(stages)):
            # The ranks never change, but the packs' length may. It takes the batch size's place.
            self._context = virtual.after_packs(stages, legs, self._context)
            self.batch_size, legs = length, []
        # On the same ranks a source just goes on, and needs to know nothing of the other ranks.
        self._given = Leg(self.ranks, self.batch_size, 0)
        if legs and legs[-1][:2] == self._given[:2]:
            self._given = legs.pop()
        self._repeated, self._legs = stages, tuple(legs)
        self._whole = elastic.bind(stages, self._context)
        self._chain = elastic.bind(stages, self._context, tuple(legs)) if legs else self._whole
        self._key = context.epoch, context.passes, self.ranks, context.settings, tuple(legs)
        plans = self._chain(self._context.rank)
        self.source: Plan = plans[0]
        self.stream: Any = plans[-1]
        self.plan = self._rest_of(self.stream)

    def _rest_of(self, stream: Plan) -> Plan:
        given = self._given.steps_of(self._context.rank)
        return Slice(stream, given) if given else stream

    def steered(self, cuts: Sequence[Cut]) -> Member:
        """This source without some rows. The cuts count its items from where this leg began."""
        given = self._given.steps_of(self._context.rank)
        own = [cut._replace(item=cut.item + given) for cut in cuts if cut.blocked]
        if not own:
            return self
        if self._legs:
            raise ValueError(
                f"Rows of {self.name!r} cannot be blocked: its batch size has changed."
            )
        context = self._context.but(cuts=placed(self._repeated, own, self._context))
        other = copy.copy(self)
        other.plan = self._rest_of(context.bind(self._repeated)[-1])
        return other

    def size_before_repeat(self) -> int | None:
        """How many items one pass over all ranks comes to, for a source with its own `Repeat`."""
        endless = Traits.of(self._stages).endless
        if not isinstance(endless, Repeat):
            return None
        once = [Repeat(1) if stage is endless else stage for stage in self._stages]
        last = elastic.bind(once, self._context.but(rank=0, world_size=1, given_tokens={}))(0)[-1]
        return last.size

    def left(self) -> list[int]:
        """How many items each rank has left of the first pass."""
        sizes = self._first_passes(self._chain, self._key)
        return [max(size - self._given.steps_of(rank), 0) for rank, size in enumerate(sizes)]

    def size(self) -> int:
        """The number of items in a whole pass, over all ranks."""
        return min(sum(self._first_passes(self._whole, (*self._key[:-1], ()))), ENDLESS)

    def first_pass(self, limit: int) -> int:
        """This rank's items in a whole pass, or `limit` if there are that many."""
        return self._whole(self._context.rank)[len(self._stages) - 1].count(limit)

    def is_empty(self) -> bool:
        """Whether this rank has no items. For a small source, all ranks give the same answer."""
        if self.plan.layout.source_rows >= 64 * self.ranks:
            return not self.stream.count(1)
        plans = (self._chain(rank)[-1] for rank in range(self.ranks))
        key = "is empty", self._key, self._context.window_parts
        return self._context.once(key, lambda: not all(plan.count(1) for plan in plans))

    def mark(self) -> order.Mark:
        """Stands for the stages that order its rows."""

        def ordering() -> order.Ordering:
            return order.ordering(self._stages, self._whole(0)[: len(self._stages)])

        def differs(saved: list[Any]) -> str | None:
            how = order.difference(saved, ordering())
            advice = "New files or another order join as a source with a new name"
            return how and f"another source {self.name!r}, whose state {how}. {advice}"

        return order.Mark(
            lambda: order.describe(ordering()), differs, inner=lambda saved: [(saved, ordering())]
        )

    def _first_passes(self, chain: Any, key: Any) -> list[int]:
        if self._endless:
            return [ENDLESS] * self.ranks
        ranks, key = range(self.ranks), ("sizes", key, self._context.window_parts)
        return self._context.once(key, lambda: [chain(r)[-1].in_first_pass for r in ranks])

    def _own_legs(self, legs: Sequence[Leg], split: bool) -> list[Leg]:
        return [
            Leg(leg.world_size if split else 1, size, items)
            for leg in legs
            for name, size, items in Progress(*leg.mixed).sources
            if name == self.name
        ]


def _merged(legs: Sequence[Leg]) -> list[Leg]:
    """Legs in which neighbours with the same ranks and batch size are one."""
    merged: list[Leg] = []
    for leg in legs:
        if merged and merged[-1][:2] == leg[:2]:
            last = merged.pop()
            leg = leg._replace(
                steps=tuple(last.steps_of(r) + leg.steps_of(r) for r in range(leg[0]))
            )
        merged.append(leg)
    return merged
