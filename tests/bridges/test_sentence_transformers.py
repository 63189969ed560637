import pytest
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from pipeline.bridges.sentence_transformers import SentenceTransformerTrainer
from stages import Batch, Collate, ReadParquet, Shuffle, SplitByNode, Tokenize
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
