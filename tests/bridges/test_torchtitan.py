"""torchtitan's own trainer, with its debug model, on CPUs."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from stages import Batch, Collate, GlobalBatch, Pack, ReadParquet, Shuffle, SplitByNode

pytestmark = pytest.mark.frameworks

COLUMNS = {"input_ids": lambda n: [4 + (n + k * k) % 8 for k in range(2 + n * 5 % 7)]}


def packs(data, job):
    return ReadParquet(data) | Shuffle() | SplitByNode(job.rank, job.world_size) | Pack(job.seq_len)


def move_to_the_cpu():
    """It looks for a GPU's memory, and flex attention has no gradient on a CPU."""
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.Mock()  # in Triton
    torch.distributed.set_timeout = mock.Mock()  # which comes with a later torch
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = mock.Mock(
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
    )
    from torch.nn.attention.flex_attention import create_mask
    from torchtitan.models.common.attention import FlexAttention

    def attend(q, k, v, *, block_mask, scale, enable_gqa, **_):
        mask = create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], k.shape[2], "cpu")
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options), None

    FlexAttention._compiled_flex_attn = attend


def job(folder, data, name, steps):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    move_to_the_cpu()
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    from pipeline.bridges.torchtitan import RecipeLoader

    collate, config = Collate(shift_labels=True), llama3_debugmodel()
    config.dataloader = RecipeLoader.Config(
        recipe=lambda job: packs(data, job) | GlobalBatch(8, job.local_batch_size) | collate
    )
    config.validator.dataloader = RecipeLoader.Config(
        recipe=lambda job: (
            ReadParquet(data) | SplitByNode(job.rank, job.world_size) | Batch(2) | collate
        )
    )
    config.validator.enable, config.validator.freq, config.validator.steps = True, 6, -1
    config.hf_assets_path, config.dump_folder = str(folder), str(folder / name)
    config.checkpoint.enable, config.checkpoint.interval = True, 1
    config.checkpoint.keep_latest_k, config.checkpoint.load_step = 0, int(steps) or -1
    config.activation_checkpoint, config.debug.seed = None, 0
    config.parallelism.spmd_backend = "partial_dtensor"  # its default fails here
    training = config.training
    training.local_batch_size, training.global_batch_size, training.seq_len = 2, 8, 8
    training.steps, training.disable_cuda_graphs, training.mixed_precision_param = (
        6,
        True,
        "float32",
    )

    trainer, losses = config.build(), {}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.update({step: loss})
    trainer.metrics_processor.log_validation = lambda loss, step: losses.update(validation=loss)
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):  # gloo cannot scale as it sums
            module.set_force_sum_reduction_for_comms(True)
    trainer.train()
    return losses


def test_a_checkpoint_goes_on_with_the_same_updates_on_other_ranks(
    torchrun, write, tokenizer, tmp_path
):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = write(20, 15, **COLUMNS)
    whole, _ = torchrun(job, 2, data, "run", 0)
    (resumed,) = torchrun(job, 1, data, "run", 2)
    assert list(resumed) == ["3", "4", "5", "6", "validation"]
    assert resumed == pytest.approx({step: whole[step] for step in resumed}, rel=1e-4)
    assert whole["6"] < whole["1"]


def built(recipe, **options):
    from pipeline.bridges.torchtitan import RecipeLoader

    job = {"dp_world_size": 1, "dp_rank": 0, "tokenizer": None, "seq_len": 6, "local_batch_size": 2}
    return RecipeLoader.Config(recipe=recipe, infinite=False).build(**job | options)


def test_the_layout_is_torchtitans(write):
    rows = ReadParquet(write.tables({"input_ids": [[5, 6, 7], [8, 9]]}))
    ((inputs, labels),) = built(lambda _: rows | Pack(6) | Batch(2) | Collate(shift_labels=True))
    assert inputs["input"].tolist() == [[5, 6, 7, 8, 9, 0], [0] * 6]
    assert inputs["positions"].tolist() == [[0, 1, 2, 0, 1, 0], list(range(6))]
    assert labels.tolist() == [[6, 7, -100, 9, -100, -100], [-100] * 6]


def test_what_does_not_fit_the_job_is_named(write):
    rows, collate = ReadParquet(write(8, **COLUMNS)) | Pack(6), Collate(shift_labels=True)
    with pytest.raises(ValueError, match="shift_labels=True"):
        built(lambda _: rows | Batch(2) | Collate())
    with pytest.raises(ValueError, match=r"SplitByNode\(job.rank"):
        built(lambda _: rows | Batch(2) | collate, dp_world_size=2)
    with pytest.raises(ValueError, match=r"job\.local_batch_size"):
        list(built(lambda _: rows | Batch(3) | collate))
    with pytest.raises(ValueError, match="global_batch_size"):
        built(lambda _: rows | GlobalBatch(6, 2) | collate, snapshot_every_n_steps=10)
    next(iter(loader := built(lambda _: rows | GlobalBatch(6, 2) | collate)))
    with pytest.raises(ValueError, match="within an update"):
        loader.state_dict()
