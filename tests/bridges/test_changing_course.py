"""A job is killed, and goes on with another world size, batch size and weights."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist

from pipeline import Loader
from stages import Batch, Collate, Mix, ReadParquet, Shuffle, SplitByNode
from tests.training import COLUMNS, Classifier

pytestmark = pytest.mark.frameworks

SAVED, KILLED, ROWS = 4, 6, 72


def loader_for(data, changed):
    own = Shuffle() | SplitByNode()
    sources = {name: ReadParquet(f"{data}/00{n}.parquet") | own for n, name in enumerate("ab")}
    weights = {"a": 1, "b": 3} if changed else {"a": 3, "b": 1}
    ending = Batch(4 if changed else 3) | Collate(
        pad_id=0, columns=[*COLUMNS, "attention_mask", "id"]
    )
    return Loader(Mix(sources, weights, ROWS) | ending, allow_changes=True)


class Mortal(Classifier):
    """Writes down what it is trained on. The first job's rank 1 dies in step `KILLED`."""

    def __init__(self, folder, changed):
        super().__init__()
        self.file, self.changed, self.steps = folder / f"{changed}-{os.environ['RANK']}", changed, 0

    def forward(self, input_ids, attention_mask, labels=None, id=None):
        if not self.changed and self.steps == KILLED and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        with open(self.file, "a") as file:
            print(json.dumps(id[labels != -100].tolist()), file=file)
        return super().forward(input_ids, attention_mask, labels, id)


def with_checkpoint(folder, loader, model, changed):
    import torch.distributed.checkpoint as dcp

    dist.init_process_group("gloo")
    if changed:
        dcp.load({"loader": loader}, checkpoint_id=folder / "saved")
    for batch in loader:
        dist.all_reduce(model.loss(batch).detach())
        if loader.step == SAVED and not changed:
            dcp.save({"loader": loader}, checkpoint_id=folder / "saved")


def with_accelerate(folder, loader, model, changed):
    from accelerate import Accelerator

    from pipeline.bridges.accelerate import prepare_loader

    accelerator = Accelerator(cpu=True)
    loader = prepare_loader(accelerator, loader)
    if changed:
        accelerator.load_state(folder / "saved")
    for batch in loader:
        dist.all_reduce(model.loss(batch).detach())
        if loader.step == SAVED and not changed:
            accelerator.save_state(folder / "saved")


def with_trainer(folder, loader, model, changed):
    from pipeline.bridges.transformers import Trainer
    from tests.bridges.test_transformers import arguments

    options = arguments(folder, num_train_epochs=1, save_steps=SAVED)
    trainer = Trainer(model, options, train_dataset=loader)
    trainer.train(changed and str(folder / f"checkpoint-{SAVED}"))
    assert trainer.state.global_step == trainer.state.max_steps == SAVED + model.steps


def with_lightning(folder, loader, model, changed):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from pipeline.bridges.lightning import EvenfeedCallback
    from tests.bridges.test_lightning import Module

    module, saving = Module(), ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED)
    module.model = model
    lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        callbacks=[EvenfeedCallback(), saving],
    ).fit(module, loader, ckpt_path=folder / "saved.ckpt" if changed else None)


def job(folder, framework, data, changed):
    torch.manual_seed(0)
    changed = changed == "True"
    globals()[f"with_{framework}"](
        folder, loader_for(data, changed), Mortal(folder, changed), changed
    )


@pytest.mark.parametrize("framework", ["checkpoint", "accelerate", "trainer", "lightning"])
def test_a_killed_job_goes_on_with_other_ranks_and_weights(torchrun, write, tmp_path, framework):
    data = write(60, 60, **COLUMNS)
    assert "SIGKILL" in torchrun(job, 2, framework, data, False, check=False).stderr
    torchrun(job, 3, framework, data, True)

    def rows(changed, steps):
        files = tmp_path.glob(f"{changed}-*")
        return [
            n
            for f in files
            for line in f.read_text().splitlines()[:steps]
            for n in json.loads(line)
        ]

    before, after = rows(False, SAVED), rows(True, None)
    assert (len(before), len(after), len({*before, *after})) == (24, ROWS - 24, ROWS)
    assert sum(n < 60 for n in before) == pytest.approx(18, abs=3)
    assert sum(n < 60 for n in after) == pytest.approx(12, abs=4)
