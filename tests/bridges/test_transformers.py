import math
from unittest import mock

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from pipeline import Loader
from pipeline.bridges.accelerate import prepare_loader, tell_deepspeed
from pipeline.bridges.transformers import Trainer
from stages import Batch, Collate, Filter, ReadParquet, Repeat, SplitByNode
from tests.training import COLUMNS, Classifier, uneven

pytestmark = pytest.mark.frameworks


def arguments(folder, **options):
    quiet = {
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
    }
    return TrainingArguments(folder, use_cpu=True, learning_rate=0.05, **quiet, **options)


def trained(folder, recipe, resume=None, **options):
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1, **options}
    trainer = Trainer(Classifier(), arguments(folder, **options), train_dataset=recipe)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    assert all(math.isfinite(line.get("loss", 0)) for line in trainer.state.log_history)
    assert trainer.state.global_step == trainer.state.max_steps
    return {
        "seen": trainer.model.seen,
        "weights": trainer.model.weights(),
        "steps": trainer.state.global_step,
    }


def job(folder, data):
    results = {"unbroken": trained(folder, uneven(data))}
    results["lengths"] = lengths = [len(uneven(data).at_epoch(epoch)) for epoch in range(3)]
    ends_epoch = math.ceil(lengths[0] / 2)
    results["resumed"] = [
        trained(folder, uneven(data), step) for step in (ends_epoch, ends_epoch + 1)
    ]
    endless = (
        ReadParquet(data)
        | SplitByNode()
        | Repeat()
        | Batch(4)
        | Collate(pad_id=0, columns=["input_ids", "attention_mask", "label", "id"])
    )
    results["endless"] = [
        trained(folder / "endless", endless, step, max_steps=5) for step in (None, 3)
    ]

    recipe = ReadParquet(data) | SplitByNode() | Filter(lambda row: row["id"] < 35) | Batch(4)
    output = Trainer(Classifier(), arguments(folder)).predict(recipe | Collate(pad_id=0))
    results["predicted"] = (
        output.predictions.tolist(),
        output.label_ids.tolist(),
        output.metrics["test_loss"],
    )

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    causal = recipe | Collate(columns=["input_ids", "attention_mask", "labels"], causal_labels=True)
    options = arguments(folder, num_train_epochs=2, eval_strategy="epoch", save_strategy="no")
    trainer = Trainer(model, options, train_dataset=causal, eval_dataset=causal)
    trainer.train()
    results["causal"] = [
        line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line
    ]
    results["causal rows"] = len(trainer.predict(causal).predictions)

    with pytest.raises(ValueError, match="2 ranks and no SplitByNode"):
        trained(folder, ReadParquet(data) | Batch(4) | Collate(pad_id=0))
    return results


def test_trainer(torchrun, write):
    data = write(20, 41, **COLUMNS)
    ranks = torchrun(job, 2, data)
    kept = [n for n in range(61) if n % 3]
    lengths = ranks[0]["lengths"]
    assert len(set(lengths)) > 1
    assert ranks[0]["unbroken"]["steps"] == sum(math.ceil(length / 2) for length in lengths)
    assert sorted(ranks[0]["unbroken"]["seen"] + ranks[1]["unbroken"]["seen"]) == sorted(kept * 3)
    for rank in ranks:
        seen = rank["unbroken"]["seen"]
        assert seen[:10] not in (seen[at : at + 10] for at in range(1, len(seen)))
        for whole, resumed in [*((rank["unbroken"], r) for r in rank["resumed"]), rank["endless"]]:
            assert 0 < len(resumed["seen"]) < len(whole["seen"])
            assert resumed["seen"] == whole["seen"][-len(resumed["seen"]) :]
            assert resumed["weights"] == whole["weights"]

    (batch,) = (
        ReadParquet(data) | Filter(lambda row: row["id"] < 35) | Batch(35) | Collate(pad_id=0)
    )
    expected = Classifier()(
        *(torch.tensor(batch[n]) for n in ("input_ids", "attention_mask", "label"))
    )
    logits, labels, loss = ranks[1]["predicted"]
    assert torch.allclose(torch.tensor(logits), expected["logits"], atol=1e-5)
    assert labels == batch["label"].tolist()
    assert loss == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert ranks[0]["causal"][1] < ranks[0]["causal"][0] < 3
    assert ranks[0]["causal rows"] == 35


def test_what_the_trainer_cannot_use_is_named(write, tmp_path):
    rows, options = ReadParquet(write(4, **COLUMNS)), arguments(tmp_path)
    with pytest.raises(ValueError, match=r"End the recipe with Batch\(size\) \| Collate"):
        Trainer(Classifier(), options, train_dataset=rows).train()
    with pytest.raises(ValueError, match="data_collator does not reach a recipe"):
        Trainer(
            Classifier(), options, list, rows | Batch(2) | Collate(pad_id=0)
        ).get_train_dataloader()


def test_the_workers_start_as_the_arguments_say(write, tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    recipe = ReadParquet(write(4, **COLUMNS)) | Batch(2) | Collate(pad_id=0)
    trainer = Trainer(Classifier(), arguments(tmp_path, **options), train_dataset=recipe)
    context = trainer.get_train_dataloader()._workers._loader.multiprocessing_context
    assert context.get_start_method() == "spawn"


def test_deepspeed_is_told_the_recipes_batch_size(write):
    settings = {"train_micro_batch_size_per_gpu": 8, "train_batch_size": 64}
    accelerator = mock.Mock(**{"state.deepspeed_plugin.deepspeed_config": settings})
    tell_deepspeed(accelerator, Loader(ReadParquet(write(9)) | Batch(3)))
    assert settings == {"train_micro_batch_size_per_gpu": 3, "train_batch_size": 24}


@pytest.mark.parametrize(("backend", "split"), [("deepspeed", (3, 4)), ("torch", (1, 2))])
def test_only_deepspeeds_sequence_parallel_ranks_load_rows_of_their_own(write, backend, split):
    config = mock.Mock(sp_backend=backend, sp_size=2, non_data_parallel_size=2)
    accelerator = mock.Mock(parallelism_config=config, process_index=3, num_processes=4)
    rows = ReadParquet(write(9))
    prepare_loader(accelerator, Loader(rows | SplitByNode(*split)), checkpoint=False)
    with pytest.raises(ValueError, match="data-parallel rank {} of {}".format(*split)):
        prepare_loader(accelerator, Loader(rows), checkpoint=False)


def test_filler_is_found_without_reading_from_the_device(write, tmp_path):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    recipe = (
        ReadParquet(write(7, **COLUMNS)) | SplitByNode(2, 3) | Batch(2, "pad") | Collate(pad_id=0)
    )
    trainer = Trainer(Classifier(), arguments(tmp_path))
    loader = Loader(recipe, device="meta")
    batches = [trainer._for_model(batch, loader) for batch in loader]
    assert [batch._all_filler for batch in batches] == [False, True]
    loader = Loader(
        ReadParquet(write(3, **COLUMNS)) | Batch(2, "pad") | Collate(pad_id=0), device="meta"
    )
    loader._without_filler = True
    assert [len(trainer._for_model(batch, loader).index) for batch in loader] == [2, 1]


def test_no_checkpoint_falls_inside_a_batch_under_sequence_parallelism(write, tmp_path):
    recipe = ReadParquet(write(8, **COLUMNS)) | Batch(2) | Collate(pad_id=0)
    options = arguments(tmp_path, gradient_accumulation_steps=1, save_steps=3)
    trainer = Trainer(Classifier(), options, train_dataset=recipe)
    with (
        mock.patch.object(Trainer, "_turns", 2),
        pytest.raises(ValueError, match="save_steps has to be a multiple of 2"),
    ):
        trainer.train()
