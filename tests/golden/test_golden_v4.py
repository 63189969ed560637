"""The orders of the stages that came after version 3. Add to the file, and change nothing in it.

`python -m tests.golden.test_golden_v4` adds the recipes that it lacks.
"""

import json
from unittest import mock

import pyarrow.compute as pc
import pytest

import stages
from pipeline.data.update import batches_of
from pipeline.runtime.parcels import stages_within
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    Filter,
    FromIterable,
    GlobalBatch,
    Lookup,
    Neighbours,
    ReadParquet,
    ReadText,
    Sample,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.golden import recipes_v3
from tests.golden.recipes import rows

ORDERS = recipes_v3.HERE / "orders-v4.json"
KEYS = FromIterable(lambda: ({"n": n} for n in range(999)))
RECIPES = {
    "text": lambda split: (
        ReadText(recipes_v3.HERE / "lines.txt") | Shuffle(3, window=9) | split | Batch(4)
    ),
    "sample": lambda split: rows() | Shuffle(window=9) | Sample("key") | split | Batch(4),
    "balanced": lambda split: rows() | split | Sample(balance="key", size=50) | GlobalBatch(4),
    "neighbours": lambda split: (
        rows() | Neighbours({"key": [-1, 2]}, edge="drop") | Shuffle() | split | Batch(4)
    ),
    "last rows shared": lambda split: rows() | split | Filter(pc.field("key") > 3) | Batch(2),
    "carried over": lambda split: rows() | Shuffle() | split | Batch(3, by="key", window=9),
    "lazy": lambda split: (
        ReadParquet([recipes_v3.HERE / "a.parquet", recipes_v3.HERE / "b.parquet"] * 3, lazy=True)
        | Shuffle(window=32)
        | split
        | Batch(4)
    ),
    "long blocks": lambda split: (
        ReadParquet([recipes_v3.HERE / "a.parquet", recipes_v3.HERE / "b.parquet"] * 7)
        | Shuffle(window=32)
        | split
        | GlobalBatch(8, virtual_ranks=2)
        | Take(20)
    ),
    "lookup": lambda split: (
        rows() | Lookup(KEYS, {"key": "k"}, key="n", value="n") | Shuffle() | split | Batch(4)
    ),
}


def steps_of(name):
    """The `index` of each batch in two epochs, for each of two ranks."""
    recipes = (RECIPES[name](SplitByNode(rank, 2)).at_epoch(e) for e in (0, 1) for rank in (0, 1))
    with mock.patch.object(SIZES, "long_block_bytes", 1 if name == "long blocks" else 2**22):
        return [
            [b.index.tolist() for item in recipe for b in batches_of(item)] for recipe in recipes
        ]


@pytest.mark.parametrize("name", RECIPES)
def test_a_new_run_has_the_pinned_order(name):
    assert steps_of(name) == json.loads(ORDERS.read_text())[name]


def test_every_source_and_ordering_stage_is_pinned():
    builders = [*recipes_v3.RESUMED.values(), *RECIPES.values()]
    chains = [build(SplitByNode())._stages for build in builders]
    used = {type(stage).__name__ for c in chains for stage in (c[0], *stages_within(c))}
    assert set(stages.__all__) - used == {"Cache", "Collate", "Map"}  # `STORED` has the first


if __name__ == "__main__":
    pinned = json.loads(ORDERS.read_text())
    pinned |= {name: steps_of(name) for name in RECIPES if name not in pinned}
    ORDERS.write_text(json.dumps(pinned) + "\n")
