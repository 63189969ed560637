"""Steering from a loop with workers and from trainers' callbacks, on real ranks."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist
import transformers

from pipeline import Loader
from pipeline.bridges.transformers import Trainer
from recipes import grpo
from stages import Collate, GlobalBatch, Map, Mix, Pack, ReadParquet, Repeat, Shuffle, SplitByNode
from tests.bridges.test_settings import QUIET, own_accelerator  # noqa: F401
from tests.bridges.test_updates import COLUMNS, RATE, new_model, weights_of

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:.*real ones")]

STEPS, SAVED = 8, 4


def recipe_of(data):
    packs = ReadParquet(data) | Shuffle() | SplitByNode() | Repeat() | Pack(7)
    mix = Mix({"a": packs, "b": packs}, {"a": 1, "b": 1}, "never")
    return mix | GlobalBatch(8, 2, virtual_ranks=4) | Map(dict) | Collate(causal_labels=True)


def steer(loader):
    """The ranks each name other rows, which together are always the same."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if loader.step == 2:
        loader.steer(weights={"a": 3, "b": 1}, block={"a": range(rank, 12, ranks)})
    if loader.step == 3:
        loader.steer(weights={"b": 1}, block={"b": [20]}, after=2)


def in_a_loop(folder, data, is_killed):
    (model, optimizer), loader = new_model(), Loader(recipe_of(data), 1)
    if (folder / "saved").exists():
        saved = torch.load(folder / "saved")
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    parallel = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for update in loader:
        for batch in update:
            (parallel(**batch, num_items_in_batch=1).loss * update.loss_weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        steer(loader)
        if is_killed and loader.step == SAVED and not dist.get_rank():
            torch.save(
                {"model": model.state_dict(), "loader": loader.state_dict()}, folder / "saved"
            )
        if is_killed and loader.step > SAVED:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.step == STEPS:
            return weights_of(model), loader.seen()
    raise AssertionError


def in_a_trainer(folder, data, resume):
    class Steering(transformers.TrainerCallback):
        def on_step_end(self, *_, train_dataloader, **__):
            steer(train_dataloader)

    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, **QUIET}
    arguments = transformers.TrainingArguments(
        folder, learning_rate=RATE, max_steps=STEPS, save_steps=SAVED, **options
    )
    trainer = Trainer(
        new_model()[0], arguments, train_dataset=recipe_of(data), callbacks=[Steering()]
    )
    trainer.train(resume and str(folder / f"checkpoint-{SAVED}"))
    return weights_of(trainer.model), trainer.get_train_dataloader().seen()


def job(folder, data, is_first):
    dist.init_process_group("gloo")
    is_first = json.loads(is_first)
    trained = in_a_trainer(folder, data, not is_first)
    (folder / f"trained by {dist.get_rank()}").write_text(json.dumps(trained))
    with pytest.raises(ValueError, match="ranks disagree on weights"):
        Loader(recipe_of(data)).steer(weights={"a": 1 + dist.get_rank()})
    return trained, in_a_loop(folder, data, is_first)


def test_the_same_calls_give_the_same_weights_on_any_ranks_and_through_a_kill(
    torchrun,
    write,
    tmp_path,
):
    data = write(20, 15, group=4, **COLUMNS)
    weights, seen = in_a_loop(tmp_path, data, False)
    assert seen["a"]["tokens"] + seen["b"]["tokens"] == STEPS * 8 * 7
    assert "SIGKILL" in torchrun(job, 2, data, "true", check=False).stderr
    unbroken = json.loads((tmp_path / "trained by 1").read_text())
    for found in (unbroken, *torchrun(job, 3, data, "false")[-1]):
        assert found == [pytest.approx(weights, abs=2e-5), seen]


class Noting(grpo.Solved):
    """Notes each round's prompts, and blocks the even ones after the first."""

    def __init__(self):
        super().__init__()
        self.rounds = []

    def reward(self, completions, answer, index, **more):
        assert more["prompts"] == list(map(str, index))
        self.rounds.append(index)
        return super().reward(completions, answer, index)

    def on_step_end(self, *_, train_dataloader, **__):
        train_dataloader.steer(block=range(0, 200, 2) if train_dataloader.step == 1 else [])


def grpo_job(folder, resume=None):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"gradient_accumulation_steps": 2 // ranks, "save_steps": 2, "disable_tqdm": True}
    trainer = grpo.build(str(folder), 8, noting := Noting(), **options)
    trainer.train(resume and str(folder / resume))
    return noting.rounds, weights_of(trainer.model)


def test_grpo_has_the_same_groups_on_any_ranks_and_resumes_exactly(torchrun, tmp_path):
    rounds, weights = grpo_job(tmp_path / "alone")
    assert [len(set(each)) for each in rounds] == [4] * 4
    assert all(each == [n for n in each[::4] for _ in range(4)] for each in rounds)
    assert all(n % 2 for each in rounds[1:] for n in each)
    assert grpo_job(tmp_path / "alone", "checkpoint-4") == (rounds[2:], pytest.approx(weights))
    (first, _), (second, _) = torchrun(grpo_job, 2)
    assert [a + b for a, b in zip(first, second, strict=True)] == rounds
