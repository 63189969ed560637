"""The parts of a `Cache`: what they are named, writing them, and finding those that are stored.

A part is some Arrow streams and a list of them, which is written last and holds their checksums.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.planning.order import Mark, first_values
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.planning.scan import Scan
from pipeline.planning.source_plan import SourcePlan, rowwise_chain
from pipeline.storage.fingerprint import FingerprintError, digest, fingerprint
from pipeline.storage.folder import Folder
from pipeline.storage.seals import checksum, seal_json, unseal_json
from pipeline.storage.systems import locate
from pipeline.util.integers import span
from stages.cache.objects import to_stored
from stages.files.file_set import Shard
from stages.files.footers import Footer
from stages.files.read_arrow import Arrow

FORMAT = 3
INDEX = "__index__"
_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20
_PART_BATCHES = 256


class Part(NamedTuple):
    """A run of the upstream's rows that is stored as a whole."""

    name: str
    start: int
    stop: int
    first_source_row: int  # indices are stored from here on, so that other shards may come and go


class Parts:
    """A part for each source shard if every stage is row-wise, else parts of one size."""

    def __init__(self, plan: Plan, stage: Any, root: Folder) -> None:
        self._plan, self._stage, self._root = plan, stage, root
        self.folder, self._former = root / f"v{FORMAT}", root / "v1"
        self.second = root / "v2"
        self._former_name: Callable[[int], str]
        source, *steps = rowwise_chain(plan)
        self.all = (
            self._by_shard(source, steps) if isinstance(source, SourcePlan) else self._by_size()
        )

    def stored(self, part: Part) -> list[Shard] | None:
        """A part's shards, if all of them are there."""
        for folder in (self.folder, self.second):
            listed = unseal_json(folder.read(f"{part.name}.json"), part.name)
            if shards := self._shards(part, listed, folder):
                return shards
        return None

    def adopt_former(self, numbers: list[int]) -> dict[int, list[Shard]]:
        """Those of these parts that version 1 stored. They are listed anew, and not moved."""
        names = self._former.names() if numbers and self._stage.version is None else ()
        found = {}
        for number in numbers if names else ():
            part, name = self.all[number], f"{self._former_name(number)}.json"
            listed = self._former_list(name, part) if name in names else None
            if (shards := self._shards(part, listed, self.folder)) and not self._is_faulty(shards):
                found[number] = shards
                with contextlib.suppress(OSError):  # it may be read-only
                    self.folder.write(f"{part.name}.json", seal_json(listed, part.name))
        return found

    def write(self, part: Part) -> None:
        """Store a part, unless another process has."""
        with self.folder.claim(part.name):
            if self.stored(part) is not None:
                return
            listed = []
            for number, (_, batches) in enumerate(
                itertools.groupby(self._batches(part), _FileKey())
            ):
                name = f"{part.name}-{number}.arrow"
                with self.folder.creating(name) as draft:
                    first = next(batches)
                    with pa.ipc.new_stream(str(draft), first.schema) as writer:
                        for batch in itertools.chain([first], batches):
                            writer.write_batch(batch)
                    listed.append(_entry(name, draft))
            self.folder.write(f"{part.name}.json", seal_json(listed, part.name))

    def _by_shard(self, source: SourcePlan, steps: list[Plan]) -> list[Part]:
        shards, bounds = source.shards, source.shards.shard_bounds
        for step in steps:
            bounds = step.before(bounds) if self._plan.size else bounds * 0  # type: ignore[assignment]
        key = self._key([step.content_key for step in steps] + [shards.content_key])
        edges = enumerate(itertools.pairwise(bounds.tolist()))
        filled = [(shard, start, stop) for shard, (start, stop) in edges if start < stop]

        def former(number: int) -> str:
            shard, start, stop = filled[number]
            return digest([key, shards.former_identity(shard), stop - start])

        self._former_name = former
        return [
            Part(digest([key, shards.identity(n), b - a]), a, b, int(shards.first_rows[n]))
            for n, a, b in filled
        ]

    def _by_size(self) -> list[Part]:
        plan, size = self._plan, _PART_BATCHES * _batch_rows(self._plan)
        key, former = self._key([_lineage(plan, former=False), size]), list[str]()

        def former_name(number: int) -> str:
            former[:] = former or [self._key(_lineage(plan, former=True))]
            return digest([former[0], number * size])

        self._former_name = former_name
        starts = range(0, plan.size, size)
        return [Part(digest([key, at]), at, min(at + size, plan.size), 0) for at in starts]

    def _key(self, content: Any) -> str:
        try:
            version = self._stage.version
            return fingerprint(content if version is None else [content, version])
        except FingerprintError as error:
            warnings.warn(f"{self._stage} is written anew in every run: {error}", stacklevel=1)
            return uuid.uuid4().hex

    def _shards(self, part: Part, listed: Any, folder: Folder) -> list[Shard] | None:
        shards = []
        for entry in listed or ():
            file = (folder if "checksums" in entry else self._former).file(entry["name"])
            if file is None or file.size != entry["size"]:
                return None
            constants = {
                INDEX: part.first_source_row,
                "part": (folder, part.name),
                "checksums": entry.get("checksums"),
            }
            shards.append(Shard(file, Footer(**entry["footer"]), constants))
        return shards or None

    def _former_list(self, name: str, part: Part) -> Any:
        """A list of version 1. It has no checksum, so it is checked against what is known."""
        try:
            listed = json.loads(self._former.read(name) or "")
            rows = sum(sum(Footer(**entry["footer"]).groups) for entry in listed)
            plain = all(entry.keys() == {"name", "size", "footer"} for entry in listed)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        return listed if plain and rows == part.stop - part.start else None

    def _is_faulty(self, shards: list[Shard]) -> bool:
        """Whether version 1 stored tokens here that a stage no longer makes."""
        mapped = (plan for plan in self._plan.ancestry() if isinstance(plan, Mapped))
        checks = [plan.is_faulty for plan in mapped if plan.is_faulty]
        for file, footer, _ in shards if checks else ():
            for group in range(len(footer.groups)):
                for batch in Arrow().batches(file, footer, group, None, _BATCH_ROWS):
                    if any(check(batch) for check in checks):
                        return True
        return False

    def _batches(self, part: Part) -> Iterator[pa.RecordBatch]:
        step = _batch_rows(self._plan)
        with contextlib.closing(Scan()) as scan:
            for start in range(part.start, part.stop, step):
                rows = self._plan.read(span(start, min(start + step, part.stop)), scan.fetcher())()
                fields = {
                    name: rows.converted(name, to_stored, self._stage) for name in rows.columns
                }
                yield pa.record_batch({**fields, INDEX: rows.index - part.first_source_row})


class _FileKey:
    """Equal for the batches that go into one file.

    A function's results may change type along the way, and a file has one schema. A batch with
    dictionaries cannot be read without those before it, so then a file has few.
    """

    def __init__(self) -> None:
        self._batches = 0

    def __call__(self, batch: pa.RecordBatch) -> tuple[pa.Schema, int]:
        self._batches += "dictionary<" in str(batch.schema)
        return batch.schema, self._batches // 8


def byte_ranges(footer: Footer, size: int) -> list[tuple[int, int]]:
    """The parts of a shard that have a checksum each: its schema, then each row group."""
    return list(itertools.pairwise([0, *footer.offsets[: len(footer.groups)], size]))


def _entry(name: str, draft: Path) -> dict[str, Any]:
    system, path = locate(str(draft))
    file: Any = system.info(path)
    footer = Arrow().footer(file)
    sums = [checksum(system.read(file, *each)) for each in byte_ranges(footer, file.size)]
    return {"name": name, "size": file.size, "footer": footer._asdict(), "checksums": sums}


def _lineage(plan: Plan, former: bool) -> list[Any]:
    """All that decides a plan's rows. Version 1 also held a hash of each census."""
    if isinstance(plan, SourcePlan):
        identity = plan.shards.former_identity if former else plan.shards.identity
        shards = range(len(plan.shards.shard_bounds) - 1)
        return [plan.shards.content_key, [identity(shard) for shard in shards]]
    options = [each for each in (plan.order_key or {}).values() if not isinstance(each, Mark)]
    inputs = [_lineage(other, former) for other in plan.inputs()]
    return [plan.content_key, first_values(plan) if former else json.dumps(options), inputs]


def _batch_rows(plan: Plan) -> int:
    return min(max(_BATCH_BYTES // plan.layout.row_bytes, 1), _BATCH_ROWS)
