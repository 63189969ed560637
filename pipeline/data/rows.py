"""The rows that travel between stages, and the items that come out at the end."""

from __future__ import annotations

import bisect
import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT, Column, to_python
from pipeline.util.integers import Hashes, Ints, groups, inverse, offsets, scramble, span

T = TypeVar("T")

ERROR = "error"
"""The mark of a row on which a function has failed. It holds a `Failure`."""

FILE = "file"
"""The mark that holds the name of the file which a row is from, for messages."""

SOURCE = "source"
"""The mark of a row of a named mix. It holds its source's name."""

_FEW_RUNS = 4
_LARGE_RUN_BYTES = 2**17  # a run of this size is quicker to copy by itself
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


class Item(dict[str, Any]):
    """A row or a batch.

    `index` is the position in the source and `valid` is false for filler. In a named mix, `source`
    is the source's name. They are attributes, not keys, so that `model(**batch)` works.
    """

    source: Any = None
    _errors: Any = None  # each planned row's `ERROR`, if any has one
    _empty = False  # whether all of them have one
    _row_tokens: Any = None  # in a flattened batch, how many of the tokens each row has
    _targets: Any = None  # in a micro-batch, its part of `Update.targets`
    _is_guess = False  # whether a loss may well count otherwise
    _group: int | None = None  # that of the split, if it has one: see `distributed.name_group`

    def __init__(self, fields: Any = (), index: Any = None, valid: Any = None) -> None:
        super().__init__(fields)
        self.index, self.valid = index, valid

    def holding(self, fields: Mapping[str, Any]) -> Item:
        """An item with the same attributes and other fields."""
        other = Item(fields)
        vars(other).update(vars(self))
        return other

    def copy(self) -> Item:
        """A shallow copy that keeps `index` and `valid`."""
        return self.holding(self)

    __copy__ = copy

    def to(self, device: Any, non_blocking: bool = False) -> Item:
        """This batch with its tensors on a device."""
        return moved(self, device, non_blocking)  # type: ignore[no-any-return]

    def pin_memory(self) -> Item:
        """This batch with its tensors in page-locked memory."""
        return self.apply(lambda each: each.pin_memory(), lambda each: _has(each, "pin_memory"))

    def apply(
        self, change: Callable[[Any], Any], where: Callable[[Any], bool] = columns.is_tensor
    ) -> Item:
        """This batch with each tensor changed, those in `index` and `valid` too."""
        other = self.holding(changed(dict(self), change, where))
        other.index, other.valid = changed((self.index, self.valid), change, where)
        return other


def moved(batch: Any, device: Any, non_blocking: bool = False) -> Any:
    """A batch on a device. An object in it that has a `to` of its own is moved by that."""

    def move(value: Any) -> Any:
        if columns.is_tensor(value):
            return value.to(device, non_blocking=non_blocking)
        # Its `to` may take nothing but a device. That of a tokenizer's output changes the mapping.
        own: Any = copy.copy(value) if isinstance(value, Mapping) else value
        return own.to(device)

    return changed(batch, move, moves_itself)


def moves_itself(value: Any) -> bool:
    """Whether a value in a batch has a `to`, as a tensor has."""
    return callable(getattr(value, "to", None)) and not hasattr(value, "holding")


def _has(value: Any, method: str) -> bool:
    return not isinstance(value, Mapping) and callable(getattr(value, method, None))


def changed(
    value: Any, change: Callable[[Any], Any], where: Callable[[Any], bool] = columns.is_tensor
) -> Any:
    """A value with each tensor changed, however deep it lies in mappings, lists and tuples.

    A mapping that can be changed keeps its type and its attributes, as under a DataLoader.
    """
    if where(value):
        return change(value)
    if isinstance(value, Item):
        return value.apply(change, where)
    if isinstance(value, Mapping):
        other = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, element in value.items():
            other[key] = changed(element, change, where)
        return other
    if isinstance(value, list) and hasattr(value, "holding"):  # an `Update`
        return value.holding(changed(batch, change, where) for batch in value)
    if type(value) is list and not set(map(type, value)) <= {int, float, str}:
        return [changed(element, change, where) for element in value]
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(changed(each, change, where) for each in value)
    return value


@dataclasses.dataclass(frozen=True, slots=True)
class Rows:
    """Columns of equal length, and where each row came from.

    `index` is the position in the source. `identity` also tells apart the rows that share one: the
    chunks of a document, or a row in two passes. Random maps are seeded by it. `marks` has an
    array of objects for each mark, such as `FILE`, that some row has; the other rows have None.
    """

    columns: Mapping[str, Column]
    index: Ints
    identity: Hashes
    marks: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _results: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def at(cls, positions: Ints, fields: Mapping[str, Column]) -> Rows:
        """Rows fresh from these positions of a source."""
        return cls(fields, positions, positions.view(np.uint64))

    @classmethod
    def concat(cls, parts: Sequence[Rows]) -> Rows:
        """The parts end to end. They need not have the same columns."""
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        return cls(
            {name: columns.concat([part._or_absent(name) for part in parts]) for name in names},
            np.concatenate([part.index for part in parts]),
            np.concatenate([part.identity for part in parts]),
            {
                name: np.concatenate([part.marks.get(name, [None] * len(part)) for part in parts])
                for name in {name for part in parts for name in part.marks}
            },
        )

    @classmethod
    def merge(cls, parts: Sequence[Rows], places: Sequence[Ints]) -> Rows:
        """The parts woven together, each row at the place given for it."""
        order, edges = inverse(np.concatenate(places)), offsets(list(map(len, parts)))
        starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
        if len(starts) <= 1:
            return cls.concat(parts)
        if len(starts) > _FEW_RUNS + sum(part.weight() for part in parts) // _LARGE_RUN_BYTES:
            return cls.concat(parts).take(order)
        # One copy is enough. The empty slices keep the columns in the same order and types.
        slices = [
            part[max(first - edge, 0) : first + count - edge]
            for first, count in zip(order[starts], np.diff(starts, append=len(order)), strict=True)
            for part, edge in zip(parts, edges, strict=False)
            if edge - count < first < edge + len(part)
        ]
        return cls.concat([*(part[:0] for part in parts), *slices])

    @classmethod
    def gather(cls, parts: Sequence[Rows], which: Ints, rows: Ints) -> Rows:
        """Row `rows[n]` of part `which[n]`, for each n."""
        found = list(groups(which))
        return cls.merge([parts[n].take(rows[at]) for n, at in found], [at for _, at in found])

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, run: slice) -> Rows:
        fields = {name: column[run] for name, column in self.columns.items()}
        return Rows(fields, self.index[run], self.identity[run], self._marks_at(run))

    def take(self, rows: Ints) -> Rows:
        """These rows, in this order."""
        fields = {name: columns.take(column, rows) for name, column in self.columns.items()}
        return Rows(fields, self.index[rows], self.identity[rows], self._marks_at(rows))

    def holding(self, fields: Mapping[str, Column]) -> Rows:
        """The same rows with other columns."""
        return Rows(fields, self.index, self.identity, self.marks)

    def but(self, **changes: Any) -> Rows:
        """A copy with these changes."""
        return dataclasses.replace(self, **changes)

    def marked(self, name: str, values: Any) -> Rows:
        """The same rows with a mark, which is one value for all or a list of them."""
        marks = np.empty(len(self), object)
        marks[:] = values
        return Rows(self.columns, self.index, self.identity, {**self.marks, name: marks})

    def file(self, row: int) -> str | None:
        """The name of the file that one of the rows is from, if it is from one."""
        return self.marks[FILE][row] if FILE in self.marks else None

    def where(self, row: Any) -> str:
        """How a message names one of the rows: by its place in the source, and by its file."""
        file = self.file(row)
        return f"source row {self.index[row]}" + f" (in {file})" * bool(file)

    def failed(self) -> np.ndarray:
        """Which rows a function has failed on. Their columns mean nothing."""
        return self.marks[ERROR].astype(bool) if ERROR in self.marks else np.zeros(len(self), bool)

    def changed_by(self, change: Callable[[Rows], Rows]) -> Rows:
        """What a row-wise change makes of these rows. It does not see those that have failed."""
        if ERROR not in self.marks or not (failed := self.failed()).any():
            return change(self)
        good = np.flatnonzero(~failed)
        return self.with_results(good, change(self.take(good)) if len(good) else None)

    def with_results(self, places: Ints, results: Rows | None) -> Rows:
        """These rows, with others at some places. The rest keep only their marks."""
        if results is None:
            return self.holding({})
        rest = np.setdiff1d(span(0, len(self)), places)
        # Copies stand in for the missing values, so that the columns keep their types.
        copies = self.holding({}).take(rest).holding(results.take(rest * 0).columns)
        return Rows.merge([results, copies], [places, rest])

    def derived(self, compute: Callable[[Rows], T]) -> T:
        """`compute(self)`, which is remembered, so that several facts can share a stage's work."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return self._results[compute]  # type: ignore[no-any-return]

    def weight(self) -> int:
        """About how many bytes the columns hold."""
        return sum(map(columns.weight, self.columns.values()))

    def _marks_at(self, rows: Any) -> dict[str, np.ndarray]:
        return {name: values[rows] for name, values in self.marks.items()}

    def without(self, names: Container[str]) -> Rows:
        """The same rows without these columns."""
        return self.holding({n: column for n, column in self.columns.items() if n not in names})

    def salted(self, salt: Ints | int) -> Rows:
        """The same rows under new identities."""
        return Rows(self.columns, self.index, scramble(self.identity, salt), self.marks)

    def converted(self, name: str, convert: Callable[[Column], T], stage: object) -> T:
        """`convert` of a column that a stage needs. An error names the row with the bad value."""
        require_columns(stage, [name], self.columns)
        column = self.columns[name]

        def failure(last: int) -> Exception | None:
            try:
                convert(column[: last + 1])
            except _UNFIT as error:
                return error
            return None

        try:
            return convert(column)
        except _UNFIT as error:
            if isinstance(error, MemoryError):
                raise
            row = bisect.bisect_left(range(len(self) - 1), True, key=lambda n: bool(failure(n)))
            kind = TypeError if isinstance(error, (TypeError, pa.ArrowException)) else ValueError
            raise kind(
                f"{stage} cannot use the value of column {name!r} in {self.where(row)}: "
                f"{failure(row) or error}"
            ) from error

    def arrow(self, name: str, stage: object) -> pa.Array:
        """A column that a stage needs, as Arrow. Its values must be of one kind."""
        return self.converted(name, columns.to_arrow, stage)

    def to_batch(self, stage: object, names: Iterable[str] | None = None) -> pa.RecordBatch:
        """The named columns, or all of them, as Arrow."""
        names = self.columns if names is None else names
        fields = {name: self.arrow(name, stage) for name in names}
        return pa.record_batch(fields) if fields else pa.record_batch({"": self.index}).select([])

    def to_dicts(self, stage: object) -> list[dict[str, Any]]:
        """A dict per row."""
        records: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name in self.columns:
            values = self.converted(name, columns.to_python, stage)
            for record, value in zip(records, values, strict=True):
                if value is not ABSENT:
                    record[name] = value
        return records

    def to_columns(
        self, stage: object, convert: Callable[[Column], Any] = to_python
    ) -> dict[str, Any]:
        """A list per column, or whatever else `convert` makes of it."""
        present = self.holding(self.present())
        return {name: present.converted(name, convert, stage) for name in present.columns}

    def present(self) -> dict[str, Column]:
        """The columns that some row has, with None in the rows that lack them."""
        fields: dict[str, Column] = {}
        for name, column in self.columns.items():
            if not isinstance(column, list) or isinstance(column, columns.Stacked):
                fields[name] = column
            elif any(value is not ABSENT for value in column):
                fields[name] = [None if value is ABSENT else value for value in column]
        return fields

    def _or_absent(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else [ABSENT] * len(self)


def columns_of(batch: pa.RecordBatch | pa.Table) -> dict[str, Column]:
    """Arrow data as the columns of `Rows`."""
    return dict(zip(batch.schema.names, map(columns.unchunked, batch.columns), strict=True))


def columns_from(records: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
    """Dicts as the columns of `Rows`."""
    names = dict.fromkeys(name for record in records for name in record)
    return {n: columns.from_python([record.get(n, ABSENT) for record in records]) for n in names}


def require_columns(stage: object, needed: Iterable[str], present: Iterable[str]) -> None:
    """Raise an error that lists what is there, unless every needed column is."""
    present = list(present)
    for name in needed:
        if name not in present:
            raise ValueError(f"{stage} needs a column {name!r}, but the columns are {present}.")
