import json
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from pipeline import Loader, gather
from stages import Batch, Cache, Collate, Filter, GlobalBatch, Map, ReadParquet, SplitByNode
from tests.helpers import TORCHRUN, Log, python, real
from tests.training import COLUMNS, Classifier, uneven

pytestmark = pytest.mark.frameworks


def train(folder, data, kill_at=-1):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Classifier())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader, checkpoint, steps = (
        Loader(uneven(data).prepare(), num_workers=1),
        folder / "saved.pt",
        0,
    )
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for part, state in zip((model, optimizer, loader), saved, strict=True):
            part.load_state_dict(state)
    while loader.epoch < 2:
        for batch in loader:
            logits = model(batch["input_ids"], batch["attention_mask"], batch["label"])["logits"]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, batch["label"], reduction="sum").backward()
            optimizer.step()
            if (steps := steps + 1) == int(kill_at):
                if dist.get_rank() == 0:
                    torch.save(
                        [part.state_dict() for part in (model, optimizer, loader)], checkpoint
                    )
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return steps, model.module.weights()


def test_ddp_killed_and_resumed_reaches_the_same_weights(torchrun, write):
    data = write(7, 31, 12, **COLUMNS)
    unbroken = torchrun(train, 3, data)
    assert unbroken[0] == unbroken[1] == unbroken[2]
    assert torchrun(train, 3, data, 3, check=False).returncode
    steps, weights = torchrun(train, 3, data)[0]
    assert steps == unbroken[0][0] - 3
    assert torch.allclose(torch.tensor(weights), torch.tensor(unbroken[0][1]), atol=1e-6)


def collectives(folder, data):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    recipe = (
        ReadParquet(data)
        | SplitByNode()
        | Batch(4)
        | Collate(pad_id=0, columns=["input_ids", "id"])
    )
    results["gathered"] = [
        gather(
            batch,
            {"ids": [f"r{n}" for n in batch["id"]], "pair": (batch["input_ids"], batch.index)},
        )
        for batch in Loader(recipe)
    ]
    for step in results["gathered"]:
        step["pair"] = [tensor.tolist() for tensor in step["pair"]]
    results["spawned"] = real(
        DataLoader(recipe.to_torch(), None, num_workers=1, multiprocessing_context="spawn")
    )

    alone = [dist.new_group([r]) for r in range(2)][rank]  # as under tensor parallelism
    whole = ReadParquet(data) | SplitByNode(group=alone) | Batch(4) | Collate(pad_id=0)
    results["group"] = [
        n for batch in Loader(whole) for n in gather(batch, batch.index, alone).tolist()
    ]
    return results


def test_gather_and_the_rank_of_a_process_group(torchrun, write):
    first, second = torchrun(collectives, 2, write(4, 7, **COLUMNS))
    assert first["gathered"] == second["gathered"]
    assert [step["pair"][1] for step in first["gathered"]] == [[0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10]]
    assert first["gathered"][1]["ids"] == ["r4", "r5", "r10"]
    assert first["gathered"][1]["pair"][0] == [[8, 9, 0, -100], [9, 10, 11, -100], [6, 7, 8, 9]]
    assert (first["spawned"], second["spawned"]) == ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10])
    assert first["group"] == second["group"] == list(range(11))


def preparing(folder, data):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    log = Log(folder / "calls")
    recipe = ReadParquet(data) | Map(log) | Filter(lambda row: row["id"] % 3) | SplitByNode()

    def record(name, cache, build):
        os.environ["EVENFEED_CACHE"] = str(folder / cache)
        length = len(build())
        dist.barrier()
        mine = (folder / "calls").exists() and (folder / "calls").read_text().count(
            f" {os.getpid()}\n"
        )
        results[name] = [length, int(mine)]
        dist.barrier()
        if rank == 0:
            log.drain()
        dist.barrier()

    record("shared disk", "shared", recipe.prepare)
    record("own disks", f"own{rank}", recipe.prepare)
    record("second run", f"own{rank}", lambda: recipe | Batch(1))
    record("one is warm", f"own0{'-cold' * rank}", recipe.prepare)
    record(
        "cache",
        "shared",
        (ReadParquet(data) | Map(log) | Cache(folder / "c") | SplitByNode()).prepare,
    )
    record(
        "own caches",
        "shared",
        (ReadParquet(data) | Map(log) | Cache(folder / f"c{rank}") | SplitByNode()).prepare,
    )
    if rank == 1:
        results["alone"] = len(
            ReadParquet(data) | Filter(lambda row: row["id"] < 9) | SplitByNode()
        )

    failing = ReadParquet(data) | Filter(lambda row: 1 / row["id"]) | SplitByNode()
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        failing.prepare()
    with pytest.raises(ValueError, match="ranks see different files"):
        (ReadParquet(f"{data}/00[0{rank}].parquet") | SplitByNode()).prepare()
    return results


def test_prepare_divides_the_work(torchrun, write):
    first, second = torchrun(preparing, 2, write(15, 15, 15, 15))
    assert second.pop("alone") == 5
    assert first == second
    assert first == {
        "shared disk": [20, 30],
        "own disks": [20, 30],
        "second run": [20, 0],
        "one is warm": [20, 0],
        "cache": [30, 30],
        "own caches": [30, 60],
    }


def test_the_census_command_under_torchrun(write, tmp_path):
    log, recipe = Log(tmp_path / "calls"), tmp_path / "job.py"
    recipe.write_text(
        "from stages import *\nfrom tests.helpers import Log\n"
        f"rows = ReadParquet({json.dumps(str(write(9, 9)))})\n"
        f"recipe = rows | Filter(Log({log.path!r})) | SplitByNode()"
    )
    launch = [*TORCHRUN, "--nproc-per-node=2"]
    python(*launch, "-m", "pipeline.cli", "census", f"{recipe}:recipe", GLOO_SOCKET_IFNAME="lo")
    processes = log.drain(field=1)
    assert len(processes) == 18 and len(set(processes)) == 2
    python("-m", "pipeline.cli", "explain", f"{recipe}:recipe")
    assert log.drain() == []


def mesh_job(folder, data):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "tensor"))
    rows = ReadParquet(data) | SplitByNode(group=mesh["replicate", "shard"])
    if mesh["tensor"].get_local_rank():  # the other group is not waited for
        (rows | Filter(lambda row: row["id"] % 2)).prepare()
    gathered = [
        n for b in Loader(rows | Batch(2) | Collate(), 1) for n in gather(b, b["x"]).tolist()
    ]
    return sorted(gathered), [update.targets for update in Loader(rows | GlobalBatch(8))]


def test_gather_targets_and_prepare_keep_to_the_dimensions_of_the_split(torchrun, write):
    data = write.tables({"id": range(9), "x": range(9)})
    assert torchrun(mesh_job, 4, data) == [[list(range(9)), [8, 1]]] * 4
