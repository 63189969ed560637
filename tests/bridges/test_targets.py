"""Whatever a loss is a mean over, micro-batches and batch sizes change neither it nor its log."""

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from pipeline import Loader
from pipeline.bridges.lightning import EvenfeedCallback
from pipeline.bridges.transformers import Trainer
from stages import Batch, Collate, GlobalBatch, SplitByNode
from tests.bridges.test_documents import tiny
from tests.bridges.test_settings import QUIET, own_accelerator  # noqa: F401
from tests.helpers import source

pytestmark = pytest.mark.frameworks

IDS = [[4 + (n + k * k) % 8 for k in range(2 + n * 5 % 7)] for n in range(7)]
FRAMES = np.random.default_rng(0).normal(size=(7, 12)).tolist()


class Head(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.loss = torch.nn.Linear(12, 48), loss

    def forward(self, x, labels, **_):
        return {"loss": self.loss(self.linear(x.float()), labels)}


def soft(logits, labels):
    return F.cross_entropy(logits[:, :3], labels.float())


def ctc(logits, labels):
    steps, lengths = logits.view(-1, 12, 4).transpose(0, 1), (labels >= 0).sum(1)
    return F.ctc_loss(
        steps.log_softmax(2), labels.clamp(min=1), torch.full_like(lengths, 12), lengths
    )


KINDS = {
    "copied": (lambda: tiny("llama"), [{"input_ids": ids, "labels": ids} for ids in IDS], None),
    "soft": (
        lambda: Head(soft),
        [{"x": x, "labels": [0.5, n / 20, 0.5 - n / 20]} for n, x in enumerate(FRAMES)],
        None,
    ),
    "ctc": (
        lambda: Head(ctc),
        [{"x": x, "labels": [1, 2, 3, 1][: 1 + n % 4]} for n, x in enumerate(FRAMES)],
        "rows",
    ),
}


def trained(folder, model, recipe):
    options = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, max_steps=1, **QUIET | options)
    Trainer(model, arguments, train_dataset=recipe).train()
    return list(model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_and_eval_loss_are_those_of_one_whole_batch(tmp_path, kind):
    build, rows, targets = KINDS[kind]
    (batch,), model = Loader(source(*rows) | Batch(7) | Collate()), build()
    (loss := model(**batch)["loss"]).backward()
    expected = [each - each.grad for each in model.parameters()]
    for size in (1, 3):
        updates = source(*rows) | GlobalBatch(7, size, targets=targets) | Collate()
        torch.testing.assert_close(trained(tmp_path, build(), updates), expected)
        trainer = Trainer(build(), transformers.TrainingArguments(tmp_path, **QUIET))
        metrics = trainer.evaluate(source(*rows) | Batch(size, "pad") | Collate())
        assert metrics["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_bridge_asks_where_it_cannot_tell(tmp_path):
    build, rows, _ = KINDS["ctc"]
    with pytest.raises(ValueError, match="targets='tokens', targets='rows', or a function"):
        trained(tmp_path, build(), source(*rows) | GlobalBatch(7, 2) | Collate())


def logging_job(folder):
    """Every loss is 5. Rank 1 has filler alone in the last step, and both do in a short update."""

    class Five(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.logged = torch.nn.Parameter(torch.tensor(5.0)), []

        def forward(self, x):
            return {"loss": self.weight * 1}

        def training_step(self, batch):
            self.log("own", loss := self.weight * 1)
            self.log("shared", loss, sync_dist=True)
            return loss

        def on_train_batch_end(self, *_):
            self.logged += [self.trainer.callback_metrics[n].item() for n in ("own", "shared")]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    rows, module = source(*({"x": x} for x in range(9))) | SplitByNode(), Five()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, callbacks=[EvenfeedCallback()], **quiet
    ).fit(module, Loader(rows | GlobalBatch(8, 2) | Collate()))
    options = {"learning_rate": 0, "logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(folder, **QUIET | options)
    trainer = Trainer(Five(), arguments, train_dataset=rows | Batch(2) | Collate())
    trainer.train()
    return module.logged, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_fillers_zero_is_not_logged(torchrun):
    assert torchrun(logging_job, 2) == [[[5] * 8, [5] * 3]] * 2
