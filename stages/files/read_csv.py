"""Reading CSV and TSV."""

from __future__ import annotations

import codecs
import dataclasses
import re
import warnings
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.stage.source import Piece
from pipeline.storage.files import File
from stages.files.csv_header import SAMPLE_BYTES, Header, header_of
from stages.files.csv_rows import blocks, parse
from stages.files.footers import Footer, Format, decode_schema, encode_schema, sample_digest
from stages.files.foreign import BadFileError, diagnosis
from stages.files.schemas import unify
from stages.files.source import FileSource
from stages.files.streams import GROUP_BYTES, opened, part_of

_PYTHON_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_FOREIGN = re.compile(rb'.*\x00|\s*(\{\s*"|\[\s*\{|<!DOCTYPE|<html|version https://git-lfs)', re.S)

# How a column's values are written. A footer has the first of these types that fits all of them.
_WHOLE, _SHORT = r"0|-?[1-9]\d*", r"-?(0|[1-9]\d{0,14})"  # a float holds any of 15 digits
_FRACTION = r"-?((0|[1-9]\d*)(\.\d*)?[eE][-+]?\d+|(0|[1-9]\d*)?\.\d+|inf)"
_EMPTY, _SMALL, _COMMAS, _SPACED = pa.int8(), pa.int32(), pa.float32(), pa.float16()
_FORMS = {
    _EMPTY: "",
    _SMALL: _SHORT,
    pa.int64(): _WHOLE,
    pa.float64(): f"{_SHORT}|{_FRACTION}",
    _COMMAS: rf"{_SHORT}(,\d+)?",
    _SPACED: f" *({_SHORT}|{_FRACTION}) *",
}
_GLIMPSE_ROWS = 16
_NO_VALUE = pyarrow.csv.ConvertOptions().null_values  # such as NA, where a type is stated


@dataclasses.dataclass(frozen=True, repr=False)
class ReadCsv(FileSource):
    """The rows of CSV or TSV files: plain, gzip, zstd or bzip2. Other options as `ReadParquet`.

    A column is integers or floats only if all its values are written as those are, so `007` and
    `NA` stay text. An empty number is null. Each file is read once to index it. Files are UTF-8,
    and a row may have up to 128 MiB.

    Args:
        delimiter: By default a comma, semicolon, tab or bar, where the first rows make that clear.
        skip_rows: The rows above the header, such as a title. They too are found where that is
            clear.
        types: Arrow types by column, in place of those that are inferred. Unless such a type is
            text, `NA` and the like are null.
    """

    _: dataclasses.KW_ONLY
    delimiter: str | None = None
    skip_rows: int | None = None
    types: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("skip_rows", least=0, optional=True)
        if self.delimiter is not None and not re.fullmatch(
            r'[^"\r\n\x80-\U0010ffff]', self.delimiter
        ):
            raise ValueError(f"ReadCsv: delimiter must be one character, not {self.delimiter!r}.")
        self._settle("types", self.types and {n: _type(t) for n, t in self.types.items()})

    def _format(self) -> Format:
        return _Csv(self.delimiter, self.skip_rows, self.types or {})


def _type(given: Any) -> pa.DataType:
    kind = pa.type_for_alias(given) if isinstance(given, str) else _PYTHON_TYPES.get(given, given)
    if not isinstance(kind, pa.DataType):
        raise TypeError(f"ReadCsv: types takes str, int, float, bool or Arrow's, not {given!r}.")
    return kind


class _Csv(Format):
    """`Footer.offsets` has the delimiter, and the byte at which the rows begin.

    Unless the file is compressed, the ends of its blocks follow.
    """

    name = "CSV"
    reader = "ReadCsv"
    indexed = True
    indexed_in_python = False
    may_have_no_bytes = True

    def __init__(self, delimiter: str | None, skip_rows: int | None, types: Mapping[str, Any]):
        self._delimiter, self._skip_rows, self._types = delimiter, skip_rows, types
        self.key = [delimiter, skip_rows, {name: str(kind) for name, kind in types.items()}]

    def footer(self, file: File) -> Footer:
        try:
            return self._footer(file)
        except UnicodeDecodeError as error:
            near = bytes(error.object[max(error.start - 20, 0) : error.end + 10])
            raise BadFileError(f"{file.name} is not UTF-8, at {near!r}. Save it as that") from None

    def _footer(self, file: File) -> Footer:
        with opened(file) as stream:
            sample = stream.read(SAMPLE_BYTES)
        if _FOREIGN.match(sample[:512]):
            raise diagnosis(file, self.name, self.reader, "it has a NUL byte, or is no table")
        header = header_of(file.name, sample, self._delimiter, self._skip_rows)
        if header is None:
            return Footer([], [], encode_schema(pa.schema([])), sample_digest(file), [])
        forms, sizes, edges = {name: list(_FORMS) for name in header.names}, [], [header.start]
        with opened(file) as stream:
            line, wanted = 1 + stream.read(header.start).count(b"\n"), set(header.names)
            for size, texts in blocks(file.name, _Utf8(stream), header, wanted, GROUP_BYTES, line):
                sizes.append(len(next(iter(texts.values()))))
                edges.append(edges[-1] + size)
                for name in list(wanted):
                    forms[name] = _fitting(texts[name], forms[name])
                    if name in self._types:
                        self._require_type(file, name, texts[name])
                    elif not forms[name]:
                        wanted.discard(name)
            weights = [-(-edges[-1] // max(sum(sizes) * len(forms), 1))] * len(forms)
            if not stream.seekable():
                sizes, edges = [sum(sizes)], edges[:1]
        schema = pa.schema({name: (*kinds, pa.string())[0] for name, kinds in forms.items()})
        mark = sample_digest(file, sizes, header)
        return Footer(sizes, weights, encode_schema(schema), mark, [ord(header.delimiter), *edges])

    def _require_type(self, file: File, name: str, texts: pa.Array) -> None:
        try:
            self.cast(name, texts, self._types[name])
        except pa.ArrowException as error:
            kind = self._types[name]
            raise BadFileError(f"Column {name!r} of {file.name} is not {kind}: {error}") from None

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        delimiter, *edges = footer.offsets
        header = Header(chr(delimiter), decode_schema(footer.schema).names, edges[0])
        if edges[1:]:
            yield parse(file.name, part_of(file, *edges[group : group + 2]), header, names)
            return
        with opened(file) as stream:
            stream.read(header.start)
            yield from (
                texts for _, texts in blocks(file.name, stream, header, names, GROUP_BYTES // 8)
            )

    def has_whole_blocks(self, footer: Footer) -> bool:
        return len(footer.offsets) == 2

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        files, found = list(named), dict[str, set[pa.DataType]]()
        for name, kind in (pair for _, types in files for pair in types.items()):
            found.setdefault(name, set()).add(kind)
        if unknown := sorted(self._types.keys() - found.keys()):
            raise ValueError(f"ReadCsv: types names {unknown}, but the columns are {list(found)}.")
        # A spreadsheet saves the columns that were ever touched.
        unused = [n for n in found if n.startswith("Unnamed: ") and found[n] == {_EMPTY}]
        kept = [name for name in found if name not in unused and name in (names or found)]
        kinds = {name: self._types.get(name) or _common(name, found[name]) for name in kept}
        own = [(file, {n: kinds.get(n) for n in types if n not in unused}) for file, types in files]
        return unify(own, names)

    def cast(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if column.type != pa.string() or kind in (pa.string(), pa.large_string()):
            return super().cast(name, column, kind)
        if name in self._types:
            column = pc.utf8_trim_whitespace(column)
            column = pc.if_else(pc.is_in(column, pa.array(_NO_VALUE)), "", column)
        if name in self._types and pa.types.is_integer(kind):  # pandas saves 1 beside a gap as 1.0
            column = pc.replace_substring_regex(column, r"^(-?\d+)\.0*$", r"\1")
        if name in self._types and pa.types.is_floating(kind):
            column = pc.replace_substring_regex(column, r"^(-?\d+),(\d+)$", r"\1.\2")
        return pc.if_else(pc.equal(column, ""), None, column).cast(kind)


class _Utf8:
    """A stream that raises as soon as what is read from it is not UTF-8."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.peek = stream, stream.peek
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def read(self, size: int) -> bytes:
        return self._checked(self._stream.read(size))

    def readline(self, size: int) -> bytes:
        return self._checked(self._stream.readline(size))

    def _checked(self, content: bytes) -> bytes:
        self._decoder.decode(content, final=not content)
        return content


def _fitting(texts: pa.Array, kinds: list[pa.DataType]) -> list[pa.DataType]:
    """Those of the `_FORMS` that all of some values have, if they are not empty."""

    def fits(kind: pa.DataType) -> bool:
        for some in (texts[:_GLIMPSE_ROWS], texts):
            if pc.any(pc.invert(pc.match_substring_regex(some, f"^({_FORMS[kind]})?$"))).as_py():
                return False
        return kind != pa.int64() or _are_64_bit(texts)

    if _SMALL in kinds and fits(_SMALL):  # then all the later ones fit too
        return [kind for kind in kinds if kind != _EMPTY or fits(_EMPTY)]
    return list(filter(fits, kinds))


def _are_64_bit(texts: pa.Array) -> bool:
    longest = texts.filter(pc.greater(pc.binary_length(texts), 18))
    return all(-(2**63) <= int(text[:21]) < 2**63 for text in longest.to_pylist())


def _common(name: str, kinds: set[pa.DataType]) -> pa.DataType:
    """The type of a column whose values have these forms in the files."""
    kinds = kinds - {_EMPTY}
    for number in (pa.int64(), pa.float64()):
        if kinds and kinds <= {_SMALL, number}:
            return number
    for form, what, meaning in [
        (_COMMAS, "with commas", "are decimal commas"),
        (_SPACED, "among spaces", "mean nothing"),
    ]:
        if form in kinds and kinds <= {_SMALL, pa.float64(), form}:
            warnings.warn(
                f"ReadCsv: column {name!r} has numbers {what}, and stays text. If those "
                f"{meaning}, pass types={{{name!r}: float}}.",
                stacklevel=1,
            )
    return pa.string()
