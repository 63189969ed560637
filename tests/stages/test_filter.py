"""Expressions on rows that have no schema, such as those of JSON Lines."""

import pyarrow.compute as pc
import pytest

from stages import Filter, Map, ReadJson, ReadParquet, Shuffle
from tests.formats import write_json
from tests.helpers import real

ROWS = [
    {"n": 0, "id": 1, "up": 1, "text": "a long one", "meta": {"lang": "en", "year": 2020}},
    {"n": 1, "id": "b", "up": 1.0, "meta": {"lang": "de", "year": "2020", "flags": {"bad": True}}},
    {"n": 2, "id": None, "up": 3, "text": "a", "meta": None, "meta_score": 2},
]


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        (pc.field("text").is_valid(), [0, 2]),
        (pc.field("meta_score") > 1, [2]),
        (pc.utf8_length(pc.field("text")) > 1, [0]),
        (pc.field("meta", "lang").isin(["en", "fr"]), [0]),
        (pc.field("meta", "flags", "bad").is_null() & pc.field("meta", "lang").is_valid(), [0]),
        (pc.field("meta", "flags", "bad"), [1]),
        (pc.field("up") / 2 > 0.4, [1, 2]),  # integers divide as they do in a column of them
    ],
    ids=str,
)
@pytest.mark.parametrize("files", [1, 3])
def test_a_rows_fate_does_not_depend_on_its_neighbours(tmp_path, expression, kept, files):
    (folder := tmp_path / "rows").mkdir()
    for number in range(files):
        write_json(folder / f"{number}.jsonl", ROWS[number::files])
    recipe = ReadJson(folder) | Shuffle() | Filter(expression)
    assert len(recipe) == len(kept) and sorted(real(recipe, "n")) == kept


def test_a_missing_column_is_named_among_the_real_ones(tmp_path):
    rows = ReadJson(write_json(tmp_path / "rows.jsonl", ROWS), ["n", "up"]) | Map(dict)
    with pytest.raises(ValueError, match=r"Name\(txet\)\. The columns are \['n', 'up'\]"):
        len(rows | Filter(pc.field("txet") == "a"))


def noisy(row, rng):
    return row | {"noise": rng.random()}


@pytest.mark.parametrize("keeps", [lambda row: row["id"] % 3 == 0, pc.field("third")])
def test_a_filter_may_follow_a_random_map_that_leaves_its_columns_alone(write, keeps):
    rows = ReadParquet(write(30, third=lambda n: n % 3 == 0)) | Map(noisy, with_rng=True)
    for epoch in (0, 1):
        expected = [row for row in rows.at_epoch(epoch) if row["third"]]
        assert list((rows | Filter(keeps)).at_epoch(epoch)) == expected


@pytest.mark.parametrize(
    "later",
    [
        Filter(lambda row: row["noise"] < 0.5),
        Filter(lambda row: row.get("noise", 1) < 0),
        Filter(lambda rows: [each < 0.5 for each in rows["noise"]], batched=True),
        Filter(pc.field("noise") < 0.5),
        Map(lambda row: {"id": int(row["noise"] * 9)}) | Filter(lambda row: row["id"]),
    ],
)
def test_a_filter_that_reads_what_is_random_is_refused(write, later):
    with pytest.raises(ValueError, match=r"which writes '(noise|id)'.*before any random Map"):
        len(ReadParquet(write(30)) | Map(noisy, with_rng=True) | later)
