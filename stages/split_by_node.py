"""Giving each rank its part."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Selection, Slice
from pipeline.stage.base import Split
from pipeline.stage.traits import Traits
from pipeline.util import distributed
from pipeline.util.distributed import Topology
from pipeline.util.integers import ENDLESS, Ints, span
from stages.batch.stage import Batch


@dataclasses.dataclass(frozen=True, repr=False)
class SplitByNode(Split):
    """This rank's part: a contiguous run (`"shard"`), or every `world_size`-th item (`"sample"`).

    After `Batch` it deals whole batches, or with `split_batches` cuts each across the ranks. Ranks
    take equal steps, by filler if need be, unless `even` is false. The rank is by default that of
    `group` or torch.distributed, then torchrun's, then 0 of 1.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(5)))
    >>> [(row["x"], row.valid) for row in rows | SplitByNode(1, 2, level="sample")]
    [(1, True), (3, True), (3, False)]
    """

    rank: int | None = None
    world_size: int | None = None
    level: Literal["shard", "sample"] = "shard"
    even: bool = True
    split_batches: bool = False
    group: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._require_count("rank", least=0, optional=True)
        self._require_count("world_size", optional=True)
        self._require_choice("level", ("shard", "sample"))
        if self.rank is not None and self.world_size is not None:
            self._topology()

    def __getstate__(self) -> dict[str, Any]:
        if self.group is None:
            return vars(self)
        return {**vars(self), **self._topology()._asdict(), "group": None}  # groups do not pickle

    def _topology(self) -> Topology:
        rank, world_size = self.rank, self.world_size
        if rank is None or world_size is None:
            found = distributed.detect(self.group)
            if rank is None and world_size not in (None, 1, found.world_size):
                raise ValueError(
                    f"{self} needs a rank too, since this job has {found.world_size} processes."
                )
            world_size = world_size or found.world_size
            rank = found.rank % world_size if rank is None and found.rank >= 0 else rank
        if rank is None or not 0 <= rank < world_size:
            raise ValueError(
                f"SplitByNode: rank {rank} is outside a world of size {world_size}. "
                "Ranks go from 0 to world_size - 1."
            )
        return Topology(rank, world_size)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.split:
            raise ValueError(
                f"{self} is a second split, after {upstream.split}. Remove one of them."
            )
        if self.split_batches:
            if not isinstance(upstream.batched, Batch):
                raise ValueError(
                    f"{self} cuts the batches of a Batch. Put Batch before SplitByNode."
                )
            self._require_divisible(upstream.batched.size, self.world_size or 1)
        elif upstream.endless and self.level == "shard":
            why = "an endless stream cannot be cut into runs, though level='sample' can deal it"
            self._refuse(upstream.endless, why, "before")
        return upstream.but(split=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        rank, world_size = context.rank, context.world_size
        plan: Plan
        if self.split_batches:
            self._require_divisible(upstream.layout.width, world_size)
            plan = _Cut(upstream, rank, world_size)
        elif self.level == "sample":
            plan = Slice(upstream, rank, ENDLESS, world_size)
        else:
            plan = Slice(upstream, *(_run_start(upstream, r, world_size) for r in (rank, rank + 1)))
        plan.lost = -upstream.dropped() if rank else 0  # rank 0 answers for what all have in common
        plan.order_key = ["batches" if self.split_batches else self.level, self.even]
        return plan

    def _require_divisible(self, size: int, world_size: int) -> None:
        if size % world_size:
            raise ValueError(
                f"{self} cannot cut batches of {size} into {world_size} equal parts. "
                f"Make the batch size a multiple of {world_size}."
            )


def _run_start(plan: Plan, rank: int, world_size: int) -> int:
    """The first ranks take the items left over, but a short last batch stays in the last step."""
    length, longer = divmod(plan.size, world_size)
    if length and longer and rank < world_size:
        short = plan.sizes(span(plan.size - 1, plan.size))[0] < plan.layout.width
        longer -= bool(short)
    return rank * length + min(rank, longer)


class _Cut(Selection):
    """One rank's rows of every batch."""

    def __init__(self, upstream: Plan, rank: int, world_size: int) -> None:
        super().__init__(upstream, upstream.size)
        self.layout = upstream.layout.but(width=upstream.layout.width // world_size)
        self.full, self._rank, self._world_size = upstream.full, rank, world_size

    def sizes(self, items: Ints) -> Ints:
        return np.asarray(self._start(items, self._rank + 1) - self._start(items, self._rank))

    def locate(self, positions: Ints) -> Ints:
        items, slots = np.divmod(positions, self.layout.width)
        return np.asarray(
            items * self.upstream.layout.width + self._start(items, self._rank) + slots
        )

    def _start(self, items: Ints, rank: int) -> Any:
        sizes = self.upstream.sizes(items)
        if self.layout.remainder == "pad":
            return sizes.clip(max=rank * self.layout.width)
        return sizes // self._world_size * rank + (sizes % self._world_size).clip(max=rank)
