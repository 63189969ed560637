"""Several sources as one."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pipeline.core import Pipeline, Source
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.planning.shape import Shape
from pipeline.planning.weave import Phase, Weave, checked_weights
from pipeline.stage.base import Stage, Swaps
from pipeline.stage.traits import Traits
from stages.mix.listed import Listed
from stages.mix.named import Named


@dataclasses.dataclass(frozen=True, repr=False)
class Mix(Source):
    """The rows of several pipelines, woven so that their shares hold all through the epoch.

    Without weights, every row comes once. A source that runs out starts again, in a new order if it
    has a `Shuffle`. One without, of which an epoch uses only a part, goes on in the next epoch if a
    `Shuffle` follows the mix. A column that only some sources have is null in the others, or absent
    where the schema is unknown, as it is for JSON Lines and after a function.

    Args:
        pipelines: A dict by name gives all that a long run needs: `item.source`, phases, `"never"`,
            sources of whole batches, and changes at resume. In a list, `index` counts through the
            sources as if they were one.
        weights: Shares of rows, in a list or a dict. They need `until`. A name left out has 0.
        until: For sizes `n` and shares `p`, `"first"` gives `floor(min(n / p))` rows, and `"all"`
            gives `ceil(max(n / p))`. A number counts rows over all ranks, and is rounded up to
            equal parts if the sources are split.

    >>> from stages import FromIterable
    >>> a, b = FromIterable(lambda: [{"x": "a"}] * 6), FromIterable(lambda: [{"x": "b"}])
    >>> [len(Mix([a, b], [2, 1], until)) for until in ("first", "all", 100)]
    [3, 9, 100]
    >>> mix = Mix({"a": a, "b": b}, {"a": 1}, until=3).then({"b": 1}, until=2)
    >>> [(row.source, row.index) for row in mix]
    [('a', 0), ('a', 1), ('a', 2), ('b', 0), ('b', 0)]
    """

    pipelines: Sequence[Pipeline] | Mapping[str, Pipeline] = dataclasses.field(hash=False)
    weights: Sequence[float] | Mapping[str, float] | None = dataclasses.field(
        default=None, hash=False
    )
    until: Literal["first", "all", "never"] | int | None = None
    _: dataclasses.KW_ONLY
    seed: int = 0
    _later: tuple[Phase, ...] = dataclasses.field(default=(), repr=False)
    _is_reshuffled: bool = dataclasses.field(default=False, repr=False)  # by a later Shuffle

    def __post_init__(self) -> None:
        given: Any = self.pipelines
        if isinstance(given, Mapping):
            if not all(isinstance(name, str) for name in given):
                raise TypeError(f"The names of a Mix's sources must be text, not {list(given)}.")
            self._settle("pipelines", dict(sorted(given.items(), key=lambda pair: pair[0])))
        else:
            self._settle("pipelines", () if isinstance(given, Pipeline) else tuple(given))
        if not self._inner or not all(isinstance(each, Pipeline) for each in self._inner):
            raise TypeError("Mix takes a list or a dict of one or more pipelines.")
        self._require_count("seed", least=0)
        if isinstance(self.until, numbers.Number):
            self._require_count("until", least=0)
        else:
            self._require_choice("until", ("first", "all", *["never"] * bool(self._names), None))
        if self.weights is not None:
            weights = checked_weights(self.weights, self._names, len(self._inner))
            self._settle("weights", dict(zip(self._names, weights, strict=False)) or weights)
            if self.until is None:
                raise ValueError(
                    "Mix with weights needs until: 'first', 'all' or a number of rows."
                )
        self._traits(Traits())

    def then(self, weights: Mapping[str, float], until: int | Literal["never"]) -> Mix:
        """This mix with a further phase of `until` rows. Each source goes on where it was."""
        if not self._names:
            raise TypeError("Only a named mix has phases. Give Mix a dict of pipelines.")
        if self._weave.gives_each_once or self._phases[-1].until == "never":
            raise ValueError(
                f"No phase can follow {self}. Give it weights, and a number for until."
            )
        if until in ("first", "all", None):
            raise ValueError(
                f"A further phase needs a number for until, or 'never', not {until!r}."
            )
        (phase,) = Mix(self.pipelines, weights, until)._phases
        return dataclasses.replace(self, _later=(*self._later, phase))

    def __str__(self) -> str:
        later = (f".then({self._weave.by_name(p.weights)}, {p.until!r})" for p in self._later)
        return super().__str__() + "".join(later)

    @property
    def _inner(self) -> Sequence[Pipeline]:
        given = self.pipelines
        return tuple(given.values()) if isinstance(given, Mapping) else given

    @property
    def _names(self) -> list[str]:
        return list(self.pipelines) if isinstance(self.pipelines, Mapping) else []

    @property
    def _phases(self) -> tuple[Phase, ...]:
        weights = self.weights.values() if isinstance(self.weights, Mapping) else self.weights
        return Phase(None if weights is None else tuple(weights), self.until), *self._later

    @property
    def _weave(self) -> Weave:
        sources = [pipeline._stages for pipeline in self._inner]
        return Weave(self, sources, self._names, self._phases, self.seed, self._is_reshuffled)

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (self._weave,)

    def _show(self, value: Any) -> str:
        return f"{len(value)} sources" if value is self.pipelines else super()._show(value)

    def _traits(self, upstream: Traits) -> Traits:
        each = [pipeline._traits_so_far() for pipeline in self._inner]
        self._require_alike(each)
        for traits in each:
            if traits.endless and (self.weights is None or self.until == "all"):
                raise ValueError(
                    f"{self} would never end, because of {traits.endless}. Remove that, and give "
                    "Mix weights and a number for until: it repeats its sources by itself."
                )
        weighted = zip(each, self._phases[0].weights or [1] * len(each), strict=True)
        if self.until == "first" and all(traits.endless for traits, weight in weighted if weight):
            raise ValueError(f"No source of {self} runs out. Give until a number of rows.")
        traits, once = Traits.joined(each), self.until in (None, "first") and not self._later
        traits = traits.but(
            multiplied=traits.multiplied or (None if once else self), reordered=self
        )
        stated = self.weights is not None and self.until not in ("first", "all")
        traits = traits if stated else traits.needing_length(self)
        endless = self if self._phases[-1].until == "never" else None
        return traits.but(
            endless=endless,
            steady=None,
            continuous=self if endless or isinstance(self.until, int) else None,
            counted=None if endless else traits.counted,
            quota=self if stated and traits.counted and not endless else None,
            named=(self, *traits.named) if self._names else traits.named,
            batched=traits.batched and self,
            alternating=traits.batched and self,
            phased=self if self._later else traits.phased,
        )

    def _require_alike(self, each: Sequence[Traits]) -> None:
        if len({t.split and dataclasses.replace(t.split, level="shard") for t in each}) > 1:
            raise ValueError(
                f"The sources of {self} are split differently. Put SplitByNode after Mix, or the "
                "same one into each source."
            )
        for traits in each:
            if traits.updating:
                self._refuse(traits.updating, "it mixes rows or batches, not updates", "before")
            if traits.batched and not self._names:
                raise ValueError(
                    f"{self} cannot follow {traits.batched}: it works on rows, not on batches. Put "
                    f"Mix before {type(traits.batched).__name__}, or give Mix a dict of sources."
                )
            if traits.alternating:
                raise ValueError(f"{self} cannot hold {traits.alternating}. Make one mix of both.")
        for trait in ("batched", "collated"):
            if len({bool(getattr(traits, trait)) for traits in each}) > 1:
                raise ValueError(f"Either all sources of {self} are {trait}, or none is.")

    def _renewed(self, swaps: Swaps) -> Mix:
        return self._with_sources([pipeline._renewed_recipe(swaps) for pipeline in self._inner])

    def _followed_by(self, later: Sequence[Stage]) -> Mix:
        mix, shape = self, Shape(later)
        if packing := [later[place] for place, _ in shape.find(nodes.Join)]:
            mix = self._with_sources([pipeline._before(packing) for pipeline in self._inner])
        # Whatever else picks rows by their places needs the same rows in each epoch.
        passed = nodes.Map, nodes.Expand, nodes.Split
        first = next((n for own in shape.nodes for n in own if not isinstance(n, passed)), None)
        is_reshuffled = isinstance(first, nodes.Permute) and first.by_place and not first.is_fixed
        if is_reshuffled and not self._is_reshuffled:
            return dataclasses.replace(mix, _is_reshuffled=True)
        return mix

    def _with_sources(self, inner: Sequence[Pipeline]) -> Mix:
        """This mix with other sources, or itself if they are the same."""
        if all(new is old for new, old in zip(inner, self._inner, strict=True)):
            return self
        return dataclasses.replace(
            self, pipelines=dict(zip(self._names, inner, strict=False)) or inner
        )

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        return (Named if self._names else Listed)(self._weave, context)
