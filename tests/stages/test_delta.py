"""Delta tables that `deltalake` has written give the rows that it reads from them."""

import json

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from pipeline import Loader
from stages import Batch, ReadJson, ReadParquet, Shuffle, Skip
from tests.helpers import plains


def append(folder, ids, **more):
    table = pa.table({"id": ids, "lang": [["en", "a b/é", None][n % 3] for n in ids], **more})
    write_deltalake(folder, table, mode="append", partition_by="lang", schema_mode="merge")


def vacuum(folder):
    DeltaTable(folder).vacuum(0, dry_run=False, enforce_retention_duration=False)


HISTORY = [
    lambda folder: append(folder, range(12)),
    lambda folder: append(folder, range(12, 20)),
    lambda folder: DeltaTable(folder).delete("id % 4 = 0"),
    lambda folder: DeltaTable(folder).optimize.compact(),
    lambda folder: append(folder, [20, 21], score=[0.5, 1.5]),
    lambda folder: DeltaTable(folder).create_checkpoint(),
    lambda folder: DeltaTable(folder).update({"score": "id * 2"}, predicate="id < 3"),
    vacuum,
]


def by_id(rows):
    return sorted(map(dict, rows), key=lambda row: row["id"])


def expected(folder, version=None):
    return by_id(
        DeltaTable(folder, version=version).to_pyarrow_table(engine="datafusion").to_pylist()
    )


@pytest.fixture
def table(tmp_path):
    append(folder := tmp_path / "table", range(30))
    return folder


def test_the_rows_are_those_of_the_latest_version_or_a_stated_one(tmp_path):
    for change in HISTORY:
        change(folder := tmp_path / "table")
        assert by_id(ReadParquet(folder)) == expected(folder)
        if change is not vacuum:
            assert by_id(ReadParquet(folder, table_version=0)) == expected(folder, 0)
    assert len(ReadParquet(folder)) == 17
    with pytest.raises(FileNotFoundError, match=r"Version 0 .* has been vacuumed"):
        len(ReadParquet(folder, table_version=0))


def test_a_state_resumes_on_its_version_until_that_is_vacuumed(table):
    def loader():
        return Loader(ReadParquet(table) | Shuffle() | Batch(4))

    first, whole = loader(), plains(loader())
    first.seek(3)
    state = json.loads(json.dumps(first.state_dict()))
    DeltaTable(table).delete("id < 10")
    assert plains(first) == whole[3:]
    (resumed := loader()).load_state_dict(state)
    assert plains(resumed) == whole[3:]
    assert loader().meta.total_rows == 20
    vacuum(table)
    with pytest.raises((ValueError, FileNotFoundError), match=r"Version 0 .* has been vacuumed"):
        loader().load_state_dict(state)


def test_a_hold_out_needs_a_stated_version(table):
    with pytest.raises(ValueError, match="table_version=0"):
        len(ReadParquet(table) | Skip(5))
    assert len(ReadParquet(table, table_version=0) | Skip(5)) == 25


@pytest.mark.parametrize("below", ["/lang=en", "/*/*.parquet", "/**"])
def test_the_files_of_a_table_are_not_found_past_its_log(table, below):
    with pytest.raises(ValueError, match="Delta table"):
        len(ReadParquet(f"{table}{below}"))
    with pytest.raises(ValueError, match="Delta table"):
        len(ReadJson(table))


def test_deleted_rows_that_are_still_in_a_file_are_refused(table):
    log = table / f"_delta_log/{0:020}.json"
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 1}
    for action in actions:
        action.get("protocol", {}).update(minReaderVersion=3, minWriterVersion=7, **features)
        action.get("add", {}).update(deletionVector={**vector, "sizeInBytes": 36, "cardinality": 2})
    log.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(ValueError, match="deletion vectors"):
        len(ReadParquet(table))


def test_columns_under_other_names_are_refused(table):
    log = table / f"_delta_log/{0:020}.json"
    mapped = '"configuration":{"delta.columnMapping.mode":"name"}'
    log.write_text(log.read_text().replace('"configuration":{}', mapped))
    with pytest.raises(ValueError, match=r"(?i)column.?mapping"):
        len(ReadParquet(table))


@pytest.mark.parametrize(
    ("mark", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
)
def test_other_kinds_of_table_are_read_only_as_a_list_of_files(write, mark, kind):
    folder = write(3, 4)
    (folder / mark).parent.mkdir()
    (folder / mark).write_text("{}")
    with pytest.raises(ValueError, match=f"{kind} table.*list of its current files"):
        len(ReadParquet(folder))
    assert len(ReadParquet([folder / "001.parquet"])) == 4
