"""Showing an explanation, and values from the data, in a terminal or a notebook."""

from __future__ import annotations

import html
from typing import Any

from tabulate import tabulate

_MOST_RANKS_SHOWN = 16


class Explanation(str):
    """Text that prints as a table, in a notebook too. `data` holds the same as JSON values."""

    data: dict[str, Any]

    def __new__(cls, data: dict[str, Any]) -> Explanation:
        self = super().__new__(cls, "\n\n".join(_sections(data, "simple")))
        self.data = data
        return self

    def __getnewargs__(self) -> tuple[Any]:
        return (self.data,)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "\n".join(_sections(self.data, "html"))


def printable(text: str) -> str:
    """Text with everything that a terminal would act on spelled out.

    >>> print(printable("caf\\xe9 \\x1b[31m\\n"))
    café \\x1b[31m\\n
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name.replace('_', ' ')}: {_cell(v)}" for name, v in value.items())
    if isinstance(value, int):
        return f"{value:,}"
    return printable(str(value or ""))


def _table(lines: list[dict[str, Any]], style: str) -> str:
    names = list(lines[0])
    cells = [[_cell(line.get(name)) for name in names] for line in lines]
    headers = [name.replace("_", " ") for name in names]
    sides = ["left" if name in ("stage", "source", "notes") else "right" for name in names]
    return str(tabulate(cells, headers, style, disable_numparse=True, colalign=sides))


def _sections(data: dict[str, Any], style: str) -> list[str]:
    ranks = data["ranks"]
    if len(ranks) > _MOST_RANKS_SHOWN:
        ranks = [*ranks[: _MOST_RANKS_SHOWN - 2], {"rank": "..."}, ranks[-1]]
    totals = _cell({name: value for name, value in data["totals"].items() if value is not None})
    texts = [printable(text) for text in (totals, *data["advice"]) if text]
    if style == "html":
        texts = [f"<p>{html.escape(text)}</p>" for text in texts]
    tables = [data["stages"], data.get("phases"), ranks]
    return [_table(lines, style) for lines in tables if lines] + texts
