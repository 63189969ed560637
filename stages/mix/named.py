"""The plan of a `Mix` whose sources have names: it has phases, and goes on after any change."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.rows import SOURCE, Rows
from pipeline.planning.context import Context, WorkNeededError
from pipeline.planning.layout import Batches, Layout
from pipeline.planning.order import Mark
from pipeline.planning.origins import Origins, SourceRow, Tally
from pipeline.planning.passes import Passes
from pipeline.planning.plan import Plan, Work
from pipeline.planning.plans import Steerable, sources_of
from pipeline.planning.steering import Cut
from pipeline.planning.weave import Phase, Weave
from pipeline.util.integers import ENDLESS, Ints, capped, ceil_div, groups, seed_from
from pipeline.util.memo import lazy
from stages.mix.members import Member, Progress
from stages.mix.patterns import Pattern, Quotas, Shares, apportioned, rounded
from stages.mix.weaving import Woven, without_rows

_MEMBER = "member"  # the mark that says whose collator a batch needs


class _Stretch(NamedTuple):
    """What is left of a phase, or a part of that."""

    phase: int
    pattern: Pattern
    start: int  # in rows of the whole run, as `until` counts them
    stop: int


class Named(Woven, Steerable):
    """Rows, or batches. Real ranks all follow one pattern, and virtual ones are staggered."""

    changeable = frozenset(("phases", "sources", "batch sizes", "pack lengths"))

    def __init__(self, mix: Weave, context: Context) -> None:
        self._mix, self._context = mix, context
        self._members = [
            Member(*pair, context) for pair in zip(mix.names, mix.sources, strict=True)
        ]
        super().__init__([member.plan for member in self._members], mix, context)
        self._ranks = self._members[0].ranks
        self._rank = context.rank if self.layout.split else 0
        self._reweighted: Sequence[Cut] = ()
        self._earlier = (
            Progress(*context.legs[-1].mixed) if context.legs else Progress(0, None, 0, ())
        )
        self.endless = mix.phases[-1].until == "never"
        if all(isinstance(phase.until, int) for phase in mix.phases):
            self.size_bound = sum(stretch.pattern.size for stretch in self._laid_out(lambda _: [1]))
        if self._branches[0].layout.batched:
            self.layout = self._of_batches([plan.layout for plan in self._branches])
        phases = [[_as_pairs(mix.by_name(weights)), until] for weights, until in mix.phases]
        self.order_key = {
            "seed": mix.seed,
            "phases": Mark(lambda: phases, _phases_text),
            "sources": mix.names,
            "pack lengths" if context.virtual_ranks else "batch sizes": [
                [member.name, member.batch_size] for member in self._members if member.batch_size
            ],
            **{f"source {member.name}": member.mark() for member in self._members},
            **self.settings,
        }

    @lazy
    def patterns(self) -> Sequence[Pattern]:
        return [stretch.pattern for stretch in self._stretches]

    def steered(self, cuts: Sequence[Cut]) -> tuple[Plan, Sequence[Cut]]:
        """New weights begin a new pattern. Each source leaves out its own rows, so shares hold."""
        if not self._mix.holds_shares:
            return self, cuts
        _ = self._skipped  # which must not depend on what is steered later in the epoch
        mix = copy.copy(self)
        for name in ("patterns", "_stretches", "_starts", "_before"):
            vars(mix).pop(name, None)
        has_phases = self._mix.has_phases  # then the next epoch begins with the first again
        mix._reweighted = [
            cut for cut in cuts if cut.weights is not None and not (cut.is_earlier and has_phases)
        ]
        if blocks := [cut for cut in cuts if cut.blocked]:
            reached = [mix.taken(mix.count(cut.item)) + self._skipped for cut in blocks]
            mix._members = [
                member.steered(
                    [
                        _own(cut, member.name, int(at[n]))
                        for cut, at in zip(blocks, reached, strict=True)
                    ]
                )
                for n, member in enumerate(self._members)
            ]
            mix._branches = mix._conformed([member.plan for member in mix._members])
        return mix, ()

    def sources(self) -> dict[str | None, Layout]:
        return {
            member.name if name is None else f"{member.name}/{name}": layout
            for member in self._members
            for name, layout in sources_of(member.source).items()
        }

    def labelled(self, work: Work, number: int) -> Work:
        return functools.partial(_labelled, work, self._members[number].name, self.layout.batched)

    def traced(self, origins: Origins, number: int) -> Origins:
        return origins._replace(source=_within(self._members[number].name, origins.source))

    def within(self, row: SourceRow, number: int) -> SourceRow | None:
        name = self._members[number].name
        if row.source == name or str(row.source).startswith(f"{name}/"):
            return row._replace(source=str(row.source)[len(name) + 1 :] or None)
        return None

    def _tally_of_parts(self, stop: int) -> Tally | None:
        total = Tally()
        for member, count, skipped in zip(
            self._members, self.taken(stop), self._skipped, strict=True
        ):
            own = None if skipped else member.plan.tally(int(count))
            if own is None:
                return None
            for (name, what), number in own.items():
                total[member.name if name is None else f"{member.name}/{name}", what] = number
        return total

    def first_pass(self, number: int, limit: int) -> int:
        return self._members[number].first_pass(limit)

    def sizes(self, items: Ints) -> Ints:
        """Where every batch comes once, a rank that has had all of a source's gets an empty one."""
        if self.layout.uniform or not self._mix.gives_each_once:
            return super().sizes(items)
        sizes = np.zeros_like(items)
        for number, there, at in self._routes(items):
            if (real := there < self._left[number, self._rank]).any():
                sizes[at[real]] = self.branch(number).sizes(there[real])
        return sizes

    def progress(self, items: int) -> Progress:
        earlier, once = self._earlier, self._mix.gives_each_once
        if not items:
            return earlier._replace(sources=())
        taken = np.repeat(self.taken(self.count(items))[:, None], self._ranks, axis=1)
        for pattern, start in zip(self.patterns, self._starts.tolist(), strict=True):
            rows = min(max(items - start, 0), pattern.size)
            taken += self._on_ranks(pattern, rows) - pattern.taken(rows)[:, None]
        if once and self.layout.batched:
            taken = np.minimum(taken, self._left)
        elif once and items > self._stretches[0].pattern.size:  # the ranks' last rows differ
            extra = self._left - self._left.min(axis=1, keepdims=True)
            before = np.cumsum(extra, axis=0) - extra
            beyond = items - self._stretches[0].pattern.size
            taken = self._left - extra + np.clip(beyond - before, 0, extra)
        sources = tuple(
            (member.name, member.batch_size, counts[0] if len(set(counts)) == 1 else tuple(counts))
            for member, counts in zip(self._members, taken.tolist(), strict=True)
            if any(counts)
        )
        if once:
            done, slots = earlier.done + int(taken.sum()), earlier.slots + int(taken.sum(0).max())
            return Progress(done, None, slots, sources)
        items = self.count(items)
        number = int(np.searchsorted(self._starts, items - 1, side="right")) - 1
        stretch, first = self._stretches[number], self._stretches[0]
        done = min(stretch.start + (items - int(self._starts[number])) * self._ranks, stretch.stop)
        open_ended = not isinstance(self._mix.phases[0].until, int)
        first_end = first.stop if stretch.phase and open_ended else earlier.first_end
        return Progress(max(done, earlier.done), first_end, earlier.slots + items, sources)

    def dropped(self) -> int:
        if self.size == ENDLESS:
            return 0
        taken = zip(self._members, self.taken(self.size).tolist(), strict=True)
        return sum(m.stream.dropped_until(n) for m, n in taken if isinstance(m.stream, Passes))

    def phases(self) -> list[dict[str, Any]]:
        lines = []
        for number, phase in enumerate(self._mix.phases):
            counts = self._counts_in(number)
            shares = (phase.weights or self._sizes) if counts is None else counts
            for at, member in enumerate(self._members):
                if shares[at] or (phase.weights and phase.weights[at]):
                    line = {"phase": number + 1, "source": member.name, "rows": "endless"}
                    line["share"] = f"{shares[at] / (sum(shares) or 1):.1%}"
                    if counts is not None:
                        line |= {"rows": counts[at], "passes": _passes(counts[at], member)}
                    lines.append(line)
        return lines

    def _counts_in(self, phase: int) -> list[int] | None:
        """Each source's items in a phase, over all ranks; None if it never ends."""
        if self._mix.gives_each_once:
            return self._sizes
        patterns = [stretch.pattern for stretch in self._stretches if stretch.phase == phase]
        if patterns[-1].size == ENDLESS:
            return None
        return list(np.sum([self._on_ranks(each, each.size) for each in patterns], (0, 2)).tolist())

    def _on_ranks(self, pattern: Pattern, rows: int) -> np.ndarray:
        """For each source and rank, how many of a pattern's first rows are from that source."""
        if not self._context.virtual_ranks:
            return np.repeat(pattern.taken(rows)[:, None], self._ranks, axis=1)
        each = (pattern.staggered(rank, self._ranks) for rank in range(self._ranks))
        return np.stack([theirs.taken(rows) for theirs in each], axis=1)

    @lazy
    def _stretches(self) -> list[_Stretch]:
        if self._mix.gives_each_once:
            return [_Stretch(0, pattern, 0, 0) for pattern in self._once_each()]
        stretches = list(self._laid_out(self._weights))
        for phase, pattern, _, _ in stretches if not self._context.peer else ():
            weights = self._mix.phases[phase].weights
            counts = pattern.taken(rows := min(pattern.size, 2**50))
            if any(w and not n for w, n in zip(weights or (), counts, strict=False)):
                counts = self._on_ranks(pattern, rows).max(axis=1)
            for number, member in enumerate(self._members):
                if counts[number] and member.is_empty():
                    raise without_rows(self._mix, number, self.layout.split, self._context)
        return list(self._with_new_weights(stretches)) if self._reweighted else stretches

    def _with_new_weights(self, stretches: Sequence[_Stretch]) -> Iterator[_Stretch]:
        """Each phase, cut where it gets new weights. Those hold until the phase ends."""
        first = 0
        for stretch in stretches:
            end = capped(first + stretch.pattern.size)
            inside = {c.item - first: c.weights for c in self._reweighted if first <= c.item < end}
            edges = [*dict.fromkeys([0, *inside]), stretch.pattern.size]
            for start, stop in itertools.pairwise(edges):
                given = inside.get(start) or {}
                weights = [given.get(name, 0) for name in self._mix.names] if given else None
                size = ENDLESS if stop == ENDLESS else stop - start
                pattern = stretch.pattern.going_on(start, size, weights)
                yield stretch._replace(pattern=pattern, start=stretch.start + start * self._ranks)
            first = end

    def _laid_out(self, weights_of: Callable[[Phase], Sequence[float]]) -> Iterator[_Stretch]:
        """What is left of each phase, after what earlier legs have done."""
        done, first_end, slots, _ = self._earlier
        seed, end = self._mix.seed, 0
        for number, phase in enumerate(self._mix.phases):
            pattern: Pattern
            if phase.until in ("first", "all") and first_end is None:
                sizes = (self._left.min if phase.until == "first" else self._left.max)(axis=1)
                counts = apportioned(sizes.tolist(), rounded(weights_of(phase)), phase.until)
                pattern = Quotas(counts, seed)
                end = done + pattern.size * self._ranks
            else:
                length = phase.until if isinstance(phase.until, int) else first_end or 0
                end = ENDLESS if phase.until == "never" else end + length
                size = ENDLESS if end == ENDLESS else ceil_div(max(end - done, 0), self._ranks)
                pattern = Shares(weights_of(phase), size, slots, seed)
                if self._context.virtual_ranks:
                    pattern = pattern.staggered(self._rank, self._ranks)
            yield _Stretch(number, pattern, done, max(end, done))
            done, slots = max(end, done), slots + pattern.size

    def _once_each(self) -> list[Pattern]:
        """The rows that all ranks have, and then this rank's further ones in order."""
        least, most, seed = self._left.min(axis=1), self._left.max(axis=1), self._mix.seed
        if self.layout.batched:
            dropping = [plan.layout.uniform for plan in self._branches]
            return [Quotas(np.where(dropping, least, most).tolist(), seed)]
        extra = np.diag(self._left[:, self._rank] - least).tolist()
        return [Quotas(counts, seed) for counts in (least.tolist(), *filter(any, extra))]

    def _weights(self, phase: Phase) -> Sequence[float]:
        if not any(weights := phase.weights or self._sizes) and phase.until != 0:
            raise without_rows(self._mix, 0, False, self._context)
        return weights

    @lazy
    def _left(self) -> np.ndarray:
        """For each source and rank, the items that are left of the first pass."""
        return np.array([member.left() for member in self._members], np.int64)

    @lazy
    def _sizes(self) -> list[int]:
        return [member.size() for member in self._members]

    def _of_batches(self, layouts: list[Layout]) -> Layout:
        alike = len({(layout.width, layout.remainder) for layout in layouts}) == 1
        collators = dict(zip(self._mix.names, (layout.collate for layout in layouts), strict=True))
        judges = dict(zip(self._mix.names, (each.counts_filler for each in layouts), strict=True))
        return self.layout.but(
            width=max(layout.width for layout in layouts),
            remainder=layouts[0].remainder if alike else "ragged",
            collate=functools.partial(_collate, collators) if layouts[0].collate else None,
            counts_filler=functools.partial(_counts_filler, judges),
            kinds=self._kinds,
        )

    def _kinds(self, items: Ints) -> list[tuple[Layout, Ints]]:
        return [(self._layouts[number], at) for number, at in groups(self.route(items)[0])]

    @lazy
    def _layouts(self) -> list[Layout]:
        pairs = zip(self._branches, self._mix.names, strict=True)
        return [plan.layout.but(source=name) for plan, name in pairs]


def _own(cut: Cut, name: str, item: int) -> Cut:
    """The part of a cut that concerns one source, at one of that source's items."""
    blocked = {}
    for source, index in cut.blocked.items():
        if source == name or str(source).startswith(f"{name}/"):
            blocked[str(source)[len(name) + 1 :] or None] = index
    return Cut(item, cut.is_earlier, blocked=blocked)


def _labelled(work: Work, name: str, batched: bool) -> Rows:
    rows = work().salted(seed_from(name) % 2**62)
    rows = rows.marked(SOURCE, _within(name, rows.marks[SOURCE]) if SOURCE in rows.marks else name)
    return rows.marked(_MEMBER, name) if batched else rows


def _within(name: str, inner: np.ndarray) -> np.ndarray:
    """The full names of sources that are within one. None stands for that one itself."""
    names, nested = np.full(len(inner), name, object), np.flatnonzero(inner.astype(bool))
    names[nested] = [f"{name}/{each}" for each in inner[nested]]
    return names


def _collate(collators: Mapping[str, Any], rows: Rows) -> Batches:
    return collators[rows.marks[_MEMBER][0]](rows)  # type: ignore[no-any-return]


def _counts_filler(judges: Mapping[str, Any], rows: Rows) -> bool:
    judge = judges[rows.marks[_MEMBER][0]]
    return bool(judge and judge(rows))


def _passes(count: int, member: Member) -> str | None:
    """How often so many items go through a source, unless that would take a census."""
    try:
        size = member.size() if member.size() < ENDLESS else member.size_before_repeat()
        return None if size is None else f"{count / (size or 1):.2f}"
    except WorkNeededError:
        return None


def _as_pairs(weights: Mapping[str, float]) -> list[Any] | None:
    return list(map(list, weights.items())) or None


def _phases_text(phases: list[Any]) -> str:
    def text(weights: Any, until: Any) -> str:
        shares = str(dict(weights)) if weights else "without weights"
        return shares if until is None else f"{shares} until {until!r}"

    return " then ".join(text(*phase) for phase in phases)
