"""The quick engine, `fastokens`, for the tokenizers and texts on which it is tested to be exact.

It gives the ids of a text alone. The special tokens around those, and truncation, are the caller's.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np

from pipeline.data.ragged import Ragged
from pipeline.util.integers import Ints
from pipeline.util.jobs import cores
from pipeline.util.memo import Guard, lazy

NAME = "fastokens"

_MOST_THREADS = 8  # each may come to hold about 100 MB

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
LLAMA_3, QWEN = (
    _WORDS % digits + r"|\s*[\r\n]+|\s+(?!\S)|\s+" for digits in (r"\p{N}{1,3}", r"\p{N}")
)

# Each kind's pre-tokenizers. The differential test has a tokenizer for each.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
KINDS: dict[str, list[dict[str, Any]]] = {
    "GPT-2": [_BYTES | {"use_regex": True}],
    "SmolLM2": [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
    "Llama 3": [_SPLIT | {"pattern": {"Regex": LLAMA_3}}, _BYTES | {"use_regex": False}],
    "Qwen": [_SPLIT | {"pattern": {"Regex": QWEN}}, _BYTES | {"use_regex": False}],
}
_UNTESTED_IN_MODELS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
)
_LONG_S = "\u017f"  # only `tokenizers` takes it for an "s" where case is ignored
_UNTESTED_IN_TOKENS = ("single_word", "lstrip", "rstrip")
_NO_IDS = Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))


class Quick:
    """One tokenizer in the quick engine. A copy loads it when it is first used."""

    def __init__(self, settings: dict[str, Any], encode_special_tokens: bool) -> None:
        self._splits_special, self._guard = encode_special_tokens, Guard()
        self._composes = settings["normalizer"] is not None
        self._added = {token["id"]: token["content"] for token in settings["added_tokens"]}
        self._odd = _untested_in_texts(settings, encode_special_tokens)
        self.has_plain_offsets = not _trims_offsets(settings["post_processor"])
        bare = dict.fromkeys(("normalizer", "post_processor", "truncation", "padding"))
        self._json = msgspec.json.encode(settings | bare).decode()
        self._byte_counts = np.zeros(0, np.int64)

    @classmethod
    def of(cls, json: str, encode_special_tokens: bool) -> Quick | None:
        """The engine for a `tokenizer.json`, if that is of a tested kind, and it loads."""
        if not importlib.util.find_spec(NAME):
            return None
        parts = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
        large = {name: model.pop(name) for name in ("vocab", "merges") if name in model}
        settings, model = (
            {name: msgspec.json.decode(value) for name, value in each.items()}
            for each in (parts, model)
        )
        if not _is_tested(settings, model):
            return None
        engine = cls(settings | {"model": model | large}, encode_special_tokens)
        try:
            engine._loaded()
        except ValueError:  # as for a vocabulary with an empty token, or with a gap in its ids
            return None
        return engine

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def ids(self, texts: list[str]) -> tuple[Ragged, Ints]:
        """The ids of the texts that it takes, and the places of those among the given ones."""
        if not (self._odd or self._composes):
            return self._encoded(texts, np.arange(len(texts)))
        taken = [place for place, text in enumerate(texts) if self._takes(text)]
        return self._encoded([texts[place] for place in taken], np.array(taken, np.int64))

    def offsets(self, text: str, ids: np.ndarray) -> tuple[Ints, Ints] | None:
        """The characters at which a text's tokens start and stop. None if a byte has no token."""
        if len(self._byte_counts) <= (most := int(ids.max(initial=0))):
            self._byte_counts = np.zeros(max(2 * most, 1024), np.int64)
        counts = self._byte_counts  # 0 until a token is first seen
        for token in ids[counts[ids] == 0].tolist():  # a byte is one character of a plain token
            added = self._added.get(token)
            counts[token] = len(added.encode() if added else self._loaded().id_to_token(token))
        stops = np.cumsum(counts[ids])
        starts = stops - counts[ids]
        if not len(ids) or stops[-1] != len(content := text.encode()):
            return None
        if len(content) == len(text):
            return starts, stops
        characters = np.cumsum(np.frombuffer(content, np.uint8) & 0xC0 != 0x80)
        return characters[starts] - 1, characters[stops - 1]

    def _takes(self, text: str) -> bool:
        """The two libraries compose characters by other versions of Unicode."""
        if any(odd in text for odd in self._odd):
            return False
        return not self._composes or unicodedata.is_normalized("NFC", text)

    def _encoded(self, texts: list[str], places: Ints) -> tuple[Ragged, Ints]:
        encode = functools.partial(
            self._loaded().encode_batch_flat, texts, False, self._splits_special
        )
        try:
            with _between_forks():
                ids, bounds = (
                    _threads(os.getpid()).submit(encode).result() if texts[1:] else encode()
                )
            return Ragged(np.frombuffer(ids, np.int32), np.frombuffer(bounds, np.int64)), places
        except ValueError:  # it refuses a byte that the vocabulary lacks
            if len(texts) < 2:
                return _NO_IDS, places[:0]
        half = len(texts) // 2
        a, first = self._encoded(texts[:half], places[:half])
        b, second = self._encoded(texts[half:], places[half:])
        bounds = np.append(a.bounds, a.bounds[-1] + b.bounds[1:])
        return Ragged(np.append(a.values, b.values), bounds), np.append(first, second)

    def _loaded(self) -> Any:
        with self._guard:
            return self._engine

    @lazy
    def _engine(self) -> Any:
        """The threads of its own would neither heed the rank's cores nor survive a fork."""
        import fastokens

        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        with _between_forks():
            return fastokens.Tokenizer.from_json_str(self._json)


def _is_tested(settings: dict[str, Any], model: dict[str, Any]) -> bool:
    splitting = settings.get("pre_tokenizer") or {}
    steps = splitting.get("pretokenizers", [splitting])
    steps = [{name: v for name, v in step.items() if name != "trim_offsets"} for step in steps]
    is_plain_bpe = model.get("type") == "BPE" and not any(map(model.get, _UNTESTED_IN_MODELS))
    composes = settings.get("normalizer") in (None, {"type": "NFC"})
    added = (token["content"] for token in settings.get("added_tokens", ()))
    are_composed = all(unicodedata.is_normalized("NFC", content) for content in added)
    return is_plain_bpe and composes and are_composed and steps in KINDS.values()


def _untested_in_texts(settings: dict[str, Any], splits_special: bool) -> list[str]:
    """What a text must not hold for the two libraries to give it the same ids.

    `tokenizers` matches added tokens in two passes, and the quick engine in one. So they may differ
    where a token of the second pass overlaps one of the first.
    """
    added = settings["added_tokens"]
    odd = {token["content"] for token in added if any(map(token.get, _UNTESTED_IN_TOKENS))}
    passes = [("normalized", True), *[("special", False)] * splits_special]
    for key, later in passes:
        first = [token["content"] for token in added if token.get(key, False) != later]
        second = [token["content"] for token in added if token.get(key, False) == later]
        odd.update(token for token in second if any(_may_overlap(token, each) for each in first))
    if "(?i:" in str(settings["pre_tokenizer"]):
        odd.add(_LONG_S)
    return sorted(odd)


def _may_overlap(a: str, b: str) -> bool:
    """Whether two tokens can share a character of a text."""
    sizes = range(1, min(len(a), len(b)))
    return a in b or b in a or any(a[-n:] == b[:n] or b[-n:] == a[:n] for n in sizes)


def _trims_offsets(processor: Any) -> bool:
    steps: Sequence[Any] = (processor or {}).get("processors", [processor or {}])
    return any(step.get("trim_offsets") for step in steps)


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """The engine remembers words for each thread, so batches go to a few that last."""
    return ThreadPoolExecutor(min(cores(), _MOST_THREADS), "evenfeed-tokenizer")


class _Calls:
    """The calls into the engine. A fork waits for them, or the child could inherit a held lock."""

    def __init__(self) -> None:
        self.entrance, self.changed, self.running = threading.Lock(), threading.Condition(), 0

    def wait_for_all(self) -> None:
        self.entrance.acquire()
        with self.changed:
            self.changed.wait_for(lambda: not self.running)


_CALLS = _Calls()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CALLS.wait_for_all,
        after_in_parent=lambda: _CALLS.entrance.release(),
        after_in_child=_CALLS.__init__,  # type: ignore[misc]
    )


@contextlib.contextmanager
def _between_forks() -> Iterator[None]:
    with _CALLS.entrance, _CALLS.changed:
        _CALLS.running += 1
    try:
        yield
    finally:
        with _CALLS.changed:
            _CALLS.running -= 1
            _CALLS.changed.notify_all()
