"""Refusing a mix of packed sources that misses its shares of tokens.

Weights count packs. A source that is packed and then repeated ends each pass with a short pack on
each rank, so a small one gives fewer tokens than its weight says.
"""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, ancestry
from pipeline.planning.weave import Weave
from pipeline.stage.traits import Traits
from pipeline.util.sizes import SIZES
from stages.pack.plans import Packs

_MOST_PACKS = 13  # in a pass; with more, one short pack moves no share by the tolerance


class TokenShares:
    """Checks each packed source once, when its second pass begins. That takes no measuring."""

    def __init__(self, mix: Weave, sources: Sequence[Plan], context: Context) -> None:
        self._mix = mix
        self.unchecked: dict[int, Packs] = {}
        for number, source in enumerate(() if mix.gives_each_once or context.peer else sources):
            packs = [plan for plan in ancestry(source) if isinstance(plan, Packs)]
            is_stated = Traits.of(mix.sources[number]).endless  # by a Repeat of its own
            if len(packs) == 1 and not packs[0].endless and not is_stated:
                self.unchecked[number] = packs[0]

    def check(self, number: int, item: int) -> None:
        """Take note that a source has got to one of its items."""
        packs, reached = self.unchecked.get(number), min(item, _MOST_PACKS + 1)
        if packs is None:
            return
        ended = packs.count(reached + 1) <= reached
        if ended and packs.size:
            self._require_share(number, packs.last_pack_waste())
        if ended or reached > _MOST_PACKS:
            self.unchecked.pop(number, None)

    def _require_share(self, number: int, waste: float) -> None:
        for weights in filter(None, (phase.weights for phase in self._mix.phases)):
            share = weights[number] / sum(weights)
            given = share * (1 - waste) / (1 - share * waste)
            if share - given > SIZES.share_tolerance:
                name = self._mix.name_of(number)
                raise ValueError(
                    f"Source {name} of {self._mix} gives this rank about {given:.0%} of its tokens "
                    f"for a share of {share:.0%}, since each pass over it ends in a short pack. "
                    "Put Repeat() before its Pack, or after it if shares of packs are meant.",
                )
