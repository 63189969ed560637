"""Keeping a census clear of random maps, whose results are others in the next epoch.

A fact may be taken after such a map if it reads no column that the map writes. Where the fact's
columns are known, the census goes round the map. Otherwise the map runs, the rows are marked with
the columns that it has written, and the stage which measures must not look at those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows

_CHANCE = "chance"  # the mark: for each column that may be random, the stage that wrote it

Change = Callable[[Rows], Rows]


def sparing(change: Change, stage: Any, asker: str, names: Iterable[str], rows: Rows) -> Rows:
    """What a random change makes of some rows. Raises if it writes one of the named columns."""
    made = change(rows)
    for name in _written(rows, made, names):
        raise stale(asker, stage, name)
    return made


def noting_chance(change: Change, stage: Any, is_random: bool, rows: Rows) -> Rows:
    """What a change makes of some rows. After a random one, whatever is written may be random."""
    made, earlier = change(rows), by_chance(rows)
    if not is_random and _CHANCE not in rows.marks:
        return made
    written = _written(rows, made, {*rows.columns, *made.columns})
    return made.marked(_CHANCE, [dict.fromkeys(written, str(stage)) | earlier] * len(made))


def by_chance(rows: Rows) -> dict[str, str]:
    """For each column of some rows that may be random, the stage that wrote it."""
    marks = {id(each): each for each in rows.marks.get(_CHANCE, ()) if each}
    return {name: stage for each in marks.values() for name, stage in each.items()}


def stale(asker: object, writer: object, name: str) -> ValueError:
    """The error for a stage whose census reads a column that may be random."""
    return ValueError(
        f"{asker} cannot follow {writer}, which writes {name!r}: its census would not hold in the "
        "next epoch. Put it before any random Map."
    )


def _written(before: Rows, after: Rows, names: Iterable[str]) -> list[str]:
    pairs = ((name, before.columns.get(name), after.columns.get(name)) for name in names)
    return sorted(name for name, old, new in pairs if not _is_unchanged(old, new))


def _is_unchanged(old: Any, new: Any) -> bool:
    if old is new or old is None or new is None:
        return old is new
    if isinstance(old, pa.Array) and isinstance(new, pa.Array) and old.equals(new):
        return True
    return repr(columns.to_python(old)) == repr(columns.to_python(new))
