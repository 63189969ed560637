"""A tokenizer from any of the forms that people have one in."""

from __future__ import annotations

import copy
import importlib.util
import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from pipeline.data.ragged import Ragged
from pipeline.planning.layout import Padding
from pipeline.util.integers import Ints, span
from pipeline.util.memo import Guard, lazy
from stages.tokenize import quick
from stages.tokenize.backend import Backend
from stages.tokenize.sequences import Piece, joined, merged

_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>")
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")


def is_tokenizer(value: object) -> bool:
    """Whether `Encoder` takes this."""
    value = _tokenizer_of(value)
    backend = getattr(value, "backend_tokenizer", value)
    return isinstance(backend, (Tokenizer, str, os.PathLike))


def _tokenizer_of(given: Any) -> Any:
    """A processor's tokenizer, or anything else as it is."""
    return given.tokenizer if hasattr(given, "image_processor") else given


def settings_of(given: Any) -> list[Any]:
    """What a trainer may change in a transformers tokenizer or processor that it is given."""
    tokenizer = _tokenizer_of(given)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return []
    names = ("eos_token_id", "pad_token_id", "padding_side", "truncation_side")
    return [len(tokenizer), copy.copy(given.chat_template), *(getattr(tokenizer, n) for n in names)]


class Encoder:
    """Works on a copy, since a tokenizer keeps the padding and truncation that it last used."""

    differences: list[str] | None = None
    """Given a list, it notes there the texts for which the quick engine's ids are not exact."""

    def __init__(
        self, given: Any, eos_token: str | None, date: Any = None, engine: str = "auto"
    ) -> None:
        self.settings, self.date = settings_of(given), date
        is_name = isinstance(given, (str, os.PathLike))
        tokenizer = _load(os.fspath(given)) if is_name else _tokenizer_of(given)
        self.wrapper = None if isinstance(tokenizer, Tokenizer) else copy.deepcopy(tokenizer)
        if self.wrapper and not is_name:  # a processor has a template of its own
            self.wrapper.chat_template = copy.copy(given.chat_template)
        self.tells_date = "strftime_now" in str(getattr(self.wrapper, "chat_template", ""))
        original = tokenizer if self.wrapper is None else tokenizer.backend_tokenizer
        is_ours = is_name and tokenizer is original
        self.backend = Backend(original, False) if is_ours else Backend.of_copy(original)
        self.encoding, padding = self.backend.encoding, self.backend.padding
        self._engine, self._guard = engine, Guard()
        self._length: int | None = None
        self._side = getattr(self.wrapper, "truncation_side", "right")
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
            self.eos_id = self.encoding.token_to_id(eos_token)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoding"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, encoding=state["backend"].encoding)

    def cut_to(self, length: int) -> None:
        """Have `sequences` truncate from now on, on the side that the tokenizer prefers."""
        self._length = length

    @property
    def engine(self) -> str:
        """The name of the library that gives the ids."""
        return quick.NAME if self._quick else "tokenizers"

    @property
    def _quick(self) -> quick.Quick | None:
        with self._guard:  # or each thread would load an engine of its own
            return self._quick_if_tested

    @lazy
    def _quick_if_tested(self) -> quick.Quick | None:
        if self._engine != "auto":
            return None
        return quick.Quick.of(self.backend.to_str(), self.backend.encode_special_tokens)

    @lazy
    def content_key(self) -> list[Any]:
        """Everything that decides the ids."""
        chat = self.wrapper and [
            self.wrapper.chat_template,
            json.dumps(self.wrapper.special_tokens_map),
        ]
        settings = self.backend.to_str(self._length, self._side)
        return [settings, self.backend.encode_special_tokens, self.eos_id, chat]

    @lazy
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a sequence."""
        around = self.backend.ids([""], special=True).values.tolist()
        for text in itertools.chain("a", filter(None, map(self.encoding.id_to_token, range(999)))):
            bare, framed = (
                self.backend.ids([text], each).values.tolist() for each in (False, True)
            )
            cuts = [n for n in range(len(around) + 1) if around[:n] + bare + around[n:] == framed]
            if len(cuts) == 1:
                return around[: cuts[0]], around[cuts[0] :]
        raise ValueError("Tokenize cannot tell where the tokenizer puts its special tokens.")

    @lazy
    def added_tokens(self) -> list[str]:
        """The tokens that are matched in a text as wholes, such as those that end a turn."""
        return list(self._added_ids)

    @lazy
    def _added_ids(self) -> dict[str, int]:
        return {token.content: n for n, token in self.encoding.get_added_tokens_decoder().items()}

    @lazy
    def padding(self) -> Padding:
        """How the tokenizer would pad. One without a pad token is usually given its EOS."""
        return Padding(self.eos_id if self.pad_id is None else self.pad_id, self._padding_side)

    def ids(self, texts: list[str]) -> Ragged:
        """Each text's ids, with no special tokens around them, and uncut."""
        if self._quick is None:
            return self.backend.ids(texts)
        ids, places = self._quickly(self._quick, texts)
        if len(places) == len(texts):
            return ids
        others = np.setdiff1d(span(0, len(texts)), places)
        return merged([ids, self.backend.ids([texts[n] for n in others])], [places, others])

    def _quickly(self, engine: quick.Quick, texts: list[str]) -> tuple[Ragged, Ints]:
        ids, places = engine.ids(texts)
        if self.differences is not None:
            taken = [texts[place] for place in places]
            rows = (
                np.split(each.values, each.bounds[1:-1]) for each in (ids, self.backend.ids(taken))
            )
            pairs = zip(taken, *rows, strict=False)
            self.differences += [text for text, a, b in pairs if not np.array_equal(a, b)]
        return ids, places

    def with_offsets(self, text: str) -> tuple[np.ndarray, Ints, Ints]:
        """A text's ids, and the characters at which each token starts and stops."""
        if self._quick and self._quick.has_plain_offsets:
            ids = self._quickly(self._quick, [text])[0].values
            if places := self._quick.offsets(text, ids):
                return ids, *places
        encoding = self.encoding.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.array(encoding.ids, np.int32), starts, stops

    def sequences(self, texts: list[str], special: bool) -> Ragged:
        """Each text's ids, cut, and if they are wanted with the special tokens around them."""
        ids = self.ids(texts)
        before, after = self.framing(ids, ids, special)
        most: Any = None
        if self._length:
            most = self._length - before.lengths - len(after.values)
            is_cut = ids.lengths > most + len(after.values) - after.lengths
            if most.min(initial=0) < 0:  # nothing is cut then, as in `tokenizers`
                return joined(before, Piece.of(ids), after)
            after = after._replace(lengths=np.where(is_cut, len(after.values), after.lengths))
            most = np.where(is_cut, most, ids.lengths)
        return joined(before, Piece.of(ids, most, self._side), after)

    def framing(self, first: Ragged, last: Ragged, special: bool) -> list[Piece]:
        """What goes before and after sequences that begin and end with some ids.

        A text that a template has rendered has its special tokens already, and gets no second ones.
        """
        opening, closing = self.frame if special else ([], [])
        is_opened = _has_at(first, first.bounds[:-1], opening)
        is_closed = _has_at(last, last.bounds[1:] - len(closing), closing)
        return [
            Piece.constant(opening, len(opening) * ~is_opened),
            Piece.constant(closing, len(closing) * ~is_closed),
        ]

    def endings(self, ids: Ragged) -> Piece:
        """An EOS for each sequence that does not end in one."""
        tokens, rows = ids.values.data, itertools.pairwise(ids.bounds.tolist())
        lacking = [not self.has_ended(tokens[start:stop]) for start, stop in rows]
        return Piece.constant([self.eos_id], np.array(lacking, np.int64))

    def continuations(self, prompts: list[str], texts: list[str]) -> Ragged:
        """The ids of texts that go on from prompts, without the space that would begin a text."""
        unspaced = self.unspaced
        if unspaced is None:
            return self.ids(texts)
        # A tokenizer that drops blank space writes it as the prefix of each word, so only a word
        # that is joined to the prompt goes without.
        by_words = unspaced.drops_blanks
        heads = []
        for prompt, text in zip(prompts, texts, strict=True):
            goes_on = prompt and not (by_words and prompt[-1].isspace())
            heads.append("" if not goes_on else re.split(r"\s", text)[0] if by_words else text)
        tails = [text[len(head) :] for head, text in zip(heads, texts, strict=True)]
        return joined(Piece.of(unspaced.ids(heads)), Piece.of(self.ids(tails)))

    @lazy
    def unspaced(self) -> Backend | None:
        """The tokenizer without the space that it puts before a text. None if it puts none."""
        return self.backend.without_leading_space()

    def has_ended(self, ids: Any) -> bool:
        """Whether the last token is the EOS, not counting blank space after it."""
        for token in reversed(ids):
            if token == self.eos_id or not self.is_blank(token):
                return bool(token == self.eos_id)
        return False

    def is_blank(self, token: int) -> bool:
        """Whether a token is nothing but spaces and line breaks."""
        if token not in self._blank:
            self._blank[token] = not self.encoding.decode(
                [token], skip_special_tokens=False
            ).strip()
        return self._blank[token]

    def _special(self, candidates: Sequence[str]) -> int | None:
        return next((self._added_ids[name] for name in candidates if name in self._added_ids), None)


def _has_at(ids: Ragged, starts: Ints, tokens: list[int]) -> np.ndarray:
    """Which rows have some tokens at these places among all the ids."""
    found: np.ndarray = ids.lengths >= len(tokens)
    for offset, token in enumerate(tokens):
        found[found] = ids.values[starts[found] + offset] == token
    return found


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
