"""The oracle is trl's own trainer, on the same rows in the same order."""

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

from pipeline.bridges.trl import DPOTrainer, SFTTrainer
from stages import Batch, Collate, Filter, Map, ReadJson, SplitByNode, Tokenize
from tests.formats import write_json
from tests.helpers import WORDS, save_encoder

pytestmark = pytest.mark.frameworks

METRICS = (
    "loss",
    "num_tokens",
    "mean_token_accuracy",
    "entropy",
    "rewards/margins",
    "logps/chosen",
)
PAIR = ["chosen", "rejected"]


def words(n, count):
    return " ".join("abcdefgh"[(n * 3 + k * k) % 8] for k in range(count))


def rows_for(kind, chat):
    def said(role, text):
        return [{"role": role, "content": text}] if chat else f" {text}"

    names = PAIR if kind == "DPO" else ["completion"]
    return [
        {"prompt": said("user", words(n, 1 + n % 3))}
        | {name: said("assistant", words(n + k, 1 + (n + k) % 4)) for k, name in enumerate(names)}
        for n in range(10)
    ]


def trained(folder, kind, trainer_class, data, resume=None, **options):
    """The metrics of each step, and of an evaluation after the last."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}

    def model():
        set_seed(0)
        return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes))

    config = getattr(trl, f"{kind}Config")(
        str(folder / "out"),
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
        learning_rate=0.02,
        logging_steps=1,
        num_train_epochs=2,
        save_steps=2,
        train_sampling_strategy="sequential",
        **options,
    )
    others = {"ref_model": model()} if kind == "DPO" else {}
    trainer = trainer_class(
        model(), args=config, train_dataset=data, processing_class=tokenizer, **others
    )
    trainer.train(resume and str(folder / "out" / f"checkpoint-{resume}"))
    lines = [line for line in trainer.state.log_history if "loss" in line]
    evaluated = {name.removeprefix("eval_"): v for name, v in trainer.evaluate(data).items()}
    return [{name: line[name] for name in METRICS if name in line} for line in (*lines, evaluated)]


def recipe_for(folder, kind, *middle):
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    completion = PAIR if kind == "DPO" else "completion"
    recipe = ReadJson(folder / "rows.jsonl")
    for stage in middle:
        recipe = recipe | stage
    return recipe | Tokenize(tokenizer, prompt="prompt", completion=completion, add_eos=True)


@pytest.fixture
def folder(tmp_path, tokenizer):
    save_encoder(tmp_path / "tokenizer", tokenizer)
    return tmp_path


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("kind", "ours"), [("SFT", SFTTrainer), ("DPO", DPOTrainer)])
def test_each_step_equals_that_of_trl(folder, kind, ours, chat):
    write_json(folder / "rows.jsonl", rows := rows_for(kind, chat))
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    theirs = trained(folder, kind, getattr(trl, f"{kind}Trainer"), Dataset.from_list(rows), **sizes)
    recipe = recipe_for(folder, kind) | Batch(4, "pad") | Collate()
    steps = trained(folder, kind, ours, recipe)
    assert len(steps) == 7 and steps[:-1] == [pytest.approx(line, abs=1e-4) for line in theirs[:-1]]
    assert steps[-1]["loss"] == pytest.approx(theirs[-1]["loss"], abs=0.02)
    resumed = trained(folder, kind, ours, recipe, resume=4)
    assert [line["loss"] for line in resumed] == pytest.approx([line["loss"] for line in steps])


@pytest.mark.parametrize(("kind", "ours"), [("SFT", SFTTrainer), ("DPO", DPOTrainer)])
def test_a_resume_replays_no_row(folder, kind, ours):
    write_json(folder / "rows.jsonl", rows_for(kind, chat=False))
    seen = []
    noted = Map(lambda _, index: seen.append(index) or {}, with_index=True)
    recipe = recipe_for(folder, kind, noted) | Batch(4) | Collate()
    trained(folder, kind, ours, recipe)
    seen.clear()
    trained(folder, kind, ours, recipe, resume=4)
    assert seen == [*range(4, 10), *range(10)]  # the rest of the second epoch, then the evaluation


def job(folder, kind):
    """Rank 1 has nothing but filler."""
    early = Filter(lambda row: row["n"] < 5)
    recipe = recipe_for(folder, kind, SplitByNode(), early) | Batch(2) | Collate()
    return trained(folder, kind, {"SFT": SFTTrainer, "DPO": DPOTrainer}[kind], recipe)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_filler_stays_out_of_the_metrics(torchrun, folder, kind):
    rows = rows_for(kind, chat=False)
    write_json(folder / "rows.jsonl", [row | {"n": n} for n, row in enumerate(rows)])
    ours = torchrun(job, 2, kind)[1]
    own = getattr(trl, f"{kind}Trainer")
    theirs = trained(folder, kind, own, Dataset.from_list(rows[:5]), per_device_train_batch_size=2)
    assert len(ours) == len(theirs)
    for line in (*ours, *theirs) if kind == "DPO" else ():
        del line["loss"]  # a mean over the ranks, of which one has no rows
    assert ours[:-1] == [pytest.approx(line, abs=2e-3) for line in theirs[:-1]]


def test_what_the_recipe_decides_is_refused(folder):
    write_json(folder / "rows.jsonl", rows_for("SFT", chat=False))
    recipe = recipe_for(folder, "SFT") | Batch(2) | Collate()
    with pytest.raises(ValueError, match="packing does not work with a recipe: add Pack"):
        trained(folder, "SFT", SFTTrainer, recipe, packing=True)
    with pytest.raises(ValueError, match="DPOTrainer needs pairs"):
        trained(folder, "DPO", DPOTrainer, recipe)
