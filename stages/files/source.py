"""The base of every source that reads files. A reader supplies a `Format`, and gets the rest."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pipeline.census.source_plan import SourcePlan
from pipeline.core import Source
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.scanning.shards import Shards
from pipeline.stage.source import Piece
from pipeline.stage.traits import Traits
from pipeline.storage.files import File
from pipeline.storage.listing import Found
from pipeline.storage.retry import redact
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints
from pipeline.util.memo import lazy
from pipeline.util.warning import SkipWarning, warn
from stages.files.file_set import Files, FileSet, Shard
from stages.files.file_shards import FileShards
from stages.files.footer_store import FooterStore
from stages.files.footers import Format, read_some_footers, with_few_columns
from stages.files.foreign import BadFileError
from stages.files.lazy import LazyListing, LazyShards
from stages.files.schemas import partitions
from stages.files.whole_files import WholeFiles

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

    @property
    def _is_lazy(self) -> bool:
        return False

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Source(is_lazy=self._is_lazy),)

    def _traits(self, upstream: Traits) -> Traits:
        return super()._traits(upstream).but(lazy=self if self._is_lazy else None)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return plan_of(context.once("shards", lambda: self._open(context)), context)

    def _open(self, context: Context) -> Shards:
        team = context.team
        if team.size > 1:
            found = self._found(team)
            if not self._is_lazy:
                self._footers(found, team)
        with team.together():
            listing: Any = self._listing
            shards = (LazyShards if self._is_lazy else FileShards)(self, listing)
        mark = (shards.order_key or {})["files"].value() if team.size > 1 else None
        views = team.share((mark, shards.layout.source_rows, listing.skipped))
        for rank, (theirs, size, skipped) in enumerate(views):
            if theirs != views[0][0]:
                raise ValueError(
                    f"The ranks see different files in {self}: rank 0 finds {views[0][1]} rows and "
                    f"skips {views[0][2]}, while rank {rank} finds {size} and skips {skipped}."
                )
        return shards

    def _found(self, team: Team) -> list[Found]:
        with team.together():
            found = self._find(self._format())
        return self._agreed(found, team)

    def _store(self, kind: Format) -> FooterStore:
        patterns = self._patterns()
        label = [redact(each) if "://" in each else os.path.abspath(each) for each in patterns]
        return FooterStore(kind, label)

    def _footers(self, found: list[Found], team: Team) -> Sequence[Any]:
        """Each file's footer, or what is wrong with it."""
        kind, files = self._format(), [each.file for each in found]
        results = kind.examine(files, self._store(kind), team)
        return results if self.columns else with_few_columns(files, results, kind)

    def _is_good(self, file: File, result: Any, kind: Format) -> bool:
        """Whether a file has a footer. Raises if it has none, unless it is to be skipped."""
        if not isinstance(result, BadFileError):
            if not file.size and kind.may_have_no_bytes:
                why = "It has no rows, unless its download or its write has failed"
                warn(SkipWarning, f"{file.name} is empty. {why}.")
            return True
        if self.on_bad_file != "skip":
            skip = "" if result.is_foreign else " To go on without it, pass on_bad_file='skip'."
            raise BadFileError(f"{result}.{skip}")
        warn(SkipWarning, f"{result}. It is skipped.")
        return False

    @lazy
    def _listing(self) -> Files:
        found = self._found(Team())
        return self._counted_lazily(found) if self._is_lazy else self._counted(found)

    def _counted(self, found: list[Found]) -> Files:
        kind, good, skipped = self._format(), [], []
        for each, result in zip(found, self._footers(found, Team()), strict=True):
            if self._is_good(each.file, result, kind):
                good.append((each, result))
            else:
                skipped.append(each.file.name)
        if not good:
            raise BadFileError(f"None of the {len(skipped)} files of {self} can be read.")
        good = [pair for pair in good if kind.typed_when_empty or sum(pair[1].groups)] or good[:1]
        places = [each for each, _ in good]
        values, types = partitions(places, self.columns or (), kind.all_partition_keys)
        pairs = zip(good, values, strict=True)
        shards = [Shard(each.file, footer, keys) for (each, footer), keys in pairs]
        files = self._table(places, shards, types)
        files.skipped = skipped
        return files

    def _counted_lazily(self, found: list[Found]) -> Files:
        kind = self._format()
        values, types = partitions(found, self.columns or (), kind.all_partition_keys)
        uncounted = [(each.file, keys) for each, keys in zip(found, values, strict=True)]
        count = functools.partial(self._shards_of, uncounted, kind, self._store(kind))
        files = LazyListing(found, count, functools.partial(self._table, [], types=types))
        if not files.counted:
            raise BadFileError(f"None of the {len(found)} files of {self} has a row.")
        return files

    def _shards_of(
        self, uncounted: Sequence[Any], kind: Format, store: FooterStore, numbers: Sequence[int]
    ) -> list[Shard | None]:
        chosen = [uncounted[number] for number in numbers]
        footers = read_some_footers([file for file, _ in chosen], kind, store)
        shards: list[Shard | None] = []
        for (file, keys), footer in zip(chosen, footers, strict=True):
            has_rows = self._is_good(file, footer, kind) and sum(footer.groups)
            shards.append(Shard(file, footer, keys) if has_rows else None)
        return shards


@dataclasses.dataclass(frozen=True, repr=False)
class LazyOrNot(FileSource):
    """A reader that takes `lazy`."""

    _: dataclasses.KW_ONLY
    lazy: bool = False

    @property
    def _is_lazy(self) -> bool:
        return bool(self.lazy)


def plan_of(shards: Shards, context: Context) -> Plan:
    """The plan of a reader's rows."""
    if isinstance(shards, LazyShards):
        return WholeFiles(shards, context)
    return SourcePlan(shards, context)
