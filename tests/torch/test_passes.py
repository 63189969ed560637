"""Where a pass begins, after one that was whole, broken off, or only a peek."""

import itertools

import pytest
from torch.utils.data import DataLoader

from pipeline import Loader
from stages import Batch, Collate, Mix, ReadParquet, Repeat, Shuffle, SplitByNode, Take
from tests.helpers import real

LOADERS = {"own": Loader, "stock": lambda recipe: DataLoader(recipe.to_torch(), batch_size=None)}


@pytest.fixture
def rows(write):
    return ReadParquet(write(60)) | Shuffle()


@pytest.fixture(params=LOADERS)
def load(request):
    return LOADERS[request.param]


def first(batches, steps):
    return real(itertools.islice(batches, steps))


def test_after_a_break_comes_the_next_epoch(rows, load):
    loader = load(recipe := rows | Batch(4) | Collate())
    for epoch in range(3):
        assert first(loader, 1) == first(recipe.at_epoch(epoch), 1)  # a peek
        assert first(loader, 3) == first(recipe.at_epoch(epoch), 3)
    getattr(loader, "dataset", loader).set_epoch(2)
    assert real(loader) == real(recipe.at_epoch(2))
    assert first(loader, len(recipe)) == real(recipe.at_epoch(3))
    assert real(loader) == real(recipe.at_epoch(4))


@pytest.mark.parametrize("kind", ["endless", "limited", "mix"])
def test_a_long_run_goes_on_after_a_break(rows, load, kind):
    recipes = {
        "endless": rows | Repeat() | Batch(4),
        "limited": rows | Repeat() | Batch(4) | Take(50),
        "mix": Mix({"a": rows}, {"a": 1}, 200) | Batch(4),
    }
    loader = load(recipes[kind])
    assert [n for _ in range(3) for n in first(loader, 3)] == first(recipes[kind], 9)


def test_the_state_after_a_break_is_the_place_of_the_break(rows):
    loader, resumed = Loader(recipe := rows | Batch(4)), Loader(recipe)
    first(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert (loader.epoch, loader.step) == (0, 3) and real(resumed) == real(recipe)[12:]
    assert loader.meta.epoch == 1


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_stock_loaders_workers_move_on_and_refuse_to_repeat(rows, persistent):
    dataset = (recipe := rows | Batch(2) | Collate()).to_torch()
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert first(loader, 1) == first(recipe, 1)
    assert [real(loader), real(loader)] == [real(recipe.at_epoch(epoch)) for epoch in (0, 1)]
    first(loader, 20)
    with pytest.raises(RuntimeError, match="broke off"):
        first(loader, 1)
    dataset.set_epoch(5)
    assert real(loader) == real(recipe.at_epoch(5))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loaders_own_batches_keep_the_marks(write, workers):
    rows = ReadParquet(write(7)) | SplitByNode(1, 2)
    (batch,) = DataLoader(rows.to_torch(), batch_size=4, num_workers=workers)
    assert (batch.valid.tolist(), batch.index.tolist()) == ([True] * 3 + [False], [4, 5, 6, 6])
    with pytest.raises(ValueError, match="batch_size=None"):
        list(DataLoader((rows | Batch(2) | Collate()).to_torch(), num_workers=workers))
