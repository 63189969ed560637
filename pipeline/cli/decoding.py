"""How much a rank will decode, found by moving its cursors over files that are not opened."""

from __future__ import annotations

import pyarrow as pa

from pipeline.epoch.schedule import Schedule
from pipeline.planning.scan import Scan
from pipeline.planning.shards import Cursor, Pieces, Shards
from pipeline.runtime.stream import requests


def decoded(schedule: Schedule, workers: int) -> dict[str, int]:
    """The source rows that one rank's workers decode in an epoch, and about how many bytes."""
    rows = size = 0
    for worker in range(max(workers, 1)):
        scan = _Rehearsal()
        for _ in requests(schedule, worker, max(workers, 1), scan.fetcher()):
            pass
        rows, size = rows + scan.rows, size + scan.bytes
    return {"rows_decoded": rows, "bytes_decoded": size}


class _Rehearsal(Scan):
    rows = bytes = 0

    def open(self, source: Shards, group: int) -> Cursor:
        start, end = source.group_bounds[group : group + 2].tolist()
        return Cursor(self._blanks(source, end - start), start, end, self.stop)

    def _blanks(self, source: Shards, rows: int) -> Pieces:
        for start in range(0, rows, source.piece_rows):
            count = min(source.piece_rows, rows - start)
            self.rows += count
            self.bytes += count * source.layout.row_bytes
            yield {"": pa.nulls(count)}
