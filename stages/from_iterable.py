"""Rows from any Python iterable."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash

from pipeline.core import Source
from pipeline.data import columns
from pipeline.data.rows import columns_from
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.scanning.shards import Pieces, Shards
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.stage.functions import snapshot
from pipeline.stage.traits import Traits
from pipeline.util.jobs import PATIENCE, Progress
from pipeline.util.sizes import SIZES

Factory = Callable[[], Iterable[Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True, repr=False)
class FromIterable(Source):
    """The dicts that `factory()` yields, which must be the same ones every time.

    Each pass is checked against the first, so other rows or another order are an error.

    It cannot seek: every rank reads it from its start, and so does a resumed run. A shuffle mixes
    only within consecutive windows, whose default size cannot heed the rows' bytes. It is also read
    once in each run to count it, unless `length` is given; a length that proves false is an error.
    `Cache` ends all these costs, but with a `length` it cannot see new data, and needs a `version`.

    >>> list(FromIterable(lambda: ({"x": x} for x in range(2))))
    [{'x': 0}, {'x': 1}]
    """

    factory: Factory
    length: int | None = None

    def __post_init__(self) -> None:
        self._require_count("length", least=0, optional=True)
        if not callable(self.factory):
            raise TypeError(
                "FromIterable takes a function that returns a fresh iterable, such as "
                f"`lambda: rows`, not a {type(self.factory).__name__}."
            )

    def _traits(self, upstream: Traits) -> Traits:
        return upstream.but(by_row=self, serial=self, sequential=self)

    def _open(self, context: Context) -> Shards:
        return IterableShards(self, self.factory, self.length, context)


class IterableShards(Shards):
    """An iterable as one shard with one row group."""

    seekable = False

    def __init__(
        self, stage: Stage, factory: Factory, length: int | None, context: Context
    ) -> None:
        self._stage, self._factory, self.content_key = str(stage), factory, factory
        self._content: str | None = None
        self._digests: dict[int, int] = {}  # of the values in each piece, by its first row
        names = frozenset[str]()
        if length is None:
            with context.team.together():
                counted: Any = self._count(context) if context.team.rank == 0 else None
            length, self._content, self._digests, names = context.team.share(counted)[0]
        elif length == 0 and any(True for _ in self._rows()):  # no later reading would find out
            raise self._miscounted(0, "more")
        super().__init__([[length]], Layout(known_columns=names))
        self.piece_rows, self.order_key = SIZES.iterable_rows, {"length": length}

    def decode(self, group: int, names: Collection[str] | None) -> Pieces:
        rows = self._rows()
        for start in range(0, self.size, SIZES.iterable_rows):
            count = min(SIZES.iterable_rows, self.size - start)
            records = [self._record(row) for row in itertools.islice(rows, count)]
            if len(records) < count:
                raise self._miscounted(self.size, start + len(records))
            if start + count == self.size and any(True for _ in rows):
                raise self._miscounted(self.size, "more")
            digest = _digest_of(records)
            if self._digests.setdefault(start, digest) != digest:
                raise ValueError(
                    f"{self._stage} yields other rows, or another order, than it did before, among "
                    f"rows {start} to {start + count - 1}. Ranks and resumed runs would then lose "
                    "and repeat rows. Have it yield the same rows every time, and put Shuffle or "
                    "Map(with_rng=True) after it."
                )
            yield columns_from(records)

    def identity(self, shard: int) -> Any:
        return self._content

    def _rows(self) -> Iterator[Any]:
        number = 0
        try:
            for number, row in enumerate(self._factory(), 1):  # noqa: B007
                yield row
        except Exception:
            with blame(self._stage, f"on source row {number}"):
                raise

    def _count(self, context: Context) -> tuple[int, str | None, dict[int, int], frozenset[str]]:
        """The rows' number, their hash if they can be pickled, each piece's digest, the columns."""
        context.about_to_read()
        count, content, hashable = 0, xxhash.xxh3_128(), True
        names: set[str] = set()
        pieces = collections.defaultdict[int, Any](xxhash.xxh3_64)
        for row in Progress(self._rows(), f"Counting {self._stage}", unit=" rows", delay=PATIENCE):
            pieces[count - count % SIZES.iterable_rows].update(_as_bytes(self._record(row)))
            count += 1
            names.update(row)
            try:
                content.update(pickle.dumps(row, protocol=4) if hashable else b"")
            except (pickle.PicklingError, TypeError, AttributeError):
                hashable = False
        digests = {start: each.intdigest() for start, each in pieces.items()}
        return count, content.hexdigest() if hashable else None, digests, frozenset(names)

    def _record(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, Mapping) or not row:
            raise TypeError(
                f"{self._stage} must yield dicts with at least one key, not {row!r:.80}."
            )
        return snapshot(row)

    def _miscounted(self, length: int, found: object) -> ValueError:
        return ValueError(
            f"{self._stage} should have {length} rows, but yields {found}. Correct its length, "
            "and see that it yields the same rows every time."
        )


def _digest_of(records: list[dict[str, Any]]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(map(_as_bytes, records)))


def _as_bytes(record: dict[str, Any]) -> bytes:
    """Bytes that are the same for equal values, as pickles of tensors and sets are not."""
    try:
        return _ENCODER.encode(record)
    except (TypeError, ValueError, OverflowError, RecursionError):  # then nothing is known of it
        return b""


def _plain(value: Any) -> Any:
    """An array's content. Of any other object only the type counts: it may hold an address."""
    array = columns.as_array(value)
    if isinstance(array, (np.ndarray, np.generic)):
        return array.tolist() if array.dtype == object else array.tobytes()
    return type(value).__name__


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_plain, order="deterministic")
