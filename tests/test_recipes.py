"""The recipes, and the package as it is installed."""

import re
import shutil
import zipfile

import pytest

from tests.helpers import ROOT, TORCHRUN, python

pytestmark = pytest.mark.frameworks


def assert_learns(result):
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", result.stdout).groups())
    assert last < 0.9 * first
    assert "100%" in result.stderr


@pytest.mark.parametrize("name", ["sft", "contrastive", "pretrain"])
def test_with_no_arguments(name):
    assert_learns(python(f"recipes/{name}.py", HF_HUB_OFFLINE="1"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sft", ["--prompt", "a", "--completion", "b"]),
        ("contrastive", ["--columns", "a", "b", "--batch-size", "4"]),
        ("pretrain", ["--column", "b", "--batch-size", "4"]),
    ],
)
def test_with_ones_own_files_and_tokenizer_on_two_ranks(name, options, write, tokenizer, tmp_path):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = write(
        200, 99, a=lambda n: "abcdefgh"[n % 8], b=lambda n: f"{'bcdefgha'[n % 8]} user " * 9
    )
    launch = [*TORCHRUN, "--nproc-per-node=2"]
    own = ["--data", data, "--tokenizer", tmp_path / "tokenizer.json", "--epochs", "4"]
    assert_learns(python(*launch, f"recipes/{name}.py", *own, *options, GLOO_SOCKET_IFNAME="lo"))


def test_a_wheel_works_outside_the_checkout(write, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "benchmarks", "build", "*.egg-info")
    )
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, copy)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pipeline/py.typed", "stages/py.typed"} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel)
    job = f"import stages\nprint(stages.__file__)\nrecipe = stages.ReadParquet({str(write(7))!r})"
    (tmp_path / "job.py").write_text(job)
    printed = python(
        site / "bin/evenfeed", "explain", "job.py:recipe", cwd=tmp_path, PYTHONPATH=str(site)
    ).stdout
    assert str(site) in printed
    assert "total rows: 7" in printed
