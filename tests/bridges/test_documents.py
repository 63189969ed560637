"""Packed and flattened documents under the bridges."""

import pytest
import torch
import transformers
from accelerate import Accelerator

from pipeline import Loader
from pipeline.bridges.accelerate import prepare_loader
from pipeline.bridges.documents import documents_apart
from pipeline.bridges.transformers import Trainer
from stages import Batch, Collate, Pack
from tests.helpers import source

pytestmark = pytest.mark.frameworks

DOCUMENTS = [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]]
ROWS = source(*({"input_ids": ids} for ids in DOCUMENTS))
PACKED = ROWS | Pack(5) | Batch(2) | Collate(causal_labels=True)
FLATTENED = ROWS | Batch(4) | Collate(causal_labels=True, padding="flatten")


def tiny(kind):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=16, vocab_size=32, intermediate_size=8, **sizes
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def alone(model):
    return [model(torch.tensor([ids])).logits[0] for ids in DOCUMENTS]


@pytest.mark.parametrize("recipe", [PACKED, FLATTENED], ids=["packed", "flattened"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3"])
def test_each_document_is_seen_alone_although_the_model_keeps_a_cache(kind, recipe):
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(tiny(kind))
    assert model.config.use_cache
    (logits,) = (model(**batch).logits for batch in prepare_loader(accelerator, Loader(recipe)))
    torch.testing.assert_close(logits.flatten(0, 1), torch.cat(alone(model)))


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_cannot_keep_them_apart_is_refused_before_any_update(kind, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(tiny(kind), arguments, train_dataset=PACKED)
    with pytest.raises(ValueError, match="cannot keep packed or flattened documents apart"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_flash_attention_is_told_the_bounds_in_a_batch_of_several_packs(monkeypatch):
    told = []

    def attention(module, query, *_, cu_seq_lens_q, max_length_q, **options):
        told.append((cu_seq_lens_q.tolist(), max_length_q))
        return query.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flashlike", attention)
    model, loader = tiny("llama"), Loader(PACKED)
    model.config._attn_implementation_internal = "flashlike"
    with documents_apart([model], loader):
        model(**next(iter(loader)))
    assert told == [([0, 3, 5, 9, 10], 5)]


def test_predictions_of_flattened_batches_come_by_row(tmp_path):
    model = tiny("llama")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    output = Trainer(model, arguments).predict(ROWS | Batch(3, "pad") | FLATTENED._stages[-1])
    assert len(output.predictions) == len(DOCUMENTS)
    for found, expected in zip(output.predictions, alone(model), strict=True):
        torch.testing.assert_close(torch.tensor(found[: len(expected)]), expected)
