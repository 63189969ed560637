"""What users' stages can declare, and what they are told when they break the protocol."""

import dataclasses

import pyarrow as pa
import pytest

from pipeline import Source, Stage
from stages import Filter, Generate, ReadParquet, Shuffle
from tests.helpers import real


@dataclasses.dataclass(frozen=True)
class Stating(Source):
    stated: int

    def sizes(self):
        return [2, self.stated]

    def read(self, block, columns):
        yield from pa.table({"id": [0, 1]}).to_batches(1)


@pytest.mark.parametrize(
    ("stated", "message"), [(1, "yields more"), (3, "yields 2"), (-1, "0 or more")]
)
def test_a_block_must_have_the_rows_that_it_states(stated, message):
    with pytest.raises(ValueError, match=message):
        list(Stating(stated))


def test_a_transform_that_declares_its_columns_keeps_the_schema_and_gets_no_others(write):
    class Doubled(Stage):
        columns_read = ("id",)
        columns_written = {"twice": pa.int8(), "gone": None}  # noqa: RUF012

        def transform(self, rows):
            assert rows.schema.names == ["id"]
            return pa.record_batch({"twice": [2 * n for n in rows["id"].to_pylist()]})

    recipe = ReadParquet(write(2, text=str, gone=str)) | Doubled()
    assert recipe.meta.schema == pa.schema(
        {"id": pa.int64(), "text": pa.string(), "twice": pa.int8()}
    )
    assert list(recipe)[1] == {"id": 1, "text": "1", "twice": 2}


@pytest.mark.parametrize(
    ("facts", "batches", "message"),
    [
        (["a"] * 3, [[0]], "must measure a number"),
        ([1], [[0]], "for each of 3 rows"),
        ([1] * 3, [[3]], "integers from 0 to 2"),
        ([1] * 3, [[True, False]], "flatnonzero"),
    ],
)
def test_a_batchers_mistakes_are_named(write, facts, batches, message):
    class Batcher(Stage):
        def measure(self, rows):
            return facts

        def arrange(self, facts):
            return batches

    with pytest.raises((TypeError, ValueError), match=f"Batcher.*{message}"):
        list(ReadParquet(write(3)) | Batcher())


def test_a_generator_starts_afresh_for_each_run_of_a_file(write):
    def joined(rows):
        yield {"ids": [row["id"] for row in rows]}

    rows = ReadParquet(write(5, 4)) | Filter(lambda row: row["id"] != 1)
    assert real(rows | Generate(joined, run=3), "ids") == [[0, 2], [3, 4], [5, 6, 7], [8]]
    with pytest.raises(ValueError, match="Put Generate before Shuffle"):
        rows | Shuffle() | Generate(joined)


def test_a_built_in_stage_has_no_method_that_it_is_not_written_on():
    assert not any(
        hasattr(Shuffle(), name) for name in ("select", "transform", "measure", "arrange")
    )


def test_a_stage_may_read_no_column_and_have_helpers(write):
    @dataclasses.dataclass(frozen=True)
    class Only(Stage):
        reads: str

        def transform(self, rows):
            return self.selected(rows)

        def selected(self, rows):
            return rows.select([self.reads])

    class Tagged(Stage):
        columns_read = ()

        def transform(self, rows):
            return pa.record_batch({"tag": ["a"] * len(rows)})

    assert list(ReadParquet(write(1, text=str)) | Only("text") | Tagged()) == [
        {"text": "0", "tag": "a"}
    ]


@pytest.mark.parametrize("row", [{"id": 1}, {"text": "a"}])
def test_a_source_that_yields_single_rows_is_told_so(row):
    class Singly(Stating):
        def read(self, block, columns):
            yield row

    with pytest.raises(TypeError, match=r"must yield pyarrow\.RecordBatch"):
        list(Singly(1))
