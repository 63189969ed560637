"""Reading a `Cache`'s shards back. Each row group is checked against its checksum first."""

from __future__ import annotations

import functools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.columns import ABSENT
from pipeline.data.datatypes import OBJECTS, SchemaConflictError, common_type, struct_fields
from pipeline.data.rows import Rows
from pipeline.legacy.cache import from_json
from pipeline.planning.layout import Layout
from pipeline.planning.order import Mark
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.seals import checksum
from pipeline.util import jobs
from pipeline.util.integers import distinct, find, offsets
from stages.cache.objects import PACKED, from_stored
from stages.cache.parts import INDEX, batch_rows, byte_ranges
from stages.files.file_set import Fields, FileSet, Shard, Types
from stages.files.file_shards import FileShards
from stages.files.footer_store import Footer
from stages.files.foreign import BadFileError
from stages.files.read_arrow import Arrow


class CacheShards(FileShards):
    """Cached rows keep the `index` that they had upstream."""

    index_is_position = False

    def __init__(self, shards: Sequence[Shard], upstream: Layout) -> None:
        files = CachedFiles(shards)
        super().__init__(files, files)
        self.first_indices = np.array([shard.constants[INDEX] for shard in shards])
        schema = self.layout.schema and pa.schema(f for f in self.layout.schema if f.name != INDEX)
        self.layout = self.layout.but(
            schema=schema,
            files_of=upstream.files_of,
            source_rows=upstream.source_rows,
            widest_row_bytes=upstream.widest_row_bytes,
            blocks_vary=batch_rows(upstream.row_bytes) != batch_rows(upstream.most_row_bytes),
            known_columns=upstream.known_columns,
            is_plain=upstream.is_plain,
            moving=upstream.moving,
            padding=upstream.padding,
            media=upstream.media,
            struct_fields=upstream.struct_fields | self.layout.struct_fields,
        )
        rows = digest(self.group_bounds.astype("<i8").tobytes())
        self.order_key = {"rows": Mark(lambda: rows[:12], lambda _: "other rows", rows)}

    def labelled(self, rows: Rows) -> Rows:
        index = columns.to_numpy(rows.columns[INDEX]).astype(np.int64)
        return super().labelled(rows.without([INDEX]).but(index=index))


class CachedFiles(FileSet):
    """The shards of a `Cache`, read as one table."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._discard = {shard.file.path: shard.constants["discard"] for shard in shards}
        sums = {shard.file.path: shard.constants["checksums"] for shard in shards}
        self._checked = _CheckedArrow(sums)
        plain = [each._replace(constants={INDEX: each.constants[INDEX]}) for each in shards]
        super().__init__(plain, self._checked, None, {})

    def identity(self, number: int) -> str:
        shard = self.shards[number]
        sums = self._checked.checksums[shard.file.path]
        return digest(
            [*(sums or [shard.file.content_mark, shard.footer.digest]), *self.widened(shard)]
        )

    def read(self, block: int, names: Collection[str] | None) -> Generator[Fields, None, None]:
        return super().read(block, None if names is None else {*names, INDEX})

    def _conformed(self, piece: Piece, shard: Shard, fields: Types) -> Fields:
        assert isinstance(piece, pa.RecordBatch)
        stored = dict(zip(piece.schema.names, piece.columns, strict=True))
        for name, column in stored.items():
            if column.type in (PACKED, OBJECTS):
                stored[name] = (from_stored if column.type == PACKED else from_json)(column)
        stored |= {name: [ABSENT] * len(piece) for name in fields if name not in stored}
        stored[INDEX] = pa.array(stored[INDEX].to_numpy() + shard.constants[INDEX])
        return super()._conformed(stored, shard, fields)

    def _damaged(self, shard: Shard, message: str) -> Exception:
        self._discard[shard.file.path]()
        if self._checked.checksums[shard.file.path] is None:
            return BadFileError(f"{message}. Delete it, and it is made again.")
        return BadFileError(f"{message}. The next run makes it again.")


class _CheckedArrow(Arrow):
    """Arrow streams with a checksum for each row group. Those of version 1 have none."""

    def __init__(self, checksums: dict[str, list[str] | None]) -> None:
        super().__init__()
        self.checksums = checksums
        self._sound: set[tuple[str, int]] = set()

    def unify(self, named: Any, names: Any) -> pa.Schema:
        """A function's results may differ from file to file. Then they come as Python objects."""
        every = dict.fromkeys(name for _, types in named for name in types)
        return pa.schema({n: self._common([types.get(n) for _, types in named]) for n in every})

    def _common(self, kinds: list[Any]) -> pa.DataType:
        if any(kind is None or kind in (PACKED, OBJECTS) for kind in kinds):
            return OBJECTS
        dicts = {kind for kind in kinds if struct_fields([pa.field("", kind)])}
        if len(dicts) > 1 and any(self.checksums.values()):
            return OBJECTS
        try:
            return functools.reduce(common_type, kinds)
        except SchemaConflictError:
            return OBJECTS

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str] | None, rows: int
    ) -> Generator[pa.RecordBatch, None, None]:
        if self.checksums[file.path] is None:
            yield from super().batches(file, footer, group, names, rows)
            return
        content = b"".join(self._read(file, footer, part) for part in (0, group + 1))
        for batch in pa.ipc.open_stream(content):
            # The columns that are not wanted lie in the same buffer, so the others are copied.
            whole = names is None or len(names) == batch.num_columns
            for start in range(0, batch.num_rows, rows):
                piece = batch.slice(start, rows)
                yield (
                    piece
                    if whole and rows >= batch.num_rows
                    else pa.concat_batches([piece.select(list(names or batch.schema.names))])
                )

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[pa.RecordBatch]:
        groups = distinct(find(offsets(footer.groups), np.array(rows))[0]) + 1
        for part in [0, *groups.tolist()] if self.checksums[file.path] else ():
            if (file.path, part) not in self._sound:
                self._read(file, footer, part)
                self._sound.add((file.path, part))
        return super().take(file, footer, rows, names)

    def _read(self, file: File, footer: Footer, part: int) -> bytes:
        start, end = byte_ranges(footer, file.size or 0)[part]
        content = file.system.read(file, start, end, jobs.current_stop())
        if checksum(content) != (self.checksums[file.path] or [])[part]:
            raise pa.ArrowInvalid("its checksum is wrong")
        return content
