"""How much a rank will decode, found by moving its cursors over files that are not opened."""

from __future__ import annotations

import pyarrow as pa

from pipeline.data.rows import Rows
from pipeline.epoch.schedule import Schedule
from pipeline.runtime.requests import requests
from pipeline.scanning.scan import Scan
from pipeline.scanning.shards import Cursor, Pieces, Shards
from pipeline.util.integers import ENDLESS, Ints


def decoded(schedule: Schedule, steps: range = range(ENDLESS)) -> dict[str, int]:
    """The source rows that one rank decodes for some steps, and about how many bytes."""
    scan = _Rehearsal()
    for _ in requests(schedule, steps, scan):
        pass
    return {"rows_decoded": scan.rows, "bytes_decoded": scan.bytes}


class _Rehearsal(Scan):
    rows = bytes = 0

    def open(self, source: Shards, group: int) -> Cursor:
        start, end = source.group_bounds[group : group + 2].tolist()
        return Cursor(self._blanks(source, end - start), start, end, self.stop)

    def pick(self, source: Shards, positions: Ints) -> Rows:
        self.rows += len(positions)
        self.bytes += len(positions) * source.layout.row_bytes
        return Rows.at(positions, {})

    def _blanks(self, source: Shards, rows: int) -> Pieces:
        for start in range(0, rows, source.piece_rows):
            count = min(source.piece_rows, rows - start)
            self.rows += count
            self.bytes += count * source.layout.row_bytes
            yield {"": pa.nulls(count)}
