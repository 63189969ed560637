"""The length of a pass, for a worker that has no use for the source unless it is asked that."""

from __future__ import annotations

import functools
import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from pipeline.epoch.resume import Position

if TYPE_CHECKING:
    from pipeline.core import Pipeline


class Length(NamedTuple):
    """Counts when it is called. A spawned worker gets the number, or else what to count with."""

    pipeline: Pipeline
    start: Position

    def __call__(self) -> int:
        """The steps of the pass."""
        return self.pipeline._length(self.pipeline._schedule(*self.start.course))

    def __reduce__(self) -> tuple[Any, ...]:
        schedule = self.pipeline._schedule(*self.start.course)
        if schedule.traits.endless:
            return functools.partial, (_refuse, f"{schedule.traits.endless} never ends.")
        if schedule.is_quick_to_count():
            return functools.partial, (int, schedule.steps)
        # The worker has no process group to ask for its rank, and needs no fact that is in memory.
        recipe = self.pipeline._variant(self.start.epoch, self.pipeline._topology())
        recipe._memory = {}
        try:
            return functools.partial, (_counted, cloudpickle.dumps((recipe, self.start)))
        except Exception as error:  # what cannot be pickled raises an error of its own choice
            cause = f"it cannot be sent the source ({error}). Ask for len(loader) before each pass."
            return functools.partial, (_refuse, cause)


@functools.lru_cache(1)
def _counted(content: bytes) -> int:
    return Length(*pickle.loads(content))()  # sent by the parent process when this one started


def _refuse(cause: str) -> int:
    raise TypeError(f"This worker does not know the length, since {cause}")
