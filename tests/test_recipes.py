"""The recipes, and the package as it is installed."""

import ast
import re
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

from tests.helpers import ROOT, TORCHRUN, python
from tests.stages.test_templates import FOLDER

pytestmark = pytest.mark.frameworks


def assert_learns(result):
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", result.stdout).groups())
    assert last < 0.9 * first
    assert "100%" in result.stderr


@pytest.mark.parametrize("name", ["sft", "contrastive", "pretrain"])
def test_with_no_arguments(name):
    assert_learns(python(f"recipes/{name}.py", HF_HUB_OFFLINE="1"))


def test_images_go_on_past_the_corrupt_one():
    result = python("recipes/images.py")
    assert_learns(result)
    assert "The row becomes filler" in result.stderr


def test_conversations_with_images():
    printed = python("recipes/vision_chat.py", HF_HUB_OFFLINE="1").stdout
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", printed).groups())
    assert last < 0.5 * first


KILLED_AFTER_A_PART = """
import os, runpy, sys, torch
from pathlib import Path
folder, forward = Path(sys.argv[-1], "scores"), torch.nn.EmbeddingBag.forward
def fatal(*arguments):
    return os.kill(os.getpid(), 9) if any(folder.glob("part-*")) else forward(*arguments)
torch.nn.EmbeddingBag.forward = fatal
sys.path.append("recipes")
runpy.run_path("recipes/score.py", run_name="__main__")
"""


def test_scoring_is_killed_and_finished_on_two_ranks(tmp_path):
    assert python("-c", KILLED_AFTER_A_PART, "--folder", tmp_path, check=False).returncode == -9
    kept = len(pq.read_table(tmp_path / "scores"))
    job = [*TORCHRUN, "--nproc-per-node=2", "recipes/score.py", "--folder", tmp_path]
    result = python(*job, GLOO_SOCKET_IFNAME="lo")
    assert_learns(result)
    total = len(pq.read_table(tmp_path / "corpus"))
    assert 0 < kept < total == len(pq.read_table(tmp_path / "scores"))
    assert sum(map(int, re.findall(r"written=(\d+)", result.stdout))) == total - kept
    trained = int(re.search(r"total rows: ([\d,]+)", result.stdout)[1].replace(",", ""))
    assert trained == pytest.approx(total / 2, abs=5)


def test_a_mesh_has_the_losses_of_one_rank_and_resumes_on_it(tmp_path):
    def losses(ranks, *options):
        job = [*TORCHRUN, f"--nproc-per-node={ranks}", "recipes/mesh.py", "--steps=14", *options]
        printed = python(*job, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1").stdout
        return {name: float(loss) for name, loss in re.findall(r"(.+): (\d\S+)", printed)}

    alone, saving = losses(1), ["--checkpoint", tmp_path]
    assert len(alone) == 16 and alone["Step 14"] < 0.9 * alone["Step 1"]
    assert losses(4, "--tensor-parallel=2", *saving) == pytest.approx(alone, abs=3e-4)
    assert losses(1, *saving) == pytest.approx(dict(list(alone.items())[10:]), abs=3e-4)


def test_the_steered_recipes():
    lines = re.findall(r"losses (.*), tokens so far (.*)", python("recipes/adaptive.py").stdout)
    (first, _), *_, (last, tokens) = [tuple(map(ast.literal_eval, each)) for each in lines]
    assert last["source"] < first["source"]
    assert tokens["source"] != tokens["docstring"] and sum(tokens.values()) == 100 * 16 * 128
    assert int(re.search(r"Blocked (\d+)", python("recipes/grpo.py").stdout)[1]) > 0


def test_tool_calls_with_a_public_tokenizer_and_template():
    options = ["--messages", "m", "--chat-template", FOLDER / "qwen3.jinja", "--epochs", "1"]
    assert_learns(python("recipes/sft.py", *options, "--batch-size", "8"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sft", ["--prompt", "a", "--completion", "b"]),
        ("contrastive", ["--columns", "a", "b", "--batch-size", "4"]),
        ("pretrain", ["--column", "b", "--batch-size", "4", "--tokens", "9999"]),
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


@pytest.mark.parametrize("form", ["wheel", "git URL"])
def test_an_installed_copy_works_outside_the_checkout(form, write, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "benchmarks", "build", "*.egg-info")
    )
    if form == "wheel":
        python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", copy)
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        package = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, package)
    assert (site / "pipeline/py.typed").exists() and (site / "stages/py.typed").exists()
    assert list(site.glob("evenfeed-*/**/LICENSE"))
    job = f"import stages\nprint(stages.__file__)\nrecipe = stages.ReadParquet({str(write(7))!r})"
    (tmp_path / "job.py").write_text(job)
    printed = python(
        site / "bin/evenfeed", "explain", "job.py:recipe", cwd=tmp_path, PYTHONPATH=str(site)
    ).stdout
    assert str(site) in printed
    assert "total rows: 7" in printed
