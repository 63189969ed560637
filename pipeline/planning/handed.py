"""What a split or a shuffle asks of the stages before it, where those can do it more cheaply.

A split that cuts a shuffled stream into runs makes each rank begin in the middle of many files. So
where it can, it plans its upstream again with its `share`, and has nothing left to do. A source
that deals whole files takes that share, and so does a shuffle of long blocks. In the same way, a
shuffle hands its seed to a source that can permute whole files.
"""

from __future__ import annotations

from typing import NamedTuple

from pipeline.planning import nodes
from pipeline.planning.shape import Shape
from pipeline.util.distributed import Topology


class Handed(NamedTuple):
    """The default asks for nothing."""

    share: Topology | None = None  # give only this rank's part
    seed: tuple[int | str, ...] | None = None  # permute the files by this
    lanes: int = 1  # and take rows of so many of them in turn


def deals_files(upstream: Shape) -> bool:
    """Whether a split after some stages can leave it to their source to deal whole files."""
    passed = (nodes.Map, nodes.Expand, nodes.Permute)
    later = [node for own in upstream.nodes[1:] for node in own]
    by_place = all(node.by_place for node in later if isinstance(node, nodes.Permute))
    return upstream.is_lazy and by_place and all(isinstance(node, passed) for node in later)


def permutes_files(upstream: Shape) -> bool:
    """Whether a shuffle after some stages can leave it to their source to permute whole files."""
    passed = (nodes.Map, nodes.Expand, nodes.Split)
    later = [node for own in upstream.nodes[1:] for node in own]
    in_runs = upstream.split is None or upstream.split.deals == "runs"
    return upstream.is_lazy and in_runs and all(isinstance(node, passed) for node in later)


def ends_in_shuffle(upstream: Shape) -> bool:
    """Whether some stages are a source, row-wise ones, one that permutes by place, and maps."""
    *earlier, last = upstream.ordering_places
    permute = upstream.at(last, nodes.Permute)
    return bool(permute and permute.by_place) and all(map(upstream.is_rowwise, earlier[1:]))
