"""What a stage is told when it plans: the epoch, the rank, and what its pipeline remembers."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.planning import nodes
from pipeline.planning.handed import Handed
from pipeline.planning.layout import Layout
from pipeline.planning.order import Code, Setting
from pipeline.planning.plan import Plan, Root
from pipeline.planning.shape import Shape
from pipeline.planning.steering import Cut, steered
from pipeline.storage.reads import Reads, watch
from pipeline.util import jobs
from pipeline.util.distributed import Team
from pipeline.util.memo import Recent, Record

T = TypeVar("T")


class WorkNeededError(Exception):
    """Planning would have to read rows, which the context forbids."""


class CallingThreadNeededError(Exception):
    """Planning in the background would have to run a user's function."""


class Activity:
    """What goes on for one rank's epoch, and outlasts a call of `steer`.

    Attributes:
        plans: The `CensusPlan`s that are measuring.
        unsteered: The plans that no change has touched, which the next change need not make again.
        windows: If a loop is about to go on with other plans, the windows that it has loaded.
        workers: Processes that can measure rows: see `torch/measuring.py`.
        row_seconds: How long it has lately taken to make a row.
    """

    def __init__(self) -> None:
        self.plans: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unsteered: dict[Any, tuple[Any, Plan]] = {}
        self.windows: dict[Any, Any] | None = None
        self.workers: Any = None
        self.row_seconds: float | None = None
        self.progress: jobs.Progress | None = None
        self.resuming = False
        self._peer: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Activity, ()

    @contextlib.contextmanager
    def waited_for(self, resuming: bool = False) -> Iterator[None]:
        """A block that a user waits for. It shows progress, and stores what was measured."""
        if self.progress is not None:
            yield
            return
        self.progress = jobs.Progress(desc="Census", unit=" rows", delay=jobs.PATIENCE)
        self.resuming = resuming
        try:
            yield
        finally:
            self.progress.close()
            self.progress, self.resuming = None, False
            for plan in list(self.plans):
                plan.save()

    def turn_to_peer(self, rank: Any) -> None:
        """Hold the windows of only one other rank at a time."""
        if rank != self._peer:
            self._peer = rank
            for plan in list(self.plans):
                if plan.peer not in (None, rank):
                    self.plans.discard(plan)
                    plan.close()

    def close(self) -> None:
        """Store what was measured, and let go of files and rows."""
        for plan in list(self.plans):
            plan.close()


@dataclasses.dataclass(frozen=True, eq=False)
class Context(Record):
    """The circumstances of one stage's plan."""

    memory: dict[Any, Any]  # outlives epochs: sources' sizes, censuses
    epoch: int = 0
    passes: tuple[int, ...] = ()  # which pass of each Repeat or Mix downstream this is
    names: tuple[str, ...] = ()  # which source of each named Mix downstream this is
    rank: int = 0
    world_size: int = 1
    peer: bool = False  # whether this is another rank's plan, which is only counted
    legs: tuple[Any, ...] = ()  # what a named Mix has given in this epoch: see `epoch/legs.py`

    settings: tuple[Setting, ...] = ()  # those that a loaded state has brought along
    # Before a `GlobalBatch`, `rank` and `world_size` are virtual: see `epoch/virtual.py`.
    virtual_ranks: int = 0  # 0 elsewhere
    window_parts: int = 1  # a virtual rank has one such part of each default window
    divides_fixed: bool = False  # whether that goes for a fixed shuffle too, as in old states
    streams: int = 1  # the virtual ranks that this process reads side by side
    # By the path of a `Join`, the tokens that earlier legs have taken on each rank.
    given_tokens: Mapping[Any, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    handed: Handed = dataclasses.field(
        default_factory=Handed
    )  # what a later stage asks of this one

    journal: Any = None  # the run's changes: see `epoch/journal.py`
    cuts: Mapping[Any, Sequence[Cut]] = dataclasses.field(default_factory=dict)  # by path

    team: Team = dataclasses.field(default_factory=Team)
    may_read: bool = True
    observe: Callable[[Any, Plan], None] | None = None
    saved_facts: Mapping[Any, Code] | None = None  # to plan by another code's: `epoch/edits.py`
    activity: Activity = dataclasses.field(default_factory=Activity)
    path: tuple[Any, ...] = ()  # the stage's place in the recipe, through any Mix
    upstream: tuple[Any, ...] = ()  # the stages before it

    def once(self, name: Any, make: Callable[[], T]) -> T:
        """Something that this stage needs to make only once, for all epochs and ranks."""
        key = (self.path, name)
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]  # type: ignore[no-any-return]

    def setting(self, name: str, default: Any) -> Setting:
        """A parameter of this stage's order: that of the loaded state, or else the default."""
        saved = (each for each in self.settings if each[:2] == (self.path, name))
        return next(saved, Setting(self.path, name, default))

    def window(self, stated: Any, default: int) -> Any:
        """A stage's `window` for its `order_key`: as it is stated, or else as a `Setting`."""
        return stated or self.setting("window", default)

    def recent(self, name: str, most: int) -> Recent:
        """A small cache that this stage shares among its ranks and passes."""
        most += max(most // 8, 2) * (self.streams - 1)
        return self.once((name, most), lambda: Recent(most))

    def bind(self, stages: Sequence[Any], done: Sequence[Plan] = ()) -> list[Plan]:
        """A plan for each stage. `done` holds those of the first stages, if they are known."""
        plans, shape = list(done), Shape(stages)
        last_fixed = self._last_fixed(shape)
        last_store = max((place for place, _ in shape.find(nodes.Store)), default=0)
        for place in range(len(plans), len(stages)):
            here = self.but(path=(*self.path, place), upstream=tuple(stages[:place]))
            if place <= last_fixed:
                here = here.but(window_parts=1)
            if place < last_store:  # the stored rows are the same for any ranks, and for any run
                here = here.but(virtual_ranks=0, window_parts=1, settings=())
            plans.append(here._planned(stages[place], plans[-1] if plans else None))
            if cuts := self.cuts.get(here.path):
                plans[-1] = steered(plans[-1], cuts, here, stages[place])
            if place == last_fixed:
                plans[-1].layout = plans[-1].layout.but(window_parts=self.window_parts)
            if self.observe:
                self.observe(stages[place], plans[-1])
        return plans

    def _planned(self, stage: Any, upstream: Plan | None) -> Plan:
        """A stage's plan. That of a virtual rank is kept, unless a cut is upstream."""
        is_own_stream = self.virtual_ranks and not (self.passes or self.peer or self.observe)
        *outer, place = self.path
        is_cut = any((*outer, earlier) in self.cuts for earlier in range(place + 1))
        if not is_own_stream or is_cut:
            return stage._plan(upstream or Root(0, Layout()), self)  # type: ignore[no-any-return]
        given = self.given_tokens.get(self.path)
        ranks = self.rank, self.world_size
        key = self.path, upstream, ranks, self.legs, given, self.handed, self.may_read
        then, plan = self.activity.unsteered.get(key, (None, None))
        if plan is None or not (then is stage or then == stage):
            plan = stage._plan(upstream or Root(0, Layout()), self)
            self.activity.unsteered[key] = stage, plan
        return plan

    def upstream_with(self, **asked: Any) -> Plan:
        """The upstream of this stage, planned again with something `Handed` to it."""
        context = self.but(path=self.path[:-1], handed=self.handed._replace(**asked))
        return context.bind(self.upstream)[-1]

    def on_other_rank(self, rank: int) -> Plan:
        """The upstream of this stage as another rank has it, which is only to be counted."""
        return self.but(path=self.path[:-1], rank=rank, peer=True).bind(self.upstream)[-1]

    def _last_fixed(self, shape: Shape) -> int:
        """The place of the last stage whose order must not depend on virtual ranks, or else -1."""
        if self.window_parts == 1 or self.divides_fixed:
            return -1
        fixed = (place for place, node in shape.find(nodes.Permute) if node.is_fixed)
        return max((place for place in fixed if place < shape.split_place), default=-1)

    def watched(self, *own: Any) -> tuple[Reads, ...]:
        """What the functions of `running` read as they run."""
        return self.once("reads of functions", lambda: tuple(map(watch, self.running(*own))))

    def running(self, *own: Any) -> list[Any]:
        """The stages that make this one's rows, back to any that are stored, with `own`."""
        return list(_running((*self.upstream, *own)))

    def about_to_read(self, python: bool = False) -> None:
        """Called before planning reads any row. `python` says that a user's code will run."""
        if not self.may_read:
            raise WorkNeededError
        if python and jobs.in_background():
            raise CallingThreadNeededError


def _running(stages: Sequence[Any]) -> Iterator[Any]:
    shape = Shape(stages)
    for place in reversed(range(len(stages))):
        if shape.at(place, nodes.Store):
            return
        if not shape.at(place, nodes.Source):
            yield stages[place]
    for inner in shape.weave.sources if shape.weave else ():
        yield from _running(inner)
