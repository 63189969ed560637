import numpy as np
import pyarrow as pa
import pytest

from pipeline import SkipWarning
from stages import Batch, Collate, Map, Pack, ReadParquet, SplitByNode
from tests.helpers import plain, source

X = -100


@pytest.fixture(params=["parquet", "objects"])
def collate(request, write):
    """Collates columns as one batch, read from a file or handed over as numpy arrays."""

    def run(stage, **columns):
        rows = ReadParquet(write.tables(columns))
        if request.param == "objects":
            rows |= Map(
                lambda row: {
                    k: np.array(v)
                    for k, v in row.items()
                    if v and isinstance(v, list) and None not in v
                }
            )
        (batch,) = rows | Batch(9) | stage
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in batch.items()}

    return run


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("cut", ["right", "left"])
def test_ids_mask_and_labels_stay_aligned(side, cut):
    ids = [list(range(1, length + 1)) for length in (10, 3, 10, 12)]
    rows = source(*({"input_ids": row, "labels": [-n for n in row]} for row in ids))
    batches = list(rows | Batch(2) | Collate(8, padding_side=side, truncation_side=cut))
    assert {(a.shape, a.dtype.name) for batch in batches for a in batch.values()} == {
        ((2, 8), "int64")
    }
    for number, row in enumerate(ids):
        kept = np.array(row[:8] if cut == "right" else row[-8:])
        margins = (0, 8 - len(kept))[:: 1 if side == "right" else -1]
        found = {name: array[number % 2].tolist() for name, array in batches[number // 2].items()}
        assert found == {
            "input_ids": np.pad(kept, margins).tolist(),
            "attention_mask": np.pad(kept * 0 + 1, margins).tolist(),
            "labels": np.pad(-kept, margins, constant_values=X).tolist(),
        }


@pytest.mark.parametrize(
    ("stage", "width"),
    [
        (Collate(), 3),
        (Collate(8), 3),
        (Collate(8, padding="max_length"), 8),
        (Collate(pad_to_multiple_of=4), 4),
    ],
)
def test_widths(collate, stage, width):
    assert collate(stage, input_ids=[[1, 2, 3], []])["input_ids"] == [
        [1, 2, 3] + [0] * (width - 3),
        [0] * width,
    ]


def test_by_default_it_gives_what_a_model_takes(collate):
    others = {"text": ["a", "b"], "score": [0.5, 1.0], "tags": [[1, 2], [3, 4]]}
    batch = collate(
        Collate(pad_id=9),
        input_ids=[[1], [2, 3]],
        token_type_ids=[[1], [0, 1]],
        label=[0, 1],
        **others,
    )
    assert batch == {
        "input_ids": [[1, 9], [2, 3]],
        "attention_mask": [[1, 0], [1, 1]],
        "token_type_ids": [[1, 0], [0, 1]],
        "label": [0, 1],
    }
    assert collate(Collate(1), **others) == {
        "score": [0.5, 1.0],
        "tags": [[1], [3]],
        "attention_mask": [[1], [1]],
    }
    assert collate(Collate(2, 7), tokens=[[1, 2, 3], [4]]) == {
        "tokens": [[1, 2], [4, 7]],
        "attention_mask": [[1, 1], [1, 0]],
    }


def test_columns_names_exactly_what_to_give(collate):
    columns = {
        "input_ids": [[1, 2, 3], [4]],
        "text": ["a", None],
        "weights": [[0.5] * 3, [1.0]],
        "vector": [[1.0] * 4] * 2,
    }
    batch = collate(Collate(2, columns=list(columns), pad_values={"weights": -1.0}), **columns)
    assert batch == {**columns, "input_ids": [[1, 2], [4, 0]], "weights": [[0.5, 0.5], [1.0, -1.0]]}
    assert collate(Collate(columns=["attention_mask"]), **columns) == {
        "attention_mask": [[1, 1, 1], [1, 0, 0]]
    }


def test_fixed_size_arrays_are_untouched(write):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 2), np.uint8))
    vectors = pa.array([[1, 2, 3]] * 2, pa.list_(pa.int16(), 3))
    table = {
        "input_ids": [[1, 2, 3]] * 2,
        "vector": vectors,
        "image": tensors,
        "x": pa.array([1, 2], pa.float32()),
    }
    (batch,) = ReadParquet(write.tables(table)) | Batch(2) | Collate(2, columns=list(table))
    assert {name: (a.shape, a.dtype.name) for name, a in batch.items()} == {
        "input_ids": ((2, 2), "int64"),
        "vector": ((2, 3), "int16"),
        "image": ((2, 3, 2), "uint8"),
        "x": ((2,), "float32"),
    }


def test_causal_labels_go_by_the_mask_and_not_by_the_pad_id(collate):
    batch = collate(
        Collate(pad_id=2, shift_labels=True, padding_side="left"), input_ids=[[1, 2, 3], [4, 2]]
    )
    assert batch["labels"] == [[1, 2, 3], [X, 4, 2]]
    assert batch["shift_labels"] == [[2, 3, X], [X, 2, X]]


def test_groups_and_targets_are_sequences_of_their_own(collate):
    batch = collate(Collate(), b_input_ids=[[1], [2, 3]], a_input_ids=[[4, 5, 6], [7]])
    assert list(batch) == ["b_input_ids", "b_attention_mask", "a_input_ids", "a_attention_mask"]
    assert batch["a_attention_mask"] == [[1, 1, 1], [1, 0, 0]]
    columns = {"input_ids": [[1], [2]], "labels": [[3, 4, 5], [6]]}
    assert collate(Collate(2, seq2seq=True), **columns)["labels"] == [[3, 4], [6, X]]
    assert collate(Collate(), **columns, decoder_input_ids=[[0, 3, 4], [0]])["labels"] == [
        [3, 4, 5],
        [6, X, X],
    ]


def test_filler_has_no_labels(write):
    table = {
        "input_ids": pa.array([[1, 2]], pa.list_(pa.uint16())),
        "label": pa.array([1], pa.uint8()),
    }
    (batch,) = (
        ReadParquet(write.tables(table))
        | SplitByNode(0, 1)
        | Batch(2, "pad")
        | Collate(causal_labels=True)
    )
    assert batch["label"].tolist() == [1, X]
    assert batch["labels"].tolist() == [[1, 2], [X, X]]
    assert batch["attention_mask"].all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"input_ids": [[1], [2, 3]], "labels": [[1], [2]]},
            "'labels' has 1 values in source row 1.*seq2seq",
        ),
        (
            {"input_ids": [[1], [2]], "token_type_ids": [[0], [0, 0]]},
            "'token_type_ids' has 2 values in source row 1",
        ),
        ({"input_ids": [[1], None]}, "'input_ids' has a null in source row 1"),
        ({"input_ids": [[1, 2], [3, None]]}, "'input_ids' has a null in source row 1"),
        ({"input_ids": [[1], [2]], "label": [0, None]}, "'label' has a null in source row 1"),
        ({"labels": [0.5, None]}, "'labels' has a null in source row 1"),
        ({"boxes": [[[1, 2]], [[1, 2], [3]]]}, "'boxes'"),
        ({"text": ["a"]}, "Add Tokenize"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_errors_name_the_column_and_the_row(write, columns, message):
    with pytest.raises(ValueError, match=message):
        list(ReadParquet(write.tables(columns)) | Batch(2) | Collate())


def test_a_row_whose_labels_are_all_cut_away_becomes_filler(write):
    columns = {"input_ids": [[1, 2, 3]] * 3, "labels": [[X, X, X], [X, 2, 3], [X, X, 3]]}
    with pytest.warns(SkipWarning, match="no label left in source row 2"):
        assert next(
            iter(ReadParquet(write.tables(columns)) | Batch(3) | Collate(2))
        ).valid.tolist() == [True, True, False]


def test_padding_that_came_with_the_rows_is_not_learnt(collate):
    columns = {"input_ids": [[5, 6, 0], [0, 7, 8]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
    batch = collate(Collate(shift_labels=True), **columns)
    assert (batch["labels"], batch["shift_labels"]) == (
        [[5, 6, X], [X, 7, 8]],
        [[6, X, X], [X, 8, X]],
    )
    assert collate(Collate(padding="flatten"), **columns)["input_ids"] == [[5, 6, 7, 8]]


def test_lists_that_are_not_per_token(collate):
    ids = [[1, 2, 3]] * 2
    assert (
        collate(Collate(2, 0, per_row="labels"), input_ids=ids, labels=[[0.0, 1.0, 0.0]] * 2)[
            "labels"
        ]
        == [[0, 1, 0]] * 2
    )
    others = {"labels": [[0, 1, 0]] * 2, "starts": [[7, 8, 9, 6], [5]]}
    batch = collate(
        Collate(2, per_row=list(others), pad_values={"starts": -1}), input_ids=ids, **others
    )
    assert (batch["labels"], batch["starts"]) == (others["labels"], [[7, 8, 9, 6], [5, -1, -1, -1]])
    assert collate(Collate(), x=[1], __index_level_0__=[9]) == {"x": [1]}


def test_filler_has_no_prefixed_labels():
    (batch,) = source({"a_input_ids": [1], "a_labels": [1]}) | Batch(2, "pad") | Collate()
    assert batch["a_labels"].tolist() == [[1], [X]]


@pytest.mark.parametrize("other", ["position_ids", "attention_mask", "labels", "b_input_ids"])
def test_a_column_that_is_not_asked_for_is_not_looked_at(other):
    rows = source({"input_ids": [5, 6], other: [0, 1]}, {"input_ids": [7], other: None})
    (batch,) = rows | Batch(2) | Collate(columns=["input_ids"])
    assert plain(batch) == {"input_ids": [[5, 6], [7, 0]], "@index": [0, 1], "@valid": [True, True]}
    with pytest.raises(ValueError, match=f"'{other}' has a null in source row 1"):
        list(rows | Batch(2) | Collate(columns=["input_ids", other]))


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_causal_labels_heed_trls_masks_packed_or_not(mask):
    rows = source({"input_ids": [5, 6, 7], mask: [0, 0, 1]}, {"input_ids": [8, 9], mask: [0, 1]})
    (padded,) = rows | Batch(2) | Collate(causal_labels=True)
    (packed,) = rows | Pack(5) | Batch(1) | Collate(causal_labels=True)
    assert padded["labels"].tolist() == [[-100, -100, 7], [-100, 9, -100]]
    assert packed["labels"].tolist() == [[-100, -100, 7, -100, 9]]
