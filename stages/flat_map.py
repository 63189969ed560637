"""Turning each row into any number of rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.census.counted import CHILDREN, Children, family_sizes
from pipeline.census.facts import CensusPlan
from pipeline.data.rows import Rows
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.plans import Mapped
from pipeline.stage.base import Stage
from pipeline.stage.failures import blame
from pipeline.stage.functions import NamedColumns, require_function, snapshot
from pipeline.stage.traits import Traits


@dataclasses.dataclass(frozen=True, repr=False)
class FlatMap(Stage):
    """Makes a row of each dict that `fn(row)` returns or yields. Each updates a copy of the row.

    >>> from stages import FromIterable
    >>> lines = FromIterable(lambda: [{"text": "a b"}, {"text": ""}, {"text": "c"}])
    >>> words = lines | FlatMap(lambda row: [{"text": word} for word in row["text"].split()])
    >>> [(word["text"], word.index) for word in words], words.meta.dropped
    ([('a', 0), ('b', 0), ('c', 2)], 1)
    """

    fn: Callable[[dict[str, Any]], Iterable[Mapping[str, Any]]]
    remove_columns: Sequence[str] = ()
    _: dataclasses.KW_ONLY
    version: str | int | None = None

    def __post_init__(self) -> None:
        require_function(self, self.fn)
        self._settle("remove_columns", self.remove_columns or ())
        self._require_names("remove_columns")

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Expand(),)

    def _traits(self, upstream: Traits) -> Traits:
        return self._counting(upstream).running(self).but(multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self.remove_columns)
        named = context.once("named", lambda: NamedColumns(self, upstream.layout.known_columns))
        change = functools.partial(self._families, named)
        families = Mapped(self._good_rows(upstream, context), change, content_key=self)
        return Children(
            CensusPlan(families, self, context, family_sizes, None, "children"), context
        )

    def _families(self, named: NamedColumns, rows: Rows) -> Rows:
        """The same rows, each holding the list of those that it turns into."""
        named.require("remove_columns", self.remove_columns, rows.columns)
        families = []
        for at, row in enumerate(rows.to_dicts(self)):
            kept = snapshot({name: v for name, v in row.items() if name not in self.remove_columns})
            family = []
            with blame(self, rows, at):
                made = self.fn(row)
                for child in made if isinstance(made, Iterable) else [made]:
                    if not isinstance(child, Mapping):
                        raise TypeError(f"{self} must return or yield dicts, one for each new row.")
                    family.append(kept | snapshot(child))
            families.append(family)
        return rows.holding({CHILDREN: families})
