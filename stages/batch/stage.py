"""Rows into batches of a fixed size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.census.facts import CensusPlan, as_numpy
from pipeline.census.groups import Regrouped
from pipeline.data import columns
from pipeline.data.keys import has_members, hash_members
from pipeline.data.rows import Rows
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.order import value_of
from pipeline.planning.origins import SourceRow, Tally
from pipeline.planning.plan import Consumed, Plan, RowFetcher, Work
from pipeline.planning.plans import then
from pipeline.planning.spread import spreading
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import (
    ENDLESS,
    Hashes,
    Ints,
    capped,
    ceil_div,
    groups,
    offsets,
    runs,
    span,
)
from pipeline.util.memo import lazy
from pipeline.util.warning import CostWarning, SkipWarning, warn
from stages.batch.dedup import arrange


@dataclasses.dataclass(frozen=True, repr=False)
class Batch(Stage):
    """Batches of `size` rows. The last is short (`"keep"`), filled (`"pad"`) or gone (`"drop"`).

    With one `dedup` key, `n` rows whose commonest key occurs `m` times take `max(ceil(n / size),
    m)` batches, the least possible. Where `m` wins, `"keep"` spreads the rows evenly, `"drop"`
    yields as many full batches as there can be, and a warning names the key. With several keys the
    arrangement is a first fit, and may take a few batches more.

    Args:
        dedup: Columns in which no value may be in two rows of a batch, in one column or across
            them. A repeat inside one row is fine, and nulls never clash. Each member of a list of
            texts or integers is a value, such as a row's hard negatives. Token ids, in a column
            whose name ends in `input_ids`, and other lists are one value.
        window: How far `dedup` and `by` may move a row. The default is that of `Shuffle`.
        by: Columns in which all rows of a batch have one value. What a window leaves over of a
            value waits for the next, so each value has one last batch. If more than a window of
            rows would wait, the values that have waited longest get a last batch at once.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"x": x} for x in "aabbc"))
    >>> [(batch["x"], batch.valid.tolist()) for batch in rows | Batch(3, "pad")]
    [(['a', 'a', 'b'], [True, True, True]), (['b', 'c', 'b'], [True, True, False])]
    >>> [batch["x"] for batch in rows | Batch(3, dedup="x")]
    [['a', 'b', 'c'], ['a', 'b']]
    """

    size: int
    remainder: Literal["keep", "pad", "drop"] = "keep"
    dedup: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    window: int | None = None
    by: str | Sequence[str] | None = None
    version: str | int | None = None

    def __post_init__(self) -> None:
        self._require_count("size")
        self._require_count("window", optional=True)
        self._require_choice("remainder", ("keep", "pad", "drop"))
        self._require_names("dedup")
        if not isinstance(self.by, str):
            self._require_names("by")

    def _run_length(self) -> int | None:
        return None if self.dedup or self.by else self.size

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Group(self._run_length(), lambda size: dataclasses.replace(self, size=size)),)

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.batched:
            raise ValueError(f"{self} cannot follow {upstream.batched}. Remove one of them.")
        return (upstream if self._run_length() else self._counting(upstream)).but(batched=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        if self._run_length():
            return _Runs(upstream, self, context)
        names: Any = (*(self.dedup or ()), *_names(self.by)) if self.by else self.dedup
        schema = upstream.layout.schema or pa.schema([])
        lists = [f.name for f in schema if f.name in (self.dedup or ()) and has_members(f)]
        key = _KeyOfMembers(names) if lists else ("keys", names)
        return _ByKeys(self._census(upstream, context, self._keys, names, key), self, context)

    def _keys(self, rows: Rows) -> pa.Array:
        return hash_members(self.dedup or (), _names(self.by), self, rows)


def _names(by: str | Sequence[str] | None) -> Sequence[str]:
    return [by] if isinstance(by, str) else by or ()


class _KeyOfMembers(NamedTuple):
    """The content key of a census in which the members of lists are keys."""

    names: tuple[str, ...]

    def uncorrected(self) -> tuple[Any, ...]:
        """The key under which each list was stored as one value."""
        return "keys", self.names

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (["members", self.names],)


class _Runs(Plan):
    """Positions need no translating: slot s of batch b is upstream row b * size + s."""

    def __init__(self, upstream: Plan, stage: Batch, context: Context) -> None:
        super().__init__(upstream)
        self.layout = upstream.layout.but(width=stage.size, remainder=stage.remainder)
        spreads = spreading(context)
        self.order_key = {"remainder": stage.remainder, spreads.name: spreads}  # size may change
        self.size_bound = self._batches(upstream.size_bound)

    def count(self, limit: int) -> int:
        spare = 0 if self.layout.uniform else self.layout.width - 1  # one row begins a batch
        rows = capped(limit * self.layout.width - spare) if limit < ENDLESS else ENDLESS
        return self._batches(self.upstream.count(rows)) if limit else 0

    @lazy
    def full_items(self) -> int:
        return ENDLESS if self.size == ENDLESS else self.upstream.size // self.layout.width

    @lazy
    def dropped_here(self) -> int:
        dropping = self.layout.uniform and self.size != ENDLESS
        return self.upstream.size % self.layout.width if dropping else 0

    def sizes(self, items: Ints) -> Ints:
        width = self.layout.width
        rows = self.upstream.count(capped((int(items.max(initial=-1)) + 1) * width))
        return np.minimum(rows - items * width, width)

    def outputs_before(self, items: Ints) -> Ints:
        return np.minimum(-(-items // self.layout.width), self.size)

    def consumed_upstream(self, consumed: Consumed) -> Consumed:
        return Consumed(self.upstream.count(consumed.items * self.layout.width))

    def holding(self, row: SourceRow, stop: int) -> Ints:
        return self.upstream.holding(row, capped(self.count(stop) * self.layout.width))

    def _tally_of_parts(self, stop: int) -> Tally | None:
        return self.upstream.tally(stop * self.layout.width)

    def _batches(self, rows: int) -> int:
        dropping = self.layout.uniform and rows != ENDLESS
        return rows // self.layout.width if dropping else ceil_div(rows, self.layout.width)

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "too few for a batch"} if self.dropped_here else {}


class _ByKeys(Regrouped):
    """Its facts are the hashes of the `dedup` columns, and then those of the `by` columns."""

    def __init__(self, keys: CensusPlan, stage: Batch, context: Context) -> None:
        self._stage, self._names = stage, list(stage.dedup or ())
        self._told: dict[str, Any] = context.once("warnings", dict)
        option = context.window(stage.window, _whole_batches(keys.layout.window(), stage.size))
        window = _whole_batches(value_of(option), stage.size)
        spreads, carries = spreading(context), context.setting("carries rows over", True)
        carry = functools.partial(self._carry, window) if stage.by and carries.value else None
        layout = {"width": stage.size, "remainder": stage.remainder}
        super().__init__(keys, window, self._arrange, context, carry, **layout)
        options = {"size": stage.size, "remainder": stage.remainder}
        options["window"] = window if stage.window else option
        self.order_key = options | keys.marks | {spreads.name: spreads}
        if stage.by:
            self.order_key |= {"by": stage.by, carries.name: carries}

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        work = super().read(positions, fetcher)
        if not self._told.get("unnamed") or fetcher.rehearsing:
            return work
        return then(work, functools.partial(_name_key, self._stage, self._told))

    def notes(self) -> Mapping[str, int | str]:
        why = "in no full batch without a clash" if self._names else "too few for a batch"
        return {"why": why} if self.dropped_here else {}

    def _arrange(self, number: int, keys: Hashes) -> tuple[Ints, Ints]:
        is_dropping = self._stage.remainder == "drop"
        if not self._stage.by:
            return self._apart(number, keys, is_dropping)
        each = self._by_value(keys)
        return _in_turns([self._batches(number, keys, rows, is_dropping) for rows in each])

    def _carry(self, most: int, number: int, keys: Hashes) -> tuple[Ints, Ints, Ints]:
        """The full batches of each value, and at most so many of the rows that are left over."""
        made, left = [], []
        for rows in self._by_value(keys):
            order, sizes = self._batches(number, keys, rows, is_dropping=True)
            made.append((order, sizes))
            left.append(np.setdiff1d(rows, order, assume_unique=True))
        waiting = sorted(filter(len, left), key=lambda rows: -int(rows[0]))  # the oldest is last
        count = sum(map(len, waiting))
        while count > most:
            oldest = waiting.pop()
            count -= len(oldest)
            if self._stage.remainder != "drop":
                made.append(self._batches(number, keys, oldest, is_dropping=False))
        return *_in_turns(made), np.sort(np.concatenate([span(0, 0), *waiting]))

    def _by_value(self, keys: Hashes) -> list[Ints]:
        """The places of the rows that have each value in the `by` columns."""
        count = len(_names(self._stage.by))
        values = np.unique(keys[:, -count:], return_inverse=True, axis=0)[1].ravel()
        return [rows for _, rows in groups(values)]

    def _batches(
        self, number: int, keys: Hashes, rows: Ints, is_dropping: bool
    ) -> tuple[Ints, Ints]:
        """Some rows of one value, batch by batch, and the batches' sizes."""
        order, sizes = self._apart(number, keys[rows, : -len(_names(self._stage.by))], is_dropping)
        return rows[order], sizes

    def _apart(self, number: int, keys: Hashes, is_dropping: bool) -> tuple[Ints, Ints]:
        """Batches for some rows, in which no key repeats."""
        stage = self._stage
        if not stage.dedup:
            sizes = np.bincount(span(0, len(keys)) // stage.size)
            sizes = sizes[sizes == stage.size] if is_dropping else sizes
            return span(0, int(sizes.sum())), sizes
        order, sizes, commonest, count = arrange(keys, stage.size, is_dropping, number)
        if count > ceil_div(len(keys), stage.size) and not self._told:
            self._told["unnamed"] = commonest
            effect = "rows are dropped" if stage.remainder == "drop" else "batches are smaller"
            warn(
                SkipWarning if stage.remainder == "drop" else CostWarning,
                f"{stage}: one key in {self._names} is in {count} of {len(keys)} rows, too many "
                f"for a batch each, so {effect}. Use a smaller size, or filter that key.",
            )
        return order, sizes


def _in_turns(made: Sequence[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
    """The batches of several values in the order of their first rows, so that values take turns."""
    order, sizes = (np.concatenate(each) for each in zip(*made, strict=True))
    starts = offsets(sizes)[:-1]
    earliest = np.argsort(order[starts], kind="stable")
    return order[runs(starts[earliest], sizes[earliest])], sizes[earliest]


def _whole_batches(rows: int, size: int) -> int:
    return max(rows // size, 1) * size


def _name_key(stage: Batch, told: dict[str, Any], rows: Rows) -> Rows:
    """A census holds only hashes, so the key itself is known when a row with it streams by."""
    for name in stage.dedup or ():
        hashes = as_numpy(hash_members([name], [], stage, rows))
        for row in np.flatnonzero((hashes == told["unnamed"]).any(axis=1))[:1].tolist():
            told["unnamed"] = None
            (key,) = columns.to_python(rows.columns[name][row : row + 1])
            category = SkipWarning if stage.remainder == "drop" else CostWarning
            warn(category, f"{stage}: the key that is too common is in {name}={key!r:.200}.")
            return rows
    return rows
