"""What release 8f0af65 gave and stored must keep its meaning. Do not regenerate the files."""

import json
import shutil

import pytest

from pipeline import Loader
from pipeline.storage.fingerprint import digest
from stages import SplitByNode
from tests.golden import recipes_v2 as recipes
from tests.golden.releases import as_released, keys_are_as_released
from tests.helpers import plains, watching_what_is_made

RELEASED = recipes.HERE / "released-v2"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*(resumed run|key)")


@pytest.mark.parametrize("name", recipes.RESUMED)
def test_the_order_through_changes_and_a_released_state(name):
    expected = EXPECTED["runs"][name]
    with as_released():
        assert digest(recipes.run(name, recipes.LEGS)[0]) == expected["items"]
    (rest,), _ = recipes.run(name, recipes.LEGS[2:], expected["state"])
    assert digest(rest) == expected["last"]


def test_a_released_state_that_hashed_a_partial_census_loads():
    recipe = recipes.RESUMED["flat map"](SplitByNode(0, 1))
    loader = Loader(recipe)
    loader.load_state_dict(EXPECTED["partial"])
    assert plains(loader) == plains(recipe)[1:]


@pytest.mark.parametrize("name", [*recipes.STORED, *recipes.UNTRUSTED])
def test_what_was_stored_is_used_unless_its_key_could_stand_for_other_rows(cache, tmp_path, name):
    shutil.copytree(RELEASED / "cache", cache)
    kept = shutil.copytree(RELEASED / "kept", tmp_path / "kept")
    with watching_what_is_made() as made:
        items = plains((recipes.STORED | recipes.UNTRUSTED)[name](kept))
    assert bool(made) == (name in recipes.UNTRUSTED) or (made and not keys_are_as_released())
    if name == "blocks without a version":
        assert [row["key"] for row in items] == [*range(6)]
    else:
        assert digest(repr(items).encode()) == EXPECTED["items"][name]
