"""The order of a lazy source's rows: whole files, which are counted when they are reached.

A rank's files are dealt to some lanes, and those give a row each in turn. With two lanes and the
files a, b and c of 1, 3 and 1 rows, the order is a0, b0, c0, b1, b2.
"""

from __future__ import annotations

import numpy as np

from pipeline.census.source_plan import SourcePlan
from pipeline.planning.context import Context
from pipeline.planning.plan import RowFetcher, Work
from pipeline.planning.plans import Selection, woven
from pipeline.util.integers import ENDLESS, Ints, distinct, find, generator, groups, offsets, span
from pipeline.util.memo import Guard, lazy
from stages.files.lazy import LazyShards


class _Lane:
    """Some files end to end."""

    def __init__(self, files: Ints, expected_rows: Ints) -> None:
        self.files, self._expected = files, offsets(expected_rows[files])
        self.starts, self.bounds = span(0, 0), offsets([])  # of the files that are counted

    @property
    def length(self) -> int:
        """The number of its rows, or `ENDLESS` while some files are not counted."""
        return int(self.bounds[-1]) if len(self.starts) == len(self.files) else ENDLESS

    def lacking(self, rows: int) -> Ints:
        """The files to count next, if it is to have so many rows."""
        counted, missing = len(self.starts), rows - int(self.bounds[-1])
        if missing <= 0:
            return self.files[:0]
        stop = np.searchsorted(self._expected[counted:] - self._expected[counted], missing)
        return self.files[counted : counted + stop]

    def extend(self, starts: Ints, sizes: Ints) -> None:
        """Take note of where the next files are among the source's rows."""
        self.starts = np.append(self.starts, starts)
        self.bounds = np.append(self.bounds, self.bounds[-1] + sizes.cumsum())


class WholeFiles(Selection):
    """All the files in their order, or what a split and a shuffle have `Handed` to it."""

    def __init__(self, shards: LazyShards, context: Context) -> None:
        super().__init__(SourcePlan(shards, context))
        self._shards, self._context, self._guard = shards, context, Guard()
        self.order_key = shards.order_key
        files, share = np.count_nonzero(shards.file_bytes), context.handed.share
        if share and files < share.world_size:
            fewer = " Give GlobalBatch fewer virtual_ranks." if context.virtual_ranks else ""
            raise ValueError(
                f"{shards.source} has {files} files to deal to {share.world_size} ranks.{fewer} "
                "Without lazy, a file can be shared."
            )

    def count(self, limit: int) -> int:
        with self._guard:
            while limit and self._count_more(limit):
                pass
            return min(sum(lane.length for lane in self._lanes), limit)

    def pick(self, items: Ints) -> Ints:
        return self._located(items)[1]

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        lanes, there = self._located(positions)
        if len(self._lanes) == 1 or fetcher.lane(0) is fetcher:
            return self.upstream.read(there, fetcher)
        found = list(groups(lanes))
        parts = [self.upstream.read(there[at], fetcher.lane(lane)) for lane, at in found]
        return woven(parts, [at for _, at in found])

    def seek_points(self) -> Ints | None:
        return distinct(self._lanes[0].bounds) if len(self._lanes) == 1 and self.size else None

    def _count_more(self, limit: int) -> bool:
        """Count files that the first items may be from, all at once. False if there are none."""
        rows = ENDLESS
        if limit < min(sum(lane.length for lane in self._lanes), ENDLESS):
            rows = int(self._turns(span(limit - 1, limit))[1][0]) + 1
        wanted = [lane.lacking(rows) for lane in self._lanes]
        if not any(map(len, wanted)):
            return False
        self._shards.count_files(np.concatenate(wanted).tolist(), self._context)
        for lane, files in zip(self._lanes, wanted, strict=True):
            lane.extend(*self._shards.places(files.tolist()))
        return True

    def _turns(self, items: Ints) -> tuple[Ints, Ints]:
        """Each item's lane and its place there, if no other lane ends than those known to."""
        lengths = np.array([lane.length for lane in self._lanes])
        ends = distinct(np.append(0, lengths[lengths < ENDLESS]))  # where the turns change
        stretches, within = find(np.minimum(ends[:, None], lengths).sum(axis=1), items)
        lanes, places = np.empty_like(items), np.empty_like(items)
        for stretch, at in groups(stretches):
            going = np.flatnonzero(lengths > ends[stretch])
            turn, which = np.divmod(within[at], len(going))
            lanes[at], places[at] = going[which], ends[stretch] + turn
        return lanes, places

    def _located(self, items: Ints) -> tuple[Ints, Ints]:
        """Each item's lane, and its position in the source."""
        with self._guard:
            self.count(int(items.max(initial=-1)) + 1)
            lanes, positions = self._turns(items)
            for number, at in groups(lanes):
                file, row = find(self._lanes[number].bounds, positions[at])
                positions[at] = self._lanes[number].starts[file] + row
        return lanes, positions

    @lazy
    def _lanes(self) -> list[_Lane]:
        context, (share, seed, count) = self._context, self._context.handed
        files = span(0, len(self._shards.file_bytes))
        if share:
            draw = share.world_size, context.epoch, *context.passes, *context.names
            ranks = context.recent("deals", 4)(self._shards.dealt, draw)
            files = files[ranks == share.rank]
        if seed is not None:
            files = files[generator("files", *seed).permutation(len(files))]
        return [_Lane(files[n::count], self._shards.expected_rows) for n in range(count)]
