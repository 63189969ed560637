"""Turning keys into values from another table, which may be larger than memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline import Pipeline, RowError, Stage

_ROWS, _HASHES, _PLACES = "rows.arrow", "hashes.npy", "places.npy"
_BATCH_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True, repr=False)
class Lookup(Stage):
    """Adds the `value` of the table's row that has some `key`, or a list for a list of keys.

    The table is copied once into the cache folder, and mapped from there.

    Args:
        table: A source, with any row-wise stages. A key that it has twice is an error.
        columns: For each column of keys, the name of the column to add.
        key: The table's column of keys: integers, text or bytes.
        value: The table's column of values.
        missing: A key that the table lacks is an error, or with `"null"` gives None. A key that is
            None always gives None.

    >>> from stages import FromIterable
    >>> passages = FromIterable(lambda: [{"id": 7, "text": "ebb"}, {"id": 9, "text": "flow"}])
    >>> rows = FromIterable(lambda: [{"ids": [9, 7]}])
    >>> list(rows | Lookup(passages, {"ids": "texts"}, key="id", value="text"))
    [{'ids': [9, 7], 'texts': ['flow', 'ebb']}]
    """

    table: Pipeline
    columns: Mapping[str, str] = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    key: str
    value: str
    missing: Literal["raise", "null"] = "raise"

    thread_safe = True

    def __post_init__(self) -> None:
        if not isinstance(self.table, Pipeline) or not isinstance(self.columns, Mapping):
            raise TypeError(
                "Lookup takes a source and a dict, as in Lookup(ReadParquet(...), {'positive_id': "
                "'positive'}, key='id', value='text')."
            )
        if self.missing not in ("raise", "null"):
            raise ValueError(f"Lookup: missing must be 'raise' or 'null', not {self.missing!r}.")
        object.__setattr__(self, "columns", dict(self.columns))

    @property
    def columns_read(self) -> list[str]:
        """The columns of keys."""
        return list(self.columns)

    @property
    def columns_written(self) -> list[str]:
        """The columns of values."""
        return list(self.columns.values())

    def store(self, rows: Iterator[pa.RecordBatch], folder: Path) -> None:
        """The keys and values as Arrow, and the rows' places in the order of their keys' hashes."""
        hashes, writer = [], None
        for pairs in _joined(map(self._pairs, rows)):
            writer = writer or pa.ipc.new_stream(str(folder / _ROWS), pairs.schema)
            writer.write_batch(pairs)
            hashes.append(_hashed(pairs["key"]))
        if writer is None or not any(map(len, hashes)):
            raise ValueError(f"{self}: its table has no rows.")
        writer.close()
        every = np.concatenate(hashes)
        places = np.argsort(every, kind="stable")
        np.save(folder / _HASHES, every := every[places])
        np.save(folder / _PLACES, places)
        for twice in np.flatnonzero(every[1:] == every[:-1]):
            key = _Table.at(folder).take(places[twice : twice + 1], "key")[0].as_py()
            raise ValueError(f"{self}: its table has the key {key!r} twice.")

    def _pairs(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """The key and the value of each row that has a key."""
        if lacking := {self.key, self.value}.difference(rows.schema.names):
            raise ValueError(f"{self}: its table has no column {lacking.pop()!r}.")
        pairs = pa.record_batch({"key": _plain(rows[self.key]), "value": rows[self.value]})
        return pairs.filter(pairs["key"].is_valid()) if pairs["key"].null_count else pairs

    def transform(self, rows: pa.RecordBatch, folder: Path) -> pa.RecordBatch:
        """The values for each column of keys."""
        table = _opened(folder)
        return pa.record_batch({n: self._values(table, rows[k]) for k, n in self.columns.items()})

    def _values(self, table: _Table, keys: pa.Array) -> pa.Array:
        is_listed = isinstance(keys, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        flat = _plain(keys.flatten() if is_listed else keys)
        given = np.flatnonzero(flat.is_valid().to_numpy(zero_copy_only=False))
        if len(given) and flat.type != table.key_type:
            raise TypeError(f"{self} has keys of type {flat.type}, and its table {table.key_type}.")
        places = np.full(len(flat), -1)
        places[given] = table.places_of(flat.take(given))
        for at in given[places[given] < 0] if self.missing == "raise" else ():
            row = pc.list_parent_indices(keys)[at].as_py() if is_listed else at
            problem = f"has the key {flat[at].as_py()!r}, which the table lacks."
            raise RowError(row, f"{problem} To go on, pass missing='null'.")
        values = table.take(places, "value")
        if not is_listed:
            return values
        lengths = pc.list_value_length(keys).fill_null(0).to_numpy()
        bounds = np.append(0, np.cumsum(lengths))
        return pa.LargeListArray.from_arrays(bounds, values, mask=keys.is_null())


class _Table(NamedTuple):
    """What `store` has made, mapped into memory."""

    batches: list[pa.RecordBatch]
    starts: np.ndarray  # each batch's first row
    hashes: np.ndarray  # ascending
    places: np.ndarray  # the row that has each of them

    @classmethod
    def at(cls, folder: Path) -> _Table:
        batches = list(pa.ipc.open_stream(pa.memory_map(str(folder / _ROWS))))
        starts = np.cumsum([0, *map(len, batches[:-1])])
        return cls(batches, starts, *(np.load(folder / n, "r") for n in (_HASHES, _PLACES)))

    @property
    def key_type(self) -> pa.DataType:
        return self.batches[0]["key"].type

    def places_of(self, keys: pa.Array) -> np.ndarray:
        """The row that has each key, or -1."""
        hashes = _hashed(keys)
        order = np.argsort(hashes)  # in their order, the searches touch fewer pages
        found = np.empty(len(keys), np.int64)
        found[order] = np.searchsorted(self.hashes, hashes[order]).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[found] == hashes, self.places[found], -1)

    def take(self, places: np.ndarray, name: str) -> pa.Array:
        """A column at some rows, and null for -1. Arrow would first join all the batches."""
        order = np.argsort(places)
        runs = np.split(places[order], np.searchsorted(places[order], self.starts))
        parts = [pa.nulls(len(runs[0]), self.batches[0][name].type)]
        for batch, start, run in zip(self.batches, self.starts, runs[1:], strict=True):
            if len(run):
                parts.append(batch[name].take(run - start))
        ascending = pa.concat_arrays(parts)
        parts.clear()  # or the values would be in memory three times
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return ascending.take(back)


_opened = functools.lru_cache(8)(_Table.at)


def _joined(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A few large batches with the first one's types. A lookup makes one call for each."""
    waiting, size, schema = [], 0, None
    for batch in batches:
        schema = schema or batch.schema
        waiting.append(batch.cast(schema))
        size += batch.nbytes
        # Each batch of a dictionary has its own values, which may not all fit one's indices.
        if size > _BATCH_BYTES or "dictionary" in str(schema):
            yield pa.concat_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_batches(waiting)


def _plain(keys: pa.Array) -> pa.Array:
    """Keys in the one type that stands for all of their kind."""
    keys = keys.dictionary_decode() if pa.types.is_dictionary(keys.type) else keys
    if pa.types.is_integer(keys.type):
        return keys.cast(pa.int64(), safe=False)
    if "string" in str(keys.type):
        return keys.cast(pa.large_string())
    if "binary" in str(keys.type):
        return keys.cast(pa.large_binary())
    if keys.null_count < len(keys):
        raise TypeError(f"Lookup takes integers, text or bytes as keys, not {keys.type}.")
    return keys


def _hashed(keys: pa.Array) -> np.ndarray:
    """An integer stands for itself. Text has 128 bits, so that no two keys are taken for one."""
    if pa.types.is_integer(keys.type):
        return np.asarray(keys.to_numpy())
    texts = keys.cast(pa.large_binary()).to_pylist()
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), "S16")
