"""`evenfeed profile`: where the time goes."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from pipeline.census.source_plan import SourcePlan
from pipeline.cli.target import first_steps, for_a_look, on_rank
from pipeline.core import Pipeline
from pipeline.data.update import batches_of
from pipeline.epoch.display import printable
from pipeline.epoch.elastic import schedule_of
from pipeline.planning.plan import Plan
from pipeline.runtime.requests import is_measuring
from pipeline.runtime.stream import stream
from pipeline.scanning.scan import Scan
from pipeline.scanning.shards import Shards
from pipeline.stage.base import Stage

_OUTPUT = "(making the items)"


def profile(pipeline: Pipeline, options: argparse.Namespace) -> None:
    """Run some steps on one thread, and print each stage's own time."""
    pipeline, began = on_rank(pipeline, 0, options.world_size), time.perf_counter()
    context = pipeline._schedule().context
    for_a_look(pipeline._schedule()).steps_before(1)
    # A rehearsal does the imports and a function's set-up, and takes the facts of these steps.
    rehearsed = options.steps if is_measuring(pipeline._schedule()) else 1
    with contextlib.closing(first_steps(pipeline)) as items:
        collections.deque(itertools.islice(items, rehearsed), maxlen=0)
    print(f"Planning, with any census: {time.perf_counter() - began:.2f} s")
    scan = _TimedScan()
    context = context.but(observe=scan.observe)
    schedule = schedule_of(pipeline._stages, context)
    steps = itertools.islice(stream(for_a_look(schedule), scan=scan), options.steps)
    batches = (batch for item in steps for batch in batches_of(item))
    rows = scan.timed(_OUTPUT, lambda: sum(getattr(each.valid, "size", 1) for each in batches))
    total = sum(scan.seconds.values())
    table = [(printable(name), f"{s:.3f}", f"{s / total:.0%}") for name, s in scan.seconds.items()]
    print(
        tabulate(
            table,
            ["stage", "seconds", "share"],
            disable_numparse=True,
            colalign=["left", "right", "right"],
        )
    )
    print(
        f"{rows:,} rows at {rows / total:,.0f} rows/s, without the threads that overlap the stages."
    )
    print(f"The bottleneck is {printable(max(scan.seconds, key=scan.seconds.__getitem__))}.")


class _TimedScan(Scan):
    """Charges each moment to the innermost stage that is at work."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._sources: dict[Shards, str] = {}
        self._inner = 0.0

    def timed(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        outer, self._inner, began = self._inner, 0.0, time.perf_counter()
        try:
            return call(*arguments)
        finally:
            elapsed = time.perf_counter() - began
            self.seconds[name] += elapsed - self._inner
            self._inner = outer + elapsed

    def observe(self, stage: Stage, plan: Plan) -> None:
        name = str(stage)
        self.seconds[name] += 0
        plan.read = self._staged(name, plan.read)  # type: ignore[method-assign]
        if isinstance(plan, SourcePlan):
            self._sources[plan.shards] = name
        if plan.layout.collate:
            plan.layout = plan.layout.but(collate=self._staged(name, plan.layout.collate))

    def _staged(self, name: str, call: Callable[..., Any]) -> Any:
        """Time a call, and also the function that it returns."""
        return lambda *given: functools.partial(self.timed, name, self.timed(name, call, *given))

    def _read(self, source: Shards, *arguments: Any) -> Any:
        return self.timed(self._sources[source], super()._read, source, *arguments)
