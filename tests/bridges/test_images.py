"""Conversations with images. The oracle is the processor and the model on each one alone."""

import functools
import io
import itertools
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
import trl
from PIL import Image
from transformers.image_utils import load_image

from pipeline import Loader
from pipeline.bridges.common import watching
from pipeline.bridges.documents import documents_apart
from pipeline.bridges.positions import document_positions
from pipeline.bridges.transformers import Trainer
from pipeline.bridges.trl import SFTTrainer
from pipeline.cli.peek import describe_item, tokenizer_of
from recipes import tiny_vlm
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    GlobalBatch,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Tokenize,
)
from stages.tokenize import pictures
from tests.bridges.test_documents import flashlike
from tests.bridges.test_settings import QUIET, own_accelerator  # noqa: F401
from tests.helpers import plains, source

pytestmark = pytest.mark.frameworks

ROWS = tiny_vlm.questions(7, (12, 70))
built = functools.cache(tiny_vlm.build)


def tokenized(kind, rows):
    return rows | Tokenize(built(kind)[0], messages="messages", images="images")


@pytest.fixture
def rows(write):
    return ReadParquet(write.tables(pa.Table.from_pylist(ROWS), group=3))


def alone(kind, row):
    """The processor's fields, with labels on the answer and its end."""
    processor = built(kind)[0]
    images = [load_image(Image.open(io.BytesIO(each["bytes"]))) for each in row["images"]]
    text = processor.apply_chat_template(row["messages"])
    fields = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
    labels, answer = fields["input_ids"].clone(), row["messages"][-1]["content"][0]["text"]
    labels[:, : -len(answer) - 1] = -100
    return {**fields, "labels": labels}


def summed_loss(model, batch):
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    targets = batch["labels"][:, 1:]
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, targets, reduction="sum")


@pytest.mark.parametrize("kind", tiny_vlm.KINDS)
def test_the_fields_are_the_processors(kind, rows):
    for found, row in zip(tokenized(kind, rows), ROWS, strict=True):
        for name, expected in alone(kind, row).items():
            per_token = expected.shape == (1, len(found["input_ids"]))
            if name != "attention_mask":
                assert np.array_equal(found[name], expected[0] if per_token else expected), name
        assert row["images"] or found["pixel_values"] is None


ENDINGS = {
    "padded": Batch(3, "pad") | Collate(),
    "one by one": Batch(1) | Collate(),
    "by tokens": BatchByTokens(400) | Collate(padding_side="right"),
    "flattened": Batch(3, "pad") | Collate(padding="flatten", pad_to_multiple_of=8),
    "packed": Pack(260, "best_fit") | Batch(2, "pad") | Collate(),
    "after a map": Map(dict) | Pack(260, "best_fit") | Map(dict) | Batch(2) | Collate(),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", tiny_vlm.KINDS)
@torch.no_grad()
def test_the_loss_is_the_sum_over_the_conversations_alone(kind, rows, ending):
    model, loader = built(kind)[1].eval(), Loader(tokenized(kind, rows) | ENDINGS[ending])
    expected = sum(summed_loss(model, alone(kind, row)) for row in ROWS)
    with documents_apart([model], loader):
        torch.testing.assert_close(sum(summed_loss(model, batch) for batch in loader), expected)


@torch.no_grad()
def test_a_loop_of_ones_own_gets_the_positions(rows):
    model = built("qwen2_vl")[1].eval()
    (batch,) = Loader(tokenized("qwen2_vl", rows) | Pack(999, "best_fit") | Batch(1) | Collate())
    expected = sum(summed_loss(model, alone("qwen2_vl", row)) for row in ROWS)
    positions = document_positions(model, batch)
    found = summed_loss(model, {**batch, "position_ids": positions, "use_cache": False})
    torch.testing.assert_close(found, expected)
    assert not torch.equal(positions[0], positions[2])


@pytest.mark.parametrize("kind", tiny_vlm.KINDS)
@pytest.mark.parametrize("trainer", [Trainer, SFTTrainer])
def test_a_trainer_takes_the_step_of_the_conversations_alone(kind, rows, tmp_path, trainer):
    (processor, model), oracle = tiny_vlm.build(kind), tiny_vlm.build(kind)[1]
    each = [alone(kind, row) for row in ROWS]
    targets = sum(int((fields["labels"] != -100).sum()) for fields in each)
    (sum(summed_loss(oracle, fields) for fields in each) / targets).backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "bf16": False, **QUIET}
    config = trl.SFTConfig if trainer is SFTTrainer else transformers.TrainingArguments
    recipe = tokenized(kind, rows | SplitByNode()) | Pack(260, "best_fit") | GlobalBatch(8, 2)
    arguments = config(tmp_path, num_train_epochs=1, save_strategy="no", **options)
    trainer(model, arguments, train_dataset=recipe | Collate(), processing_class=processor).train()
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=2e-5, rtol=0)


def test_a_picture_is_decoded_once_and_not_for_the_census(rows):
    recipe = tokenized("idefics3", rows | Shuffle()) | Pack(260, "best_fit") | Batch(1) | Collate()
    with mock.patch.object(pictures, "decoded", wraps=pictures.decoded) as decoded:
        assert len(recipe) > 1 and not decoded.call_count
        expected = plains(recipe)
        assert decoded.call_count == sum(len(row["images"]) for row in ROWS)
    assert plains(Loader(recipe, 2)) == expected


@pytest.mark.filterwarnings("ignore:To find its place")
def test_with_a_cache_a_mix_and_a_resume(rows, tmp_path):
    ending = Pack(260, "best_fit") | Batch(2) | Collate()
    chats = tokenized("qwen2_vl", rows)
    assert plains(chats | Cache(tmp_path / "kept") | ending) == plains(chats | ending)
    text = source({"text": "plain"}) | Tokenize(built("qwen2_vl")[0].tokenizer)
    mixed = Mix({"chats": chats, "text": text | Map(lambda r: {"labels": r["input_ids"]})}) | ending
    loader = Loader(mixed)
    loader.seek(1)
    assert plains(loader) == plains(mixed)[1:]
    assert sum(len(batch.get("image_grid_thw", ())) for batch in mixed) == 8


def test_a_processor_takes_conversations_without_a_column_of_images():
    text_only = source({"messages": ROWS[3]["messages"]})
    (row,) = text_only | Tokenize(built("qwen2_vl")[0], messages="messages")
    assert row["input_ids"] == alone("qwen2_vl", ROWS[3])["input_ids"][0].tolist()


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
def test_pictures_in_other_forms_and_on_their_side(form):
    image, content = Image.open(io.BytesIO(tiny_vlm.picture("red", 60, 20))), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    image.convert("L").save(content, form, exif=exif)
    expected = alone("qwen2_vl", ROWS[0] | {"images": [{"bytes": content.getvalue()}]})
    answer = ROWS[0]["messages"][1]["content"][0]["text"]
    for images, question in [
        (content.getvalue(), "<image>\nWhich colours?"),
        ([Image.open(content)], "Which colours?"),
    ]:
        messages = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        (row,) = tokenized("qwen2_vl", source({"messages": messages, "images": images}))
        assert row["input_ids"] == expected["input_ids"][0].tolist()
        assert np.array_equal(row["pixel_values"], expected["pixel_values"])
        assert row["image_grid_thw"][0, 1] > row["image_grid_thw"][0, 2]


GOOD = ROWS[0]["images"][0]["bytes"]


@pytest.mark.parametrize(
    ("images", "ending", "message"),
    [
        ([GOOD, GOOD], Batch(1), "1 image parts, and the row has 2"),
        ([b"no picture"], Batch(1), "cannot identify"),
        ([GOOD[:-60]], Batch(1), "cannot decode"),
        ([tiny_vlm.picture("red", 99, 99)], Batch(1), "MAX_IMAGE_PIXELS"),
        (["http://127.0.0.1:1/a.png"], Batch(1), "is not followed"),
        ([GOOD], Batch(1) | Collate(9), "cut through the images.*Raise max_length"),
        ([GOOD], Pack(9, "concat"), "cut through the images.*best_fit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(cuts|decompression bomb)")
def test_an_error_names_the_row_and_its_file(write, images, ending, message, monkeypatch):
    recipe = tokenized(
        "llava", ReadParquet(write.tables({"messages": [ROWS[0]["messages"]], "images": [images]}))
    )
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9000)
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        list(recipe | ending)
    assert "source row 0 (in " in str(raised.value)


def test_a_processor_whose_tokens_do_not_follow_from_sizes_is_refused(rows):
    processor = tiny_vlm.build("llava")[0]

    def by_content(self, found, image_idx, **_):
        return "<image>" * (1 + (found["pixel_values"][0].std() > 0.3))

    with (
        mock.patch.object(type(processor), "replace_image_token", by_content),
        pytest.raises(ValueError, match="do not follow from image sizes"),
    ):
        list(rows | Tokenize(processor, messages="messages", images="images"))


def test_peek_shows_an_image_as_one_mark(rows):
    recipe = tokenized("llava", rows) | Batch(1) | Collate()
    lines = describe_item(next(iter(recipe)), tokenizer_of(recipe, None))
    assert "user: <image>(x4)Which" in "".join(lines)


def test_a_vision_tower_is_not_given_the_bounds_of_the_text(monkeypatch, rows):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flashlike", flashlike)
    loader = Loader(tokenized("llava", rows) | Pack(260) | Batch(2) | Collate())
    model, losses = tiny_vlm.build("llava")[1].eval(), []
    for attention in ("sdpa", "flashlike"):
        for config in (model.config, model.config.text_config, model.config.vision_config):
            config._attn_implementation_internal = attention
        with documents_apart([model], loader):
            losses.append([model(**batch).loss.item() for batch in loader])
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


def sharded_job(folder):
    """In the first step only rank 0 has a picture, and in the second only rank 1."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    turns = [
        {"role": r, "content": [{"type": "text", "text": "red"}]} for r in ("user", "assistant")
    ]
    text = {"messages": turns, "images": []}
    rows = source(ROWS[0], text, text, ROWS[1])
    for kind, packs in itertools.product(("llava", "qwen2_vl", "idefics3"), (False, True)):
        split = tokenized(kind, rows) | SplitByNode()
        loader = Loader((split | Pack(260, window=1) if packs else split) | Batch(1) | Collate())
        whole, sharded = (tiny_vlm.build(kind)[1].eval() for _ in range(2))
        sharded.load_state_dict(whole.state_dict())
        layers = (m for name, m in sharded.named_modules() if name.startswith("model.vis"))
        tower = next(layer for layer in layers if isinstance(layer, torch.nn.Linear))
        with watching([whole, sharded], loader):
            fully_shard(tower, mesh=mesh)
            fully_shard(sharded, mesh=mesh)
            for batch in loader:
                outputs = [model(**batch) for model in (whole, sharded)]
                torch.testing.assert_close(outputs[1].logits, outputs[0].logits)
                for output in outputs:
                    output.loss.backward()
        for own, part in zip(whole.parameters(), sharded.parameters(), strict=True):
            expected = torch.zeros_like(own) if own.grad is None else own.grad
            torch.distributed.all_reduce(expected)
            if part.grad is not None or expected.any():
                torch.testing.assert_close(part.grad.full_tensor(), expected / 2)
    return True


def test_a_rank_without_a_picture_keeps_step_under_fsdp(torchrun):
    assert torchrun(sharded_job, 2) == [True, True]
