"""A tokenizer from any of the forms that people have one in."""

from __future__ import annotations

import copy
import datetime
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Encoding, Tokenizer

from pipeline.planning.layout import Padding
from pipeline.util.jobs import cores
from pipeline.util.memo import Guard, lazy

_TEXTS_PER_CORE = 128  # few, since an Encoding is many times the size of its ids
_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>")
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")


def is_tokenizer(value: object) -> bool:
    """Whether `Encoder` takes this."""
    backend = getattr(value, "backend_tokenizer", value)
    return isinstance(backend, (Tokenizer, str, os.PathLike))


def settings_of(tokenizer: Any) -> list[Any]:
    """What a trainer may change in a transformers tokenizer that it is given."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return []
    names = ("chat_template", "eos_token_id", "pad_token_id", "padding_side", "truncation_side")
    return [len(tokenizer), *(copy.copy(getattr(tokenizer, name)) for name in names)]


class Encoder:
    """Works on a copy, since a tokenizer keeps the padding and truncation that it last used."""

    def __init__(self, given: Any, eos_token: str | None, date: Any = None) -> None:
        self.settings, self.date = settings_of(given), date or datetime.date.today()
        tokenizer = _load(os.fspath(given)) if isinstance(given, (str, os.PathLike)) else given
        self.wrapper = None if isinstance(tokenizer, Tokenizer) else copy.deepcopy(tokenizer)
        self.tells_date = "strftime_now" in str(getattr(self.wrapper, "chat_template", ""))
        original = tokenizer if self.wrapper is None else tokenizer.backend_tokenizer
        padding, ours = original.padding, tokenizer is original and tokenizer is not given
        self.backend = original if ours else Tokenizer.from_str(original.to_str())
        self.backend.encode_special_tokens = original.encode_special_tokens
        self.backend.no_padding()
        self.backend.no_truncation()
        self._at_once = _TEXTS_PER_CORE * cores()
        self.guard = Guard()  # for calls to the wrapper, which changes its backend's settings
        self._blank: dict[int, bool] = {}
        side = padding["direction"] if padding else None
        self._padding_side = getattr(self.wrapper, "padding_side", side)
        self.eos_id: Any  # None if it has none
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

    @lazy
    def content_key(self) -> list[Any]:
        """Everything that decides the ids."""
        chat = self.wrapper and [
            self.wrapper.chat_template,
            json.dumps(self.wrapper.special_tokens_map),
        ]
        return [self.backend.to_str(), self.backend.encode_special_tokens, self.eos_id, chat]

    @lazy
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a sequence."""
        marker = Encoding.merge([self.backend.encode("a", add_special_tokens=False)])
        marker.pad(1)
        framed = self.backend.post_process(marker)
        places = [
            place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None
        ]
        return (framed.ids[: places[0]], framed.ids[places[-1] + 1 :]) if places else ([], [])

    @lazy
    def added_tokens(self) -> list[str]:
        """The tokens that are matched in a text as wholes, such as those that end a turn."""
        return [token.content for token in self.backend.get_added_tokens_decoder().values()]

    @lazy
    def padding(self) -> Padding:
        """How the tokenizer would pad."""
        zero = self.backend.id_to_token(0)
        ordinary = None if zero in self.added_tokens else zero
        return Padding(self.pad_id, self._padding_side, ordinary)

    def ids(self, texts: list[str], special: bool) -> Iterator[list[int]]:
        """Each text's token ids."""
        return self._ids(self.backend, texts, special)

    def continuations(self, prompts: list[str], texts: list[str]) -> Iterator[list[int]]:
        """The ids of texts that go on from prompts, without the space that would begin a text."""
        unspaced = self.unspaced
        if unspaced is None:
            yield from self.ids(texts, special=False)
            return
        # A tokenizer that drops blank space writes it as the prefix of each word, so only a word
        # that is joined to the prompt goes without.
        by_words = "Whitespace" in repr(unspaced.pre_tokenizer)
        heads = []
        for prompt, text in zip(prompts, texts, strict=True):
            joined = prompt and not (by_words and prompt[-1].isspace())
            heads.append("" if not joined else re.split(r"\s", text)[0] if by_words else text)
        tails = [text[len(head) :] for head, text in zip(heads, texts, strict=True)]
        for head, tail in zip(
            self._ids(unspaced, heads, False), self.ids(tails, False), strict=True
        ):
            yield head + tail

    @lazy
    def unspaced(self) -> Tokenizer | None:
        """The tokenizer without the space that it puts before a text. None if it puts none."""
        settings = json.loads(self.backend.to_str())
        changed = {
            part: _without_prefix(settings[part]) for part in ("normalizer", "pre_tokenizer")
        }
        if all(settings[part] == changed[part] for part in changed):
            return None
        unspaced = Tokenizer.from_str(json.dumps(settings | changed))
        unspaced.encode_special_tokens = self.backend.encode_special_tokens
        return unspaced

    def has_ended(self, ids: list[int]) -> bool:
        """Whether the last token is the EOS, not counting blank space after it."""
        for token in reversed(ids):
            if token == self.eos_id or not self.is_blank(token):
                return bool(token == self.eos_id)
        return False

    def is_blank(self, token: int) -> bool:
        """Whether a token is nothing but spaces and line breaks."""
        if token not in self._blank:
            self._blank[token] = not self.backend.decode([token], skip_special_tokens=False).strip()
        return self._blank[token]

    def _ids(self, backend: Tokenizer, texts: list[str], special: bool) -> Iterator[list[int]]:
        for at in range(0, len(texts), self._at_once):
            some = texts[at : at + self._at_once]
            for encoding in backend.encode_batch_fast(some, add_special_tokens=special):
                yield encoding.ids

    def _special(self, candidates: Sequence[str]) -> int | None:
        added = {token.content: n for n, token in self.backend.get_added_tokens_decoder().items()}
        return next((added[token] for token in candidates if token in added), None)


def _without_prefix(step: Any) -> Any:
    """The settings of a normalizer or pre-tokenizer, changed so that it adds no leading space."""
    if isinstance(step, list):
        return list(map(_without_prefix, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, _without_prefix(value)) for key, value in step.items()}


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
