"""What decides a row: the one place that names what is stored, by a census, `Cache` or `write`.

A row is decided by the source shard that it comes from, and by the stages that it passes. A source
gives its `Shards.content_key` and each shard's `identity`. A stage gives its `Plan.content_key`,
its `order_key`, and whether it `reads_index`. Here those are put together.

Users' stored data is found by these names, so a change needs a subclass of `Keys` in `legacy/`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.planning.order import Mark, Setting, fields_of, value_of
from pipeline.planning.plan import Fact, Plan, rowwise_chain
from pipeline.scanning.shards import Shards
from pipeline.storage.fingerprint import digest, fingerprint, fingerprint_if_possible


class Part(NamedTuple):
    """A run of a plan's rows that is stored as a whole."""

    name: str
    start: int
    stop: int
    first_index: int  # each row's `index` is stored less this, so that other shards may come and go


class Keys:
    """Its methods raise `FingerprintError` where a stage holds something that cannot be hashed."""

    def of_fact(self, fact: Fact) -> str:
        """The name of a fact's census, which holds a file for each shard."""
        return fingerprint(fact.content_key)

    def of_shard(self, shards: Shards, shard: int, reads_index: bool) -> Any:
        """JSON values that stand for a shard's rows; None if the source cannot tell their changes.

        A shard's `index` values move when an earlier shard does, so they count only if read.
        """
        return self._placed(self._identity(shards, shard), shards, shard, reads_index)

    def of_shard_so_far(self, shards: Shards, shard: int, reads_index: bool) -> Iterator[Any]:
        """`of_shard`, and then what that may have been before later shards brought new columns."""
        yield self.of_shard(shards, shard, reads_index)
        for identity in shards.earlier_identities(shard):
            yield self._placed(identity, shards, shard, reads_index)

    def _placed(self, identity: Any, shards: Shards, shard: int, reads_index: bool) -> Any:
        if identity is None or not reads_index:
            return identity
        return [identity, "from index", int(shards.first_indices[shard])]

    def of_parts(self, plan: Plan, version: Any, rows: int) -> list[Part]:
        """A plan's rows in parts: one for each shard if all stages are row-wise, else of `rows`."""
        source, *steps = rowwise_chain(plan)
        if source.shards is None:
            key = self._sized(self.lineage(plan), rows, version)
            starts = range(0, plan.size, rows)
            return [Part(digest([key, at]), at, min(at + rows, plan.size), 0) for at in starts]
        shards, bounds = source.shards, source.shards.shard_bounds
        for step in steps:
            bounds = step.outputs_before(bounds) if plan.size else bounds * 0
        content = [*(step.content_key for step in steps), self._content(shards)]
        key = self._hashed(
            content if shards.index_is_position else [content, "stored index"], version
        )
        reads_index, parts = any(step.reads_index for step in steps), []
        lengths = collections.Counter(stop - start for start, stop in itertools.pairwise(bounds))
        for shard, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start < stop:
                identity = self.of_shard(shards, shard, reads_index)
                if identity is None and lengths[stop - start] > 1:  # or they would share a name
                    identity = ["shard", shard]
                name = digest([key, identity, stop - start])
                parts.append(Part(name, start, stop, int(shards.first_indices[shard])))
        return parts

    def of_written(self, fact: Fact, shards: Shards, version: Any) -> str:
        """What decides the rows that `write` makes of a shard, besides that shard's own.

        A `version` stands for all that the functions refer to, which may differ among the ranks as
        a model's device does. Then only the functions' own code counts.
        """
        content = [fact.content_key, self._content(shards)]
        return fingerprint(content if version is None else [outline(content), version])

    def lineage(self, plan: Plan) -> list[Any]:
        """All that decides any plan's rows and their order."""
        if (shards := plan.shards) is None:
            inputs = [self.lineage(other) for other in plan.inputs()]
            return [plan.content_key, self._options(plan), inputs]
        numbers, stored_index = range(len(shards.shard_bounds) - 1), not shards.index_is_position
        return [self._content(shards), [self.of_shard(shards, n, stored_index) for n in numbers]]

    # What differs between format versions.

    def _content(self, shards: Shards) -> Any:
        return shards.content_key

    def _identity(self, shards: Shards, shard: int) -> Any:
        return shards.identity(shard)

    def _options(self, plan: Plan) -> Any:
        """A plan's options about order. What a `Mark` stands for is in the lineage already."""
        return json.dumps([v for v in options_in_keys(plan).values() if not isinstance(v, Mark)])

    def _sized(self, lineage: list[Any], rows: int, version: Any) -> str:
        return self._hashed([lineage, rows], version)

    def _hashed(self, content: Any, version: Any) -> str:
        return fingerprint(content if version is None else [content, version])


def options_in_keys(plan: Plan) -> dict[str, Any]:
    """A plan's options about order, as keys hold them: of its settings, only the window."""
    options = (plan.order_key or {}).items()
    kept = {n: each for n, each in options if n == "window" or not isinstance(each, Setting)}
    return {name: value_of(each) for name, each in kept.items()}


def outline(value: Any) -> Any:
    """Content keys, with only the code of a function, and the type of what cannot be hashed."""
    if type(value) in (list, tuple):
        return list(map(outline, value))
    fields = fields_of(value) if dataclasses.is_dataclass(value) else {}
    if any(map(callable, fields.values())):
        return [type(value).__name__, {name: outline(each) for name, each in fields.items()}]
    return fingerprint_if_possible(_code_of(value) if callable(value) else value) or (
        type(value).__name__
    )


def _code_of(function: Any) -> Any:
    """The code that a call runs: that inside a decorator or a partial, or an object's method."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    if hasattr(function, "__code__"):
        return function.__code__
    method = inspect.unwrap(getattr(function, "forward", function.__call__))  # as a torch module's
    return [type(function).__name__, getattr(method, "__code__", None)]


KEYS = Keys()
