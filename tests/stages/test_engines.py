"""The quick engine gives the ids that `tokenizers` gives, for each kind that it is used for."""

import collections
import functools
import importlib.util
import itertools
import json
import os
import random
import threading

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers

from pipeline.cli import main
from stages import Tokenize
from stages.tokenize import quick
from tests.helpers import ROOT, source
from tests.test_laws import seeded

ODD = (
    "é e\u0301 ß \u017f İ \u212a 中文 ٣٤ ½ ² Ⅷ 😀 👍🏽 "
    "\u200d \ufeff \x00 \x1d \x85 \xa0 \u2028 \u3000 \U00011f04"
)
PIECES = [
    *ODD.split(" "),
    *["'s", "'S", "'ll", "'", " ", "  ", "\n", "\r\n", "\t", "1", "234", "the", " row", "."],
    *["<s>", "</s>", "<s", "<mask>", " <mask>", "<t>", "<t><t>", "né", "   "],
]
PIECE = st.sampled_from(PIECES) | st.text(max_size=3) | st.text(st.characters(max_codepoint=127))
RUNS = st.tuples(st.sampled_from(PIECES), st.sampled_from([2, 33, 1500])).map(lambda p: p[0] * p[1])
TEXTS = st.lists(st.lists(PIECE | PIECE | RUNS, max_size=9).map("".join), min_size=1, max_size=9)
TURNS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}<s>assistant: {% endif %}"
MARKED = PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")


def of_kind(kind, model):
    steps = [{"trim_offsets": False, **step} for step in quick.KINDS[kind]]
    found = json.loads(Tokenizer(model).to_str())
    found["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    found["normalizer"] = {"type": "NFC"} if kind == "Qwen" else None
    found["model"]["ignore_merges"] = kind == "Llama 3"
    return Tokenizer.from_str(json.dumps(found))


@functools.cache
def trained(kind):
    """As the real one, SmolLM2's lacks a byte, and Llama 3's puts a token in front."""
    tokenizer, rng = of_kind(kind, models.BPE()), random.Random(0)
    pieces = [piece for piece in PIECES if piece != "\x1d"]
    texts = ["".join(rng.choices(pieces, k=30)) for _ in range(300)]
    alphabet = set(pre_tokenizers.ByteLevel.alphabet()) - ({"ĝ"} if kind == "SmolLM2" else set())
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=sorted(alphabet))
    tokenizer.train_from_iterator([*texts, (ROOT / "LICENSE").read_text()], trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens(["<t>", AddedToken("<t><t>", normalized=False), "né", "   "])
    ids = [(name, tokenizer.token_to_id(name)) for name in ("</s>", "<s>")]
    if kind == "Llama 3":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=ids)
    elif kind == "GPT-2":
        tokenizer.post_processor = processors.RobertaProcessing(*ids)
    return tokenizer


@functools.cache
def stage_of(kind, template=None, side="right", splits=False, **options):
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained(kind),
        chat_template=template,
        truncation_side=side,
        split_special_tokens=splits,
    )
    return Tokenize(wrapper, **options)


@pytest.mark.parametrize("kind", quick.KINDS)
@settings(seeded, max_examples=60)
@given(TEXTS, st.sampled_from([(None, "right"), (5, "right"), (5, "left")]), st.booleans())
def test_texts_have_the_same_ids(kind, texts, cut, splits):
    stage = stage_of(kind, None, cut[1], splits, max_length=cut[0])
    assert stage._setup.encoder.engine == "fastokens"
    texts = [f".{text}." if "s>" in text else text for text in texts]  # Tokenize frames none twice
    expected = stage.tokenizer(texts, truncation=bool(cut[0]), max_length=cut[0])["input_ids"]
    assert [row["input_ids"] for row in source(*({"text": t} for t in texts)) | stage] == expected


@pytest.mark.parametrize("kind", quick.KINDS)
@settings(seeded, max_examples=20)
@given(TEXTS, st.sampled_from([PLAIN, MARKED]))
def test_prompts_and_conversations_have_the_same_labels(kind, texts, template):
    pairs = list(itertools.pairwise(f"{text}." for text in ["", *texts]))
    roles = ("user", "assistant")
    chats = [[{"role": r, "content": t} for r, t in zip(roles, p, strict=True)] * 2 for p in pairs]
    rows = source(*({"m": m, "p": p, "c": c} for m, (p, c) in zip(chats, pairs, strict=True)))
    for form in ({"prompt": "p", "completion": "c", "add_eos": False}, {"messages": "m"}):
        ours, theirs = (stage_of(kind, template, engine=e, **form) for e in ("auto", "tokenizers"))
        assert list(rows | ours) == list(rows | theirs)
    if template == MARKED:
        found = theirs.tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True)
        assert [[n != -100 for n in row["labels"]] for row in rows | ours] == found[
            "assistant_masks"
        ]


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", quick.KINDS)
def test_every_character_is_of_the_same_class_to_both(kind):
    """A character joins the one before it only if the pre-tokenizer has left them together."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "a1!Ġ" for second in alphabet]
    vocabulary = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = of_kind(kind, models.BPE(vocabulary, merges))
    varied = [
        *range(0x3400),
        *range(0xA000, 0xAC00),
        *range(0xF900, 0x12000),
        *range(0x1D000, 0x1FC00),
    ]
    codes = (code for code in (*varied, *range(0x3400, 0x110000, 199)) if code >> 11 != 27)
    texts = [f"a{c}\n1{c}\n!{c}\n  {c}" for c in map(chr, codes)]
    encoder = Tokenize(tokenizer)._setup.encoder
    encoder.differences = []
    assert len(encoder._quick.ids(texts)[1]) > 30_000
    encoder.ids(texts)
    assert [f"{ord(text[1]):x}" for text in encoder.differences] == []


def test_another_kind_or_platform_goes_through_tokenizers(tokenizer, monkeypatch):
    def engine(given, **options):
        recipe = source({"text": "a b"}) | Tokenize(given, **options)
        assert next(iter(recipe))["input_ids"] == given.encode("a b").ids
        return recipe.explain().data["stages"][1]["notes"]["engine"]

    spaced = of_kind("GPT-2", trained("GPT-2").model)
    spaced.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert engine(trained("Qwen")) == "fastokens"
    assert {engine(trained("Qwen"), engine="tokenizers"), engine(tokenizer), engine(spaced)} == {
        "tokenizers"
    }
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert engine(trained("Qwen")) == "tokenizers"


def test_a_process_that_is_forked_while_threads_tokenize_can_tokenize():
    encoder, stop = Tokenize(trained("Qwen"))._setup.encoder, threading.Event()
    texts = ["the row 12" * 99] * 99
    expected = encoder.ids(texts).values.tolist()
    busy = (encoder.ids(texts) for _ in iter(stop.is_set, True))
    thread = threading.Thread(target=collections.deque, args=(busy, 0))
    thread.start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(encoder.ids(texts).values.tolist() != expected)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


def test_verify_compares_the_engines(tmp_path, monkeypatch, capsys):
    trained("Qwen").save(str(tmp_path / "t.json"))
    rows = "FromIterable(lambda: [{'text': 'the row'}])"
    job = f"from stages import *\nrecipe = {rows} | Tokenize({str(tmp_path / 't.json')!r})"
    (tmp_path / "job.py").write_text(job)
    assert main(["verify", f"{tmp_path}/job.py:recipe"]) == 0
    ids = quick.Quick.ids
    monkeypatch.setattr(quick.Quick, "ids", lambda self, texts: ids(self, [t[1:] for t in texts]))
    assert main(["verify", f"{tmp_path}/job.py:recipe"]) == 1
    assert "other ids for 'the row'" in capsys.readouterr().out
