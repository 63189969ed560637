"""What the sources that read files have in common: finding the files, and their options."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pipeline.core import Source
from pipeline.planning.context import Context
from pipeline.planning.order import files_mark
from pipeline.planning.shards import Shards
from pipeline.stage.source import Piece, SourceShards
from pipeline.storage.listing import Found, find_files
from pipeline.storage.retry import redact
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from stages.files.file_set import FileSet, Shard
from stages.files.footers import BadFileError, Footer, Format, read_footers
from stages.files.schemas import partitions

PathLike = str | os.PathLike[str]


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
        digests = [shard.footer.digest for shard in self._files.shards]
        self.order_key = {"files": files_mark([str(name) for name in self._names], digests)}

    def identity(self, shard: int) -> Any:
        return self.source.version(int(self.first_groups[shard]))

    def former_identity(self, shard: int) -> Any:
        return self._files.former_identity(self._files.shards[shard])

    def notes(self) -> Mapping[str, int | str]:
        skipped = {"skipped": ", ".join(self._files.skipped)} if self._files.skipped else {}
        return {"files": len(self._names), "row groups": len(self.group_bounds) - 1, **skipped}


@dataclasses.dataclass(frozen=True, repr=False)
class FileSource(FileSetSource):
    """A source that finds files. It looks for them once, for all the pipelines made from it."""

    paths: PathLike | Sequence[PathLike]
    columns: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )
    on_bad_file: Literal["error", "skip"] = "error"

    def __post_init__(self) -> None:
        given = [self.paths] if isinstance(self.paths, (str, os.PathLike)) else self.paths
        paths = tuple(os.fspath(path) for path in given)
        self._settle("paths", paths[0] if len(paths) == 1 else paths)
        self._settle("storage_options", copy.copy(self.storage_options))
        self._require_names("columns")
        self._require_choice("on_bad_file", ("error", "skip"))
        if not paths or self.columns == ():
            raise ValueError(
                f"{type(self).__name__} needs at least one {'column' if paths else 'path'}."
            )

    def _format(self) -> Format:
        raise NotImplementedError

    def _show(self, value: Any) -> str:
        if value is self.paths and isinstance(value, tuple):
            return f"[{self._show(value[0])}, and {len(value) - 1} more]"
        return super()._show(redact(value) if isinstance(value, str) else value)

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

    def _patterns(self) -> Sequence[Any]:
        return (self.paths,) if isinstance(self.paths, (str, os.PathLike)) else self.paths

    def _label(self) -> list[str]:
        return [redact(p) if "://" in p else os.path.abspath(p) for p in self._patterns()]

    def _find(self) -> list[Found]:
        return find_files(self._patterns(), self.storage_options or {})

    @lazy
    def _listing(self) -> FileSet:
        found, kind = self._find(), self._format()
        results = read_footers([each.file for each in found], kind, self._label(), Team())
        good, skipped = [], []
        for each, result in zip(found, results, strict=True):
            if isinstance(result, Footer):
                good.append((each, result))
            elif self.on_bad_file == "skip":
                warnings.warn(f"{result}. It is skipped.", stacklevel=1)
                skipped.append(each.file.name)
            else:
                skip = "" if result.is_foreign else " To go on without it, pass on_bad_file='skip'."
                raise BadFileError(f"{result}.{skip}")
        if not good:
            raise BadFileError(f"None of the {len(found)} files of {self} can be read.")
        # Writers often do not know the types when there are no rows.
        good = [pair for pair in good if sum(pair[1].groups)] or good[:1]
        values, types = partitions([each for each, _ in good], self.columns or ())
        shards = [
            Shard(each.file, footer, keys)
            for (each, footer), keys in zip(good, values, strict=True)
        ]
        return FileSet(shards, kind, self.columns, types, skipped)
