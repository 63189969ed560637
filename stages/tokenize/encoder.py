"""A tokenizer from any of the forms that people have one in."""

from __future__ import annotations

import copy
import functools
import importlib.util
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Encoding, Tokenizer

from pipeline.util.jobs import cores, crew_fills_cores

_TEXTS_PER_CORE = 128  # few, since an Encoding is many times the size of its ids
_LONG_TEXT = 128  # characters, from which taking the GIL back for each text costs little
_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>")
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")


def is_tokenizer(value: object) -> bool:
    """Whether `Encoder` takes this."""
    backend = getattr(value, "backend_tokenizer", value)
    return isinstance(backend, (Tokenizer, str, os.PathLike))


class Encoder:
    """Works on a copy, since a tokenizer keeps the padding and truncation that it last used."""

    def __init__(self, given: Any, eos_token: str | None) -> None:
        tokenizer = _load(os.fspath(given)) if isinstance(given, (str, os.PathLike)) else given
        self.wrapper = None if isinstance(tokenizer, Tokenizer) else copy.deepcopy(tokenizer)
        original = tokenizer if self.wrapper is None else tokenizer.backend_tokenizer
        padding, ours = original.padding, tokenizer is original and tokenizer is not given
        self.backend = original if ours else Tokenizer.from_str(original.to_str())
        self.backend.encode_special_tokens = original.encode_special_tokens
        self.backend.no_padding()
        self.backend.no_truncation()
        self._at_once = _TEXTS_PER_CORE * cores()
        if self.wrapper is None:
            self.pad_id = padding["pad_id"] if padding else self._special(_PAD_TOKENS)
            self.eos_id = self._special(_EOS_TOKENS)
        else:
            self.pad_id, self.eos_id = tokenizer.pad_token_id, tokenizer.eos_token_id
        if eos_token is not None:
            self.eos_id = self.backend.token_to_id(eos_token)

    def cut_to(self, length: int) -> None:
        """Truncate from now on, on the side that the tokenizer prefers."""
        side = getattr(self.wrapper, "truncation_side", "right")
        self.backend.enable_truncation(length, direction=side)

    @functools.cached_property
    def content_key(self) -> list[Any]:
        """Everything that decides the ids."""
        chat = self.wrapper and [
            self.wrapper.chat_template,
            json.dumps(self.wrapper.special_tokens_map),
        ]
        return [self.backend.to_str(), self.backend.encode_special_tokens, self.eos_id, chat]

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a sequence."""
        marker = Encoding.merge([self.backend.encode("a", add_special_tokens=False)])
        marker.pad(1)
        framed = self.backend.post_process(marker)
        places = [
            place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None
        ]
        return (framed.ids[: places[0]], framed.ids[places[-1] + 1 :]) if places else ([], [])

    def ids(self, texts: list[str], special: bool) -> Iterator[list[int]]:
        """Each text's token ids."""
        # A single text is encoded on this thread, and stays in its core's cache.
        singly = crew_fills_cores() and sum(map(len, texts)) >= _LONG_TEXT * len(texts)
        at_once = 1 if singly else self._at_once
        for at in range(0, len(texts), at_once):
            some = texts[at : at + at_once]
            for encoding in self.backend.encode_batch_fast(some, add_special_tokens=special):
                yield encoding.ids

    def _special(self, candidates: Sequence[str]) -> int | None:
        added = {token.content: n for n, token in self.backend.get_added_tokens_decoder().items()}
        return next((added[token] for token in candidates if token in added), None)


def _load(name: str) -> Any:
    if os.path.isfile(name):
        return Tokenizer.from_file(name)
    if name.endswith(".json") or (os.path.isabs(name) and not os.path.isdir(name)):
        raise FileNotFoundError(f"Tokenize: there is no tokenizer at {name}.")
    # Only transformers knows a named tokenizer's pad token, EOS token and chat template.
    if importlib.util.find_spec("transformers"):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name)
    if os.path.isdir(name):
        return _load(os.path.join(name, "tokenizer.json"))
    return Tokenizer.from_pretrained(name)
