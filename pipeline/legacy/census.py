"""A census of version 1, which has one Arrow file for each shard, with a digest of its values."""

from __future__ import annotations

import contextlib
import threading

import pyarrow as pa

from pipeline.legacy import tokens
from pipeline.legacy.keys import Version1
from pipeline.planning.plan import Fact
from pipeline.scanning.shards import Shards
from pipeline.storage.arrays import digest_of
from pipeline.storage.fingerprint import digest
from pipeline.storage.folder import census_folder
from pipeline.util.integers import span


class FirstCensus:
    """What version 1 stored of one fact. `key` is that census's name."""

    def __init__(self, key: str, source: Shards, fact: Fact) -> None:
        self._folder, self._source = census_folder() / "census-v1" / key, source
        self._names = self._folder.names()
        self._ending = [] if fact.python else tokens.setups_with_eos(fact.content_key)[:1]

    def facts(self, shard: int) -> pa.Array | None:
        """A shard's facts, if they are there and sound."""
        name = self._names and f"{digest(Version1().of_shard(self._source, shard, False))}.arrow"
        if not name or name not in self._names:
            return None
        rows = span(*self._source.shard_bounds[shard : shard + 2].tolist())
        try:
            batch = pa.ipc.open_file(self._folder.read(str(name)) or b"").get_batch(0)
            batch.validate(full=True)
            facts, mark = batch.column(0), batch.schema.metadata[b"digest"].decode()
            if len(facts) != len(rows) or digest_of(facts) != mark:
                return None
        except (pa.ArrowException, OSError, LookupError, TypeError, ValueError):
            return None
        for setup in self._ending:
            texts = self._source.pieces(rows, setup.inputs[-1:], threading.Event())
            with contextlib.closing(texts):
                if any(tokens.would_end_twice(setup, piece) for piece in texts):
                    return None
        return facts
