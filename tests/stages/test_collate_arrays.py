"""Audio, pixels, and a collator of one's own."""

import numpy as np
import pytest
import torch
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

from pipeline import Loader
from stages import Batch, Collate
from tests.helpers import source
from tests.stages.test_tokenize import fast


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16])
def test_arrays_are_padded_along_their_first_axis(dtype):
    clips = [torch.arange(1, 1 + 2 * frames).view(frames, 2).to(dtype) for frames in (3, 1)]
    (batch,) = Loader(source(*({"mel": clip} for clip in clips)) | Batch(2) | Collate())
    assert batch["mel"].dtype == dtype
    assert torch.equal(batch["mel"], torch.nn.utils.rnn.pad_sequence(clips, batch_first=True))
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_audio_and_its_transcript_are_cut_and_padded_apart():
    rows = source(
        {"input_values": np.ones(9, np.float32), "labels": [5]},
        {"input_values": np.ones(2, np.float32), "labels": [6, 7, 8]},
    )
    (batch,) = rows | Batch(2) | Collate({"input_values": 4, "labels": 2})
    assert (
        batch["input_values"].tolist()
        == batch["attention_mask"].tolist()
        == [[1] * 4, [1, 1, 0, 0]]
    )
    assert batch["labels"].tolist() == [[5, -100], [6, 7]]


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_waveform_is_cut_as_its_mask_is(kind):
    clip = {"input_values": kind([0.25, 0.5, 0.75]), "attention_mask": [1, 1, 0]}
    (batch,) = source(clip) | Batch(1) | Collate(2, truncation_side="left")
    assert (batch["input_values"].tolist(), batch["attention_mask"].tolist()) == (
        [[0.5, 0.75]],
        [[1, 0]],
    )


def test_a_transformers_collator_gives_its_own_batch_without_fillers_labels(tokenizer):
    rows = [{"input_ids": [4, 5, 6], "labels": [7]}, {"input_ids": [8], "labels": [9, 10]}]
    collator = DataCollatorForSeq2Seq(fast(tokenizer))
    (batch,) = Loader(source(*rows) | Batch(3, "pad") | Collate(fn=collator), 1)
    assert {n: v[:2].tolist() for n, v in batch.items()} == {
        n: v.tolist() for n, v in collator(rows).items()
    }
    assert batch["labels"][2].tolist() == [-100, -100]
    assert (batch.index.tolist(), batch.valid.tolist()) == ([0, 1, 0], [True, True, False])

    flat = (
        source({"input_ids": [4, 5]}) | Batch(2, "pad") | Collate(fn=DataCollatorWithFlattening())
    )
    assert [batch["labels"].tolist() for batch in flat] == [[[-100, 5, -100, -100]]]
    with pytest.raises(TypeError, match="must return a mapping, not a list"):
        list(source(*rows) | Batch(2) | Collate(fn=list))


@pytest.mark.parametrize(("name", "shape"), [("input_features", (2,)), ("input_values", ())])
def test_clips_that_happen_to_be_as_long_are_still_sequences(name, shape):
    rows = source(*({name: np.ones((n, *shape), np.float32)} for n in (5, 2, 4, 4, 6))) | Batch(2)
    for stage in (Collate(3), Collate({name: 3}), Collate(3, columns=[name, "attention_mask"])):
        shapes = [(b[name].shape[:2], b["attention_mask"].shape) for b in rows | stage]
        assert shapes == [((count, 3), (count, 3)) for count in (2, 2, 1)]
