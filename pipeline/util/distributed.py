"""Finding this process's rank, and the little that ranks say to each other."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Topology(NamedTuple):
    """A data-parallel rank and the number of them."""

    rank: int = 0
    world_size: int = 1


def process_group() -> Any:
    """`torch.distributed` if it is running, else None. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def detect(group: Any = None) -> Topology:
    """The rank in a group or torch.distributed, else torchrun's, else 0 of 1."""
    if dist := process_group():
        return Topology(dist.get_rank(group), dist.get_world_size(group))
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Topology(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Topology()


@dataclasses.dataclass(frozen=True)
class Team:
    """The ranks that work together. By default it is one rank alone, which never communicates."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any) -> Team:
        """The members of a process group, or of the default one."""
        return cls(*detect(group), group) if process_group() else cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, ()  # a worker or helper process is no member

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            process_group().all_gather_object(values, value, group=self.group)
        return values

    def divide(self, tasks: Sequence[T], costs: Sequence[int]) -> list[T]:
        """This rank's part of some tasks, such that the ranks' costs are about equal."""
        loads = [(0, rank) for rank in range(self.size)]
        mine = []
        for number in sorted(range(len(tasks)), key=lambda number: -costs[number]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[number], rank))
            if rank == self.rank:
                mine.append(number)
        return [tasks[number] for number in sorted(mine)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after a block. If one fails in it, all do, so that none hangs."""
        try:
            yield
        except Exception as error:
            self.share(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.share("")):
            if failure:
                raise RuntimeError(f"prepare() failed on rank {rank} with {failure}")
