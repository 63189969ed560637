import copy
import json
import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from pipeline import Loader, gather
from pipeline.data.rows import Item
from stages import Batch, Collate, Filter, Map, ReadParquet, Shuffle, SplitByNode
from tests.helpers import plains, python, real, source

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def recipe(write):
    rows = ReadParquet(write(20, 13, input_ids=lambda n: [n] * (n % 5 + 1)))
    return rows | Shuffle() | Batch(4, "pad") | Collate(columns=["id", "input_ids"])


@pytest.mark.parametrize("copied", [False, True])
def test_the_epoch_reaches_persistent_workers(recipe, copied):
    dataset = copy.deepcopy(recipe.to_torch()) if copied else recipe.to_torch()
    stock = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    ours = Loader(recipe, 2, persistent_workers=True)
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        ours.set_epoch(epoch)
        assert plains(stock) == plains(ours) == plains(recipe.at_epoch(epoch))
    assert plains(recipe) != plains(recipe.at_epoch(1))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_lambdas_and_closures_under_every_start_method(write, method):
    offset = 100
    rows = ReadParquet(write(9)) | Map(lambda row: {"id": row["id"] + offset})
    recipe = rows | Filter(lambda row: row["id"] != offset + 1) | Shuffle() | Batch(2) | Collate()
    loader = Loader(recipe, 1, multiprocessing_context=method, persistent_workers=True)
    assert [plains(loader), plains(loader)] == [plains(recipe), plains(recipe.at_epoch(1))]
    assert sorted(real(recipe)) == [100, *range(102, 109)]


def test_the_hash_seed_changes_nothing(write):
    folder = write(50, key=lambda n: f"k{n % 9}")
    recipe = f"ReadParquet({str(folder)!r}) | Shuffle() | Batch(4, dedup='key')"
    code = f"from stages import *; print(list({recipe}))"
    assert (
        python("-c", code, PYTHONHASHSEED="1").stdout
        == python("-c", code, PYTHONHASHSEED="2", EVENFEED_CACHE=str(folder / "_c")).stdout
    )


def test_a_whole_pass_moves_to_the_next_epoch_and_a_peek_does_not(recipe):
    loader = Loader(recipe)
    iter(loader), next(iter(loader))
    assert [plains(loader), plains(loader)] == [plains(recipe), plains(recipe.at_epoch(1))]
    assert loader.epoch == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_writable_tensors_that_keep_their_attributes(recipe, workers):
    *_, last = DataLoader(recipe.to_torch(), batch_size=None, num_workers=workers)
    assert type(last) is Item
    assert set(last) == {"id", "input_ids"}
    last["id"] += 1
    for batch in (last, last.to("cpu"), copy.copy(last), pickle.loads(pickle.dumps(last))):
        assert batch.valid.tolist() == [True, False, False, False]
        assert torch.equal(batch.index + 1, batch["id"])


@pytest.mark.parametrize("extreme", [1, -100, 50_000, 2**20, -(2**40)])
def test_integers_of_any_size_survive_the_way_from_a_worker(write, extreme):
    recipe = ReadParquet(write(40, input_ids=lambda n: [extreme, n] * 40)) | Batch(20) | Collate()
    batches = list(Loader(recipe, 1))
    assert plains(batches) == plains(recipe)
    assert batches[0]["input_ids"].dtype == torch.int64


def count_real(batch):
    return int(batch.valid.sum())


def test_dataloaders_options_are_taken(recipe):
    for workers in (0, 2):
        assert list(Loader(recipe, workers, collate_fn=count_real)) == [4] * 8 + [1]


def test_batches_go_to_the_device(recipe):
    batch = next(iter(Loader(recipe, device="meta")))
    assert {tensor.device.type for tensor in (*batch.values(), batch.index, batch.valid)} == {
        "meta"
    }


@cuda
@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_and_cuda_batches(recipe, workers):
    pinned = next(iter(Loader(recipe, workers, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in (*pinned.values(), pinned.index, pinned.valid))
    loader = Loader(recipe, workers, device="cuda", pin_memory=True)
    assert next(iter(loader)).valid.is_cuda
    assert loader.state_dict()["legs"][0]["steps"] == 1  # not the batch that is being copied
    assert plains(loader) == plains(recipe)


@cuda
@pytest.mark.gpu
def test_a_busy_gpu_reads_each_batch_before_its_memory_is_used_again():
    class Boxed:
        def __init__(self, values):
            self.values = values

        def to(self, device):
            return Boxed(self.values.to(device))

    def large(rows):
        values = torch.full((2**20,), rows[0]["x"])
        return {"plain": values, "boxed": Boxed(values)}

    recipe, found = source(*({"x": x} for x in range(40))) | Batch(1) | Collate(fn=large), []
    for batch in Loader(recipe, device="cuda"):
        torch.cuda._sleep(10**7)
        found.append(torch.stack([batch["plain"].max(), batch["boxed"].values.max()]))
    assert torch.stack(found).tolist() == [[x, x] for x in range(40)]


@pytest.mark.parametrize(("rank", "shown"), [(0, True), (1, False)])
def test_the_progress_bar_is_rank_zeros(write, capsys, rank, shown):
    list(Loader(ReadParquet(write(6)) | SplitByNode(rank, 2), progress=True))
    assert bool(re.search(r"3/3.*waited \d+%", capsys.readouterr().err)) == shown


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_torchdatas_stateful_loader(recipe, workers):
    def loader(epoch):
        return StatefulDataLoader(
            recipe.at_epoch(epoch).to_torch(), batch_size=None, num_workers=workers
        )

    first, second = loader(1), loader(0)
    batches = iter(first)
    head = [next(batches) for _ in range(3)]
    second.load_state_dict(first.state_dict())
    assert plains([*head, *second]) == plains(recipe.at_epoch(1))


def test_gather_without_a_process_group(recipe):
    *_, last = Loader(recipe)
    values = {
        "logits": torch.ones(4, 3),
        "rest": [last.index, (["abcd"] * 4, np.arange(4))],
        "none": None,
    }
    gathered = gather(last, values)
    assert gathered["logits"].shape == (1, 3)
    assert (
        json.dumps(gathered["rest"], default=lambda array: array.tolist())
        == f'[[{last.index[0]}], [["abcd"], [0]]]'
    )
    with pytest.raises(ValueError, match="reduction='none'"):
        gather(last, torch.tensor(1.0))
    with pytest.raises(TypeError, match="`valid` attribute"):
        gather(dict(last), last.index)
