"""Keeping a pipeline's rows as Arrow shards."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.census.source_plan import SourcePlan
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins, SourceRow, Tally
from pipeline.planning.plan import Plan, ancestry
from pipeline.scanning.shards import Shards
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from pipeline.storage.folder import Folder
from pipeline.storage.retry import redact
from pipeline.util import jobs
from pipeline.util.integers import Ints
from stages.cache.parts import Parts
from stages.cache.reading import CacheShards


@dataclasses.dataclass(frozen=True, repr=False)
class Cache(Stage):
    """Computes its upstream once, keeps the rows in a folder or at a URL, and reads them back.

    Shards are named by the data and the code that made them, so a change to either makes new ones.
    Where every stage upstream is row-wise, a new or changed file costs only its own rows. A file or
    an environment variable that a function reads counts too. Change `version` for anything else,
    such as a database. A source that cannot tell its own changes needs a `version`.
    """

    directory: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )
    version: str | int | None = None

    def __post_init__(self) -> None:
        self._settle("directory", os.fspath(self.directory))
        self._settle("storage_options", copy.copy(self.storage_options))

    def _show(self, value: Any) -> str:
        return super()._show(redact(value) if isinstance(value, str) else value)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Store(),)

    def _traits(self, upstream: Traits) -> Traits:
        self._require_rows(upstream)
        upstream.require_counted_files(self)
        reasons = (
            (upstream.shuffled, "it would keep one order for all epochs"),
            (upstream.split, "it would keep one rank's rows for all ranks"),
            (next(iter(upstream.random), None), "it would keep one epoch's results for all"),
            (next(iter(upstream.reshuffled), None), "it would keep one epoch's rows for all"),
            (upstream.endless, "it cannot keep an endless stream"),
            (next(iter(upstream.named), None), "its rows would lose their sources' names"),
        )
        for stage, why in reasons:
            if stage:
                self._refuse(stage, why, "before")
        waits = upstream.waits or "Cache is written first. Leave Cache out to start at once."
        kept = {name: getattr(upstream, name) for name in ("packed", "labelled", "multiplied")}
        return Traits(waits=waits).but(**kept)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        rows = self._good_rows(upstream, context)
        return _Cached(context.once("shards", lambda: self._open(rows, context)), rows, context)

    def _open(self, upstream: Plan, context: Context) -> Shards:
        root, team = Folder.at(self.directory, self.storage_options), context.team
        read = context.watched() if self._runs_python(upstream, context) else ()
        with context.activity.waited_for():
            _ = upstream.size
        with team.together():
            parts = Parts(upstream, self, root, read)
            found = list(jobs.mapped(parts.stored, parts.all, jobs.REQUESTS * root.remote))
            for number, shards in parts.adopted([n for n, s in enumerate(found) if not s]):
                found[number] = shards
        lacking = team.share([number for number, shards in enumerate(found) if shards is None])
        nobody = sorted(set.intersection(*map(set, lacking)))
        mine = team.divide(nobody, [parts.all[n].stop - parts.all[n].start for n in nobody])
        # First this rank's share. Then, unless the folder is shared, what the others made.
        for numbers in (mine, lacking[team.rank]):
            with team.together():
                self._build(parts, [n for n in numbers if not found[n]], found, upstream, context)
        context.activity.close()
        every = [shard for shards in found for shard in shards or ()]
        if not every:
            return Shards([], upstream.layout)
        return CacheShards(every, upstream.layout)

    def _build(
        self, parts: Parts, numbers: list[int], found: list[Any], upstream: Plan, context: Context
    ) -> None:
        """Write those of some parts that are not stored, and note the shards of all of them."""
        for number in numbers:
            found[number] = parts.stored(parts.all[number])
        missing = [number for number in numbers if found[number] is None]
        if not missing:
            return
        self._require_version(upstream)
        python = self._runs_python(upstream, context)
        context.about_to_read(python)
        rows = [parts.all[number].stop - parts.all[number].start for number in missing]
        wanted = [parts.all[number] for number in missing]
        written = jobs.mapped(parts.write, wanted, jobs.cores() - 1, python)
        for number, _ in zip(
            missing, jobs.with_progress(written, rows, f"Writing {self}"), strict=True
        ):
            found[number] = parts.stored(parts.all[number])
            if found[number] is None:
                name = parts.all[number].name
                raise FileNotFoundError(f"{parts.folder}/{name} was deleted as it was written.")

    def _runs_python(self, upstream: Plan, context: Context) -> bool:
        traits = self._upstream_traits(context)
        return bool(traits.python or traits.sequential or upstream.layout.python)

    def _require_version(self, upstream: Plan) -> None:
        """Raise if nothing would tell a later run that the source has other rows."""
        for shards in (plan.shards for plan in ancestry(upstream) if self.version is None):
            filled: Any = np.flatnonzero(np.diff(shards.shard_bounds)) if shards else []
            if len(filled) and shards.identity(int(filled[0])) is None:
                raise ValueError(
                    f"{self} could not notice new data, since its source cannot tell its own "
                    "changes. Give Cache a version=, and change that whenever the rows change."
                )


class _Cached(SourcePlan):
    def __init__(self, shards: Shards, origin: Plan, context: Context) -> None:
        super().__init__(shards, context)
        self._origin = origin

    def dropped(self) -> int:
        return self._origin.dropped()

    def trace(self, positions: Ints) -> Origins:
        return self._origin.trace(positions)

    def holding(self, row: SourceRow, stop: int) -> Ints:
        return self._origin.holding(row, stop)

    def _tally_of_parts(self, stop: int) -> Tally | None:
        return self._origin.tally(stop)
