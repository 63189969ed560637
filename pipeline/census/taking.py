"""Taking a census of whole shards at once, on all cores and perhaps on several ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.census.store import Census
from pipeline.data import columns
from pipeline.planning.context import Context
from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Shards
from pipeline.storage import reads
from pipeline.storage.arrays import decode, encode
from pipeline.util import jobs
from pipeline.util.integers import Ints, groups, span

_EXCHANGE_ROWS = 2**24  # the facts that travel between ranks at a time
_TASK_ROWS = 8192  # a shard is divided among the cores in parts of at least this many

Wanted = Mapping[int, np.ndarray | None]
"""For each shard, a mask of the rows whose facts are wanted, or None for all."""


class _Task(NamedTuple):
    shard: int
    start: int
    stop: int
    mask: np.ndarray | None  # packed in bits

    def positions(self) -> Ints:
        if self.mask is None:
            return span(self.start, self.stop)
        return self.start + np.flatnonzero(np.unpackbits(self.mask))


def take_census(
    source: Shards, censuses: Sequence[tuple[Census, Fact]], wanted: Wanted, context: Context
) -> None:
    """Measure the wanted rows that the first census lacks.

    The other censuses get their facts from the same reading, and the stages that the facts have in
    common run once. The ranks of a team divide the shards, and then exchange what they found.
    """
    team, census = context.team, censuses[0][0]
    with team.together():
        census.refresh()
        lacking = {shard for shard in wanted if _needed(census, shard, wanted) is not False}
    nobody = sorted(set.intersection(*team.share(lacking)))
    mine = team.divide(nobody, np.diff(source.shard_bounds)[nobody].tolist())
    with team.together():
        if mine:
            context.about_to_read(any(fact.python for _, fact in censuses))
            _scan(source, censuses, {shard: _needed(census, shard, wanted) for shard in mine})
        for shard in mine:  # a null within a list is now known to stand for a dropped row
            if wanted[shard] is None and census.missing(shard) is not None:
                census.add_whole(shard, census.at(span(*source.shard_bounds[shard : shard + 2])))
    if team.size > 1:
        _exchange(source, census, wanted, context)


def _needed(census: Census, shard: int, wanted: Wanted) -> Any:
    """The rows of a shard that are still to be measured: False, a mask in bits, or None for all."""
    missing = census.missing(shard, gaps=wanted[shard] is None)
    if missing is not None and wanted[shard] is not None:
        missing &= wanted[shard]
    if missing is None or not missing.any():
        return False
    return None if missing.all() else np.packbits(missing)


def _scan(source: Shards, censuses: Sequence[tuple[Census, Fact]], masks: dict[int, Any]) -> None:
    tasks = [task for shard in masks for task in _tasks(source, shard, masks[shard], len(masks))]
    parts: dict[int, dict[int, Any]] = {shard: {} for shard in masks}
    for task in tasks:
        parts[task.shard][task.start] = None

    def finish(task: _Task, facts: list[pa.Array]) -> None:
        shard = task.shard
        parts[shard][task.start] = task.positions(), facts
        if all(parts[shard].values()):
            positions, each = zip(*parts.pop(shard).values(), strict=True)
            for (census, _), *found in zip(censuses, *each, strict=True):
                _keep(source, census, shard, np.concatenate(positions), columns.concat(found))

    facts = [fact for _, fact in censuses]
    measure = functools.partial(_measure, source, facts)
    rows = [
        len(task.positions()) if task.mask is not None else task.stop - task.start for task in tasks
    ]
    stages = " and ".join(fact.stage for fact in facts)
    results = jobs.mapped(measure, tasks, jobs.cores() - 1, any(fact.python for fact in facts))
    for task, (found, names) in zip(
        tasks, jobs.with_progress(results, rows, f"Census for {stages}"), strict=True
    ):
        for (census, _), read in zip(censuses, names, strict=True):
            census.note_reads(read)
        finish(task, found)


def _tasks(source: Shards, shard: int, bits: Any, shards: int) -> list[_Task]:
    start, stop = source.shard_bounds[shard : shard + 2].tolist()
    count = min(jobs.cores() // shards, (stop - start) // _TASK_ROWS)
    count = count if source.seekable and not source.layout.whole_blocks else 1
    edges = np.linspace(start, stop, max(count, 1) + 1).astype(np.int64).tolist()
    if bits is None:
        return [_Task(shard, a, b, None) for a, b in itertools.pairwise(edges)]
    mask = np.unpackbits(bits)
    cut = [(a, b, mask[a - start : b - start]) for a, b in itertools.pairwise(edges)]
    return [_Task(shard, a, b, np.packbits(part)) for a, b, part in cut if part.any()]


def _keep(source: Shards, census: Census, shard: int, positions: Ints, facts: pa.Array) -> None:
    if len(positions) == np.diff(source.shard_bounds[shard : shard + 2])[0]:
        census.add_whole(shard, facts)
    else:
        census.add(positions, facts)
        census.save()


def _measure(
    source: Shards, facts: Sequence[Fact], task: _Task
) -> tuple[list[pa.Array], list[Any]]:
    """The facts, and for each the names of what its functions have read, perhaps in a helper."""
    found = measure_rows(source, facts, task.positions())
    return found, [list(reads.merged(each.hashes for each in fact.reads)) for fact in facts]


def measure_rows(source: Shards, facts: Sequence[Fact], positions: Ints) -> list[pa.Array]:
    """Each of some facts about the source rows at ascending positions."""
    rules: list[Any] = [fact.from_lengths for fact in facts]
    lengths = [rule and source.lengths_at(positions, rule[0]) for rule in rules]
    if all(each is not None for each in lengths):
        return [rule[1](each) for rule, each in zip(rules, lengths, strict=True)]
    reads: list[Any] = [fact.columns for fact in facts]
    names = None if None in reads else frozenset().union(*reads)
    with contextlib.closing(source.pieces(positions, names, jobs.current_stop())) as pieces:
        found = [[rows.derived(fact.measure) for fact in facts] for rows in pieces]
    return [columns.concat(parts) for parts in zip(*found, strict=True)]


def _exchange(source: Shards, census: Census, wanted: Wanted, context: Context) -> None:
    team, bounds = context.team, source.shard_bounds
    census.refresh()
    census.note_reads(itertools.chain(*team.share(list(census.reads()))))
    lacking = team.share({s for s in wanted if _needed(census, s, wanted) is not False})
    somebody = np.array(sorted(set.union(*lacking)), np.int64)
    for _, at in groups(np.cumsum(np.diff(bounds)[somebody]) // _EXCHANGE_ROWS):
        mine = {}
        for shard in somebody[at].tolist():
            if [shard in each for each in lacking].index(False) == team.rank:
                rows = span(*bounds[shard : shard + 2].tolist())
                rows = rows if wanted[shard] is None else rows[wanted[shard]]
                mine[shard] = encode(row=pa.array(rows), fact=census.at(rows))
        for shard, content in itertools.chain(*(sent.items() for sent in team.share(mine))):
            if shard in lacking[team.rank]:
                piece = decode(content)
                _keep(source, census, shard, piece["row"].to_numpy(), piece["fact"])
