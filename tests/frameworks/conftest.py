import json

import pytest

from tests.helpers import TORCHRUN, python


@pytest.fixture
def torchrun(tmp_path):
    """Runs a function of a test module on several ranks, over gloo on loopback."""

    def run(function, ranks, *arguments, check=True):
        for old in tmp_path.glob("result-*.json"):
            old.unlink()
        process = python(
            *TORCHRUN,
            *(f"--nproc-per-node={ranks}", "-m", "tests.frameworks.rank"),
            *(function.__module__, function.__name__, tmp_path, *arguments),
            check=check,
            GLOO_SOCKET_IFNAME="lo",
            ACCELERATE_USE_CPU="true",
            OMP_NUM_THREADS="1",
        )
        results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("result-*.json"))]
        return results if check else process

    return run
