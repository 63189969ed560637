"""Under `GlobalBatch` a model ends with the same weights on any ranks, in every loop and trainer.

The oracle is one process that takes each update as one whole batch, with the model's own mean loss.
"""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist

from pipeline import Loader
from stages import (
    Batch,
    BatchByTokens,
    Collate,
    GlobalBatch,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    SplitByNode,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:.*real ones")]

RATE, SAVED = 0.5, 2
KINDS = ["padded", "packs", "tokens", "mix", "ramp"]
COLUMNS = {"input_ids": lambda n: [4 + (n + k * k) % 8 for k in range(2 + n * 5 % 7)]}


def updates_of(data, kind, micro):
    """All but the mix end in a short update."""
    rows = ReadParquet(data) | Shuffle() | SplitByNode()
    if kind == "tokens":
        return rows | BatchByTokens(16) | GlobalBatch(4, virtual_ranks=2)
    if kind == "mix":
        rows = Mix({"a": rows, "b": rows}, {"a": 3, "b": 1}, 32)
    size = {0: 4, 2: 12} if kind == "ramp" else 8
    return (rows | Pack(7) if kind == "packs" else rows) | GlobalBatch(size, micro, virtual_ranks=4)


def recipe_of(data, kind, micro):
    return updates_of(data, kind, micro) | Collate(causal_labels=True)


def new_model():
    from tests.bridges.test_documents import tiny

    model = tiny("llama", use_cache=False).train()
    return model, torch.optim.SGD(model.parameters(), RATE)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()


def from_whole_batches(data, kind, epochs):
    from tests.helpers import source

    model, optimizer = new_model()
    for epoch in range(epochs):
        for update in updates_of(data, kind, None).at_epoch(epoch):
            rows = [
                dict(zip(b, row, strict=True))
                for b in update
                for row in zip(*b.values(), strict=True)
            ]
            if kind == "packs":  # each document is a row of its own
                rows = [{"input_ids": ids} for row in rows for ids in documents_in(row)]
            (batch,) = Loader(source(*rows) | Batch(len(rows)) | Collate(causal_labels=True))
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def documents_in(pack):
    starts = [n for n, position in enumerate(pack["position_ids"]) if not position]
    return [pack["input_ids"][a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def plain(folder, recipe, resume):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    (model, optimizer), loader = new_model(), Loader(recipe)
    if resume:
        saved = torch.load(folder / "saved")
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while loader.epoch < 2:
        for update in loader:
            for batch in update:
                loss = parallel(**batch, num_items_in_batch=1).loss  # which makes it a sum
                (loss * update.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (loader.epoch, loader.step, dist.get_rank()) == (0, SAVED, 0) and not resume:
                saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(saved, folder / "saved")
            if os.environ.get("KILLED") and (loader.step, dist.get_rank()) == (SAVED + 1, 0):
                os.kill(os.getpid(), signal.SIGKILL)
    return model


def accelerate(folder, recipe, resume, **options):
    from accelerate import Accelerator

    from pipeline.bridges.accelerate import prepare_loader

    accelerator = Accelerator(**{"cpu": True} | options)
    model, optimizer = accelerator.prepare(*new_model())
    loader = prepare_loader(accelerator, Loader(recipe))
    if resume:
        accelerator.load_state(folder / "saved")
    while loader.epoch < 2:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if (loader.epoch, loader.step, loader.place) == (0, SAVED, 0) and not resume:
                accelerator.save_state(folder / "saved")  # within an update, if it has several
    return model


def trainer(folder, recipe, resume, kind=None, **options):
    import transformers

    from pipeline.bridges.transformers import Trainer
    from tests.bridges.test_settings import QUIET

    kind, config, more = kind or (Trainer, transformers.TrainingArguments, {})
    settings = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    saving = {"save_strategy": "no"} if resume else {"save_steps": SAVED}
    options = settings | saving | QUIET | {"ddp_find_unused_parameters": False} | options
    arguments = config(folder, learning_rate=RATE, num_train_epochs=2, **options)
    running = kind(new_model()[0], arguments, train_dataset=recipe, **more)
    running.train(resume and str(folder / f"checkpoint-{SAVED}"))
    assert running.state.global_step == len(recipe) + len(recipe.at_epoch(1))
    return running.model


def sft(folder, recipe, resume):
    import transformers
    import trl
    from tokenizers import Tokenizer, models

    from pipeline.bridges.trl import SFTTrainer

    backend = Tokenizer(models.WordLevel({"a": 0}, "a"))
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="a")
    kind = SFTTrainer, trl.SFTConfig, {"processing_class": wrapper}
    return trainer(folder, recipe, resume, kind, gradient_checkpointing=False)


def lightning(folder, recipe, resume, callbacks=(), automatic=True, **options):
    import lightning

    from pipeline.bridges.lightning import EvenfeedCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            assert resume or self.trainer.estimated_stepping_batches == 2 * len(recipe)
            return optimizer

        def on_train_batch_end(self, *_):
            if self.global_step == SAVED and not resume:  # the last is within the next update
                self.trainer.save_checkpoint(folder / "saved.ckpt")

    module, ranks = Module(), int(os.environ.get("WORLD_SIZE", 0))
    module.model, optimizer = new_model()
    module.automatic_optimization = automatic
    options |= {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    running = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[EvenfeedCallback(), *callbacks],
        **({"devices": ranks, "strategy": "ddp"} if ranks else {}) | options,
    )
    running.fit(module, Loader(recipe), ckpt_path=folder / "saved.ckpt" if resume else None)
    assert running.global_step == len(recipe) + len(recipe.at_epoch(1))
    return module.model


LOOPS = {
    plain: KINDS,
    accelerate: KINDS[:4],
    trainer: KINDS,
    sft: ["packs", "ramp"],
    lightning: KINDS[:4],
}


def job(folder, data, micro):
    """Every loop trains from the start, and also goes on from what an earlier job has saved."""
    dist.init_process_group("gloo")
    weights, ranks = {}, dist.get_world_size()
    for loop, kind in ((loop, kind) for loop, kinds in LOOPS.items() for kind in kinds):
        name, recipe = f"{loop.__name__} {kind}", recipe_of(data, kind, json.loads(micro))
        for saver in (n for n in (ranks, ranks + 1) if n == ranks or (folder / f"{n}").exists()):
            (place := folder / f"{saver}" / name).mkdir(parents=True, exist_ok=True)
            weights[f"{name} {saver}"] = weights_of(loop(place, recipe, saver != ranks))
            dist.barrier()
    return weights


def killed_job(folder, data):
    os.environ["KILLED"] = "yes"
    plain(folder, recipe_of(data, "packs", 1), False)


def resumed_job(folder, data):
    return weights_of(plain(folder, recipe_of(data, "packs", 2), True))


@pytest.fixture
def data(write):
    return write(20, 15, group=4, **COLUMNS)


@pytest.mark.timeout(900)
def test_the_weights_are_those_of_whole_batches_on_any_ranks(torchrun, data):
    expected = {kind: from_whole_batches(data, kind, 2) for kind in KINDS}
    assert expected["padded"] != pytest.approx(from_whole_batches(data, "padded", 1), abs=1e-2)
    for ranks, micro in [(3, 1), (2, 3), (1, "null")]:
        results = torchrun(job, ranks, data, micro)
        assert len(results[0]) == sum(map(len, LOOPS.values())) * (1 + (ranks < 3))
        for name, weights in results[-1].items():
            assert weights == pytest.approx(expected[name.split()[1]], abs=2e-5), (name, ranks)


def test_a_killed_job_goes_on_with_other_ranks(torchrun, data):
    assert "SIGKILL" in torchrun(killed_job, 2, data, check=False).stderr
    for weights in torchrun(resumed_job, 3, data):
        assert weights == pytest.approx(from_whole_batches(data, "packs", 2), abs=2e-5)


@pytest.fixture
def own_accelerator():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("own_accelerator")
@pytest.mark.parametrize(
    ("loop", "option"),
    [
        (accelerate, "gradient_accumulation_steps"),
        (trainer, "gradient_accumulation_steps"),
        (lightning, "accumulate_grad_batches"),
    ],
)
def test_a_stated_accumulation_has_to_be_the_recipes(tmp_path, data, loop, option):
    recipe = recipe_of(data, "padded", 2)
    with pytest.raises(ValueError, match=f"{option}=3 cannot work.*has 4 micro-batches"):
        loop(tmp_path, recipe, False, **{option: 3})
    weights = weights_of(loop(tmp_path, recipe, False, **{option: 4}))
    assert weights == pytest.approx(from_whole_batches(data, "padded", 2), abs=2e-5)


@pytest.mark.usefixtures("own_accelerator")
def test_what_cannot_give_the_same_updates_is_refused(tmp_path, data):
    from accelerate import Accelerator
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    from pipeline.bridges.accelerate import prepare_loader

    recipe = recipe_of(data, "padded", 2)
    for loop in (accelerate, lightning):
        with pytest.raises(ValueError, match="in a ramp that changes"):
            loop(tmp_path, recipe_of(data, "ramp", 2), False)
    with pytest.raises(ValueError, match="Manual optimization cannot"):
        lightning(tmp_path, recipe, False, automatic=False)
    with pytest.raises(ValueError, match="Remove that callback"):
        lightning(tmp_path, recipe, False, [GradientAccumulationScheduler({0: 2})])
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match=r"with accelerator\.accumulate"):
        for batch in prepare_loader(accelerator, Loader(recipe)):
            accelerator.backward(new_model()[0](**batch).loss)


@pytest.mark.usefixtures("own_accelerator")
def test_dpo_weighs_pairs_and_sentence_transformers_is_refused(tmp_path, tokenizer):
    import sentence_transformers as st
    import transformers
    import trl

    from pipeline.bridges.sentence_transformers import SentenceTransformerTrainer
    from pipeline.bridges.trl import DPOTrainer
    from stages import Tokenize
    from tests.helpers import save_encoder, source

    save_encoder(tmp_path / "model", tokenizer)
    wrapper = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    rows = [{"p": "a " * n + "b", "chosen": " c" * (1 + n % 3), "rejected": " d"} for n in range(7)]
    pairs = source(*rows) | Tokenize(wrapper, prompt="p", completion=["chosen", "rejected"])

    def weights(batching):
        more = {"processing_class": wrapper, "ref_model": new_model()[0]}
        kind = (lambda model, args, **rest: DPOTrainer(model, args=args, **rest)), trl.DPOConfig
        return weights_of(trainer(tmp_path, pairs | batching | Collate(), False, (*kind, more)))

    assert weights(GlobalBatch(5, 2)) == pytest.approx(weights(Batch(5)), abs=2e-5)
    model = st.SentenceTransformer(str(tmp_path / "model"), device="cpu")
    arguments = st.SentenceTransformerTrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    with pytest.raises(ValueError, match="take their negatives from a rank's batch"):
        SentenceTransformerTrainer(model, arguments, pairs | GlobalBatch(4) | Collate()).train()
