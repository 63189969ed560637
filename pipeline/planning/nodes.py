"""The few kinds of thing that a stage can do to a stream.

Each stage lowers to one node or several, in its `_nodes`. `Filter`, `FlatMap` and `Holdout` are all
an `Expand`, for example, and a user's stage with `select` and `transform` is a `Permute` and then a
`Map`. The machinery goes by the nodes, and never by the stage: see `shape.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from pipeline.util.distributed import Topology
from pipeline.util.integers import ENDLESS


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """What all kinds have in common. The defaults are the cautious ones."""

    is_rowwise: ClassVar[bool] = False
    """Whether rows stay in their order, and what comes of each depends on that row alone."""

    takes_collated: bool = dataclasses.field(default=False, kw_only=True)
    """Whether its items may be collated batches."""

    def stride(self, world_size: int) -> int | None:
        """How many upstream items make one of this node's, if it takes them in their order."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Source(Node):
    """Rows begin here."""

    is_lazy: bool = dataclasses.field(default=False, kw_only=True)
    """Whether its files are counted only as they are read."""


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Node):
    """Each item becomes one other."""

    is_rowwise = True

    reads_neighbours: bool = False
    steerable: tuple[str, ...] = ()  # the stage's fields that may change in mid-run
    batch_size: int | None = None  # the most rows that its function is to get at once
    threads: int | None = None  # that its function may run on
    tokenizing: Callable[[], Any] | None = None  # gives an object with the `encoder` that it uses

    def stride(self, world_size: int) -> int | None:
        return None if self.reads_neighbours else 1


@dataclasses.dataclass(frozen=True, eq=False)
class Expand(Node):
    """Each row becomes any number of rows, which may be none."""

    is_rowwise = True


@dataclasses.dataclass(frozen=True, eq=False)
class Store(Node):
    """The rows are kept in files, which serve any ranks and any run."""

    is_rowwise = True


@dataclasses.dataclass(frozen=True, eq=False)
class Permute(Node):
    """The items come in another order. Unless it is `by_place`, some may come twice or never."""

    by_place: bool = False  # whether each comes once, in an order that depends on no row's values
    is_fixed: bool = False  # whether that order is the same in all epochs


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(Node):
    """A run of the items."""

    start: int = 0
    stop: int = ENDLESS

    @property
    def is_limit(self) -> bool:
        """Whether it only ends the stream."""
        return self.start == 0 and self.stop < ENDLESS


@dataclasses.dataclass(frozen=True, eq=False)
class Group(Node):
    """Rows become batches."""

    size: int | None = None  # that of a batch, if batches are plain runs of rows
    resized: Callable[[int], Any] | None = None  # then it gives the stage with another size

    def stride(self, world_size: int) -> int | None:
        return self.size


@dataclasses.dataclass(frozen=True, eq=False)
class Join(Node):
    """Documents become packs of tokens."""

    has_separator: bool = False  # whether it puts a token of its own between documents


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(Node):
    """All that precedes it is gone through again."""

    times: int = ENDLESS


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Node):
    """From here on each rank has a stream of its own."""

    deals: Literal["runs", "items", "parts of batches"]
    is_even: bool  # whether all ranks take the same number of steps
    topology: Callable[[], Topology]  # this process's, as it is stated or detected when called
    dealing_items: Callable[[], Any]  # gives the stage that deals items one by one instead
    group: int | None = None  # the ranks that it is among: see `distributed.name_group`

    @property
    def is_in_step(self) -> bool:
        """Whether the ranks go through the upstream side by side."""
        return self.deals != "runs"

    def stride(self, world_size: int) -> int | None:
        return world_size if self.is_in_step or world_size == 1 else None


@dataclasses.dataclass(frozen=True, eq=False)
class Gather(Node):
    """The streams of some virtual ranks become updates: see `epoch/virtual.py`."""

    sizes: Mapping[int, int]  # the items in an update, by the update at which each size begins
    micro: int | None  # the most rows in a micro-batch
    remainder: Literal["keep", "pad", "drop"]
    virtual_ranks: int  # if the recipe has a split; without one there is 1
    targets: Any  # what a loss counts: see `data/targets.py`
    is_balanced: bool  # whether a rank's rows in an update are sorted by their cost
