"""Keeping a pipeline's rows as Arrow shards."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import os
import threading
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import columns, jobs
from pipeline.context import Context
from pipeline.fingerprint import FingerprintError, digest, fingerprint
from pipeline.integers import span
from pipeline.plan import Layout, Plan
from pipeline.rows import Rows
from pipeline.scan import Scan
from pipeline.shards import Pieces, Shards, Sourced
from pipeline.stage import Stage, Traits
from pipeline.storage.folder import Folder
from pipeline.storage.retry import redact
from pipeline.storage.systems import locate
from stages._files import FileShards, Shard
from stages._footers import Footer
from stages.read_arrow import Arrow

FORMAT = 1
_INDEX = "__index__"
_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20
_PART_BATCHES = 256


@dataclasses.dataclass(frozen=True, repr=False)
class Cache(Stage):
    """Computes its upstream once, keeps the rows in a folder or at a URL, and reads them back.

    Shards are named by the data and the code that made them, so a change to either makes new ones.
    Where every stage upstream is row-wise, a new or changed file costs only its own rows.
    """

    directory: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )

    def __post_init__(self) -> None:
        self._settle("directory", os.fspath(self.directory))
        self._settle("storage_options", copy.copy(self.storage_options))

    def _show(self, value: Any) -> str:
        return super()._show(redact(value))

    def _traits(self, upstream: Traits) -> Traits:
        self._require_rows(upstream)
        reasons = (
            (upstream.shuffled, "it would keep one order for all epochs"),
            (upstream.split, "it would keep one rank's rows for all ranks"),
            (next(iter(upstream.random), None), "it would keep one epoch's results for all"),
            (upstream.endless, "it cannot keep an endless stream"),
        )
        for stage, why in reasons:
            if stage:
                self._refuse(stage, why, "before")
        return Traits(packed=upstream.packed, multiplied=upstream.multiplied)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return _Cached(
            context.once("shards", lambda: self._open(upstream, context)), upstream, context
        )

    def _open(self, upstream: Plan, context: Context) -> Shards:
        folder, team = Folder.at(self.directory, self.storage_options) / f"v{FORMAT}", context.team
        with team.together():
            parts = _parts(upstream, self)
            found = jobs.concurrently(functools.partial(_stored, folder), parts, folder.remote)
        lacking = team.share([number for number, shards in enumerate(found) if shards is None])
        nobody = sorted(set.intersection(*map(set, lacking)))
        mine = team.divide(nobody, [parts[number].stop - parts[number].start for number in nobody])
        # First this rank's share. Then, unless the folder is shared, what the others made.
        for numbers in (mine, lacking[team.rank]):
            with team.together():
                for number in numbers:
                    found[number] = found[number] or _stored(folder, parts[number])
                self._build(
                    upstream, folder, [parts[n] for n in numbers if found[n] is None], context
                )
        shards = [
            s
            for part, known in zip(parts, found, strict=True)
            for s in known or _stored(folder, part) or ()
        ]
        return _CacheShards(shards, upstream.layout) if shards else Shards([], upstream.layout)

    def _build(self, upstream: Plan, folder: Folder, parts: list[_Part], context: Context) -> None:
        if parts:
            context.about_to_read()
            write = functools.partial(_write, upstream, folder, self)
            jobs.run(
                write,
                parts,
                lambda *_: None,
                [p.stop - p.start for p in parts],
                f"Writing {self}",
                bool(Traits.of(context.upstream).python),
            )


class _Part(NamedTuple):
    """A run of the upstream's rows that is stored as a whole."""

    name: str
    start: int
    stop: int
    first_source_row: int  # indices are stored from here on, so that other shards may come and go


def _parts(plan: Plan, stage: Cache) -> list[_Part]:
    chain = [plan]
    while chain[0].rowwise:
        chain.insert(0, chain[0].upstream)
    if isinstance(source := chain[0], Sourced):
        bounds = source.shards.shard_bounds
        for step in chain[1:]:
            bounds = step.before(bounds) if plan.size else bounds * 0  # type: ignore[assignment]
        key = _key([step.recipe for step in chain[1:]] + [source.shards.recipe], stage)
        return [
            _Part(
                digest([key, source.shards.identity(n), stop - start]),
                start,
                stop,
                int(source.shards.shard_bounds[n]),
            )
            for n, (start, stop) in enumerate(itertools.pairwise(bounds.tolist()))
            if start < stop
        ]
    key, size = _key(_lineage(plan), stage), _PART_BATCHES * _batch_rows(plan)
    return [
        _Part(digest([key, at]), at, min(at + size, plan.size), 0)
        for at in range(0, plan.size, size)
    ]


def _lineage(plan: Plan) -> list[Any]:
    if isinstance(plan, Sourced):
        return [
            plan.shards.recipe,
            [plan.shards.identity(n) for n in range(len(plan.shards.shard_bounds) - 1)],
        ]
    return [plan.recipe, plan.signature, [_lineage(other) for other in plan.inputs()]]


def _key(recipe: Any, stage: Cache) -> str:
    try:
        return fingerprint(recipe)
    except FingerprintError as error:
        warnings.warn(f"{stage} is written anew in every run: {error}", stacklevel=1)
        return uuid.uuid4().hex


def _batch_rows(plan: Plan) -> int:
    return min(max(_BATCH_BYTES // plan.layout.row_bytes, 1), _BATCH_ROWS)


def _stored(folder: Folder, part: _Part) -> list[Shard] | None:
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


def _write(plan: Plan, folder: Folder, stage: Cache, part: _Part) -> None:
    with folder.claim(part.name):
        if _stored(folder, part) is not None:
            return
        listed = []
        # A function's results may change type along the way, and a file has one schema.
        for number, (schema, batches) in enumerate(
            itertools.groupby(_batches(plan, part, stage), lambda b: b.schema)
        ):
            name = f"{part.name}-{number}.arrow"
            with folder.creating(name) as draft:
                with pa.ipc.new_stream(str(draft), schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                system, path = locate(str(draft))
                footer = Arrow().footer(system.info(path))  # type: ignore[arg-type]
                listed.append(
                    {"name": name, "size": draft.stat().st_size, "footer": footer._asdict()}
                )
        folder.write(f"{part.name}.json", json.dumps(listed).encode())


def _batches(plan: Plan, part: _Part, stage: Cache) -> Iterator[pa.RecordBatch]:
    with contextlib.closing(Scan()) as scan:
        for start in range(part.start, part.stop, _batch_rows(plan)):
            rows = plan.read(span(start, min(start + _batch_rows(plan), part.stop)), scan.store())()
            yield rows.to_batch(stage).append_column(
                _INDEX, pa.array(rows.index - part.first_source_row)
            )


class _CacheShards(FileShards):
    """Cached rows keep the `index` that they had upstream."""

    def __init__(self, shards: Sequence[Shard], upstream: Layout) -> None:
        super().__init__(shards, Arrow(), None, {})
        schema = pa.schema(field for field in self.layout.schema or () if field.name != _INDEX)
        self.layout = self.layout.but(
            schema=schema, source_rows=upstream.source_rows, pad_id=upstream.pad_id
        )
        self.signature = [digest(self.group_bounds.astype("<i8").tobytes())]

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
        with contextlib.closing(
            super().decode(group, None if names is None else {*names, _INDEX}, stop)
        ) as pieces:
            for piece in pieces:
                yield {**piece, _INDEX: pa.array(columns.to_numpy(piece[_INDEX]) + first)}

    def as_declared(self, rows: Rows) -> Rows:
        fields = dict(super().as_declared(rows).columns)
        return Rows(fields, columns.to_numpy(fields.pop(_INDEX)).astype(np.int64), rows.identity)


class _Cached(Sourced):
    def __init__(self, shards: Shards, origin: Plan, context: Context) -> None:
        super().__init__(shards, context)
        self._origin = origin

    def dropped(self) -> int:
        return self._origin.dropped()
