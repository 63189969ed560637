"""Every chat template that trl ships, against transformers' text and the templates' own masks."""

import datetime
import functools
import importlib.util
import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stages import ReadParquet, Tokenize

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
# What the assistant wrote begins with Z, and what others wrote with Q.
WORDS = re.compile(r"[QZ][a-z]+[0-9]")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content, *calls, **more):
    calls = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    return said("assistant", content, tool_calls=calls, **more)


def tool(name, **types):
    properties = {key: {"type": kind, "description": "Qtext1"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    described = {"name": name, "description": "Qtext2", "parameters": parameters}
    return {"type": "function", "function": described}


ASK, AGAIN = said("user", "Qask1?"), said("user", "Qask2?")
SAY, MORE = said("assistant", "Zsay1."), said("assistant", "Zsay2.")
THINK = {"reasoning_content": "Zthink1."}
TIDE, MOON = ("tide", {"port": "Zport1"}), ("moon", {"day": 3, "place": {"town": "Ztown1"}})
CHATS = {
    "plain": [[ASK, SAY], [ASK, SAY, AGAIN, MORE], [said("system", "Qrule1"), ASK, SAY, AGAIN]],
    "reasoning": [
        [ASK, SAY | THINK],
        [ASK, SAY | THINK, AGAIN, MORE | {"reasoning_content": "Zthink2"}],
    ],
    "tools": [
        [ASK, calling("", TIDE)],
        [ASK, calling("", TIDE), said("tool", "Qresult1"), SAY],
        [ASK, calling("", MOON, **THINK), said("tool", "Qresult1"), SAY, AGAIN, MORE],
    ],
    "several calls": [
        [ASK, calling("Zsay3", TIDE, MOON), said("tool", "Qresult1"), said("tool", "Qresult2"), SAY]
    ],
}
TOOLS = [tool("tide", port="string"), tool("moon", day="integer", place="object")]


@functools.cache
def tokenizer_for(name):
    """Bytes, and the template's tags as special tokens."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tags = re.findall(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]", TEMPLATES[name])
    backend.add_special_tokens(["<s>", "</s>", *tags])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES[name]
    )


def rendered(tokenizer, chat, tools):
    try:
        return tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
    except (TemplateError, TypeError):  # not every template takes every kind of conversation
        return None


# These tests are about the labels of what a template does show, on the day of transformers' text.
DROPPED = ["assistant", "reasoning", "system", "tool", "tool_calls", "user"]
LENIENT = {"date": datetime.date.today(), "drop": DROPPED}


def learnt_runs(tokenizer, ids, learnt):
    runs = re.finditer("1+", "".join("01"[bool(each)] for each in learnt))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs]


def with_parts(chat):
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]


def encoded(write, name, kind, **options):
    """For each conversation that the template takes: itself, its tools and its row."""
    tokenizer, tools = tokenizer_for(name), None if kind in ("plain", "reasoning") else TOOLS
    chats = CHATS[kind]
    if "Zsay1" not in (rendered(tokenizer, [ASK, SAY], None) or ""):
        chats = map(with_parts, chats)
    chats = [chat for chat in chats if rendered(tokenizer, chat, tools)]
    shows_tools = "tools" in TEMPLATES[name]
    if chats:
        table = pa.table({"m": chats, "t": [json.dumps(tools)] * len(chats)})
        rows = ReadParquet(write.tables(table)) | Tokenize(
            tokenizer, messages="m", tools=shows_tools and "t", **LENIENT, **options
        )
        for chat, row in zip(chats, rows, strict=True):
            learnt = [label != -100 for label in row["labels"]]
            yield chat, tools, row["input_ids"], learnt_runs(tokenizer, row["input_ids"], learnt)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_words_are_learnt_and_no_others(write, name):
    tokenizer, seen = tokenizer_for(name), 0
    for kind in CHATS:
        for chat, tools, ids, runs in encoded(write, name, kind):
            text, seen = rendered(tokenizer, chat, tools), seen + 1
            assert tokenizer.decode(ids) == text
            shown = [word for word in WORDS.findall(text) if word[0] == "Z"]
            marks = "endgeneration" in TEMPLATES[name]
            if marks and "Zthink" not in "".join(runs):  # its own marks may leave reasoning out
                shown = [word for word in shown if "Zthink" not in word]
            assert WORDS.findall("".join(runs)) == shown, (text, runs)
            oracle = f"{name}_training"
            if (
                not marks
                and oracle in TEMPLATES
                and rendered(tokenizer_for(oracle), chat, tools) == text
            ):
                marked = tokenizer.apply_chat_template(
                    chat, tools, chat_template=TEMPLATES[oracle], return_assistant_tokens_mask=True
                )
                theirs = learnt_runs(tokenizer, ids, marked["assistant_masks"])
                if WORDS.findall("".join(theirs)) == shown:
                    assert trimmed(runs) == trimmed(theirs), text
    assert seen


def trimmed(runs):
    """Templates differ in whether blank space and an empty thought count as the answer."""
    return "".join(re.sub(r"^(\s|</?think>)+", "", run).strip() for run in runs).replace("\n", "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_last_turn_alone(write, name):
    _, (*_, runs), _ = [*encoded(write, name, "plain", learn="last"), None][:3]
    assert WORDS.findall("".join(runs)) == ["Zsay2"]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7", "deepseek_r1_distill", "phi3"])
@pytest.mark.parametrize("answer", ["!!", "", "<b>", "Qask1?"])
def test_an_answer_without_words_of_its_own(write, name, answer):
    tokenizer, chats = (
        tokenizer_for(name),
        [[ASK, said("assistant", a), AGAIN, MORE] for a in ("Z", answer)],
    )
    rows = ReadParquet(write.tables({"m": chats})) | Tokenize(tokenizer, messages="m", **LENIENT)
    usual, odd = (
        learnt_runs(tokenizer, row["input_ids"], [label != -100 for label in row["labels"]])
        for row in rows
    )
    assert odd == [usual[0].replace("Z", answer), usual[1]]
