"""The recipes whose order, states, census and Cache are in `released-v3/`, as 9f4b0b2 gave them.

Stored keys depend on the functions' code: do not edit what is here.
"""

import dataclasses
import datetime
import functools

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from tokenizers import Tokenizer

import stages
from pipeline import Loader, Stage
from pipeline.storage.fingerprint import digest
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Filter,
    FlatMap,
    FromDataset,
    FromIterable,
    Generate,
    Holdout,
    Map,
    Mix,
    Pack,
    ReadArrow,
    ReadCsv,
    ReadFiles,
    ReadHub,
    ReadJson,
    ReadParquet,
    ReadTokens,
    Repeat,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    Tokenize,
    Zip,
)
from tests.golden import recipes_v2 as earlier
from tests.golden.recipes import HERE, Every, odd, rows, tokens

GlobalBatch = functools.partial(stages.GlobalBatch, balance=False)  # the released order
DATA = "released-v3/data"


def many(columns=None):
    """70,000 rows, which is more than a default window."""
    return ReadParquet(HERE / DATA / "many" / "train.parquet", columns)


def table(root=f"{HERE}/"):
    return ReadCsv(f"{root}{DATA}/table.csv")


def chats(root=f"{HERE}/"):
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer.from_file(str(HERE / "released/tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, eos_token="</s>"
    )
    return ReadJson(f"{root}{DATA}/chats.jsonl") | Tokenize(tokenizer, messages="messages")


def objects(row):
    key = row["key"]
    return {"array": np.full((2, key), key, np.float16), "day": (datetime.date(2020, 1, key + 1),)}


def fifty_rows():
    return ({"key": n} for n in range(50))


@dataclasses.dataclass(frozen=True)
class ByKey(Stage):
    columns_read = ("key",)

    def measure(self, rows):
        return rows["key"]

    def arrange(self, facts, rng):
        for key in rng.permutation(np.unique(facts)):
            yield np.flatnonzero(facts == key)


def packs(source, split):
    return source | Shuffle() | split | Repeat() | Pack(8)


def mixed(split):
    sources = {"a": packs(rows(), split), "b": packs(rows() | Skip(9), split)}
    return Mix(sources, {"a": 3, "b": 1}, until=64).then({"a": 1, "b": 2}, until=32)


def zipped():
    return Zip(
        ReadParquet(HERE / "[ab].parquet", ["key"]), ReadParquet(HERE / "[ab].parquet", ["name"])
    )


# Each takes a split. Together they have every source, and every stage that orders rows.
RESUMED = {
    "default window": lambda split: many() | Shuffle() | split | Batch(4000),
    "fixed": lambda split: many() | Shuffle(reshuffle=False) | Skip(999) | split | Batch(4000),
    "fixed test": lambda split: many() | Shuffle(1, 65_536, False) | Take(999) | split | Batch(99),
    "dealt": lambda split: (
        rows() | Shuffle() | dataclasses.replace(split, level="sample") | Batch(4)
    ),
    "cut batches": lambda split: (
        rows() | Shuffle() | Batch(6) | dataclasses.replace(split, split_batches=True)
    ),
    "padded": lambda split: rows() | Shuffle(window=16) | split | Batch(7, "pad"),
    "dropped": lambda split: rows() | Shuffle(window=16) | split | Batch(7, "drop"),
    "uneven": lambda split: rows() | split | Filter(pc.field("key") > 3) | Batch(2),
    "twice": lambda split: rows() | Shuffle() | Repeat(2) | split | Batch(8),
    "function": lambda split: rows() | Filter(odd) | Shuffle() | split | Batch(3),
    "hold-out": lambda split: rows() | Holdout(0.3, "name", "train") | split | Batch(3),
    "flat map": lambda split: rows() | Shuffle() | split | FlatMap(earlier.pieces) | Batch(5),
    "generate": lambda split: rows() | Generate(earlier.pairs, run=8) | split | Batch(4),
    "best fit": lambda split: rows() | Shuffle() | split | Pack(16, "best_fit") | Batch(2),
    "endless packs": lambda split: packs(rows(), split) | Batch(2) | Take(20),
    "texts": lambda split: tokens("texts", add_eos=True) | split | Pack(4) | Batch(1),
    "chats": lambda split: chats() | Shuffle() | split | Pack(32, "best_fit", overlong="split"),
    "dedup": lambda split: rows() | Shuffle() | Batch(4, dedup=["key", "name"]) | split,
    "by": lambda split: rows() | Shuffle() | split | Batch(3, by="key"),
    "budget": lambda split: rows() | Shuffle() | split | BatchByTokens(24),
    "own selection": lambda split: rows() | Every(2) | split | Batch(3),
    "own batches": lambda split: rows() | Shuffle() | ByKey() | split,
    "csv": lambda split: table() | Shuffle(window=16) | split | Batch(4),
    "json": lambda split: earlier.lines(f"{HERE}/") | Shuffle(window=4) | split,
    "tar": lambda split: earlier.samples(f"{HERE}/") | Shuffle(window="all") | split,
    "token files": lambda split: earlier.documents(f"{HERE}/") | Shuffle() | split,
    "flat tokens": lambda split: (
        ReadTokens(HERE / DATA / "flat.npy", length=4) | Shuffle(window=8) | split | Batch(2)
    ),
    "files": lambda split: ReadFiles(HERE / earlier.DATA) | Shuffle() | split,
    "arrow": lambda split: ReadArrow(HERE / "c.arrow") | Shuffle(window=8) | split | Batch(2),
    "hub": lambda split: ReadHub(HERE / DATA / "many") | Shuffle() | split | Batch(4000),
    "zip": lambda split: zipped() | Shuffle(window=16) | split | Batch(4),
    "dataset": lambda split: (
        FromDataset(Dataset.from_dict({"key": range(3000)}))
        | Shuffle(window=512)
        | split
        | Batch(200)
    ),
    "iterable": lambda split: FromIterable(fifty_rows) | Shuffle(window=16) | split | Batch(4),
    "listed mix": lambda split: (
        Mix([rows() | Shuffle(), table()], [1, 1], "all") | split | Batch(8)
    ),
    "named mix": lambda split: mixed(split) | Batch(4),
    "mix of batches": lambda split: Mix(
        {"a": rows() | Shuffle() | split | Batch(8), "b": table() | split | Batch(5)}
    ),
    "updates": lambda split: many() | Shuffle() | split | GlobalBatch(8000, micro=3000),
    "updates in lanes": lambda split: rows() | Shuffle(window=8) | split | GlobalBatch(16),
    "updates of two": lambda split: (
        many() | Shuffle() | split | GlobalBatch(8000, remainder="drop", virtual_ranks=2)
    ),
    "dealt updates": lambda split: (
        many() | Shuffle() | dataclasses.replace(split, level="sample") | GlobalBatch(8000)
    ),
    "ramp": lambda split: packs(rows(), split) | GlobalBatch({0: 8, 3: 16}, 3) | Take(8),
    "updates of batches": lambda split: (
        rows() | Shuffle() | split | BatchByTokens(16) | GlobalBatch(4)
    ),
    "updates of a mix": lambda split: mixed(split) | GlobalBatch(8, micro=2),
}

# A new run of these has another order. A saved one keeps its own.
REORDERED = {
    "fixed updates": lambda split: many() | Shuffle(reshuffle=False) | split | GlobalBatch(8000),
    "twins": lambda split: Mix([rows() | Shuffle(), rows() | Shuffle()]) | split | Batch(16),
    "part of a source": lambda split: (
        Mix({"a": rows(), "b": table()}, {"a": 1, "b": 1}, until=30) | Shuffle() | split | Batch(3)
    ),
}

# Their rows were wrong.
WRONG = {
    "leaking": lambda split: (
        many() | Shuffle(0, 65_536, False) | Skip(999) | Shuffle() | split | GlobalBatch(8000)
    ),
}

# Each takes the folder of a Cache.
STORED = {
    "csv": lambda _: table("golden://") | Holdout(0.3, "name", "train") | Batch(2, dedup="key"),
    "plain": lambda kept: rows() | Cache(kept),
    "cached csv": lambda kept: table("golden://") | Cache(kept) | Shuffle(window=8),
    "cached packs": lambda kept: rows() | Pack(16, "best_fit") | Cache(kept),
    "cached mix": lambda kept: Mix([rows(), table("golden://")]) | Cache(kept),
}

# These keys also hold the version of Python or of a library.
STORED_WITH_CODE = {
    "objects": lambda kept: rows() | Map(objects) | Cache(kept),
    "filtered": lambda kept: rows() | Filter(odd) | Cache(kept) | Pack(8),
    "tokens": lambda kept: tokens("texts", add_eos=True) | Cache(kept) | Pack(8),
    "iterable": lambda kept: FromIterable(fifty_rows, 50) | Cache(kept),
}


def loaders(name, world_size, **options):
    """A loader for each rank, in epoch 1."""
    build = (RESUMED | REORDERED | WRONG)[name]
    splits = [SplitByNode(rank, world_size) for rank in range(world_size)]
    return [Loader(build(split).at_epoch(1), **options) for split in splits]


def steps_of(group):
    """For each step that is left, a hash of what each rank gets."""
    return [digest(list(map(_shown, items)))[:8] for items in zip(*group, strict=True)]


def _shown(item):
    if isinstance(item, list):
        return list(map(_shown, item))
    marks = [np.asarray(each).tolist() for each in (item.index, item.valid, item.source)]
    return [marks, item.get("input_ids")]
