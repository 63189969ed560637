import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from pipeline import Loader
from stages import Batch, Collate, ReadParquet, Tokenize
from tests.helpers import CHAT, WORDS, plains, source

X = -100
MARKED = CHAT.replace(
    "{{ m.content }} </s>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s>{% endgeneration %}"
    "{% else %}{{ m.content }} </s>{% endif %}",
)
# Like templates that show the reasoning of the last turn only.
UNSTABLE = CHAT.replace(
    "{{ m.content }} </s>", "{% if loop.last %}h {% endif %}{{ m.content }}</s>"
)


def fast(tokenizer, **options):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", **options
    )


def framed(tokenizer):
    special = [("<s>", 2), ("</s>", 3)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    return tokenizer


def test_every_form_of_tokenizer(tokenizer, tmp_path):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    fast(tokenizer).save_pretrained(tmp_path / "saved")
    for given in (tokenizer, fast(tokenizer), tmp_path / "tokenizer.json", str(tmp_path / "saved")):
        (batch,) = (
            source({"text": "a b"}, {"text": ""})
            | Tokenize(given, add_eos=True)
            | Batch(2)
            | Collate()
        )
        assert batch["input_ids"].tolist() == [[4, 5, 3], [3, 1, 1]]
    with pytest.raises(FileNotFoundError, match="no tokenizer at"):
        len(source({"text": ""}) | Tokenize(tmp_path / "missing.json"))


def test_a_tokenizers_leftover_settings_are_neither_used_nor_changed(tokenizer):
    wrapper = fast(tokenizer)
    wrapper(["a"], padding="max_length", truncation=True, max_length=2)
    before = wrapper.backend_tokenizer.to_str()
    rows = source({"text": "a"}, {"text": "a b c"}) | Tokenize(wrapper)
    assert [row["input_ids"] for row in rows] == [[4], [4, 5, 6]]
    assert wrapper.backend_tokenizer.to_str() == before


def test_a_list_of_columns_gives_prefixes(tokenizer, write):
    rows = ReadParquet(write.tables({"q": ["a"], "d": ["b c"]})) | Tokenize(tokenizer, ["q", "d"])
    assert list(rows) == [{"q": "a", "d": "b c", "q_input_ids": [4], "d_input_ids": [5, 6]}]
    assert rows.meta.schema.names == ["q", "d", "q_input_ids", "d_input_ids"]


def test_special_tokens_survive_a_cut_and_are_not_doubled(tokenizer):
    rows, tokenizer = source({"text": "a b c d"}), framed(tokenizer)
    assert next(iter(rows | Tokenize(tokenizer, max_length=4)))["input_ids"] == [2, 4, 5, 3]
    assert next(iter(rows | Tokenize(tokenizer, add_eos=True)))["input_ids"] == [2, 4, 5, 6, 7, 3]


def test_labels_cover_the_completion_only(tokenizer):
    def encoded(**options):
        (row,) = source({"p": "a b", "c": "c"}) | Tokenize(
            tokenizer, prompt="p", completion="c", **options
        )
        return row["input_ids"], row["labels"]

    assert encoded() == ([4, 5, 6, 3], [X, X, 6, 3])
    assert encoded(add_eos=False) == ([4, 5, 6], [X, X, 6])
    assert encoded(add_eos=True) == ([4, 5, 6, 3], [X, X, 6, 3])
    framed(tokenizer)
    assert encoded() == encoded(add_eos=True) == ([2, 4, 5, 6, 3], [X, X, X, 6, 3])


@pytest.mark.parametrize("template", [CHAT, MARKED, UNSTABLE])
def test_labels_cover_the_assistants_turns_only(tokenizer, write, template):
    turns = [
        ("system", "a"),
        ("user", "b c"),
        ("assistant", "c"),
        ("user", "d"),
        ("assistant", "e f"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    wrapper = fast(tokenizer, chat_template=template)
    (row,) = ReadParquet(write.tables({"messages": [messages]})) | Tokenize(
        wrapper, messages="messages"
    )
    assert row["input_ids"] == wrapper.apply_chat_template(messages, return_dict=True)["input_ids"]
    learnt = wrapper.decode([label for label in row["labels"] if label != X])
    assert learnt == "c </s> e f </s>"
    assert row["labels"].index(6) == 8  # the answer, and not the same word in the question


def test_what_is_not_text_is_named(tokenizer, write):
    with pytest.raises(ValueError, match="'text' has a null in source row 1"):
        list(ReadParquet(write.tables({"text": ["a", None]})) | Tokenize(tokenizer))
    with pytest.raises(TypeError, match="needs text in column 'id', not int64"):
        len(ReadParquet(write(1)) | Tokenize(tokenizer, "id"))
    with pytest.raises(ValueError, match="has a chat template"):
        len(source({"m": []}) | Tokenize(tokenizer, messages="m"))


def test_workers_forked_after_parallel_encoding_do_not_hang(tokenizer, write, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    recipe = (
        ReadParquet(write(99, text=lambda n: "a " * n)) | Tokenize(tokenizer) | Batch(8) | Collate()
    )
    assert plains(recipe) == plains(Loader(recipe, 2, timeout=60))


def test_an_assistant_that_speaks_first(tokenizer):
    wrapper = fast(tokenizer, chat_template="system a b </s> " + CHAT.replace(" </s> ", "</s> "))
    messages = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    (row,) = source({"m": messages}) | Tokenize(wrapper, messages="m", add_eos=True)
    assert row["labels"] == [X] * 5 + [4, 3] + [X] * 3


def test_a_cut_follows_the_tokenizer_and_old_masks_go(tokenizer):
    wrapper = fast(framed(tokenizer), truncation_side="left")
    rows = source({"text": "a b c d", "attention_mask": [1]})
    assert list(rows | Tokenize(wrapper, max_length=4, add_eos=True)) == [
        {"text": "a b c d", "input_ids": [2, 6, 7, 3]}
    ]


def test_conversations_have_labels_under_other_roles_and_are_no_text(tokenizer, write):
    wrapper = fast(tokenizer, chat_template=CHAT)
    turns = [{"role": "human", "content": "a"}, {"role": "gpt", "content": "b"}]
    rows = ReadParquet(write.tables({"chat": [turns], "p": ["a"], "c": ["b"]}))
    (row,) = rows | Tokenize(wrapper, messages="chat")
    assert [WORDS[n] for n in row["labels"] if n != -100] == ["b", "</s>"]
    with pytest.raises(TypeError, match="pass messages='chat'"):
        len(rows | Tokenize(wrapper, "chat"))


def test_each_completion_of_a_pair_is_as_it_would_be_alone(tokenizer):
    def said(role, content):
        return [{"role": role, "content": content}]

    texts = {"p": "a b ", "chosen": "c", "rejected": "d e"}
    chats = {n: said("user" if n == "p" else "assistant", text) for n, text in texts.items()}
    options = {"tokenizer": fast(tokenizer, chat_template=CHAT), "prompt": "p", "add_eos": True}
    for rows in (source(texts), source(chats)):
        (pair,) = rows | Tokenize(**options, completion=["chosen", "rejected"])
        for name, learnt in (("chosen", [6, 3]), ("rejected", [7, 8, 3])):
            (single,) = rows | Tokenize(**options, completion=name)
            assert [pair[f"{name}_{n}"] for n in ("input_ids", "labels")] == [
                single["input_ids"],
                single["labels"],
            ]
            assert [label for label in single["labels"] if label != X] == learnt


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer", "bytes"])
def test_nothing_appears_between_a_prompt_and_its_completion(scheme):
    backend = Tokenizer(
        models.BPE({c: n for n, c in enumerate("Ġn=7" if scheme == "bytes" else "▁n=7")}, [])
    )
    if scheme == "normalizer":
        backend.normalizer = normalizers.Prepend("▁")
    elif scheme == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    (row,) = source({"p": "n=", "c": "7"}) | Tokenize(
        backend, prompt="p", completion="c", add_eos=False
    )
    assert row["input_ids"] == backend.encode("n=7").ids == [0, 1, 2, 3]
    assert row["labels"] == [X, X, X, 3]
