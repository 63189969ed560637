"""Reading files of token ids: Megatron's, and flat ones."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.fields import IDS
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import Found, find_files
from pipeline.util.integers import Ints
from pipeline.util.memo import Recent
from pipeline.util.sizes import SIZES
from stages.files.file_set import Files, FileSet, Shard
from stages.files.flat_tokens import FlatFile, require_options
from stages.files.footer_store import Footer
from stages.files.footers import Format, decode_schema, encode_schema, sample_digest
from stages.files.foreign import BadFileError
from stages.files.source import FileSource
from stages.files.token_file import TokenFile

_PAIRED = re.compile(r"\.(bin|idx)$")
_COMPANION = re.compile(r"(?<=\.ds)\.(index|metadata)$")
_UNUSED = re.compile(
    r"\.(ds\.loss|csv\.gz|pkl)$"
)  # datatrove's masks, Dolma's ids, nanoGPT's notes


@dataclasses.dataclass(frozen=True, repr=False)
class ReadTokens(FileSource):
    """The `input_ids` in token files: Megatron's, datatrove's, Dolma's, nanoGPT's and llm.c's.

    With an index beside a file, a row is a document, and `Pack` takes the lengths from the index.
    Without one, a row is `length` tokens, and a file's last may be short. `dtype` is needed where
    no header or metadata file tells it. Other options as `ReadParquet`.
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("length", optional=True)
        if self.dtype is not None:
            dtype = np.dtype(self.dtype)
            if dtype.kind not in "iu" or dtype == np.uint64:
                raise ValueError(f"ReadTokens: dtype must be such as 'uint16', not {self.dtype!r}.")
            self._settle("dtype", str(dtype))

    def _format(self) -> Format:
        return _Tokens(self.dtype, self.length)

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        return _TokenFiles(shards, self._format(), self.columns, types)


class _TokenFiles(FileSet):
    def row_bytes(self, names: Collection[str] | None) -> int:
        """By the exact number of tokens. A default window, and so the order, depends on it."""
        tokens = sum((file.size or 0) // footer.offsets[0] for file, footer, _ in self.shards)
        types = [decode_schema(text).types[0] for text in {s.footer.schema for s in self.shards}]
        width: int = max(kind.value_type.byte_width for kind in types)
        return max(tokens * width // max(sum(self.sizes()), 1), 1)


class _Tokens(Format):
    """A shard is a file of tokens, with its companions beside it.

    `Footer.offsets` has the bytes of a token.
    """

    name = "a token file"
    reader = "ReadTokens"
    all_partition_keys = False
    typed_when_empty = True

    def __init__(self, dtype: str | None, length: int | None) -> None:
        self._opened, self._dtype, self._length = Recent(2**20), dtype, length
        self.key = [dtype, length] if dtype or length else None

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        return [found for pattern in patterns for found in _shards(pattern, options)]

    def footer(self, file: File) -> Footer:
        tokens = self._token_file(file)
        rows = max(SIZES.block_bytes * tokens.size // max(file.size or 0, 1), 1)
        sizes = [min(tokens.size - start, rows) for start in range(0, tokens.size, rows)]
        kind = pa.list_(pa.from_numpy_dtype(np.result_type(np.int32, tokens.dtype)))
        mark = sample_digest(
            file, *([tokens.dtype.str, self._length] * isinstance(tokens, FlatFile))
        )
        mark = sample_digest(file.beside, mark) if file.beside else mark
        return Footer(
            sizes, [0], encode_schema(pa.schema({IDS: kind})), mark, [tokens.dtype.itemsize]
        )

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        yield _piece(*self._opened(self._token_file, file).read(*_documents(footer, group)))

    def lengths(self, file: File, footer: Footer, group: int) -> Any:
        bounds = self._opened(self._token_file, file).bounds(*_documents(footer, group))
        return np.diff(bounds) // footer.offsets[0]

    def can_take(self, file: File, footer: Footer) -> bool:
        return True

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        yield _piece(*self._opened(self._token_file, file).take(np.array(rows)))

    def _token_file(self, file: File) -> TokenFile | FlatFile:
        if file.path.endswith((".idx", ".ds.index")):
            raise BadFileError(
                f"{file.name} has no {'.bin' if _PAIRED.search(file.path) else '.ds'} beside it"
            )
        if file.beside is None or not file.beside.path.endswith(".idx"):
            return FlatFile(file, self._dtype, self._length)
        tokens = TokenFile(index=file.beside, tokens=dataclasses.replace(file, beside=None))
        require_options(file, tokens.dtype, self._dtype, self._length)
        return tokens


def _shards(pattern: str, options: Mapping[str, Any]) -> list[Found]:
    """The token files that a path means, each with its companions in a chain `beside` it."""

    def named(*patterns: str) -> list[Found]:
        files = []
        for each in patterns:
            with contextlib.suppress(FileNotFoundError):
                files += find_files([each], options)
        return files

    # A path may be one of Megatron's two files, or their name without an extension.
    stem = _PAIRED.sub("", pattern)
    files = named(pattern) if stem == pattern else []
    files = files or named(f"{stem}.bin", f"{stem}.idx") or find_files([pattern], options)
    if pattern.endswith(".ds"):
        files += named(f"{pattern}.index", f"{pattern}.metadata")
    families: dict[str, list[Found]] = {}
    for found in files:
        if not _UNUSED.search(path := found.file.path):
            families.setdefault(_COMPANION.sub("", _PAIRED.sub("", path)), []).append(found)
    # datatrove also writes metadata for a whole folder.
    return [
        family[0]._replace(file=_chained([each.file for each in family]))
        for family in families.values()
        if not family[0].file.path.endswith(".metadata")
    ]


def _chained(files: list[File]) -> File:
    return dataclasses.replace(files[0], beside=_chained(files[1:])) if files[1:] else files[0]


def _documents(footer: Footer, group: int) -> tuple[int, int]:
    """The first document of a block, and the one after its last."""
    start = group * footer.groups[0]
    return start, start + footer.groups[group]


def _piece(tokens: np.ndarray, lengths: Ints) -> Piece:
    ids = tokens.astype(np.result_type(np.int32, tokens.dtype), copy=False)
    return {IDS: columns.as_lists(ids, lengths)}
