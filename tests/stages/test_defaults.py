"""What a recipe with no options does, where an easy default would be wrong."""

import datetime
import decimal
import json
import math
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from pipeline import EvenfeedWarning, Loader
from stages import (
    Batch,
    Cache,
    Collate,
    Filter,
    FromDataset,
    FromIterable,
    GlobalBatch,
    Map,
    Mix,
    Pack,
    ReadJson,
    ReadParquet,
    Shuffle,
    SplitByNode,
    Take,
    Tokenize,
)
from tests.helpers import CHAT, WORDS, plain, plains, real, source

QUESTION, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def words(ids):
    return " ".join(WORDS[n] for n in map(int, ids) if n != -100)


def wrapped(tokenizer, frame=None, template=CHAT, **options):
    if frame:
        special = [(word, WORDS.index(word)) for word in ("<s>", "</s>")]
        tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=special)
    options = {"eos_token": "</s>", **options}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **options)


# Special tokens.


def test_packed_texts_end_in_one_eos(tokenizer, write, tmp_path):
    tokens = ReadParquet(write.tables({"text": ["a b", "c </s>"]})) | Tokenize(tokenizer)
    for rows in (tokens, tokens | Cache(tmp_path / "kept"), Mix({"a": tokens}), Mix([tokens])):
        assert [words(pack["input_ids"]) for pack in rows | Pack(9)] == ["a b </s> c </s>"]
    assert [words(row["input_ids"]) for row in tokens] == ["a b", "c </s>"]
    assert words(next(iter(tokens | Take(1) | Pack(9, separator=2)))["input_ids"]) == "a b <s>"
    with pytest.raises(ValueError, match="a second EOS"):
        len(source({"text": "a"}) | Tokenize(tokenizer, add_eos=True) | Pack(9, separator=3))


def test_packing_needs_an_eos_or_a_bos(tokenizer):
    rows = source({"text": "a"}, {"text": "b"})
    with pytest.raises(ValueError, match=r"no EOS token.*add_eos=False"):
        len(rows | Tokenize(wrapped(tokenizer, eos_token=None)) | Pack(9))
    (pack,) = rows | Tokenize(wrapped(tokenizer, "<s> $A", eos_token=None)) | Pack(9)
    assert words(pack["input_ids"]) == "<s> a <s> b"


def test_nothing_adds_a_second_bos_or_eos(tokenizer):
    framing, texts = wrapped(tokenizer, "<s> $A </s>"), ["a b", "<s> a b", "<s> a b </s>"]
    rows = source(*({"text": text, "end": text.removeprefix("<s> ")[2:]} for text in texts))
    assert {words(row["input_ids"]) for row in rows | Tokenize(framing)} == {"<s> a b </s>"}
    cut = Tokenize(framing, max_length=3)
    assert {words(row["input_ids"]) for row in rows | cut} == {"<s> a </s>"}
    pairs = (
        rows
        | Map(lambda _: {"text": "<s> a "})
        | Tokenize(framing, prompt="text", completion="end")
    )
    assert {(words(r["input_ids"]), words(r["labels"])) for r in pairs} == {
        ("<s> a b </s>", "b </s>")
    }


@pytest.mark.parametrize("cut", ["left", "right"])
@pytest.mark.parametrize("pad", ["left", "right"])
def test_collate_cuts_and_pads_as_the_tokenizer_would(tokenizer, write, cut, pad):
    options = {"pad_token": "<pad>", "truncation_side": cut, "padding_side": pad}
    framing, texts = wrapped(tokenizer, "<s> $A </s>", **options), ["a", "a b c d", "e f g"] * 2
    collate = Collate(4, truncation_side=cut, padding_side=pad)
    batches = ReadParquet(write.tables({"text": texts})) | Tokenize(framing) | Batch(3) | collate
    expected = framing(texts[:3], truncation=True, padding=True, max_length=4)["input_ids"]
    assert [batch["input_ids"] for batch in plains(batches)] == [expected] * 2


def test_the_pad_id_and_side_are_the_tokenizers_or_are_asked_for(tokenizer):
    rows = source({"text": "a", "label": 0}, {"text": "a b", "label": 1})
    (batch,) = rows | Tokenize(wrapped(tokenizer)) | Batch(2) | Collate()
    assert words(batch["input_ids"][0]) == "a </s>"
    with pytest.raises(ValueError, match="needs padding_side"):
        len(rows | Tokenize(wrapped(tokenizer, padding_side="left")) | Batch(2) | Collate())
    unknown = rows | Map(lambda row: {"input_ids": [5] * len(row["text"])})
    with pytest.raises(ValueError, match="needs pad_id"):
        list(unknown | Batch(2) | Collate())
    assert len(list(iter(unknown | Batch(1) | Collate()))) == 2  # nothing is padded
    with pytest.raises(ValueError, match="encoder would see"):
        rows | Tokenize(tokenizer, prompt="a", completion="b") | Batch(1) | Collate(seq2seq=True)


# Conversations.


def chat_of(tokenizer, row, template=CHAT, **options):
    stage = Tokenize(wrapped(tokenizer, template=template), messages="m", **options)
    (made,) = source({"m": [QUESTION, ANSWER], **row}) | stage
    return words(made["input_ids"]), words(made["labels"])


@pytest.mark.parametrize("stored", ["parquet", "json"])
def test_the_usual_columns_reach_the_template_and_the_census(tokenizer, write, stored):
    template = "{% for t in tools or [] %}{{ t.name }} {% endfor %}{{ word }} " + CHAT
    row = {"m": [QUESTION, ANSWER], "tools": [{"name": "c"}], "chat_template_kwargs": {"word": "d"}}
    folder = write.tables(pa.Table.from_pylist([row]))
    (folder / "_rows.jsonl").write_text(json.dumps(row))
    rows = ReadParquet(folder) if stored == "parquet" else ReadJson(folder / "_rows.jsonl")
    for options, start in [({}, "c d user"), ({"tools": False, "template_kwargs": False}, "user")]:
        packs = (
            rows
            | Tokenize(wrapped(tokenizer, template=template), messages="m", **options)
            | Pack(99)
        )
        assert len(packs) == 1 and words(next(iter(packs))["input_ids"]).startswith(start)


def test_a_system_column_is_added_unless_there_is_a_system_turn(tokenizer):
    expected = "system c </s> user a </s> assistant b </s>", "b </s>"
    assert chat_of(tokenizer, {"system": "c"}, system="system") == expected
    turns = [{"role": "system", "content": "c"}, QUESTION, ANSWER]
    assert chat_of(tokenizer, {"system": "d", "m": turns}, system="system") == expected


@pytest.mark.parametrize("key", ["weight", "train", "loss", "loss_mask", "loss_weight", "masked"])
def test_each_key_for_a_weight(tokenizer, key):
    off, on = ({key: each == (key == "masked")} for each in (True, False))
    turns = [QUESTION, ANSWER | off, QUESTION, ANSWER | on | {"content": "c"}]
    assert chat_of(tokenizer, {"m": turns})[1] == "c </s>"


def test_parts_calls_and_single_messages_as_data_sets_have_them(tokenizer):
    parts = [
        turn | {"content": [{"type": "text", "value": turn["content"]}]}
        for turn in (QUESTION, ANSWER)
    ]
    assert chat_of(tokenizer, {"m": parts}) == chat_of(tokenizer, {})
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }} {% endfor %}</s>"
    template = CHAT.replace("</s>", calls).replace(
        "m.role }}", "m.role.replace('tool', 'system') }}"
    )
    asked = [{"role": "tool_call", "content": json.dumps({"name": name})} for name in "cd"]
    turns = [QUESTION, *asked, {"role": "tool_response", "content": "e"}, ANSWER]
    assert chat_of(tokenizer, {"m": turns}, template)[1] == "c d </s> b </s>"
    pair = source({"p": [QUESTION], "good": ANSWER, "bad": ANSWER | {"content": "c"}})
    (row,) = pair | Tokenize(wrapped(tokenizer), prompt="p", completion=["good", "bad"])
    assert [words(row["good_labels"]), words(row["bad_labels"])] == ["b </s>", "c </s>"]


def test_reasoning_that_the_template_cuts_from_the_last_answer_is_refused(tokenizer):
    template = CHAT.replace("m.content", "m.content.split('</think>')[-1]")
    thought = ANSWER | {"content": "<think>h</think>b"}
    assert (
        chat_of(tokenizer, {"m": [QUESTION, thought, QUESTION, ANSWER]}, template)[1]
        == "b </s> b </s>"
    )
    with pytest.raises(ValueError, match=r"reasoning in the last answer.*drop=\['reasoning'\]"):
        chat_of(tokenizer, {"m": [QUESTION, thought]}, template)


def test_a_template_has_no_clock_until_a_date_is_stated(tokenizer):
    day = "{{ 'c' if strftime_now('%d') == '05' else 'd' }} "
    guarded = "{% if strftime_now is defined %}" + day + "{% endif %}" + CHAT
    assert chat_of(tokenizer, {}, guarded) == chat_of(tokenizer, {})
    assert chat_of(tokenizer, {}, guarded, date=datetime.date(2025, 1, 5))[0].startswith("c user")
    with pytest.raises(ValueError, match=r"strftime_now.*date="):
        chat_of(tokenizer, {}, day + CHAT)


def test_the_prompt_of_a_pair_of_texts_is_there_once(tokenizer):
    prompt = "a b c d e f g h a b c "
    pair = source({"p": prompt, "x": prompt + "d", "y": prompt + "e"})
    (row,) = pair | Tokenize(tokenizer, prompt="p", completion=["x", "y"])
    assert (words(row["x_input_ids"]), words(row["x_labels"])) == (prompt + "d </s>", "d </s>")


# Collating.


@pytest.mark.parametrize(
    "columns",
    [{"labels": [0.5] * 7}, {"labels": [[0, 1]] * 7}, {"label": [decimal.Decimal(1)] * 7}],
)
def test_filler_that_a_loss_would_count_is_left_out_unless_shapes_are_promised(write, columns):
    rows = ReadParquet(write.tables({"id": range(7), **columns})) | SplitByNode(1, 2)
    for collate in (Collate(), Collate(fn=torch.utils.data.default_collate)):
        if collate.fn and "label" in columns:
            continue
        assert [batch.valid.tolist() for batch in rows | Batch(4) | collate] == [[True] * 3]
    assert next(iter(rows | Batch(4, "pad") | Collate())).valid.tolist() == [True] * 3 + [False]
    mixed = Mix({"a": rows | Batch(4) | Collate()})
    assert [batch.valid.tolist() for batch in mixed] == [[True] * 3]


@pytest.mark.parametrize("kind", ["arrow", "objects"])
def test_nothing_numeric_is_dropped(write, kind):
    vectors = [(1, None, None, [1.0, 2.0]), (0, 2, [1], [4.0])]
    table = {
        "price": [decimal.Decimal("1.5"), None],
        "age": [None, 31.0],
        "seen": [
            {"name": "a", "at": {"x": 1.0}, "path": [1]},
            {"name": "b", "at": {"x": 2.0}, "path": [2, 3]},
        ],
        "things": [[{"area": 1.0}], [{"area": 2.0}]],
        "features": [
            dict(zip(("type", "size", "indices", "values"), v, strict=True)) for v in vectors
        ],
    }
    rows = (
        ReadParquet(write.tables(table))
        if kind == "arrow"
        else source(*pa.table(table).to_pylist())
    )
    (batch,) = Loader(rows | Batch(2) | Collate())
    expected = {
        "price": [1.5, math.nan],
        "age": [math.nan, 31.0],
        "seen": {
            "at": {"x": [1.0, 2.0]},
            "path": [[1, 0], [2, 3]],
            "path_attention_mask": [[1, 0], [1, 1]],
        },
        "things": {"area": [[1.0], [2.0]], "area_attention_mask": [[1], [1]]},
        "features": [[1.0, 2.0], [0.0, 4.0]],
    }
    np.testing.assert_equal(dict(batch.apply(torch.Tensor.tolist)), expected)


def test_all_batches_have_the_same_masks():
    def picture(boxes):
        found = {"boxes": np.ones((boxes, 4), np.float32), "class_labels": [1] * boxes}
        return {"pixel_values": np.zeros((3, 4, 4)), "image": np.zeros((4, 4)), **found}

    batches = plains(source(*map(picture, (1, 2, 2, 2, 0))) | Batch(2) | Collate())
    assert [batch["attention_mask"] for batch in batches] == [[[1, 0], [1, 1]], [[1, 1]] * 2, [[]]]
    assert batches[0]["class_labels"] == [[1, -100], [1, 1]] and len(batches[0]) == 7
    (whisper,) = source({"input_features": np.zeros((80, 3000))}) | Batch(1) | Collate(448)
    assert {name: each.shape for name, each in whisper.items()} == {"input_features": (1, 80, 3000)}


def test_a_column_is_per_token_in_all_batches_or_in_none(write):
    def widths(lengths, other):
        table = {"input_ids": [[1] * n for n in lengths], "x": [[0.5] * other(n) for n in lengths]}
        collate = Collate(9, columns=["input_ids", "x"], padding="max_length")
        return [
            batch["x"].shape[1] for batch in ReadParquet(write.tables(table)) | Batch(2) | collate
        ]

    assert widths([5, 5, 7, 7], lambda _: 7) == [7, 7]
    assert widths([5, 6, 7, 7], lambda n: n) == [9, 9]
    with pytest.raises(ValueError, match=r"cannot tell whether to cut and pad 'x'.*per_row"):
        widths([7, 7], lambda _: 7)


def test_floats_beside_ids_are_cut_with_them_only_if_there_is_one_for_each(write):
    table = {
        "history": [[1] * 2, [1] * 5],
        "ratings": [[0.5] * 2, [0.5] * 5],
        "user": [[0.5] * 7] * 2,
    }
    (batch,) = ReadParquet(write.tables(table)) | Batch(2) | Collate(3)
    assert [batch[name].shape[1] for name in table] == [3, 3, 7]


def test_a_models_inputs_are_carried_and_a_rows_data_is_not():
    row = {"input_ids": [3], "pixel_values": np.ones((3, 2, 2)), "start_positions": 0, "score": 0.5}
    (batch,) = source(row | {"image": {"bytes": b""}}) | Batch(1) | Collate()
    assert sorted(batch) == ["attention_mask", "input_ids", "pixel_values", "start_positions"]


def test_packs_carry_their_bounds_unless_columns_says_otherwise():
    packs = source(*({"input_ids": [1] * n} for n in (2, 3, 2))) | Pack(4) | Batch(2)
    batch = plain(next(iter(packs | Collate())))
    assert batch["cu_seq_lens_q"] == batch["cu_seq_lens_k"] == [0, 2, 4, 5, 7, 8]
    assert (batch["max_length_q"], batch["use_cache"]) == (2, False)
    assert list(next(iter(packs | Collate(columns=["input_ids"])))) == ["input_ids"]
    assert next(iter(packs | Collate(columns=["use_cache"]))) == {"use_cache": False}


# Which rows come.


@pytest.mark.parametrize("kind", ["arrow", "objects"])
def test_dedup_keeps_the_members_of_lists_apart(write, kind):
    draw = random.Random(0)
    table = {
        "pos": [draw.randrange(900) for _ in range(200)],
        "negs": [draw.sample(range(900), draw.randrange(12)) for _ in range(200)],
        "kind": [n % 2 for n in range(200)],
    }
    rows = (
        ReadParquet(write.tables(table))
        if kind == "arrow"
        else source(*pa.table(table).to_pylist())
    )
    for _ in ("cold", "warm"):
        batches = list(rows | Batch(4, dedup=["pos", "negs"], by="kind"))
        for batch in batches:
            each = [{pos, *negs} for pos, negs in zip(batch["pos"], batch["negs"], strict=True)]
            assert len(set.union(*each)) == sum(map(len, each)) and len(set(batch["kind"])) == 1
        assert sorted(n for batch in batches for n in batch.index) == list(range(200))


def test_token_ids_are_one_value_to_dedup():
    rows = source({"input_ids": [1, 2]}, {"input_ids": [1, 3]})
    assert len(rows | Batch(2, dedup="input_ids")) == 1


@pytest.mark.parametrize("named", [False, True])
def test_a_source_that_is_used_in_part_goes_on_or_is_refused(write, named):
    def mix(*sources):
        if named:
            return Mix(dict(zip("ab", sources, strict=True)), {"a": 1, "b": 1}, "first")
        return Mix(sources, [1, 1], "first")

    large, small = ReadParquet(write(40)), ReadParquet(write.tables({"id": [-1] * 10}))
    loader = Loader(mix(large, small) | SplitByNode() | Shuffle() | Batch(5))
    assert sorted(n for _ in range(4) for n in real(loader) if n >= 0) == list(range(40))
    assert real(mix(large, small).at_epoch(1)) == real(mix(large, small))  # as in an evaluation
    with pytest.raises(ValueError, match="same first rows"):
        list(mix(large, small | Shuffle()).at_epoch(1))


def test_equal_sources_of_a_list_are_shuffled_apart(write):
    rows = ReadParquet(write(30)) | Shuffle()
    found = [row.index for row in Mix([rows, rows])]
    assert [n for n in found if n < 30] != [n - 30 for n in found if n >= 30]


def test_an_iterable_must_give_the_same_values_in_each_pass():
    def tensors():
        return ({"x": torch.arange(9)[n : n + 2].clone(), "s": {"a", str(n)}} for n in range(5))

    assert len(list(iter(FromIterable(tensors)))) == 5
    noisy = FromIterable(lambda: ({"x": torch.rand(2)} for _ in range(5)), length=5)
    list(noisy)
    for rows in (noisy, FromIterable(noisy.factory)):
        with pytest.raises(ValueError, match="other rows, or another order"):
            list(rows)


def test_tables_items_and_transforms_are_data_sets():
    table = {"id": [1, 2, 3], "text": ["a", "b", "c"]}
    expected = pa.table(table).to_pylist()
    for given in (pa.table(table), pd.DataFrame(table, index=[7, 3, 5]), expected):
        rows = FromDataset(given)
        assert list(rows) == expected and sorted(real(rows | Shuffle(window="all"))) == [1, 2, 3]
    kept = Filter(lambda row: row["id"] > 1)
    assert [len(FromDataset(pa.table({"id": [n, 2]})) | kept) for n in (1, 2)] == [1, 2]
    dataset = Dataset.from_dict(table)
    tenfold = dataset.with_transform(lambda rows: {"id": [10 * n for n in rows["id"]]})
    assert list(FromDataset(tenfold)) == list(tenfold)
    assert list(FromDataset(dataset.with_format("torch", ["id"]))) == [{"id": n} for n in (1, 2, 3)]
    with pytest.raises(TypeError, match="a dict for each row"):
        list(FromDataset([(1, 2)]))


@pytest.mark.parametrize("batched", [False, True])
def test_an_edit_in_place_is_heeded(write, batched):
    def edit(given):
        given["id"] = [-1] * len(given["id"]) if batched else -1
        for tags in given["tags"] if batched else [given["tags"]]:
            tags.append("new")

    table = {"id": [1], "tags": [["old"]], "small": pa.array([0.5], pa.float32())}
    rows = ReadParquet(write.tables(table)) | Map(edit, batched)
    assert list(rows) == [{"id": -1, "tags": ["old", "new"], "small": 0.5}]
    assert next(iter(rows | Batch(1) | Collate()))["small"].dtype == np.float32


def test_a_column_that_only_some_rows_have_can_be_removed(tmp_path):
    lines = [{"id": n, **({"extra": 1} if n == 3000 else {})} for n in range(3001)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for rows in (ReadJson(path), source(*lines)):
        assert all(list(row) == ["id"] for row in rows | Map(lambda _: {}, remove_columns="extra"))


def test_a_warning_has_a_category_and_points_at_the_users_line(write):
    rows = ReadParquet(write(9))
    failing = rows | Map(lambda row: {"x": 1 / row["id"]}, on_error="filler", threads=2)
    for recipe in (failing | Filter(bool), rows | SplitByNode(0, 3) | GlobalBatch(6)):
        with pytest.warns(EvenfeedWarning) as caught:
            list(recipe)
        assert {each.filename for each in caught} == {__file__}
