"""Finding this process's rank, and the little that ranks say to each other."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import os
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Each launcher's variables for the rank, the world size, the local rank and the local size. One
# launcher may start another, so the innermost comes first. Slurm's are those of a job step: a batch
# script has SLURM_NTASKS too, although it is one process.
_LAUNCHERS = [
    names.split()
    for names in (
        "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE "
        "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
        "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE",
    )
]


_GROUP_HOLDERS: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class Topology(NamedTuple):
    """A data-parallel rank and the number of them."""

    rank: int = 0
    world_size: int = 1


class DataParallel(NamedTuple):
    """The ranks that a recipe is split among. It may travel to a worker and back."""

    world_size: int = 1
    group: int | None = None  # see `name_group`

    def sum(self, value: int) -> int:
        """The sum of every rank's value, by one all-reduce."""
        if self.world_size == 1:
            return value
        team = Team.of(named_group(self.group))
        if team.size % self.world_size:
            found = f"a process group of {team.size}" if process_group() else "no process group"
            raise RuntimeError(
                f"An update's targets and loss_weight need a sum over {self.world_size} ranks, but "
                f"there is {found}. Call torch.distributed.init_process_group first, and give "
                "SplitByNode the data-parallel group if that is not the whole job."
            )
        torch, dist = sys.modules["torch"], process_group()
        backend = str(dist.get_backend_config(team.group))
        with _own_device(team.group):
            total = torch.tensor(
                value, device="cpu" if "cpu:" in backend else backend.split(":")[0]
            )
            dist.all_reduce(total, group=team.group)
        return int(total) * self.world_size // team.size  # tensor-parallel ranks have equal values


def name_group(holder: Any) -> int:
    """A number by which this process finds an object's `group` again. Groups do not pickle."""
    _group_of(holder.group)  # which all ranks have to do together, if it makes a new one
    _GROUP_HOLDERS[id(holder)] = holder
    return id(holder)


def named_group(name: int | None) -> Any:
    """The group that has a number from `name_group`, or None for the default one."""
    return getattr(_GROUP_HOLDERS.get(name), "group", None)


def process_group() -> Any:
    """`torch.distributed` if it is running, else None. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _group_of(given: Any) -> Any:
    """A process group, from itself or from a `DeviceMesh`, which remembers it."""
    if not hasattr(given, "get_group"):
        return given
    return (given._flatten() if given.ndim > 1 else given).get_group()


def detect(group: Any = None) -> Topology:
    """The rank in a group or torch.distributed, else the launcher's, else 0 of 1."""
    if dist := process_group():
        return Topology(dist.get_rank(_group_of(group)), dist.get_world_size(_group_of(group)))
    for rank, size, _, _ in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return Topology(int(os.environ[rank]), int(os.environ[size]))
    return Topology()


def local_ranks() -> int:
    """How many ranks the launcher started on this machine."""
    counts = next(filter(None, (os.environ.get(names[3]) for names in _LAUNCHERS)), "1")
    # Slurm lists all machines, as in "4(x2),3".
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    each = [int(count) for count, times in groups for _ in range(int(times or 1))]
    return each[min(int(os.environ.get("SLURM_NODEID", 0)), len(each) - 1)]


def _own_device(group: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes this rank's GPU the current one, if objects are about to travel through a GPU.

    NCCL sends them from the current device, which is GPU 0 on all ranks until `set_device`.
    """
    dist, cuda = process_group(), sys.modules["torch"].cuda
    backend = str(dist.get_backend_config(group))  # such as "cpu:gloo,cuda:nccl"
    if "nccl" not in backend or "cpu:" in backend or cuda.current_device():
        return contextlib.nullcontext()
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    local = next(filter(None, (os.environ.get(names[2]) for names in _LAUNCHERS)), dist.get_rank())
    device: contextlib.AbstractContextManager[Any] = cuda.device(
        bound or int(local) % cuda.device_count()
    )
    return device


@dataclasses.dataclass(frozen=True)
class Team:
    """The ranks that work together. By default it is one rank alone, which never communicates."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any) -> Team:
        """The members of a process group, or of the default one."""
        return cls(*detect(group), _group_of(group)) if process_group() else cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, ()  # a worker or helper process is no member

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with _own_device(self.group):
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
