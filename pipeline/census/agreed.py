"""The facts on which a function agrees with the one that a state was saved with."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.census.store import Census, DamagedShardError
from pipeline.census.taking import take_census
from pipeline.planning.context import Context
from pipeline.planning.order import Code
from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Shards
from pipeline.util.integers import Ints


class AgreedFacts:
    """A fact reads as null, which means unknown, unless both functions are known to give it."""

    def __init__(
        self, new: Census, source: Shards, fact: Fact, code: Code, context: Context
    ) -> None:
        """This takes the new function's facts of all the rows that the old one has measured."""
        saved = ((key, code.hashes) for key in code.keys)
        self._new, self._old = new, [Census(source, fact, each) for each in saved]
        for old in self._old:  # in a mix, one for each source, of which one has this source's rows
            missing = {shard: old.missing(shard) for shard in old.shards}
            wanted = {shard: None if rows is None else ~rows for shard, rows in missing.items()}
            take_census(source, [(new, fact)], wanted, context.but(may_read=True))

    def at(self, positions: Ints) -> pa.Array:
        """The facts of these rows."""
        new = self._new.at(positions)
        values = new.to_pylist()
        agreed: list[Any] = [None] * len(values)
        for old in self._old:
            try:
                common = map(_common, values, old.at(positions).to_pylist())
            except DamagedShardError:
                continue
            agreed = [b if a is None else a for a, b in zip(agreed, common, strict=True)]
        if isinstance(new, pa.ListArray):
            return pa.array(agreed, new.type)
        is_unknown = np.array([a != b for a, b in zip(agreed, values, strict=True)], bool)
        return new.take(pa.array(np.arange(len(new)), mask=is_unknown))


def _common(new: Any, old: Any) -> Any:
    """A fact, or None if the two differ. A row that turns into several has a list of them."""
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(_common, new, old))
    return new if new == old else None
