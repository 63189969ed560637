"""What a stage is told when it plans: the epoch, the rank, and what its pipeline remembers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan, Root
from pipeline.util.distributed import Team
from pipeline.util.memo import Recent

if TYPE_CHECKING:
    from pipeline.stage.base import Stage

T = TypeVar("T")


class WorkNeededError(Exception):
    """Planning would have to read rows, which the context forbids."""


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """The circumstances of one stage's plan."""

    memory: dict[Any, Any]  # outlives epochs: footers, censuses, tokenizers
    epoch: int = 0
    passes: tuple[int, ...] = ()  # which pass of each Repeat or Mix downstream this is
    rank: int = 0
    world_size: int = 1
    team: Team = dataclasses.field(default_factory=Team)
    may_read: bool = True
    observe: Callable[[Stage, Plan], None] | None = None
    path: tuple[int, ...] = ()  # the stage's place in the recipe, through any Mix
    upstream: tuple[Stage, ...] = ()

    def but(self, **changes: Any) -> Context:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    def once(self, name: Any, make: Callable[[], T]) -> T:
        """Something that this stage needs to make only once, for all epochs and ranks."""
        key = (self.path, name)
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]  # type: ignore[no-any-return]

    def recent(self, name: str, most: int) -> Recent:
        """A small cache that this stage shares among its ranks and passes."""
        return self.once(name, lambda: Recent(most))

    def bind(self, stages: Sequence[Stage], done: Sequence[Plan] = ()) -> list[Plan]:
        """A plan for each stage. `done` holds those of the first stages, if they are known."""
        plans = list(done)
        for place in range(len(plans), len(stages)):
            here = self.but(path=(*self.path, place), upstream=tuple(stages[:place]))
            plan = stages[place]._plan(plans[-1] if plans else Root(0, Layout()), here)
            plans.append(plan)
            if self.observe:
                self.observe(stages[place], plan)
        return plans

    def another_pass(self, number: int) -> Plan:
        """This stage's upstream, shuffled anew."""
        again = self.but(path=self.path[:-1], passes=(*self.passes, len(self.upstream), number))
        return again.bind(self.upstream)[-1]

    def about_to_read(self) -> None:
        """Called before planning reads any row."""
        if not self.may_read:
            raise WorkNeededError
