"""Virtual ranks: what precedes a `GlobalBatch` is planned for a number of ranks that it states.

So the rows of an update do not depend on the job. A real rank reads some of the virtual ranks'
streams side by side, and `updates.py` says which of their items it takes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pipeline.epoch.cuts import placed
from pipeline.epoch.journal import Change, Journal
from pipeline.epoch.legs import Leg
from pipeline.epoch.ramp import Ramp
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.shape import Shape
from pipeline.planning.steering import Cut
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, ceil_div
from pipeline.util.memo import lazy
from pipeline.util.warning import CostWarning, warn

_MOST_WINDOW_PARTS = 8
_SURELY_ENOUGH_ROWS = 64  # for each virtual rank


class VirtualRanks:
    """The plans of the stages before a recipe's `Gather`, after some legs of the epoch."""

    def __init__(self, recipe: Shape, context: Context, legs: tuple[Leg, ...]) -> None:
        ((place, self.gather),) = recipe.find(nodes.Gather)
        self.count = self.gather.virtual_ranks if recipe.split else 1
        self.legs = legs
        self.stages = _with_even_shares(recipe.stages[:place])
        self.shape = Shape(self.stages)
        self.share_a_stream = self.count > 1 and _are_dealt_to_the_end(self.shape)
        self.pack_length = pack_length(self.stages)

        own = context.but(path=(*context.path, place))
        self.most_parts = own.setting("window parts", _MOST_WINDOW_PARTS)
        self.divides_fixed = own.setting("divides fixed shuffles", False)
        if context.world_size > self.count:
            own.once("warned", lambda: _warn_of_repeats(recipe.stages[place], self.count, context))

        self._world_size, self._peer = context.world_size, context.peer
        self._own = self.read_by(context.rank)
        self._earlier_steps = sum(leg.steps for leg in legs)
        context, skipped = self._going_on(self._virtual(context))
        self.ramp = self._ramp(context.epoch, skipped)
        if cuts := self._cuts(context):
            context = context.but(cuts=placed(self.stages, cuts, context))
        self._context = context
        self._common = context.bind(self.stages[: self.shape.split_place])
        self.chain = functools.cache(self._bind)

    def _virtual(self, context: Context) -> Context:
        """The context of the first virtual rank that a real one reads."""
        return context.but(
            rank=self._own[0],
            world_size=self.count,
            virtual_ranks=self.count,
            window_parts=1 if self.share_a_stream else min(self.count, self.most_parts.value),
            divides_fixed=self.divides_fixed.value,
            streams=len(self._own),
        )

    def _going_on(self, context: Context) -> tuple[Context, int]:
        """The context in which each stream goes on after the legs, and the items to skip of it.

        A named mix goes by the place of each source. Packs go by their tokens, since their length
        may have changed. All else goes by its items.
        """
        if self.legs and self.legs[-1].mixed is not None:
            return context.but(legs=self.legs), 0
        if self.pack_length:
            packs = [leg._replace(steps=leg.taken) for leg in self.legs]
            return after_packs(self.stages, packs, context), 0
        return context, sum(leg.taken for leg in self.legs)

    def _ramp(self, epoch: int, skipped: int) -> Ramp:
        sizes = self.gather.sizes
        if epoch:  # which has the last size all through
            sizes = {0: sizes[max(sizes)]}
        each = {start: size // self.count for start, size in sizes.items()}
        return Ramp(each, self._earlier_steps, skipped)

    def _cuts(self, context: Context) -> list[Cut]:
        """The journal's changes so far, each at the item of a virtual rank from which it holds."""
        cuts = []
        for change in context.journal.changes if context.journal else ():
            if change.epoch > context.epoch:
                break
            is_earlier = change.epoch < context.epoch
            item = 0
            if not is_earlier and change.step < self._earlier_steps:
                self._require_known_effect(change, context.journal)
            elif not is_earlier:
                item = self.ramp.items_in(change.step - self._earlier_steps)
            cuts.append(Cut(item, is_earlier, change.weights, change.blocked, change.settings))
        return cuts

    def _require_known_effect(self, change: Change, journal: Journal) -> None:
        """Raise if only the recipe of an earlier leg can tell what one of its changes did."""
        mix = self.shape.weave
        later = journal.changes[journal.changes.index(change) :]
        still_holds = bool(change.weights) and all(each.weights != {} for each in later)
        if change.gaps or (still_holds and mix and mix.has_phases):
            raise ValueError(
                "Rows were blocked in this epoch, or a phase was given new weights, so the run's "
                "size, packs and sources cannot change as it resumes. Use the recipe of that time."
            )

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
        for place, repeat in self.shape.find(nodes.Repeat) if self.count > 1 else ():
            if repeat.times < ENDLESS or place < self.shape.split_place:
                continue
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
    shape, traits = Shape(stages), Traits.of(stages)
    ends_in_packs = shape.at(shape.ordering_places[-1], nodes.Join)
    return traits.token_run if ends_in_packs and traits.endless else None


def after_packs(stages: Sequence[Stage], legs: Sequence[Leg], context: Context) -> Context:
    """The context for stages with a `pack_length`. A leg has such a length, and counts packs."""
    ranks = range(context.world_size)
    tokens = tuple(sum((leg.batch_size or 0) * leg.steps_of(r) for leg in legs) for r in ranks)
    path = *context.path, Shape(stages).ordering_places[-1]
    return context.but(given_tokens={path: tokens})


def _are_dealt_to_the_end(shape: Shape) -> bool:
    """Whether the virtual ranks' items take turns in one stream, which is then read only once."""
    for place, split in shape.find(nodes.Split):
        return split.is_in_step and shape.keeps_positions(place + 1, len(shape.stages))
    return False


def _with_even_shares(stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages, with a split that follows a weighted mix dealing its rows one by one.

    The shares hold in any run of the mix, but not among rows from distant parts of it.
    """
    shape = Shape(stages)
    for place, split in shape.find(nodes.Split) if shape.weave and shape.weave.holds_shares else ():
        if shape.keeps_positions(1, place) and shape.keeps_positions(place + 1, len(stages)):
            return [*stages[:place], split.dealing_items(), *stages[place + 1 :]]
    return stages


def _warn_of_repeats(stage: Stage, count: int, context: Context) -> None:
    warn(
        CostWarning,
        f"{stage} has {count} virtual ranks, and the job has {context.world_size} real ones. "
        "The updates are right, but several ranks decode and tokenize the same rows. For a "
        f"new run, state virtual_ranks={context.world_size}, or the largest world size to come.",
    )
