"""`evenfeed peek`: what the model will see."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from pipeline.cli.target import first_steps, on_rank
from pipeline.core import Pipeline
from pipeline.data.fields import IDS, IGNORED, LABELS, MASK
from pipeline.data.rows import Item
from pipeline.data.update import batches_of
from pipeline.epoch.display import printable

_BINS, _BAR, _MOST_CHARACTERS, _LONG_RUN = 10, 40, 400, 3
_DOCUMENTS = 2000  # that are measured before a `Pack`


def peek(pipeline: Pipeline, options: argparse.Namespace) -> None:
    """Print the first batches, then the lengths in a larger sample."""
    pipeline = on_rank(pipeline, options.rank, options.world_size)
    items = list(itertools.islice(first_steps(pipeline), max(options.sample, options.batches)))
    tokenizer = tokenizer_of(pipeline, options.tokenizer)
    lines = [
        line
        for n, item in enumerate(items[: options.batches])
        for line in _item(n, item, tokenizer, options.rows)
    ]
    if any("[[" in line for line in lines):
        lines.append("[[double brackets]] mark tokens without a label.")
    for line in [*lines, *_statistics(pipeline, items)] or ["The recipe yields nothing."]:
        print(printable(line))


def tokenizer_of(pipeline: Pipeline, name: str | None) -> Any:
    """The tokenizer with a name or in a file, or else the recipe's own, if it has one."""
    if name:
        load = Tokenizer.from_file if os.path.isfile(name) else Tokenizer.from_pretrained
        loaded = load(name)
        return loaded.compile() if hasattr(loaded, "compile") else loaded  # from version 1 on
    tokenizers = pipeline._shape().tokenizers()
    return tokenizers[-1][1].encoder.encoding if tokenizers else None


def _as_batch(item: Item) -> Item:
    if np.ndim(item.valid):
        return item
    fields = {name: [value] for name, value in item.items()}
    return Item(fields, np.array([item.index]), np.array([item.valid]))


def _item(number: int, item: Item, tokenizer: Any, rows: int) -> Iterator[str]:
    """Of an update, as many micro-batches are shown as it takes to show `rows` rows."""
    batches = batches_of(item)
    valid = np.concatenate([_as_batch(batch).valid for batch in batches])
    parts = f", in {len(batches)} micro-batches" if len(batches) > 1 else ""
    yield f"Step {number}: {valid.sum()} real rows and {(~valid).sum()} of filler{parts}"
    for batch in batches:
        yield from describe_item(batch, tokenizer, rows)
        if (rows := rows - np.size(batch.valid)) <= 0:
            break
    yield ""


def describe_item(item: Item, tokenizer: Any, rows: int | None = None) -> Iterator[str]:
    """An item's fields, and the text of its first rows, or of all of them at full length."""
    batch, most = _as_batch(item), None if rows is None else _MOST_CHARACTERS
    for name, value in item.items():
        shaped = getattr(value, "ndim", 0) > 0
        shown = f"{value.dtype} {tuple(value.shape)}" if shaped else repr(value)[: most and 100]
        yield f"  {name}: {shown}"
    for name in (name for name in batch if name.endswith(IDS)):
        masks, labels = (batch.get(name.removesuffix(IDS) + field) for field in (MASK, LABELS))
        for row, ids in enumerate(map(np.asarray, batch[name][:rows])):
            tokens = np.ones(len(ids), bool) if masks is None else np.asarray(masks[row], bool)
            aligned = labels is not None and np.shape(labels[row]) == ids.shape
            masked = np.asarray(labels[row]) == IGNORED if aligned else np.zeros(len(ids), bool)  # type: ignore[index]
            text = _text(ids[tokens], masked[tokens], tokenizer, most)
            source = batch.source[row] if batch.source else "source"
            yield f"  {name} of {source} row {batch.index[row]}: {text}"


def _text(ids: Any, masked: Any, tokenizer: Any, most: int | None) -> str:
    parts = []
    for hidden, run in itertools.groupby(range(len(ids)), masked.__getitem__):
        tokens = ids[list(run)].tolist()
        text = _decoded(tokens, tokenizer) if tokenizer else " ".join(map(str, tokens))
        text = text if text == text[:most] else f"{text[:most]}..."
        parts.append(f"[[{text}]]" if hidden else text)
    return " ".join(parts)


def _decoded(tokens: list[int], tokenizer: Any) -> str:
    """A long run of one added token, such as an image's, is shown once with its count."""
    added, parts, plain = tokenizer.get_added_tokens_decoder(), [], []
    for token, run in itertools.groupby(tokens):
        if (count := len(list(run))) < _LONG_RUN or token not in added:
            plain += [token] * count
            continue
        parts += [tokenizer.decode(plain, False), f"{added[token].content}(x{count:,})"]
        plain = []
    return "".join([*parts, tokenizer.decode(plain, False)])


def _statistics(pipeline: Pipeline, items: list[Item]) -> Iterator[str]:
    traits = pipeline._traits_so_far()
    pack: Any = traits.packed
    if any(stage is pack for stage in pipeline._stages):
        lengths = _lengths(_first_before(pack, pipeline, _DOCUMENTS), IDS)
        yield from _histogram(lengths, f"{IDS} in the first {len(lengths):,} documents")
        if pack.strategy == "best_fit" and pack.overlong == "truncate":
            lost = np.maximum(lengths - pack.length, 0).sum() / max(lengths.sum(), 1)
            yield f"  Pack cuts away {lost:.1%} of the tokens."
    collate = traits.collated
    uncut = _first_before(collate, pipeline, len(items)) if collate else items
    items, uncut = ([b for item in each for b in batches_of(item)] for each in (items, uncut))
    for name in [name for name in (uncut[0] if uncut else ()) if name.endswith(IDS)]:
        every = _lengths(uncut, name)
        what = "packs" if pack else "rows"
        yield from _histogram(every, f"{name} in the first {len(every):,} {what}")
        if len(every) and collate and name in items[0]:
            limit = getattr(collate, "max_length", None)
            limit = (limit.get(name) if isinstance(limit, dict) else limit) or every.max()
            kept, slots = np.minimum(every, limit).sum(), sum(np.size(item[name]) for item in items)
            if not pack or kept < every.sum():
                yield f"  Truncation loses {1 - kept / max(every.sum(), 1):.1%} of the tokens."
            yield f"  Padding and filler take {1 - kept / max(slots, 1):.1%} of the batches."


def _first_before(stage: object, pipeline: Pipeline, count: int) -> list[Item]:
    """The first items that reach one of a pipeline's stages."""
    place = next(n for n, each in enumerate(pipeline._stages) if each is stage)
    return list(itertools.islice(first_steps(pipeline._head(place)), count))


def _lengths(items: list[Item], name: str) -> np.ndarray:
    """The number of tokens in each real row."""
    rows = (itertools.compress(batch[name], batch.valid) for batch in map(_as_batch, items))
    return np.array(list(map(len, itertools.chain(*rows))), np.int64)


def _histogram(lengths: np.ndarray, of_what: str) -> Iterator[str]:
    if len(lengths):
        yield f"Lengths of {of_what}:"
        step = -(-(int(np.ptp(lengths)) + 1) // _BINS)
        counts = np.bincount((lengths - lengths.min()) // step)
        for low, count in zip(itertools.count(lengths.min(), step), counts, strict=False):
            bar = "#" * -(-count * _BAR // counts.max())
            yield f"  {low:>7,} to {low + step - 1:>7,} {count:>7,} {bar}"
