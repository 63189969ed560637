"""A request as bytes for a worker: its source rows, and what is to be done with them.

A worker is given the recipe's stages once, when it starts. A request only refers to them, so that a
tokenizer or a function's closure does not travel again.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
import pyarrow as pa

from pipeline.planning import nodes
from pipeline.planning.shape import Shape
from pipeline.stage.base import Stage


def stages_within(stages: Sequence[Stage]) -> Iterator[Stage]:
    """All the stages that a request may refer to, also those inside a `Mix`."""
    for stage, own in Shape(stages).everywhere():
        if not isinstance(own[0], nodes.Source):
            yield stage


def sent_once(stages: Sequence[Stage]) -> list[Any]:
    """What a worker is given when it starts: those stages, and their loaded tokenizers."""
    return [*stages_within(stages), *(setup for _, setup in Shape(stages).tokenizers())]


def pack(value: Any, stages: Sequence[Stage]) -> list[Any]:
    """A pickle, followed by the large buffers that it was spared from copying."""
    buffers: list[Any] = []
    with io.BytesIO() as file:
        _Packer(file, stages, buffers).dump(value)
        return [file.getvalue(), *(buffer.raw() for buffer in buffers)]


def unpack(parts: Sequence[Any], stages: Sequence[Stage]) -> Any:
    """The inverse of `pack`, for parts that this job's own process has just sent."""
    return _Unpacker(parts, stages).load()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, stages: Sequence[Stage], buffers: list[Any]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._numbers = {id(stage): number for number, stage in enumerate(stages)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        # A slice would take all of the array that it was cut from along.
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes + 256:
            return pa.concat_arrays([value]).__reduce__()
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, parts: Sequence[Any], stages: Sequence[Stage]) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=parts[1:])
        self._stages = stages

    def persistent_load(self, number: int) -> Stage:
        return self._stages[number]
