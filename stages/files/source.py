"""What the sources that read files have in common: finding the files, and their options."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.core import Source
from pipeline.planning.context import Context
from pipeline.planning.order import files_mark
from pipeline.planning.plan import Fact
from pipeline.planning.shards import Shards
from pipeline.stage.source import Piece, SourceShards
from pipeline.storage.listing import Found, find_files
from pipeline.storage.retry import redact
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from stages.files.file_set import FileSet, Shard
from stages.files.footers import Footer, Format, read_footers, with_few_columns
from stages.files.paths import PathSource
from stages.files.schemas import partitions


class FileSetSource(Source):
    """A source whose blocks are the row groups of some files."""

    thread_safe = True
    _listing: FileSet

    def sizes(self) -> Sequence[int]:
        return [rows for shard in self._listing.shards for rows in shard.footer.groups]

    def read(self, block: int, columns: Sequence[str] | None) -> Iterable[Piece]:
        return self._listing.read(block, columns)

    def version(self, block: int) -> str | None:
        return self._listing.version(self._listing.locate(block)[0])

    def take(self, rows: Ints) -> Piece:
        return self._listing.take(rows)

    def describe(self) -> Mapping[str, Any]:
        files = self._listing
        return {
            "schema": files.schema,
            "row_bytes": files.row_bytes(files.names),
            "files": [(shard.file.name, len(shard.footer.groups)) for shard in files.shards],
            "contents": [(shard.file.name, shard.footer.digest) for shard in files.shards],
            "whole_blocks": files.whole_blocks,
            "remote": any(shard.file.system.remote for shard in files.shards),
            "take": all(map(files.can_take, files.shards)),
        }

    def _open(self, context: Context) -> Shards:
        return FileShards(self)


class FileShards(SourceShards):
    """Files are known by their own content, so a census outlives a change to the set of them."""

    def __init__(self, source: FileSetSource) -> None:
        super().__init__(source)
        self._files, self.content_key = source._listing, None
        self.layout = self.layout.but(widest_row_bytes=self._files.row_bytes(None))

    def identity(self, shard: int) -> Any:
        return self._files.version(self._files.shards[shard])

    def former_identity(self, shard: int) -> Any:
        return self._files.former_identity(self._files.shards[shard])

    def is_quick_to_measure(self, fact: Fact) -> bool:
        return bool(fact.columns and fact.columns <= self._files.constant_names and not fact.python)

    def notes(self) -> Mapping[str, int | str]:
        skipped = {"skipped": ", ".join(self._files.skipped)} if self._files.skipped else {}
        return {"files": len(self._names), "row groups": len(self.group_bounds) - 1, **skipped}


@dataclasses.dataclass(frozen=True, repr=False)
class FileSource(FileSetSource, PathSource):
    """A source that finds files of one format, and reads them as one table."""

    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_names("columns")
        if self.columns == ():
            raise ValueError(f"{type(self).__name__} needs at least one column.")

    def _format(self) -> Format:
        raise NotImplementedError

    def _open(self, context: Context) -> Shards:
        team = context.team
        if team.size > 1:
            with team.together():
                found = self._find()
            read_footers([each.file for each in found], self._format(), self._label(), team)
        with team.together():
            shards = super()._open(context)
        digests = [shard.footer.digest for shard in self._listing.shards]
        views = team.share((files_mark(digests, digests).now(), shards.size, self._listing.skipped))
        for rank, (mark, size, skipped) in enumerate(views):
            if mark != views[0][0]:
                raise ValueError(
                    f"The ranks see different files in {self}: rank 0 finds {views[0][1]} rows and "
                    f"skips {views[0][2]}, while rank {rank} finds {size} and skips {skipped}."
                )
        return shards

    def _label(self) -> list[str]:
        return [redact(p) if "://" in p else os.path.abspath(p) for p in self._patterns()]

    def _find(self) -> list[Found]:
        kind = self._format()
        return kind.among(find_files(self._patterns(), self.storage_options or {}, kind.ignored))

    @lazy
    def _listing(self) -> FileSet:
        found, kind = self._find(), self._format()
        results = read_footers([each.file for each in found], kind, self._label(), Team())
        if self.columns is None:
            results = with_few_columns([each.file for each in found], results, kind)
        good: list[tuple[Found, Any]] = [(found[at], results[at]) for at in self._sift(results)]
        pairs = zip(found, results, strict=True)
        skipped = [each.file.name for each, result in pairs if not isinstance(result, Footer)]
        # Writers often do not know the types when there are no rows.
        good = [pair for pair in good if sum(pair[1].groups)] or good[:1]
        values, types = partitions([each for each, _ in good], self.columns or ())
        shards = [
            Shard(each.file, footer, keys)
            for (each, footer), keys in zip(good, values, strict=True)
        ]
        return FileSet(shards, kind, self.columns, types, skipped)
