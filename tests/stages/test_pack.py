import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

from pipeline import Loader
from stages import (
    Batch,
    BatchByTokens,
    Collate,
    FromIterable,
    Map,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from stages.pack.best_fit import best_fit
from tests.helpers import Log, real, source

X = -100


def documents(*lengths):
    return source(
        *({"input_ids": [10 * n + k for k in range(length)]} for n, length in enumerate(lengths, 1))
    )


@pytest.mark.parametrize("padding", ["longest", "flatten"])
def test_a_model_sees_each_document_alone(padding):
    (batch,) = Loader(
        documents(3, 5) | Pack(8) | Batch(1) | Collate(causal_labels=True, padding=padding)
    )
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 4]]
    assert batch["labels"].tolist() == [[X, 11, 12, X, 21, 22, 23, 24]]
    assert "attention_mask" not in batch
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes)).eval()
    alone = model(batch["input_ids"][:, 3:]).logits
    assert torch.allclose(
        model(**{name: each.to("cpu") for name, each in batch.items()}).logits[:, 3:],
        alone,
        atol=1e-4,
    )
    assert not torch.allclose(model(batch["input_ids"]).logits[:, 3:], alone, atol=1e-4)


def test_boundaries_are_those_that_transformers_derives():
    (batch,) = Loader(
        documents(3, 4, 2) | Pack(8, "best_fit") | Batch(2) | Collate(padding="flatten")
    )
    (bounds, _), (longest, _) = prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    assert batch["input_ids"].shape == (1, 9)
    assert (
        batch["cu_seq_lens_q"].tolist()
        == batch["cu_seq_lens_k"].tolist()
        == bounds.tolist()
        == [0, 3, 7, 9]
    )
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_q"]) == (torch.int32, longest)


def test_all_per_token_fields_are_packed_with_their_separators(write):
    table = {
        "input_ids": pa.array([[1, 2], [], [3, 4]], pa.list_(pa.uint8())),
        "labels": [[1, X], [], [3, 4]],
        "weights": [[0.5, 0.25], [], [1.0, 2.0]],
        "attention_mask": [[1, 1], [], [1, 1]],
        "text": ["a", "", "b"],
    }
    packs = ReadParquet(write.tables(table)) | Pack(4, separator=300)
    assert list(packs) == [
        {
            "input_ids": [1, 2, 300, 3],
            "labels": [X, X, X, X],
            "weights": [0.5, 0.25, 0.25, 1.0],
            "position_ids": [0, 1, 2, 0],
        },
        {"input_ids": [4, 300], "labels": [X, 300], "weights": [2.0, 2.0], "position_ids": [0, 1]},
    ]
    assert packs.meta.schema.names == ["input_ids", "labels", "weights", "position_ids"]
    assert (packs.meta.dropped, [pack.index for pack in packs]) == (1, [0, 2])


def test_a_list_that_is_not_per_token_is_named():
    rows = source({"input_ids": [1, 2], "vector": [0.5]})
    with pytest.raises(ValueError, match=r"'vector' has 1 values in source row 0.*Pack\(columns="):
        list(rows | Pack(4))
    assert list(rows | Pack(4, columns=[])) == [{"input_ids": [1, 2], "position_ids": [0, 1]}]


def test_overlong_documents():
    rows = documents(2, 6)
    assert real(rows | Pack(4, "best_fit"), "input_ids") == [[10, 11, 24, 25], [20, 21, 22, 23]]
    cut = rows | Pack(4, "best_fit", overlong="truncate")
    assert real(cut, "input_ids") == [[10, 11], [20, 21, 22, 23]]
    assert "tokens kept: 6, tokens lost: 2, fill: 75.00%" in cut.explain()
    with pytest.raises(ValueError, match="source row 1 has 6 tokens"):
        len(rows | Pack(4, "best_fit", overlong="error"))


def test_best_fit_fills_its_packs():
    lengths = np.random.default_rng(0).lognormal(4.8, 1, 8192).astype(np.int64)
    pieces, sizes = best_fit(lengths, 2048)
    assert pieces[:, 2].sum() == lengths.sum() > 0.995 * 2048 * len(sizes)


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_long_document_is_mapped_once_however_its_packs_are_shuffled(write, tmp_path, strategy):
    log = Log(tmp_path / "calls")
    recipe = (
        ReadParquet(write(5, input_ids=lambda n: [n] * 999))
        | Map(log)
        | Pack(4, strategy)
        | Shuffle()
    )
    len(recipe), log.drain()
    assert sum(map(len, real(recipe, "input_ids"))) == 5 * 999
    assert sorted(log.drain()) == list(range(5))


def test_an_endless_stream_can_be_packed():
    packs = documents(3, 2) | Repeat() | Pack(4) | Take(3)
    assert real(packs, "input_ids") == [[10, 11, 12, 20], [21, 10, 11, 12], [20, 21, 10, 11]]


def test_token_budgets_put_like_lengths_together():
    lengths = np.random.default_rng(0).integers(1, 60, 500).tolist()
    recipe = documents(*lengths) | Shuffle() | BatchByTokens(200, max_length=50) | Collate(50)
    masks = [batch["attention_mask"] for batch in recipe]
    assert max(mask.size for mask in masks) <= 200
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.size for mask in masks)
    widths = [mask.shape[1] for mask in masks]
    assert widths not in (sorted(widths), sorted(widths, reverse=True))
    with pytest.raises(ValueError, match="source row 1 alone has 9 tokens"):
        len(documents(1, 9) | BatchByTokens(8))


def test_a_rank_with_fewer_batches_shares_its_rows_out_before_it_gets_filler():
    recipe = documents(8, 8, 1, 1) | SplitByNode(1, 2) | BatchByTokens(8)
    assert [batch.valid.tolist() for batch in recipe] == [[True], [True]]
    recipe = documents(8, 8, 8, 1, 1) | SplitByNode(1, 2) | BatchByTokens(8)
    assert [batch.valid.tolist() for batch in recipe] == [[True], [True], [False]]


def test_padding_is_not_packed():
    padded = source(
        {"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0], "other": ["a", 1]}, {"input_ids": [3]}
    )
    assert real(padded | Pack(8, separator=9), "input_ids") == [[1, 2, 9, 3, 9]]


def test_nested_lists_are_refused():
    rows = FromIterable(lambda: [{"input_ids": [1, 2], "boxes": [[1, 2], [3, 4]]}] * 99)
    with pytest.raises(TypeError, match="one flat list per row in 'boxes'"):
        list(rows | Pack(3, "best_fit", columns="boxes"))


def test_truncating_away_every_label_is_warned_of():
    rows = source({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]})
    with pytest.warns(UserWarning, match="cuts away every label"):
        list(rows | Pack(3, "best_fit", overlong="truncate"))
    with warnings.catch_warnings(action="error"):
        list(rows | Pack(4, "best_fit", overlong="truncate"))
