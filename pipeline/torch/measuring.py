"""Workers that take the facts which a census lacks, so that a slow function before it uses them.

Planning waits for those facts, and a `Loader`'s own workers wait for what planning gives them. So
these are a second set of processes, with the same options. They run only while rows are measured.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
from torch.utils.data import DataLoader, Dataset

from pipeline.epoch.schedule import Schedule
from pipeline.runtime import parcels
from pipeline.torch.dataset import set_up_worker
from pipeline.torch.sending import Raised, Sent, received
from pipeline.util.memo import Guard


@contextlib.contextmanager
def measuring_in_workers(
    schedule: Schedule, shared: list[Any], options: Mapping[str, Any]
) -> Iterator[None]:
    """A block in which a schedule's censuses have workers. `shared` is from `sent_once`."""
    if not any(each.runs_code and not each.is_stored() for each in schedule.censuses):
        yield
        return
    activity = schedule.context.activity
    activity.workers = workers = _Measurers(shared, options)
    try:
        yield
    finally:
        activity.workers = None
        workers.close()


class _Measurers:
    """To torch, each call of `results` is an epoch of a DataLoader whose workers persist."""

    def __init__(self, shared: list[Any], options: Mapping[str, Any]) -> None:
        self.count: int = options["num_workers"]
        self._shared, self._messages, self._guard = shared, list[Any](), Guard()
        own = {"persistent_workers": True, "pin_memory": False, "sampler": self._messages}
        self._loader = DataLoader(_Tasks(shared), **{**options, **own})
        self._running: Any = iter(self._loader)  # which forks, while no thread of ours runs

    def results(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """What each task returns, or None if it or that cannot be sent."""
        with self._guard:
            self._messages[:] = [Sent(_packed(task, self._shared)) for task in tasks]
            answers = [received(answer) for answer in self._loader]
        return [answer and parcels.unpack(answer, self._shared) for answer in answers]

    def close(self) -> None:
        """End the processes."""
        self._running._shutdown_workers()


class _Tasks(Dataset[Any]):
    def __init__(self, shared: list[Any]) -> None:
        self._shared = shared

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(self._shared),)

    def __getitem__(self, message: Any) -> Any:
        set_up_worker()
        try:
            parts = received(message)
            return parts and _packed(parcels.unpack(parts, self._shared)(), self._shared)
        except (Exception, SystemExit) as error:
            return Raised(error)


def _packed(value: Any, shared: list[Any]) -> list[bytearray] | None:
    try:
        return list(map(bytearray, parcels.pack(value, shared)))
    except Exception:  # rows may hold anything
        return None


def _unpickled(content: bytes) -> _Tasks:
    return _Tasks(pickle.loads(content))  # sent by the parent process a moment ago
