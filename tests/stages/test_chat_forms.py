"""Conversations and preference pairs in the forms that they are published in."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from trl.data_utils import maybe_apply_chat_template, maybe_extract_prompt

from stages import Cache, Map, Pack, ReadParquet, Tokenize
from stages.tokenize.content_key import ContentKey
from tests.helpers import source

TEMPLATE = (
    "{% if terse %}<s>system: Be terse.</s>{% endif %}{% for m in messages %}"
    "{% if m.role != 'system' %}<s>{{ m.role }}: OPEN{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>CLOSE{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
MARKS = {"OPEN": "{% generation %}", "CLOSE": "{% endgeneration %}"}


@pytest.fixture(params=["plain", "marked"])
def wrapper(request):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    template = TEMPLATE.replace("OPEN", "").replace("CLOSE", "")
    if request.param == "marked":
        said = TEMPLATE.partition("OPEN")[2].partition("CLOSE")[0]
        marked = f"{MARKS['OPEN']}{said}{MARKS['CLOSE']}"
        either = f"{{% if m.role == 'assistant' %}}{marked}{{% else %}}{said}{{% endif %}}"
        template = TEMPLATE.replace(f"OPEN{said}CLOSE", either)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def chat(*contents, first=0):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents, first)]


def seen(wrapper, row, prefix=""):
    """The whole text, and the part of it that is learnt."""
    learnt = [token for token in row[f"{prefix}labels"] if token != -100]
    return wrapper.decode(row[f"{prefix}input_ids"]), wrapper.decode(learnt)


CALL = {"name": "tide", "arguments": '{"port": "Oban"}'}
Q, A = chat("Q", "A")


@pytest.mark.parametrize(
    ("messages", "shown", "learnt"),
    [
        ([{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], ["Q", "A"], "A</s>"),
        (
            [Q, {"from": "function_call", "value": json.dumps(CALL)}],
            None,
            'tide{"port": "Oban"}</s>',
        ),
        ([Q, {"role": "assistant", "function_call": CALL}], None, 'tide{"port": "Oban"}</s>'),
        ([Q, A | {"weight": 0}, *chat("R", "B")], ["Q", "A", "R", "B"], "B</s>"),
        (
            [Q, A | {"weight": 1}, Q, A | {"content": "B", "weight": 0}],
            ["Q", "A", "Q", "B"],
            "A</s>",
        ),
        ([Q, A | {"weight": 0}], ["Q", "A"], ""),
        (
            chat(*([{"type": "text", "text": t} for t in ts] for ts in ("QR", "A"))),
            ["QR", "A"],
            "A</s>",
        ),
    ],
)
def test_a_conversation_in_a_published_form(wrapper, messages, shown, learnt, recwarn):
    (row,) = source({"m": messages}) | Tokenize(wrapper, messages="m")
    expected = wrapper.apply_chat_template(chat(*shown or ["Q", learnt[:-4]]), tokenize=False)
    assert seen(wrapper, row) == (expected, learnt) and not recwarn.list


def test_template_arguments_for_all_rows_or_for_each(wrapper):
    rows = source(*({"m": [Q, A], "own": own} for own in ({"terse": True}, None, '{"terse": 1}')))
    for given, expected in (({"terse": True}, [True] * 3), ("own", [True, False, True])):
        found = [
            seen(wrapper, row)
            for row in rows | Tokenize(wrapper, messages="m", template_kwargs=given)
        ]
        assert [("terse" in text, learnt) for text, learnt in found] == [
            (e, "A</s>") for e in expected
        ]


SYSTEM = {"role": "system", "content": "Be kind"}


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"tools": [{"name": "tide"}]}, {"tools": False}, "does not show its tools.*tools=False"),
        ({"system": "Be kind"}, {"system": False}, "system='system'.*system=False"),
        ({"m": [Q, A | {"reasoning": "Hm"}]}, {"drop": "reasoning"}, "the key 'reasoning'"),
        ({"m": [SYSTEM, Q, A]}, {"drop": "system"}, "with the role 'system'.*drop=.'system'"),
        ({"m": chat([{"type": "image"}], "A")}, {"drop": "image"}, "parts of type 'image'"),
        ({"m": [Q, A | {"role": "bot"}]}, {"roles": {"bot": "assistant"}}, "'bot' is unknown"),
        ({"m": [Q, A | {"weight": 0.5}]}, None, "weight=0.5"),
    ],
)
def test_what_does_not_reach_the_text_is_refused_until_it_is_named(wrapper, row, options, message):
    rows = source({"m": [Q, A], **row})
    with pytest.raises(ValueError, match=message):
        list(rows | Tokenize(wrapper, messages="m"))
    if options:
        (made,) = rows | Tokenize(wrapper, messages="m", **options)
        assert seen(wrapper, made)[1] == "A</s>"


def test_a_messages_metadata_is_no_loss(wrapper):
    (row,) = source({"m": [Q, A | {"language": "English"}]}) | Tokenize(wrapper, messages="m")
    assert seen(wrapper, row)[1] == "A</s>"


def test_an_answer_is_packed_with_its_question_unless_that_is_stated(wrapper):
    rows = source(*[{"m": [Q, A]}] * 3) | Tokenize(wrapper, messages="m")
    length = len(next(iter(rows))["input_ids"])
    assert [len(pack["input_ids"]) for pack in rows | Pack(2 * length + 3)] == [2 * length, length]
    assert len(next(iter(rows | Pack(length + 3, "concat")))["input_ids"]) == length + 3
    for strategy in (None, "best_fit"):
        with pytest.raises(ValueError, match="overlong='split' or 'truncate'"):
            list(rows | Pack(length - 1, strategy))
    assert len(rows | Pack(length - 1, overlong="truncate")) == 3
    tokenized_elsewhere = source(*map(dict, rows | Map(dict, remove_columns="m")))
    with pytest.raises(ValueError, match=r"source row 1 from its question"):
        list(tokenized_elsewhere | Pack(length + 3))


WHOLE = {"chosen": chat("Q", "A", "R", "Yes"), "rejected": chat("Q", "A", "R", "No")}
ANSWERS = {name: messages[3:] for name, messages in WHOLE.items()}


@pytest.mark.parametrize(
    ("pair", "for_trl"),
    [
        (WHOLE, None),
        ({"prompt": "R", **WHOLE}, None),
        ({"prompt": chat("Q", "A", "R"), **ANSWERS}, None),
        ({"prompt": chat("Q", "A", "R"), **WHOLE}, WHOLE),
        ({"prompt": "Q", **ANSWERS}, {"prompt": [Q], **ANSWERS}),
        ({"chosen": "The sea is wet", "rejected": "The sea is dry"}, None),
    ],
)
def test_a_pair_is_parted_as_trl_parts_it(wrapper, write, pair, for_trl):
    theirs = maybe_apply_chat_template(maybe_extract_prompt(for_trl or pair), wrapper)
    stage = Tokenize(
        wrapper,
        prompt="prompt" if "prompt" in pair else None,
        completion=list(WHOLE),
        add_eos=False,
    )
    (row,) = ReadParquet(write.tables({name: [value] for name, value in pair.items()})) | stage
    for side in WHOLE:
        assert seen(wrapper, row, f"{side}_") == (theirs["prompt"] + theirs[side], theirs[side])


def test_only_forms_that_were_wrong_have_new_keys(wrapper, write, tmp_path, monkeypatch):
    def shards(rows):
        len(rows | Tokenize(wrapper, messages="m") | Cache(tmp_path / "kept"))
        return len(list(tmp_path.glob("kept/*/*.arrow")))

    sources = [ReadParquet(write(1, m=lambda _: m)) for m in ([Q, A], [Q, A | {"weight": 0}])]
    with monkeypatch.context() as patch:
        patch.setattr(ContentKey, "of", lambda stage, *_: ContentKey(stage, False, frozenset()))
        assert list(map(shards, sources)) == [1, 2]
    assert list(map(shards, sources)) == [2, 3]


def sharegpt(*turns):
    return source({"c": [{"from": who, "value": value} for who, value in turns]})


@pytest.mark.parametrize(
    ("turns", "message"),
    [([], "is empty"), ([("human", "Q"), ("gpt", None)], "from 'gpt' has no value")],
)
def test_what_a_conversation_lacks_is_named_with_the_fix(wrapper, turns, message):
    with pytest.raises(TypeError, match=f"source row 0.*{message}. Drop such rows with Filter"):
        list(sharegpt(*turns) | Tokenize(wrapper, messages="c"))


def test_a_generation_prompt_has_the_templates_ids_and_no_labels():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.helpers import CHAT, WORDS, source

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapper = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=CHAT)
    chat, options = [{"role": "user", "content": "a b"}], {"add_generation_prompt": True}
    (row,) = source({"m": chat}) | Tokenize(wrapper, messages="m", template_kwargs=options)
    assert row == {
        "m": chat,
        "input_ids": wrapper.apply_chat_template(chat, **options)["input_ids"],
    }
