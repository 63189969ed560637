import json
import os

import pytest
from hypothesis.internal.conjecture import providers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.helpers import TORCHRUN, WORDS, Writer, python

# Hypothesis also draws the constants of whichever modules a process has imported by then. Without
# those, a seeded test draws the same examples in every run.
providers._get_local_constants = providers.Constants


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has a cache folder of its own, and is not under a launcher."""
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path / "evenfeed-cache"))
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_", "SLURM_", "OMPI_", "PMI_")
    for name in [name for name in os.environ if name.startswith(launchers)]:
        monkeypatch.delenv(name)
    return tmp_path / "evenfeed-cache"


@pytest.fixture
def write(tmp_path):
    return Writer(tmp_path)


@pytest.fixture
def tokenizer():
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:4])
    return tokenizer


@pytest.fixture
def torchrun(tmp_path):
    """Runs a function of a test module on several ranks, over gloo on loopback."""

    def run(function, ranks, *arguments, check=True):
        for old in tmp_path.glob("result-*.json"):
            old.unlink()
        process = python(
            *TORCHRUN,
            *(f"--nproc-per-node={ranks}", "-m", "tests.rank"),
            *(function.__module__, function.__name__, tmp_path, *arguments),
            check=check,
            GLOO_SOCKET_IFNAME="lo",
            ACCELERATE_USE_CPU="true",
            OMP_NUM_THREADS="1",
        )
        results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("result-*.json"))]
        return results if check else process

    return run
