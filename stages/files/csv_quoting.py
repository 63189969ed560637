"""How a CSV file quotes its fields, and whether it keeps to that."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from stages.files.foreign import BadFileError


class QuotingError(BadFileError):
    """A file's quotes are not as its dialect has them."""


class Dialect(NamedTuple):
    """The characters that have a meaning in a file."""

    delimiter: str
    quote: str | None = '"'  # None if quotes are plain characters
    escape: str | None = None  # within quotes, it makes a plain character of a quote or of itself

    def has_quoted_field(self, rows: Any) -> bool:
        """Whether a field among some whole rows begins with a quote."""
        if self.quote is None or (quote := self.quote.encode()) not in rows:
            return False
        starts = (before + quote for before in (self.delimiter.encode(), b"\n", b"\r"))
        return bool(rows.startswith(quote) or any(start in rows for start in starts))

    def flaw_in(self, rows: Any, strictly: bool) -> int | None:
        """The place of the first field that is quoted wrongly, among some whole rows.

        Text after a closing quote is always wrong, since the parser would drop the quotes.
        `strictly`, as in RFC 4180, so is a quote within a field that does not begin with one.
        """
        if self.quote is None or self.quote.encode() not in rows:
            return None
        field, end = self._field(strictly), f"[{_spelt(self.delimiter)}\\r\\n]"
        whole = pa.array([bytes(rows)], pa.large_binary())
        if pc.match_substring_regex(whole, rf"\A(?:{field}{end})*{field}\z")[0].as_py():
            return None
        return re.match(f"(?:{field}{end})*+".encode(), rows).end()  # type: ignore[union-attr]

    def unescaped(self, rows: Any) -> Any:
        """Some rows with two quotes for each escaped one. Arrow would unescape bare fields."""
        if self.escape is None or self.quote is None or self.escape.encode() not in bytes(rows):
            return rows
        quote, escape = self.quote.encode(), self.escape.encode()
        plain = {escape + quote: quote * 2, escape * 2: escape}
        pairs = functools.partial(
            re.compile(b"|".join(map(re.escape, plain))).sub, lambda pair: plain[pair[0]]
        )
        quoted = rf"(?<![^{_spelt(self.delimiter)}\r\n]){self._quoted}"
        return re.sub(quoted.encode(), lambda field: pairs(field[0]), bytes(rows))

    @property
    def _quoted(self) -> str:
        """A regular expression for a field in quotes."""
        quote = _spelt(self.quote or "")
        if self.escape is None:
            return f"{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*{quote}"
        escape = _spelt(self.escape)
        plain = f"[^{quote}{escape}]*"
        return rf"{quote}{plain}(?:(?:{escape}[\s\S]|{quote}{quote}){plain})*{quote}"

    def _field(self, strictly: bool) -> str:
        ends, quote = rf"{_spelt(self.delimiter)}\r\n", _spelt(self.quote or "")
        bare = f"[^{quote}{ends}]*" if strictly else f"(?:[^{quote}{ends}][^{ends}]*)?"
        return f"(?:{self._quoted}|{bare})"


def quoting_error(name: str, problem: str, rows: Any) -> QuotingError:
    """The error for a file whose quotes make no sense, with the option that would explain them."""
    if b'\\"' in rows:
        return QuotingError(
            f"{name} {problem}. It has a backslash before a quote. If that is an escape, as Spark "
            "writes it, pass escape='\\\\'. If quotes are plain text, pass quote=None"
        )
    return QuotingError(
        f"{name} {problem}. If quotes are plain text, pass quote=None. If they are so only inside "
        "fields that do not begin with one, pass quote='\"'"
    )


def _spelt(character: str) -> str:
    return f"\\x{ord(character):02x}"


class Quotes:
    """Checks the quotes of a file's blocks in turn. `strictly` is as for `Dialect.flaw_in`.

    A quote inside a field is plain text for certain in a file where no field begins with one.
    """

    def __init__(self, name: str, dialect: Dialect, strictly: bool) -> None:
        self._name, self._dialect, self._strictly = name, dialect, strictly
        self._has_quoted, self._flaws = False, list[QuotingError]()
        self.have_joined_lines = self.follow_backslash = False

    def check(self, rows: bytearray, count: int, line: int) -> None:
        """Raise if the quotes are wrong, as far as these `count` rows and those before tell."""
        if self._dialect.quote is None:
            self.follow_backslash |= b'\\"' in rows
            return
        if self._dialect.has_quoted_field(rows):
            self._has_quoted = True
            lines = (rows.count(b"\n") or rows.count(b"\r")) + (not rows.endswith((b"\n", b"\r")))
            self.have_joined_lines |= lines > count
        if (place := self._dialect.flaw_in(rows, self._strictly)) is not None:
            line += rows.count(b"\n", 0, place)
            field = rows[place : place + 60].decode(errors="replace")
            self._flaws.append(
                quoting_error(self._name, f"has a stray quote in line {line}, at {field!r}", rows)
            )
        if self._flaws and self._has_quoted:
            raise self._flaws[0]
