"""What each stage should do, on plain lists.

A model takes one rank's items and returns its new items and the number of rows that it drops.
Where a stage is free to choose, the model gets its choice as `seen`, and checks it.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow.compute as pc
from hypothesis import strategies as st

from pipeline import Stage
from stages import (
    Batch,
    BatchByTokens,
    Filter,
    FlatMap,
    Map,
    Pack,
    Repeat,
    Shuffle,
    Skip,
    Take,
)


@dataclass
class Case:
    stage: Stage
    model: Callable
    remainder: str | None = None


def bag(items):
    return collections.Counter(map(repr, items))


def count_rows(items):
    return sum(len(item) if isinstance(item, list) else 1 for item in items)


def chunks(values, size):
    return [values[at : at + size] for at in range(0, len(values), size)]


def key_of(row):
    return {"key": sum(row["input_ids"]) % 5, "other": len(row["input_ids"]) + 3}


def mapped(batched):
    def many(batch):
        rows = [key_of({"input_ids": ids}) for ids in batch["input_ids"]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def update(item):
        return [update(row) for row in item] if isinstance(item, list) else item | key_of(item)

    return Case(
        Map(many if batched else key_of, batched), lambda items, _: (list(map(update, items)), 0)
    )


def filtered(least, expression):
    def keeps(row):
        return len(row["input_ids"]) >= least

    def model(rows, _):
        return list(filter(keeps, rows)), len(rows) - sum(map(keeps, rows))

    return Case(
        Filter(pc.list_value_length(pc.field("input_ids")) >= least if expression else keeps), model
    )


def flat_mapped(size):
    def cut(row):
        return [{"input_ids": ids} for ids in chunks(row["input_ids"], size)]

    def model(rows, _):
        return [row | part for row in rows for part in cut(row)], sum(not cut(row) for row in rows)

    return Case(FlatMap(cut), model)


def shuffled(seed, window, reshuffle):
    def model(items, seen):
        assert bag(seen) == bag(items)
        return seen, 0

    return Case(Shuffle(seed, window, reshuffle), model)


def taken(n):
    return Case(Take(n), lambda items, _: (items[:n], count_rows(items[n:])))


def skipped(n):
    return Case(Skip(n), lambda items, _: (items[n:], count_rows(items[:n])))


def repeated(times):
    def model(items, seen):
        assert seen[: len(items)] == items  # later passes may be drawn anew, and drop other rows
        return seen, None

    return Case(Repeat(times), model)


def documents(pack):
    starts = [at for at, position in enumerate(pack["position_ids"]) if position == 0]
    pieces = [pack["input_ids"][a:b] for a, b in itertools.pairwise([*starts, None])]
    assert pack["position_ids"] == [n for piece in pieces for n in range(len(piece))]
    return pieces


def packed(length, strategy):
    def model(rows, seen):
        texts, empty = [row["input_ids"] for row in rows], sum(not row["input_ids"] for row in rows)
        if strategy == "concat":
            tokens = [(number, token) for number, ids in enumerate(texts) for token in ids]
            expected = [
                [[token for _, token in run] for _, run in itertools.groupby(pack, lambda t: t[0])]
                for pack in chunks(tokens, length)
            ]
            assert list(map(documents, seen)) == expected
        else:
            pieces = [piece for ids in texts for piece in chunks(ids, length)]
            assert bag(piece for pack in seen for piece in documents(pack)) == bag(pieces)
            assert all(0 < len(pack["input_ids"]) <= length for pack in seen)
        return seen, empty

    return Case(Pack(length, strategy, window=7 if strategy == "best_fit" else None), model)


def batched(size, remainder):
    def model(rows, _):
        left = len(rows) % size if remainder == "drop" else 0
        return chunks(rows[: len(rows) - left], size), left

    return Case(Batch(size, remainder), model, remainder)


def deduplicated(size, remainder, names, window):
    def model(rows, seen):
        for batch in seen:
            keys = [key for row in batch for key in {row[name] for name in names}]
            assert len(keys) == len(set(keys))
            assert len(batch) == size if remainder == "drop" else 0 < len(batch) <= size
        out = bag(row for batch in seen for row in batch)
        assert out <= bag(rows) if remainder == "drop" else out == bag(rows)
        return seen, len(rows) - count_rows(seen)

    return Case(Batch(size, remainder, names, window=window), model, remainder)


def budgeted(budget, window):
    def model(rows, seen):
        assert bag(row for batch in seen for row in batch) == bag(rows)
        assert all(len(b) * max(len(row["input_ids"]) for row in b) <= budget for b in seen)
        return seen, 0

    return Case(BatchByTokens(budget, window=window), model, "ragged")


@dataclass(frozen=True)
class EveryOtherBackwards(Stage):
    def select(self, size, epoch):
        return range(size - 1, -1, -2)


def custom():
    return Case(
        EveryOtherBackwards(),
        lambda items, _: (items[::-2], count_rows(items[-2::-2] if len(items) > 1 else [])),
    )


sizes, windows = st.integers(1, 5), st.none() | st.integers(1, 12)
remainders = st.sampled_from(["keep", "pad", "drop"])
SHUFFLES = st.builds(shuffled, st.integers(0, 3), windows, st.booleans())
MAPS = st.builds(mapped, st.booleans())

# To hold a new stage to the laws, add it to one of these lists.
ROW_WISE = [
    MAPS,
    st.builds(filtered, st.integers(0, 4), st.booleans()),
    st.builds(flat_mapped, st.integers(2, 4)),
]
ON_ANY_ITEMS = [
    SHUFFLES,
    MAPS,
    st.builds(taken, st.integers(0, 40)),
    st.builds(skipped, st.integers(0, 4)),
    st.builds(repeated, st.integers(1, 3)),
    st.builds(custom),
]
PACKS = st.builds(packed, st.integers(1, 9), st.sampled_from(["concat", "best_fit"]))
PLAIN_BATCHES = st.builds(batched, sizes, remainders)
COUNTED_BATCHES = [
    st.builds(
        deduplicated, sizes, remainders, st.sampled_from([["key"], ["key", "other"]]), windows
    ),
    st.builds(budgeted, st.integers(9, 20), windows),
]
