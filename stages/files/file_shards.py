"""The shards of a source that reads files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Alignment
from pipeline.stage.source import BlockSource, SourceShards, is_built_in
from pipeline.writing import records
from stages.files.file_set import Files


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

    def are_slight(self, names: Collection[str]) -> bool:
        return self._is_built_in and self.files.are_slight(names)

    def notes(self) -> Mapping[str, int | str]:
        skipped = {"skipped": ", ".join(self.files.skipped)} if self.files.skipped else {}
        files = len(self.files.describe()["contents"])
        return {"files": files, "row groups": len(self.group_bounds) - 1, **skipped}
