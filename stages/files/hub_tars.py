"""WebDataset shards as `datasets` gives them: with each member decoded by its extension."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.data.datatypes import OBJECTS
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from stages.files.footer_store import Footer
from stages.files.footers import Format, decode_schema, encode_schema
from stages.files.foreign import BadFileError
from stages.files.read_tar import Tar
from stages.files.source import FileSource

_MEDIA = {
    *("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"),
    *("wav", "flac", "mp3", "ogg", "opus", "mp4", "mkv", "mov", "avi", "webm"),
}
_MEDIA_TYPE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
_DECODERS: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), (pa.string(), bytes.decode)),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), (pa.int64(), int)),
    **dict.fromkeys(("json", "jsn"), (OBJECTS, json.loads)),
    **dict.fromkeys(("mp", "msg"), (OBJECTS, msgspec.msgpack.decode)),
    "npy": (OBJECTS, lambda content: np.load(io.BytesIO(content), allow_pickle=False).tolist()),
}
_UNREAD = ("pth", "ten", "tb", "npz", "cbor")  # which `datasets` decodes too


class ReadSamples(FileSource):
    """`ReadTar`, with the members decoded."""

    def _format(self) -> Format:
        return _DecodedTar()


class _DecodedTar(Tar):
    """Texts, classes, JSON and arrays are decoded by extension. Nothing is ever unpickled."""

    key = "decoded, also from gzip"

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

    def value_key(self, footer: Footer) -> list[Any]:
        """Only members that were once left as bytes change the key."""
        names = decode_schema(footer.schema).names
        return (
            [self.key] if any(re.search(r"\.gz$|npy$|mp$|msg$|[A-Z]\w*$", n) for n in names) else []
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
    extension = name.removesuffix(".gz").rpartition(".")[2].lower()
    if extension in _UNREAD:
        raise BadFileError(
            f"its members of type {extension} would have to be unpickled or converted"
        )
    return (_MEDIA_TYPE, None) if extension in _MEDIA else _DECODERS.get(extension, (None, None))


def _decoded(file: File, piece: Any) -> Piece:
    keys, made = piece["__key__"], dict(piece)
    for name, column in piece.items():
        kind, decode = _decoding(name)
        if name.endswith(".gz"):
            made[name] = column = pa.array(_each(gzip.decompress, name, column), column.type)
        if decode:
            made[name] = _each(decode, name, column)
        elif kind:
            paths = pa.array([f"{key}.{name}" for key in keys.to_pylist()], pa.string())
            made[name] = pa.StructArray.from_arrays(
                [column, paths], fields=kind, mask=column.is_null()
            )
    return made | {"__url__": pa.repeat(file.name, len(keys))}


def _each(decode: Callable[[bytes], Any], name: str, column: pa.Array) -> list[Any]:
    try:
        return [None if each is None else decode(each) for each in column.to_pylist()]
    except (EOFError, OSError, ValueError, zlib.error, msgspec.DecodeError) as error:
        raise pa.ArrowInvalid(f"a member's {name} cannot be decoded: {error}") from None
