"""The parts of a `Cache`: writing them, and finding those that are stored.

A part is some Arrow streams and a list of them, which is written last and holds their checksums.
The list also has hashes of the files and variables that functions read as they made the rows.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.keys import KEYS, Keys, Part
from pipeline.legacy.cache import EarlierParts, Entries
from pipeline.planning.plan import Plan
from pipeline.scanning.scan import Scan
from pipeline.storage import reads
from pipeline.storage.fingerprint import FingerprintError, digest
from pipeline.storage.folder import Folder
from pipeline.storage.reads import Hashes, Reads
from pipeline.storage.seals import checksum, seal_json, unseal_json
from pipeline.storage.systems import locate
from pipeline.util import jobs
from pipeline.util.integers import span
from pipeline.util.sizes import SIZES
from pipeline.util.warning import CostWarning, warn
from stages.cache.objects import to_stored
from stages.files.file_set import Shard
from stages.files.footer_store import Footer
from stages.files.read_arrow import Arrow

FORMAT = 3
INDEX = "__index__"
_FOLDER = f"v{FORMAT}"
_BATCH_BYTES = 8 * 2**20


def batch_rows(row_bytes: int) -> int:
    """How many source rows of this size make a row group."""
    return min(max(_BATCH_BYTES // row_bytes, 1), SIZES.cache_block_rows)


class Parts:
    """The parts that a plan's rows are stored in, below the folder `root`."""

    def __init__(self, plan: Plan, stage: Any, root: Folder, read: Sequence[Reads]) -> None:
        """`read` has what the functions upstream read as they run."""
        self._read = read
        self._plan, self._stage, self._root, self.folder = plan, stage, root, root / _FOLDER
        self._batch_rows = batch_rows(plan.layout.row_bytes)
        try:
            self.all = self._named(KEYS)
        except FingerprintError as error:
            warn(CostWarning, f"{stage} is written anew in every run: {error}")
            self.all = self._named(_Unique())

    def stored(self, part: Part) -> list[Shard] | None:
        """A part's shards, if all of them are there and what they were made from is unchanged."""
        entries = self._listed(part)
        return None if reads.changed(_reads_in(entries)) else self._shards(part, entries)

    def _listed(self, part: Part) -> Entries:
        return unseal_json(self.folder.read(f"{part.name}.json"), part.name) or []

    def adopted(self, numbers: list[int]) -> Iterator[tuple[int, list[Shard]]]:
        """Those of these parts that an earlier version stored. They are listed anew, not moved."""
        earlier = EarlierParts(self._root, self._plan, self._named, self._batches_in)
        for number in numbers:
            part = self.all[number]
            entries = None if _reads_in(self._listed(part)) else earlier.entries(number)
            if shards := self._shards(part, entries):
                with contextlib.suppress(OSError):  # it may be read-only
                    self.folder.write(f"{part.name}.json", seal_json(entries, part.name))
                yield number, shards

    def write(self, part: Part) -> None:
        """Store a part, unless another process has."""
        with self.folder.claim(part.name):
            if self.stored(part) is not None:
                return
            # Another job may still be reading the files that were made from other contents.
            before = _reads_in(self._listed(part))
            suffix = f"-{digest(list(map(reads.hash_of, before)))[:8]}" if before else ""
            listed = []
            for number, (_, batches) in enumerate(
                itertools.groupby(self._batches(part), _FileKey())
            ):
                name = f"{part.name}{suffix}-{number}.arrow"
                with self.folder.creating(name) as draft:
                    first = next(batches)
                    with pa.ipc.new_stream(str(draft), first.schema) as writer:
                        for batch in itertools.chain([first], batches):
                            writer.write_batch(batch)
                    listed.append(_entry(name, draft))
            if hashes := reads.merged(each.hashes for each in self._read):
                listed[0]["reads"] = hashes
            self.folder.write(f"{part.name}.json", seal_json(listed, part.name))

    def _named(self, keys: Keys) -> list[Part]:
        return keys.of_parts(
            self._plan, self._stage.version, SIZES.cache_part_blocks * self._batch_rows
        )

    def _shards(self, part: Part, entries: Entries | None) -> list[Shard] | None:
        shards = []
        for entry in entries or ():
            file = (self._root / entry.get("folder", _FOLDER)).file(entry["name"])
            if file is None or file.size != entry["size"]:
                return None
            lists = filter(None, [f"{_FOLDER}/{part.name}.json", entry.get("origin")])
            constants = {
                INDEX: part.first_index,
                "discard": functools.partial(_delete, self._root, list(lists)),
                "checksums": entry.get("checksums"),
            }
            shards.append(Shard(file, Footer(**entry["footer"]), constants))
        return shards or None

    def _batches_in(self, entries: Entries) -> Iterator[pa.RecordBatch]:
        for file, footer, _ in self._shards(self.all[0], entries) or ():
            for group in range(len(footer.groups)):
                yield from Arrow().batches(file, footer, group, None, SIZES.cache_block_rows)

    def _batches(self, part: Part) -> Iterator[pa.RecordBatch]:
        with contextlib.closing(Scan()) as scan:
            for start in range(part.start, part.stop, self._batch_rows):
                jobs.stop_if_unwanted()
                positions = span(start, min(start + self._batch_rows, part.stop))
                rows = self._plan.read(positions, scan.fetcher())()
                fields = {
                    name: rows.converted(name, to_stored, self._stage) for name in rows.columns
                }
                yield pa.record_batch({**fields, INDEX: rows.index - part.first_index})


class _Unique(Keys):
    """Gives names that no other run has."""

    def _hashed(self, content: Any, version: Any) -> str:
        return uuid.uuid4().hex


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


def _reads_in(entries: Entries) -> Hashes:
    return entries[0].get("reads", {}) if entries else {}


def _entry(name: str, draft: Path) -> dict[str, Any]:
    system, path = locate(str(draft))
    file: Any = system.info(path)
    footer = Arrow().footer(file)
    sums = [checksum(system.read(file, *each)) for each in byte_ranges(footer, file.size)]
    return {"name": name, "size": file.size, "footer": footer._asdict(), "checksums": sums}


def _delete(folder: Folder, names: list[str]) -> None:
    for name in names:
        folder.delete(name)
