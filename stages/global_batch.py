"""Optimizer steps whose rows do not depend on the hardware."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Literal

from pipeline.data.targets import Rule
from pipeline.planning import nodes
from pipeline.planning.shape import Shape
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits

_MOST_BY_DEFAULT = 8  # virtual ranks


@dataclasses.dataclass(frozen=True, repr=False)
class GlobalBatch(Stage):
    """Updates of `size` rows over all ranks, which are the same rows on any number of ranks.

    An item is a list of this rank's micro-batches, with the attributes `targets` and `loss_weight`.

    Args:
        size: The rows in an update, or after a stage that makes batches, the batches. A dict such
            as `{0: 256, 1000: 512}` is a ramp, by the update at which each size begins; later
            epochs use the last size.
        micro: The most rows in a micro-batch; by default a rank's whole part. That part is cut into
            nearly equal pieces. All ranks get as many, with filler if need be.
        remainder: The last updates of a finite recipe are short (`"keep"`), filled (`"pad"`) or
            gone (`"drop"`). With `"pad"`, all micro-batches are equally tall.
        virtual_ranks: What precedes this stage is planned for so many ranks, whatever the job has.
            Every size is a multiple of it. The default is the greatest common divisor of the sizes
            and 8, or 1 without a split. For a large job, state its largest world size.
        targets: What the loss is a mean over: `"tokens"`, the labels that are not -100; `"rows"`;
            or a function that counts it in a micro-batch. By default it is tokens for labels that
            are integers, and rows for scores, soft labels and a batch without labels. Where labels
            copy the ids, a row's first is not counted, since a causal model never learns it.
        balance: Sorts a rank's rows in an update before it cuts them into micro-batches, the
            costliest first, so that little is padding. Rows without token ids keep their order, and
            so do those with pictures.

    >>> from stages import FromIterable, SplitByNode
    >>> rows = FromIterable(lambda: ({"x": x} for x in range(8)))
    >>> def first_update(rank, world_size):
    ...     recipe = rows | SplitByNode(rank, world_size) | GlobalBatch(4, micro=2)
    ...     return [batch["x"] for batch in next(iter(recipe))]
    >>> first_update(0, 1)
    [[0, 2], [4, 6]]
    >>> [first_update(rank, 3) for rank in range(3)]
    [[[0]], [[2]], [[4, 6]]]
    """

    size: int | Mapping[int, int] = dataclasses.field(hash=False)
    micro: int | None = None
    remainder: Literal["keep", "pad", "drop"] = "keep"
    _: dataclasses.KW_ONLY
    virtual_ranks: int | None = None
    targets: Rule = None
    balance: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.size, Mapping):
            starts = all(isinstance(n, numbers.Integral) and n >= 0 for n in self.size)
            if not starts or 0 not in self.size:
                raise ValueError(
                    "GlobalBatch: a ramp has each size by the update at which it begins, from 0 "
                    f"on, as in {{0: 256, 1000: 512}}, not {self.size!r}."
                )
            ramp = {int(n): GlobalBatch(self.size[n])._sizes[0] for n in sorted(self.size)}
            self._settle("size", ramp)
        else:
            self._require_count("size")
        self._require_count("micro", optional=True)
        self._require_count("virtual_ranks", optional=True)
        self._require_choice("remainder", ("keep", "pad", "drop"))
        if not callable(self.targets):
            self._require_choice("targets", ("tokens", "rows", None))
        for size in self._sizes.values():
            if size % (self.virtual_ranks or 1):
                raise ValueError(
                    f"GlobalBatch: every size must be a multiple of virtual_ranks="
                    f"{self.virtual_ranks}, and {size} is not."
                )

    @property
    def _sizes(self) -> Mapping[int, int]:
        return self.size if isinstance(self.size, Mapping) else {0: self.size}

    @property
    def _virtual_ranks(self) -> int:
        """Their number if the recipe has a split."""
        return self.virtual_ranks or math.gcd(_MOST_BY_DEFAULT, *self._sizes.values())

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        """It needs no `_plan`, since `epoch/updates.py` plans this node."""
        shape = self._sizes, self.micro, self.remainder, self._virtual_ranks
        return (nodes.Gather(*shape, self.targets, self.balance),)

    def _traits(self, upstream: Traits) -> Traits:
        split = upstream.split
        if upstream.alternating:
            raise ValueError(
                f"{self} cannot follow {upstream.alternating}, which mixes batches: an update's "
                "micro-batches must have the same columns. Mix the rows, and batch after the Mix."
            )
        if split and not split.even:
            raise ValueError(f"{self} keeps the ranks in step. Remove even=False from {split}.")
        if split and split.split_batches:
            raise ValueError(
                f"{self} divides each update among the ranks itself. Remove split_batches from "
                f"{split}, and the Batch before it."
            )
        if upstream.batched and self.micro:
            raise ValueError(
                f"{self} counts the batches of {upstream.batched}, and each of those is a "
                "micro-batch. Leave micro out."
            )
        if not split and (self.virtual_ranks or 1) > 1:
            raise ValueError(
                f"{self} has nothing to divide among its virtual ranks. Put SplitByNode before "
                "GlobalBatch, or leave virtual_ranks out."
            )
        if upstream.per_rank and not self.virtual_ranks and self._virtual_ranks > 1:
            self._refuse_counting(upstream.per_rank, self._virtual_ranks)
        return upstream.but(batched=self, updating=self)

    def _refuse_counting(self, stage: Stage, count: int) -> None:
        is_limit = Shape([stage]).final_limit == 0
        instead = ", or after GlobalBatch to count updates" if is_limit else ""
        raise ValueError(
            f"{stage} would count for each of the {count} virtual ranks of {self}. Put "
            f"{type(stage).__name__} before SplitByNode to count rows over all of them{instead}. "
            f"If it is meant, state virtual_ranks={count}."
        )
