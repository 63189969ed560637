"""Evenfeed with torchtitan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import torch
import tyro
from torchtitan.components.dataloader import BaseDataLoader

from pipeline.bridges import updates
from pipeline.core import Pipeline
from pipeline.data.fields import IDS, IGNORED, POSITIONS
from pipeline.data.update import batches_of
from pipeline.torch.loader import Loader
from pipeline.util.distributed import Topology

__all__ = ["Job", "RecipeLoader"]

_LABELS = "shift_labels"


class Job(NamedTuple):
    """What torchtitan tells the function that makes a recipe."""

    rank: int  # among the data-parallel ranks
    world_size: int
    seq_len: int
    local_batch_size: int  # the rows of one forward pass
    tokenizer: Any  # torchtitan's, whose own `tokenizer` is the one that `Tokenize` takes


class RecipeLoader(BaseDataLoader):
    """A loader for `config.dataloader` and `config.validator.dataloader`.

    Its checkpoint is the same on all ranks. Under `GlobalBatch` it resumes on any data-parallel
    size with the same updates.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """`recipe` is a function of a `Job`, and ends in `Collate(shift_labels=True)`."""

        recipe: Annotated[Callable[[Job], Pipeline] | None, tyro.conf.Suppress] = None
        infinite: bool = True
        """Whether a finite recipe goes on with its next epoch."""
        num_workers: int = 0
        """Processes for the recipe's Python functions."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        seq_len: int,
        local_batch_size: int,
        snapshot_every_n_steps: int | None = None,
        **_: Any,
    ) -> None:
        if config.recipe is None:
            raise ValueError("RecipeLoader.Config needs recipe=, a function that returns one.")
        self._job = Job(dp_rank, dp_world_size, seq_len, local_batch_size, tokenizer)
        self.loader = Loader(config.recipe(self._job), config.num_workers)
        self._is_infinite, self._is_within_update = config.infinite, False
        self._check_recipe()
        self._per_update = 1
        if updates.makes_updates(self.loader):
            self._per_update = self._micro_batches(snapshot_every_n_steps)

    def _check_recipe(self) -> None:
        recipe, (rank, world_size, *_) = self.loader.pipeline, self._job
        traits = recipe._traits_so_far()
        if not getattr(traits.collated, "shift_labels", False):
            raise ValueError("torchtitan needs a recipe that ends in Collate(shift_labels=True).")
        if recipe._topology() != Topology(rank, world_size) or not recipe._shape().is_even:
            raise ValueError(
                f"torchtitan runs as data-parallel rank {rank} of {world_size}. Split the recipe "
                "with SplitByNode(job.rank, job.world_size)."
            )

    def _micro_batches(self, between_checkpoints: int | None) -> int:
        """How many make an update. torchtitan's own count shows only in that of a checkpoint."""
        count = updates.MicroBatches.of(self.loader).count_for("torchtitan", "", 1)
        if (between_checkpoints or 0) % count:
            why = "its steps are no whole updates. Make training.global_batch_size that size"
            raise updates.refusal(self.loader, "torchtitan", why)
        return count

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        while True:
            epoch, first = self.loader.epoch, self.loader.step
            item = None
            for item in self.loader:
                batches = batches_of(item)
                for place in range(self._per_update):  # a short update is made up with filler
                    inputs, labels = self._laid_out(batches[min(place, len(batches) - 1)])
                    self._is_within_update = place < self._per_update - 1
                    yield inputs, labels if place < len(batches) else labels.fill_(IGNORED)
            if item is None and not first:
                raise ValueError(f"The recipe has no batches in epoch {epoch}.")
            if not self._is_infinite:
                return

    def _laid_out(self, batch: Any) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """A batch in the one shape that torchtitan takes. Padding is a document without labels."""
        shape = self._job.local_batch_size, self._job.seq_len
        rows, width = batch[IDS].shape
        if rows > shape[0] or width > shape[1]:
            raise ValueError(
                f"The recipe gives {rows} rows of {width} tokens, and torchtitan takes {shape[0]} "
                f"of {shape[1]}. Use job.local_batch_size and job.seq_len in it."
            )
        ids, labels = batch[IDS].new_zeros(shape), batch[IDS].new_full(shape, IGNORED)
        positions = torch.arange(shape[1]).repeat(shape[0], 1)
        ids[:rows, :width], labels[:rows, :width] = batch[IDS], batch[_LABELS]
        if POSITIONS in batch:
            positions[:rows, :width] = batch[POSITIONS]
        positions[:rows, width:] -= width
        return {"input": ids, "positions": positions}, labels

    def state_dict(self) -> dict[str, Any]:
        """The place after the last update."""
        if self._is_within_update:
            why = "it saves within an update. Make training.global_batch_size that size"
            raise updates.refusal(self.loader, "torchtitan", why)
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved place."""
        self.loader.load_state_dict(state_dict)
