"""`Pipeline`: a chain of stages, and everything that can be asked of one."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.data.rows import Item
from pipeline.epoch import elastic, resume
from pipeline.epoch.display import Explanation
from pipeline.epoch.explain import explain, preview
from pipeline.epoch.journal import Journal
from pipeline.epoch.legs import Leg
from pipeline.epoch.schedule import Meta, Schedule
from pipeline.epoch.state import journal_of, unwrapped, world_size_of
from pipeline.epoch.trace import trace
from pipeline.planning.context import Activity, Context
from pipeline.planning.order import Setting
from pipeline.planning.shape import Shape
from pipeline.runtime.stream import stream
from pipeline.stage.base import Stage, Swaps, Tail, stages_of
from pipeline.stage.source import BlockSource
from pipeline.stage.traits import Traits
from pipeline.storage.folder import Folder
from pipeline.util import distributed
from pipeline.util.distributed import Team, Topology
from pipeline.util.integers import ENDLESS
from pipeline.util.memo import lazy
from pipeline.writing.job import Target, Written, write

if TYPE_CHECKING:
    from pipeline.torch.dataset import TorchDataset


class Pipeline:
    """Stages joined by `|`. It never changes, and it reads nothing until it is asked something.

    >>> from stages import Batch, FromIterable, SplitByNode
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(5)))
    >>> recipe = rows | SplitByNode(rank=1, world_size=2) | Batch(2)
    >>> [(batch["x"], batch.valid.tolist()) for batch in recipe]
    [([3, 3], [True, False]), ([4], [True])]
    >>> len(recipe), recipe.meta.padding, recipe.meta.remainder
    (2, 1, 2)
    """

    _epoch = 0
    _journal = Journal()
    _topology_override: Topology | None = None

    def __init__(self, stages: tuple[Stage, ...]) -> None:
        stages = tuple(each._followed_by(stages[n:]) for n, each in enumerate(stages, 1))
        self._chain = stages
        self._traits_so_far()  # which raises if the stages cannot stand in this order

    def __or__(self, other: Stage | Tail) -> Pipeline:
        joined = Pipeline((*self._stages, *stages_of(other)))
        joined._epoch = self._epoch
        return joined

    def __iter__(self) -> Iterator[Item]:
        return stream(self._schedule())

    def __len__(self) -> int:
        return self._length(self._schedule())

    def __bool__(self) -> bool:
        return True  # or `if recipe:` would take a census

    def __repr__(self) -> str:
        return " | ".join(map(str, self._stages))

    def _repr_html_(self) -> str:
        return preview(self._stages, self._context())._repr_html_()

    @property
    def meta(self) -> Meta:
        """Exactly what this pipeline will yield."""
        return self._schedule().meta

    def at_epoch(self, epoch: int) -> Pipeline:
        """The same recipe in another epoch."""
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise ValueError(f"An epoch is an integer from 0 on, not {epoch!r}.")
        return self._variant(int(epoch), self._topology_override)

    def prepare(self, group: Any = None) -> Pipeline:
        """Divide among the ranks what each would have to do before its first step.

        That is any `Cache`, the facts that `len` needs, and those of stages before the split. Every
        rank must call it. `group` is by default that of `SplitByNode`.
        """
        if group is None and (split := self._shape().split):
            group = distributed.named_group(split.group)
        return self._prepare(group, everything=False)

    def _prepare(self, group: Any, everything: bool) -> Pipeline:
        team = Team.of(group)
        # What one rank remembers and another does not would put their messages out of step.
        if team.size > 1:
            self._memory.clear()
            self._schedules.clear()
        # All ranks must ask the same in turn, so each of them plans as rank 0 does.
        context = self._context().but(team=team, rank=0, peer=True)
        schedule = elastic.schedule_of(self._stages, context)
        for census in schedule.censuses:
            if everything or (census.common and context.world_size > 1):
                census.complete()
        _ = schedule.plan.count(1) if schedule.plan.size_bound < ENDLESS else schedule.steps
        context.activity.close()
        _ = self._schedule().steps
        return self

    def explain(self) -> Explanation:
        """A table of each stage's rows, what it drops and why, and the filler and steps."""
        return explain(self._schedule())

    def trace(self, step: int, state: Mapping[str, Any] | None = None) -> pa.Table:
        """What all ranks get in a step, with the file and row that each row comes from.

        A pack has a line for each piece. If the run has changed its course, use the recipe of that
        time, and pass a loader's `state` that was saved with it.
        """
        return trace(*self._at_step(step, state))

    def _at_step(
        self, step: int, state: Mapping[str, Any] | None
    ) -> tuple[Schedule, resume.Position]:
        recipe, position = self, resume.Position(self._epoch)
        if state is not None:
            state = unwrapped(state)
            recipe = self._as_saved_in(state)
            if not self._traits_so_far().updating:  # updates are the same on any ranks
                recipe = recipe._variant(self._epoch, Topology(0, world_size_of(state)))
            position = resume.load(state, recipe._schedule)
            if position.ended:  # saved as the run ended
                *legs, last = position.ended
                position = position._replace(
                    epoch=position.epoch - 1, legs=tuple(legs), step=last.steps, ended=()
                )
            if 0 <= step < position.earlier_steps:
                raise ValueError(
                    f"The run changed its course in step {position.earlier_steps}. To trace step "
                    f"{step}, use the recipe and a state from before that."
                )
        position = position.at(step)
        return recipe._schedule(*position.course), position

    def write(
        self,
        folder: str | os.PathLike[str],
        columns: Sequence[str] | None = None,
        *,
        schema: pa.Schema | Mapping[str, pa.DataType] | None = None,
        version: str | int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Written:
        """Write the rows as Parquet files, in the source's order, to a folder or a URL.

        The recipe is a source, row-wise stages, and perhaps a split, by which ranks share the work.
        Run again, it makes only what is missing. `schema` states the types of some columns.
        `version` stands for all that the recipe's functions refer to, such as a model.
        """
        target = Target(Folder.at(folder, storage_options), columns, schema, version)
        return write(self._stages, self._context(), target)

    def to_torch(self, vouch: str | None = None) -> TorchDataset:
        """An `IterableDataset` for `DataLoader(..., batch_size=None)`.

        `vouch` is as for `Loader`, and is for a `StatefulDataLoader`'s state.
        """
        from pipeline.torch.dataset import TorchDataset

        self._require_split()
        _ = self._schedule().steps  # any census that this needs is taken once, for all workers
        return TorchDataset(self, vouch)

    def __getstate__(self) -> dict[str, Any]:
        passing = ("_schedules", "_activities", "_final_traits")
        return {name: value for name, value in vars(self).items() if name not in passing}

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return self._chain

    @lazy
    def _memory(self) -> dict[Any, Any]:
        return {}

    @lazy
    def _schedules(self) -> dict[Any, Schedule]:
        return {}

    @lazy
    def _activities(self) -> dict[Any, Activity]:
        """Those of the schedules before the last change, until they are planned again."""
        return {}

    def _variant(self, epoch: int, topology: Topology | None) -> Pipeline:
        """The same stages and memory, in another epoch or on another rank."""
        other = Pipeline(self._stages)
        other._epoch, other._topology_override, other._memory = epoch, topology, self._memory
        other._journal = self._journal
        return other

    def _steered(self, journal: Journal) -> Pipeline:
        """The same recipe in a run with these changes."""
        if not any(each.changes or each.stops for each in (journal, self._journal)):
            return self
        if journal.changes and not self._traits_so_far().updating:
            raise ValueError(
                "Only a recipe with GlobalBatch can be steered, since only its steps are the same "
                "on any ranks. Use GlobalBatch in place of Batch."
            )
        other = self._variant(self._epoch, self._topology_override)
        other._journal = journal
        other._activities = {key: each.context.activity for key, each in self._schedules.items()}
        return other

    def _renewed_recipe(self, swaps: Swaps) -> Pipeline:
        """This pipeline, or a fresh one if some stage has `_renewed` itself."""
        return self._holding(tuple(stage._renewed(swaps) for stage in self._stages))

    def _as_saved_in(self, state: Mapping[str, Any]) -> Pipeline:
        """This pipeline, with a state's journal, and each table at the version that it had."""
        swaps = resume.restored(state, self._schedule)
        return (self._renewed_recipe(swaps) if swaps else self)._steered(journal_of(state))

    def _before(self, later: Sequence[Stage]) -> Pipeline:
        """This pipeline, with the defaults that its stages have if some others follow."""
        stages = enumerate(self._stages, 1)
        return self._holding(tuple(s._followed_by((*self._stages[n:], *later)) for n, s in stages))

    def _holding(self, stages: tuple[Stage, ...]) -> Pipeline:
        if all(new is old for new, old in zip(stages, self._stages, strict=True)):
            return self
        other = Pipeline(stages)
        other._epoch, other._topology_override = self._epoch, self._topology_override
        other._journal = self._journal
        return other

    def _head(self, count: int) -> Pipeline:
        """The first stages, with the same epoch, rank and memory."""
        head = self._variant(self._epoch, self._topology_override)
        head._chain = self._stages[:count]
        head._final_traits = Traits.of(head._chain)
        return head

    def _traits_so_far(self) -> Traits:
        return self._final_traits

    @lazy
    def _final_traits(self) -> Traits:
        return Traits.of(self._stages)

    def _shape(self) -> Shape:
        return Shape(self._stages)

    def _topology(self) -> Topology:
        if split := self._shape().split:
            return self._topology_override or split.topology()
        return Topology()

    def _require_split(self) -> None:
        """Raise if every rank of this job would get every row, and the recipe does not say so."""
        ranks = distributed.detect().world_size
        if ranks > 1 and self._traits_so_far().split is None:
            raise ValueError(
                f"There are {ranks} ranks and no SplitByNode, so each of them would get every row. "
                "Add SplitByNode(), or SplitByNode(0, 1) if that is meant."
            )

    def _context(self) -> Context:
        rank, world_size = self._topology()
        ranks = {"rank": rank, "world_size": world_size}
        return Context(self._memory, self._epoch, journal=self._journal).but(**ranks)

    def _schedule(
        self,
        epoch: int | None = None,
        legs: tuple[Leg, ...] = (),
        settings: tuple[Setting, ...] = (),
    ) -> Schedule:
        """The plan of an epoch, or of what is left of it after some legs on other topologies."""
        epoch = self._epoch if epoch is None else epoch
        context = self._context().but(epoch=epoch, settings=settings)
        key = epoch, context.rank, context.world_size, legs, settings
        if key not in self._schedules:
            context = context.but(activity=self._activities.pop(key, context.activity))
            schedule = elastic.schedule_of(self._stages, context, legs)
            for old in list(self._schedules)[:-3]:  # a resumed loader goes between four
                del self._schedules[old]
            self._schedules[key] = schedule
        return self._schedules[key]

    @staticmethod
    def _length(schedule: Schedule) -> int:
        if schedule.steps == ENDLESS:
            raise TypeError(
                f"This pipeline has no length, since {schedule.traits.endless} never ends. "
                "Give Repeat a number of times, or add Take."
            )
        return schedule.steps


class Source(BlockSource, Pipeline):
    """Where rows come from. Subclass it as a frozen dataclass, and define `sizes` and `read`.

    Shuffling, splitting, censuses, workers and resuming then work with no more code. Blocks are
    read on the calling thread, unless the source is `thread_safe`. A source is a pipeline by
    itself.

    >>> import pyarrow as pa
    >>> class Squares(Source):
    ...     def sizes(self):
    ...         return [2, 2]
    ...     def read(self, block, columns):
    ...         yield pa.record_batch({"square": [n * n for n in (2 * block, 2 * block + 1)]})
    >>> [row["square"] for row in Squares()]
    [0, 1, 4, 9]
    """

    __or__ = Pipeline.__or__

    def __init__(self) -> None:
        pass

    @property
    def _stages(self) -> tuple[Stage, ...]:
        return (self,)
