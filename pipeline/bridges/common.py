"""What every bridge has to see to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pipeline.bridges.documents import documents_apart
from pipeline.bridges.towers import towers_in_step
from pipeline.torch.loader import Loader
from pipeline.util.distributed import Topology, detect


def require_split(
    loader: Loader, framework: str, process: int, processes: int, model_parallel: int = 1
) -> None:
    """Raise unless the recipe is split by the framework's data-parallel rank, in lockstep."""
    expected = Topology(process // model_parallel, processes // model_parallel)
    found, split = loader.pipeline._topology(), loader.pipeline._traits_so_far().split
    if found != expected:
        has = (
            f"is split as rank {found.rank} of {found.world_size}"
            if split
            else "has no SplitByNode"
        )
        fix = (
            "It has not joined the other ranks. On CPUs it has to be told to, as by use_cpu=True"
            if processes == 1 and detect().world_size > 1
            else "Use SplitByNode(), or with tensor or context parallelism "
            "SplitByNode(group=<the data-parallel group>)"
        )
        raise ValueError(
            f"{framework} runs as data-parallel rank {expected.rank} of {expected.world_size}, but "
            f"the recipe {has}. {fix}."
        )
    if not loader.pipeline._shape().is_even and expected.world_size > 1:
        raise ValueError(
            f"{framework} needs equal steps on all ranks. Remove even=False from {split}."
        )


@contextlib.contextmanager
def watching(
    models: Iterable[torch.nn.Module], loader: Loader, sharded: bool = False
) -> Iterator[None]:
    """Within the block, the transformers models among these take the loader's batches rightly.

    `sharded` is as for `documents_apart`.
    """
    models = list(models)
    with towers_in_step(models), documents_apart(models, loader, sharded):
        yield


def is_filler(valid: Any) -> bool:
    """Whether a batch with this `valid` has no real row."""
    return valid is not None and not bool(torch.as_tensor(valid).any())


def no_loss(loss: torch.Tensor) -> torch.Tensor:
    """Zero, in place of a mean over no labels. It stays in the graph, so that DDP still reduces."""
    return torch.nan_to_num(loss, nan=0.0, posinf=0.0, neginf=0.0) * 0
