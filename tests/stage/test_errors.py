"""Bad input gets an early error that says what to change."""

import pickle
import traceback

import numpy as np
import pyarrow.compute as pc
import pytest

from pipeline import Loader, Pipeline, Stage
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    Filter,
    FlatMap,
    FromDataset,
    FromIterable,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    Tokenize,
)
from tests.helpers import python, source

ROWS = ReadParquet("no/such/*.parquet")  # building reads nothing
RANDOM = Map(lambda row, rng: row, with_rng=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Batch(0), "size must be 1 or more"),
        (lambda: Batch(2.5), "size must be an integer"),
        (lambda: Batch(2, "trim"), "remainder must be one of"),
        (lambda: Batch(2, dedup=True), "dedup takes column names, not True"),
        (lambda: Shuffle(window=0), "window must be 1 or more"),
        (lambda: Take(-1), "n must be 0 or more"),
        (lambda: SplitByNode(2, 2), "rank 2 is outside a world of size 2"),
        (lambda: SplitByNode(-1, 2), "rank must be 0 or more"),
        (lambda: SplitByNode(level="file"), "level must be one of"),
        (lambda: ReadParquet([]), "at least one path"),
        (lambda: Map("text"), "takes a function"),
        (lambda: Tokenize(3), "takes a tokenizers.Tokenizer"),
        (lambda: Tokenize("gpt2", prompt="a"), "prompt and completion go together"),
        (lambda: FromIterable([{"a": 1}]), "returns a fresh iterable"),
        (lambda: FromDataset({"train": []}), r"Pick one of \['train'\]"),
        (lambda: Mix([ROWS, ROWS], [1, 2]), "needs until"),
        (lambda: Mix([ROWS, ROWS], [1], "all"), "a weight of 0 or more for each"),
        (lambda: Mix([ROWS | Repeat(), ROWS]), "would never end"),
        (lambda: Mix([ROWS | SplitByNode(), ROWS]), "Put SplitByNode after Mix"),
        (lambda: Mix([ROWS | Batch(2)]), "Put Mix before Batch"),
        (lambda: Collate(padding="max_length"), "needs max_length"),
        (lambda: ROWS | len, "Wrap a function in Map"),
        (lambda: ROWS | Shuffle, r"as in Shuffle\(\)"),
        (lambda: ROWS | ROWS, "Join sources with Mix"),
        (lambda: len(Shuffle() | Batch(2)), "has no source"),
        (lambda: ROWS | SplitByNode() | SplitByNode(), "second split"),
        (lambda: ROWS | Batch(2) | Batch(2), "Remove one"),
        (lambda: ROWS | Collate(), "Put Batch or BatchByTokens before Collate"),
        (lambda: ROWS | Batch(2) | Collate() | Shuffle(), "Put Shuffle before Collate"),
        (lambda: ROWS | Batch(2) | Collate() | SplitByNode(), "Put SplitByNode before Collate"),
        (lambda: ROWS | Batch(2) | Filter(bool), "Put Filter before Batch"),
        (lambda: ROWS | Pack(8) | Filter(bool), "put Filter before Pack"),
        (lambda: ROWS | Pack(8) | Batch(2, dedup="a"), "Put Cache between them"),
        (lambda: ROWS | RANDOM | BatchByTokens(8), "Put BatchByTokens before Map"),
        (lambda: ROWS | RANDOM | FlatMap(list), "Put FlatMap before Map"),
        (lambda: Mix([ROWS | RANDOM]) | Pack(8), "Put Pack before Map"),
        (lambda: ROWS | Shuffle() | Cache("c"), "Put Cache before Shuffle"),
        (lambda: ROWS | SplitByNode() | Cache("c"), "Put Cache before SplitByNode"),
        (lambda: ROWS | RANDOM | Cache("c"), "Put Cache before Map"),
        (lambda: ROWS | Repeat() | SplitByNode(), "Put SplitByNode before Repeat"),
        (lambda: ROWS | Shuffle() | Skip(1), r"Shuffle\(reshuffle=False\)"),
        (lambda: ROWS | SplitByNode(split_batches=True), "Put Batch before SplitByNode"),
        (lambda: ROWS | Batch(5) | SplitByNode(0, 2, split_batches=True), "a multiple of 2"),
        (lambda: Loader(ROWS, batch_size=8), r"add Batch\(size\)"),
        (lambda: Loader(ROWS, in_order=False), "resuming relies on the order"),
        (lambda: ROWS.at_epoch(-1), "An epoch is an integer"),
    ],
)
def test_refused_when_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_no_matching_file():
    with pytest.raises(FileNotFoundError, match=r"No shard matches 'no/such/\*.parquet'"):
        len(ROWS)


@pytest.mark.parametrize(
    "rest",
    [
        Tokenize("unused"),
        Batch(2, dedup="text"),
        Map(dict, remove_columns="text"),
        Batch(2) | Collate(columns=["text"]),
        Filter(pc.field("text") == "a"),
    ],
)
def test_a_missing_column_is_found_by_len(write, rest):
    with pytest.raises(ValueError, match=r"(?s)text.*id"):
        len(ReadParquet(write(3)) | rest)
    with pytest.raises(ValueError, match=r"no column 'text'.*\['id'\]"):
        len(ReadParquet(write(3), columns=["text"]))


def explode(row):
    return {"ratio": 1 / (row["id"] - 7)}


@pytest.mark.parametrize(
    "stage", [Map(explode), Filter(explode), FlatMap(lambda row: [explode(row)])]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_function_keeps_its_type_and_gains_the_row(write, stage, workers):
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(ReadParquet(write(5, 5)) | Shuffle() | stage | Batch(2), workers))
    text = "".join(traceback.format_exception(caught.value))
    assert f"Raised in {stage}, on source row 7 (in " in text
    assert "in explode" in text


def test_several_ranks_and_no_split_are_refused(write, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    rows = ReadParquet(write(4))
    for load in (Loader, Pipeline.to_torch):
        with pytest.raises(ValueError, match="2 ranks and no SplitByNode"):
            load(rows)
    assert len(rows) == len(list(Loader(rows | SplitByNode(0, 1)))) == 4
    assert [row["id"] for row in rows | SplitByNode()] == [2, 3]
    with pytest.raises(ValueError, match="needs a rank too"):
        len(rows | SplitByNode(world_size=3))


def test_an_endless_search_ends():
    with pytest.raises(ValueError, match="finds nothing to yield"):
        next(iter(source(*[{"a": 1}] * 20_000) | Repeat() | Filter(pc.field("a") == 2)))


def test_mistakes_in_a_stage_of_ones_own(write):
    rows = ReadParquet(write(3))

    def run(**methods):
        return list(rows | type("Mine", (Stage,), methods)())

    with pytest.raises(ValueError, match=r"from 0 to 2. For a mask, return numpy.flatnonzero"):
        run(select=lambda self, size, epoch: [True] * size)
    with pytest.raises(TypeError, match=r"must return a pyarrow.RecordBatch, not a dict"):
        run(transform=lambda self, batch: batch.to_pydict())
    with pytest.raises(TypeError, match=r"Mine\(\) does nothing"):
        run(transfrom=lambda self, batch: batch)
    with pytest.raises(TypeError, match="transfrom, which looks like a slip for transform"):
        run(select=lambda self, size, epoch: [], transfrom=lambda self, batch: batch)
    with pytest.raises(TypeError, match="column_read, which looks like a slip for columns_read"):
        run(transform=lambda self, batch: batch, column_read=["id"])
    with pytest.raises(TypeError, match="defines arrange, so it needs measure"):
        run(transform=lambda self, batch: batch, arrange=lambda self, batch: batch)


def test_numpy_takes_a_pipeline_for_one_object_and_does_not_read_it():
    assert np.random.default_rng(0).choice([ROWS, ROWS]) is ROWS


def test_stages_do_not_change():
    names, batch = ["a"], Batch(2)
    stage = Collate(columns=names)
    names.append("b")
    assert stage.columns == ("a",)
    with pytest.raises(AttributeError):
        batch.size = 3
    piece = batch | stage
    assert repr(source({"a": 1}) | piece).endswith("| Batch(2) | Collate(columns=['a'])")
    assert repr(pickle.loads(pickle.dumps(piece))) == "Batch(2) | Collate(columns=['a'])"


def test_importing_loads_no_framework():
    frameworks = {"torch", "datasets", "transformers"}
    code = f"import sys, pipeline, stages; print({frameworks} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"
    assert (
        python("-c", "import sys, pipeline.cli; print('stages' in sys.modules)").stdout.strip()
        == "False"
    )
