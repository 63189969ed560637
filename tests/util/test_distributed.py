from unittest import mock

import pytest
import torch

from pipeline.util import distributed
from stages import ReadParquet, SplitByNode

BATCH_SCRIPT = {"SLURM_PROCID": 0, "SLURM_NTASKS": 8}
SRUN = BATCH_SCRIPT | {"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 8}
MPIRUN = {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, (0, 1, 1)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": 1}, (5, 8, 3)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": 2}, (5, 8, 2)),
        (BATCH_SCRIPT | MPIRUN, (2, 4, 2)),
        ({"PMI_RANK": 1, "PMI_SIZE": 3}, (1, 3, 1)),
        (SRUN | {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 2}, (11, 16, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(write, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    meta = (ReadParquet(write(20)) | SplitByNode()).meta
    assert (meta.rank, meta.world_size, distributed.local_ranks()) == expected


@pytest.mark.parametrize(
    ("backend", "current", "chosen"),
    [("nccl", 0, [mock.call(3)]), ("nccl", 2, []), ("gloo", 0, []), ("cpu:gloo,cuda:nccl", 0, [])],
)
def test_objects_travel_through_the_ranks_own_gpu(monkeypatch, backend, current, chosen):
    monkeypatch.setenv("LOCAL_RANK", "3")
    dist = mock.Mock(get_backend_config=lambda _: backend)
    dist.group.WORLD.bound_device_id = None
    cuda = mock.MagicMock(current_device=lambda: current, device_count=lambda: 8)
    monkeypatch.setattr(distributed, "process_group", lambda: dist)
    monkeypatch.setattr(torch, "cuda", cuda)
    distributed.Team(1, 2).share("facts")
    assert cuda.device.call_args_list == chosen
