"""What an update counts as its targets."""

import pytest

from stages import Collate, GlobalBatch
from tests.helpers import source

IDS = [[5, 6, 7], [8, 9]]


@pytest.mark.parametrize("micro", [1, 2, 3])
@pytest.mark.parametrize(
    ("labels", "options", "targets", "expected"),
    [
        (IDS, {}, None, 3),
        (IDS, None, None, 3),
        (IDS, {"seq2seq": True}, None, 5),
        ([[-100, 6, 7], [8, -100]], {}, None, 2),
        ([[1, 2, 1], [2, 1]], {}, None, 5),
        ([1, 0], {}, None, 2),
        ([[0.5] * 4] * 2, {"per_row": ["labels"]}, None, 2),
        (IDS, {}, "rows", 2),
        (IDS, {}, lambda batch: batch["attention_mask"][batch.valid].sum(), 5),
    ],
)
def test_the_count_does_not_depend_on_micro_batches(labels, options, targets, expected, micro):
    rows = source(*({"input_ids": i, "labels": own} for i, own in zip(IDS, labels, strict=True)))
    recipe = rows | GlobalBatch(3, micro, "pad", targets=targets)
    (update,) = recipe if options is None else recipe | Collate(pad_id=0, **options)
    assert update.targets == expected


def test_what_cannot_be_counted_is_named():
    with pytest.raises(ValueError, match="targets"):
        GlobalBatch(2, targets="labels")
    with pytest.raises(ValueError, match=r"counts labels, but the batch has \['x'\]"):
        list(source({"x": 1}) | GlobalBatch(2, targets="tokens"))
