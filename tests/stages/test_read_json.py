import collections
import gzip
import json
import math

import pyarrow as pa
import pytest

from pipeline import Loader
from pipeline.util.sizes import SIZES
from stages import Batch, ReadJson, Shuffle
from stages.files import json_arrays, json_lines
from tests.formats import write_json
from tests.helpers import real

ROWS = [
    {"id": 0, "text": "caf\xe9 \u2028 \U0001f600", "value": 1, "deep": {"a": [1, 2.5]}},
    {"id": 1, "text": "2024-01-02", "value": "007", "deep": {"b": None}},
    {"id": 2, "text": "", "value": 2**70, "deep": [{"c": True}, {}]},
    {"id": 3, "value": 1.0, "late": True},
]
EXPECTED = [dict.fromkeys(["id", "text", "value", "deep", "late"]) | row for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in ROWS]
CLEAN = b"".join(LINES)


@pytest.fixture
def folder(write, monkeypatch):
    monkeypatch.setattr(SIZES, "block_bytes", 128)
    monkeypatch.setattr(SIZES, "json_step_bytes", 20)
    return write.tables()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN),
        ("a.json", b"\xef\xbb\xbf" + CLEAN),
        ("a.jsonl", b"".join(b"\xef\xbb\xbf" + line for line in LINES)),
        ("a.ndjson", CLEAN.replace(b"\n", b"\r\n")),
        ("a.jsonl", b"\n \t\r\n  ".join([b"", *LINES, b""])),
        ("a.jsonl", CLEAN[:-1]),
        ("a.json.gz", b"".join(gzip.compress(line, mtime=0) for line in LINES)),
        ("a.jsonl.zst", b"".join(pa.compress(line, "zstd", asbytes=True) for line in LINES)),
        ("misnamed.jsonl", gzip.compress(CLEAN, mtime=0)),
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it_gives_the_rows_as_written(folder, name, content):
    (folder / name).write_bytes(content)
    (folder / "dataset_infos.json").write_text("{}")
    assert repr([dict(row) for row in ReadJson(folder)]) == repr(EXPECTED)
    assert list(ReadJson(folder, ["late"])) == [{"late": row["late"]} for row in EXPECTED]
    shuffled = sorted(ReadJson(folder) | Shuffle(window="all"), key=lambda row: row.index)
    assert shuffled == EXPECTED


def test_keys_are_those_of_all_files(folder):
    write_json(folder / "a.jsonl", [{"a": math.inf}])
    write_json(folder / "b.jsonl", [{"a": None, "b": "x"}])
    assert list(ReadJson(folder)) == [{"a": math.inf, "b": None}, {"a": None, "b": "x"}]
    with pytest.raises(ValueError, match=r"a\.jsonl has none of the columns"):
        len(ReadJson(folder, "b"))
    with pytest.raises(ValueError, match="no column 'c'"):
        len(ReadJson(folder, ["a", "c"]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 4', "not one whole JSON object"),
        (b'{"id": 4}{"id": 5}', "Extra data"),
        (b"[4]", "no object"),
        (b"null", "no object"),
        (b'{"id": "caf\xe9"}', "not UTF-8"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("columns", [None, "id"])
def test_a_broken_line_is_named(folder, line, cause, pack, columns):
    (folder / "a.jsonl").write_bytes(pack(CLEAN + b"\n" + line + b"\n" + CLEAN))
    for window in (1, "all"):
        with pytest.raises(ValueError, match=f"a.jsonl is broken in line 6: .*{cause}"):
            list(ReadJson(folder, columns) | Shuffle(window=window))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ROWS, indent=2).encode()[:-9], "not one whole JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "line 1: it is not one whole JSON object"),
        (gzip.compress(CLEAN * 50, mtime=0)[:-30], "cut short"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (LINES[0] + b'{"text": "' + b"a" * 2000, "line 2: it is longer than"),
        (b'{"id":{"0":1,"7":2},"text":{"0":"a","7":"b"}}', "whole pandas table .* lines=True"),
        (b"[[1, 2]]", "item 0 is no object"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause_or_skipped(folder, monkeypatch, content, cause):
    monkeypatch.setattr(json_lines, "_MOST_LINE_BYTES", 1000)
    (folder / "a.json").write_bytes(content)
    (folder / "b.json").write_bytes(CLEAN)
    with pytest.raises(ValueError, match=f"a.json.*{cause}"):
        len(ReadJson(folder, "id"))
    with pytest.warns(UserWarning, match="skipped"):
        assert real(ReadJson(folder, on_bad_file="skip")) == [0, 1, 2, 3]


@pytest.mark.parametrize(("files", "passes"), [(1, 4), (3, 2), (4, 1), (40, 1)])
def test_a_shuffle_or_a_resume_passes_over_a_compressed_file_once(
    folder, monkeypatch, files, passes
):
    """Fewer files than lanes are read from several places, or sorted rows would not be mixed."""
    for n in range(files):
        write_json(folder / f"{n:02}.jsonl.gz", [{"id": n * 100 + k} for k in range(30 + n)])
    recipe, opened = ReadJson(folder) | Shuffle(window=8) | Batch(4), collections.Counter()
    steps, original = len(recipe), json_arrays.opened
    monkeypatch.setattr(json_arrays, "opened", lambda file: opened.update([file]) or original(file))
    rows = real(recipe)
    assert sorted(rows) == real(ReadJson(folder)) != rows
    assert len({n // 100 for n in rows[:16]}) >= min(files, 12)
    for start in (0, steps // 2):
        opened.clear()
        loader = Loader(recipe)
        loader.seek(start)
        assert real(loader) == rows[4 * start :] and max(opened.values()) == passes


def test_a_file_is_indexed_once(folder, monkeypatch):
    write_json(folder / "a.jsonl", ROWS)
    assert len(ReadJson(folder)) == 4
    monkeypatch.delattr(json_arrays, "opened")
    assert list(ReadJson(folder)) == EXPECTED


@pytest.mark.parametrize(
    "values",
    [
        ["2020-01-01", "a\x00b", None, "\U0001f600"],
        ["a", "\ud800", "b"],
        ["a", 1, True],
        [1, 2.0, 3],
        [1, True, "2"],
        [1, 2**63, -(2**80)],
        [True, 0, None],
        [{"a": 1}, {"a": float("inf")}, [0.1, 1e-320]],
    ],
    ids=ascii,
)
def test_no_parser_changes_a_value(tmp_path, values):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    assert ascii([row["x"] for row in ReadJson(path)]) == ascii(values)


def test_carriage_returns_among_line_feeds_are_named(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'{"x": 1}\r{"x": 2}\n')
    with pytest.raises(ValueError, match="line 1: lines end in a carriage return alone"):
        len(ReadJson(tmp_path / "rows.jsonl"))


def test_with_columns_a_cut_file_is_found_and_a_stray_is_refused(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    (folder / "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    (folder / "b.jsonl").write_text('{"id": 3}\n{"id": 4}\n{"id":')
    with pytest.warns(UserWarning, match=r"b\.jsonl is broken in line 3"):
        assert len(ReadJson(folder, "id", on_bad_file="skip")) == 2
    (folder / "b.jsonl").write_text('{"rows": 2}')
    for columns in ("id", None):
        with pytest.raises(ValueError, match=r"b\.jsonl has no.* If it is no shard"):
            len(ReadJson(folder, columns))


def test_a_cut_line_is_found_before_any_number_of_blank_ones(folder):
    (folder / "a.jsonl").write_bytes(CLEAN + b'{"id":' + b"\n" * 300)
    with pytest.raises(ValueError, match="broken in line 5"):
        len(ReadJson(folder, "id"))


def test_the_blocks_that_an_order_depends_on_stay_where_they_are(tmp_path):
    lengths = [3 * 2**20 if n == 5000 else n * 37 % 1000 for n in range(22_000)]
    write_json(path := tmp_path / "a.jsonl", [{"text": "x" * length} for length in lengths])
    assert ReadJson(path, "text").sizes() == [5001, 8186, 8188, 625]
    assert [len(row["text"]) for row in ReadJson(path, "text")] == lengths


@pytest.mark.parametrize("row", [{"a": {"0": 1}, "b": 2}, {"a": {"x": 1}}, {"a": {}}, {"a": 1}])
def test_a_single_row_is_not_taken_for_a_table(tmp_path, row):
    assert list(ReadJson(write_json(tmp_path / "a.json", [row]), list(row))) == [row]


@pytest.mark.parametrize("key", [rb'"\u00e9/b"', rb'"\u00e9\/b"', '"\xe9/b"'.encode()])
def test_a_late_column_is_found_however_it_is_spelt(tmp_path, key):
    (tmp_path / "a.jsonl").write_bytes(b'{"id": 0}\n{%s: 1}' % key)
    assert [row["\xe9/b"] for row in ReadJson(tmp_path / "a.jsonl", "\xe9/b")] == [None, 1]
