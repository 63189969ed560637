"""What holds for all readers: how they find their files, and what their keys cover."""

import dataclasses
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import stages
from stages import (
    Cache,
    FlatMap,
    Map,
    ReadArrow,
    ReadCsv,
    ReadFiles,
    ReadHub,
    ReadJson,
    ReadParquet,
    ReadTar,
    ReadText,
    ReadTokens,
    SplitByNode,
    Zip,
)
from tests import formats
from tests.helpers import plains, real


def write_arrow(path):
    with pa.ipc.new_file(path, pa.schema({"x": pa.int64()})) as writer:
        writer.write_table(pa.table({"x": [1]}))


ONE_ROW = {
    ReadParquet: ("parquet", lambda path: pq.write_table(pa.table({"x": [1]}), path)),
    ReadArrow: ("arrow", write_arrow),
    ReadJson: ("jsonl", lambda path: formats.write_json(path, [{"x": 1}])),
    ReadCsv: ("csv", lambda path: path.write_text("x\n1\n")),
    ReadText: ("txt", lambda path: path.write_text("x\n")),
    ReadTar: ("tar", lambda path: formats.write_tar(path, {"a.txt": b"x"})),
    ReadTokens: ("bin", lambda path: formats.write_tokens(path, [[1, 2]])),
}


def shards(folder, reader, *names):
    extension, write = ONE_ROW[reader]
    for name in names:
        (path := folder / f"{name}.{extension}").parent.mkdir(parents=True, exist_ok=True)
        write(path)
    return folder


@pytest.mark.parametrize("reader", ONE_ROW)
def test_a_folder_or_a_pattern_is_all_that_lies_below_it(tmp_path, reader):
    folder = shards(tmp_path / "all", reader, "web", "web/a", "web/deep/b", "web/.c", "web/_d/e")
    assert [len(reader(f"{folder}{end}")) for end in ("", "/*", "/**", "/web")] == [3, 3, 3, 2]


@pytest.mark.parametrize("reader", ONE_ROW)
@pytest.mark.parametrize(
    "names", [("train-0", "train-1", "test-0"), ("train/a", "train/b", "test/a")]
)
def test_several_splits_are_refused_with_a_pattern_for_each(tmp_path, reader, names):
    folder = shards(tmp_path / "all", reader, *names)
    with pytest.raises(ValueError, match="would be read as one") as caught:
        len(reader(folder))
    patterns = dict(re.findall(r"'(\w+)': '(.*?)'", str(caught.value)))
    patterns = {split: f"{folder}/{pattern}" for split, pattern in patterns.items()}
    assert {split: len(reader(each)) for split, each in patterns.items()} == {"train": 2, "test": 1}
    assert len(reader(list(patterns.values()))) == 3


def test_an_unfinished_folder_is_refused_however_it_is_reached(write, tmp_path):
    (ReadParquet(write(5, 5, 5)) | SplitByNode(0, 3)).write(folder := tmp_path / "out/rows")
    for paths in (folder, folder.parent, folder / "*.parquet", sorted(folder.glob("*.parquet"))):
        with pytest.raises(ValueError, match="parts are missing"):
            len(ReadParquet(paths))


def test_files_may_lack_a_column_or_have_floats_for_integers(write):
    folder = write.tables({"id": [0], "x": [1]}, {"id": [1], "x": [0.5]}, {"id": [2]})
    assert repr(real(ReadParquet(folder), "x")) == "[1.0, 0.5, None]"
    with pytest.raises(ValueError, match="9007199254740993"):
        list(ReadParquet(write.tables({"x": [2**53 + 1]}, {"x": [0.5]})))
    with pytest.raises(ValueError, match=r"002.parquet has no column in common"):
        len(ReadParquet(write.tables({"id": [0]}, {"id": [1]}, {"rows": [2]})))


def test_sparks_times_keep_their_year(tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"at": times}), tmp_path / "a.parquet", **options)
    assert real(ReadParquet(tmp_path / "a.parquet"), "at") == times


def test_zip_refuses_rows_that_a_flat_map_has_moved(write, tmp_path):
    rows = ReadParquet(write(4), ["id"])
    moved = rows | FlatMap(lambda row: [{"x": row["id"]}] * (row["id"] % 2 * 2))
    moved.write(tmp_path / "out", ["x"])
    with pytest.raises(ValueError, match="do not line up"):
        len(Zip(rows, ReadParquet(tmp_path / "out")))


def test_write_changes_no_value_in_silence(write, tmp_path):
    mixed = Map(lambda row: {"x": [b"a", "b"][row["id"]]})
    with pytest.raises(TypeError, match="would turn 'b' into b'b'"):
        (ReadParquet(write(2)) | mixed).write(tmp_path / "out")


def test_an_appended_file_with_a_new_key_leaves_the_finished_parts_alone(tmp_path):
    (folder := tmp_path / "in").mkdir()
    formats.write_json(folder / "a.jsonl", [{"id": 0}])
    ReadJson(folder).write(out := tmp_path / "out")
    before = {path: path.stat().st_ino for path in out.glob("*.parquet")}
    formats.write_json(folder / "b.jsonl", [{"id": 1, "new": "x"}])
    assert ReadJson(folder).write(out) == (1, 1)
    assert {path: path.stat().st_ino for path in before} == before
    assert list(ReadParquet(out)) == [{"id": 0, "new": None}, {"id": 1, "new": "x"}]


# For each option, some files and two values of it under which they have other rows.
TABLE = "a,b\n1,'x;é'\n,\n3,\"p\\\\q\"\n"
CHANGES = {
    (ReadCsv, "delimiter"): ("a;b,c\nx;y,z\n", ",", ";"),
    (ReadCsv, "skip_rows"): ("a,b\na,b\nx,y\n", 0, 1),
    (ReadCsv, "names"): ("x,y\n", ["a", "b"], ["b", "a"]),
    (ReadCsv, "types"): ("a,b\n1,2\n", {"a": str}, {"b": str}),
    (ReadCsv, "quote"): (TABLE, "'", '"'),
    (ReadCsv, "escape"): (TABLE, None, "\\"),
    (ReadCsv, "encoding"): (TABLE, "cp1252", "cp437"),
    (ReadCsv, "empty_rows"): (TABLE, "keep", "skip"),
    (ReadText, "column"): (TABLE, "a", "b"),
    (ReadText, "encoding"): (TABLE, "cp1252", "cp437"),
    (ReadTokens, "dtype"): (
        np.arange(1, 5, dtype="<i1").tobytes() + b"\xff" * 4,
        "uint16",
        "int16",
    ),
    (ReadTokens, "length"): (np.arange(12, dtype="<u2").tobytes(), 2, 3),
    (ReadParquet, "table_version"): (None, 0, 1),
}
FIXED = {ReadTokens: {"dtype": "uint16", "length": 2}}
# These choose files or columns, whose own identities are in the keys, or say how to reach them.
CHOOSING = {
    "paths",
    "path",
    "name",
    "split",
    "revision",
    "columns",
    "on_bad_file",
    "storage_options",
    "lazy",
}


def test_every_option_of_every_reader_is_listed():
    readers = [getattr(stages, name) for name in stages.__all__ if name.startswith("Read")]
    assert set(readers) == {*ONE_ROW, ReadFiles, ReadHub}
    options = {(reader, field.name) for reader in readers for field in dataclasses.fields(reader)}
    assert {each for each in options if each[1] not in CHOOSING} == CHANGES.keys()


@pytest.mark.parametrize(("reader", "option"), CHANGES)
def test_a_cache_follows_each_option(tmp_path, reader, option):
    content, *values = CHANGES[reader, option]
    path = tmp_path / f"a.{ONE_ROW[reader][0]}"
    if content is None:
        for x in (1, 2):
            write_deltalake(path, pa.table({"x": [x]}), mode="overwrite")
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    sources = [reader(path, **FIXED.get(reader, {}) | {option: value}) for value in values]
    direct = [plains(source) for source in sources]
    assert direct[0] != direct[1]
    assert [plains(source | Cache(tmp_path / "kept")) for source in sources] == direct
