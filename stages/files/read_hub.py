"""Reading a data set's repository, as `datasets` lays it out."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core import Source
from pipeline.data.datatypes import SchemaConflictError
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.scanning.shards import Shards
from pipeline.stage.traits import Traits
from pipeline.storage.listing import Found
from pipeline.util import memo
from stages.files.csv_types import PandasTyping
from stages.files.file_set import Files, Shard
from stages.files.footers import Format
from stages.files.foreign import BadFileError
from stages.files.hub_features import FeaturedFiles
from stages.files.hub_tars import ReadSamples
from stages.files.read_arrow import ReadArrow
from stages.files.read_csv import Csv, ReadCsv
from stages.files.read_json import ReadJson
from stages.files.read_parquet import ReadParquet
from stages.files.source import FileSource, LazyOrNot, plan_of

# The options of a card's config that are heeded, or that do not change the rows.
_KNOWN_OPTIONS = {
    *("name", "version", "data_dir", "data_files", "description", "features", "columns"),
    *("sep", "delimiter", "skiprows", "batch_size", "chunksize", "block_size"),
}
_OTHER_READERS_OPTIONS = re.compile(r"ReadCsv|on_bad_file|(?<!columns)=\S|with a pattern")


@dataclasses.dataclass(frozen=True, repr=False)
class ReadHub(Source):
    """The rows of one split of a data set on the Hugging Face hub, or in a folder laid out so.

    These are the files that `datasets.load_dataset` would read, at one commit for the whole run.
    They may be Parquet, Arrow, JSON, CSV or WebDataset. It needs the `datasets` extra.

    The values are those of `load_dataset`, with the card's `features`. But pictures and sounds are
    not decoded: they are dicts of `bytes` and `path`. And without features, JSON comes as it was
    written: a date in it stays text, and an object has only its own keys. Text that the card
    calls text keeps its leading zeros.

    Args:
        name: The config.
        revision: A branch, tag or commit. State a commit if the run may be resumed much later.
        lazy: As for `ReadParquet`.
    """

    path: str | os.PathLike[str]
    name: str | None = None
    _: dataclasses.KW_ONLY
    split: str = "train"
    columns: Sequence[str] | None = None
    revision: str | None = None
    lazy: bool = False

    thread_safe = True

    def __post_init__(self) -> None:
        self._settle("path", os.fspath(self.path))
        self._settle("split", str(self.split))
        self._require_names("columns")

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Source(is_lazy=self.lazy),)

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(lazy=self if self.lazy else None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return plan_of(context.once("shards", lambda: self._open(context)), context)

    def _open(self, context: Context) -> Shards:
        with context.team.together():
            reader = self._reader
        try:
            return reader._open(context)
        except (BadFileError, SchemaConflictError) as error:
            sentences = str(error).removesuffix(".").split(". ")
            own = [
                sentences[0],
                *itertools.filterfalse(_OTHER_READERS_OPTIONS.search, sentences[1:]),
            ]
            raise type(error)(f"{'. '.join(own)}. {self._otherwise}") from None

    @property
    def _otherwise(self) -> str:
        arguments = ", ".join(map(repr, filter(None, (self.path, self.name))))
        return f"Use FromDataset(datasets.load_dataset({arguments}, split={self.split!r}))."

    @memo.lazy
    def _reader(self) -> FileSource:
        try:
            import datasets
        except ImportError:
            raise ImportError("ReadHub needs datasets: pip install 'evenfeed[datasets]'.") from None

        # In its usual cache folder, it would take up the types that an earlier load has inferred.
        with tempfile.TemporaryDirectory() as empty:
            builder = datasets.load_dataset_builder(
                self.path, self.name, revision=self.revision, cache_dir=empty
            )
        config, splits = builder.config, {str(n): f for n, f in builder.config.data_files.items()}
        if self.split not in splits:
            raise ValueError(f"{self} has no split {self.split!r}. Its splits are {list(splits)}.")
        kind = next(kind.__name__ for kind in type(builder).__mro__ if "_info" in vars(kind))
        files = [str(file) for file in splits[self.split]]
        unheeded = [
            field.name
            for field in dataclasses.fields(config)
            if field.name not in _KNOWN_OPTIONS and getattr(config, field.name) != field.default
        ]
        if kind not in _READERS or unheeded or any(f.endswith((".zip", ".xz")) for f in files):
            what = f"with the option {unheeded[0]}" if kind in _READERS and unheeded else "files"
            raise ValueError(
                f"{self} cannot stream {builder.name} {what}, such as {files[0]}. {self._otherwise}"
            )
        features = builder.info.features or {}
        options = _csv_options(config, features) if kind == "Csv" else {}
        names = self.columns or getattr(config, "columns", None)
        reader = _READERS[kind](files, **options)
        return _OfHub(files, names, reader=reader, features=features, lazy=self.lazy)


@dataclasses.dataclass(frozen=True, repr=False)
class _OfHub(LazyOrNot):
    """The files of a split, in the format of another reader."""

    _: dataclasses.KW_ONLY
    reader: FileSource
    features: Any

    def __str__(self) -> str:
        return "ReadHub"

    def _format(self) -> Format:
        return self.reader._format()

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        return FeaturedFiles(shards, self._format(), self.columns, types, self.features)


def _csv_options(config: Any, features: Any) -> dict[str, Any]:
    """What has `ReadCsv` read a file as pandas does. In a card, a tab may be spelt as `\\t`."""
    return {
        "delimiter": config.sep.replace("\\t", "\t"),
        "skip_rows": config.skiprows or 0,
        "quote": '"',
        "empty_rows": "keep",
        "types": {name: each.pa_type for name, each in features.items() if each._type == "Value"},
    }


class _ReadTable(ReadCsv):
    def _format(self) -> Format:
        return Csv(self, PandasTyping(self.types or {}))


_READERS: dict[str, type[FileSource]] = {
    "Parquet": ReadParquet,
    "Arrow": ReadArrow,
    "Json": ReadJson,
    "Csv": _ReadTable,
    "WebDataset": ReadSamples,
}
