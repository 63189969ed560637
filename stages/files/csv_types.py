"""The types of CSV columns, from how their values are written.

A footer says which form each column has in its file. Since a footer holds a schema, each form is
named by an Arrow type, which need not be the type that the column gets.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_WHOLE, _SHORT = r"0|-?[1-9]\d*", r"-?(0|[1-9]\d{0,14})"  # a float holds any of 15 digits
_FRACTION = r"-?((0|[1-9]\d*)(\.\d*)?[eE][-+]?\d+|(0|[1-9]\d*)?\.\d+|inf)"
_NO_NUMBER = r"(?i:nan|[-+]?inf(inity)?)"
_GLIMPSE_ROWS = 16
_NO_VALUE = pa.array(pyarrow.csv.ConvertOptions().null_values)  # such as NA

EMPTY, _SMALL, _COMMAS, _SPACED = pa.int8(), pa.int32(), pa.float32(), pa.float16()
_ONLY_NAN, _WITH_NAN, _SPACED_SMALL = pa.uint8(), pa.uint16(), pa.int16()


class Typing:
    """A column is of numbers only if all its values are written as numbers are."""

    forms: Mapping[pa.DataType, str] = {
        EMPTY: "",
        _SMALL: _SHORT,
        pa.int64(): _WHOLE,
        pa.float64(): f"{_SHORT}|{_FRACTION}",
        _ONLY_NAN: _NO_NUMBER,
        _WITH_NAN: f"{_SHORT}|{_FRACTION}|{_NO_NUMBER}",
        _SPACED_SMALL: f" *({_SHORT})? *",
        _SPACED: f" *({_SHORT}|{_FRACTION}|{_NO_NUMBER})? *",
        _COMMAS: rf"{_SHORT}(,\d+)?|{_FRACTION}|-?[1-9]\d{{0,2}}(,\d\d\d)+(\.\d+)?",
    }
    """A regular expression for each form. A column has the first that fits all its values."""

    def __init__(self, stated: Mapping[str, pa.DataType]) -> None:
        self.stated = stated
        self._spaced: set[str] = set()

    def fitting(self, texts: pa.Array, kinds: list[pa.DataType]) -> list[pa.DataType]:
        """Those of some forms that all of these values have, if they are not empty."""

        def fits(kind: pa.DataType) -> bool:
            for some in (texts[:_GLIMPSE_ROWS], texts):
                matches = pc.match_substring_regex(some, f"^({self.forms[kind]})?$")
                if pc.any(pc.invert(matches)).as_py():
                    return False
            return kind != pa.int64() or _are_64_bit(texts)

        for narrow, wider in _IMPLIED.items():  # which spares a look for each of the wider ones
            if narrow in kinds and fits(narrow):
                return [kind for kind in kinds if kind in wider or fits(kind)]
        return list(filter(fits, kinds))

    def type_of(self, name: str, kinds: set[pa.DataType]) -> pa.DataType:
        """The type of a column whose values have these forms in the files."""
        kinds = kinds - {EMPTY}
        if name in self.stated or not kinds - {_ONLY_NAN}:
            return self.stated.get(name, pa.string())
        if not kinds.isdisjoint((_SPACED, _SPACED_SMALL)):
            self._spaced.add(name)
        if kinds <= {_SMALL, _SPACED_SMALL, pa.int64()}:
            return pa.int64()
        numbers = {_SMALL, _SPACED_SMALL, pa.float64(), _ONLY_NAN, _WITH_NAN, _SPACED}
        if _COMMAS in kinds and kinds <= {*numbers, _COMMAS}:
            raise ValueError(
                f"ReadCsv: column {name!r} has numbers with commas. If those are decimal commas, "
                f"pass types={{{name!r}: float}}. Otherwise pass types={{{name!r}: str}}."
            )
        return pa.float64() if kinds <= numbers else pa.string()

    def require_stated(self, name: str, texts: pa.Array, delimiter: str) -> None:
        """Raise one of Arrow's errors unless some values clearly have their stated type."""
        kind = self.stated[name]
        if pa.types.is_floating(kind) and _any(texts, ","):
            is_odd_size = _any(texts, r",(\d{0,2}|\d{4,}) *$|^ *-?(0|\d{4,}),")
            if _any(texts, r"\.") or (delimiter == "," and not is_odd_size):
                raise pa.ArrowInvalid(
                    "its commas may separate thousands. State str as its type, and convert it "
                    "with Map"
                )
        self.converted(name, texts, kind)

    def converted(self, name: str, texts: pa.Array, kind: pa.DataType) -> pa.Array:
        """Some values in their column's type. An empty number is null."""
        if kind in (pa.string(), pa.large_string()):
            return texts.cast(kind)
        if name in self.stated or name in self._spaced:
            texts = pc.utf8_trim_whitespace(texts)
        if name in self.stated:
            texts = pc.if_else(pc.is_in(texts, _NO_VALUE), "", texts)
            if pa.types.is_integer(kind):  # pandas saves 1 beside a gap as 1.0
                texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0*$", r"\1")
            if pa.types.is_floating(kind):
                texts = pc.replace_substring_regex(texts, r"^(-?\d+),(\d+)$", r"\1.\2")
        return pc.if_else(pc.equal(texts, ""), None, texts).cast(kind)


_IMPLIED = {
    _SMALL: {_SMALL, pa.int64(), pa.float64(), _WITH_NAN, _SPACED_SMALL, _SPACED, _COMMAS},
    pa.float64(): {pa.float64(), _WITH_NAN, _SPACED, _COMMAS},
}
"""For some forms, those that a value then has too."""


class PandasTyping(Typing):
    """As in pandas, and so in `datasets`: `007` is 7, `True` is a boolean, `NA` is null."""

    _NULLS = pa.array([*_NO_VALUE.to_pylist(), "None", "<NA>"])
    forms = {  # noqa: RUF012
        EMPTY: "",
        pa.int64(): r" *[-+]?\d+ *",
        pa.float64(): r" *[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf(inity)?)) *",
        pa.bool_(): "True|TRUE|true|False|FALSE|false",
    }

    def fitting(self, texts: pa.Array, kinds: list[pa.DataType]) -> list[pa.DataType]:
        texts = texts.filter(pc.invert(pc.is_in(texts, self._NULLS)))
        fitting = [
            kind for kind in kinds if not _any(texts, f"^({self.forms[kind]})$", negated=True)
        ]
        return fitting if pa.int64() not in fitting or _are_64_bit(texts) else []

    def type_of(self, name: str, kinds: set[pa.DataType]) -> pa.DataType:
        kinds = kinds - {EMPTY}
        if name in self.stated or len(kinds) == 1:
            return self.stated.get(name) or kinds.pop()
        return pa.float64() if kinds <= {pa.int64(), pa.float64()} else pa.string()

    def require_stated(self, name: str, texts: pa.Array, delimiter: str) -> None:
        self.converted(name, texts, self.stated[name])

    def converted(self, name: str, texts: pa.Array, kind: pa.DataType) -> pa.Array:
        texts = pc.if_else(pc.is_in(texts, self._NULLS), None, texts)
        if pa.types.is_integer(kind):
            texts = pc.replace_substring_regex(texts, r"^ *\+?(-?\d+)(\.0*)? *$", r"\1")
        return (pc.utf8_trim_whitespace(texts) if pa.types.is_floating(kind) else texts).cast(kind)


def _any(texts: pa.Array, pattern: str, negated: bool = False) -> bool:
    matches = pc.match_substring_regex(texts, pattern)
    return bool(pc.any(pc.invert(matches) if negated else matches).as_py())


def _are_64_bit(texts: pa.Array) -> bool:
    longest = texts.filter(pc.greater(pc.binary_length(texts), 18))
    return all(len(text) < 40 and -(2**63) <= int(text) < 2**63 for text in longest.to_pylist())
