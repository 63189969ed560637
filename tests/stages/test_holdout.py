import pyarrow as pa
import pytest

from stages import Holdout, ReadParquet, Shuffle
from tests.helpers import real, source


def held_out(rows, share=0.25, **options):
    return sorted(real(rows | Holdout(share, "key", "test", **options)))


def test_the_sides_are_apart_and_keep_equal_keys_together(write):
    rows = ReadParquet(write(3000, 1000, key=lambda n: f"user {n // 2}")) | Shuffle()
    test, train = held_out(rows), real(rows.at_epoch(1) | Holdout(0.25, "key", "train"))
    assert sorted(test + train) == list(range(4000)) and 900 < len(test) < 1100
    assert not {n // 2 for n in test} & {n // 2 for n in train}
    assert set(held_out(rows, 0.1)) < set(test) != set(held_out(rows, seed=1))


@pytest.mark.parametrize(
    ("keys", "kinds", "expected"),
    [
        (range(12), [pa.int8(), pa.uint16(), pa.int64(), pa.float64()], [1, 2, 3, 5, 9]),
        (
            "abcdefghijké",
            [
                pa.string(),
                pa.string_view(),
                pa.large_binary(),
                pa.dictionary(pa.int8(), pa.string()),
            ],
            [9],
        ),
    ],
)
def test_the_hash_is_fixed_for_any_layout(write, keys, kinds, expected):
    assert held_out(source(*({"id": n, "key": key} for n, key in enumerate(keys)))) == expected
    for kind in kinds:
        table = {"id": range(12), "key": pa.array(list(keys)).cast(kind)}
        assert held_out(ReadParquet(write.tables(table))) == expected


@pytest.mark.parametrize("key", [None, 0.5, [1]])
def test_a_key_that_has_no_lasting_hash_is_named(key):
    with pytest.raises(ValueError, match=r"source row 1: a key must be text, bytes or an integer"):
        held_out(source({"id": 0, "key": 1}, {"id": 1, "key": key}))
