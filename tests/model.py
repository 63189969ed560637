"""What each stage should do, on plain lists.

A model takes one rank's items and returns its new items and the number of rows that it drops.
Where a stage is free to choose, the model gets its choice as `seen`, and checks it. `seen.before`
is the recipe up to the stage.
"""

import collections
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq  # noqa: F401 (for the manual's stages)
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import Stage
from stages import (
    Batch,
    BatchByTokens,
    Filter,
    FlatMap,
    FromIterable,
    Generate,
    Holdout,
    Lookup,
    Map,
    Neighbours,
    Pack,
    Repeat,
    Sample,
    Shuffle,
    Skip,
    Take,
    Tokenize,
)
from tests.helpers import ROOT


@dataclass
class Case:
    stage: Stage
    model: Callable
    remainder: str | None = None


class Seen(list):
    before = None


def bag(items):
    return collections.Counter(json.dumps(item, sort_keys=True) for item in items)


def count_rows(items):
    return sum(len(item) if isinstance(item, list) else 1 for item in items)


def chunks(values, size):
    return [values[at : at + size] for at in range(0, len(values), size)]


def key_of(row):
    return {"key": sum(row["input_ids"]) % 5, "other": len(row["input_ids"]) + 3}


def each_row(change, items):
    return [each_row(change, item) if isinstance(item, list) else change(item) for item in items]


def mapped(batched, threads):
    def one(row):
        return {"key": (row["key"] + 1) % 5} if "key" in row else key_of(row)

    def many(batch):
        rows = [
            one(dict(zip(batch, row, strict=True))) for row in zip(*batch.values(), strict=True)
        ]
        return {name: [row[name] for row in rows] for name in rows[0]}

    return Case(
        Map(many if batched else one, batched, threads=threads),
        lambda items, _: (each_row(lambda row: row | one(row), items), 0),
    )


def random_map(seed):
    def model(items, seen):
        assert each_row(lambda row: row | {"noise": 0}, items) == each_row(
            lambda row: row | {"noise": 0}, seen
        )
        noise = []
        each_row(lambda row: noise.append(row["noise"]), seen)
        assert len(set(noise)) == len(noise)  # also for a row that comes twice
        return seen, 0

    return Case(Map(lambda _, rng: {"noise": rng.random()}, with_rng=True, seed=seed), model)


NUMBERS = Tokenizer(models.WordLevel({str(n): n for n in range(4000)}, unk_token="0"))
NUMBERS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()


def tokenized():
    def change(row):
        return row | {"input_ids": list(map(int, row["text"].split()))}

    return Case(Tokenize(NUMBERS, add_eos=False), lambda rows, _: (each_row(change, rows), 0))


@dataclass(frozen=True)
class Lengths(Stage):
    declared: bool

    columns_read = property(lambda self: ["input_ids"] if self.declared else None)
    columns_written = property(lambda self: {"length": pa.int32()} if self.declared else None)
    thread_safe = property(lambda self: self.declared)

    def transform(self, rows):
        lengths = pc.list_value_length(rows["input_ids"]).cast(pa.int32())
        return pa.record_batch(
            {**dict(zip(rows.schema.names, rows.columns, strict=True)), "length": lengths}
        )


def transformed(declared):
    def change(row):
        return row | {"length": len(row["input_ids"])}

    return Case(Lengths(declared), lambda items, _: (each_row(change, items), 0))


def generated(run):
    def with_neighbours(rows):
        for before, row in itertools.pairwise(rows):
            yield from [row | {"other": before["id"]}] * (row["id"] % 3)

    def model(rows, seen):
        """Runs are cut from the source's files, which only the rows' numbers tell of."""
        place = {
            number: (file, at // run)
            for file, ids in enumerate(seen.files)
            for at, number in enumerate(ids)
        }
        runs = [list(each) for _, each in itertools.groupby(rows, lambda row: place[row["id"]])]
        made = [list(with_neighbours(each)) for each in runs]
        lost = sum(len(each) for each, out in zip(runs, made, strict=True) if not out)
        return [row for out in made for row in out], lost

    return Case(Generate(with_neighbours, run), model)


def filtered(least, expression):
    def keeps(row):
        return len(row["input_ids"]) >= least

    def model(rows, _):
        return list(filter(keeps, rows)), len(rows) - sum(map(keeps, rows))

    return Case(
        Filter(pc.list_value_length(pc.field("input_ids")) >= least if expression else keeps), model
    )


def from_number(least, by_failing):
    """It can leave a rank with nothing. A row that fails before a census is dropped."""

    def keeps(row):
        return min(row["input_ids"], default=0) % 2000 >= 10 * least

    def model(rows, _):
        return list(filter(keeps, rows)), len(rows) - sum(map(keeps, rows))

    if not by_failing:
        return Case(Filter(keeps), model)

    def only_one_fails(row):
        return min(row["input_ids"], default=0) % 2000 != 10 * least

    def rest(rows, _):
        return list(filter(only_one_fails, rows)), len(rows) - sum(map(only_one_fails, rows))

    failing = Map(lambda row: 1 / only_one_fails(row) and None, on_error="filler")
    return Case(failing | Filter(lambda _: True), rest)


def held_out(keep):
    def model(rows, _):
        tested = {1, 2, 3, 4}  # the hash never changes
        kept = [row for row in rows if (row["key"] in tested) == (keep == "test")]
        return kept, len(rows) - len(kept)

    return Case(Holdout(0.5, "key", keep), model)


def flat_mapped(size):
    def cut(row):
        return [{"input_ids": ids} for ids in chunks(row["input_ids"], size)]

    def model(rows, _):
        return [row | part for row in rows for part in cut(row)], sum(not cut(row) for row in rows)

    return Case(FlatMap(cut), model)


def shuffled(seed, window, reshuffle):
    def model(items, seen):
        assert bag(seen) == bag(items)
        assert (
            seen != items
            or len(bag(items)) < 9
            or window in range(1, 9)
            or isinstance(items[0], list)
        )
        return seen, 0

    return Case(Shuffle(seed, window, reshuffle), model)


def taken(n):
    return Case(Take(n), lambda items, _: (items[:n], count_rows(items[n:])))


def skipped(n):
    return Case(Skip(n), lambda items, _: (items[n:], count_rows(items[:n])))


def repeated(times):
    def model(items, seen):
        traits = seen.before._traits_so_far()
        if not traits.reshuffled and not traits.random:
            return items * times, None
        assert seen[: len(items)] == items
        if not traits.uneven:
            assert len(seen) == times * len(items)
        return seen, None  # later passes are drawn anew, and may hold other rows

    return Case(Repeat(times), model)


def endless(n):
    """`Repeat()` alone would not end."""

    def model(items, seen):
        traits = seen.before._traits_so_far()
        assert len(seen) == (n if items else 0) and seen[: len(items)] == items[:n]
        if not traits.reshuffled and not traits.random:
            assert seen == (items * n)[:n]
        return seen, None

    return Case(Repeat() | Take(n), model)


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


def deduplicated(size, remainder, names, by, window):
    by = by if names else "key"
    by = None if by in (names or ()) else by

    def model(rows, seen):
        for batch in seen:
            keys = [key for row in batch for key in {row[name] for name in names or ()}]
            assert len(keys) == len(set(keys))
            assert not by or len({row[by] for row in batch}) == 1
            assert len(batch) == size if remainder == "drop" else 0 < len(batch) <= size
        out = bag(row for batch in seen for row in batch)
        assert out <= bag(rows) if remainder == "drop" else out == bag(rows)
        if not names and not window:
            counts = collections.Counter(row[by] for row in rows).values()
            assert len(seen) == sum(
                n // size if remainder == "drop" else -(-n // size) for n in counts
            )
        return seen, len(rows) - count_rows(seen)

    return Case(Batch(size, remainder, names, window=window, by=by), model, remainder)


@dataclass(frozen=True)
class ByKey(Stage):
    """The rows of each key but 0 as a batch."""

    window: int
    columns_read = "key"

    def measure(self, rows):
        return rows["key"]

    def arrange(self, facts):
        for key in range(1, 5):
            yield [at for at, fact in enumerate(facts) if fact == key]


def arranged(window):
    def model(rows, _):
        found = (
            [r for r in each if r["key"] == k] for each in chunks(rows, window) for k in range(1, 5)
        )
        return [batch for batch in found if batch], sum(not row["key"] for row in rows)

    return Case(ByKey(window), model, "ragged")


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
SHUFFLES = st.builds(shuffled, st.integers(0, 3), windows | st.just("all"), st.booleans())
MAPS = st.builds(mapped, st.booleans(), st.sampled_from([None, 2]))
RANDOM_MAPS = st.builds(random_map, st.integers(0, 1))
GENERATORS = st.builds(generated, st.integers(2, 6))

# To hold a new stage to the laws, add it to one of these lists.
ROW_WISE = [
    MAPS,
    st.builds(transformed, st.booleans()),
    st.builds(filtered, st.integers(0, 4), st.booleans()),
    st.builds(flat_mapped, st.integers(2, 4)),
    st.builds(held_out, st.sampled_from(["train", "test"])),
    st.builds(from_number, st.integers(1, 20), st.booleans()),
]
ON_ANY_ITEMS = [
    SHUFFLES,
    MAPS,
    st.builds(taken, st.integers(0, 40)),
    st.builds(skipped, st.integers(0, 4)),
    st.builds(repeated, st.integers(1, 3)),
    st.builds(endless, st.integers(0, 30)),
    st.builds(custom),
]
PACKS = st.builds(packed, st.integers(1, 9), st.sampled_from(["concat", "best_fit"]))
PLAIN_BATCHES = st.builds(batched, sizes, remainders)
KEYS = st.sampled_from([["key"], ["key", "other"], ["other"], None])
COUNTED_BATCHES = [
    st.builds(deduplicated, sizes, remainders, KEYS, st.sampled_from([None, "key"]), windows),
    st.builds(budgeted, st.integers(9, 20), windows),
    st.builds(arranged, st.integers(2, 12)),
]


REMAINDERS = st.sampled_from(["keep", "keep", "pad", "drop"])


def updates(streams, ramp, epoch, remainder):
    """The rows of each update, given each virtual rank's items and how many an update takes."""
    found, start = [], 0
    while True:
        each = ramp[max(n for n in ramp if epoch or n <= len(found))]
        parts = [items[start : start + each] for items in streams]
        if not any(parts) or (remainder == "drop" and min(map(len, parts)) < each):
            return found
        found.append([row for part in parts for item in part for row in item])
        start += each


def sampled(size):
    def due(row):
        return len(row["input_ids"]) / 2

    def model(rows, seen):
        before, after = bag(rows), bag(seen)
        for row, count in before.items():
            assert abs(after[row] - count * due(json.loads(row))) < count
        assert after.keys() <= before.keys()
        return seen, None

    return Case(Sample(due, seed=size), model)


def looked_up():
    table = FromIterable(lambda: ({"key": n, "half": n // 2} for n in range(0, 200, 3)))

    def model(rows, _):
        return [row | {"half": None if row["id"] % 3 else row["id"] // 2} for row in rows], 0

    return Case(Lookup(table, {"id": "half"}, key="key", value="half", missing="null"), model)


def with_neighbours(offset):
    def model(rows, _):
        places = [min(max(n + offset, 0), len(rows) - 1) for n in range(len(rows))]
        windows = [{"near": rows[at]["id"]} for at in places]
        return [row | window for row, window in zip(rows, windows, strict=True)], 0

    return Case(_Near({"id": [offset]}), model)


class _Near(Neighbours):
    """It keeps the column that the laws go by, and adds its one neighbour beside it."""

    columns_written = ("near",)

    def slide(self, rows, own):
        return pa.record_batch({"near": super().slide(rows, own)["id"].flatten()})


CHOOSING = st.one_of(st.builds(sampled, st.integers(0, 2)), st.builds(looked_up))


def spread(batches, steps):
    """A rank's batches, the last of which are cut until there are as many as steps."""
    lacking, pieces, batches = steps - len(batches), [], list(batches)
    while lacking and batches:
        batch = batches.pop()
        count = min(len(batch), lacking + 1)
        pieces[:0] = [[batch[n] for n in part] for part in np.array_split(range(len(batch)), count)]
        lacking -= count - 1
    return batches + pieces


def from_the_manual(name):
    """A class that docs/writing-a-stage.md defines."""
    page = (ROOT / "docs/writing-a-stage.md").read_text()
    (code,) = re.findall(rf"@dataclass\(frozen=True\)\nclass {name}\(.*?\n\n\n", page, re.DOTALL)
    assert code.count("\n") <= 30
    exec(code, globals())
    return globals()[name]


def drawn_from(rows, seen):
    assert bag(seen).keys() <= bag(rows).keys()
    return seen, None


def with_next(rows, _):
    following = [*(row["text"] for row in rows[1:]), None]
    return [row | {"next": text} for row, text in zip(rows, following, strict=False)], 0


def each_with(change):
    return lambda rows, _: ([row | change(row) for row in rows], 0)


KNOWN = ["", "2031 2032 2033 2034 2035 2036"]
DOCUMENTED = [
    Case(from_the_manual("LongerMoreOften")(20), drawn_from),
    Case(from_the_manual("WithNext")(), with_next),
    Case(
        from_the_manual("NotIn")(FromIterable(lambda: ({"text": text} for text in KNOWN))),
        each_with(lambda row: {"is_new": row["text"] not in KNOWN}),
    ),
    Case(from_the_manual("Cut")(4), each_with(lambda row: {"text": row["text"][:4]})),
]
