"""What release 9f4b0b2 gave and stored must keep its meaning. Do not regenerate the files."""

import collections
import itertools
import json
import shutil

import numpy as np
import pytest

import stages
from pipeline import Loader
from pipeline.data.update import batches_of
from pipeline.storage.fingerprint import digest
from tests.golden import recipes_v3 as recipes
from tests.golden.recipes import rows, tokens
from tests.golden.releases import as_released, keys_are_as_released, load
from tests.helpers import plains, watching_what_is_made

RELEASED = recipes.HERE / "released-v3"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
RUNS = EXPECTED["runs"]

# On other ranks these pack, drop or end otherwise, so their batches' `index` is no measure.
NOT_BY_ROWS = {"dropped", "best fit", "endless packs", "texts", "chats", "named mix"}

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.EvenfeedWarning")


def resumed(name, world_size, state):
    return [load(loader, state) for loader in recipes.loaders(name, world_size)]


def real_rows(group, steps=None):
    items = (item for loader in group for item in itertools.islice(loader, steps))
    batches = (batch for item in items for batch in batches_of(item))
    found = (np.atleast_1d(batch.index)[np.atleast_1d(batch.valid)] for batch in batches)
    return collections.Counter(itertools.chain.from_iterable(each.tolist() for each in found))


@pytest.mark.parametrize("name", recipes.RESUMED)
@as_released()
def test_a_new_run_has_the_released_order(name):
    assert recipes.steps_of(recipes.loaders(name, 2)) == RUNS[name]["steps"]


@pytest.mark.parametrize("name", recipes.RESUMED | recipes.REORDERED)
@pytest.mark.slow
def test_a_released_state_goes_on_with_the_rows_that_it_had_left(name):
    for saved in RUNS[name]["states"]:
        rest = RUNS[name]["steps"][saved["step"] :]
        assert recipes.steps_of(resumed(name, 2, saved["state"])) == rest
        assert recipes.steps_of(resumed(name, 3, saved["state"])) == saved["on three"]
        saved_again = resumed(name, 2, saved["state"])[0].state_dict()
        assert recipes.steps_of(resumed(name, 2, saved_again)) == rest


@pytest.mark.parametrize("name", sorted(recipes.RESUMED.keys() - NOT_BY_ROWS))
def test_what_is_pinned_for_other_ranks_is_the_rest_of_the_epoch(name):
    saved = RUNS[name]["states"][0]
    before = real_rows(recipes.loaders(name, 2), saved["step"])
    after = real_rows(resumed(name, 3, saved["state"]))
    assert before + after == real_rows(recipes.loaders(name, 2))


@pytest.mark.parametrize("name", recipes.STORED | recipes.STORED_WITH_CODE)
def test_a_released_census_or_cache_is_used(cache, tmp_path, name):
    shutil.copytree(RELEASED / "cache", cache)
    kept = shutil.copytree(RELEASED / "kept", tmp_path / "kept")
    with watching_what_is_made() as made:
        items = plains((recipes.STORED | recipes.STORED_WITH_CODE)[name](kept))
    assert digest(repr(items).encode()) == EXPECTED["items"][name]
    assert not made or (name in recipes.STORED_WITH_CODE and not keys_are_as_released())


@pytest.mark.parametrize("name", recipes.REORDERED)
def test_a_new_run_has_another_order_where_users_gain(name):
    assert recipes.steps_of(recipes.loaders(name, 2)) != RUNS[name]["steps"]


def test_a_state_whose_hold_out_leaked_goes_on_only_with_the_right_rows():
    saved = RUNS["leaking"]["states"][0]
    with pytest.raises(ValueError, match=r"hold-out overlapped.*allow_changes"):
        resumed("leaking", 2, saved["state"])
    group = [
        load(each, saved["state"]) for each in recipes.loaders("leaking", 2, allow_changes=True)
    ]
    assert (
        recipes.steps_of(group) == recipes.steps_of(recipes.loaders("leaking", 2))[saved["step"] :]
    )


def test_a_released_state_needs_vouching_after_an_edit():
    state = RUNS["function"]["states"][0]["state"]
    edited = rows() | stages.Filter(lambda row: row["key"] % 2) | stages.Shuffle()
    loader = Loader(edited | stages.SplitByNode(0, 2) | stages.Batch(3))
    with pytest.raises(ValueError, match="or Python or a library has changed"):
        loader.load_state_dict(state)
    assert load(loader, state, is_edited=True).step == state["legs"][0]["steps"]


def test_a_state_from_before_a_default_changed_names_the_edit():
    saved = json.loads((RELEASED / "defaults.json").read_text())

    def loader(**options):
        return Loader(tokens("texts", **options) | stages.Pack(4))

    with pytest.raises(ValueError, match="unless add_eos=False"):
        loader().load_state_dict(saved["state"])
    rest = load(loader(add_eos=False), saved["state"])
    assert [pack["input_ids"] for pack in rest] == saved["rest"]
