"""Worker processes that run a recipe's functions, fed by one reader in the rank's own process.

torch's DataLoader owns the workers, so its options keep their meaning. To it, they look up a
map-style dataset, and the "indices" that its sampler yields are whole requests with their rows.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from pipeline.core import Pipeline
from pipeline.data.rows import Item
from pipeline.epoch.resume import Position
from pipeline.runtime import parcels
from pipeline.runtime.items import ItemMaker, delivered
from pipeline.runtime.requests import Request
from pipeline.runtime.stream import fetched
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.torch.dataset import RestOfEpoch, set_up_worker
from pipeline.torch.length import Length
from pipeline.torch.measuring import measuring_in_workers
from pipeline.torch.sending import Raised, Sent, received
from pipeline.torch.tensors import discard_shared_of, shared_bytes, to_parcel, to_tensors

_ALIGNMENT = 64
_PIPED_BYTES = 2**16  # a pipe takes this much without making its writer wait

Finish = Callable[[Item], Any]


class Workers:
    """The workers of one `Loader`. They start with a pass, or with the first if they persist."""

    def __init__(self, stages: Sequence[Stage], count: int, options: Mapping[str, Any]) -> None:
        self._stages, self._sampler = parcels.sent_once(stages), _Sampler()
        given = options.get("collate_fn")
        self._finish: Finish = functools.partial(collated_by, given) if given else _unchanged
        # Without a generator, starting a pass would draw from torch's global one, and a resumed
        # run would then see other random numbers than an unbroken one.
        generator = torch.Generator().manual_seed(torch.initial_seed())
        options = {"generator": generator, **options, "collate_fn": _unchanged}
        self._options: dict[str, Any] = {**options, "num_workers": count, "batch_size": None}
        self._making = _Making(self._stages, self._finish)
        self._loader = DataLoader(self._making, sampler=self._sampler, **self._options)

    def batches_read_by_each(
        self, pipeline: Pipeline, start: Position, without_filler: bool
    ) -> Generator[tuple[Any, bool], None, None]:
        """The same as `batches`, for a source that may need what `worker_init_fn` has opened."""
        dataset = RestOfEpoch(pipeline, start, self._finish, without_filler)
        loader = DataLoader(dataset, **{**self._options, "persistent_workers": False})
        schedule = pipeline._schedule(*start.course)
        with _running(loader) as results:
            for step, batch in enumerate(results, start.step + 1):
                yield received(batch), schedule.steps_before(step + 1) == step

    def batches(
        self, pipeline: Pipeline, start: Position, without_filler: bool
    ) -> Generator[tuple[Any, bool], None, None]:
        """The batches from a place on, each with whether it is the last."""
        schedule = pipeline._schedule(*start.course)
        maker = ItemMaker.of(schedule, without_filler)
        sent: collections.deque[Request | Exception] = collections.deque()
        envelopes, self._making.length = _Envelopes(), Length(pipeline, start)

        def opened(answer: Any) -> tuple[Request, list[Any]]:
            request, result = sent.popleft(), received(answer)
            assert isinstance(request, Request)
            if result is None:  # it could not be sent
                return request, _made(request, maker, to_tensors, self._finish)
            envelopes.take_back_oldest()
            return request, result

        requests = fetched(schedule, start.step, 1, workers=self._loader.num_workers)
        measuring = measuring_in_workers(schedule, self._stages, self._options)
        with measuring, contextlib.closing(requests):
            self._sampler.messages = self._messages(requests, maker, sent, envelopes)
            with _running(self._loader) as results:
                made = (opened(answer) for answer in results)
                yield from delivered(schedule, made, lambda item: self._finish(to_tensors(item)))
        for error in sent:
            raise error  # type: ignore[misc]

    def _messages(
        self, requests: Iterator[Request], maker: ItemMaker, sent: Any, envelopes: _Envelopes
    ) -> Iterator[Any]:
        packed_maker = list(map(bytes, parcels.pack(maker, self._stages)))
        try:
            for request in requests:
                try:
                    message = packed_maker, envelopes.filled(parcels.pack(request, self._stages))
                    sent.append(request._replace(work=None))  # type: ignore[arg-type]
                except Exception:  # an iterable's rows may hold anything
                    message = None
                    sent.append(request)
                yield Sent(message)
        except Exception as error:  # the batches before it are still to be delivered
            sent.append(error)


@contextlib.contextmanager
def _running(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """A pass over a DataLoader, whose workers end with it unless they persist."""
    pa.array([0])  # pyarrow imports pandas on first use, which each worker would do for itself
    # Forked workers would share this memory, and keep a copy of it once it is used again.
    pa.default_memory_pool().release_unused()
    results: Any = iter(loader)
    keep, cut_off = loader.persistent_workers, []
    try:
        yield results
    except (KeyboardInterrupt, Exception):
        # torch would give each busy or hung worker five seconds. A thread that pins memory
        # could be left reading half a message, so then they get them.
        keep, cut_off, loader._iterator = False, results._workers, None
        results._workers_done_event.set()
        for worker in () if results._pin_memory else results._workers:
            worker.terminate()
        raise
    finally:
        if not keep:  # torch leaves this to the garbage collector, which a traceback holds off
            results._shutdown_workers()
        for worker in cut_off:
            discard_shared_of(worker.pid)


class _Sampler:
    messages: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.messages


class _Making(Dataset[Any]):
    """What a worker does with a message."""

    def __init__(self, stages: list[Stage], finish: Finish, length: Any = None) -> None:
        self._stages, self._finish, self.length = stages, finish, length
        self._maker: tuple[Any, Any] = None, None  # it remembers what it has warned of

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps((self._stages, self._finish, self.length)),)

    def __len__(self) -> int:
        """The steps of the pass, for code that looks at `get_worker_info().dataset`."""
        return int(self.length())

    def __getitem__(self, message: Any) -> Any:
        set_up_worker()
        try:
            return message and Sent(self._answer(received(message)))
        except (Exception, SystemExit) as error:
            return Raised(error)

    def _answer(self, message: Any) -> list[Any]:
        packed_maker, (content, sizes) = message
        if packed_maker != self._maker[0]:
            self._maker = packed_maker, parcels.unpack(packed_maker, self._stages)
        content = np.array(np.asarray(content)).data  # a copy, since its envelope is used again
        parts = [content[start:][:size] for start, size in zip(_starts(sizes), sizes, strict=False)]
        return _made(parcels.unpack(parts, self._stages), self._maker[1], to_parcel, self._finish)


def _made(request: Request, maker: ItemMaker, convert: Finish, finish: Finish) -> list[Any]:
    """Each batch, with its attributes again where they are needed: `finish` may lose them."""
    made = []
    for item in maker.items(request.work(), request.heights):
        marks = item.holding({}) if item._errors is not None or maker.count_targets else Item()
        made.append((None if item._empty else finish(convert(item)), marks))
    return made


class _Envelopes:
    """The shared memory in which requests travel. New pages cost far more than filling them."""

    def __init__(self) -> None:
        self._away: collections.deque[torch.Tensor | None] = collections.deque()
        self._spare: list[torch.Tensor] = []

    def filled(self, parts: list[Any]) -> tuple[Any, list[int]]:
        """Some buffers as one, in shared memory if they are large and there is room."""
        sizes = list(map(len, parts))
        *starts, size = _starts(sizes)
        shared = self._envelope(size) if size > _PIPED_BYTES else None
        content = np.zeros(size, np.uint8) if shared is None else shared.numpy()
        for start, part in zip(starts, parts, strict=True):
            content[start : start + len(part)] = np.frombuffer(part, np.uint8)
        self._away.append(shared)
        return content if shared is None else shared[:size], sizes

    def take_back_oldest(self) -> None:
        """The earliest request that was still away has been answered."""
        if (shared := self._away.popleft()) is not None:
            self._spare.append(shared)

    def _envelope(self, size: int) -> torch.Tensor | None:
        if self._spare and len(shared := self._spare.pop()) >= size:
            return shared
        return shared_bytes(size + size // 4)


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _unpickled(content: bytes) -> _Making:
    return _Making(*pickle.loads(content))  # sent by the parent process a moment ago


def collated_by(collate_fn: Finish, item: Item) -> Any:
    """What a Loader's `collate_fn` makes of an item."""
    with blame("the Loader's collate_fn"):
        return collate_fn(item)


def _unchanged(value: Any) -> Any:
    return value
