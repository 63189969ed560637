"""Giving each rank its part."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal

import numpy as np

from pipeline.census.facts import CensusPlan
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.handed import deals_files, ends_in_shuffle
from pipeline.planning.plan import Plan, ancestry
from pipeline.planning.shape import Shape
from pipeline.planning.shares import EqualRun, EveryNth, Share
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util import distributed
from pipeline.util.distributed import Topology
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from stages.batch.stage import Batch


@dataclasses.dataclass(frozen=True, repr=False)
class SplitByNode(Stage):
    """This rank's part: a contiguous run (`"shard"`), or every `world_size`-th item (`"sample"`).

    After `Batch` it deals whole batches, and a short last one stays in the last step.

    Args:
        rank: By default that of `group` or torch.distributed, then the launcher's (torchrun, mpirun
            or srun), then 0 of 1. It is looked up when the recipe is used, not when it is built.
        level: With `"shard"`, each byte is read about once, and runs differ by at most one item;
            a lazy source's files are dealt whole, evenly by their bytes.
            With `"sample"`, global batches are the same on any world size, but every rank decodes
            everything.
        even: With `False`, ranks may take unequal steps. That is for jobs without collectives.
        split_batches: Cuts each batch across the ranks, instead of dealing whole ones.
        group: With tensor parallelism, the data-parallel group, or those dimensions of a
            `DeviceMesh`. `gather`, `prepare` and an update's `targets` then keep to it.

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

    _group_name = None  # see `distributed.name_group`

    def __post_init__(self) -> None:
        self._require_count("rank", least=0, optional=True)
        self._require_count("world_size", optional=True)
        self._require_choice("level", ("shard", "sample"))
        if self.rank is not None and self.world_size is not None:
            self._topology()
        if self.group is not None:
            self._settle("_group_name", distributed.name_group(self))

    def __getstate__(self) -> dict[str, Any]:
        if self.group is None:
            return vars(self)
        return {**vars(self), **self._topology()._asdict(), "group": None}  # groups do not pickle

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        deals: Any = "items" if self.level == "sample" else "runs"
        if self.split_batches:
            deals = "parts of batches"
        dealing = functools.partial(dataclasses.replace, self, level="sample")
        return (nodes.Split(deals, self.even, self._topology, dealing, self._group_name),)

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
        elif upstream.phased and self.level == "shard":
            raise ValueError(
                f"{self} would give each rank other phases of {upstream.phased}. Use "
                "level='sample', or split each source of the mix."
            )
        in_runs = self.level == "shard" and not self.split_batches and self.world_size != 1
        if in_runs and upstream.lazy and not upstream.batched:  # each pass may deal other files
            upstream = upstream.but(reshuffled=(*upstream.reshuffled, self), uneven=self)
        elif in_runs and upstream.counted:
            upstream = upstream.but(runs_of=self)
        return upstream.but(split=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        rank, world_size = context.rank, context.world_size
        plan: Plan
        if self.split_batches:
            self._require_divisible(upstream.layout.width, world_size)
            plan = _Cut(upstream, rank, world_size)
        elif self.level == "sample" or world_size == 1:
            plan = EveryNth(upstream, rank, world_size)
        elif self._is_done_upstream(upstream, context):
            plan = Plan(context.upstream_with(share=Topology(rank, world_size)))
        elif self._upstream_traits(context).quota:
            plan = _MeasuredRun(upstream, rank, world_size)
        else:
            plan = EqualRun(upstream, rank, world_size)
        plan.layout = plan.layout.but(split=True)
        plan.order_key = {
            "level": "batches" if self.split_batches else self.level,
            "even": self.even,
        }
        return plan

    def _is_done_upstream(self, upstream: Plan, context: Context) -> bool:
        shape = Shape(context.upstream)
        return deals_files(shape) or (upstream.layout.takes_share and ends_in_shuffle(shape))

    def _require_divisible(self, size: int, world_size: int) -> None:
        if size % world_size:
            raise ValueError(
                f"{self} cannot cut batches of {size} into {world_size} equal parts. "
                f"Make the batch size a multiple of {world_size}."
            )


class _MeasuredRun(EqualRun):
    """A rank begins in mid-stream, so all that comes before is measured at once, on all cores."""

    def _before_counting(self) -> None:
        for plan in ancestry(self.upstream):
            if isinstance(plan, CensusPlan):
                plan.about_to_count_all()
                if not plan.is_stored():
                    plan.complete()


class _Cut(Share):
    """One rank's rows of every batch."""

    def __init__(self, upstream: Plan, rank: int, world_size: int) -> None:
        super().__init__(upstream)
        self.layout = upstream.layout.but(width=upstream.layout.width // world_size)
        self.rank, self._world_size = rank, world_size

    @lazy
    def full_items(self) -> int:
        return self.upstream.full_items

    def sizes(self, items: Ints) -> Ints:
        return np.asarray(self._start(items, self.rank + 1) - self._start(items, self.rank))

    def locate(self, positions: Ints) -> Ints:
        items, slots = np.divmod(positions, self.layout.width)
        return np.asarray(
            items * self.upstream.layout.width + self._start(items, self.rank) + slots
        )

    def _start(self, items: Ints, rank: int) -> Any:
        sizes = self.upstream.sizes(items)
        if self.layout.remainder == "pad":
            return sizes.clip(max=rank * self.layout.width)
        return sizes // self._world_size * rank + (sizes % self._world_size).clip(max=rank)
