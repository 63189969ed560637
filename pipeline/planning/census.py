"""Gathering a fact about every row of a source, once, and storing it per shard."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.datatypes import is_list
from pipeline.planning.context import Context
from pipeline.planning.facts import Fact
from pipeline.storage.fingerprint import FingerprintError, digest, fingerprint
from pipeline.storage.folder import Folder, census_folder
from pipeline.util import jobs
from pipeline.util.integers import Ints, find, groups, span

if TYPE_CHECKING:
    from pipeline.planning.shards import Shards

FORMAT = 1
_EXCHANGE_ROWS = 2**24  # the facts that travel between ranks at a time
_TASK_ROWS = 8192  # a shard is divided among the cores in parts of at least this many


class Census:
    """One fact about the rows of one source."""

    def __init__(self, source: Shards, fact: Fact) -> None:
        self._bounds = source.shard_bounds
        self._facts: dict[int, pa.Array] = {}
        self._digests: dict[int, str] = {}
        self._names: dict[int, str] = {}  # of the shards whose facts are on disk
        self._taken: dict[int, str] = {}
        self._folder: Folder | None = None
        if source.size and source.identity(0) is not None:
            try:
                self._folder = census_folder() / f"census-v{FORMAT}" / fingerprint(fact.content_key)
            except FingerprintError as error:
                warnings.warn(
                    f"The census for {fact.stage} is kept in memory only, and so is taken again "
                    f"in every run: {error}",
                    stacklevel=1,
                )

    def take(self, source: Shards, fact: Fact, stop: int, context: Context) -> str:
        """Learn the facts of the shards that begin before `stop`, and return their digest."""
        if stop not in self._taken:
            starts = self._bounds[:-1]
            shards = np.flatnonzero((starts < stop) & (starts < self._bounds[1:])).tolist()
            names = {shard: f"{digest(source.identity(shard))}.arrow" for shard in shards}
            self._complete(source, fact, names, context)
            self._taken[stop] = digest([self._digests[shard] for shard in shards])
        return self._taken[stop]

    def at(self, positions: Ints) -> pa.Array:
        """The facts of these rows."""
        shards, rows = find(self._bounds, positions)
        found = list(groups(shards))
        parts = [columns.take(self._of(shard), rows[at]) for shard, at in found]
        return columns.merge(parts, [at for _, at in found])

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the stored facts for itself."""
        unsaved = {shard: facts for shard, facts in self._facts.items() if shard not in self._names}
        return {**vars(self), "_facts": unsaved}

    def _complete(
        self, source: Shards, fact: Fact, names: dict[int, str], context: Context
    ) -> None:
        team = context.team
        with team.together():
            jobs.concurrently(
                lambda shard: self._load(shard, names[shard]),
                [shard for shard in names if shard not in self._digests],
                threads=self._folder is not None and self._folder.remote,
            )
        held = team.share(set(self._digests))
        nobody = [shard for shard in names if not any(shard in known for known in held)]
        mine = team.divide(nobody, np.diff(self._bounds)[nobody].tolist())
        with team.together():
            if mine:
                context.about_to_read()
                self._scan(source, fact, {shard: names[shard] for shard in mine})
        if team.size > 1:
            self._exchange(names, context)

    def _scan(self, source: Shards, fact: Fact, names: dict[int, str]) -> None:
        seekable = source.cuts() is not None
        parts: dict[int, dict[int, pa.Array | None]] = {}
        tasks = []
        for shard in names:
            start, stop = self._bounds[shard : shard + 2].tolist()
            count = min(jobs.cores() // len(names), (stop - start) // _TASK_ROWS) if seekable else 1
            edges = np.linspace(start, stop, max(count, 1) + 1).astype(np.int64).tolist()
            parts[shard] = dict.fromkeys(edges[:-1])
            tasks += [(shard, a, b) for a, b in itertools.pairwise(edges)]

        def finish(task: tuple[int, int, int], facts: pa.Array) -> None:
            shard, start, _ = task
            parts[shard][start] = facts
            if all(part is not None for part in parts[shard].values()):
                self._keep(shard, names[shard], _encode(list(parts.pop(shard).values())))

        measure = functools.partial(_measure, source, fact)
        rows = [stop - start for _, start, stop in tasks]
        jobs.run(measure, tasks, finish, rows, f"Census for {fact.stage}", fact.python)

    def _exchange(self, names: dict[int, str], context: Context) -> None:
        held = context.team.share(set(self._digests))
        lacking = np.array([s for s in names if not all(s in known for known in held)], np.int64)
        for _, at in groups(np.cumsum(np.diff(self._bounds)[lacking]) // _EXCHANGE_ROWS):
            mine = {
                shard: _encode([self._of(shard)])
                for shard in lacking[at].tolist()
                if [shard in known for known in held].index(True) == context.team.rank
            }
            for sent in context.team.share(mine):
                for shard, content in sent.items():
                    if shard not in self._digests and not self._load(shard, names[shard]):
                        self._keep(shard, names[shard], content)

    def _of(self, shard: int) -> pa.Array:
        if shard not in self._facts and not self._load(shard, self._names[shard]):
            raise FileNotFoundError(f"The census in {self._folder} was deleted while in use.")
        return self._facts[shard]

    def _load(self, shard: int, name: str) -> bool:
        content = None if self._folder is None else self._folder.map(name)
        if content is None or not self._adopt(shard, content):
            return False
        self._names[shard] = name
        return True

    def _keep(self, shard: int, name: str, content: bytes) -> None:
        try:
            if self._folder is not None:
                self._folder.write(name, content)
        except OSError as error:
            warnings.warn(
                f"The census is kept in memory only, since {census_folder()} cannot be written "
                f"({error.strerror or type(error).__name__}). Set EVENFEED_CACHE to another place.",
                stacklevel=1,
            )
        if not self._load(shard, name):
            self._adopt(shard, pa.py_buffer(content))

    def _adopt(self, shard: int, content: pa.Buffer) -> bool:
        """Use a stored census, unless it is damaged."""
        try:
            batch = pa.ipc.open_file(content).get_batch(0)
        except (pa.ArrowException, OSError):
            return False
        self._digests[shard] = batch.schema.metadata[b"digest"].decode()
        self._facts[shard] = batch.column(0)
        return True


def _measure(source: Shards, fact: Fact, task: tuple[int, int, int]) -> pa.Array:
    _, start, stop = task
    first, last = find(source.group_bounds, np.array([start, stop - 1]))[0].tolist()
    parts = []
    for group in range(first, last + 1):
        low, high = np.clip(source.group_bounds[group : group + 2], start, stop).tolist()
        cursor = source.cursor(group, threading.Event(), fact.columns)
        try:
            for at in range(low, high, source.piece_rows):
                pieces = cursor.read(span(at, min(at + source.piece_rows, high)))
                parts += [fact.measure(source.as_declared(rows)) for rows in pieces]
        finally:
            cursor.close()
    return columns.concat(parts)


def _encode(parts: list[pa.Array]) -> bytes:
    facts = columns.concat(parts)
    batch = pa.record_batch({"fact": facts}, metadata={"digest": _digest_values(facts)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _digest_values(facts: pa.Array) -> str:
    """A hash of the values alone: the bytes of an Arrow file vary with the library's version."""
    facts = facts.drop_null()
    if is_list(facts.type):
        elements, bounds = columns.flatten(facts)
        return digest([digest(bounds.astype("<i8").tobytes()), _digest_values(elements)])
    return digest(facts.to_numpy(zero_copy_only=False).astype("<u8").tobytes())
