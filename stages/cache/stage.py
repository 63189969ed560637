"""Keeping a pipeline's rows as Arrow shards."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.shards import Shards, SourcePlan
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.storage.folder import Folder
from pipeline.storage.retry import redact
from pipeline.util import jobs
from stages.cache.parts import (
    FORMAT,
    CacheShards,
    Part,
    parts_of,
    stored_shards,
    write_part,
)
from stages.files.source import Shard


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
        shards = context.once("shards", lambda: self._open(upstream, context))
        return _Cached(shards, upstream, context)

    def _open(self, upstream: Plan, context: Context) -> Shards:
        folder, team = Folder.at(self.directory, self.storage_options) / f"v{FORMAT}", context.team
        with team.together():
            parts = parts_of(upstream, self)
            look_up = functools.partial(stored_shards, folder)
            found = jobs.concurrently(look_up, parts, folder.remote)
        lacking = team.share([number for number, shards in enumerate(found) if shards is None])
        nobody = sorted(set.intersection(*map(set, lacking)))
        mine = team.divide(nobody, [parts[number].stop - parts[number].start for number in nobody])
        # First this rank's share. Then, unless the folder is shared, what the others made.
        for numbers in (mine, lacking[team.rank]):
            with team.together():
                for number in numbers:
                    found[number] = found[number] or stored_shards(folder, parts[number])
                missing = [parts[number] for number in numbers if found[number] is None]
                self._build(upstream, folder, missing, context)
        shards: list[Shard] = []
        for part, known in zip(parts, found, strict=True):
            shards += known or stored_shards(folder, part) or ()
        return CacheShards(shards, upstream.layout) if shards else Shards([], upstream.layout)

    def _build(self, upstream: Plan, folder: Folder, parts: list[Part], context: Context) -> None:
        if parts:
            context.about_to_read()
            write = functools.partial(write_part, upstream, folder, self)
            rows = [part.stop - part.start for part in parts]
            python = bool(Traits.of(context.upstream).python)
            jobs.run(write, parts, lambda *_: None, rows, f"Writing {self}", python)


class _Cached(SourcePlan):
    def __init__(self, shards: Shards, origin: Plan, context: Context) -> None:
        super().__init__(shards, context)
        self._origin = origin

    def dropped(self) -> int:
        return self._origin.dropped()
