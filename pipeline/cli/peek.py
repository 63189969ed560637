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
from pipeline.runtime.parcels import stages_within

_BINS, _BAR, _MOST_CHARACTERS, _LONG_RUN = 10, 40, 400, 3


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
    stages = reversed(list(stages_within(pipeline._stages)))
    return next((s._encoder.encoding for s in stages if hasattr(s, "_encoder")), None)


def _as_batch(item: Item) -> Item:
    if np.ndim(item.valid):
        return item
    fields = {name: [value] for name, value in item.items()}
    return Item(fields, np.array([item.index]), np.array([item.valid]))


def _item(number: int, item: Item, tokenizer: Any, rows: int) -> Iterator[str]:
    """Of an update, the first micro-batch is shown."""
    batches = batches_of(item)
    valid = np.concatenate([_as_batch(batch).valid for batch in batches])
    parts = f", in {len(batches)} micro-batches. The first:" if len(batches) > 1 else ""
    yield f"Step {number}: {valid.sum()} real rows and {(~valid).sum()} of filler{parts}"
    yield from describe_item(batches[0], tokenizer, rows)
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
    collate, stages = pipeline._traits_so_far().collated, pipeline._stages
    uncut = items
    if collate:
        before = pipeline._head(next(n for n, stage in enumerate(stages) if stage is collate))
        uncut = list(itertools.islice(first_steps(before), len(items)))
    items, uncut = ([b for item in each for b in batches_of(item)] for each in (items, uncut))
    for name in [name for name in (uncut[0] if uncut else ()) if name.endswith(IDS)]:
        lengths = [np.array([len(ids) for ids in b[name]])[b.valid] for b in map(_as_batch, uncut)]
        every = np.concatenate(lengths)
        if not len(every):
            continue
        yield f"Lengths of {name} in the first {len(every):,} rows:"
        step = -(-(int(np.ptp(every)) + 1) // _BINS)
        counts = np.bincount((every - every.min()) // step)
        for low, count in zip(itertools.count(every.min(), step), counts, strict=False):
            bar = "#" * -(-count * _BAR // counts.max())
            yield f"  {low:>7,} to {low + step - 1:>7,} {count:>7,} {bar}"
        if collate and name in items[0]:
            limit = getattr(collate, "max_length", None)
            limit = (limit.get(name) if isinstance(limit, dict) else limit) or every.max()
            kept, slots = np.minimum(every, limit).sum(), sum(np.size(item[name]) for item in items)
            yield f"  Truncation loses {1 - kept / max(every.sum(), 1):.1%} of the tokens."
            yield f"  Padding and filler take {1 - kept / max(slots, 1):.1%} of the batches."
