"""Memory maps of local files, from which single rows are copied.

Every page that a map has touched counts as the process's memory, and needs an entry in its page
tables. So only the latest maps stay open, as many as a budget allows.
"""

from __future__ import annotations

import pyarrow as pa

from pipeline.storage.files import File
from pipeline.util.memo import Guard

_MOST_BYTES = 256 * 2**20
_MOST_MAPS = 256

_open: dict[File, pa.Buffer] = {}  # the most recently used last
_guard = Guard()


def mapped(file: File) -> pa.Buffer:
    """A file's bytes. The map is closed once neither the caller nor the budget holds it."""
    with _guard:
        if (content := _open.pop(file, None)) is None:
            with pa.memory_map(file.path) as handle:
                content = handle.read_buffer()
        _open[file] = content
        while len(_open) > _MOST_MAPS or sum(map(len, _open.values())) > _MOST_BYTES:
            del _open[next(iter(_open))]
        return content
