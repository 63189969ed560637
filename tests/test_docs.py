"""The code in the README and the manual runs, page by page, beside a small corpus."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipeline
import stages
from pipeline.cli import main
from tests.helpers import ROOT, python, save_encoder

PAGES = [ROOT / "README.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, tokenizer, monkeypatch):
    rows = [
        {"title": f"a {n}", "text": "a b c d " * (n % 7 + 1) + f"e {n}", "label": n % 2}
        for n in range(70)
    ]
    (tmp_path / "corpus").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "corpus/0.parquet")
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    (tmp_path / "chats").mkdir()
    pq.write_table(
        pa.table({"messages": [turns] * 9, "tools": ["[]"] * 9}), tmp_path / "chats/0.parquet"
    )
    pairs = [{"prompt": f"a {n} ", "chosen": f"b {n}", "rejected": f"c {n}"} for n in range(9)]
    pq.write_table(pa.Table.from_pylist(pairs), tmp_path / "preferences")
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "rows.csv")
    for number, name in enumerate(["cat", "dog"] * 5):
        (tmp_path / "pictures" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30 + number)).save(tmp_path / f"pictures/{name}/{number}.jpg")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name in ("openai-community/gpt2", "my-encoder"):  # a folder stands in for the hub
        save_encoder(tmp_path / name, tokenizer)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.frameworks] * (page.stem != "README"))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_code_runs(page, folder):
    (folder / "job.py").write_text("\n".join(blocks(page, "python")))
    python("job.py", cwd=folder)
    for line in "".join(blocks(page, "console")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line


def test_links_lead_somewhere_and_every_public_name_is_described():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ `?([\w -]+)", (page.parent / target).read_text(), re.MULTILINE
            )
            assert not anchor or anchor in [
                heading.lower().replace(" ", "-") for heading in headings
            ]
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*stages.__all__, *pipeline.__all__) if f"`{name}" not in manual] == []
