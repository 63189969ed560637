"""The plan of a source, which is where every census of its rows is kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from pipeline.census.agreed import AgreedFacts
from pipeline.census.store import Census, DamagedShardError
from pipeline.census.taking import Wanted, measure_rows, take_census
from pipeline.planning.context import Context
from pipeline.planning.plan import Fact, Plan, SourceFact
from pipeline.scanning.shards import Shards
from pipeline.storage.arrays import digest_of
from pipeline.storage.fingerprint import digest
from pipeline.util.distributed import Team
from pipeline.util.integers import Ints, distinct, find, runs

T = TypeVar("T")


class SourcePlan(Plan):
    """A source's rows in their stored order."""

    shards: Shards

    def __init__(self, shards: Shards, context: Context) -> None:
        super().__init__(shards)
        if shards.layout.lazy_files:  # whose shards each rank numbers as it comes to them
            context = context.but(team=Team())
        self.shards, self._context, self.order_key = shards, context, shards.order_key
        names = context.once("columns", lambda: frozenset(shards.column_names() or ()))
        known = shards.layout.known_columns | names
        self.layout = shards.layout.but(window_parts=context.window_parts, known_columns=known)
        self._asked: dict[Any, Fact] = {}
        self._censuses: dict[Any, Census] = context.once("censuses", dict)
        self._first_asked: dict[Any, Fact] = context.once("facts", dict)

    def at_sources(self, fact: Fact) -> list[SourceFact]:
        self._asked[fact.key] = fact
        self._first_asked.setdefault(fact.key, fact)
        return [SourceFact(self, fact)]

    def census(self, key: Any) -> Census:
        """The census of a fact that has been asked for."""
        if key not in self._censuses:
            fact = self._first_asked[key]
            census = Census(self.shards, fact)
            if self.shards.is_quick_to_measure(fact):
                alone = self._context.but(team=Team())  # an index is quick to go through
                take_census(self.shards, [(census, fact)], dict.fromkeys(census.shards), alone)
            self._censuses.setdefault(key, census)
        return self._censuses[key]

    def is_complete(self, key: Any) -> bool:
        """Whether a fact is known for every row."""
        return not self._is_compared(key) and self.census(key).is_complete()

    def facts(self, key: Any, positions: Ints) -> pa.Array:
        if self._is_compared(key):
            return self._context.once(("agreed", key), lambda: self._agreed(key)).at(positions)
        return self._mending(key, lambda: self.census(key).at(positions))

    def record(self, key: Any, positions: Ints, facts: pa.Array) -> None:
        self.census(key).add(positions, facts)

    def totals(self, key: Any, items: Ints) -> Ints | None:
        census = self.census(key)
        return self._mending(key, lambda: census.totals(items)) if self.is_complete(key) else None

    def take(self, fact: Fact, wanted: Wanted | None = None) -> None:
        """Compute or load a fact for the wanted rows, by default all.

        Other stages that will need their facts about the same rows get them from the same reading.
        """
        self.shards.before_census()
        if self._is_compared(fact.key):
            return
        census = self.census(fact.key)
        others = [
            (self.census(other.key), other)
            for other in self._asked.values()
            if other.key != fact.key and other.part is fact.part and not other.endless
        ]
        others = [pair for pair in others if not pair[0].is_complete()]
        wanted = dict.fromkeys(census.shards) if wanted is None else wanted
        take_census(self.shards, [(census, fact), *others], wanted, self._context)

    def is_slight(self, fact: Fact) -> bool:
        """Whether a fact is about a few small columns, as they are in the files."""
        is_direct = len(fact.content_key) == 1 and fact.part is None
        if not is_direct or not fact.columns or self._is_compared(fact.key):
            return False
        return self._context.once(
            ("slight", fact.key), lambda: self.shards.are_slight(fact.columns or ())
        )

    def learn_groups(self, fact: Fact, positions: Ints) -> None:
        """Measure all of the row groups that some rows are in."""
        bounds = self.shards.group_bounds
        numbers = distinct(find(bounds, positions)[0])
        rows = runs(bounds[numbers], bounds[numbers + 1] - bounds[numbers])
        if len(lacking := self._lacking(fact, rows)):
            self._learn(fact, lacking)

    def sample_digest(self, fact: Fact, positions: Ints) -> str:
        """A hash of the facts of a few rows, which are measured if need be."""
        if len(lacking := self._lacking(fact, positions)):
            self._context.about_to_read(fact.python)
            self._learn(fact, lacking)
            self.census(fact.key).save()
        facts = self.facts(fact.key, positions)
        if facts.null_count == len(facts):  # the type of their nulls depends on what else is known
            return f"{len(facts)} dropped"
        return digest([digest_of(facts), facts.null_count])[:8]

    def digest_before(self, fact: Fact, stop: int) -> str:
        """A hash of the facts of every shard that begins before a row. They are measured first."""
        census = self.census(fact.key)
        shards = [shard for shard in census.shards if self.shards.shard_bounds[shard] < stop]
        self._alone(fact, shards)
        return census.digest(shards)

    def notes(self) -> Mapping[str, int | str]:
        return self.shards.notes()

    def _lacking(self, fact: Fact, positions: Ints) -> Ints:
        return np.compress(self.census(fact.key).unknown(positions), positions)

    def _learn(self, fact: Fact, positions: Ints) -> None:
        self.record(fact.key, positions, measure_rows(self.shards, [fact], positions)[0])

    def _is_compared(self, key: Any) -> bool:
        return key in (self._context.saved_facts or ())

    def _agreed(self, key: Any) -> AgreedFacts:
        code = (self._context.saved_facts or {})[key]
        fact, context = self._first_asked[key], self._context.but(team=Team())
        return AgreedFacts(self.census(key), self.shards, fact, code, context)

    def _alone(self, fact: Fact, shards: list[int]) -> None:
        context = self._context.but(team=Team())
        take_census(self.shards, [(self.census(fact.key), fact)], dict.fromkeys(shards), context)

    def _mending(self, key: Any, look_up: Callable[[], T]) -> T:
        """Look something up. A shard whose stored facts prove to be damaged is measured again."""
        mended = set()
        while True:
            try:
                return look_up()
            except DamagedShardError as damaged:
                if damaged.shard in mended:
                    file = self.census(key).show(damaged.shard)
                    raise OSError(f"{file} is damaged again as soon as it is written.") from None
                mended.add(damaged.shard)
                self._alone(self._first_asked[key], [damaged.shard])
