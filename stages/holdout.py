"""Holding rows out by a hash of their key."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipeline.census.counted import Kept
from pipeline.data import columns
from pipeline.data.datatypes import is_bytes, is_text
from pipeline.data.keys import hash_keys
from pipeline.data.rows import Rows
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.util.integers import scramble, seed_from


@dataclasses.dataclass(frozen=True, repr=False)
class Holdout(Stage):
    """With `keep="test"`, the rows whose `key` hashes into `share`; with `"train"`, the others.

    Equal keys stay together, and no row changes sides when files are added, reordered or rewritten.
    A larger share holds out the same rows and more. Keys are text, bytes or integers.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: ({"user": n // 2} for n in range(12)))
    >>> [[row["user"] for row in rows | Holdout(0.25, "user", keep)] for keep in ("test", "train")]
    [[1, 1, 2, 2, 3, 3, 5, 5], [0, 0, 4, 4]]
    """

    share: float
    key: str
    keep: Literal["train", "test"]
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.share, numbers.Real) or not 0 <= self.share <= 1:
            raise ValueError(f"Holdout: share must be from 0 to 1, not {self.share!r}.")
        if not isinstance(self.key, str):
            raise TypeError(f"Holdout: key is the name of a column, not {self.key!r}.")
        self._settle("share", float(self.share))
        self._require_choice("keep", ("train", "test"))
        self._require_count("seed", least=0)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Expand(),)

    def _traits(self, upstream: Traits) -> Traits:
        return self._counting(upstream)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        options = {"share": self.share, "key": self.key, "keep": self.keep, "seed": self.seed}
        key = ("holdout", *options.values())
        plan = Kept(
            self._census(upstream, context, self._keeps, [self.key], key),
            context,
            "on the other side",
        )
        plan.order_key = {**options, **(plan.order_key or {})}
        return plan

    def _keeps(self, rows: Rows) -> pa.Array:
        rows.converted(self.key, _require_keys, self)
        hashes = columns.to_numpy(hash_keys([self.key], self, rows))[:, 0]
        places = scramble(hashes, seed_from("holdout", self.seed) % 2**62) >> np.uint64(11)
        return pa.array(((places < self.share * 2**53) == (self.keep == "test")).view(np.uint8))


def _require_keys(column: Any) -> None:
    """Only values whose hash cannot depend on how they were stored, or on a library's version."""
    kind = None if isinstance(column, list) or column.null_count else column.type
    if kind is not None and (pa.types.is_integer(kind) or is_text(kind) or is_bytes(kind)):
        return
    for value in columns.to_python(column):
        whole = isinstance(value, float) and value.is_integer()
        if not whole and not isinstance(value, (str, bytes, numbers.Integral)):
            raise ValueError(f"a key must be text, bytes or an integer, not {value!r:.60}")
