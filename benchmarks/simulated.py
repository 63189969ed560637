"""A corpus of ten billion rows that takes no room."""

import dataclasses
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from pipeline import Source
from pipeline.planning.context import Context
from pipeline.planning.layout import Layout
from pipeline.scanning.shards import Pieces, Shards

GROUPS, GROUP_ROWS = 100, 10_000


@dataclasses.dataclass(frozen=True)
class Simulated(Source):
    """Files of a million documents. All are alike, so one stored census file stands for each."""

    files: int = 10_000

    def _open(self, context: Context) -> Shards:
        layout = Layout(pa.schema({"input_ids": pa.list_(pa.int8())}), row_bytes=1000)
        return _Alike([[GROUP_ROWS] * GROUPS] * self.files, layout)


class _Alike(Shards):
    def decode(self, group: int, names: Collection[str] | None) -> Pieces:
        lengths = np.random.default_rng(group % GROUPS).integers(1, 400, GROUP_ROWS)
        bounds = np.append(0, lengths.cumsum()).astype(np.int32)
        yield {"input_ids": pa.ListArray.from_arrays(bounds, np.zeros(bounds[-1], np.int8))}

    def identity(self, shard: int) -> str:
        return "alike"
