import json

import pytest

from pipeline.cli import main
from stages import Batch, Filter, ReadParquet
from tests.helpers import Log

HEADER = """
import os, random, time
from stages import *
from pipeline import Stage
class Half(Stage):
    def select(self, size, epoch):
        return sorted(random.sample(range(size), size // 2))
calls = []
def counting(row):
    calls.append(1)
def noisy(row):
    return {"x": random.random()}
def by_process(row):
    return {"x": os.getpid()}
def slow(row):
    time.sleep(0.005)
if __name__ == "__main__":
    raise SystemExit("this must not run")
"""
HOSTILE = "\x1b[31m<script>"


@pytest.fixture
def run(write, tokenizer, tmp_path, capsys):
    tokenizer.add_tokens([HOSTILE])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = write(
        30, 11, group=10, p=lambda n: "a b", c=lambda n: f"{HOSTILE} " + "c " * (n % 2 * 6)
    )
    names = f"rows = ReadParquet({str(data)!r})\ntokenizer = {str(tmp_path / 'tokenizer.json')!r}\n"

    def run(command, recipe, *options):
        (tmp_path / "job.py").write_text(f"{HEADER}{names}def recipe():\n    return {recipe}")
        status = main([command, f"{tmp_path}/job.py:recipe", *options])
        return status, "".join(capsys.readouterr())

    return run


def test_explain(run):
    recipe = "rows | SplitByNode() | Filter(lambda row: row['id'] != 7) | Batch(4)"
    status, text = run("explain", recipe, "--world-size", "2", "--json")
    data = json.loads(text)
    assert status == 0
    assert [(line["rows_out"], line["dropped"]) for line in data["stages"]] == [
        (41, 0),
        (41, 0),
        (40, 1),
        (40, 0),
    ]
    assert [(rank["steps"], rank["filler"], rank["rows_decoded"]) for rank in data["ranks"]] == [
        (5, 0, 30),
        (5, 0, 21),
    ]
    assert data["totals"]["remainder"] == 0
    assert "rows decoded" in run("explain", recipe, "--world-size", "40")[1]
    assert "endless" in run("explain", "rows | Repeat()")[1]


def test_peek(run):
    recipe = (
        "rows | Take(40) | Tokenize(tokenizer, prompt='p', completion='c', add_eos=False)"
        " | Batch(2) | Collate(6)"
    )
    status, text = run("peek", recipe)
    assert status == 0
    assert "input_ids: int64 (2, 6)" in text
    assert "source row 1: [[a b]] \\x1b[31m<script> c c c\n" in text
    assert "Truncation loses 25.0%" in text  # of 3 + 9 tokens, 3 + 6 are kept
    assert "take 25.0%" in text
    bars = [line.split()[:4] for line in text.splitlines() if line.endswith("#")]
    assert bars == [["3", "to", "3", "20"], ["9", "to", "9", "20"]]
    assert "\x1b" not in text + run("peek", "rows")[1]


@pytest.mark.parametrize(
    ("stages", "verdict"),
    [
        ("Map(lambda row, rng: {'x': rng.random()}, with_rng=True)", "OK on 3 ranks and 12 steps"),
        ("Repeat()", "OK on 3 ranks and 300 steps"),
        ("Map(noisy) | Map(lambda row: row)", "Deterministic, at Map(noisy)"),
        ("Map(noisy) | Filter(lambda row: row['x'] < 0.5)", "Deterministic, at Map(noisy)"),
        ("Half()", "Deterministic, at Half()"),
        ("Map(by_process)", "Deterministic, at Map(by_process)"),
        ("Map(lambda row: row) | Map(counting)", "Immutable, at Map(counting)"),
    ],
)
def test_verify(run, stages, verdict):
    recipe = f"rows | Shuffle() | SplitByNode() | {stages} | Batch(4) | Collate()"
    status, text = run("verify", recipe, "--world-size", "3", "--workers", "2")
    assert verdict in text
    assert status == (0 if "OK" in verdict else 1)


@pytest.mark.parametrize(
    "counted", ["Shuffle()", "Filter(len)", "Repeat() | Filter(len) | Take(41)"]
)
def test_profile(run, counted):
    status, text = run("profile", f"rows | Map(slow) | {counted} | Batch(4) | Collate()")
    assert status == 0
    assert "41 rows" in text and " -0." not in text
    assert "The bottleneck is Map(slow)." in text


def test_trace(run, tmp_path):
    recipe = (
        "rows | SplitByNode() | Tokenize(tokenizer, 'c', add_eos=False) | Pack(5) "
        "| Batch(1) | Collate()"
    )
    status, text = run("trace", recipe, "--step", "1", "--world-size", "2", "--text")
    table = [line.split() for line in text.splitlines()]
    assert status == 0
    assert table[0] == ["rank", "slot", "valid", "index", "file", "row", "start", "stop"]
    assert [line[3:4] + line[5:] for line in table[2:4]] == [
        ["1", "1", "4", "7"],
        ["2", "2", "0", "1"],
    ]
    assert table[2][4].endswith("000.parquet") and "Rank 1:" in text
    assert "c c c \\x1b[31m<script>" in text and "\x1b" not in text
    status, text = run("trace", recipe, "--step", "999")
    assert status == 2 and "999" in text
    (tmp_path / "state.json").write_text("{}")
    assert (
        "no loader state"
        in run("trace", recipe, "--step", "1", "--state", f"{tmp_path}/state.json")[1]
    )


def test_census(run, cache):
    assert run("census", "rows | Filter(lambda row: row['id'] < 5)") == (
        0,
        "Ready: 5 rows in an epoch.\n",
    )
    assert len(list(cache.glob("census-v2/*/*.facts"))) == 2


def test_errors(run, capsys, tmp_path):
    assert run("explain", "rows", "--world-size", "2") == (
        2,
        "evenfeed: The recipe has no SplitByNode, so each of 2 ranks would get every row.\n",
    )
    assert "is no pipeline" in run("explain", "3")[1]
    assert "Traceback" in run("peek", "rows | Map(lambda row: 1 / 0)")[1]
    assert main(["explain", "missing.py:recipe"]) == 2
    assert "file.py:name" in capsys.readouterr().err
    assert main(["explain", f"{tmp_path}/job.py"]) == 2
    assert "job.py:name. Its pipelines are ['rows']" in capsys.readouterr().err


def test_a_notebook_shows_the_table_and_starts_no_census(write, tmp_path):
    log, data = Log(tmp_path / "calls"), write(5).rename(tmp_path / "<b>")
    recipe = ReadParquet(data) | Filter(log) | Batch(2)
    before = recipe._repr_html_()
    assert "call explain()" in before and "<table>" in before
    assert log.drain() == []
    assert recipe.explain()._repr_html_() == recipe._repr_html_() != before
    assert "<b>" not in before + recipe._repr_html_()


def test_every_command_takes_updates(run):
    tokens = "rows | Shuffle() | SplitByNode() | Tokenize(tokenizer, 'c')"
    recipe = f"{tokens} | GlobalBatch(16, micro=3) | Collate(pad_id=1)"
    data = json.loads(run("explain", recipe, "--world-size", "3", "--json")[1])
    assert [rank["steps"] for rank in data["ranks"]] == [3, 3, 3]
    assert sum(rank["rows"] for rank in data["ranks"]) == 41
    assert "Step 0: 16 real rows and 0 of filler, in 6 micro-batches" in run("peek", recipe)[1]
    status, text = run("verify", recipe, "--world-size", "3")
    assert status == 0 and "OK on 3 ranks" in text
    status, text = run("profile", recipe)
    assert status == 0 and "GlobalBatch" in text
    status, text = run("trace", recipe, "--step", "1", "--text")
    assert status == 0 and text.count(".parquet") == 16


def test_peek_shows_what_packing_cuts_away_and_rows_of_several_micro_batches(run):
    packs = (
        "rows | Take(40) | Tokenize(tokenizer, 'c', add_eos=False) "
        "| Pack(4, 'best_fit', overlong='truncate')"
    )
    text = run("peek", f"{packs} | GlobalBatch(4, 1) | Collate(pad_id=1)", "--batches", "1")[1]
    assert "Lengths of input_ids in the first 40 documents" in text
    assert "Pack cuts away 37.5% of the tokens" in text  # of 1 + 7 tokens, 1 + 4 are kept
    assert "Truncation" not in text and text.count("input_ids of source row") == 3


def test_verify_takes_balanced_updates_for_the_same(write, tmp_path, capsys):
    folder = write(24, input_ids=lambda n: [n] * (1 + n * 7 % 5))
    rows = f"ReadParquet({str(folder)!r})"
    job = f"from stages import *\nr = {rows} | SplitByNode() | GlobalBatch(8, 2)"
    (tmp_path / "balanced.py").write_text(job)
    assert main(["verify", f"{tmp_path}/balanced.py:r", "--world-size", "2"]) == 0
    assert "Portable" in capsys.readouterr().out
