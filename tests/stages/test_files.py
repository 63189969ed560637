"""Local files as people have them."""

import datetime
import decimal
import gc
import gzip
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from pipeline import Loader
from stages import Batch, Collate, Filter, Map, ReadArrow, ReadParquet, Shuffle, SplitByNode
from tests.helpers import ROOT, python, real


def put(folder, name, *ids):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": pa.array(ids, pa.int64())}), folder / name)


def test_folders_globs_and_lists(tmp_path, monkeypatch):
    folder = tmp_path / "données [v1]"
    names = [
        "a b/part-0.snappy.parquet",
        "a b/part-1.parq",
        "c[1].pq",
        "d.parquet/000000_0",
        "é.PARQUET",
    ]
    for number, name in enumerate(names):
        put(folder, name, number)
    put(folder, "a b/empty.parquet")
    for name in (
        "_SUCCESS",
        ".part-0.crc",
        "README.md",
        "dataset_info.json",
        "_temporary/0/part.parquet",
        ".git/x",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not a shard")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    for everything in (
        folder,
        f"{folder}/",
        f"{folder}/*",
        f"{folder}/**",
        f"file://{folder}",
        "link",
        "donn*",
    ):
        assert real(ReadParquet(everything)) == [0, 1, 2, 3, 4]
    assert real(ReadParquet(f"{folder}/**/*.parquet")) == [0, 3]
    assert real(ReadParquet(f"{folder}/?*/part-[1-9].*")) == [1]
    assert real(ReadParquet([folder / names[4], folder / names[2], folder / "a b"])) == [4, 2, 0, 1]


def test_hive_keys_become_columns(tmp_path):
    table = pa.table(
        {
            "id": [0, 1, 2],
            "year": [2024, -1, None],
            "zip": ["007", "10", "10"],
            "city": ["São Paulo", "a/b=c", "x"],
        }
    )
    folder = tmp_path / "run=7" / "data"
    pq.write_to_dataset(table, folder, partition_cols=["year", "zip", "city"])
    assert sorted(ReadParquet(folder), key=lambda row: row["id"]) == table.to_pylist()
    assert real(ReadParquet(folder, ["id", "year"]) | Filter(pc.field("year") > 0)) == [0]
    assert list(ReadParquet(folder, ["run"])) == [{"run": 7}] * 3


def test_harmless_drift_is_one_schema(write):
    strict = pa.schema(
        [pa.field("n", pa.int32(), False), ("s", pa.string()), ("l", pa.list_(pa.int32()))]
    )
    tables = [
        pa.table({"n": [0], "s": ["a"], "l": [[1]]}, strict),
        {
            "l": pa.array([[2**40]], pa.large_list(pa.int64())),
            "s": pa.array(["b"], pa.large_string()),
            "n": [2**40],
        },
        {"n": [None], "s": pa.array(["c"], pa.string_view()), "l": [[]]},
        {"n": [3], "s": pa.array(["d"]).dictionary_encode(), "l": [None]},
        {"n": [4], "s": [None], "l": [[None]]},
        {"unrelated": pa.array([], pa.bool_())},
    ]
    rows = ReadParquet(write.tables(*tables))
    assert rows.meta.schema == pa.schema(
        {"n": pa.int64(), "s": pa.large_string(), "l": pa.large_list(pa.int64())}
    )
    assert sorted(rows | Shuffle(), key=lambda row: row.index) == [
        row for t in tables for row in pa.table(t).to_pylist()
    ]


def test_row_labels_that_pandas_stored_in_some_files_are_left_out(tmp_path):
    frame = pa.table({"id": range(6)}).to_pandas()
    frame.iloc[:2].to_parquet(tmp_path / "0.parquet")
    frame.iloc[[2, 3, 5]].to_parquet(tmp_path / "1.parquet")
    assert list(ReadParquet(tmp_path / "*.parquet")) == [{"id": n} for n in (0, 1, 2, 3, 5)]
    assert real(ReadParquet(tmp_path / "1.parquet"), "__index_level_0__") == [2, 3, 5]


def test_an_expression_filters_string_views(tmp_path):
    table = pa.table({"text": pa.array(["a", "long enough to be apart", None], pa.string_view())})
    with pa.ipc.new_file(tmp_path / "views.arrow", table.schema) as writer:
        writer.write_table(table)
    kept = ReadArrow(tmp_path / "views.arrow") | Filter(pc.utf8_length(pc.field("text")) > 1)
    assert list(kept) == [{"text": "long enough to be apart"}]


def test_categories_of_many_files_outgrow_their_index_type(write):
    kind = pa.dictionary(pa.int8(), pa.string())
    folder = write.tables(
        *({"c": pa.array([f"{n}-{k}" for k in range(100)], kind)} for n in range(3))
    )
    assert len(set(real(ReadParquet(folder) | Shuffle(), "c"))) == 300


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": ["1"], "id": [1]}, r"'x' is int64 in .*001.parquet but string in .*002.parquet"),
        ({"x": [[1]], "id": [1]}, r"'x' is int64 in .*001.parquet but list.* in .*002.parquet"),
    ],
)
def test_a_real_conflict_names_both_files(write, other, message):
    folder = write.tables({"x": [None], "id": [0]}, {"x": [1], "id": [0]}, other)
    with pytest.raises(ValueError, match=message):
        len(ReadParquet(folder))
    assert real(ReadParquet(folder, ["id"])) == [0, 0, 1]


def every_type():
    text = ["a string too long to be inlined", None, "", "é"]
    return {
        "null": pa.nulls(4),
        "bool": pa.array([True, None, False, True]),
        "half": pa.array(np.arange(4, dtype=np.float16)),
        "uint64": pa.array([2**64 - 1, 0, None, 1], pa.uint64()),
        "decimal": pa.array(
            [decimal.Decimal("1.50"), None, decimal.Decimal("-2.25"), decimal.Decimal(0)]
        ),
        "moment": pa.array([0, 1, None, 10**9], pa.timestamp("us", "Europe/Paris")),
        "date": pa.array([datetime.date(2020, 1, n) for n in range(1, 5)]),
        "view": pa.array(text, pa.string_view()),
        "bytes view": pa.array(text, pa.binary_view()),
        "fixed bytes": pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)),
        "category": pa.array(text).dictionary_encode(),
        "a.b": pa.array([[1, 2], [], [3], [4]], pa.large_list(pa.uint16())),
        "a": pa.array(
            [{"b": 1, "c": [t]} for t in text],
            pa.struct({"b": pa.int8(), "c": pa.list_(pa.string_view())}),
        ),
        "nested": pa.array([[[1], None], None, [], [[None]]]),
        "vector": pa.array([[1.0, 2.0]] * 4, pa.list_(pa.float32(), 2)),
        "map": pa.array([[("k", 1)], None, [], [("l", None)]], pa.map_(pa.string(), pa.int32())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16).reshape(4, 2, 2)),
        "uuid": pa.array([bytes([n]) * 16 for n in range(4)], pa.uuid()),
        "ipc: list view": pa.array([[1], None, [], [2, 3]], pa.list_view(pa.int8())),
        "ipc: runs": pc.run_end_encode(pa.array([1, 1, None, 2])),
        "ipc: union": pa.UnionArray.from_sparse(
            pa.array([0, 1, 0, 1], pa.int8()), [pa.array(range(4)), pa.array(text)]
        ),
    }


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_every_type_passes_through_a_shuffle(tmp_path, kind):
    columns = {
        name: c for name, c in every_type().items() if kind != "parquet" or "ipc" not in name
    }
    table, path = pa.concat_tables([pa.table(columns)] * 3), tmp_path / "all"
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=4)
        table = pq.read_table(path)
    else:
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with getattr(pa.ipc, f"new_{kind}")(path, table.schema, options=options) as writer:
            writer.write_table(table)
    read, pieces = ReadParquet if kind == "parquet" else ReadArrow, []
    recipe = read(path) | Shuffle(window=5) | Map(pieces.append, batched=True, format="arrow")
    order = real(recipe | Batch(5, "pad"), "@index")
    assert sorted(order) == list(range(12)) != order
    assert pa.concat_tables(pieces).schema.types == table.schema.types
    assert pa.concat_tables(pieces).to_pylist() == [table.to_pylist()[row] for row in order]
    assert list(read(path, ["a.b"])) == table.select(["a.b"]).to_pylist()


@pytest.mark.slow
def test_a_window_may_hold_more_than_2_gib_of_strings(tmp_path):
    with pq.ParquetWriter(
        tmp_path / "big.parquet", pa.schema({"text": pa.string()}), compression="zstd"
    ) as writer:
        for group in range(9):
            writer.write_table(
                pa.table({"text": [f"{group * 250 + n:<1000000}" for n in range(250)]})
            )
    numbered = Map(
        lambda rows: {"n": pc.utf8_rtrim(pc.utf8_slice_codeunits(rows["text"], 0, 4), " ")},
        True,
        "arrow",
        "text",
    )
    rows = list(ReadParquet(tmp_path / "big.parquet") | Shuffle(window=2250) | numbered)
    assert [int(row["n"]) for row in rows] == [row.index for row in rows]
    assert len(rows) == 2250


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (gzip.compress(b"rows", mtime=0), "gzip"),
        (b"", "empty"),
        (b"\x00\x01", "another format"),
        (None, "cut short"),
    ],
)
@pytest.mark.parametrize("read", [ReadParquet, ReadArrow])
def test_a_bad_file_is_named_with_its_cause_or_skipped(write, read, content, cause):
    folder = write(3, 3)
    for path in folder.iterdir() if read is ReadArrow else ():
        table = pq.read_table(path)
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    bad = folder / "000.parquet"
    bad.write_bytes(bad.read_bytes()[:-20] if content is None else content)
    with pytest.raises(ValueError, match=f"000.parquet cannot be read as .*{cause}.*on_bad_file"):
        len(read(folder))
    skipping = read(folder, on_bad_file="skip")
    with pytest.warns(UserWarning, match="000.parquet.*skipped"):
        assert real(skipping) == [3, 4, 5]
    assert f"skipped: {bad}" in skipping.explain()


def test_a_damaged_page_names_the_file_and_row_group(write):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write.tables({"id": range(3000)}, group=1000, **options) / "000.parquet"
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(1).column(0).data_page_offset + 500] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"000.parquet is damaged in row group 1.*CRC"):
        list(ReadParquet(path))


@pytest.mark.parametrize("ids", [(), (7, 8, 9), (1,) * 99])
def test_a_file_that_changes_during_a_run_is_an_error(write, ids):
    folder = write(3, 3)
    recipe = ReadParquet(folder)
    assert len(recipe) == 6
    put(folder, "001.parquet", *ids)
    with pytest.raises(RuntimeError, match=r"001.parquet has changed"):
        list(recipe)


def resources():
    process = psutil.Process()
    files = [file.path for file in process.open_files() if ".parquet" in file.path]
    workers = [child for child in process.children(True) if "pt_data_worker" in child.name()]
    threads = [thread.name for thread in threading.enumerate()]  # the tokenizer's keep its words
    return (
        [name for name in threads if "evenfeed" in name and "tokenizer" not in name],
        files,
        workers,
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["break", "error"])
def test_nothing_is_left_behind(write, workers, ending):
    gc.collect()
    folder = write.tables(*({"id": np.arange(100_000)} for _ in range(4)))
    recipe = ReadParquet(folder) | Shuffle(window=1000) | Batch(50) | Collate()
    try:
        for step, _ in enumerate(Loader(recipe, workers)):
            if step == 0:
                assert any(resources())
            if step == 5 and ending == "break":
                break
            if step == 5:
                os.utime(folder / "001.parquet", (0, 0))
    except RuntimeError as error:
        assert ending == "error" and "has changed" in str(error)
    assert step < 7999
    assert resources() == ([], [], [])


def test_open_files_are_bounded(write):
    recipe = (
        ReadParquet(write(*[20] * 300, group=7))
        | Shuffle(window=900)
        | SplitByNode(1, 3, "sample")
        | Batch(40)
    )
    assert max(len(resources()[1]) for _ in recipe) <= 2 * 16 + 2


def test_ctrl_c_ends_the_process(write):
    recipe = f"ReadParquet({str(write(9999))!r}) | Shuffle() | Repeat() | Batch(999)"
    code = f"""
import signal
from stages import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
for _ in {recipe}: print(flush=True)
"""
    process = subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")


def test_a_process_ends_quietly_in_the_middle_of_a_pass(write):
    job = f"""
import sys
from pipeline import Loader
from stages import Batch, Map, ReadParquet, Shuffle
recipe = ReadParquet({str(write(9000, 9000, group=100))!r}) | Shuffle(window=500) | Batch(2)
unfinished = [iter(recipe), iter(Loader(recipe)), iter(Loader(recipe | Map(lambda row: row), 1))]
print([len(next(batches)["id"]) for batches in unfinished])
sys.kept = list(sys.modules.values())  # which then have their names set to None, one by one
sys.modules["os"].kept = unfinished
"""
    result = python("-c", job)
    assert result.stdout == "[2, 2, 2]\n"
    assert not result.stderr, result.stderr
