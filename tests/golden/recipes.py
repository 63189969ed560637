"""The recipes whose census, Cache and states are in `released/`, as release 3eaecd9 stored them.

Stored keys depend on a file's address and version, so the files are read through `golden://`,
where both are fixed. They also depend on the functions' code: do not edit what is here.
"""

import dataclasses
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.implementations.dirfs import DirFileSystem
from tokenizers import Tokenizer

from pipeline import Stage
from stages import (
    Batch,
    BatchByTokens,
    Cache,
    Collate,
    Filter,
    FlatMap,
    Map,
    Mix,
    Pack,
    ReadParquet,
    Shuffle,
    Skip,
    SplitByNode,
    Take,
    Tokenize,
)

HERE = Path(__file__).parent


class GoldenFiles(DirFileSystem):
    protocol = "golden"

    def __init__(self, **_):
        super().__init__(str(HERE), fsspec.filesystem("file"))

    def info(self, path, **options):
        return {**super().info(path), "ETag": "1"}


fsspec.register_implementation("golden", GoldenFiles, clobber=True)


def rows():
    return ReadParquet(["golden://a.parquet", "golden://b.parquet"])


def tokens(file, **options):
    tokenizer = Tokenizer.from_file(str(HERE / "released/tokenizer.json"))
    return ReadParquet(f"golden://released/{file}.parquet") | Tokenize(tokenizer, **options)


def odd(row):
    return row["key"] % 2


def doubled(row):
    return {"key": row["key"] * 2}


def twice(row):
    return [{"copy": 0}, {"copy": 1}]


@dataclasses.dataclass(frozen=True)
class Negated(Stage):
    column: str

    def transform(self, rows):
        return rows.append_column("negated", pc.negate(rows[self.column].cast(pa.int64())))


@dataclasses.dataclass(frozen=True, repr=False)
class Every(Stage):
    step: int

    def select(self, size, epoch):
        return range(0, size, self.step)


# Each takes the folder of a Cache.
STORED = {
    "dedup": lambda _: rows() | Shuffle() | Batch(4, dedup="key"),
    "pack": lambda _: rows() | Shuffle() | Pack(16, separator=1) | Batch(2),
    "budget": lambda _: rows() | Take(30) | BatchByTokens(30),
    "plain cache": lambda kept: rows() | Cache(kept),
    "packed cache": lambda kept: rows() | Skip(3) | Pack(16, "best_fit") | Cache(kept),
    "mixed cache": lambda kept: Mix([rows(), rows() | Take(5)]) | Cache(kept),
}
# These keys also hold the version of Python or of a library.
STORED_WITH_CODE = {
    "expression": lambda _: rows() | Filter(pc.field("key") > 2),
    "functions": lambda _: rows() | Map(doubled) | FlatMap(twice) | Filter(odd),
    "skipped": lambda _: rows() | Skip(7) | Filter(odd) | Pack(8),
    "own stage": lambda kept: rows() | Negated("key") | Filter(odd) | Cache(kept),
    "mapped cache": lambda kept: rows() | Map(doubled, remove_columns="name") | Cache(kept),
    "tokens": lambda _: tokens("texts", add_eos=True) | Pack(8),
    "cached tokens": lambda kept: tokens("texts", add_eos=True) | Cache(kept),
    "answers": lambda kept: (
        tokens("texts", prompt="text", completion="text", add_eos=False) | Cache(kept)
    ),
}
# That release added a second EOS to these texts.
FAULTY = {
    "two ends": lambda _: tokens("ended", add_eos=True) | Pack(8),
    "two cached ends": lambda kept: tokens("ended", add_eos=True) | Cache(kept),
}


def resumable(world_size):
    split = SplitByNode(0, world_size, "sample")
    kept = rows() | Every(2) | Skip(1) | Filter(pc.field("key") > 0)
    return kept | Shuffle() | split | Batch(2) | Collate(columns=["key"])
