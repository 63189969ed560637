import itertools

import pytest
import torch
from accelerate import Accelerator

from pipeline import Loader
from pipeline.bridges.accelerate import prepare_loader
from stages import Batch, Collate, Filter, ReadParquet, SplitByNode
from tests.helpers import real
from tests.training import COLUMNS, Classifier

pytestmark = pytest.mark.frameworks


def job(folder, data):
    accelerator, results = Accelerator(cpu=True, gradient_accumulation_steps=3), {}
    ending = Batch(4) | Collate(pad_id=0, columns=["input_ids", "attention_mask", "label", "id"])
    recipe = ReadParquet(data) | SplitByNode() | ending
    with pytest.raises(TypeError, match="prepare_loader"):
        accelerator.prepare(Loader(recipe))
    for dispatches, workers in itertools.product((True, False), (0, 1)):
        accelerator.dataloader_config.dispatch_batches = dispatches
        stock = torch.utils.data.DataLoader(recipe.to_torch(), None, num_workers=workers)
        with pytest.raises(ValueError, match="would split each part again"):
            list(accelerator.prepare(stock))
        accelerator.free_memory()
        accelerator.gradient_state.dataloader_references = [None]

    loader = prepare_loader(accelerator, Loader(recipe))
    results["gathered"] = [
        n for b in loader for n in accelerator.gather_for_metrics(b["id"]).tolist()
    ]
    next(iter(loader))
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    list(loader)
    accelerator.load_state(folder / "state")
    results["resumed"] = loader.epoch, real(loader)

    model = Classifier()
    wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    lopsided = ReadParquet(data) | SplitByNode() | Filter(lambda row: row["id"] < 6) | ending
    results["syncs"], results["losses"], results["names"] = [], [], []
    for batch in prepare_loader(accelerator, Loader(lopsided), checkpoint=False):
        with accelerator.accumulate(wrapped):
            loss = wrapped(batch["input_ids"], batch["attention_mask"], batch["label"])["loss"]
            accelerator.backward(loss)
            optimizer.step()
        results["syncs"].append(accelerator.sync_gradients)
        results["losses"].append(loss.item())
        results["names"] += accelerator.gather_for_metrics([f"r{n}" for n in batch["id"]])
    results["weights"] = model.weights()

    for wrong in (SplitByNode(0, 1), SplitByNode(0, 3)):
        with pytest.raises(ValueError, match=r"data-parallel rank \d of 2"):
            prepare_loader(accelerator, Loader(ReadParquet(data) | wrong | ending))
    accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer.optimizer))
    with pytest.raises(ValueError, match="would run out early"):
        list(loader)
    return results


def test_accelerate(torchrun, write):
    first, second = torchrun(job, 2, write(10, **COLUMNS))
    assert sorted(first["gathered"]) == sorted(second["gathered"]) == list(range(10))
    assert (first["resumed"], second["resumed"]) == ([1, [4]], [1, [9]])
    assert first["syncs"] == second["syncs"] == [False, True]
    assert second["losses"][1] == second["losses"][0] > 0  # filler has none of its own
    assert sorted(first["names"]) == [f"r{n}" for n in range(6)]
    assert first["weights"] == second["weights"] != Classifier().weights()
