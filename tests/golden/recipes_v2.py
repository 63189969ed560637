"""The recipes whose order, census, Cache and states are in `released-v2/`, as 8f0af65 gave them.

Stored keys depend on the functions' code: do not edit what is here.
"""

import dataclasses
import itertools

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import Loader, Source
from stages import (
    Batch,
    Cache,
    Filter,
    FlatMap,
    FromIterable,
    Generate,
    Holdout,
    Map,
    Mix,
    Pack,
    ReadArrow,
    ReadFiles,
    ReadJson,
    ReadTar,
    ReadTokens,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
)
from tests.golden.recipes import HERE, odd, rows
from tests.helpers import plains

DATA = "released-v2/data"


def lines(root="golden://"):
    return ReadJson([f"{root}{DATA}/{name}.jsonl" for name in "ab"])


def samples(root="golden://"):
    return ReadTar(f"{root}{DATA}/samples.tar")


def documents(root="golden://"):
    return ReadTokens([f"{root}{DATA}/{name}" for name in ("first", "empty", "second")])


def files(root="golden://"):
    return ReadFiles([f"{root}{DATA}/{name}.jsonl" for name in "ab"])


def pieces(row):
    return [{"input_ids": [row["key"]] * (n + 1)} for n in range(row["key"] % 4)]


def pairs(rows):
    for a, b in itertools.pairwise(rows):
        yield {"key": a["key"] + b["key"]}


def described(row):
    return {"about": {"odd": True} if row["key"] % 2 else {"raw": b"x", 3: [1.5]}}


def place(row, index):
    return {"key": index}


def is_long(row):
    return len(row.get("input_ids") or row.get("txt") or row["bytes"]) > 2


def five_rows():
    return ({"key": n} for n in range(5))


@dataclasses.dataclass(frozen=True)
class Numbers(Source):
    mark: str | None

    def sizes(self):
        return [3, 3]

    def read(self, block, columns):
        yield pa.record_batch({"key": range(3 * block, 3 * block + 3)})

    def version(self, block):
        return self.mark


# Each takes the folder of a Cache.
STORED = {
    "parquet": lambda _: rows() | Holdout(0.3, "key", "train") | Pack(8),
    "json": lambda _: lines() | Filter(odd),
    "tar": lambda _: samples() | Filter(is_long),
    "tokens": lambda _: documents() | Filter(is_long) | Pack(8),
    "files": lambda _: files() | Filter(is_long),
    "own": lambda _: Numbers("1") | Filter(odd),
    "flat map": lambda _: rows() | FlatMap(pieces) | Pack(8),
    "generate": lambda _: rows() | Generate(pairs, run=8),
    "cached dicts": lambda kept: rows() | Map(described) | Cache(kept),
    "cached json": lambda kept: lines() | Filter(odd) | Cache(kept) | Batch(2, dedup="key"),
    "cached tokens": lambda kept: documents() | Cache(kept),
    "cached files": lambda kept: files() | Cache(kept),
    "cached packs": lambda kept: documents() | Pack(8) | Cache(kept),
    "cached generate": lambda kept: rows() | Generate(pairs, run=8) | Cache(kept),
    "cached own": lambda kept: Numbers("1") | Cache(kept),
    "cached iterable": lambda kept: FromIterable(five_rows, 5) | Cache(kept),
}
# Their keys could stand for other rows.
UNTRUSTED = {
    "blocks without a version": lambda kept: Numbers(None) | Cache(kept, version=1),
    "cached index": lambda kept: rows() | Map(place, with_index=True) | Cache(kept),
    "index": lambda _: rows() | Map(place, with_index=True) | Filter(odd),
    "after generate": lambda _: rows() | Generate(pairs, run=8) | Filter(odd),
}


def local():
    return f"{HERE}/"


def packs(source, split):
    return source | Shuffle() | split | Repeat() | Pack(8)


def named(split):
    sources = {"a": packs(rows(), split), "b": packs(documents(local()), split)}
    return Mix(sources, {"a": 3, "b": 1}, until=40).then({"b": 1}, "never") | Batch(2) | Take(14)


# Each takes a split.
RESUMED = {
    "named mix": named,
    "each once": lambda split: Mix({"a": rows() | split, "b": lines(local()) | split}) | Batch(3),
    "endless": lambda split: (
        packs(rows() | Filter(pc.field("key") > 0), split) | Batch(2) | Take(40)
    ),
    "chunks": lambda split: rows() | split | FlatMap(pieces) | Repeat() | Batch(3) | Take(30),
    "flat map": lambda split: rows() | FlatMap(pieces) | Shuffle() | Pack(16) | split,
    "generate": lambda split: (
        rows() | Generate(pairs, run=8) | Shuffle(window=16) | split | Batch(4)
    ),
    "json": lambda split: lines(local()) | Shuffle(window="all") | split | Batch(2),
    "tar": lambda split: samples(local()) | Shuffle() | split,
    "tokens": lambda split: documents(local()) | Shuffle(window="all") | split | Pack(4),
    "files": lambda split: ReadFiles(HERE / DATA) | Shuffle() | split,
    "by": lambda split: ReadArrow(HERE / "c.arrow") | Shuffle() | Batch(3, by="key") | split,
}


def run(name, legs, state=None):
    """The items of the last rank in each leg, a world size and steps, and the state after each."""
    items, states = [], []
    for world_size, steps in legs:
        loader = Loader(RESUMED[name](SplitByNode(world_size - 1, world_size)))
        if state:
            loader.load_state_dict(state)
        found = itertools.islice(loader, steps)
        items.append([[item["@index"], item.get("input_ids")] for item in plains(found)])
        states.append(state := loader.state_dict())
    return items, states


LEGS = [(2, 2), (3, 1), (2, None)]
