"""Conversations with images, by a transformers processor. No model is known by name.

A processor replaces each image's placeholder in the text with a run of tokens, which follows from
the image's size. That run is learnt from a blank image, so a conversation is tokenized and counted
from its images' headers. The pixels are made when they are due, by the processor itself, and its
tokens are then checked against those.
"""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.columns import Deferred
from pipeline.data.fields import IDS, IGNORED, MASK
from pipeline.data.media import Media
from pipeline.util.integers import Ints, offsets
from pipeline.util.memo import Guard, lazy
from stages.tokenize import pictures
from stages.tokenize.conversations import Message, is_in_parts
from stages.tokenize.encoder import Encoder

_OFFSETS = "text_replacement_offsets"
_MARK = "<image>"  # where LLaVA's data sets have an image in their text
_PROBE = 96, 64


def is_processor(value: object) -> bool:
    """Whether this is a transformers processor for images and text."""
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


class _Run(NamedTuple):
    """What stands for an image in the text."""

    text: str
    fields: dict[str, dict[int, int]]  # for each per-token field, its value by token


class Processor:
    """A copy of a user's processor. Making one raises if its fields cannot be packed and joined."""

    def __init__(self, given: Any) -> None:
        self._own, self._guard = copy.deepcopy(given), Guard()
        self._runs: dict[Hashable, _Run] = {}
        self._placeholder = getattr(given, "image_token", None)
        found = self._for_blank(_PROBE) if self._placeholder else {}
        if not any(found.pop(_OFFSETS, ())):
            raise self._refusal("it does not put tokens for an image into the text")
        (ids,) = found.pop(IDS)
        shapes = {name: np.shape(value) for name, value in found.items() if name != MASK}
        per_token = [name for name, shape in shapes.items() if shape == (1, len(ids))]
        per_token = [name for name in per_token if isinstance(found[name], list)]
        for name in (
            n for n in shapes if shapes[n][:2] == (1, len(ids)) and isinstance(found[n], list)
        ):
            if name not in per_token:
                raise self._refusal(f"its {name} has several numbers for each token")
        fields = tuple(name for name in shapes if name not in per_token)
        self.media = Media(fields, tuple(per_token), (max(ids, key=ids.count),))

    def _refusal(self, why: str) -> ValueError:
        name = type(self._own).__name__
        return ValueError(
            f"Tokenize cannot take {name}: {why}. Use Collate(fn=...) with it instead."
        )

    @lazy
    def content_key(self) -> list[str]:
        """All that decides the fields, besides the tokenizer."""
        parts = (self._own, self._own.image_processor)
        return [text for part in parts for text in (type(part).__name__, part.to_json_string())]

    def in_parts(self, messages: list[Message], images: int) -> list[Message]:
        """The messages with their content in parts, of which so many have to be images.

        Where a conversation of plain text marks no place, they go before the user's first words.
        """
        parted = [{**message, "content": _parts_of(message, images)} for message in messages]
        count = sum(part["type"] == "image" for message in parted for part in message["content"])
        first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
        if not count and first is not None and not is_in_parts(messages[first]):
            parted[first]["content"][:0], count = [{"type": "image"}] * images, images
        if count != images:
            raise ValueError(f"it has {count} image parts, and the row has {images} images")
        return parted

    def expansion(self, encoder: Encoder, images: Sequence[Any], special: bool) -> Expansion:
        """What tokenizes the text of a conversation that has these images."""
        runs = [self._run_of(pictures.size_of(image)) for image in images]
        return Expansion(encoder, str(self._placeholder), runs, self.media.token_fields, special)

    def fields(self, text: str, images: Sequence[Any]) -> dict[str, Any]:
        """All that the processor gives for one conversation's text, without special tokens."""
        as_rgb = not getattr(self._own.image_processor, "do_convert_rgb", False)
        return self._call(text, [pictures.decoded(image, as_rgb) for image in images])

    def _call(self, text: str, images: list[Any], **options: Any) -> dict[str, Any]:
        with self._guard:  # its tokenizer keeps the settings of a call
            return dict(
                self._own(text=[text], images=[images], add_special_tokens=False, **options)
            )

    def _for_blank(self, size: tuple[int, int]) -> dict[str, Any]:
        from PIL import Image

        blank = Image.new("RGB", size[::-1], "gray")
        return self._call(str(self._placeholder), [blank], return_text_replacement_offsets=True)

    def _run_of(self, size: tuple[int, int]) -> _Run:
        if (kind := self._kind_of(size)) not in self._runs:
            found = self._for_blank(size)
            ids, ((replaced,),) = found[IDS][0], found[_OFFSETS]
            names = self.media.token_fields
            fields = {name: dict(zip(ids, found[name][0], strict=True)) for name in names}
            self._runs[kind] = _Run(replaced["replacement"], fields)
        return self._runs[kind]

    def _kind_of(self, size: tuple[int, int]) -> Hashable:
        """Equal for sizes that get the same run: by their count of tokens, and their tiles."""
        count = getattr(self._own, "_get_num_multimodal_tokens", None)
        if count is None:
            return size
        tiles = getattr(self._own.image_processor, "get_number_of_image_patches", lambda *_: None)
        return repr([count(image_sizes=[size]), tiles(*size, {})])


def _parts_of(message: Message, images: int) -> list[dict[str, Any]]:
    if is_in_parts(message):
        return [
            {"type": "image"} if p["type"].startswith("image") else p for p in message["content"]
        ]
    text = message.get("content") or ""
    pieces = re.split(f"({_MARK})\n?", text) if images else [text]
    parts = [
        {"type": "image"} if n % 2 else {"type": "text", "text": p} for n, p in enumerate(pieces)
    ]
    return [part for part in parts if part.get("text", True) or len(parts) == 1]


class Expansion:
    """Tokenizes one conversation's text with a run for each placeholder, and remembers where."""

    def __init__(
        self,
        encoder: Encoder,
        placeholder: str,
        runs: list[_Run],
        names: Sequence[str],
        special: bool,
    ) -> None:
        self._encoder, self._placeholder, self._runs = encoder, placeholder, runs
        self._names, self._special = names, special

    def with_offsets(self, text: str) -> tuple[np.ndarray, Ints, Ints]:
        """As `Encoder.with_offsets`. The tokens of an image are all at its placeholder."""
        self.text, between = text, text.split(self._placeholder)
        if len(between) != len(self._runs) + 1:
            raise ValueError(
                f"its text has {self._placeholder} {len(between) - 1} times, and the row has "
                f"{len(self._runs)} images"
            )
        pieces = [*itertools.chain(*zip(between, (run.text for run in self._runs), strict=False))]
        pieces.append(between[-1])
        self.ids, starts, stops = self._encoder.with_offsets("".join(pieces))
        sizes = np.array(list(map(len, pieces)))
        edges = offsets(sizes)
        sizes[1::2] = len(self._placeholder)
        plain, self._pieces = offsets(sizes), np.searchsorted(edges[1:-1], starts, "right")

        def unexpanded(places: Ints) -> Ints:
            piece = np.searchsorted(edges[1:-1], places, "right")
            return np.asarray(plain[piece] + np.minimum(places - edges[piece], sizes[piece]))

        return self.ids, unexpanded(starts), unexpanded(stops)

    def token_fields(self) -> dict[str, np.ndarray]:
        """The processor's other fields for the tokens that `with_offsets` gave."""
        fields = {name: np.zeros(len(self.ids), np.int64) for name in self._names}
        for number, run in enumerate(self._runs):
            at = np.flatnonzero(self._pieces == 2 * number + 1)
            for name, values in run.fields.items():
                fields[name][at] = [values.get(token, 0) for token in self.ids[at].tolist()]
        return fields

    def finished(self, labels: np.ndarray) -> list[np.ndarray]:
        """The ids, the labels and the `token_fields`, with a processor's special tokens."""
        first = getattr(self._encoder.wrapper, "bos_token", None)
        is_framed = not self._special or (first and self.text.startswith(first))
        before, after = ([], []) if is_framed else self._encoder.frame
        labels = np.where(self._pieces % 2, IGNORED, labels)
        sides = len(before), len(after)
        return [
            np.concatenate([before, self.ids, after]).astype(np.int32),
            np.pad(labels, sides, constant_values=IGNORED),
            *(np.pad(field, sides) for field in self.token_fields().values()),
        ]


class Pixels:
    """One row's media fields. They are made together, when the first of them is asked for."""

    def __init__(self, setup: Any, images: list[Any], expansion: Expansion, where: str) -> None:
        self._setup, self._images, self._text, self._where = setup, images, expansion.text, where
        self._tokens = {IDS: expansion.ids, **expansion.token_fields()}
        self._made: dict[str, Any] = {}
        self.nbytes = sum(len(image) for image in images if isinstance(image, bytes))

    def field(self, name: str, is_last_use: bool) -> np.ndarray:
        """One of the fields. After its last use it is let go."""
        if name not in self._made:
            self._made = self._make()
        return np.asarray(self._made.pop(name) if is_last_use else self._made[name])

    def _make(self) -> dict[str, Any]:
        processor = self._setup.processor
        try:
            found = processor.fields(self._text, self._images)
        except Exception as error:  # a decoder may raise anything
            raise ValueError(
                f"{self._setup.stage} cannot decode or process a picture of {self._where}: "
                f"{error!r}."
            ) from error
        if not all(np.array_equal(found[name][0], own) for name, own in self._tokens.items()):
            raise processor._refusal(f"the tokens of {self._where} do not follow from image sizes")
        return {name: found[name] for name in processor.media.fields}


class PixelField(Deferred):
    """One media field of one row."""

    def __init__(self, pixels: Pixels, name: str) -> None:
        self._pixels, self._name, self.nbytes = pixels, name, pixels.nbytes

    def array(self, is_last_use: bool = False) -> np.ndarray:
        return self._pixels.field(self._name, is_last_use)
