"""After any edit to a recipe or its files, what is stored changes only the time."""

import dataclasses
import itertools
import json
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, note, settings
from hypothesis import strategies as st

from pipeline import Loader, Source, Stage
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    Filter,
    FlatMap,
    FromDataset,
    FromIterable,
    Generate,
    Holdout,
    Map,
    Mix,
    Pack,
    ReadArrow,
    ReadCsv,
    ReadFiles,
    ReadJson,
    ReadParquet,
    ReadTar,
    ReadTokens,
    Repeat,
    Shuffle,
    Skip,
    Take,
    Zip,
)
from tests import formats
from tests.helpers import plains, real, watching_what_is_made
from tests.test_laws import EXAMPLES, census_in, seeded, small_world

pytestmark = pytest.mark.filterwarnings("ignore:.*(key|same seed|splits|resumed run|is empty)")

KINDS = ["parquet", "arrow", "json", "tar", "tokens", "files", "own", "unversioned", "subclass"]
KINDS += ["iterable", "dataset", "csv", "flat", "zip"]


@dataclasses.dataclass(frozen=True)
class Lists(Source):
    blocks: tuple
    versioned: bool

    def sizes(self):
        return list(map(len, self.blocks))

    def read(self, block, columns):
        yield {"input_ids": [list(ids) for ids in self.blocks[block]]}

    def version(self, block):
        return str(self.blocks[block]) if self.versioned else None


@dataclasses.dataclass(frozen=True, repr=False)
class Shifted(ReadParquet):
    shift: int = 0

    def read(self, block, columns):
        for piece in super().read(block, None):
            yield {
                "input_ids": [
                    [n + self.shift for n in ids] for ids in piece["input_ids"].to_pylist()
                ]
            }


class Corpus:
    """Named files of documents in one format, which stay as they are unless they are edited."""

    def __init__(self, kind, folder):
        self.kind, self.folder, self.files, self.options = kind, folder, {}, 0

    def write(self, name, first, count, wide=False):
        self.remove(name)
        self.files[name] = documents = tuple(
            (first + n,) * (1 + (first + n) % 4) for n in range(count)
        )
        path, rows = self.folder / name, [{"input_ids": list(ids), "extra": 1} for ids in documents]
        kind = pa.list_(pa.int64() if wide else pa.int32())
        table = pa.Table.from_pylist(rows, pa.schema({"input_ids": kind, "extra": pa.int8()}))
        path.mkdir()
        if self.kind == "csv":
            formats.write_csv(path / "0.csv", [[1, json.dumps(ids)] for ids in documents])
        elif self.kind == "flat":
            formats.write_flat_tokens(path / "0.ds", documents)
        elif self.kind in ("parquet", "subclass", "zip"):
            pq.write_table(table, path / "0.parquet", row_group_size=3)
        elif self.kind == "arrow":
            with pa.ipc.new_file(path / "0.arrow", table.schema) as writer:
                writer.write_table(table, 3)
        elif self.kind == "tokens":
            formats.write_tokens(path / "0", documents, "int64" if wide else "uint16")
        elif self.kind == "tar":
            members = [(f"{n}.{e}", bytes(ids)) for n, ids in enumerate(documents) for e in "ab"]
            formats.write_tar(path / "0.tar", members)
        elif self.kind == "files":
            for number, ids in enumerate(documents):
                (path / str(number)).write_bytes(bytes(ids))
        else:
            formats.write_json(path / "0.jsonl", rows)

    def remove(self, name):
        self.files.pop(name, None)
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def source(self):
        blocks, narrow = tuple(self.files[name] for name in sorted(self.files)), self.options % 2
        rows = [{"input_ids": list(ids)} for block in blocks for ids in block]
        if self.kind in ("tar", "files"):
            reader, column = (ReadTar, "a") if self.kind == "tar" else (ReadFiles, "bytes")
            source = reader(self.folder, [column] if narrow else None)
            return source | Map(lambda row: {"input_ids": list(row[column])})
        if self.kind == "csv":
            source = ReadCsv(self.folder, ["json"] if narrow else None)
            return source | Map(lambda row: {"input_ids": json.loads(row["json"])})
        if self.kind == "zip":
            sides = [ReadParquet(self.folder, [name]) for name in ("input_ids", "extra")]
            return Zip(*sides[:: -1 if narrow else 1])
        readers = {
            "flat": ReadTokens,
            "parquet": ReadParquet,
            "arrow": ReadArrow,
            "json": ReadJson,
            "tokens": ReadTokens,
        }
        if self.kind in readers:
            return readers[self.kind](self.folder, ["input_ids"] if narrow else None)
        return {
            "own": lambda: Lists(blocks, True),
            "unversioned": lambda: Lists(blocks, False),
            "subclass": lambda: Shifted(self.folder, shift=self.options),
            "iterable": lambda: FromIterable(lambda: rows),
            "dataset": lambda: FromDataset(Dataset.from_list(rows)),
        }[self.kind]()


def first_of(row):
    return row["input_ids"][0]


def neighbours(k):
    def join(rows):
        for a, b in itertools.pairwise(rows):
            yield {"input_ids": [first_of(a) + k, *b["input_ids"]][: 2 + k]}

    return join


@dataclasses.dataclass(frozen=True)
class Added(Stage):
    k: int
    columns_read = "input_ids"

    def transform(self, rows):
        return pa.record_batch(
            {"input_ids": [[n + self.k for n in ids] for ids in rows[0].to_pylist()]}
        )


# Each takes a small number, to which an edit adds one.
ROW_WISE = {
    "map": lambda k: Map(
        lambda row: {"input_ids": [first_of(row) + k + len(row)] * (1 + first_of(row) % 3)}
    ),
    "index": lambda k: Map(
        lambda _, index: {"input_ids": [index + k] * (1 + index % 3)}, with_index=True
    ),
    "filter": lambda k: Filter(lambda row: (first_of(row) + k) % 3),
    "expression": lambda k: Filter(pc.list_value_length(pc.field("input_ids")) != k),
    "flat map": lambda k: FlatMap(lambda row: [{}] * ((first_of(row) + k) % 3)),
    "transform": Added,
    "holdout": lambda k: Map(lambda row: {"key": first_of(row)}) | Holdout(0.3, "key", "train", k),
}
ORDERING = {"take": lambda k: Take(9 + k), "skip": Skip, "repeat": lambda k: Repeat(1 + k)}
LAST = {
    "batch": lambda k: Batch(3 + k),
    "pack": lambda k: Shuffle() | Pack(5, separator=k or None) | Batch(2),
    "budget": lambda k: BatchByTokens(12 + k),
    "dedup": lambda k: Batch(2 + k, dedup="input_ids"),
}
STAGES = {**ROW_WISE, **ORDERING, **LAST, "generate": lambda k: Generate(neighbours(k), 4)}
STAGES["cached packs"] = lambda k: Pack(4 + k, "best_fit")


def draw_steps(draw, mixed):
    def some(names, most):
        return draw(st.lists(st.sampled_from(sorted(names)), max_size=most))

    names = some([*ROW_WISE, "index", "cache", *["generate"] * (not mixed)], 3)
    names += some([*ROW_WISE, *ORDERING, "cache"], 2) + ["cached packs", "cache"] * (
        draw(st.integers(0, 5)) == 0
    )
    return [
        [name, 0]
        for name in (*names, *some(["cache", "filter"], 1), draw(st.sampled_from(sorted(LAST))))
    ]


def edit(draw, corpora, steps):
    corpus = draw(st.sampled_from(corpora))
    kind = draw(
        st.sampled_from(["add", "add", "remove", "rewrite", "columns", "stage", "stage", "swap"])
    )
    note(f"edit: {kind}")
    if kind in ("add", "rewrite"):
        name = draw(st.sampled_from("ace" if kind == "add" else sorted(corpus.files)))
        corpus.write(
            name, draw(st.integers(50, 90)), draw(st.sampled_from([4, 5])), draw(st.booleans())
        )
    elif kind == "remove" and len(corpus.files) > 1:
        corpus.remove(draw(st.sampled_from(sorted(corpus.files))))
    elif kind == "columns":
        corpus.options += 1
    elif kind == "swap" and len(corpora) > 1:
        corpora.reverse()
    else:
        draw(st.sampled_from(steps))[1] += 1


def run(corpora, steps, folder):
    """The length and the batches, as they come with the census and the Cache in some folder."""
    recipe = corpora[0].source() if len(corpora) == 1 else Mix([c.source() for c in corpora])
    version = 1 if any(corpus.kind == "unversioned" for corpus in corpora) else None
    for name, k in steps:
        recipe = recipe | (
            Cache(folder / "kept", version=version) if name == "cache" else STAGES[name](k)
        )
    with census_in(folder):
        return len(recipe), plains(recipe)


def check_edits(draw, write, kinds):
    corpora = [Corpus(kind, write.tables()) for kind in kinds]
    for number, corpus in enumerate(corpora):
        corpus.write("b", 20 * number, 5)
        corpus.write("d", 20 * number + 7, 5)
    steps = draw_steps(draw, len(corpora) > 1)
    for number in range(3):
        note(f"{kinds}: {steps}")
        warm = run(corpora, steps, write.root / "warm")
        assert not number or warm == run(corpora, steps, write.root / f"cold {number}")
        assert warm[0] == len(warm[1])
        edit(draw, corpora, steps)


@settings(seeded, max_examples=EXAMPLES // 4)
@given(st.data(), st.lists(st.sampled_from(KINDS), min_size=1, max_size=2))
def test_warm_equals_cold(data, kinds):
    with small_world() as write:
        check_edits(data.draw, write, kinds)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("last", ["cache", "filter"])
def test_every_source_notices_every_edit(write, tmp_path, kind, last):
    corpus, steps = Corpus(kind, write.tables()), [["map", 0], [last, 0]]
    edits = [
        lambda: [corpus.write(name, first, 4) for name, first in (("b", 0), ("d", 9))],
        lambda: corpus.write("a", 20, 4),
        lambda: corpus.write("b", 31, 4),
        lambda: setattr(corpus, "options", 1),
        lambda: steps.insert(1, ["index", 0]),
        lambda: corpus.remove("a"),
    ]
    for number, change in enumerate(edits):
        change()
        assert run([corpus], steps, tmp_path / "warm") == run(
            [corpus], steps, tmp_path / str(number)
        )
        assert (
            run([corpus], steps[:-1], tmp_path)[1] == run([corpus], steps, tmp_path / "warm")[1]
            or last != "cache"
        )


def test_a_census_after_a_mix_or_generate_sees_what_the_stream_does(write):
    rows = ReadParquet(write(6))
    placed = Mix([rows, rows]) | Map(lambda _, index: {"id": index}, with_index=True)
    assert sorted(real(placed | Filter(lambda row: row["id"] > 8))) == [9, 10, 11]
    for shift, expected in [(0, [4, 5]), (1, [4, 5, 6])]:
        moved = rows | Generate(lambda run: ({"id": row["id"] + shift} for row in run))
        assert real(moved | Filter(lambda row: row["id"] > 3)) == expected


def test_a_cache_of_a_cache_keeps_the_index_when_a_file_is_added(write, tmp_path):
    corpus, steps = Corpus("parquet", write.tables()), [["filter", 0], ["cache", 0], ["map", 0]]
    for name, first in (("b", 0), ("a", 9)):
        corpus.write(name, first, 6)
        assert run([corpus], [*steps, ["cache", 0]], tmp_path) == run([corpus], steps, tmp_path)


def test_a_cache_follows_the_type_that_other_files_give_a_column(write, tmp_path):
    folder = write.tables({"x": pa.array([1], pa.int8())}, {"x": [2]})
    for dtype in ("int64", "int8"):
        (batch,) = ReadParquet(folder) | Cache(tmp_path / "kept") | Batch(2) | Collate()
        assert batch["x"].dtype == dtype
        (folder / "001.parquet").unlink(missing_ok=True)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("kind", KINDS[:6])
def test_what_one_reader_can_do_all_can(write, tmp_path, kind):
    corpus = Corpus(kind, write.tables())
    corpus.write("part=1", 0, 3)
    reader = type(corpus.source()._stages[0])
    column = {"tar": "a", "files": "bytes"}.get(kind, "input_ids")

    def rows():
        return reader(corpus.folder, [column, "part"], on_bad_file="skip")

    assert real(rows() | Cache(tmp_path / "kept"), "part") == [1] * 3
    corpus.write("part=2", 5, 2)
    with watching_what_is_made() as made:
        assert real(rows() | Cache(tmp_path / "kept"), "part") == [1, 1, 1, 2, 2]
    assert made == ["write"]
    assert len(rows() | Filter(pc.field("part") == 2)) == 2
    bad = corpus.folder / "part=2/unreadable"
    bad.symlink_to("nowhere") if kind == "files" else bad.write_bytes(b"\1" * 700)
    assert len(rows()) == 5 and "unreadable" in rows().explain()


def test_a_census_asks_a_source_only_for_columns_that_it_has():
    class Words(Source):
        def sizes(self):
            return [2]

        def read(self, block, columns):
            yield pa.record_batch({"text": ["a", "bb"]}).select(columns or ["text"])

    class Letters(Stage):
        columns_read = "text"

        def transform(self, rows):
            return pa.record_batch({"letters": pc.utf8_length(rows["text"])})

    assert len(Words() | Letters() | BatchByTokens(2, column="letters")) == 2


@pytest.mark.parametrize("new", "ace")
def test_a_refused_state_names_the_new_file(write, new):
    corpus = Corpus("parquet", write.tables())
    corpus.write("b", 0, 2), corpus.write("d", 5, 2)
    state = Loader(corpus.source()).state_dict()
    corpus.write(new, 9, 2)
    with pytest.raises(ValueError, match=f"/{new}/0.parquet is new"):
        Loader(corpus.source()).load_state_dict(state)
