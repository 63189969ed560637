"""A DataLoader that knows about epochs, resuming and devices."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from pipeline.core import Pipeline
from pipeline.data.rows import Item
from pipeline.data.update import each_batch
from pipeline.epoch import history, resume, steer
from pipeline.epoch.journal import Change
from pipeline.epoch.resume import Position
from pipeline.epoch.reweighting import with_changes_journalled
from pipeline.epoch.schedule import Meta, Schedule
from pipeline.epoch.state import journal_of, parse, unwrapped
from pipeline.epoch.trace import trace
from pipeline.planning.origins import SourceRow
from pipeline.runtime.stream import stream_with_ends
from pipeline.torch.devices import can_pin, on_device
from pipeline.torch.tensors import to_tensors
from pipeline.torch.unbridged import NotForPrepare
from pipeline.torch.workers import Workers, collated_by
from pipeline.util import distributed
from pipeline.util.integers import ENDLESS
from pipeline.util.jobs import Progress

_NEED_WORKERS = ("collate_fn", "worker_init_fn", "timeout")
_RECIPES_JOB = {
    "batch_size": (None, "add Batch(size)"),
    "batch_sampler": (None, "add Batch(size)"),
    "drop_last": (False, "use Batch(size, remainder='drop')"),
    "shuffle": (False, "add Shuffle()"),
    "sampler": (None, "add Shuffle() and SplitByNode()"),
    "in_order": (True, "leave it out, since resuming relies on the order"),
}


class Loader(NotForPrepare):
    """Iterates a pipeline with tensors, and moves to the next epoch after each whole pass.

    This process reads the data. Workers, if there are any, run the recipe's Python functions and
    collate. Other options are DataLoader's. `device` moves each batch there, and `progress` shows a
    bar on rank 0. With `allow_changes`, a state loads although the batch size, a final `Take`, or
    the weights, phases or sources of a named `Mix` have changed, and under `GlobalBatch` the length
    of the packs. `vouch` lets a state load after an edit to a function that decides the order: the
    error that refuses the state gives its value.

    After a loop that broke off, the next one begins the next epoch. An endless recipe, or a mix
    with a number for `until`, goes on instead. A pass of one batch is a peek, and changes nothing.

    >>> from stages import Batch, Collate, FromIterable
    >>> recipe = FromIterable(lambda: ({"x": x} for x in range(5))) | Batch(2) | Collate()
    >>> loader = Loader(recipe)
    >>> next(iter(loader))
    {'x': tensor([0, 1])}
    >>> resumed = Loader(recipe)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed), resumed.epoch
    ([{'x': tensor([2, 3])}, {'x': tensor([4])}], 1)
    """

    batch_sampler = SimpleNamespace(batch_size=1)  # Lightning asks, for DeepSpeed's log

    def __init__(
        self,
        pipeline: Pipeline,
        num_workers: int = 0,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        progress: bool = False,
        allow_changes: bool = False,
        vouch: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"Loader takes a pipeline that has a source, not {pipeline!r:.80}.")
        pipeline._require_split()
        for name, (harmless, instead) in _RECIPES_JOB.items():
            if options.pop(name, None) not in (None, harmless):
                raise ValueError(f"Loader takes no {name}: {instead}.")
        self.pipeline, self.num_workers, self.progress = pipeline, num_workers, progress
        self.device = None if device is None else torch.device(device)
        self.pin_memory, self._options = pin_memory, options
        self.allow_changes, self._epoch = allow_changes, pipeline._epoch
        self._vouch = vouch
        self._resume_point = Position(-1)
        self._is_unfinished = False  # whether the latest pass is beyond a peek, and has not ended
        self._is_running = False  # whether a loop is still at that pass
        self._reached: int | None = None  # the latest iterator's step
        self._latest: object = None
        self._moved: object = None  # the iterator that has to go on from `_resume_point`
        self._last_marks = Item()  # the latest batch's attributes, on the CPU; frameworks lose them
        self._without_filler = False  # a bridge sets this if its framework cannot skip filler rows
        self._workers = Workers(
            pipeline._stages, num_workers, {**options, "pin_memory": pin_memory}
        )
        self._is_taken_over = False  # whether a bridge trains on a copy of this loader
        self._tallies = history.Tallies()
        self._waiting = self._passing = 0.0  # seconds of this pass

    @property
    def waited(self) -> float:
        """The share of this pass, or else of the last, that the loop spent waiting for data."""
        return self._waiting / self._passing if self._passing else 0.0

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epoch

    @property
    def step(self) -> int:
        """The next step of this epoch, counted from its start."""
        position = self._position()
        return position.earlier_steps + position.step

    @property
    def meta(self) -> Meta:
        """What the next pass would yield from the start of its epoch."""
        return self._schedule(self._upcoming()._replace(legs=())).meta

    @property
    def sampler(self) -> Loader:
        """The loader itself, for loops that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A resume point within that epoch stays."""
        epoch = self.pipeline.at_epoch(epoch)._epoch
        if epoch != self._epoch:
            self._note_stop()
            self._epoch, self._reached, self._latest = epoch, None, None
        self._is_unfinished = False

    def seek(self, step: int) -> None:
        """Go to any step of this epoch, without reading those before it. A running loop follows."""
        running = self._latest
        self._go_to(self._start().at(step), "Cannot seek to")
        self._moved = running

    def steer(
        self,
        *,
        weights: Mapping[str, float] | None = None,
        block: Any = None,
        settings: Mapping[str, Any] | None = None,
        after: int = 0,
    ) -> None:
        """Change the run from the next step on. Every rank calls it between the same two steps.

        The recipe needs a `GlobalBatch`. The state holds the change, and an error changes nothing.

        Args:
            weights: The shares of the named mix, until the next call or phase.
            block: The `index` of source rows that are to come no more, or a dict of those by the
                source's name. The rows that any rank names count.
            settings: New values for the `steerable` fields of your own stages.
            after: Lets so many steps go by first.
        """
        self._require_updates("steer")
        if self._is_taken_over:
            raise ValueError("A bridge runs a loader of its own. Steer that one, as it gives it.")
        position = self._position() if self._is_running or self._is_unfinished else self._start()
        given = {"weights": weights, "block": block, "settings": settings, "after": after}
        now = position.epoch, position.earlier_steps + position.step
        asked = steer.agreed(self._schedule(position), self._team(), now, **given)
        if not (asked.weights or asked.blocked or asked.settings):
            return
        epoch, step = self._later(position, asked.after)
        change = Change.of(epoch, step, asked.weights, asked.blocked, asked.settings)
        pipeline = self.pipeline._steered(journal := self.pipeline._journal.with_change(change))
        steer.require_rows_left(self._schedule(position), journal)
        course = position.course if epoch == position.epoch else (epoch,)
        self._check_steered(pipeline._schedule(*course))
        self.pipeline = pipeline

    def seen(self) -> dict[str | None, dict[str, Any]]:
        """What each source has given so far, over all ranks and epochs. Every rank calls it.

        That is the source `rows` that were begun, the `tokens` in packs, and the `passes` that
        those rows come to. Without a named mix the one source is called None.
        """
        self._require_updates("seen")
        position = self._position()
        epochs = [self._past(epoch) for epoch in range(position.epoch + 1)]
        return self._tallies.seen(epochs, self._team())

    def trace(self, step: int, epoch: int | None = None) -> pa.Table:
        """`Pipeline.trace` for a step of this run, by default in this epoch."""
        position = self._start() if epoch in (None, self._epoch) else Position(epoch or 0)
        position = position.at(step)
        return trace(self._schedule(position), position)

    def find(self, index: int, source: str | None = None, epoch: int | None = None) -> list[int]:
        """The steps so far that had a source row on any rank, by default in this epoch."""
        self._require_updates("find")
        schedule, steps = self._past(self._epoch if epoch is None else epoch)
        if source not in (names := schedule.sources):
            raise ValueError(f"find: there is no source {source!r}. They are {list(names)}.")
        with schedule.context.activity.waited_for():
            return history.steps_with(schedule, steps, SourceRow(source, int(index)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as JSON values that all ranks agree on."""
        return self._state_at(self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begin the next pass at a saved place, which may be from another world size."""
        state = unwrapped(state)
        pipeline = self.pipeline._as_saved_in(state)
        if self.allow_changes:
            state = with_changes_journalled(state, pipeline._schedule(parse(state).epoch))
            pipeline = pipeline._steered(journal_of(state))
        position = resume.load(state, pipeline._schedule, self.allow_changes, self._vouch)
        self._use(pipeline)
        self._go_to(position, "The state is at")

    def __len__(self) -> int:
        start = self._upcoming()
        return start.earlier_steps + Pipeline._length(self._schedule(start))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Item]:
        # A generator, so that iter() alone does nothing: trainers call it before they set up.
        self.pipeline._require_split()
        self._leave_broken_pass()
        self._is_running = True
        try:
            start: Position | None = self._start()
            while start is not None:
                start = yield from self._iterate(start)
        finally:
            self._is_running = False

    def _upcoming(self) -> Position:
        """Where the pass that is running began, or else where the next will."""
        if self._is_running or not self._is_unfinished:
            return self._start()
        return self._after_break()

    def _after_break(self) -> Position:
        return resume.after_break(self._position(), self.pipeline._traits_so_far())

    def _leave_broken_pass(self) -> None:
        if self._is_unfinished:
            following = self._after_break()
            if following.epoch != self._epoch:
                self._note_stop()
            self._begin_at(following)

    def _iterate(self, start: Position) -> Generator[Item, None, Position | None]:
        """The batches up to the epoch's end, or to a `seek` or `steer`. Returns where to go on."""
        pipeline, schedule, ends = self.pipeline, self._schedule(start), None
        self._latest = this = object()
        self._reached, self._waiting, self._passing = start.step, 0.0, 0.0
        began = asked = time.perf_counter()
        with self._batches(start) as batches, self._bar(start) as bar:
            for step, ((marks, ends), batch) in enumerate(batches, start.step + 1):
                now = time.perf_counter()
                # Trainers pull exactly len() batches, so nothing after the last yield would run.
                if self._latest is this:
                    self._reached = step
                    self._is_unfinished = step > self._start().step + 1
                    self._waiting, self._passing = self._waiting + now - asked, now - began
                    if ends:
                        self._finish(start._replace(step=step))
                self._last_marks = marks
                if not bar.disable:
                    bar.set_postfix_str(f"waited {self.waited:.0%}", refresh=False)
                    bar.update()
                yield batch
                if self._moved is this and self._epoch == start.epoch:
                    return self._start()
                if self.pipeline is not pipeline and self._latest is this and not ends:
                    schedule.context.activity.windows = {}  # the next plans go on with them
                    return self._position()
                if (
                    self._latest not in (this, None)
                    and self._options.get("persistent_workers")
                    and not ends
                ):
                    raise RuntimeError("A later iterator has taken over the persistent workers.")
                asked = time.perf_counter()
        if ends is None and self._latest is this:
            self._finish(start)
        return None

    def _require_updates(self, method: str) -> None:
        if not self.pipeline._traits_so_far().updating:
            raise ValueError(
                f"{method} needs a recipe with GlobalBatch, whose steps are the same on any ranks. "
                "Use that in place of Batch."
            )

    def _team(self) -> distributed.Team:
        """The ranks that the recipe is split among."""
        split = self.pipeline._shape().split
        if split is None or self.pipeline._topology().world_size == 1:
            return distributed.Team()
        return distributed.Team.of(distributed.named_group(split.group))

    def _later(self, position: Position, steps: int) -> tuple[int, int]:
        """The epoch, and the step in it, that come so many steps after a place."""
        step = position.step + steps
        while steps and 0 < (length := self._schedule(position).steps_before(step + 1)) <= step:
            position, step = Position(position.epoch + 1), step - length
        return position.epoch, position.earlier_steps + step

    def _check_steered(self, schedule: Schedule) -> None:
        """Raise if the loop that runs this loader cannot follow a steered schedule."""

    def _note_stop(self) -> None:
        """`seen` has to know where an epoch was left that did not come to its end."""
        if self._is_unfinished and self.pipeline._traits_so_far().updating:
            self.pipeline = self.pipeline._steered(
                self.pipeline._journal.with_stop(self._epoch, self.step)
            )

    def _past(self, epoch: int) -> tuple[Schedule, int]:
        """An epoch's schedule, and the steps of it that this run has taken."""
        position = self._position()
        if position.legs and epoch == position.epoch:
            raise ValueError(
                f"The run resumed with another recipe in step {position.earlier_steps}, so this "
                "one cannot tell what came before."
            )
        if epoch >= position.epoch:
            return self._schedule(position), position.step * (epoch == position.epoch)
        schedule, stops = self.pipeline._schedule(epoch), dict(self.pipeline._journal.stops)
        return schedule, stops[epoch] if epoch in stops else schedule.steps % ENDLESS

    def _follow_tokenizers(self) -> None:
        """Plan anew if a trainer has changed a tokenizer since the recipe was first used."""
        self._use(self.pipeline._renewed_recipe({}))

    def _use(self, pipeline: Pipeline) -> None:
        if pipeline._memory is not self.pipeline._memory:
            options = {**self._options, "pin_memory": self.pin_memory}
            self._workers = Workers(pipeline._stages, self.num_workers, options)
        self.pipeline, self._tallies = pipeline, history.Tallies()

    def _state_at(self, position: Position) -> dict[str, Any]:
        for census in self._schedule(position).censuses:
            census.save()  # a resume after an edit compares the facts that this run has used
        return resume.save(position, self.pipeline._schedule)

    def _go_to(self, position: Position, what: str) -> None:
        schedule = self._schedule(position)
        with schedule.context.activity.waited_for(resuming=True):
            steps = position.earlier_steps + schedule.steps_before(position.step)
        if (step := position.earlier_steps + position.step) > steps and schedule.even:
            raise ValueError(f"{what} step {step} of an epoch of {steps}.")
        self._begin_at(position)

    def _begin_at(self, position: Position) -> None:
        self._resume_point, self._epoch = position, position.epoch
        self._reached = self._latest = None
        self._is_unfinished = False

    def _position(self) -> Position:
        if self._reached is None:
            return self._saved_start()
        return self._start()._replace(step=self._reached)

    def _start(self) -> Position:
        """Where a pass begins. The settings of an epoch that has ended do not reach the next."""
        start = self._saved_start()
        return start._replace(ended=(), settings=()) if start.ended and start.settings else start

    def _saved_start(self) -> Position:
        resumed = self._resume_point.epoch == self._epoch
        return self._resume_point if resumed else Position(self._epoch)

    def _schedule(self, position: Position) -> Schedule:
        return self.pipeline._schedule(*position.course)

    def _finish(self, end: Position) -> None:
        self._resume_point = resume.following(end, self.pipeline._schedule)
        self._epoch, self._reached = end.epoch + 1, None
        self._is_unfinished = False

    @contextlib.contextmanager
    def _batches(self, start: Position) -> Iterator[Iterator[Any]]:
        schedule = self._schedule(start)
        # Threads do all else as well as workers would, without sending rows and batches about.
        has_work = schedule.traits.python or schedule.layout.python
        if self.num_workers and schedule.traits.sequential and self._options.get("worker_init_fn"):
            batches = self._workers.batches_read_by_each(self.pipeline, start, self._without_filler)
        elif self.num_workers and (has_work or any(map(self._options.get, _NEED_WORKERS))):
            batches = self._workers.batches(self.pipeline, start, self._without_filler)
        else:
            batches = self._made_here(schedule, start.step)
        with contextlib.closing(batches):
            yield on_device(batches, self.device)

    def _made_here(self, schedule: Schedule, step: int) -> Generator[tuple[Any, bool], None, None]:
        finish = self._options.get("collate_fn")
        pin = self.pin_memory and can_pin()

        def finished(item: Item) -> Any:
            batch = collated_by(finish, to_tensors(item)) if finish else to_tensors(item)
            return pin_memory(batch) if pin else batch  # type: ignore[no-untyped-call]

        items = stream_with_ends(schedule, step, without_filler=self._without_filler)
        with contextlib.closing(items):
            for item, ends in items:
                yield each_batch(finished, item), ends

    def _bar(self, start: Position) -> Progress:
        shown = self.progress and not (distributed.detect().rank or self.pipeline._topology().rank)
        steps = self._schedule(start).steps if shown else ENDLESS
        return Progress(
            desc=f"Epoch {start.epoch}",
            initial=start.earlier_steps + start.step,
            total=None if steps == ENDLESS else start.earlier_steps + steps,
            disable=not shown,
        )
