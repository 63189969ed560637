"""Conversations as token ids, with labels on the assistant's turns."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from pipeline.data.fields import IGNORED
from stages.tokenize.encoder import Encoder

_MARK = "\ue000"  # a character that no text has
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")


def encode_chat(encoder: Encoder, messages: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
    """The ids and labels of one conversation."""
    # Arrow gives every message the keys of all, but a template asks whether a key is there.
    messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
    tokenizer: Any = encoder.wrapper
    if _MARKS_TURNS.search(tokenizer.get_chat_template()):
        result = tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True
        )
        ids, learnt = result["input_ids"], np.array(result["assistant_masks"], bool)
    else:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        encoding = encoder.backend.encode(text, add_special_tokens=False)
        ids, learnt = encoding.ids, np.zeros(len(encoding), bool)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        for start, end in _assistant_spans(tokenizer, messages, text):
            learnt |= (np.maximum(ends, starts + 1) > start) & (starts < end)
    return ids, np.where(learnt, ids, IGNORED).tolist()


def _assistant_spans(
    tokenizer: Any, messages: list[dict[str, Any]], text: str
) -> list[tuple[int, int]]:
    """Where each answer is in the text: from the prompt that asks for it to the end of its turn."""
    spans = []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = ""
        if turn:
            prompt = tokenizer.apply_chat_template(
                messages[:turn], tokenize=False, add_generation_prompt=True
            )
        answered = tokenizer.apply_chat_template(messages[: turn + 1], tokenize=False)
        if prompt and text.startswith(prompt) and text.startswith(answered):
            spans.append((len(prompt), len(answered)))
            continue
        # Some templates write the last turn unlike the others. Then see what the answer changes.
        marked = [*messages[:turn], {**message, "content": _MARK}, *messages[turn + 1 :]]
        rendered = tokenizer.apply_chat_template(marked, tokenize=False)
        before, found, after = rendered.partition(_MARK)
        if not found:
            raise ValueError(
                f"The chat template leaves message {turn} out, so its labels cannot be placed. "
                "Mark the assistant's turns in the template with {% generation %}."
            )
        start, end = _alike(before, text), len(text) - _alike(after[::-1], text[::-1])
        closers = (
            len(token) for token in tokenizer.get_added_vocab() if text.startswith(token, end)
        )
        spans.append((start, end + max(closers, default=0)))
    return spans


def _alike(a: str, b: str) -> int:
    """How many leading characters two texts share."""
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
