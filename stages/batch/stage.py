"""Rows into batches of a fixed size."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from pipeline.data import columns
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.facts import CensusPlan
from pipeline.planning.plan import Plan, Work
from pipeline.planning.scan import RowFetcher
from pipeline.planning.windows import Regrouped
from pipeline.stage.base import Batching
from pipeline.stage.traits import Traits
from pipeline.util.integers import ENDLESS, Hashes, Ints, ceil_div
from stages.batch.dedup import arrange
from stages.batch.keys import hash_keys


@dataclasses.dataclass(frozen=True, repr=False)
class Batch(Batching):
    """Batches of `size` rows. The last is short (`"keep"`), filled (`"pad"`) or gone (`"drop"`).

    With `dedup`, no value of the named columns is in two rows of a batch. Clashing rows move to
    other batches within `window` rows.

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

    def __post_init__(self) -> None:
        self._require_count("size")
        self._require_count("window", optional=True)
        self._require_choice("remainder", ("keep", "pad", "drop"))
        self._require_names("dedup")

    def _run_length(self) -> int | None:
        return None if self.dedup else self.size

    def _traits(self, upstream: Traits) -> Traits:
        if upstream.batched:
            raise ValueError(f"{self} cannot follow {upstream.batched}. Remove one of them.")
        if self.dedup:
            self._require_census(upstream)
        return upstream.but(batched=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        if not self.dedup:
            return _Runs(upstream, self)
        measure = functools.partial(hash_keys, self.dedup, self)
        keys = CensusPlan(upstream, self, context, measure, self.dedup, ("keys", self.dedup))
        return _Deduplicated(keys, self, context)


class _Runs(Plan):
    """Positions need no translating: slot s of batch b is upstream row b * size + s."""

    def __init__(self, upstream: Plan, stage: Batch) -> None:
        super().__init__(upstream)
        self.layout = upstream.layout.but(width=stage.size, remainder=stage.remainder)
        self.order_key = [stage.remainder]  # the size may change along with the world size
        if upstream.size != ENDLESS:
            self.full, left_over = divmod(upstream.size, stage.size)
            dropping = stage.remainder == "drop"
            self.size = self.full if dropping else ceil_div(upstream.size, stage.size)
            self.lost = left_over if dropping else 0

    def sizes(self, items: Ints) -> Ints:
        return np.minimum(self.upstream.size - items * self.layout.width, self.layout.width)

    def before(self, items: Ints) -> Ints:
        return np.minimum(-(-items // self.layout.width), self.size)

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "too few for a batch"} if self.lost else {}


class _Deduplicated(Regrouped):
    def __init__(self, keys: CensusPlan, stage: Batch, context: Context) -> None:
        self._stage, self._names = stage, list(stage.dedup or ())
        self._told: dict[str, Any] = context.once("warnings", dict)
        window = max((stage.window or keys.layout.window()) // stage.size, 1) * stage.size
        super().__init__(
            keys, window, self._arrange, context, width=stage.size, remainder=stage.remainder
        )
        self.order_key = [stage.size, stage.remainder, window, keys.digest]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        work = super().read(positions, fetcher)
        return (lambda: self._name_key(work())) if self._told.get("unnamed") else work

    def notes(self) -> Mapping[str, int | str]:
        return {"why": "in no full batch without a clash"} if self.lost else {}

    def _arrange(self, number: int, keys: Hashes) -> tuple[Ints, Ints]:
        stage = self._stage
        order, sizes, commonest, count = arrange(
            keys, stage.size, stage.remainder == "drop", number
        )
        if count > ceil_div(len(keys), stage.size) and not self._told:
            self._told["unnamed"] = commonest
            effect = "rows are dropped" if stage.remainder == "drop" else "batches are smaller"
            warnings.warn(
                f"{stage}: one key in {self._names} is in {count} of {len(keys)} rows, too many "
                f"for a batch each, so {effect}. Use a smaller size, or filter that key.",
                stacklevel=1,
            )
        return order, sizes

    def _name_key(self, rows: Rows) -> Rows:
        """A census holds only hashes, so the key itself is known when a row with it streams by."""
        hashes = columns.to_numpy(hash_keys(self._names, self._stage, rows))
        for row, column in np.argwhere(hashes == self._told["unnamed"])[:1].tolist():
            name, self._told["unnamed"] = self._names[column], None
            (key,) = columns.to_python(rows.columns[name][row : row + 1])
            warnings.warn(
                f"{self._stage}: the key that is too common is {name}={key!r:.200}.", stacklevel=1
            )
        return rows
