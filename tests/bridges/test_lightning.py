import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from pipeline import Loader
from pipeline.bridges.lightning import EvenfeedCallback
from stages import Batch, Collate, Filter, ReadParquet, SplitByNode
from tests.training import COLUMNS, Classifier, uneven

pytestmark = pytest.mark.frameworks


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = Classifier(), []

    def training_step(self, batch, batch_idx):
        assert batch.valid.tolist() == (batch["label"] != -100).tolist()
        return self.model.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fitted(folder, recipe, resume=None):
    saving = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        precision="64-true",  # which rebuilds each batch
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=not resume,
        callbacks=[EvenfeedCallback(), *([] if resume else saving)],
    )
    module = Module()
    trainer.fit(module, Loader(recipe), ckpt_path=resume and folder / f"{resume}.ckpt")
    return {"seen": module.model.seen, "weights": module.model.weights(), "losses": module.losses}


def job(folder, data):
    unbroken = fitted(folder, uneven(data))
    lengths = [len(uneven(data).at_epoch(epoch)) for epoch in range(3)]
    steps = [2, lengths[0] - 1, lengths[0], lengths[0] + 3, 2 * lengths[0], lengths[0] + lengths[1]]
    resumed = {
        name: fitted(folder, uneven(data), name)
        for name in ["epoch=0", *(f"step={n}" for n in steps)]
    }
    with pytest.raises(ValueError, match=r"Lightning runs as data-parallel rank \d of 2"):
        fitted(folder, ReadParquet(data) | SplitByNode(0, 3) | Batch(2) | Collate(pad_id=0))
    done = dict(zip(resumed, [lengths[0], *steps], strict=True))
    return {"unbroken": unbroken, "resumed": resumed, "done": done, "lengths": lengths}


def test_lightning(torchrun, write):
    ranks = torchrun(job, 2, write(20, 41, **COLUMNS))
    assert len(set(ranks[0]["lengths"])) > 1
    seen = ranks[0]["unbroken"]["seen"] + ranks[1]["unbroken"]["seen"]
    assert sorted(seen) == sorted([n for n in range(61) if n % 3] * 3)
    assert 0 in ranks[0]["unbroken"]["losses"] + ranks[1]["unbroken"]["losses"]
    for rank in ranks:
        whole = rank["unbroken"]
        assert len(whole["losses"]) == sum(rank["lengths"])
        assert whole["seen"][:10] not in (whole["seen"][at : at + 10] for at in range(1, 60))
        for name, resumed in rank["resumed"].items():
            assert resumed["losses"] == pytest.approx(
                whole["losses"][rank["done"][name] :], abs=1e-5
            ), name
            assert np.allclose(resumed["weights"], whole["weights"], atol=1e-5), name


class Evaluating(lightning.LightningModule):
    def validation_step(self, batch):
        self.log("mean", batch["id"].double().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"]


def evaluation(folder, data):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", logger=False, callbacks=[EvenfeedCallback()]
    )
    kept = ReadParquet(data) | SplitByNode() | Filter(lambda row: row["id"] < 15)
    loader = Loader(kept | Batch(4, "pad") | Collate(pad_id=0))
    means = [run(Evaluating(), loader)[0]["mean"] for run in (trainer.validate, trainer.test)]
    return means, torch.cat(trainer.predict(Evaluating(), loader)).tolist()


def test_filler_stays_out_of_evaluation(torchrun, write):
    means, predictions = zip(*torchrun(evaluation, 2, write(20)), strict=True)
    assert means == ([pytest.approx(7)] * 2,) * 2
    assert predictions == ([*range(10)], [*range(10, 15)])
