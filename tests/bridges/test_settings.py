"""Checkpoints within an update, objects that a trainer replaces, and options about data."""

import copy
import dataclasses

import lightning
import pytest
import sentence_transformers as st
import torch
import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses, modules

from pipeline import Loader
from pipeline.bridges import options
from pipeline.bridges.accelerate import prepare_loader
from pipeline.bridges.lightning import EvenfeedCallback
from pipeline.bridges.sentence_transformers import SentenceTransformerTrainer
from pipeline.bridges.transformers import Trainer
from pipeline.bridges.trl import SFTTrainer
from stages import Batch, Collate, Map, Mix, Pack, ReadParquet, Shuffle, Tokenize
from tests.bridges.test_documents import tiny
from tests.helpers import CHAT, save_encoder, source
from tests.training import COLUMNS, Classifier

pytestmark = pytest.mark.frameworks

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True}


@pytest.fixture(autouse=True)
def own_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def recipe(write):
    columns = ["input_ids", "attention_mask", "label", "id"]
    return (
        ReadParquet(write(8, **COLUMNS)) | Shuffle() | Batch(1) | Collate(pad_id=0, columns=columns)
    )


@pytest.mark.parametrize("hook", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_trainer_saves_within_an_update(recipe, tmp_path, hook, step):
    def train(resume=None):
        model = Classifier()
        model.embed.register_forward_hook(lambda _, __, states: torch.dropout(states, 0.5, True))
        more = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **more, **QUIET)
        trainer, saver = (
            Trainer(model, arguments, train_dataset=recipe),
            transformers.TrainerCallback(),
        )

        def save(_, state, *more, **__):
            if state.global_step == step and not resume:
                trainer._save_checkpoint(model, None)

        setattr(saver, hook, save)
        trainer.add_callback(saver)
        trainer.train(resume)
        return model.weights()

    assert train() == train(str(tmp_path / f"checkpoint-{step}"))


@pytest.mark.parametrize("saved_at", [3, 4, 7])
def test_accelerate_saves_within_an_update(recipe, tmp_path, saved_at):
    def train(resume):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), Classifier()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        loader = prepare_loader(accelerator, Loader(recipe))
        resume and accelerator.load_state(tmp_path / "saved")
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
            if loader.step == saved_at and not resume:
                accelerator.save_state(tmp_path / "saved")
        return model.weights()

    assert train(False) == train(True)


class Module(lightning.LightningModule):
    def __init__(self, build=None):
        super().__init__()
        self.model, self.build, self.filler = Classifier(), build, []

    def train_dataloader(self):
        return self.build(self.current_epoch)

    def training_step(self, batch):
        self.filler.append(int((~batch.valid).sum()))
        return self.model.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, callbacks=(), resume=None, **more):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    callbacks = [EvenfeedCallback(), *callbacks]
    lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **more).fit(
        module, ckpt_path=resume
    )
    return module


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("saved_at", [1, 3, 7])
def test_lightning_saves_within_an_update(recipe, tmp_path, hook, saved_at):
    def save(trainer, module, *more):
        if trainer.current_epoch == 1 and more[-1] == saved_at:
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    saver, more = lightning.Callback(), {"max_epochs": 3, "accumulate_grad_batches": 3}
    setattr(saver, hook, save)
    unbroken = fit(Module(lambda _: Loader(recipe)), [saver], **more)
    resumed = fit(Module(lambda _: Loader(recipe)), resume=tmp_path / "saved.ckpt", **more)
    assert resumed.model.weights() == unbroken.model.weights()


def test_lightning_follows_a_loader_that_it_reloads(recipe):
    def build(epoch):
        return Loader(recipe._head(2) | Batch(3 + epoch, "pad") | recipe._stages[-1])

    module = fit(
        Module(build), max_epochs=3, reload_dataloaders_every_n_epochs=2, precision="64-true"
    )
    assert module.filler == [0, 0, 1, 0, 0, 1, 0, 2]


@pytest.fixture
def wrapper(tmp_path, tokenizer):
    save_encoder(tmp_path / "model", tokenizer)
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "model")


def chats(wrapper):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    return source({"messages": turns}) | Tokenize(wrapper, messages="messages")


def test_trl_sets_its_template_after_the_recipe_was_used(tmp_path, wrapper):
    (tmp_path / "new.jinja").write_text(f"h {CHAT}")
    arguments = trl.SFTConfig(tmp_path, chat_template_path=str(tmp_path / "new.jinja"), **QUIET)
    shared, apart = (
        Mix({"a": chats(w)}) | Batch(1) | Collate() for w in (wrapper, copy.deepcopy(wrapper))
    )
    assert len(shared) == 1
    trainer = SFTTrainer(tiny("llama"), arguments, train_dataset=shared, processing_class=wrapper)
    (batch,) = trainer.get_train_dataloader()
    assert wrapper.decode(batch["input_ids"][0]) == "h user a </s> assistant b </s>"
    trainer.train_dataset = apart
    with pytest.raises(ValueError, match="chat_template_path does not reach Tokenize"):
        trainer.get_train_dataloader()


# The options that have to do with data, and that work as they are or do not depend on its source.
HARMLESS = [
    "average_tokens_across_devices",
    "batch_eval_metrics",
    "dataloader_in_order",
    "dataloader_num_workers",
    "dataloader_multiprocessing_context",
    "dataloader_persistent_workers",
    "dataloader_pin_memory",
    "dataloader_prefetch_factor",
    "eval_do_concat_batches",
    "hub_token",
    "ignore_data_skip",
    "label_names",
    "include_num_input_tokens_seen",
    "label_smoothing_factor",
    "label_smoothing",
    "length_column_name",
    "remove_unused_columns",
    "chat_template_path",
    "dataset_kwargs",
    "dataset_num_proc",
    "eos_token",
    "pad_token",
    "packing_strategy",
    "precompute_ref_batch_size",
    "router_mapping",
    "learning_rate_mapping",
    "prediction_loss_only",
    "save_only_model",
]


@pytest.mark.parametrize(
    "kind", [trl.SFTConfig, trl.DPOConfig, st.SentenceTransformerTrainingArguments]
)
def test_every_option_about_data_is_known(kind):
    words = [
        "data",
        "batch",
        "sampl",
        "label",
        "column",
        "length",
        "token",
        "pack",
        "pad",
        "prompt",
        "trunc",
        "only",
        "mapping",
    ]
    names = {f.name for f in dataclasses.fields(kind) if any(word in f.name for word in words)}
    assert (
        names - {*options.FOR_TRAINING, *options.FOR_EVALUATION, *options.FOR_BOTH, *HARMLESS}
        == set()
    )


@pytest.mark.parametrize(
    ("option", "value", "met_by"),
    [
        ("per_device_train_batch_size", 3, Batch(3) | Collate()),
        ("dataloader_drop_last", True, Batch(1, "drop") | Collate()),
        ("data_seed", 5, Shuffle(5) | Batch(1) | Collate()),
        ("max_length", 7, Batch(1) | Collate(7)),
        ("truncation_mode", "keep_end", Batch(1) | Collate(truncation_side="left")),
    ],
)
def test_an_option_is_refused_unless_the_recipe_meets_it(tmp_path, wrapper, option, value, met_by):
    def build(ending):
        arguments = trl.SFTConfig(tmp_path, **{option: value}, **QUIET)
        SFTTrainer(
            tiny("llama"),
            arguments,
            train_dataset=chats(wrapper) | ending,
            processing_class=wrapper,
        )

    with pytest.raises(ValueError, match=option):
        build(Batch(1) | Collate())
    build(met_by)


def test_sentence_transformers_routes_and_scores_as_it_does_by_itself(tmp_path, wrapper):
    rows = [{"q": "a b", "d": "c", "score": 0.2}, {"q": "d", "d": "b a", "score": 0.9}]
    names = [f"{name}_{field}" for name in "qd" for field in ("input_ids", "attention_mask")]
    recipe = (
        source(*rows)
        | Tokenize(wrapper, ["q", "d"])
        | Batch(2)
        | Collate(columns=[*names, "score"])
    )
    (tmp_path / "model/chat_template.jinja").unlink()  # which it would put each text through
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = st.SentenceTransformer(str(tmp_path / "model"), device="cpu", config_kwargs=still)
    model.append(modules.Router.for_query_document([modules.Dense(16, 4)], [modules.Dense(16, 4)]))

    def loss(trainer, data, **more):
        own, more = (
            copy.deepcopy(model),
            {"router_mapping": {"q": "query", "d": "document"}, **more},
        )
        arguments = st.SentenceTransformerTrainingArguments(
            str(tmp_path), max_steps=1, **more, **QUIET
        )
        return (
            trainer(own, arguments, data, loss=losses.CosineSimilarityLoss(own))
            .train()
            .training_loss
        )

    expected = loss(st.SentenceTransformerTrainer, Dataset.from_list(rows))
    assert loss(SentenceTransformerTrainer, recipe) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="prompts does not work"):
        loss(SentenceTransformerTrainer, recipe, prompts="query: ")


@pytest.mark.parametrize("workers", [0, 1])
def test_objects_in_a_batch_move_as_they_do_by_themselves(wrapper, workers):
    def objects(_):
        steps = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
        return {"steps": steps, "text": wrapper(["a b"], return_tensors="pt")}

    (batch,) = Loader(
        source({"x": 1}) | Batch(1) | Collate() | Map(objects), workers, device="meta"
    )
    assert (batch["steps"].data.is_meta, batch["steps"].batch_sizes.is_cpu) == (True, True)
    assert batch["text"].input_ids.is_meta and batch["text"].word_ids(0) == [0, 1]


def test_nothing_is_pinned_on_mps(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    assert len(list(Loader(source({"x": 1}) | Batch(1) | Collate(), pin_memory=True))) == 1


def test_a_stated_date_is_told_and_is_part_of_the_keys(write, wrapper):
    wrapper.chat_template = "{{ 'h ' * (strftime_now('%d') | int) }}" + CHAT
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = ReadParquet(write(1, messages=lambda _: turns))
    for day in (2, 3):
        tokens = Tokenize(wrapper, messages="messages", date=f"2025-01-0{day}")
        assert len(rows | tokens | Pack(1, "concat")) == 6 + day
    with pytest.raises(Exception, match=r"strftime_now.*date="):
        list(rows | Tokenize(wrapper, messages="messages"))
