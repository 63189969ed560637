"""A recipe's structure, as its nodes tell it.

    place   0            1        2            3       4     5      6        7
    stage   ReadParquet  Shuffle  SplitByNode  Repeat  Pack  Batch  Collate  Take
    node    Source       Permute  Split        Repeat  Join  Group  Map      Slice

Here all ranks have the first two stages in common, so `split_place` is 2. `runs_place` is 5, and
`final_limit` is 7. Whatever has to know such things asks a `Shape`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pipeline.planning import nodes
from pipeline.planning.nodes import Node
from pipeline.planning.weave import Weave
from pipeline.util.memo import lazy

N = TypeVar("N", bound=Node)


class Shape:
    """The nodes of some stages. A place is the number of a stage among them."""

    def __init__(self, stages: Sequence[Any]) -> None:
        self.stages = stages
        self.nodes: list[tuple[Node, ...]] = [stage._nodes for stage in stages]

    def at(self, place: int, kind: type[N]) -> N | None:
        """A stage's node of some kind, if it has one."""
        return next((node for node in self.nodes[place] if isinstance(node, kind)), None)

    def find(self, kind: type[N]) -> list[tuple[int, N]]:
        """Each node of some kind, with its place."""
        pairs = ((place, node) for place, own in enumerate(self.nodes) for node in own)
        return [(place, node) for place, node in pairs if isinstance(node, kind)]

    def first(self, kind: type[N]) -> N | None:
        """The first node of some kind, if there is any."""
        return next((node for _, node in self.find(kind)), None)

    def is_rowwise(self, place: int) -> bool:
        """Whether a stage keeps the rows in their order, and treats each on its own."""
        return all(node.is_rowwise for node in self.nodes[place])

    def only_maps(self, place: int) -> bool:
        """Whether a stage leaves every item where it is."""
        return all(isinstance(node, nodes.Map) for node in self.nodes[place])

    def keeps_positions(self, start: int, stop: int) -> bool:
        """Whether every row is at the same position before and after a run of the stages."""
        return all(self.only_maps(n) or n == self.runs_place for n in range(start, stop))

    def stride(self, place: int, world_size: int) -> int | None:
        """How many upstream items make one of a stage's, if it takes them in their order."""
        stride = 1
        for node in self.nodes[place]:
            stride *= node.stride(world_size) or 0
        return stride or None

    def everywhere(self) -> Iterator[tuple[Any, tuple[Node, ...]]]:
        """Each stage with its nodes, after those of any recipes that are woven into it."""
        for stages in self.weave.sources if self.weave else ():
            yield from Shape(stages).everywhere()
        yield from zip(self.stages, self.nodes, strict=True)

    def tokenizers(self) -> list[tuple[Any, Any]]:
        """Each stage that tokenizes, with what its node's `tokenizing` gives."""
        pairs = ((stage, node) for stage, own in self.everywhere() for node in own)
        return [(s, n.tokenizing()) for s, n in pairs if isinstance(n, nodes.Map) and n.tokenizing]

    @lazy
    def weave(self) -> Weave | None:
        """The source, if it weaves other recipes."""
        return self.at(0, Weave) if self.nodes else None

    @property
    def is_lazy(self) -> bool:
        """Whether the source counts its files only as they are read."""
        return any(node.is_lazy for _, node in self.find(nodes.Source))

    @lazy
    def split(self) -> nodes.Split | None:
        """The split. Woven recipes all have the same, if they have one."""
        woven = Shape(self.weave.sources[0]).split if self.weave else None
        return woven or self.first(nodes.Split)

    @lazy
    def split_place(self) -> int:
        """The number of leading stages that all ranks have in common."""
        for place, _ in self.find(nodes.Split):
            return place
        return 0 if self.split else len(self.stages)

    @property
    def is_even(self) -> bool:
        """Whether all ranks take the same number of steps."""
        return self.split is None or self.split.is_even

    @lazy
    def gather(self) -> nodes.Gather | None:
        """The node that makes updates."""
        return self.first(nodes.Gather)

    @lazy
    def runs_place(self) -> int:
        """The place of the stage whose batches are plain runs of rows, or 0 if there is none."""
        return next((place for place, group in self.find(nodes.Group) if group.size), 0)

    @property
    def batch_size(self) -> int | None:
        """The size of a batch, if the items are batches that are plain runs of rows."""
        if not self.runs_place or self.gather:
            return None
        return self.stride(self.runs_place, 1)

    @lazy
    def ordering_places(self) -> list[int]:
        """The places of the source, and of each stage that decides which items come or when."""
        return [place for place in range(len(self.stages)) if not self.only_maps(place)]

    @lazy
    def final_limit(self) -> int:
        """The place of a stage that only ends the run after so many steps, or else the end."""
        last = self.ordering_places[-1]
        limit = self.at(last, nodes.Slice)
        return last if limit and limit.is_limit else len(self.stages)

    def with_batch_size(self, size: int | None) -> list[Any]:
        """The stages, with another size for batches that are plain runs of rows."""
        stages, group = list(self.stages), self.at(self.runs_place, nodes.Group)
        if size and group and group.resized and group.size != size:
            stages[self.runs_place] = group.resized(size)
        return stages
