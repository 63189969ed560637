import pytest
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import (
    CosineSimilarityLoss,
    MultipleNegativesRankingLoss,
)

from pipeline.bridges.sentence_transformers import SentenceTransformerTrainer
from stages import Batch, Collate, Mix, ReadParquet, Shuffle, SplitByNode, Tokenize
from tests.helpers import save_encoder

pytestmark = pytest.mark.frameworks


def job(folder, data):
    model, columns, anchors = (
        SentenceTransformer(str(folder / "model"), device="cpu"),
        ["anchor", "positive"],
        [],
    )
    recipe = (
        ReadParquet(data)
        | Shuffle()
        | Tokenize(model.tokenizer, columns)
        | Batch(4, "drop", dedup=columns)
        | SplitByNode()
        | Collate()
    )
    loss = MultipleNegativesRankingLoss(model)
    loss.register_forward_pre_hook(
        lambda _, given: anchors.append(given[0][0]["input_ids"][:, 0].tolist())
    )
    arguments = SentenceTransformerTrainingArguments(
        str(folder / "out"),
        num_train_epochs=4,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        eval_strategy="epoch",
    )
    trainer = SentenceTransformerTrainer(model, arguments, recipe, recipe, loss=loss)
    trainer.train()
    losses = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]
    return {"anchors": anchors, "losses": losses, "steps": trainer.state.global_step}


def test_trains_on_a_deduplicated_stream(torchrun, write, tokenizer, tmp_path):
    save_encoder(tmp_path / "model", tokenizer)
    data = write(
        64, anchor=lambda n: "abcdefgh"[n % 8], positive=lambda n: f"user {'bcdefgha'[n % 8]}"
    )
    for rank in torchrun(job, 2, data):
        assert rank["steps"] == 32
        assert {len(set(batch)) for batch in rank["anchors"]} == {4}
        assert rank["losses"][-1] < rank["losses"][0]


def several(folder, pairs, scored):
    model, calls = SentenceTransformer(str(folder / "model"), device="cpu"), []

    def batches(data, columns, batch):
        rows = ReadParquet(data) | Shuffle() | SplitByNode() | Tokenize(model.tokenizer, columns)
        return rows | batch | Collate()

    recipe = Mix(
        {
            "pairs": batches(pairs, ["anchor", "positive"], Batch(4, "drop", dedup="anchor")),
            "scored": batches(scored, ["a", "b"], Batch(3)),
        }
    )
    losses = {"pairs": MultipleNegativesRankingLoss(model), "scored": CosineSimilarityLoss(model)}
    for name, loss in losses.items():
        loss.register_forward_pre_hook(
            lambda _, given, name=name: calls.append(
                [name, len(given[0][0]["input_ids"]), given[1] is not None]
            )
        )
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "eval_strategy": "epoch"}
    arguments = SentenceTransformerTrainingArguments(str(folder), num_train_epochs=1, **quiet)
    with pytest.raises(ValueError, match="scored"):
        SentenceTransformerTrainer(model, arguments, recipe, recipe, {"pairs": losses["pairs"]})
    SentenceTransformerTrainer(model, arguments, recipe, recipe, losses).train()
    return {"calls": calls, "steps": len(recipe)}


def test_each_data_set_has_its_own_columns_and_loss(torchrun, write, tokenizer, tmp_path):
    save_encoder(tmp_path / "model", tokenizer)
    pairs = write(64, anchor=lambda n: "abcdefgh"[n % 8], positive=lambda n: "user")
    scored = write(18, a=lambda n: "a b", b=lambda n: "abc"[n % 3], label=lambda n: n / 18)
    first, second = torchrun(several, 2, pairs, scored)
    assert first["calls"] == second["calls"] and len(first["calls"]) == 2 * first["steps"]
    assert set(map(tuple, first["calls"])) == {("pairs", 4, False), ("scored", 3, True)}
