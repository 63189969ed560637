"""Tars, folders and token files, and what all the readers have in common."""

import bz2
import collections
import gzip
import lzma
import shutil
import tarfile
import tempfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from pipeline import Loader
from pipeline.util.sizes import SIZES
from stages import (
    Pack,
    ReadArrow,
    ReadFiles,
    ReadJson,
    ReadParquet,
    ReadTar,
    ReadTokens,
    Shuffle,
    SplitByNode,
)
from stages.files import read_tar, tar_samples, token_file
from tests.formats import write_json, write_tar, write_tokens
from tests.helpers import plains
from tests.storage.server import Server

DOCUMENTS = [list(range(n * 10, n * 10 + n % 8)) for n in range(25)]
WRITERS = {
    ReadJson: lambda folder: write_json(folder / "a.jsonl", [{"ids": d} for d in DOCUMENTS]),
    ReadTar: lambda folder: write_tar(folder / "a.tar", {f"{n}.cls": b"%d" % n for n in range(25)}),
    ReadFiles: lambda folder: [
        (folder / f"{n}.png").write_bytes(b"\x89PNG%d" % n) for n in range(25)
    ],
    ReadTokens: lambda folder: write_tokens(folder / "a", DOCUMENTS),
}


@pytest.fixture
def folder(write, monkeypatch):
    monkeypatch.setattr(SIZES, "block_bytes", 5000)
    monkeypatch.setattr(tar_samples, "_UNPACKED_BYTES", 5000)
    monkeypatch.setattr(SIZES, "block_bytes", 50)
    return write.tables()


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tar_gives_what_webdataset_gives(folder, name):
    keys = ["plain", "v1.2/dotted", "caf\xe9/" + "long" * 40, *map(str, range(20))]
    with webdataset.TarWriter(str(folder / name)) as writer:
        for n, key in enumerate(keys):
            rare = {"seg.PNG": b"", "json": {"n": n}} if n % 7 == 5 else {}
            writer.write({"__key__": key, "jpg": bytes([n]) * 511 * n, "cls": n, **rare})
    columns = ["__key__", "cls", "jpg", "json", "seg.png"]
    samples = webdataset.WebDataset(str(folder / name), shardshuffle=False)
    expected = [{column: sample.get(column) for column in columns} for sample in samples]
    assert list(ReadTar(folder)) == expected and len(expected) == 23
    assert list(ReadTar(folder, "cls")) == [{"cls": row["cls"]} for row in expected]
    assert sorted(ReadTar(folder) | Shuffle(window="all"), key=lambda row: row.index) == expected


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_tars_as_people_make_them(folder, style):
    key = "folder" * 20 + "/a"
    members = {"README": b"", f"{key}.txt": b"a", "folder/._a.txt": b"", f"{key}.cls": b"1"}
    first = write_tar(folder / "0.tar", members, format=style).read_bytes()
    (folder / "0.tar").write_bytes(
        first + write_tar(folder / "0.tar", {"b.txt": b"b"}).read_bytes()
    )
    pq.write_table(pa.table({"url": ["x"]}), folder / "0.parquet")
    assert list(ReadTar(folder)) == [
        {"__key__": key, "txt": b"a", "cls": b"1"},
        {"__key__": "b", "txt": b"b", "cls": None},
    ]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_that_is_cut_anywhere_or_damaged_is_a_bad_file(folder, pack):
    whole = write_tar(folder / "a.tar", {f"{n}.txt": b"x" * 600 for n in range(3)}).read_bytes()
    cuts = [whole[:end] for end in (400, 512, 800, 1536, 1700, 3 * 1536)]
    for content in [*cuts, whole[:1540] + b"!" + whole[1541:]]:
        (folder / "a.tar").write_bytes(pack(content))
        with pytest.raises(ValueError, match=r"a\.tar .*cut short or damaged.*on_bad_file"):
            len(ReadTar(folder))


@pytest.mark.parametrize("size", ["-1024", "many"])
def test_a_size_that_is_no_count_is_damage(folder, size):
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
        member = tarfile.TarInfo("b.txt")
        member.pax_headers = {"size": size}
        archive.addfile(member)
    with pytest.raises(ValueError, match=f"a.tar .*damaged.*{size}"):
        len(ReadTar(folder))


def test_a_header_of_high_bytes_adds_up(folder):
    key, member = "\uffff" * 51 + "/" + "\uffff" * 32, tarfile.TarInfo()
    member.name, member.linkname = f"{key}.txt", "\uffff" * 33
    with tarfile.open(folder / "a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(member)
    assert sum((folder / "a.tar").read_bytes()) > 2**16
    assert list(ReadTar(folder)) == [{"__key__": key, "txt": b""}]


def test_a_size_in_binary_is_read(folder):
    content = bytearray(write_tar(folder / "a.tar", {"a.txt": b"abc"}).read_bytes())
    content[124:136], content[148:156] = b"\x80" + (3).to_bytes(11), b" " * 8
    content[148:155] = b"%06o\0" % sum(content[:512])
    (folder / "a.tar").write_bytes(content)
    with tarfile.open(folder / "a.tar") as archive:
        assert [row["txt"] for row in ReadTar(folder)] == [archive.extractfile("a.txt").read()]


@pytest.mark.parametrize("reader", [ReadJson, ReadTar])
def test_a_compressed_file_is_unpacked_a_little_at_a_time(tmp_path, reader):
    texts = [f"{n:05}" * 20_000 for n in range(60)]
    if reader is ReadJson:
        path = write_json(tmp_path / "a.jsonl.gz", [{"txt": text} for text in texts])
    else:
        texts = [text.encode() for text in texts]
        path = write_tar(tmp_path / "a.tar.gz", {f"{n}.txt": text for n, text in enumerate(texts)})
    pieces = [piece["txt"] for piece in reader(path).read(0, ["txt"])]
    assert max(piece.nbytes for piece in pieces) < 1.2 * 2**20
    assert pa.chunked_array(pieces).to_pylist() == texts


def test_a_compressed_tar_holds_no_member_that_is_left_out(tmp_path):
    members = {"a.txt": b"a", **{f"blob{n}": bytes(2**18) for n in range(80)}, "b.txt": b"b"}
    len(source := ReadTar(write_tar(tmp_path / "a.tar.gz", members)))
    tracemalloc.start()
    try:
        pieces, (_, peak) = list(source.read(0, ["txt"])), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [value.as_py() for piece in pieces for value in piece["txt"]] == [b"a", b"b"]
    assert peak < 2**22


@pytest.mark.parametrize(
    "fields",
    [
        {"type": tarfile.SYMTYPE},
        {"type": tarfile.LNKTYPE},
        {"type": tarfile.GNUTYPE_SPARSE},
        {"pax_headers": {"GNU.sparse.size": "9"}},
        {"name": "GNUSparseFile.1/a.txt", "pax_headers": {"GNU.sparse.name": "a.txt"}},
    ],
)
def test_a_member_whose_content_is_not_all_there_is_refused(folder, fields):
    member = tarfile.TarInfo("a.txt")
    for name, value in fields.items():
        setattr(member, name, value)
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.addfile(member)
    with pytest.raises(ValueError, match=r"has a\.txt as a link or a sparse file"):
        len(ReadTar(folder))


@pytest.mark.parametrize("read", [ReadJson, ReadTar])
def test_a_compression_is_read_or_named(folder, read):
    path = WRITERS[read](folder)
    content, expected = path.read_bytes(), list(read(folder))
    zstd, bzip2 = pa.compress(content, "zstd", asbytes=True), bz2.compress(content)
    for packed in (zstd, b"P*M\x18\4\0\0\0size" + zstd, bzip2):
        path.write_bytes(packed)
        assert list(read(folder)) == expected
    # One last block of raw bytes, in a frame whose window is 2**31.
    long = zstd[:4] + b"\0\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content
    for packed, cause in ((long, "zstd --long"), (lzma.compress(content), "xz; unpack")):
        path.write_bytes(packed)
        with pytest.raises(ValueError, match=f"compressed with {cause}"):
            len(read(folder))


def test_a_key_that_begins_as_bzip2_does_is_a_key(folder):
    assert list(ReadTar(write_tar(folder / "a.tar", {"BZh9.txt": b""}))) == [
        {"__key__": "BZh9", "txt": b""}
    ]


@pytest.mark.parametrize("start", [0, 45])
def test_a_shuffle_or_a_resume_passes_over_a_compressed_tar_once(folder, monkeypatch, start):
    for n in range(4):
        write_tar(folder / f"{n}.tar.gz", {f"{n}-{k}.txt": b"%d" % k for k in range(30)})
    recipe, opened = ReadTar(folder) | Shuffle(window=8), collections.Counter()
    rows, original = plains(recipe), read_tar.opened
    monkeypatch.setattr(read_tar, "opened", lambda file: opened.update([file]) or original(file))
    (loader := Loader(recipe)).seek(start)
    assert plains(loader) == rows[start:] and list(opened.values()) == [1] * 4


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_no_member_is_written_to_disk(folder, tmp_path, monkeypatch, name):
    path = write_tar(folder / name, {"../a.txt": b"a member"})
    (scratch := tmp_path / "scratch" / "inner").mkdir(parents=True)
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("EVENFEED_CACHE", str(scratch))
    for row in ReadTar(path) | Shuffle():
        files = [each for each in tmp_path.rglob("*") if each.is_file() and each != path]
        assert files and not any(row["txt"] in each.read_bytes() for each in files)
    assert row == {"__key__": "../a", "txt": b"a member"}


def test_samples_that_share_a_key_stay_apart_in_any_order(folder):
    rows = ReadTar(write_tar(folder / "a.tar", [(f"{n % 2}.txt", b"%d" % n) for n in range(40)]))
    assert sorted(int(row["txt"]) for row in rows | Shuffle(window="all")) == list(range(40))


def test_many_samples_in_a_block(tmp_path):
    members = {f"{n}.{'ab'[n % 3 > 0]}": bytes([n]) * (n * 7 % 40) for n in range(99)}
    rows = list(ReadTar(write_tar(tmp_path / "a.tar", members)))
    assert {f"{r['__key__']}.{e}": r[e] for r in rows for e in "ab" if r[e] is not None} == members


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.x", "b.x", "a.y"], "members of a lie apart"),
        (["a.x", "a.X"], "two members of one name"),
    ],
)
def test_a_tar_whose_samples_would_be_wrong_is_refused(folder, names, cause):
    with pytest.raises(ValueError, match=cause):
        len(ReadTar(write_tar(folder / "a.tar", [(name, b"") for name in names])))


def test_each_file_is_a_row(folder):
    files = {"cats/_DSC1.jpg": b"1", "cats/a.json": b"", "dogs/small/b.txt": b"22", "top.png": b"3"}
    for path, content in {**files, "cats/.DS_Store": b"", ".git/x": b"", "Thumbs.db": b""}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    parents = ["cats", "cats", "small", folder.name]
    rows = zip(files, parents, files.values(), strict=True)
    assert [tuple(row.values()) for row in ReadFiles(folder)] == list(rows)
    assert [row["path"] for row in ReadFiles(folder / "*/*.jpg")] == ["cats/_DSC1.jpg"]
    assert ReadFiles(folder).trace(3)["file"].to_pylist() == [str(folder / "top.png")]
    (folder / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(ValueError, match=r"gone\.jpg is a broken link.*on_bad_file"):
        len(ReadFiles(folder))
    with pytest.warns(UserWarning, match="skipped"):
        assert len(ReadFiles(folder, on_bad_file="skip")) == 4


def test_token_files_give_a_row_for_each_document(folder):
    large = [[2**40, 7], [], [5]]
    prefix = write_tokens(folder / "a", DOCUMENTS)
    for path in (folder, prefix, f"{prefix}.bin", f"{prefix}.idx", folder / "*.bin", folder / "*"):
        assert [row["input_ids"] for row in ReadTokens(path)] == DOCUMENTS
    write_tokens(folder / "b", large, "int64")
    rows = sorted(ReadTokens(folder) | Shuffle(window="all"), key=lambda row: row.index)
    assert [row["input_ids"] for row in rows] == DOCUMENTS + large


def test_packing_takes_the_lengths_from_the_index(folder, monkeypatch):
    write_tokens(folder / "a", DOCUMENTS)
    recipe = ReadTokens(folder) | Shuffle(window="all") | SplitByNode(0, 1) | Pack(8, separator=1)
    with monkeypatch.context() as patch:
        patch.delattr(token_file.TokenFile, "read"), patch.delattr(token_file.TokenFile, "take")
        assert len(recipe) == -(-sum(len(d) + 1 for d in DOCUMENTS if d) // 8)
    tokens = [token for pack in recipe for token in pack["input_ids"]]
    assert sorted(tokens) == sorted(t for d in DOCUMENTS if d for t in [*d, 1])


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        (".bin", lambda content: content[:-2], "cut short, or belongs to another index"),
        (".bin", lambda content: content + bytes(2), "belongs to another index"),
        (".idx", lambda content: content[:-2], "cut short or damaged"),
        (".idx", lambda content: content[:17] + b"\7" + content[18:], "not of integers"),
        (
            ".idx",
            lambda content: content[:38] + b"\7" + content[39:],
            "lengths and places disagree",
        ),
        (".idx", None, "no .idx beside it"),
    ],
)
def test_a_bad_token_file_is_named(folder, suffix, damage, cause):
    path = write_tokens(folder / "a", DOCUMENTS).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ValueError, match=cause):
        list(ReadTokens(folder))


@pytest.mark.parametrize("read", WRITERS)
def test_a_local_source_is_shuffled_as_a_whole_without_reading_a_block(folder, monkeypatch, read):
    WRITERS[read](folder)
    expected = list(read(folder))
    monkeypatch.setattr(read, "read", None)
    shuffled = list(read(folder) | Shuffle(window="all"))
    assert sorted(shuffled, key=lambda row: row.index) == expected != shuffled


@pytest.mark.parametrize("read", WRITERS)
def test_any_url_gives_the_same_rows_and_a_state_survives_a_copy(folder, tmp_path, read):
    WRITERS[read](folder)
    shuffle = Shuffle(window=6)
    expected, loader = plains(read(folder) | shuffle), Loader(read(folder) | shuffle)
    next(iter(loader))
    copy = shutil.copytree(folder, tmp_path / "copy" / folder.name, copy_function=shutil.copy)
    with Server(copy.parent) as server:
        for place in (copy, f"{server.url}/{folder.name}/"):
            resumed = Loader(read(place) | shuffle)
            resumed.load_state_dict(loader.state_dict())
            assert plains(resumed) == expected[1:]


@pytest.mark.parametrize("read", [ReadParquet, ReadArrow, ReadJson, ReadTar, ReadTokens])
def test_a_reader_names_the_right_one(write, read):
    def csv(folder):
        (folder / "a.csv").write_text("id,text\n1,a\n")

    others = {right.__name__: writer for right, writer in WRITERS.items() if right is not read}
    others["ReadCsv"] = csv
    if read is not ReadParquet:
        others["ReadParquet"] = lambda folder: pq.write_table(
            pa.table({"a": np.arange(3)}), folder / "a"
        )
    for name, writer in others.items():
        writer(folder := write.tables())
        with pytest.raises((ValueError, FileNotFoundError), match=f"(with|use) {name}") as caught:
            len(read(folder))
        assert "on_bad_file" not in str(caught.value)
