"""Reading CSV and TSV."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.util.sizes import SIZES
from stages.files.csv_header import Header, Sample, Stated, header_of
from stages.files.csv_quoting import Dialect, Quotes, QuotingError
from stages.files.csv_rows import are_empty, blocks, parse
from stages.files.csv_types import EMPTY, Typing
from stages.files.footer_store import Footer
from stages.files.footers import Format, decode_schema, encode_schema, sample_digest
from stages.files.foreign import BadFileError, diagnosis, undecodable
from stages.files.schemas import unify
from stages.files.source import LazyOrNot
from stages.files.streams import UTF_8, encoding_named, opened, part_of

_PYTHON_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_FOREIGN = re.compile(rb'.*\x00|\s*(\{\s*"|\[\s*\{|<!DOCTYPE|<html|version https://git-lfs)', re.S)
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@dataclasses.dataclass(frozen=True, repr=False)
class ReadCsv(LazyOrNot):
    """The rows of CSV or TSV files: plain, gzip, zstd or bzip2. Other options as `ReadParquet`.

    A column is integers or floats only if all its values are written as those are, so `007` and
    `NA` stay text. An empty number is null, and `NaN` among numbers is a float. Each file is read
    once to index it. Where a file can be read in two ways, an error names the option that decides.

    Args:
        delimiter: By default a comma, semicolon, tab or bar, where the first rows make that clear.
        skip_rows: The rows above the header, such as a title. They too are found where that is
            clear. With 0, the first row is the header whatever it holds.
        names: The columns of a file without a header. With `skip_rows=1` they replace one.
        types: Arrow types by column, in place of those that are inferred. Unless such a type is
            text, `NA` and the like are null.
        quote: The character around fields, or None if no field is quoted. By default it is `"`, but
            a tab-separated file whose quotes make no sense is read with none.
        escape: The character before a quote within quotes, such as Spark's backslash.
        encoding: Any that Python has. A file in another than UTF-8 is read from its start.
        empty_rows: Whether to `"keep"` or `"skip"` a row whose cells are all empty. By default only
            those at a file's end are skipped, since a spreadsheet saves all that it ever touched.
    """

    _: dataclasses.KW_ONLY
    delimiter: str | None = None
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    types: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    quote: Any = ...
    escape: str | None = None
    encoding: str = UTF_8
    empty_rows: Literal["keep", "skip"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("skip_rows", least=0, optional=True)
        self._require_choice("empty_rows", ("keep", "skip", None))
        if self.names is not None:
            self._settle(
                "names", (self.names,) if isinstance(self.names, str) else tuple(self.names)
            )
        given = {"delimiter": self.delimiter, "quote": self.quote, "escape": self.escape}
        given = {name: each for name, each in given.items() if each not in (None, ...)}
        for name, each in given.items():
            if not isinstance(each, str) or not re.fullmatch(r"[^\r\n\x80-\U0010ffff]", each):
                raise ValueError(f"ReadCsv: {name} must be one character, not {each!r}.")
        if len({*given.values(), given.get("quote", '"')}) < len({*given, "quote"}):
            raise ValueError(
                "ReadCsv: delimiter, quote and escape must be three different characters."
            )
        self._settle("encoding", encoding_named(self, self.encoding))
        self._settle("types", self.types and {n: _type(t) for n, t in self.types.items()})

    def _format(self) -> Format:
        return Csv(self, Typing(self.types or {}))


def _type(given: Any) -> pa.DataType:
    kind = pa.type_for_alias(given) if isinstance(given, str) else _PYTHON_TYPES.get(given, given)
    if not isinstance(kind, pa.DataType):
        raise TypeError(f"ReadCsv: types takes str, int, float, bool or Arrow's, not {given!r}.")
    return kind


class _Index(NamedTuple):
    """One way to read a file."""

    footer: Footer
    has_longer_rows: bool = False  # whether quotes may have joined several lines into one row
    has_backslash_quote: bool = False


class Csv(Format):
    """`Footer.offsets` has the delimiter, the quote or 0, and the byte at which the rows begin.

    If the file can seek, the ends of its blocks follow.
    """

    name = "CSV"
    reader = "ReadCsv"
    indexed = True
    indexed_in_python = False
    may_have_no_bytes = True

    def __init__(self, options: ReadCsv, typing: Typing) -> None:
        self._options, self._typing = options, typing
        self._stated = Stated(options.delimiter, options.skip_rows, options.names)
        self._types = {name: str(kind) for name, kind in typing.stated.items()}
        others = [str(options.quote), options.escape, options.encoding, options.empty_rows]
        self.key = [type(typing).__name__, *self._stated, self._types, *others]

    def footer(self, file: File) -> Footer:
        try:
            with opened(file, self._options.encoding) as stream:
                sample = Sample.of(stream)
            if _FOREIGN.match(sample.content[:512]) and not sample.content.startswith(
                _UTF_16_MARKS
            ):
                raise diagnosis(file, self.name, self.reader, "it has a NUL byte, or is no table")
            if self._options.quote is ...:
                return self._with_any_quoting(file, sample)
            return self._index(file, sample, self._options.quote).footer
        except UnicodeError as error:
            raise undecodable(file, self._options.encoding, error) from None

    def _with_any_quoting(self, file: File, sample: Sample) -> Footer:
        """Tab-separated files are often written with no quoting, and hold quotes as plain text."""
        try:
            quoted = self._index(file, sample, '"')
        except BadFileError:
            plain = self._as_plain_tsv(file, sample)
            if plain is None or plain.has_backslash_quote:
                raise
            return plain.footer
        plain = self._as_plain_tsv(file, sample) if quoted.has_longer_rows else None
        counts = [sum(each.footer.groups) for each in (quoted, plain or quoted)]
        if counts[0] != counts[1]:
            raise QuotingError(
                f"{file.name} has {counts[0]:,} rows if its quotes enclose fields, and "
                f"{counts[1]:,} if they are plain text. Pass quote='\"' for the first, or "
                "quote=None for the second"
            )
        return quoted.footer

    def _as_plain_tsv(self, file: File, sample: Sample) -> _Index | None:
        """A file without quoting, if it is separated by tabs and all its lines are as wide."""
        try:
            header = header_of(file.name, sample, self._stated, None, None)
            is_tsv = header is not None and _is_tab_separated(file, header)
            return self._index(file, sample, None) if is_tsv and not self._options.escape else None
        except BadFileError:
            return None

    def _index(self, file: File, sample: Sample, quote: str | None) -> _Index:
        header = header_of(file.name, sample, self._stated, quote, self._options.escape)
        if header is None:
            return _Index(Footer([], [], encode_schema(pa.schema([])), sample_digest(file), []))
        dialect, forms = header.dialect, {name: list(self._typing.forms) for name in header.names}
        sizes, edges, quotes = (
            list[int](),
            [header.start],
            Quotes(file.name, dialect, self._options.quote is ...),
        )
        spare = 0  # the empty rows at the end
        with opened(file, self._options.encoding) as stream:
            line, wanted = 1 + stream.read(header.start).count(b"\n"), set(header.names)
            for content, texts in blocks(
                file.name, stream, header, wanted, SIZES.block_bytes, line
            ):
                content.decode()
                count = len(next(iter(texts.values())))
                quotes.check(content, count, line)
                line += content.count(b"\n")
                may_be_empty = (
                    len(texts) == len(forms) > 1
                )  # a lone empty cell is quoted on purpose
                empty = are_empty(texts) if may_be_empty else np.zeros(count, bool)
                filled = np.flatnonzero(~empty)
                spare = count - 1 - int(filled[-1]) if len(filled) else spare + count
                sizes.append(len(filled) if self._options.empty_rows == "skip" else count)
                edges.append(edges[-1] + len(content))
                self._learn_forms(file, dialect, texts, forms, wanted)
            if self._options.empty_rows is None:
                sizes = (
                    np.diff(np.minimum(np.cumsum(sizes), sum(sizes) - spare), prepend=0)
                    .astype(int)
                    .tolist()
                )
            weights = [-(-edges[-1] // max(sum(sizes) * len(forms), 1))] * len(forms)
            if not stream.seekable():
                sizes, edges = [sum(sizes)], edges[:1]
        schema = pa.schema({name: (*kinds, pa.string())[0] for name, kinds in forms.items()})
        mark = sample_digest(file, sizes, [dialect.delimiter, header.names, header.start])
        offsets = [ord(dialect.delimiter), ord(quote or "\0"), *edges]
        footer = Footer(sizes, weights, encode_schema(schema), mark, offsets)
        return _Index(footer, quotes.have_joined_lines, quotes.follow_backslash)

    def _learn_forms(
        self,
        file: File,
        dialect: Dialect,
        texts: Mapping[str, pa.Array],
        forms: dict[str, list[pa.DataType]],
        wanted: set[str],
    ) -> None:
        """Narrow each column's forms by a block. One that is text is no longer `wanted`."""
        for name in list(wanted):
            forms[name] = self._typing.fitting(texts[name], forms[name])
            if name in self._types:
                try:
                    self._typing.require_stated(name, texts[name], dialect.delimiter)
                except pa.ArrowException as error:
                    kind = self._types[name]
                    raise BadFileError(
                        f"Column {name!r} of {file.name} is not {kind}: {error}"
                    ) from None
            elif not forms[name]:
                wanted.discard(name)

    def value_key(self, footer: Footer) -> list[Any]:
        options, quote = self._options, chr(footer.offsets[1]) if footer.offsets else '"'
        key = [type(self._typing).__name__, self._types, quote, options.escape, options.encoding]
        return [] if key == [Typing.__name__, {}, '"', None, UTF_8] else key

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        left = footer.groups[group]  # any rows beyond those are the empty ones at the end
        for texts in self._parsed(file, footer, group, names):
            if self._options.empty_rows == "skip" and len(texts) == len(footer.weights) > 1:
                filled = pa.array(~are_empty(texts))
                texts = {name: column.filter(filled) for name, column in texts.items()}
            yield (kept := {name: column[:left] for name, column in texts.items()})
            left -= len(next(iter(kept.values())))

    def _parsed(
        self, file: File, footer: Footer, group: int, names: Collection[str]
    ) -> Iterator[dict[str, pa.Array]]:
        delimiter, quote, *edges = footer.offsets
        dialect = Dialect(chr(delimiter), chr(quote) if quote else None, self._options.escape)
        header = Header(dialect, decode_schema(footer.schema).names, edges[0])
        if edges[1:]:
            yield parse(file.name, part_of(file, *edges[group : group + 2]), header, names)
            return
        with opened(file, self._options.encoding) as stream:
            stream.read(header.start)
            for _, texts in blocks(file.name, stream, header, names, SIZES.block_bytes // 8):
                yield texts

    def has_whole_blocks(self, footer: Footer) -> bool:
        return len(footer.offsets) == 3

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        files, found = list(named), dict[str, set[pa.DataType]]()
        for name, kind in (pair for _, types in files for pair in types.items()):
            found.setdefault(name, set()).add(kind)
        if unknown := sorted(self._types.keys() - found.keys()):
            raise ValueError(f"ReadCsv: types names {unknown}, but the columns are {list(found)}.")
        # A spreadsheet saves the columns that were ever touched.
        unused = [n for n in found if n.startswith("Unnamed: ") and found[n] == {EMPTY}]
        unused = [] if self._options.empty_rows == "keep" else unused
        kept = [name for name in found if name not in unused and name in (names or found)]
        kinds = {name: self._typing.type_of(name, found[name]) for name in kept}
        own = [(file, {n: kinds.get(n) for n in types if n not in unused}) for file, types in files]
        return unify(own, names)

    def cast(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if column.type != pa.string():
            return super().cast(name, column, kind)
        return self._typing.converted(name, column, kind)


def _is_tab_separated(file: File, header: Header) -> bool:
    return header.dialect.delimiter == "\t" if header.names[1:] else ".tsv" in file.name
