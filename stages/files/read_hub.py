"""Reading a data set's repository, as `datasets` lays it out."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa

from pipeline.core import Source
from pipeline.data.datatypes import OBJECTS
from pipeline.planning.context import Context
from pipeline.scanning.shards import Shards
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.util.memo import lazy
from stages.files.footers import Footer, Format, decode_schema, encode_schema
from stages.files.read_arrow import ReadArrow
from stages.files.read_csv import ReadCsv
from stages.files.read_json import ReadJson
from stages.files.read_parquet import ReadParquet
from stages.files.read_tar import Tar
from stages.files.source import FileSource

# The options of a card's config that are heeded, or that do not change the rows.
_KNOWN_OPTIONS = {
    *("name", "version", "data_dir", "data_files", "description", "features", "columns"),
    *("sep", "delimiter", "skiprows", "batch_size", "chunksize", "block_size"),
}
_MEDIA = [
    "jpg",
    "jpeg",
    "png",
    "webp",
    "gif",
    "bmp",
    "tif",
    "tiff",
    "wav",
    "flac",
    "mp3",
    "ogg",
    "opus",
    "mp4",
    "mkv",
    "mov",
    "avi",
    "webm",
]
_DECODERS = {
    **dict.fromkeys(("txt", "text", "transcript"), (pa.string(), bytes.decode)),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), (pa.int64(), int)),
    **dict.fromkeys(("json", "jsn"), (OBJECTS, json.loads)),
}
_MEDIA_TYPE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})


@dataclasses.dataclass(frozen=True, repr=False)
class ReadHub(Source):
    """The rows of one split of a data set on the Hugging Face hub, or in a folder laid out so.

    These are the files that `datasets.load_dataset` would read, at one commit for the whole run.
    They may be Parquet, Arrow, JSON, CSV or WebDataset. It needs the `datasets` extra.

    Values come as the files hold them. Pictures and sounds are not decoded: they are dicts of
    `bytes` and `path`. Of a tar's other members, only text, classes and JSON are decoded. The
    card's `features` are applied only to CSV, which is otherwise typed as `ReadCsv` does it.

    Args:
        name: The config.
        revision: A branch, tag or commit. State a commit if the run may be resumed much later.
    """

    path: str | os.PathLike[str]
    name: str | None = None
    _: dataclasses.KW_ONLY
    split: str = "train"
    columns: Sequence[str] | None = None
    revision: str | None = None

    thread_safe = True

    def __post_init__(self) -> None:
        self._settle("path", os.fspath(self.path))
        self._settle("split", str(self.split))
        self._require_names("columns")

    def _open(self, context: Context) -> Shards:
        with context.team.together():
            reader = self._reader
        return reader._open(context)

    @lazy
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
            arguments = ", ".join(map(repr, filter(None, (self.path, self.name))))
            raise ValueError(
                f"{self} cannot stream {builder.name} {what}, such as {files[0]}. Use "
                f"FromDataset(datasets.load_dataset({arguments}, split={self.split!r}))."
            )
        options = _csv_options(config, builder.info.features) if kind == "Csv" else {}
        return _READERS[kind](files, self.columns or getattr(config, "columns", None), **options)


def _csv_options(config: Any, features: Any) -> dict[str, Any]:
    stated = {
        name: each.pa_type for name, each in (features or {}).items() if each._type == "Value"
    }
    return {"delimiter": config.sep, "skip_rows": config.skiprows or 0, "types": stated}


class _ReadSamples(FileSource):
    def _format(self) -> Format:
        return _DecodedTar()


class _DecodedTar(Tar):
    """Texts, classes and JSON are decoded by their extensions. Nothing is ever unpickled."""

    key = "decoded"

    def footer(self, file: File) -> Footer:
        footer = super().footer(file)
        types = {
            field.name: _decoding(field.name)[0] or field.type
            for field in decode_schema(footer.schema)
        }
        schema = encode_schema(pa.schema({**types, "__url__": pa.string()}))
        return footer._replace(
            schema=schema, weights=[*footer.weights, 0], digest=digest([footer.digest])
        )

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        for piece in super().batches(file, footer, group, ["__key__", *names], rows):
            yield _decoded(file, piece)

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        return (_decoded(file, p) for p in super().take(file, footer, rows, ["__key__", *names]))


def _decoding(name: str) -> tuple[Any, Any]:
    """A member's type and what decodes it, or None for each."""
    extension = name.rpartition(".")[2]
    return (_MEDIA_TYPE, None) if extension in _MEDIA else _DECODERS.get(extension, (None, None))


def _decoded(file: File, piece: Any) -> Piece:
    keys, made = piece["__key__"], dict(piece)
    for name, column in piece.items():
        kind, decode = _decoding(name)
        if decode:
            try:
                made[name] = [None if each is None else decode(each) for each in column.to_pylist()]
            except ValueError as error:
                raise pa.ArrowInvalid(f"a member's {name} cannot be decoded: {error}") from None
        elif kind:
            paths = pa.array([f"{key}.{name}" for key in keys.to_pylist()], pa.string())
            made[name] = pa.StructArray.from_arrays(
                [column, paths], fields=kind, mask=column.is_null()
            )
    return made | {"__url__": pa.repeat(file.name, len(keys))}


_READERS: dict[str, type[FileSource]] = {
    "Parquet": ReadParquet,
    "Arrow": ReadArrow,
    "Json": ReadJson,
    "Csv": ReadCsv,
    "WebDataset": _ReadSamples,
}
