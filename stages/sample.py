"""Drawing rows by their weights, or so that classes get equal shares."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline import RowError, Stage

_FLOAT_BITS = 53


@dataclasses.dataclass(frozen=True, repr=False)
class Sample(Stage):
    """Each row as often as it is due: the floor or the ceiling of that, drawn anew in each pass.

    After a `Shuffle`, a row's copies are spread over that window.

    Args:
        weight: How often a row should come in a pass: a column, an expression, or a function of
            the row. By default it is 1.
        balance: A column whose values get equal shares, of `size` rows or else of as many as came
            in. A value's rows divide its share by their weights.
        size: Scales the weights so that a pass has exactly so many rows. Like `balance`, it counts
            over all ranks, and so needs a whole census.

    >>> from stages import FromIterable
    >>> rows = FromIterable(lambda: [{"x": "a", "w": 2}, {"x": "b", "w": 0}, {"x": "c", "w": 1}])
    >>> [row["x"] for row in rows | Sample("w")]
    ['a', 'a', 'c']
    """

    weight: str | pc.Expression | Callable[[dict[str, Any]], float] | None = None
    _: dataclasses.KW_ONLY
    balance: str | None = None
    size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, str | pc.Expression | None) or callable(self.weight)):
            raise TypeError(
                f"Sample: weight is a column, expression or function, not {self.weight!r}."
            )
        if self.weight is None and self.balance is None and self.size is None:
            raise ValueError("Sample needs a weight, balance or size.")
        for name, value in (("size", self.size or 0), ("seed", self.seed)):
            if not isinstance(value, numbers.Integral) or value < 0:
                raise ValueError(f"Sample: {name} must be an integer of 0 or more, not {value!r}.")

    @property
    def columns_read(self) -> list[str] | None:
        """None where an expression or a function may read any."""
        if not isinstance(self.weight, str | None):
            return None
        return list(dict.fromkeys(name for name in (self.weight, self.balance) if name))

    @property
    def thread_safe(self) -> bool:
        """Whether no function of the user's runs."""
        return not callable(self.weight)

    def measure(self, rows: pa.RecordBatch) -> np.ndarray:
        """Each row's weight, and under `balance` a hash of its value beside that."""
        weights = self._weights(rows).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        for place in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist():
            shown = "null or NaN" if np.isnan(weights[place]) else weights[place]
            raise RowError(place, f"has the weight {shown}. A weight is finite, and 0 or more.")
        if self.balance is None:
            return np.asarray(weights)
        coded = pc.dictionary_encode(rows[self.balance], null_encoding="encode")
        values = (repr(value).encode() for value in coded.dictionary.to_pylist())
        hashes = np.array([xxhash.xxh3_64_intdigest(each) >> 64 - _FLOAT_BITS for each in values])
        return np.column_stack([weights, hashes[coded.indices.to_numpy()]])

    def _weights(self, rows: pa.RecordBatch) -> pa.Array:
        if self.weight is None:
            return pa.repeat(1.0, rows.num_rows)
        if isinstance(self.weight, str):
            return rows[self.weight]
        if callable(self.weight):
            return pa.array(map(self.weight, rows.to_pylist()), pa.float64())
        from pyarrow import acero

        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(rows)))
        weighed = acero.Declaration("project", acero.ProjectNodeOptions([self.weight]), [source])
        return weighed.to_table(use_threads=False).column(0).combine_chunks()

    def tally(self, facts: np.ndarray) -> dict[Any, float]:
        """The weight of each value of `balance`, and under None the number of rows."""
        weights, values = _apart(facts)
        found, which = np.unique(values, return_inverse=True)
        sums = np.bincount(which, weights).tolist()
        return {None: len(facts), **dict(zip(found.tolist(), sums, strict=True))}

    def copies(self, facts: np.ndarray, window: Any) -> np.ndarray:
        """Systematic sampling: the rows' dues lie end to end, and each whole number draws a row.

        The values of `balance` lie one after another, so each gets its share to within one row.
        Within a window the rows lie in a random order, or a pattern in the files would decide.
        """
        weights, values = _apart(facts)
        order = window.rng.permutation(len(facts))
        if self.size is None and self.balance is None:
            edges = window.rng.random_sample() + np.append(0, np.cumsum(weights[order]))
            return _in_place(np.diff(np.floor(edges)), order)

        order = order[np.argsort(values[order], kind="stable")]
        weights, values, counts = weights[order], values[order], np.zeros(len(facts))
        shares, offset = self._shares(window.total), window.pass_rng.random_sample()
        for rows in np.split(np.arange(len(facts)), np.flatnonzero(np.diff(values)) + 1):
            if (value := values[rows[0]]) in shares:
                start, length = shares[value]
                reached = window.before[value] + np.append(0, np.cumsum(weights[rows]))
                edges = offset + start + length * reached / window.total[value]
                counts[rows] = np.diff(np.floor(edges))
        return _in_place(counts, order)

    def _shares(self, totals: Mapping[Any, float]) -> dict[Any, tuple[float, float]]:
        """Where the share of each value that has any weight begins, and how long it is."""
        values = sorted(value for value in totals if value is not None and totals[value])
        if not values:
            raise ValueError(f"{self} has no row to draw: every weight is 0.")
        length = (totals[None] if self.size is None else self.size) / len(values)
        return {value: (number * length, length) for number, value in enumerate(values)}


def _apart(facts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the hashes in what `measure` gave."""
    return (facts, np.zeros(len(facts))) if facts.ndim == 1 else (facts[:, 0], facts[:, 1])


def _in_place(counts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Counts for the rows in some order, as counts for the rows as they stand."""
    placed = np.empty(len(order), np.int64)
    placed[order] = counts
    return placed
