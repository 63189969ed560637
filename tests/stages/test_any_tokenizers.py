"""Text and prompts, with either major version of `tokenizers`. Nothing here needs transformers."""

import json
import pickle

import pytest
from tokenizers import Tokenizer

from stages import Batch, Collate, FromIterable, Pack, Tokenize

WORDS = ["<unk>", "<pad>", "<s>", "</s>", "▁a", "▁b", "▁c", "a", "b", "c", "▁"]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
BOS, EOS = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<s>", "</s>"))
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
SETTINGS = {
    "version": "1.0",
    "added_tokens": [
        {"id": n, "content": word, "special": True, **FLAGS} for n, word in enumerate(WORDS[:4])
    ],
    "model": {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1.0] for word in WORDS]},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, SPACES]},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [BOS, TEXT, EOS],
        "pair": [TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            w: {"id": w, "ids": [WORDS.index(w)], "tokens": [w]} for w in WORDS[2:4]
        },
    },
    "decoder": SPACES,
}


@pytest.fixture(params=["file", "object"])
def given(request, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path))
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(SETTINGS))
    return path if request.param == "file" else Tokenizer.from_file(str(path))


def tokens(rows, stage, name="input_ids"):
    found = [row[name] for row in FromIterable(lambda: rows) | stage]
    return ["".join(WORDS[n] if n >= 0 else "-" for n in ids) for ids in found]


def test_text(given):
    rows = [{"text": "a bc"}, {"text": ""}]
    assert tokens(rows, Tokenize(given)) == ["<s>▁a▁bc</s>", "<s></s>"]
    assert tokens(rows, Tokenize(given, max_length=3)) == ["<s>▁a</s>", "<s></s>"]
    stage = Tokenize(given, add_special_tokens=False, add_eos=True)
    assert tokens(rows, stage) == ["▁a▁bc</s>", "</s>"]
    assert tokens(rows, pickle.loads(pickle.dumps(stage))) == ["▁a▁bc</s>", "</s>"]


def test_prompts(given):
    rows = [{"p": "a", "c": "b c"}, {"p": "a ", "c": "b"}]
    stage = Tokenize(given, prompt="p", completion="c")
    assert tokens(rows, stage) == ["<s>▁ab▁c</s>", "<s>▁a▁b</s>"]
    assert tokens(rows, stage, "labels") == ["--b▁c</s>", "--▁b</s>"]


def test_packs_are_counted_and_padded(given):
    rows = FromIterable(lambda: [{"text": "a b c"}]) | Tokenize(given, max_length=9)
    (batch,) = rows | Pack(3) | Batch(2) | Collate()
    assert batch["input_ids"].tolist() == [[2, 4, 5], [6, 3, 1]]
