"""Token files, JSON, tars and repositories, as their makers publish them."""

import gzip
import io
import json
import struct
import urllib.parse
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.util.sizes import SIZES
from stages import Pack, ReadFiles, ReadHub, ReadJson, ReadTar, ReadTokens, Shuffle
from stages.files import maps
from tests import formats
from tests.helpers import python
from tests.storage.server import Server

TOKENS = np.arange(60_000, 60_007)
ROWS = [{"id": n, "text": f"tide\n{n}", "depth": n / 2} for n in range(40)]


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
        return tmp_path / "data"

    return write


def ids(source):
    found = [row["input_ids"] for row in source]
    assert sorted(row["input_ids"] for row in source | Shuffle(window="all")) == sorted(found)
    assert len(source | Pack(1)) == sum(map(len, found))
    return found


def llm_c(magic, dtype, count=7):
    return struct.pack("<3i", magic, 1, count).ljust(1024, b"\0") + TOKENS.astype(dtype).tobytes()


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


RAW, ENDS = TOKENS.astype("<u2").tobytes(), np.array([2, 2, 7], "<u8").tobytes()


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"train.bin": RAW, "meta.pkl": "x"}, {"dtype": "uint16"}),
        ({"a.npy": TOKENS.astype("<u4").tobytes(), "a.csv.gz": "x"}, {"dtype": np.uint32}),
        ({"a.npy": npy(TOKENS.astype(">u2"))}, {}),
        ({"a.bin": llm_c(20240520, "<u2")}, {}),
        ({"a.bin": llm_c(20240801, "<u4")}, {"dtype": "uint32"}),
        ({"a.ds": RAW, "a.ds.metadata": "gpt2|2\n7\n"}, {}),
    ],
)
def test_a_flat_file_is_cut_into_rows(folder, files, options):
    found = ids(ReadTokens(folder(files), length=3, **options))
    assert found == [TOKENS[at : at + 3].tolist() for at in (0, 3, 6)]


@pytest.mark.parametrize("name", ["", "/*.ds", "/a.ds", "/**"])
def test_datatroves_index_gives_documents(folder, name):
    files = {"a.ds": RAW, "a.ds.index": ENDS, "a.ds.metadata": "a|b|2\n7", "a.ds.loss": "1111111"}
    path = folder(files | {"all.ds.metadata": "a|2"})
    assert ids(ReadTokens(f"{path}{name}")) == [TOKENS[:2].tolist(), [], TOKENS[2:].tolist()]


def test_a_table_of_tokens_and_pythias_index_give_their_rows(folder):
    table = TOKENS[:6].reshape(2, 3)
    assert ids(ReadTokens(folder({"a.npy": npy(table)}) / "a.npy")) == table.tolist()
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 2, 1)
    index = header + struct.pack("<2i3q", 3, 3, 0, 6, 0)
    path = folder({"deep/b.bin": RAW[:12], "deep/b.idx": index})
    assert ids(ReadTokens(f"{path}/**")) == table.tolist() * 2  # the .npy too


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.bin": RAW}, {"length": 3}, "does not tell its dtype"),
        ({"a.npy": RAW}, {"dtype": "uint16"}, "does not tell its length"),
        ({"a.ds": RAW, "a.ds.index": ENDS}, {}, "no .metadata.*dtype"),
        ({"a.ds": RAW, "a.ds.index": ENDS}, {"dtype": "uint8"}, "another dtype"),
        ({"a.ds": RAW, "a.ds.index": ENDS}, {"dtype": "uint16", "length": 3}, "add Pack"),
        ({"a.bin": RAW}, {"dtype": "uint32", "length": 3}, "cut short, or of another dtype"),
        ({"a.bin": llm_c(20240520, "<u2")}, {"dtype": "uint32", "length": 3}, "tokens of uint16"),
        ({"a.bin": llm_c(20240520, "<u2", 9)}, {"length": 3}, "cut short"),
        ({"a.bin": llm_c(20240522, "<u2")}, {"dtype": "uint16", "length": 3}, "unknown kind"),
        ({"a.npy": npy(np.ones(4))}, {"length": 3}, "float64"),
        ({"a.bin": "version https://git-lfs.gh"}, {"dtype": "uint16", "length": 3}, "git lfs pull"),
        ({"a.bin": RAW * 9}, {"dtype": "uint16", "length": 60}, "the limit is 100"),
    ],
)
def test_nothing_about_tokens_is_guessed(folder, files, options, message):
    limit = mock.patch("stages.files.flat_tokens.MOST_ROW_BYTES", 100)
    with limit, pytest.raises(ValueError, match=message):
        len(ReadTokens(folder(files), **options))


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        gzip.compress(json.dumps(ROWS).encode(), mtime=0),
        LINES.replace(b"\n", b"\r"),
        gzip.compress(LINES, mtime=0).ljust(2048, b"\0"),
    ],
    ids=["array", "indented", "compressed array", "carriage returns", "padded gzip"],
)
def test_json_in_other_forms(folder, content):
    with (
        mock.patch.object(SIZES, "block_bytes", 300),
        mock.patch.object(SIZES, "json_step_bytes", 100),
        pytest.warns(UserWarning, match="c.jsonl is empty"),
    ):
        rows = ReadJson(folder({"a.json": content, "b.json": "[ ]", "c.jsonl": ""}))
        assert list(rows) == ROWS == sorted(rows | Shuffle(window=7), key=lambda row: row["id"])


def test_an_array_keeps_its_values_and_has_a_limit(folder):
    path = folder({"a.json": '[{"a": NaN, "b\\u003c": "NaN ]"}, {"a": -Infinity}]'})
    assert str(list(ReadJson(path, ["a", "b<"]))) == str(
        [{"a": float("nan"), "b<": "NaN ]"}, {"a": float("-inf"), "b<": None}]
    )
    with (
        mock.patch("stages.files.json_arrays.MOST_BYTES", 9),
        pytest.raises(ValueError, match="jq"),
    ):
        len(ReadJson(path))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
def test_a_pandas_table_is_never_one_row(folder, orient):
    with pytest.raises(ValueError, match=r"pandas|is no object"):
        len(ReadJson(folder({"a.json": pd.DataFrame(ROWS).to_json(orient=orient)})))


def test_braces_name_shards_unless_such_a_name_exists(folder):
    path = folder({"._id=1.jpg": "x"})
    for name in ("08", "09", "10", "11", "{a,b}"):
        formats.write_tar(path / f"{name}.tar", {"__meta__/n.json": b"1", f"{name}.txt": b"x"})
    assert [row["__key__"] for row in ReadTar(f"{path}/{{08..10}}.tar")] == ["08", "09", "10"]
    assert len(ReadTar(f"{path}/{{a,b}}.tar")) == 1 and len(ReadFiles(path)) == 5
    with pytest.raises(FileNotFoundError, match=r"12\.tar"):
        len(ReadTar(f"{path}/{{11..12}}.tar"))


def write_shard(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".tar":
        members = (
            {"txt": r["text"], "cls": str(r["id"]), "json": json.dumps(r), "png": "x"} for r in rows
        )
        pairs = ((f"{m['cls']}.{name}", text.encode()) for m in members for name, text in m.items())
        formats.write_tar(path, pairs)
    elif path.suffix in (".csv", ".tsv"):
        table.to_pandas().to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    else:
        path.write_text(json.dumps(rows)) if path.suffix == ".json" else formats.write_json(
            path, rows
        )


CARD = """---
configs:
- config_name: north
  default: true
  data_files: [{split: train, path: "north/a-*"}, {split: test, path: "north/b-*"}]
- config_name: south
  data_files: "south/*"
---
"""


def write_repository(path, suffix, shift=0):
    for number, name in enumerate(["north/a-0", "north/a-1", "north/b-0", "south/c"]):
        write_shard(path / f"{name}.{suffix}", ROWS[number * 9 + shift :][:9])
    (path / "README.md").write_text(CARD)
    return path


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "json", "csv", "tsv", "tar"])
def test_a_repository_gives_the_rows_of_load_dataset(tmp_path, suffix):
    path = str(write_repository(tmp_path / "tides", suffix))
    for name, split in [(None, "train"), ("north", "test"), ("south", "train")]:
        theirs = datasets.load_dataset(path, name, split=split, streaming=True)
        theirs = theirs.decode(False) if suffix == "tar" else theirs
        assert list(ReadHub(path, name, split=split)) == list(theirs)
    with pytest.raises(ValueError, match=r"'north', 'south'"):
        len(ReadHub(path, "east"))
    with pytest.raises(ValueError, match=r"no split 'dev'.*'train', 'test'"):
        len(ReadHub(path, split="dev"))


def test_a_format_that_cannot_be_streamed_is_refused(folder):
    with pytest.raises(ValueError, match=r"cannot stream text files.*FromDataset"):
        len(ReadHub(folder({"train.txt": "ebb\nflow\n"})))


HUB_JOB = """
import datasets, json, pathlib, sys
from stages import ReadHub
datasets.config.USE_PARQUET_EXPORT = False  # which would ask another host
early, pinned = ReadHub("owner/tides", columns=["id"]), ReadHub("owner/tides", revision="a" * 40)
len(early)
pathlib.Path(sys.argv[1]).touch()
print(json.dumps([[row["id"] for row in r] for r in (early, pinned, ReadHub("owner/tides"))]))
"""


@pytest.mark.frameworks
def test_a_repository_on_a_hub_is_pinned_to_one_commit(tmp_path):
    commits = {
        c * 40: write_repository(tmp_path / (c * 40), "parquet", n) for n, c in enumerate("ab")
    }

    def api(target):
        path = urllib.parse.unquote(urllib.parse.urlsplit(target).path)
        commit = next((c for c in commits if c in path), "ab"[(tmp_path / "moved").exists()] * 40)
        server.extra_headers = {"X-Repo-Commit": commit}
        if found := next((kind for kind in ("/resolve/", "/tree/") if kind in path), None):
            inner = commits[commit] / path.partition(found)[2].partition("/")[2]
            if found == "/resolve/" or not inner.is_dir():
                return str(inner.relative_to(tmp_path))
            children = inner.rglob("*") if "recursive=true" in target.lower() else inner.iterdir()
            return [
                {"type": "directory" if f.is_dir() else "file", "size": f.stat().st_size}
                | {"path": str(f.relative_to(commits[commit])), "oid": commit}
                for f in sorted(children)
            ]
        return {"id": "owner/tides", "sha": commit}

    with Server(tmp_path) as server:
        server.api, server.headers = api, {"X-Error-Code": "EntryNotFound"}
        own = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "home"),
            "NO_PROXY": "127.0.0.1",
        }
        own |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        output = python("-c", HUB_JOB, tmp_path / "moved", **own).stdout
    assert json.loads(output) == [[*range(18)], [*range(18)], [*range(1, 19)]]


def test_only_so_many_bytes_of_token_files_stay_mapped(folder):
    files = folder({f"{n}.bin": (TOKENS + n).astype("<u2").tobytes() for n in range(5)})
    rows = ReadTokens(files, dtype="uint16", length=7) | Shuffle(window="all")
    with mock.patch.object(maps, "_MOST_BYTES", 30):
        assert sorted(row["input_ids"][0] for row in rows) == list(range(60_000, 60_005))
    assert [len(content) for content in maps._open.values()] == [14, 14]


def test_a_repository_of_csv_is_typed_by_its_card_and_by_no_earlier_load(folder, tmp_path):
    with mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets"):
        path = folder({"train.csv": "zip,count\n007,1.0\n010,NA\n"})
        datasets.load_dataset(str(path))
        assert [row["zip"] for row in ReadHub(path)] == [7, 10]
        features = "[{name: zip, dtype: string}, {name: count, dtype: int64}]"
        Path(path, "README.md").write_text(f"---\ndataset_info:\n  features: {features}\n---\n")
        assert list(ReadHub(path)) == [{"zip": "007", "count": 1}, {"zip": "010", "count": None}]
