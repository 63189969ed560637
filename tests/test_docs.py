"""The code in the README and the manual runs, page by page, beside a small corpus."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import load_file

import pipeline
import stages
from pipeline.cli import main
from tests.helpers import ROOT, TORCHRUN, python, save_encoder

PAGES = [ROOT / "README.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ENCODERS = [
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def save_files(page, folder):
    for name, code in re.findall(r'```python title="(.*?)"\n(.*?)```', page.read_text(), re.DOTALL):
        (folder / name).write_text(code)


@pytest.fixture
def folder(tmp_path, tokenizer, monkeypatch):
    rows = [
        {"title": f"a {n}", "text": "a b c d " * (n % 7 + 1) + f"e {n}", "label": n % 2}
        for n in range(70)
    ]
    (tmp_path / "corpus").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "corpus/0.parquet")
    turns = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]
    chats = [{"id": f"chat {n}", "conversations": turns} for n in range(100)]
    (tmp_path / "sharegpt.json").write_text(json.dumps(chats))
    pairs = [{"prompt": f"a {n} ", "chosen": f"b {n}", "rejected": f"c {n}"} for n in range(9)]
    pq.write_table(pa.Table.from_pylist(pairs), tmp_path / "preferences")
    for number, name in enumerate(["cat", "dog"] * 5):
        (tmp_path / "pictures" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30 + number)).save(tmp_path / f"pictures/{name}/{number}.jpg")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    return tmp_path


def stand_in_for_the_hub(code, folder, tokenizer):
    """A folder with a tiny model for each name of the hub that some code uses."""
    import transformers as tf

    from recipes import tiny_vlm

    for name in ENCODERS:
        if name in code:
            save_encoder(folder / name, tokenizer)
    if (name := "HuggingFaceTB/SmolLM2-135M-Instruct") in code:
        save_encoder(folder / name, tokenizer)  # for its tokenizer
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = tf.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        tf.LlamaForCausalLM(config).save_pretrained(folder / name)
    if (name := "HuggingFaceTB/SmolVLM-256M-Instruct") in code:
        for part in tiny_vlm.build("idefics3"):
            part.save_pretrained(folder / name)
        pq.write_table(pa.Table.from_pylist(tiny_vlm.questions(20)), folder / "questions")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_the_code_runs(page, folder, tokenizer):
    code = "\n".join(blocks(page, "python"))
    (folder / "job.py").write_text(code)
    stand_in_for_the_hub(code, folder, tokenizer)
    python("job.py", cwd=folder)
    for line in "".join(blocks(page, "console")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line


@pytest.mark.frameworks
def test_the_pretraining_recipe_resumes_on_two_ranks_and_its_state_can_be_traced(folder, tokenizer):
    code = blocks(ROOT / "docs/guides/pretraining.md", "python")[0]
    (folder / "job.py").write_text(code)
    stand_in_for_the_hub(code, folder, tokenizer)
    python("job.py", cwd=folder)
    unbroken = load_file((folder / "run/checkpoint-40").rename("unbroken") / "model.safetensors")
    python(*TORCHRUN, "--nproc-per-node=2", "job.py", cwd=folder, GLOO_SOCKET_IFNAME="lo")
    for name, weights in load_file(folder / "run/checkpoint-40/model.safetensors").items():
        assert weights == pytest.approx(unbroken[name], abs=1e-5)
    state = "run/checkpoint-30/loader_state.json"
    assert main(["trace", "job.py:recipe", "--step", "35", "--state", state]) == 0


@pytest.mark.frameworks
def test_the_ranks_of_a_mesh_share_rows_as_the_guide_says(folder):
    save_files(ROOT / "docs/guides/meshes.md", folder)
    launch = *TORCHRUN, "--nproc-per-node=4", "--log-dir=logs", "--redirects=1"
    python(*launch, "mesh.py", cwd=folder, GLOO_SOCKET_IFNAME="lo")
    logs = sorted(folder.glob("logs/**/stdout.log"))
    a, b, c, d = (re.findall(r"\[.*", log.read_text()) for log in logs)
    assert a == b != c == d


@pytest.mark.frameworks
@pytest.mark.parametrize(("name", "commands"), [("README.md", 1), ("docs/tutorial.md", 6)])
def test_a_page_shows_what_its_commands_print(tmp_path, name, commands):
    save_files(page := ROOT / name, tmp_path)
    programs = {"python": [], "evenfeed": ["-m", "pipeline.cli"], "torchrun": TORCHRUN}
    steps = "".join(blocks(page, "console")).split("$ ")[1:]
    assert len(steps) == commands
    for command, _, shown in (step.partition("\n") for step in steps):
        program, *arguments = shlex.split(command)
        result = python(*programs[program], *arguments, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
        assert result.stdout == shown, command


def test_links_lead_somewhere_and_every_public_name_is_described():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            text = (page.parent / target).read_text().replace("`", "")
            headings = re.findall(r"^#+ ([\w -]+)", text, re.MULTILINE)
            assert not anchor or anchor in [
                heading.lower().replace(" ", "-") for heading in headings
            ]
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*stages.__all__, *pipeline.__all__) if f"`{name}" not in manual] == []
