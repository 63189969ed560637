"""Packed and flattened documents under the bridges."""

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import convert_outputs_to_fp32

from pipeline import Loader
from pipeline.bridges.accelerate import prepare_loader
from pipeline.bridges.documents import documents_apart
from pipeline.bridges.transformers import Trainer
from stages import Batch, Collate, Pack, SplitByNode
from tests.helpers import source

pytestmark = pytest.mark.frameworks

DOCUMENTS = [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]]
ROWS = source(*({"input_ids": ids} for ids in DOCUMENTS))
PACKED = ROWS | Pack(5) | Batch(2) | Collate(causal_labels=True)
FLATTENED = ROWS | Batch(4) | Collate(causal_labels=True, padding="flatten")


def tiny(kind, head=transformers.AutoModelForCausalLM, **options):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=16, vocab_size=32, intermediate_size=8, **{**sizes, **options}
    )
    torch.manual_seed(0)
    return head.from_config(config).eval()


def alone(model):
    return [model(torch.tensor([ids])).logits[0] for ids in DOCUMENTS]


@pytest.mark.parametrize("recipe", [PACKED, FLATTENED], ids=["packed", "flattened"])
@pytest.mark.parametrize(
    "kind", ["gpt2", "llama", "qwen3", "mistral", "mixtral", "gemma2", "gpt_neox"]
)
def test_each_document_is_seen_alone_although_the_model_keeps_a_cache(kind, recipe):
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(tiny(kind))
    assert model.config.use_cache
    (logits,) = (model(**batch).logits for batch in prepare_loader(accelerator, Loader(recipe)))
    torch.testing.assert_close(logits.flatten(0, 1), torch.cat(alone(model)))


@pytest.mark.parametrize("kind", ["bloom", "mamba", "mpt"])
def test_a_model_that_cannot_keep_them_apart_is_refused_before_any_update(kind, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(tiny(kind), arguments, train_dataset=PACKED)
    with pytest.raises(ValueError, match="cannot keep packed or flattened documents apart"):
        trainer.train()
    assert trainer.state.global_step == 0


def packed_logits(model, recipe=PACKED):
    loader = Loader(recipe)
    with documents_apart([model], loader):
        (batch,) = loader
        return model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits


def flashlike(module, query, key, value, _, cu_seq_lens_q=None, scaling=None, **options):
    """Takes no mask, and knows documents only by their bounds."""
    rows, _, length, _ = query.shape
    bounds = torch.arange(rows + 1) * length if cu_seq_lens_q is None else cu_seq_lens_q
    flat = (each.transpose(0, 1).flatten(1, 2) for each in (query, key, value))
    parts = zip(*(each.split(bounds.diff().tolist(), dim=1) for each in flat), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    heads = [attend(*part, is_causal=module.is_causal, scale=scaling) for part in parts]
    return torch.cat(heads, dim=1).transpose(0, 1).unflatten(0, (rows, length)), None


@pytest.mark.parametrize("recipe", [PACKED, ROWS | Pack(10) | Batch(1) | Collate()], ids=["2", "1"])
@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_flash_attention_is_told_the_bounds(monkeypatch, kind, recipe):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flashlike", flashlike)
    head = (
        transformers.AutoModelForMaskedLM
        if kind == "modernbert"
        else transformers.AutoModelForCausalLM
    )
    model = tiny(kind, head, pad_token_id=0)
    model.config._attn_implementation_internal = "flashlike"
    torch.testing.assert_close(packed_logits(model, recipe).flatten(0, 1), torch.cat(alone(model)))


def test_a_model_that_counts_positions_from_after_its_padding_gets_those(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flashlike", flashlike)
    model = tiny("roberta", transformers.AutoModelForMaskedLM, pad_token_id=20)
    torch.testing.assert_close(packed_logits(model).flatten(0, 1), torch.cat(alone(model)))
    model.config._attn_implementation_internal = "flashlike"
    torch.testing.assert_close(packed_logits(model).flatten(0, 1), torch.cat(alone(model)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_of_any_name_is_judged_by_its_outputs(dtype):
    assert packed_logits(tiny("mixtral", num_hidden_layers=3).to(dtype)).shape == (2, 5, 32)
    leaky = tiny("llama").to(dtype)
    leaky.model.norm.register_forward_hook(lambda _, __, states: states + 0.2 * states.roll(1, 1))
    with pytest.raises(ValueError, match="LlamaForCausalLM cannot keep"):
        packed_logits(leaky)


def test_a_model_that_cannot_be_tried_is_refused_until_it_is_vouched_for():
    model = tiny("llama")
    model.lm_head.register_forward_pre_hook(
        lambda _, given: [*given] * (1 // (given[0].shape[1] == 5)) and None
    )
    with pytest.raises(
        ValueError, match=r"cannot check .*ZeroDivisionError.*keeps_documents_apart"
    ):
        packed_logits(model)
    model.keeps_documents_apart = True
    torch.testing.assert_close(packed_logits(model).flatten(0, 1), torch.cat(alone(tiny("llama"))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_inside_forward_changes_no_verdict(dtype):
    def as_accelerate_does(model):
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu", dtype)(model.forward))
        return model

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 12}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, num_attention_heads=8, initializer_range=0.05, **sizes
    )
    sound = transformers.LlamaForCausalLM(config)
    sound.model.embed_tokens.weight.data += 1  # a trained model's states share a large part
    assert packed_logits(as_accelerate_does(sound)).isfinite().all()
    with pytest.raises(ValueError, match="cannot keep packed"):
        packed_logits(as_accelerate_does(tiny("bloom")))


def gradients(model, tried):
    torch.manual_seed(1)
    loader = Loader(PACKED._head(2) | SplitByNode(0, 1) | Batch(2) | Collate(causal_labels=True))
    with documents_apart([model] * tried, loader):
        for batch in [*loader] * 2:
            model(**batch).loss.backward()
    local = (getattr(each.grad, "to_local", each.grad.clone)() for each in model.parameters())
    return [each.tolist() for each in local], torch.rand(1).item(), model.lm_head.training


def sharded_job(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, results = init_device_mesh("cpu", (2,)), []
    for tried in (False, True):
        model = tiny("llama", num_hidden_layers=2, attention_dropout=0.3).train()
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        results.append(gradients(model, tried))
    return results


def test_trying_a_model_leaves_it_as_it_is_also_under_fsdp(torchrun):
    plain, tried = (gradients(tiny("gpt2").train(), each) for each in (False, True))
    assert plain == tried
    assert [plain == tried for plain, tried in torchrun(sharded_job, 2)] == [True, True]


def test_context_parallelism_is_refused_for_packs(monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(cp_size=2))
    monkeypatch.setattr(Accelerator, "num_processes", 2)
    with pytest.raises(ValueError, match="Context parallelism cannot keep packed"):
        list(prepare_loader(accelerator, Loader(PACKED)))
    assert list(prepare_loader(accelerator, Loader(PACKED._head(3) | Collate(columns="input_ids"))))


def test_predictions_of_flattened_batches_come_by_row(tmp_path):
    model = tiny("llama")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    output = Trainer(model, arguments).predict(ROWS | Batch(3, "pad") | FLATTENED._stages[-1])
    assert len(output.predictions) == len(DOCUMENTS)
    for found, expected in zip(output.predictions, alone(model), strict=True):
        torch.testing.assert_close(torch.tensor(found[: len(expected)]), expected)


def test_a_model_with_sparse_attention_is_told_the_bounds():
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    ranks = {"q_lora_rank": 8, "kv_lora_rank": 8, "index_n_heads": 2, "moe_intermediate_size": 8}
    model = tiny("deepseek_v32", **experts, **ranks)
    logits = packed_logits(model, FLATTENED)
    torch.testing.assert_close(logits[0], torch.cat(alone(model)), atol=1e-4, rtol=1e-3)
