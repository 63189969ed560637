"""What users have stored must keep its meaning. Do not regenerate the golden files."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import Loader
from pipeline.fingerprint import fingerprint
from pipeline.integers import generator
from pipeline.layout import Layout
from pipeline.scan import Scan
from pipeline.storage.folder import Folder
from stages import (
    Batch,
    BatchByTokens,
    Filter,
    FlatMap,
    Map,
    Mix,
    Pack,
    ReadArrow,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
)
from stages._cached import CacheShards, Part, stored_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*key")
GOLDEN = Path(__file__).parent / "golden"
ROWS = ReadParquet(GOLDEN / "*.parquet")
RECIPES = {
    "shuffle": lambda split: ROWS | Shuffle(7) | split | Batch(4),
    "lanes": lambda split: ROWS | Shuffle(window=33) | split | Repeat(2) | Batch(8, "drop"),
    "arrow": lambda split: (
        ReadArrow(GOLDEN / "*.arrow") | split | Shuffle(window=5) | Batch(3, "pad")
    ),
    "dedup": lambda split: ROWS | Shuffle() | Batch(6, dedup="key") | split,
    "dedup two": lambda split: (
        ROWS | Shuffle() | split | Batch(3, "drop", ["key", "name"], window=48)
    ),
    "filter": lambda split: (
        ROWS | split | Filter(lambda row: row["key"] % 3) | Shuffle(window=16) | Batch(4)
    ),
    "flat map": lambda split: (
        ROWS | FlatMap(lambda row: [{}] * (row["key"] % 3)) | Shuffle(window=16) | split | Batch(8)
    ),
    "concat": lambda split: ROWS | Pack(16) | Shuffle(window=8) | split | Batch(2),
    "best fit": lambda split: ROWS | Shuffle() | Pack(16, "best_fit") | split | Batch(2),
    "tokens": lambda split: ROWS | Shuffle() | BatchByTokens(30) | split,
    "mix": lambda split: (
        Mix([ROWS, ReadArrow(GOLDEN / "*.arrow")], [2, 1], 120)
        | Shuffle(window=32)
        | split
        | Batch(4)
    ),
}


def record(name):
    """Rank 1 of 2 in epoch 1, its state after two steps, and what is then left for rank 2 of 3."""
    loader = Loader(RECIPES[name](SplitByNode(1, 2)).at_epoch(1))
    order = [batch.index.tolist() for batch in loader.pipeline]
    list(zip(range(2), loader, strict=False))
    return {
        "order": order,
        "state": loader.state_dict(),
        "on three": rest(name, loader.state_dict(), 2, 3),
    }


def rest(name, state, rank, world_size):
    loader = Loader(RECIPES[name](SplitByNode(rank, world_size)))
    if name == "lanes" and world_size == 3:  # Repeat counts per rank
        return None
    loader.load_state_dict(state)
    return [batch.index.tolist() for batch in loader]


@pytest.mark.parametrize("name", RECIPES)
def test_the_order_and_the_state(name):
    golden = json.loads((GOLDEN / "orders-v1.json").read_text())[name]
    assert record(name) == golden
    assert rest(name, golden["state"], 1, 2) == golden["order"][2:]


def test_the_random_stream():
    assert generator("window", 0, 0, 0).permutation(9).tolist() == [8, 7, 6, 2, 1, 0, 5, 4, 3]


def test_the_keys_of_what_is_stored(cache):
    len(ROWS | Batch(2, dedup="key")), len(ROWS | Pack(8))
    assert sorted(folder.name for folder in (cache / "census-v1").iterdir()) == [
        "c3e8e542f00e9f05090cc3ff2801c35b",
        "ed4b08e84da176633df56f4517c208b8",
    ]
    assert fingerprint(Map(dict, remove_columns=["a"])) == "bfe4a7a02b351eae21c102717e8fdf04"


def test_a_stored_census_is_used(cache):
    len(ROWS | Pack(8))
    (stored,) = [
        file
        for file in cache.rglob("*.arrow")
        if file.stat().st_size == (GOLDEN / "stored/census").stat().st_size
    ]
    shutil.copy(GOLDEN / "stored/census", stored)
    assert sum(len(pack["input_ids"]) for pack in ROWS | Pack(8)) == 776
    assert stored.read_bytes() == (GOLDEN / "stored/census").read_bytes()


def test_a_stored_cache_opens():
    (manifest,) = GOLDEN.glob("stored/v1/*.json")
    shards = stored_shards(Folder.at(manifest.parent), Part(manifest.stem, 0, 20, 100))
    source = CacheShards(shards, Layout())
    with contextlib.closing(Scan()) as scan:
        rows = source.read(np.arange(source.size), scan.store())()
    assert rows.to_dicts() == list(ReadArrow(GOLDEN / "*.arrow"))
    assert rows.index.tolist() == list(range(100, 120))
