"""The stored form of a `Cache`: its parts, their names, and their Arrow shards."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import uuid
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data import columns
from pipeline.data.rows import Rows
from pipeline.planning.layout import Layout
from pipeline.planning.plan import Plan
from pipeline.planning.scan import Scan
from pipeline.planning.shards import Pieces, SourcePlan
from pipeline.storage.fingerprint import FingerprintError, digest, fingerprint
from pipeline.storage.folder import Folder
from pipeline.storage.systems import locate
from pipeline.util.integers import span
from stages.files.footers import Footer
from stages.files.read_arrow import Arrow
from stages.files.source import FileShards, Shard

FORMAT = 1
_INDEX = "__index__"
_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20
_PART_BATCHES = 256


class Part(NamedTuple):
    """A run of the upstream's rows that is stored as a whole."""

    name: str
    start: int
    stop: int
    first_source_row: int  # indices are stored from here on, so that other shards may come and go


def parts_of(plan: Plan, stage: object) -> list[Part]:
    """A part for each source shard if every stage is row-wise, else parts of one size."""
    chain = [plan]
    while chain[0].rowwise:
        chain.insert(0, chain[0].upstream)
    if isinstance(source := chain[0], SourcePlan):
        bounds = source.shards.shard_bounds
        for step in chain[1:]:
            bounds = step.before(bounds) if plan.size else bounds * 0  # type: ignore[assignment]
        key = _key([step.content_key for step in chain[1:]] + [source.shards.content_key], stage)
        firsts, parts = source.shards.shard_bounds.tolist(), []
        for shard, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start < stop:
                name = digest([key, source.shards.identity(shard), stop - start])
                parts.append(Part(name, start, stop, firsts[shard]))
        return parts
    key, size = _key(_lineage(plan), stage), _PART_BATCHES * _batch_rows(plan)
    return [
        Part(digest([key, at]), at, min(at + size, plan.size), 0)
        for at in range(0, plan.size, size)
    ]


def _lineage(plan: Plan) -> list[Any]:
    if isinstance(plan, SourcePlan):
        shards = range(len(plan.shards.shard_bounds) - 1)
        return [plan.shards.content_key, [plan.shards.identity(shard) for shard in shards]]
    return [plan.content_key, plan.order_key, [_lineage(other) for other in plan.inputs()]]


def _key(content_key: Any, stage: object) -> str:
    try:
        return fingerprint(content_key)
    except FingerprintError as error:
        warnings.warn(f"{stage} is written anew in every run: {error}", stacklevel=1)
        return uuid.uuid4().hex


def _batch_rows(plan: Plan) -> int:
    return min(max(_BATCH_BYTES // plan.layout.row_bytes, 1), _BATCH_ROWS)


def stored_shards(folder: Folder, part: Part) -> list[Shard] | None:
    """A part's shards, if all of them are there."""
    try:
        listed = json.loads(folder.read(f"{part.name}.json") or "")
    except ValueError:
        return None
    shards = []
    for entry in listed:
        file = folder.file(entry["name"])
        if file is None or file.size != entry["size"]:
            return None
        shards.append(Shard(file, Footer(**entry["footer"]), {_INDEX: part.first_source_row}))
    return shards


def write_part(plan: Plan, folder: Folder, stage: object, part: Part) -> None:
    """Store a part, unless another process has."""
    with folder.claim(part.name):
        if stored_shards(folder, part) is not None:
            return
        listed = []
        # A function's results may change type along the way, and a file has one schema.
        by_schema = itertools.groupby(_batches(plan, part, stage), lambda batch: batch.schema)
        for number, (schema, batches) in enumerate(by_schema):
            name = f"{part.name}-{number}.arrow"
            with folder.creating(name) as draft:
                with pa.ipc.new_stream(str(draft), schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                system, path = locate(str(draft))
                footer = Arrow().footer(system.info(path))  # type: ignore[arg-type]
                size = draft.stat().st_size
            listed.append({"name": name, "size": size, "footer": footer._asdict()})
        folder.write(f"{part.name}.json", json.dumps(listed).encode())


def _batches(plan: Plan, part: Part, stage: object) -> Iterator[pa.RecordBatch]:
    with contextlib.closing(Scan()) as scan:
        for start in range(part.start, part.stop, _batch_rows(plan)):
            rows = plan.read(
                span(start, min(start + _batch_rows(plan), part.stop)), scan.fetcher()
            )()
            index = pa.array(rows.index - part.first_source_row)
            yield rows.to_batch(stage).append_column(_INDEX, index)


class CacheShards(FileShards):
    """Cached rows keep the `index` that they had upstream."""

    def __init__(self, shards: Sequence[Shard], upstream: Layout) -> None:
        super().__init__(shards, Arrow(), None, {})
        schema = pa.schema(field for field in self.layout.schema or () if field.name != _INDEX)
        self.layout = self.layout.but(
            schema=schema,
            source_rows=upstream.source_rows,
            padding=upstream.padding,
            struct_fields=upstream.struct_fields,
        )
        self.order_key = [digest(self.group_bounds.astype("<i8").tobytes())]

    @staticmethod
    def _unify(named: Any, columns: Any) -> pa.Schema:
        """As within a batch, a column may be missing from some rows, and 1 may stand beside 1.5."""
        try:
            schemas = [pa.schema(types) for _, types in named]
            return pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise TypeError(f"Cache needs one kind of value in each column: {error}") from None

    def identity(self, shard: int) -> Any:
        return self._shards[shard].file.identity

    def decode(self, group: int, names: Collection[str] | None, stop: threading.Event) -> Pieces:
        first = self._shards[self.shard_of(group)[0]].constants[_INDEX]
        names = None if names is None else {*names, _INDEX}
        with contextlib.closing(super().decode(group, names, stop)) as pieces:
            for piece in pieces:
                yield {**piece, _INDEX: pa.array(columns.to_numpy(piece[_INDEX]) + first)}

    def as_declared(self, rows: Rows) -> Rows:
        fields = dict(super().as_declared(rows).columns)
        return Rows(fields, columns.to_numpy(fields.pop(_INDEX)).astype(np.int64), rows.identity)
