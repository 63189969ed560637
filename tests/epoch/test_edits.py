"""A state, after an edit to a function that decides the order, or an upgrade."""

import itertools
import json
import re
import shutil

import pyarrow.compute as pc
import pytest

from pipeline import Loader, Stage
from pipeline.storage import fingerprint
from pipeline.util.sizes import SIZES
from stages import (
    Batch,
    Filter,
    FlatMap,
    GlobalBatch,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
)
from tests.helpers import real

pytestmark = pytest.mark.filterwarnings("ignore:.*resumed run")


def without(blocked):
    return Filter(lambda row: row["id"] != blocked)


RECIPES = {
    "filter": lambda rows, n: rows | without(n),
    "map": lambda rows, n: rows | Map(lambda row: {"ok": row["id"] != n}) | Filter(pc.field("ok")),
    "named mix": lambda rows, n: Mix({"a": rows | without(n)}, {"a": 1}, "never"),
    "listed mix": lambda rows, n: Mix([rows | without(n)], [1], 150),
    "endless": lambda rows, n: rows | Repeat() | without(n),
    "flat map": lambda rows, n: rows | FlatMap(lambda row: [{}] * (row["id"] != n)),
    "children": lambda rows, n: rows | FlatMap(lambda _: [{}]) | without(n),
}


def state_after(recipe, steps):
    loader = Loader(recipe)
    list(itertools.islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(recipe, state, **options):
    loader = Loader(recipe, **options)
    loader.load_state_dict(state)
    return loader


def password(recipe, state):
    with pytest.raises(ValueError, match="could lose some rows and repeat others") as refusal:
        resumed(recipe, state, allow_changes=True)
    return re.search(r"vouch='(\w+)'", str(refusal.value))[1]


@pytest.mark.parametrize("name", RECIPES)
def test_an_edit_loads_unless_it_changes_a_fact_that_the_run_has_used(write, name):
    rows = ReadParquet(write(200))
    state = state_after(RECIPES[name](rows, -1) | Batch(4), 10)
    rest = itertools.islice(resumed(RECIPES[name](rows, 42) | Batch(4), state), 1)
    assert real(rest) == [40, 41, 43, 44]
    for used in (0, 39):
        password(RECIPES[name](rows, used) | Batch(4), state)


def test_a_shuffle_after_the_edit_has_used_every_fact(write):
    rows = ReadParquet(write(200))
    state = state_after(rows | without(-1) | Shuffle() | Batch(4), 2)
    password(rows | without(199) | Shuffle() | Batch(4), state)
    expected = real(rows | Shuffle() | Batch(4))[8:]
    assert real(resumed(rows | without(-2) | Shuffle() | Batch(4), state)) == expected


def test_the_facts_of_other_ranks_and_earlier_legs_count(write):
    rows = ReadParquet(write(200))

    def recipe(blocked, world_size):
        return rows | SplitByNode(0, world_size) | without(blocked) | Batch(4)

    state = state_after(recipe(-1, 2), 3)
    password(recipe(105, 2), state)
    assert real(resumed(recipe(150, 2), state))[0] == 12
    updates = rows | SplitByNode()
    state = state_after(updates | without(-1) | GlobalBatch(8), 3)
    password(updates | without(177) | GlobalBatch(8), state)
    assert resumed(updates | without(190) | GlobalBatch(8), state).step == 3


def test_an_edit_of_labels_alone_loads_with_the_same_packs(write):
    rows = ReadParquet(write(50, input_ids=lambda n: [n] * (n % 5 + 1))) | Shuffle() | Repeat()
    state = state_after(rows | Pack(8), 5)
    unlearnt = Map(lambda row, _: {"labels": [-100] * len(row["input_ids"])}, with_index=True)
    (pack,) = itertools.islice(resumed(rows | unlearnt | Pack(8), state), 1)
    assert pack["input_ids"] == list(itertools.islice(rows | Pack(8), 6))[5]["input_ids"]


def test_what_cannot_be_known_is_refused_until_it_is_vouched_for(write, cache):
    rows = ReadParquet(write(200))
    state = state_after(rows | without(-1) | Batch(4), 10)
    shutil.rmtree(cache)
    vouch = password(rows | without(-2) | Batch(4), state)
    loader = resumed(rows | without(-2) | Batch(4), state, vouch=vouch)
    later = loader.state_dict()
    assert real(loader)[0] == 40
    with pytest.raises(ValueError, match="vouch="):  # it is no licence for later edits
        resumed(rows | without(5) | Batch(4), later, vouch=vouch)
    with pytest.raises(ValueError, match="other rows to order"):  # nor against the sample
        resumed(rows | without(5) | Batch(4), state, vouch=vouch)


@pytest.mark.parametrize("method", ["select", "arrange"])
def test_an_edit_to_a_stages_own_order_is_refused(write, method):
    rows = ReadParquet(write(20))

    def stage(first):
        methods = {
            "select": {"select": lambda self, size, epoch: range(first, size)},
            "arrange": {
                "measure": lambda self, rows: rows["id"],
                "arrange": lambda self, facts: ([n] for n in range(first, len(facts))),
            },
        }
        return type("Own", (Stage,), methods[method])()

    state = state_after(rows | stage(0), 3)
    password(rows | stage(1), state)
    assert real(resumed(rows | stage(0), state))[0] == 3


def test_a_file_that_a_filter_reads_counts_as_its_code(write, tmp_path):
    rows, path = ReadParquet(write(200)), tmp_path / "blocked.json"

    def recipe(blocked):
        path.write_text(json.dumps(blocked))
        return rows | Filter(lambda row: row["id"] not in json.loads(path.read_text())) | Batch(4)

    state = state_after(recipe([]), 20)
    with pytest.raises(ValueError, match=r"reads \S+blocked.json, which has changed"):
        resumed(recipe([70]), state)
    assert real(resumed(recipe([81]), state))[:2] == [80, 82]


def test_after_an_upgrade_a_sample_is_compared_and_an_edit_is_still_seen(write, monkeypatch, cache):
    rows = ReadParquet(write(200))

    def recipe(blocked):
        return rows | Filter(lambda row: pc.not_equal(row["id"], blocked).as_py()) | Batch(4)

    state, version_of = state_after(recipe(-1), 20), fingerprint.library_version
    shutil.rmtree(cache)
    monkeypatch.setattr(
        fingerprint, "library_version", lambda *a: version_of(*a) and f"{version_of(*a)}.1"
    )
    assert real(resumed(recipe(-1), state))[0] == 80
    password(recipe(70), state)


def test_a_state_keeps_its_window_until_its_epoch_ends(write, monkeypatch):
    monkeypatch.setattr(SIZES, "window_bytes", 2**15)
    folder = write(100, 100, group=10, text=lambda n: f"{n:03}" * 400)
    wide, narrow = (ReadParquet(folder, names) | Shuffle() | Batch(4) for names in (None, "id"))
    assert real(wide) != real(narrow)
    loader = resumed(narrow, state_after(wide, 10))
    again = resumed(narrow, loader.state_dict())
    assert real(loader) == real(again) == real(wide)[40:]
    assert real(loader) == real(narrow.at_epoch(1))


@pytest.mark.parametrize(
    "name", ["stages.shuffle.LANES", "pipeline.epoch.virtual._MOST_WINDOW_PARTS"]
)
def test_a_state_keeps_its_lanes_when_a_release_has_others(write, monkeypatch, name):
    folder = write(400, group=10)

    def recipe():
        return ReadParquet(folder) | Shuffle(window=16) | SplitByNode() | GlobalBatch(8)

    def ids(updates):
        return real(itertools.chain.from_iterable(updates))

    state, expected = state_after(recipe(), 10), ids(recipe())
    monkeypatch.setattr(name, 2)
    assert ids(recipe()) != expected
    assert ids(resumed(recipe(), state)) == expected[80:]
