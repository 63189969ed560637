"""The fewest and the most items that any rank has, from which the number of steps follows.

On hundreds of ranks it takes seconds to size each one by a census. So then the two numbers are kept
in the cache folder, under a name that stands for all that decides them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.census.facts import CensusPlan
from pipeline.keys import KEYS
from pipeline.planning import order
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan, ancestry
from pipeline.storage.fingerprint import digest
from pipeline.storage.folder import census_folder
from pipeline.storage.seals import seal_json, unseal_json
from pipeline.util.memo import lazy
from pipeline.util.sizes import SIZES

FORMAT = 1


class Lengths:
    """`chain` plans for any rank. `is_whole` says that it plans a whole epoch, and no remainder."""

    def __init__(
        self,
        stages: Sequence[Any],
        context: Context,
        chain: Callable[[int], list[Plan]],
        is_whole: bool = False,
    ) -> None:
        self._stages, self._context = stages, context
        self._chain, self._is_whole = chain, is_whole

    def steps(self) -> int:
        """The number of steps that all ranks take. Others are counted only if that may matter."""
        own = self._chain(self._context.rank)[-1]
        if own.layout.remainder == "drop":
            return self.extremes[0] if own.size else 0
        return own.size if own.size == own.size_bound else self.extremes[1]

    @lazy
    def extremes(self) -> tuple[int, int]:
        """The fewest and the most items."""
        folder, name = census_folder() / f"lengths-v{FORMAT}", self._name()
        if name and (stored := unseal_json(folder.read(name), name)):
            return stored[0], stored[1]
        sizes = [self._chain(rank)[-1].size for rank in range(self._context.world_size)]
        if name := name and self._name():  # by now the functions may have read further files
            with contextlib.suppress(OSError):
                folder.write(name, seal_json([min(sizes), max(sizes)], name))
        return min(sizes), max(sizes)

    def _name(self) -> str | None:
        """None if the numbers are not worth keeping, or if something could change them unseen."""
        context = self._context
        is_alone = context.team.size == 1 and context.may_read  # a team has to count in step
        if not (self._is_whole and is_alone and context.world_size >= SIZES.stored_length_ranks):
            return None
        plans = self._chain(context.rank)
        every = list(ancestry(plans[-1]))
        sources = [plan.shards for plan in every if plan.shards is not None]
        code = [plan.marks[order.CODE].value() for plan in every if isinstance(plan, CensusPlan)]
        if not code:  # without a census, ranks are quick to size
            return None
        has_unhashed_code = any(None in each.keys for each in code)
        has_unseen_rows = any(s.layout.lazy_files or s.identity(0) is None for s in sources)
        if has_unhashed_code or has_unseen_rows:
            return None
        ordering = order.describe(order.ordering(self._stages, plans))
        files = [
            [KEYS.of_shard(s, n, True) for n in range(len(s.shard_bounds) - 1)] for s in sources
        ]
        widths = [plan.layout.width for plan in every]
        return digest([ordering, files, widths, context.epoch, context.world_size])
