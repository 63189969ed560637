"""What is known of one fact about the rows of one source: in memory, and in the census folder."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.census.files import CensusFiles, Header, total_of
from pipeline.data import columns
from pipeline.keys import KEYS
from pipeline.legacy.census import FirstCensus
from pipeline.legacy.keys import Version2
from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Shards
from pipeline.storage import reads
from pipeline.storage.arrays import encode
from pipeline.storage.fingerprint import FingerprintError, digest
from pipeline.storage.reads import Hashes, Reads
from pipeline.util import jobs
from pipeline.util.integers import Ints, distinct, find, groups, offsets, span
from pipeline.util.memo import Guard
from pipeline.util.sizes import SIZES
from pipeline.util.warning import CostWarning, warn

_MOST_BLOCKS = 1024  # in memory, of complete shards
_MOST_PARTIAL_SHARDS = 64

_READ_BY_KEY: dict[str, Reads] = collections.defaultdict(Reads)
"""A function that keeps a file's content opens it once in a process, for whichever recipe."""


class DamagedShardError(Exception):
    """Stored facts turned out to be damaged or gone when they were read. They are now unknown."""

    def __init__(self, shard: int) -> None:
        self.shard = shard


class _Geometry(NamedTuple):
    """Where a source's shards lie among its rows, and among the blocks of a census."""

    bounds: Ints
    first_blocks: Ints
    filled: list[int]

    @classmethod
    def of(cls, bounds: Ints) -> _Geometry:
        sizes = np.diff(bounds)
        blocks = -(-sizes // SIZES.census_block_rows)
        return cls(bounds, offsets(blocks), np.flatnonzero(sizes).tolist())


class _Partial:
    """The facts of some of a shard's rows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.stored: dict[str, Ints] = {}  # the rows in each piece
        self.unsaved: list[Ints] = []
        self._blocks: dict[int, tuple[np.ndarray, pa.Array]] = {}  # each row's place, or -1

    def add(self, rows: Ints, facts: pa.Array, chosen: Ints) -> None:
        """Learn the facts of some rows, which are those at `chosen` among `facts`."""
        width = SIZES.census_block_rows
        for number, at in groups(rows // width):
            if number not in self._blocks:
                size = min(width, self.size - number * width)
                self._blocks[number] = np.full(size, -1, np.int32), facts[:0]
            places, known = self._blocks[number]
            places[rows[at] - number * width] = span(len(known), len(known) + len(at))
            self._blocks[number] = places, columns.concat([known, columns.take(facts, chosen[at])])

    @property
    def count(self) -> int:
        """How many rows have a fact."""
        return sum(int(np.count_nonzero(places >= 0)) for places, _ in self._blocks.values())

    def block(self, number: int, within: Ints) -> tuple[pa.Array, Any]:
        """The facts that are known of a block, and the place among them of some rows', or -1."""
        if number not in self._blocks:
            return pa.nulls(0), np.full(len(within), -1)
        places, known = self._blocks[number]
        return known, places[within]

    def known(self) -> np.ndarray:
        mask = np.zeros(self.size, bool)
        for number, (places, _) in self._blocks.items():
            mask[number * SIZES.census_block_rows :][: len(places)] = places >= 0
        return mask


class Census:
    """Facts by source position. A fact that is not known yet reads as null."""

    def __init__(
        self, source: Shards, fact: Fact, saved: tuple[str | None, Hashes] | None = None
    ) -> None:
        """`saved` opens the census of other code instead: its key, and what that code read."""
        self._source, self._guard = source, Guard()
        self._reads_index = fact.reads_index
        self._geometry = _Geometry.of(source.shard_bounds)
        self._names: dict[int, str] = {}
        self._headers: dict[int, Header | None] = {}
        self._partial: dict[int, _Partial] = {}  # the most recently used last
        self._blocks: collections.OrderedDict[int, pa.Array] = collections.OrderedDict()
        self._index: tuple[Ints, Ints] | None = None
        is_storable = bool(self.shards) and KEYS.of_shard(source, self.shards[0], False) is not None
        key, then = saved or (_key_of(fact, is_storable), None)
        self.key = key  # None if the fact's functions cannot be hashed
        self._read = () if saved else (_READ_BY_KEY[key] if key else Reads(), *fact.reads)
        self._files = CensusFiles(key if is_storable else None, self._read_so_far, then)
        self._may_differ_in_index = saved is not None
        may_be_old = is_storable and not source.layout.lazy_files
        self._first = FirstCensus(key, source, fact) if key and may_be_old else None

    @property
    def shards(self) -> list[int]:
        """The shards that have rows. A lazy source gains more as it counts its files."""
        return self._now().filled

    @property
    def _bounds(self) -> Ints:
        return self._now().bounds

    def _now(self) -> _Geometry:
        if self._geometry.bounds is not self._source.shard_bounds:
            self._geometry = _Geometry.of(self._source.shard_bounds)
        return self._geometry

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blocks": collections.OrderedDict()}

    def reads(self) -> Hashes:
        """The files and environment variables that the facts depend on, as far as is known."""
        return self._files.reads()

    def note_reads(self, names: Iterable[str]) -> None:
        """Hear of what the functions have read in another process."""
        for name in names:
            self._read[0].note(name)

    def _read_so_far(self) -> Hashes:
        hashes = reads.merged(each.hashes for each in self._read)
        for shared in self._read[:1]:
            shared.hashes.update(hashes)
        return hashes

    def at(self, positions: Ints) -> pa.Array:
        """The facts of these rows."""
        shards, rows = find(self._bounds, positions)
        numbers, within = np.divmod(rows, SIZES.census_block_rows)
        parts: list[pa.Array] = []
        places, unknown = [], np.ones(len(positions), bool)
        with self._guard:
            for _, at in groups(self._now().first_blocks[shards] + numbers):
                shard, number = int(shards[at[0]]), int(numbers[at[0]])
                partial = None if self._header(shard) else self._part(shard)
                if partial is None:
                    facts, chosen = self._block(shard, number), within[at]
                else:
                    facts, chosen = partial.block(number, within[at])
                    at, chosen = at[chosen >= 0], chosen[chosen >= 0]
                if len(at):
                    parts.append(columns.take(facts, chosen))
                    places.append(at)
                    unknown[at] = False
        if unknown.any():
            parts.append(pa.nulls(np.count_nonzero(unknown), parts[0].type if parts else None))
            places.append(np.flatnonzero(unknown))
        return columns.merge(parts, places)

    def add(self, positions: Ints, facts: pa.Array) -> None:
        """Learn the facts of these rows. They stay in memory until `save`."""
        shards, rows = find(self._bounds, positions)
        with self._guard:
            for shard, at in groups(shards):
                if not self._header(shard) and (partial := self._part(shard)):
                    partial.add(rows[at], facts, at)
                    partial.unsaved.append(rows[at])

    def add_whole(self, shard: int, facts: pa.Array) -> None:
        """Learn and store the facts of all of a shard's rows."""
        source, name = self._source, self._name(shard)
        first, last = source.first_groups[shard : shard + 2]
        with self._guard:
            starts = source.group_bounds[first:last] - self._bounds[shard]
            self._files.write_whole(name, facts, starts)
            self._partial.pop(shard, None)
            self._headers[shard] = self._files.header(name)

    def save(self) -> None:
        """Store the facts that are only in memory."""
        with self._guard:
            for shard, partial in list(self._partial.items()):
                if partial.unsaved and not self._completed(shard, partial):
                    self._save_piece(shard, partial)

    def missing(self, shard: int, gaps: bool = False) -> np.ndarray | None:
        """Which rows of a shard have no fact yet. None if the shard is stored as a whole.

        A row that turns into several has a list of facts. With `gaps`, a null in it counts too.
        """
        with self._guard:
            partial = None if self._header(shard) else self._part(shard)
            if partial is None:
                return None
            missing = ~partial.known()
            if gaps and partial.count:
                rows = np.flatnonzero(~missing)
                missing[rows] = _has_gaps(self.at(rows + self._bounds[shard]))
            return missing

    def unknown(self, positions: Ints) -> np.ndarray:
        """Which of these rows may lack their fact, or one in their list of facts."""
        shards, rows = find(self._bounds, positions)
        unknown = np.zeros(len(positions), bool)
        for shard, at in groups(shards):
            missing = self.missing(shard, gaps=True)
            unknown[at] = False if missing is None else missing[rows[at]]
        return unknown

    def show(self, shard: int) -> str:
        """Where a shard's facts are stored, for a message."""
        return self._files.show(self._name(shard))

    def refresh(self) -> None:
        """Look for what other processes have stored meanwhile."""
        with self._guard:
            self.save()
            self._files.refresh()
            self._headers = {shard: found for shard, found in self._headers.items() if found}
            self._partial = {shard: each for shard, each in self._partial.items() if each.unsaved}
            self._load_headers()

    def digest(self, shards: list[int]) -> str:
        """A hash of all the facts of some shards, which are known."""
        return digest([self._digest(shard) for shard in shards])

    def is_complete(self) -> bool:
        """Whether every row's fact is known, so that `totals` can answer."""
        if self._source.layout.lazy_files:
            return False
        with self._guard:
            if self._index is None and self.shards and self._header(self.shards[-1]):
                self._load_headers()
                headers: list[Any] = [self._headers[shard] for shard in self.shards]
                if all(headers):
                    before = np.cumsum([[0, 0], *(h.totals[-1] for h in headers[:-1])], axis=0)
                    starts = self._bounds[self.shards]
                    self._index = (
                        np.concatenate(
                            [h.edges + at for h, at in zip(headers, starts, strict=True)]
                        ),
                        np.concatenate(
                            [h.totals + at for h, at in zip(headers, before, strict=True)]
                        ),
                    )
            return self._index is not None

    def totals(self, positions: Ints) -> Ints:
        """`running_totals` before these rows of a complete census."""
        assert self._index is not None
        edges, totals = self._index
        edge, beyond = find(edges, positions)
        found: Ints = totals[edge]
        inside = np.flatnonzero(beyond)
        shards, rows = find(self._bounds, positions[inside])
        for at, shard, row in zip(inside.tolist(), shards.tolist(), rows.tolist(), strict=True):
            number, stop = divmod(row, SIZES.census_block_rows)
            with self._guard:
                facts = self._block(shard, number)[stop - beyond[at] : stop]
            found[at] += total_of(facts)
        return found

    def _name(self, shard: int) -> str:
        if shard not in self._names:
            identity = KEYS.of_shard(self._source, shard, self._reads_index)
            name, second = digest([shard] if identity is None else identity), Version2()
            if not self._files.has(name) and second.differs_for(self._source):
                earlier = digest(second.of_shard(self._source, shard, self._reads_index))
                name = earlier if self._files.has(earlier) else name
            if not self._files.has(name) and self._may_differ_in_index:
                name = digest(KEYS.of_shard(self._source, shard, not self._reads_index))
            self._names[shard] = name
        return self._names[shard]

    def _load_headers(self) -> None:
        unseen = [shard for shard in self.shards if shard not in self._headers]
        names, helpers = list(map(self._name, unseen)), jobs.REQUESTS * self._files.remote
        for shard, header in zip(
            unseen, jobs.mapped(self._files.header, names, helpers), strict=True
        ):
            self._note_header(shard, header)

    def _header(self, shard: int) -> Header | None:
        if shard not in self._headers:
            self._note_header(shard, self._files.header(self._name(shard)))
        return self._headers[shard]

    def _note_header(self, shard: int, header: Header | None) -> None:
        self._headers[shard] = header
        if header is None and self._first and (facts := self._first.facts(shard)) is not None:
            self.add_whole(shard, facts)

    def _part(self, shard: int) -> _Partial | None:
        """What is known of a shard without a header. None if its pieces turn out to be all."""
        partial = self._partial.pop(shard, None)
        if partial is None:
            partial = _Partial(int(self._bounds[shard + 1] - self._bounds[shard]))
            for name, piece in self._files.pieces(self._name(shard)).items():
                partial.stored[name] = piece["row"].to_numpy()
                partial.add(partial.stored[name], piece["fact"], span(0, len(piece["fact"])))
            saved = [other for other, each in self._partial.items() if not each.unsaved]
            for other in saved[: max(len(self._partial) - _MOST_PARTIAL_SHARDS, 0)]:
                del self._partial[other]
            self._partial[shard] = partial
            return None if self._completed(shard, partial) else partial
        self._partial[shard] = partial
        return partial

    def _completed(self, shard: int, partial: _Partial) -> bool:
        """Store a shard as a whole if all its facts are known."""
        if partial.count < partial.size:
            return False
        facts = self.at(span(*self._bounds[shard : shard + 2].tolist()))
        if _has_gaps(facts).any():
            return False
        self.add_whole(shard, facts)
        return True

    def _save_piece(self, shard: int, partial: _Partial) -> None:
        """Store the new facts along with those of pieces no larger, so that pieces stay few."""
        rows, replaced = np.concatenate(partial.unsaved), []
        for name in sorted(partial.stored, key=lambda name: len(partial.stored[name])):
            if len(partial.stored[name]) <= 2 * len(rows):
                rows = np.concatenate([rows, partial.stored[name]])
                replaced.append(name)
        if self._files.writable:
            rows = distinct(rows)
            content = encode(row=pa.array(rows), fact=self.at(rows + self._bounds[shard]))
            if written := self._files.write_piece(self._name(shard), content, replaced):
                kept = {name: each for name, each in partial.stored.items() if name not in replaced}
                partial.stored, partial.unsaved = {**kept, written: rows}, []

    def _digest(self, shard: int) -> str:
        with self._guard:
            header = self._header(shard)
        assert header is not None
        return header.digest

    def _block(self, shard: int, number: int) -> pa.Array:
        key, header = int(self._now().first_blocks[shard]) + number, self._headers.get(shard)
        facts = self._blocks.pop(key, None)
        if facts is None and header is not None:
            facts = self._files.block(self._name(shard), header, number)
        if facts is None:
            self._files.discard_whole(self._name(shard))
            self._headers[shard] = None
            raise DamagedShardError(shard)
        self._blocks[key] = facts
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)
        return facts


def _key_of(fact: Fact, is_storable: bool) -> str | None:
    try:
        return KEYS.of_fact(fact)
    except FingerprintError as error:
        if is_storable:
            warn(
                CostWarning,
                f"The census for {fact.stage} is kept in memory only, and so is taken again in "
                f"every run: {error}",
            )
        return None


def _has_gaps(facts: pa.Array) -> np.ndarray:
    """Which facts are lists that hold a null."""
    gaps = np.zeros(len(facts), bool)
    if isinstance(facts, pa.ListArray):
        elements, bounds = columns.flatten(facts)
        unknown = elements.is_null().to_numpy(zero_copy_only=False) | _has_gaps(elements)
        gaps[find(bounds, np.flatnonzero(unknown))[0]] = True
    return gaps
