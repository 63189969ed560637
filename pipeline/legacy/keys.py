"""The names under which versions 1 and 2 stored a census or a `Cache`."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from pipeline.keys import Keys
from pipeline.legacy.state import hashed_options
from pipeline.planning.order import fields_mark
from pipeline.planning.plan import Plan
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest, fingerprint
from pipeline.util.integers import offsets


class Version1(Keys):
    """Knew a file by its address and times, and named a part by a hash of each census before it."""

    def __init__(self) -> None:
        self._lists: dict[Plan, Any] = {}

    def _identity(self, shards: Any, shard: int) -> Any:
        reader = _reader(shards)
        if reader not in ("ReadParquet", "ReadArrow", "CachedFiles"):
            return shards.identity(shard)
        files = shards.files
        file, _, constants = files.shards[shard]
        if reader == "CachedFiles":
            return file_identity(file)
        widened = files.widened(files.shards[shard])  # which version 1 did not tell apart
        return [file_identity(file), dict(constants), list(files.names), *widened]

    def _options(self, plan: Plan) -> Any:
        return hashed_options(plan, self._lists)

    def _sized(self, lineage: list[Any], rows: int, version: Any) -> str:
        return self._hashed(lineage, version)


class Version2(Keys):
    """Knew `ReadTokens` and `ReadFiles` by their options, as it did a user's source."""

    def _content(self, shards: Any) -> Any:
        if not self.differs_for(shards):
            return shards.content_key
        source, files = copy.copy(shards.source), shards.files
        if _reader(shards) == "ReadTokens":  # two attributes that it had worked out were hashed too
            blocks = offsets([len(shard.footer.groups) for shard in files.shards])
            dtype = files.schema.field(0).type.value_type.to_pandas_dtype()(0).dtype
            vars(source).update(_dtype=dtype, _first_blocks=blocks)
        return source

    def _identity(self, shards: Any, shard: int) -> Any:
        if not self.differs_for(shards):
            return shards.identity(shard)
        newer = ("columns", "dtype", "length")
        fields = [pair for pair in fields_mark(shards.source).value() if pair[0] not in newer]
        size = int(shards.shard_bounds[shard + 1] - shards.shard_bounds[shard])
        if _reader(shards) == "ReadTokens":
            tokens = shards.files.shards[shard].file
            if not (tokens.beside and tokens.beside.path.endswith(".idx")):  # it was not readable
                return shards.identity(shard)
            name, files = tokens.name, [tokens.beside, dataclasses.replace(tokens, beside=None)]
        else:
            name, files = shard, [found.file for found in shards.files.in_shard(shard)]
        version = digest([file.content_mark for file in files]) if size else ""
        return [fingerprint([type(shards.source), fields]), name, size, version]

    def differs_for(self, shards: Any) -> bool:
        """Whether version 2 had other names for a source's shards than today's."""
        return _reader(shards) in ("ReadTokens", "ReadFiles") and shards.source.columns is None


def file_identity(file: File) -> str:
    """What stood for a file in version 1."""
    fields = file.system.address(file.path), file.size, file.etag or file.version, file.stamp
    return digest("\0".join(map(str, fields)).encode(errors="replace"))


def _reader(shards: Any) -> str | None:
    """The class of a source that reads files."""
    return type(shards.source).__name__ if hasattr(shards, "files") else None
