"""The base of every source that reads files. A reader supplies a `Format`, and gets the rest."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from pipeline.core import Source
from pipeline.planning.context import Context
from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Alignment, Shards
from pipeline.stage.source import BlockSource, Piece, SourceShards, is_built_in
from pipeline.storage.listing import Found
from pipeline.storage.retry import redact
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from pipeline.util.warning import SkipWarning, warn
from pipeline.writing import records
from stages.files.file_set import Files, FileSet, Shard
from stages.files.footers import Format, with_few_columns
from stages.files.foreign import BadFileError
from stages.files.schemas import partitions

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, repr=False)
class FileSource(Source):
    """Finds files of one format, leaves bad ones out, and reads the others as one table.

    It looks for its files once, for all the pipelines that are made from it.
    """

    paths: PathLike | Sequence[PathLike]
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )
    on_bad_file: Literal["error", "skip"] = "error"
    columns: Sequence[str] | None = dataclasses.field(default=None, kw_only=False)

    thread_safe = True

    def __post_init__(self) -> None:
        paths = tuple(map(os.fspath, self._patterns()))
        self._settle("paths", paths[0] if len(paths) == 1 else paths)
        self._settle("storage_options", copy.copy(self.storage_options))
        self._require_choice("on_bad_file", ("error", "skip"))
        self._require_names("columns")
        if not paths or self.columns == ():
            raise ValueError(
                f"{type(self).__name__} needs at least one {'column' if paths else 'path'}."
            )

    def sizes(self) -> Sequence[int]:
        return self._listing.sizes()

    def read(self, block: int, columns: Sequence[str] | None) -> Iterable[Piece]:
        return self._listing.read(block, columns)

    def version(self, block: int) -> str | None:
        return self._listing.version(block)

    def take(self, rows: Ints) -> Piece:
        return self._listing.take(rows)

    def lengths(self, block: int, column: str) -> Any:
        return self._listing.lengths(block, column)

    def describe(self) -> Mapping[str, Any]:
        return self._listing.describe()

    def _format(self) -> Format:
        raise NotImplementedError

    def _table(self, found: list[Found], shards: list[Shard], types: Mapping[str, Any]) -> Files:
        """The good files as one table. `types` are those of the partition keys."""
        return FileSet(shards, self._format(), self.columns, types)

    def _find(self, kind: Format) -> list[Found]:
        return kind.find(self._patterns(), self.storage_options or {})

    def _agreed(self, found: list[Found], team: Team) -> list[Found]:
        """The files that all ranks are to read, given those that this one has found."""
        return found

    def _patterns(self) -> Sequence[Any]:
        return (self.paths,) if isinstance(self.paths, (str, os.PathLike)) else self.paths

    def _show(self, value: Any) -> str:
        if value is self.paths and isinstance(value, tuple):
            return f"[{self._show(value[0])}, and {len(value) - 1} more]"
        return super()._show(redact(value) if isinstance(value, str) else value)

    def _open(self, context: Context) -> Shards:
        team = context.team
        if team.size > 1:
            self._examine(team)
        with team.together():
            shards = FileShards(self, self._listing)
        mark = (shards.order_key or {})["files"].value() if team.size > 1 else None
        views = team.share((mark, shards.size, self._listing.skipped))
        for rank, (theirs, size, skipped) in enumerate(views):
            if theirs != views[0][0]:
                raise ValueError(
                    f"The ranks see different files in {self}: rank 0 finds {views[0][1]} rows and "
                    f"skips {views[0][2]}, while rank {rank} finds {size} and skips {skipped}."
                )
        return shards

    def _examine(self, team: Team) -> tuple[list[Found], Sequence[Any]]:
        """The files, and each one's footer or what is wrong with it."""
        kind, patterns = self._format(), self._patterns()
        with team.together():
            found = self._find(kind)
        found = self._agreed(found, team)
        files = [each.file for each in found]
        label = [redact(each) if "://" in each else os.path.abspath(each) for each in patterns]
        results = kind.examine(files, label, team)
        return found, results if self.columns else with_few_columns(files, results, kind)

    @lazy
    def _listing(self) -> Files:
        kind, good, skipped = self._format(), [], []
        for found, result in zip(*self._examine(Team()), strict=True):
            if not isinstance(result, BadFileError):
                good.append((found, result))
                if not found.file.size and kind.may_have_no_bytes:
                    why = "It has no rows, unless its download or its write has failed"
                    warn(SkipWarning, f"{found.file.name} is empty. {why}.")
            elif self.on_bad_file == "skip":
                warn(SkipWarning, f"{result}. It is skipped.")
                skipped.append(found.file.name)
            else:
                skip = "" if result.is_foreign else " To go on without it, pass on_bad_file='skip'."
                raise BadFileError(f"{result}.{skip}")
        if not good:
            raise BadFileError(f"None of the {len(skipped)} files of {self} can be read.")
        good = [pair for pair in good if kind.typed_when_empty or sum(pair[1].groups)] or good[:1]
        places = [found for found, _ in good]
        values, types = partitions(places, self.columns or (), kind.all_partition_keys)
        pairs = zip(good, values, strict=True)
        files = self._table(
            places, [Shard(f.file, footer, keys) for (f, footer), keys in pairs], types
        )
        files.skipped = skipped
        return files


class FileShards(SourceShards):
    """Files are known by their own content, so what is stored outlives a change to their set."""

    def __init__(self, source: BlockSource, files: Files) -> None:
        super().__init__(source)
        self.files, self._is_built_in = files, is_built_in(source)
        self.content_key = None if self._is_built_in else source
        self.layout = self.layout.but(widest_row_bytes=files.widest_row_bytes())

    def identity(self, shard: int) -> Any:
        """A user's subclass of a reader may read the same files in another way."""
        return self.files.identity(shard) if self._is_built_in else super().identity(shard)

    def earlier_identities(self, shard: int) -> Iterator[Any]:
        return self.files.earlier_identities(shard) if self._is_built_in else iter(())

    def column_names(self) -> Collection[str] | None:
        known = getattr(self.files, "names", None) if self._is_built_in else None
        return known or super().column_names()

    def alignment(self) -> Alignment:
        files = [shard.file for shard in getattr(self.files, "shards", ())]
        record = records.read(files[-1]) if files else None
        sources = record.sources if record else []
        if sources and not records.are_in_order(files):
            sources = [f"{self.size} rows in another order"]
        return Alignment.of(self.size, [(self.order_key or {})["files"].value()], sources)

    def is_quick_to_measure(self, fact: Fact) -> bool:
        from_paths = fact.columns and fact.columns <= self.files.constant_names
        return bool(from_paths and not fact.python) or super().is_quick_to_measure(fact)

    def notes(self) -> Mapping[str, int | str]:
        skipped = {"skipped": ", ".join(self.files.skipped)} if self.files.skipped else {}
        files = len(self.files.describe()["contents"])
        return {"files": files, "row groups": len(self.group_bounds) - 1, **skipped}
