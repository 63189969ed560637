"""Reading Arrow IPC files and streams."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Collection, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.storage.files import File
from pipeline.util import jobs
from pipeline.util.integers import Ints, find, groups, offsets
from pipeline.util.memo import Recent
from stages.files.footer_store import Footer
from stages.files.footers import Format, encode_schema, sample_digest
from stages.files.source import FileSource

_FILE_MAGIC = b"ARROW1"
_MOST_MAPS = 1024  # files that stay mapped for `take`


class ReadArrow(FileSource):
    """The rows of Arrow IPC files or streams, such as `datasets` saves. Options as `ReadParquet`.

    A record batch takes the place of a row group. Since these formats keep no row counts, a remote
    file is read once in full to count them.
    """

    def _format(self) -> Format:
        return Arrow()


class Arrow(Format):
    """Both IPC formats. A file has an index; for a stream, `Footer.offsets` stands in for one."""

    name = "Arrow"
    reader = "ReadArrow"

    def __init__(self) -> None:
        self._mapped = Recent(_MOST_MAPS)

    def footer(self, file: File) -> Footer:
        """Describe a file by passing over its batches."""
        with contextlib.closing(file.system.open(file, threading.Event())) as handle:
            is_file = handle.read(len(_FILE_MAGIC)) == _FILE_MAGIC
            handle.seek(0)
            reader = pa.ipc.open_file(handle) if is_file else pa.ipc.open_stream(handle)
            sizes, starts, weights = [], [handle.tell()], [0] * len(reader.schema)
            for batch in _indexed(reader) if is_file else reader:
                sizes.append(batch.num_rows)
                starts.append(handle.tell())
                weights = [
                    w + column.get_total_buffer_size()
                    for w, column in zip(weights, batch.columns, strict=True)
                ]
            if is_file:
                starts = []
            elif reader.stats.num_dictionary_batches:  # a batch needs those before it
                sizes, starts = [sum(sizes)], starts[:1]
        weights = [-(-weight // max(sum(sizes), 1)) for weight in weights]
        mark = sample_digest(file, sizes)
        return Footer(sizes, weights, encode_schema(reader.schema), mark, starts)

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str] | None, rows: int
    ) -> Generator[pa.RecordBatch, None, None]:
        """One record batch, in pieces."""
        ranges = None
        if file.system.remote and len(footer.offsets) > 1:
            ranges = [(footer.offsets[group], footer.offsets[group + 1])]
        with contextlib.closing(file.system.open(file, jobs.current_stop(), ranges)) as handle:
            for batch in _batches(handle, footer, group):
                batch = batch if names is None else batch.select(list(names))
                for start in range(0, batch.num_rows, rows):
                    # A copy, since touching the map of a file that has been cut kills the process.
                    file.system.check(file)
                    yield pa.concat_batches([batch.slice(start, rows)])

    def can_take(self, file: File, footer: Footer) -> bool:
        """Not if it is compressed, which shows in rows that are larger than their file."""
        decoded = sum(footer.groups) * (sum(footer.weights) - len(footer.weights))
        return decoded <= (file.size or 0)

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[pa.RecordBatch]:
        batches, bounds = self._mapped(_mapped_batches, file)
        numbers, within = find(bounds, np.array(rows))
        for number, at in groups(numbers):
            batch = batches[number]
            yield pa.record_batch({name: columns.take(batch[name], within[at]) for name in names})


def _mapped_batches(file: File) -> tuple[list[pa.RecordBatch], Ints]:
    """All of a local file's batches, which takes no reading of their rows, and where they begin."""
    with pa.memory_map(file.path) as handle:
        is_file = handle.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        handle.seek(0)
        batches = list(
            _indexed(pa.ipc.open_file(handle)) if is_file else pa.ipc.open_stream(handle)
        )
    return batches, offsets([batch.num_rows for batch in batches])


def _indexed(reader: pa.ipc.RecordBatchFileReader) -> Iterator[pa.RecordBatch]:
    return map(reader.get_batch, range(reader.num_record_batches))


def _batches(handle: Any, footer: Footer, group: int) -> Iterator[pa.RecordBatch]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if not footer.offsets:
        return iter([pa.ipc.open_file(handle, options=options).get_batch(group)])
    reader = pa.ipc.open_stream(handle, options=options)
    handle.seek(footer.offsets[group])
    return itertools.islice(reader, 1 if len(footer.offsets) > 1 else None)
