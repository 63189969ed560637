"""The changes that `Loader.steer` has made to a run, and their stored form."""

from __future__ import annotations

import base64
import dataclasses
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np

from pipeline.planning.steering import Blocked
from pipeline.util.memo import lazy

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Change(msgspec.Struct, frozen=True, array_like=True):
    """What one call has changed, and the first step that it holds for."""

    epoch: _Count
    step: _Count
    weights: dict[str, Annotated[float, msgspec.Meta(ge=0)]] | None = None  # see `Cut.weights`
    gaps: tuple[tuple[str | None, bytes], ...] = ()  # between a source's blocked rows, as int64
    settings: dict[str, Any] = {}

    @classmethod
    def of(cls, epoch: int, step: int, weights: Any, blocked: Blocked, settings: Any) -> Change:
        """A change. Gaps compress far better than the rows' numbers."""
        gaps = (
            (n, np.diff(index, prepend=0).astype("<i8").tobytes()) for n, index in blocked.items()
        )
        return cls(epoch, step, weights, tuple(gaps), settings)

    @property
    def blocked(self) -> Blocked:
        """The rows that it blocks."""
        return {source: np.frombuffer(gaps, "<i8").cumsum() for source, gaps in self.gaps}


@dataclasses.dataclass(frozen=True, eq=False)
class Journal:
    """A run's changes in the order in which they hold, with those that are still to come."""

    changes: tuple[Change, ...] = ()
    stops: tuple[tuple[_Count, _Count], ...] = ()  # each epoch that was broken off, and its steps

    def with_change(self, change: Change) -> Journal:
        """This journal with one more change. Of two for the same step, the later call wins."""
        changes = sorted((*self.changes, change), key=lambda each: (each.epoch, each.step))
        return Journal(tuple(changes), self.stops)

    def beginning_with(self, change: Change) -> Journal:
        """This journal with a change before all the others."""
        return Journal((change, *self.changes), self.stops)

    def with_stop(self, epoch: int, steps: int) -> Journal:
        """This journal, knowing that an epoch has ended after so many steps."""
        return Journal(self.changes, tuple((dict(self.stops) | {epoch: steps}).items()))

    @lazy
    def text(self) -> str:
        """What a state holds: compressed JSON, or nothing for a run that was never steered."""
        if not self.changes and not self.stops:
            return ""
        return base64.b85encode(zlib.compress(msgspec.json.encode(self))).decode()

    @classmethod
    def parse(cls, text: str) -> Journal:
        """The inverse of `text`. Raises `ValueError` if that is damaged."""
        try:
            content = zlib.decompress(base64.b85decode(text)) if text else b"{}"
            return msgspec.json.decode(content, type=cls)
        except (zlib.error, msgspec.DecodeError) as error:
            raise ValueError(f"its journal cannot be read ({error})") from None
