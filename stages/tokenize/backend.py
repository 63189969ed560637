"""One interface to the `tokenizers` library, whose version 1 has another than those before."""

from __future__ import annotations

import array
import json
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from pipeline.data.ragged import Ragged
from pipeline.util.integers import offsets
from pipeline.util.jobs import cores
from pipeline.util.memo import lazy

_TEXTS_PER_CORE = 128  # few, since an Encoding is many times the size of its ids
_COMPILES = hasattr(Tokenizer, "compile")


class Backend:
    """A tokenizer that neither pads nor truncates. `encoding` encodes and decodes."""

    def __init__(self, own: Any, encode_special_tokens: bool) -> None:
        """It changes the tokenizer that it is given."""
        self._own, self.encode_special_tokens = own, encode_special_tokens
        padding = own.padding
        if _COMPILES:
            padding = padding and {"pad_id": padding.pad_id, "direction": padding.direction}
            own.padding = own.truncation = None
        else:
            own.encode_special_tokens = encode_special_tokens
            own.no_padding()
            own.no_truncation()
        self.padding: dict[str, Any] | None = padding
        self.encoding: Any = own.compile() if _COMPILES else own
        self._at_once = _TEXTS_PER_CORE * cores()

    @classmethod
    def of_copy(cls, original: Any) -> Backend:
        """A backend for a copy of a tokenizer."""
        splits = getattr(original, "encode_special_tokens", False)
        return cls(Tokenizer.from_str(original.to_str()), splits)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.to_str(), self.encode_special_tokens)

    def to_str(self, length: int | None = None, side: str = "right") -> str:
        """The `tokenizer.json`, as it would be with truncation to some length."""
        if length is None:
            return self._json
        cutting = Tokenizer.from_str(self._json)
        if _COMPILES:
            return json.dumps([cutting.to_str(), length, side])
        cutting.enable_truncation(length, direction=side)
        return str(cutting.to_str())

    @lazy
    def _json(self) -> str:
        return str(self._own.to_str())

    def ids(self, texts: list[str], special: bool = False) -> Ragged:
        """Each text's ids, and if they are wanted the special tokens around those."""
        values, lengths = array.array("I"), []  # it takes unsigned numbers three times as quickly
        for at in range(0, len(texts), self._at_once):
            for encoding in self._encodings(texts[at : at + self._at_once], special):
                values.fromlist(encoding.ids)
                lengths.append(len(encoding))
        return Ragged(np.frombuffer(values, np.int32), offsets(lengths))

    def _encodings(self, texts: list[str], special: bool) -> Any:
        if _COMPILES:
            return self.encoding.encode_batch(
                texts, add_special_tokens=special, encode_special_tokens=self.encode_special_tokens
            )
        return self.encoding.encode_batch_fast(texts, add_special_tokens=special)

    def without_leading_space(self) -> Backend | None:
        """The tokenizer without the space that it puts before a text. None if it puts none."""
        settings = json.loads(self.to_str())
        parts = settings.keys() & {"normalizer", "piece_normalizer", "pre_tokenizer"}
        changed = {part: _without_prefix(settings[part]) for part in parts}
        if all(settings[part] == changed[part] for part in changed):
            return None
        return _rebuilt(json.dumps(settings | changed), self.encode_special_tokens)

    @lazy
    def drops_blanks(self) -> bool:
        """Whether the tokenizer cuts a text into words at blank space, and forgets that space."""
        steps = repr([self._own.pre_tokenizer, getattr(self._own, "piece_normalizer", None)])
        return "Whitespace" in steps or "any_unicode" in steps


def _rebuilt(settings: str, encode_special_tokens: bool) -> Backend:
    return Backend(Tokenizer.from_str(settings), encode_special_tokens)


def _without_prefix(step: Any) -> Any:
    """The settings of a normalizer or pre-tokenizer, changed so that it adds no leading space."""
    if isinstance(step, list):
        return list(map(_without_prefix, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "PrefixSpace":
        return None
    off = {"prepend_scheme": "never", "prepend": "never", "add_prefix_space": False}
    return {key: off.get(key, _without_prefix(value)) for key, value in step.items()}
