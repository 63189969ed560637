"""Under the real DeepSpeed and FSDP2, on CPUs, a model ends with the weights of whole batches."""

import os
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState

from pipeline import Loader
from tests.bridges import test_updates
from tests.bridges.test_updates import RATE, data, from_whole_batches, recipe_of  # noqa: F401

pytestmark = test_updates.pytestmark


def settings(stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    return {
        "zero_optimization": zero,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
    }


def accelerate(folder, recipe, stage):
    from accelerate import Accelerator, DeepSpeedPlugin

    from pipeline.bridges.accelerate import prepare_loader

    config = settings(stage) | {"train_micro_batch_size_per_gpu": 1}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    if stage % 2:  # the engine is built after the loader, or before it
        loader = prepare_loader(accelerator, Loader(recipe))
    engine, optimizer = accelerator.prepare(*test_updates.new_model())
    if not stage % 2:
        loader = prepare_loader(accelerator, Loader(recipe))
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(engine):
            accelerator.backward(engine(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return engine.module


def trainer(folder, recipe, stage):
    automatic = (
        "train_micro_batch_size_per_gpu",
        "train_batch_size",
        "gradient_accumulation_steps",
    )
    config = settings(stage) | dict.fromkeys(automatic, "auto")
    return test_updates.trainer(
        folder, recipe, False, deepspeed=config, use_cpu=False, save_strategy="no"
    )


def lightning(folder, recipe, stage):
    import deepspeed
    import lightning
    from lightning.pytorch import strategies

    from pipeline.bridges.lightning import EvenfeedCallback

    strategies.deepspeed._validate_device_index_selection = lambda devices: None

    class OnCpus(strategies.DeepSpeedStrategy):
        """Lightning's strategy asks for CUDA in these two methods."""

        setup_environment = strategies.DDPStrategy.setup_environment

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model, optimizer = test_updates.new_model()
    lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=OnCpus(config=settings(stage), process_group_backend="gloo"),
        max_epochs=2,
        callbacks=[EvenfeedCallback()],
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False),
    ).fit(module, Loader(recipe))
    return module.model


def take_cpus_for_gpus():
    """accelerate offers neither library to ranks on CPUs, though both run there."""
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    os.environ.update(ACCELERATE_USE_CPU="false", ACCELERATE_TORCH_DEVICE="cpu")
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def job(folder, data, micro):  # noqa: F811
    take_cpus_for_gpus()
    import deepspeed
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.init_distributed("gloo")
    weights = {}
    for loop in (lightning, accelerate, trainer):
        for stage in range(4):
            kind = "packs" if stage > 1 else "padded"
            # Built before transformers hears of ZeRO-3, under which it would draw other weights.
            with mock.patch.object(
                test_updates, "new_model", return_value=test_updates.new_model()
            ):
                model = loop(folder, recipe_of(data, kind, int(micro)), stage)
            with torch.no_grad(), deepspeed.zero.GatheredParameters(list(model.parameters())):
                weights[f"{loop.__name__} {kind} ZeRO-{stage}"] = test_updates.weights_of(model)
            forget_accelerator()
            unset_hf_deepspeed_config()
    return weights


@pytest.mark.parametrize(("ranks", "micro"), [(2, 1), (1, 3)])
def test_every_stage_of_zero_in_every_trainer(torchrun, data, ranks, micro):  # noqa: F811
    expected = {kind: from_whole_batches(data, kind, 2) for kind in ("padded", "packs")}
    results = torchrun(job, ranks, data, micro)[-1]
    assert len(results) == 12
    wrong = [n for n, w in results.items() if w != pytest.approx(expected[n.split()[1]], abs=2e-5)]
    assert not wrong


def fsdp_job(folder, data):  # noqa: F811
    take_cpus_for_gpus()
    from accelerate import FullyShardedDataParallelPlugin
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Sharding(Callback):
        def setup(self, trainer, module, stage):
            def configure_model():
                fully_shard(module.model, mesh=module.device_mesh["data_parallel"])

            module.configure_model = configure_model
            module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), RATE)
            module.on_train_batch_end = lambda *_: None

    torch.distributed.init_process_group("gloo")
    recipe, models = recipe_of(data, "packs", 1), []
    strategy = ModelParallelStrategy(2, 1, process_group_backend="gloo")
    models.append(test_updates.lightning(folder, recipe, False, [Sharding()], strategy=strategy))
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    with mock.patch("accelerate.Accelerator.save_state"):
        models.append(test_updates.accelerate(folder, recipe, False, cpu=False, fsdp_plugin=plugin))
    forget_accelerator()
    options = {"fsdp": True, "fsdp_config": {"version": 2}, "use_cpu": False, "save_strategy": "no"}
    models.append(test_updates.trainer(folder, recipe, False, **options))
    whole = ([each.full_tensor().flatten() for each in model.parameters()] for model in models)
    return [torch.cat(each).tolist() for each in whole]


def test_fsdp2_in_every_trainer(torchrun, data):  # noqa: F811
    expected = pytest.approx(from_whole_batches(data, "packs", 2), abs=2e-5)
    assert torchrun(fsdp_job, 2, data)[-1] == [expected] * 3
