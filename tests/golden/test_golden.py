"""What users have stored must keep its meaning. Do not regenerate the golden files."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

from pipeline import Loader
from pipeline.legacy.keys import file_identity
from pipeline.storage import pinned
from pipeline.storage.fingerprint import digest, fingerprint
from pipeline.storage.systems import locate
from pipeline.util.integers import generator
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
from tests.golden import recipes
from tests.golden.releases import as_released, keys_are_as_released
from tests.helpers import plains, watching_what_is_made

pytestmark = pytest.mark.filterwarnings("ignore:.*(key|resumed run)")
GOLDEN = Path(__file__).parent
EXPECTED = json.loads((GOLDEN / "released/expected.json").read_text())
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
    if name == "lanes" and world_size == 3:  # which version 1 refused, so nothing is pinned
        return None
    loader.load_state_dict(state)
    return [batch.index.tolist() for batch in loader]


@pytest.mark.parametrize("name", RECIPES)
@as_released()
def test_the_order_and_the_state(name):
    golden, now = json.loads((GOLDEN / "orders-v1.json").read_text())[name], record(name)
    is_as_released = name != "mix"  # in a new run, a source that is used in part goes on
    assert (now["order"] == golden["order"]) == is_as_released
    for state in (golden["state"], now["state"])[: 1 + is_as_released]:
        assert rest(name, state, 1, 2) == golden["order"][2:]
        assert rest(name, state, 2, 3) == golden["on three"]


def test_the_random_stream():
    assert generator("window", 0, 0, 0).permutation(9).tolist() == [8, 7, 6, 2, 1, 0, 5, 4, 3]


def test_the_keys_of_what_is_stored(cache):
    len(ROWS | Batch(2, dedup="key")), len(ROWS | Pack(8))
    assert sorted(folder.name for folder in (cache / "census-v2").iterdir()) == [
        "c3e8e542f00e9f05090cc3ff2801c35b",
        "ed4b08e84da176633df56f4517c208b8",
    ]
    assert fingerprint(Map(dict, remove_columns=["a"])) == "bfe4a7a02b351eae21c102717e8fdf04"


@pytest.mark.parametrize("name", [*recipes.STORED, *recipes.STORED_WITH_CODE])
def test_a_released_census_or_cache_is_used(cache, tmp_path, name):
    shutil.copytree(GOLDEN / "released/cache", cache)
    kept = shutil.copytree(GOLDEN / "released/kept", tmp_path / "kept")
    build = (recipes.STORED | recipes.STORED_WITH_CODE)[name]
    with watching_what_is_made() as made:
        for _ in ("as it was stored", "and after any migration"):
            assert digest(plains(build(kept))) == EXPECTED["items"][name]
    assert not made or (name in recipes.STORED_WITH_CODE and not keys_are_as_released())


def test_an_option_that_is_added_to_a_stage_changes_no_key(monkeypatch):
    before = fingerprint(Pack(8))
    monkeypatch.setattr(Pack, "__module__", "stages.shuffle")
    assert fingerprint(Pack(8)) == before
    monkeypatch.setitem(pinned._PINNED, "Pack", ("stages.pack", "length"))  # as if they were new
    assert fingerprint(Pack(8)) not in (before, fingerprint(Pack(8, separator=1)))
    stage = Pack(8)
    key = fingerprint(stage)
    del vars(stage)["separator"]
    assert fingerprint(stage) == key


@pytest.mark.parametrize("name", recipes.FAULTY)
def test_tokens_that_the_release_got_wrong_are_made_again(cache, tmp_path, name):
    shutil.copytree(GOLDEN / "released/cache", cache)
    kept = shutil.copytree(GOLDEN / "released/kept", tmp_path / "kept")
    recipe = recipes.FAULTY[name](kept)
    assert digest(plains(recipe)) != EXPECTED["items"][name]
    assert [token for row in recipe for token in row["input_ids"]].count(5) == 9


@pytest.mark.parametrize(("name", "world_size"), [("one leg", 2), ("two legs", 3)])
def test_a_released_state_loads(name, world_size):
    loader = Loader(recipes.resumable(world_size))
    loader.load_state_dict(EXPECTED[name]["state"])
    assert [batch.index.tolist() for batch in loader] == EXPECTED[name]["rest"]


@pytest.mark.filterwarnings("ignore:.*(single process|distributed is disabled)")
@pytest.mark.parametrize("name", ["one-leg", "two-legs"])
def test_a_released_distributed_checkpoint_hands_over_its_first_leg(name):
    loader = Loader(recipes.resumable(2))
    dcp.load({"loader": loader}, checkpoint_id=GOLDEN / f"released/checkpoint-{name}")
    assert [batch.index.tolist() for batch in loader] == EXPECTED["one leg"]["rest"]


def test_a_local_files_released_key(write):
    (path,) = write(1).iterdir()
    found, file = path.stat(), locate(str(path))[0].info(str(path))
    text = f"{path}\0{found.st_size}\0{found.st_mtime_ns}\0{found.st_ctime_ns}"
    assert file_identity(file) == hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
