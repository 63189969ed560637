"""Virtual ranks: what precedes a `GlobalBatch` is planned for a number of ranks that it states.

So the rows of an update do not depend on the job. A real rank reads some of the virtual ranks'
streams side by side, and `updates.py` says which of their items it takes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from pipeline.epoch.cuts import placed
from pipeline.epoch.legs import Leg
from pipeline.epoch.ramp import Ramp
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.steering import Cut
from pipeline.stage.base import Split, Stage, cuts_runs
from pipeline.stage.traits import Traits, split_place
from pipeline.util.integers import ceil_div
from pipeline.util.memo import lazy

_MOST_WINDOW_PARTS = 8
_SURELY_ENOUGH_ROWS = 64  # for each virtual rank


class VirtualRanks:
    """The plans of `stages` for each virtual rank of `stage`, after some legs of the epoch."""

    def __init__(
        self, stages: Sequence[Stage], stage: Any, context: Context, legs: tuple[Leg, ...]
    ) -> None:
        count: int = stage._virtual_ranks(Traits.of(stages))
        updating = context.but(path=(*context.path, len(stages)))
        self.most_parts = updating.setting("window parts", _MOST_WINDOW_PARTS)
        self.divides_fixed = updating.setting("divides fixed shuffles", False)
        self.count, self.legs, self.stages = count, legs, _with_even_shares(stages)
        self._world_size, self._peer = context.world_size, context.peer
        self._own, self._split = self.read_by(context.rank), split_place(stages)
        self.share_a_stream = count > 1 and _are_dealt_to_the_end(self.stages)
        context = context.but(
            rank=self._own[0],
            world_size=count,
            virtual_ranks=count,
            window_parts=1 if self.share_a_stream else min(count, self.most_parts.value),
            divides_fixed=self.divides_fixed.value,
            streams=len(self._own),
        )
        # Each stream goes on where the legs have left it: a named mix by the place of each source,
        # packs by their tokens, since their length may have changed, and all else by its items.
        self.pack_length, self.skipped = pack_length(stages), 0
        if legs and legs[-1].mixed is not None:
            context = context.but(legs=legs)
        elif self.pack_length:
            packs = [leg._replace(steps=leg.taken) for leg in legs]
            context = after_packs(stages, packs, context)
        else:
            self.skipped = sum(leg.taken for leg in legs)
        sizes = {0: stage._sizes[max(stage._sizes)]} if context.epoch else stage._sizes
        self._earlier_steps = sum(leg.steps for leg in legs)
        each = {start: size // count for start, size in sizes.items()}
        self.ramp: Ramp = Ramp(each, self._earlier_steps, self.skipped)
        if cuts := self._cuts(context):
            context = context.but(cuts=placed(self.stages, cuts, context))
        self._context, self._common = context, context.bind(self.stages[: self._split])
        self.chain = functools.cache(self._bind)

    def _cuts(self, context: Context) -> list[Cut]:
        """The journal's changes so far, each at the item of a virtual rank from which it holds."""
        cuts = []
        for change in context.journal.changes if context.journal else ():
            if change.epoch > context.epoch:
                break
            is_earlier = change.epoch < context.epoch
            if not is_earlier and change.step < self._earlier_steps:
                raise ValueError(
                    "The run was steered in this epoch, so its size, packs and mix cannot change "
                    "as it resumes. Use the recipe of that time, and give it new weights by steer."
                )
            item = 0 if is_earlier else self.ramp.items_in(change.step - self._earlier_steps)
            cuts.append(Cut(item, is_earlier, change.weights, change.blocked, change.settings))
        return cuts

    def read_by(self, rank: int) -> range:
        """The virtual ranks that a real rank takes items from."""
        count, world_size = self.count, self._world_size
        return range(rank * count // world_size, ceil_div((rank + 1) * count, world_size))

    def plan(self, number: int) -> Plan:
        """The last plan of a virtual rank."""
        return self.chain(number)[-1]

    @lazy
    def undivided(self) -> list[Plan]:
        """The plans of the one stream that the virtual ranks take turns in, if they share one."""
        return self._context.but(rank=0, world_size=1, cuts=self._undivided_cuts).bind(
            self.stages, self._common
        )

    @property
    def _undivided_cuts(self) -> Any:
        """After the split, that stream has the items of all virtual ranks."""
        return {
            path: [cut._replace(item=cut.item * self.count) for cut in cuts]
            for path, cuts in self._context.cuts.items()
        }

    @property
    def dealt_rows(self) -> int:
        """The width of the items that the split deals."""
        return self._common[-1].layout.width

    def require_rows_to_repeat(self) -> None:
        """Raise if some virtual rank has nothing to repeat, so that no update would be full."""
        places = range(self._split + 1, len(self.stages) if self.count > 1 else 0)
        for place in (
            n for n in places if Traits.of(self.stages[: n + 1]).endless is self.stages[n]
        ):
            rows = self.plan(self._own[0]).layout.source_rows
            numbers = range(self.count) if rows < _SURELY_ENOUGH_ROWS * self.count else self._own
            if not all(self.chain(number)[place].count(1) for number in numbers):
                raise ValueError(
                    f"{self.stages[place]} has nothing to repeat on some of the {self.count} "
                    f"virtual ranks, since {self.stages[0]} gives too few rows. Give GlobalBatch "
                    "fewer virtual_ranks, or put Repeat() before SplitByNode(level='sample')."
                )

    def _bind(self, number: int) -> list[Plan]:
        context = self._context.but(rank=number, peer=self._peer or number not in self._own)
        return context.bind(self.stages, self._common)


def pack_length(stages: Sequence[Stage]) -> int | None:
    """The length of the packs that some stages end in, if those are cut from an endless stream."""
    place = _last_to_order(stages)
    upstream = Traits.of(stages[:place])
    return stages[place]._token_run(upstream) if upstream.endless else None


def after_packs(stages: Sequence[Stage], legs: Sequence[Leg], context: Context) -> Context:
    """The context for stages with a `pack_length`. A leg has such a length, and counts packs."""
    ranks = range(context.world_size)
    tokens = tuple(sum((leg.batch_size or 0) * leg.steps_of(r) for leg in legs) for r in ranks)
    return context.but(pack_start=((*context.path, _last_to_order(stages)), tokens))


def _last_to_order(stages: Sequence[Stage]) -> int:
    return max(place for place, stage in enumerate(stages) if not (place and stage._is_rowwise))


def _keep_places(stages: Sequence[Stage], start: int, stop: int) -> bool:
    """Whether every row is at the same position before and after a run of the stages."""
    counted = Traits.of(stages[:stop]).uneven is not Traits.of(stages[:start]).uneven
    return not counted and all(s._is_rowwise or cuts_runs(s) for s in stages[start:stop])


def _are_dealt_to_the_end(stages: Sequence[Stage]) -> bool:
    """Whether the virtual ranks' items take turns in one stream, which is then read only once."""
    place = split_place(stages)
    split = stages[place] if place < len(stages) else None
    dealt = isinstance(split, Split) and split._in_step
    return dealt and _keep_places(stages, place + 1, len(stages))


def _with_even_shares(stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages, with a split that follows a weighted mix dealing its rows one by one.

    The shares hold in any run of the mix, but not among rows from distant parts of it.
    """
    place = split_place(stages)
    split: Any = stages[place] if 0 < place < len(stages) else None
    if not split or not getattr(stages[0], "_follows_shares", False):
        return stages
    dealing = [*stages[:place], dataclasses.replace(split, level="sample"), *stages[place + 1 :]]
    return dealing if _keep_places(stages, 1, place) and _are_dealt_to_the_end(dealing) else stages
