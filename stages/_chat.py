"""Conversations as token ids, with labels on the assistant's turns."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from stages._encoder import Encoder
from stages._tokens import IGNORED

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
    spans = [(0, 0)]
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
        # Some templates write the last turn unlike the others. Then go by the answer's own words.
        content = str(message.get("content", "")).rpartition("</think>")[2].strip()
        asked = str(messages[turn - 1].get("content", "")).strip() if turn else ""
        after = text.find(asked, spans[-1][1])
        start = text.find(content, after + len(asked)) if after >= 0 and content else -1
        if start < 0:
            raise ValueError(
                f"The chat template rewrites message {turn}, so its labels cannot be placed. "
                "Mark the assistant's turns in the template with {% generation %}."
            )
        end, closers = start + len(content), tokenizer.get_added_vocab()
        spans.append(
            (start, end + max((len(c) for c in closers if text.startswith(c, end)), default=0))
        )
    return spans
