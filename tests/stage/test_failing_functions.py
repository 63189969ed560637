"""An error in a user's code ends the run, and says where it happened."""

import dataclasses
import itertools
import json
import threading
import time

import pyarrow as pa
import pytest

from pipeline import Loader, Source, Stage
from stages import (
    Batch,
    Cache,
    Collate,
    Filter,
    FlatMap,
    FromIterable,
    Generate,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
)
from tests.helpers import real

pytestmark = pytest.mark.filterwarnings("ignore:.*The row (becomes|is dropped)")


class PickyError(Exception):
    """Neither pickle nor torch can build it again."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.lock = code, threading.Lock()


ERRORS = {
    "stop": lambda: StopIteration(),
    "picky": lambda: PickyError(code=3),
    "json": lambda: json.JSONDecodeError("bad", "{", 1),
    "exit": lambda: SystemExit(4),
}


@dataclasses.dataclass(frozen=True)
class Checks(Stage):
    check: object

    def transform(self, rows):
        self.check(rows["id"].to_pylist())
        return rows


@dataclasses.dataclass(frozen=True)
class Measures(Stage):
    check: object

    def measure(self, rows):
        self.check(rows["id"].to_pylist())
        return rows["id"]

    def arrange(self, facts):
        yield range(len(facts))


STAGES = {
    "map": lambda check: Map(lambda row: check([row["id"]])),
    "threads": lambda check: Map(lambda row: check([row["id"]]), threads=2),
    "batched": lambda check: Map(lambda rows: check(rows["id"]), batched=True),
    "filter": lambda check: Filter(lambda row: not check([row["id"]])),
    "flat map": lambda check: FlatMap(lambda row: [check([row["id"]]) or {}]),
    "generate": lambda check: Generate(lambda rows: [check([r["id"]]) or r for r in rows]),
    "transform": Checks,
    "measure": Measures,
    "collator": lambda check: Batch(1) | Collate(fn=lambda rows: check([rows[0]["id"]]) or {}),
    "last": lambda check: Batch(1) | Collate() | Map(lambda batch: check(batch["id"].tolist())),
}


def failing(error):
    def check(numbers):
        if 7 in numbers:
            raise ERRORS[error]()

    return check


def assert_raises_from_second_file(items, error):
    kind = RuntimeError if error == "stop" else type(ERRORS[error]())
    with pytest.raises(kind) as caught:
        list(iter(items))
    said = " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert type(caught.value) is kind and "source row" in said and "001.parquet" in said
    return said, caught.value


@pytest.mark.parametrize("error", ["stop", "picky"])
@pytest.mark.parametrize("stage", STAGES)
def test_an_error_has_its_type_row_and_file(write, stage, error):
    recipe = ReadParquet(write(5, 5)) | STAGES[stage](failing(error))
    said, _ = assert_raises_from_second_file(recipe, error)
    assert stage in ("batched", "transform", "measure") or "source row 7 " in said


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_in_a_worker_keeps_its_type_and_attributes(write, error):
    recipe = ReadParquet(write(5, 5)) | STAGES["map"](failing(error))
    _, found = assert_raises_from_second_file(Loader(recipe, 1), error)
    assert "in check" in str(found.__cause__)  # the worker's traceback
    assert getattr(found, "code", None) == {"picky": 3, "exit": 4}.get(error)


def test_a_local_class_of_error_from_a_worker_that_reads_for_itself():
    class LocalError(Exception):
        pass

    def rows():
        yield {"x": 0}
        raise LocalError

    with pytest.raises(LocalError) as caught:
        list(Loader(FromIterable(rows, 2), 1, worker_init_fn=int))
    assert "source row 1" in caught.value.__notes__[0]


@pytest.mark.parametrize("between", ["shuffle", "cache", "list", "names", "cached list"])
def test_the_file_is_known_after_any_stage(write, tmp_path, between):
    rows, other = ReadParquet(write(5, 5)), ReadParquet(write(3))
    recipe = {
        "shuffle": rows | Shuffle(window=4),
        "cache": rows | Cache(tmp_path / "kept"),
        "list": Mix([other, rows]),
        "names": Mix({"a": other, "b": rows}),
        "cached list": Mix([other, rows]) | Cache(tmp_path / "kept"),
    }[between]
    assert_raises_from_second_file(recipe | STAGES["map"](failing("json")), "json")


@pytest.mark.parametrize("method", ["sizes", "read", "take", "select", "arrange"])
def test_a_stop_iteration_in_a_method_is_an_error(method):
    def check(name):
        if name == method:
            raise StopIteration

    class Numbers(Source):
        def sizes(self):
            return check("sizes") or [2]

        def read(self, block, columns):
            return check("read") or [pa.record_batch({"id": [0, 1]})]

        def take(self, rows):
            return check("take") or {"id": rows.tolist()}

    class Both(Stage):
        def select(self, size, epoch):
            return check("select") or range(size)

        def measure(self, rows):
            return rows["id"]

        def arrange(self, facts):
            return check("arrange") or [range(len(facts))]

    with pytest.raises(RuntimeError, match=r"StopIteration. Raised in (Numbers|Both)"):
        list(Numbers() | Shuffle(window="all") if method == "take" else Numbers() | Both())


def raises_on(bad):
    return Map(lambda row: {"x": 1 / (row["id"] != bad)}, on_error="filler")


def test_a_rank_whose_only_row_is_bad_gets_another_ranks_as_filler(write):
    rows = ReadParquet(write(3))
    (batch,) = rows | SplitByNode(1, 3) | raises_on(1) | Batch(1)
    assert (batch["id"], batch.valid.tolist(), batch.index.tolist()) == ([0], [False], [1])

    first = Loader(rows | SplitByNode(0, 2) | raises_on(1) | Batch(1))
    next(iter(first))  # which leaves only the bad row
    second = Loader(rows | SplitByNode(0, 3) | raises_on(1) | Batch(1))
    second.load_state_dict(first.state_dict())
    assert [batch.valid.tolist() for batch in second] == [[False]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_one_bad_row_may_come_any_number_of_times(write, packed):
    rows = ReadParquet(write(2, input_ids=lambda n: [n, n]))
    for rank, count in enumerate([120, 0]):
        recipe = rows | SplitByNode(rank, 2) | Repeat() | raises_on(1)
        items = list(itertools.islice(recipe | Pack(2) if packed else recipe, 120))
        assert len(items) == 120 and len(real(items, "input_ids")) == count


def test_a_source_of_one_bad_row_does_not_end_a_mix(write):
    kept = raises_on(0) | Filter(lambda row: True)
    assert real(Mix([ReadParquet(write(1)) | kept, ReadParquet(write(3)) | kept])) == [1, 2]


def test_leaving_a_loop_drops_the_calls_that_have_not_begun(write):
    leaving, late = threading.Event(), []

    def slow_at_last(row):
        if row["id"] >= 64:
            late.append(row["id"])
            leaving.wait()
            time.sleep(0.05)

    batches = iter(ReadParquet(write(2000)) | Map(slow_at_last, threads=2) | Batch(8))
    list(itertools.islice(batches, 2))
    leaving.set()
    batches.close()
    assert len(late) <= 16
