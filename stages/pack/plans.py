"""The plans of `Pack`: which parts of which documents make each pack, and joining them."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.census.counts import RemainingCounts
from pipeline.census.facts import CensusPlan
from pipeline.census.groups import Groups
from pipeline.data import columns
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IDS, IGNORED, LABELS, POSITIONS
from pipeline.data.media import Joined, Media
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Rows
from pipeline.data.spans import take_runs
from pipeline.planning.context import Context
from pipeline.planning.origins import Origins
from pipeline.planning.plan import Consumed, Plan, RowFetcher, Work
from pipeline.planning.plans import Selection, then
from pipeline.scanning.windows import Windowed
from pipeline.util.integers import ENDLESS, Ints, capped, ceil_div, distinct, offsets, runs, span
from pipeline.util.memo import lazy
from stages.pack.best_fit import best_fit

if TYPE_CHECKING:
    from stages.pack.stage import Pack


_BYTES_PER_TOKEN = 8  # an id, and the text that it came from


def packed_type(dtype: np.dtype, name: str, separator: int | None) -> np.dtype:
    """A field's type in a pack. Ids and labels need room for the separator, and labels for -100."""
    if name not in (IDS, LABELS) or (name == IDS and dtype == np.uint64):
        return dtype
    wide = dtype == np.uint64 or (separator or 0) >= 2**31
    return np.dtype(np.int64) if wide else np.promote_types(dtype, np.int32)


class _Pieces(NamedTuple):
    """The parts of documents that some packs are made of."""

    documents: Ints
    starts: Ints
    lengths: Ints
    counts: Ints  # per pack


def _join_with_media(stage: Pack, media: Media, pieces: _Pieces, documents: Rows) -> Rows:
    documents, fields = media.apart(documents, stage)
    if stage.columns is not None:
        stage = dataclasses.replace(stage, columns=(*stage.columns, *media.token_fields))
    fix = "Use strategy='best_fit' with a length that holds it"
    lengths = Ragged.of(documents, IDS, stage).lengths[pieces.documents]  # without a separator
    starts, stops = (
        np.minimum(n, lengths) for n in (pieces.starts, pieces.starts + pieces.lengths)
    )
    shown = media.kept_by(documents, pieces.documents, starts, stops - starts, stage, fix)
    each = np.split(np.where(shown, pieces.documents, -1), offsets(pieces.counts)[1:-1])
    joined = {
        name: [Joined.of(values[n] for n in numbers if n >= 0) for numbers in each]
        for name, values in fields.items()
    }
    packs = _join(stage, pieces, documents)
    return packs.holding({**packs.columns, **joined})


def _join(stage: Pack, pieces: _Pieces, documents: Rows) -> Rows:
    fields = stage._tokens(documents)
    firsts, edges = offsets(pieces.counts), offsets(pieces.lengths)
    starts = fields[IDS].bounds[pieces.documents] + pieces.starts
    if (starts - edges[:-1] == starts[0]).all():  # they lie end to end already
        packed = {name: field.values[starts[0] :][: edges[-1]] for name, field in fields.items()}
    else:
        packed = {n: take_runs(field.values, starts, pieces.lengths) for n, field in fields.items()}
    if LABELS in packed:  # or the end of one document would be taught to predict the next
        packed[LABELS] = packed[LABELS].copy()
        packed[LABELS][edges[:-1]] = IGNORED
        if stage.strategy == "best_fit" and stage.overlong == "truncate":
            _warn_of_lost_labels(stage, fields[LABELS], pieces)
    counting = np.arange(pieces.lengths.max(), dtype=np.int32)
    packed[POSITIONS] = take_runs(counting, starts * 0, pieces.lengths)
    lengths = np.diff(edges[firsts])
    leading = firsts[:-1]
    origin = documents.holding({}).take(pieces.documents[leading]).salted(pieces.starts[leading])
    return origin.holding({name: columns.as_lists(v, lengths) for name, v in packed.items()})


def _warn_of_lost_labels(stage: Pack, labels: Ragged, pieces: _Pieces) -> None:
    cut = pieces.documents[labels.lengths[pieces.documents] > pieces.lengths]
    each = (labels.values[labels.bounds[n] : labels.bounds[n + 1]] != IGNORED for n in cut)
    if any(learnt.any() and not learnt[: stage.length].any() for learnt in each):
        warnings.warn(
            f"{stage} cuts away every label of some documents. Raise length, or drop them with "
            "Filter.",
            stacklevel=1,
        )


class Packs(Selection):
    """The packs of some documents. A strategy says which `pieces` each pack is made of."""

    def __init__(self, upstream: Plan, lengths: CensusPlan, stage: Pack, context: Context) -> None:
        super().__init__(upstream)
        self._lengths, self._stage, self._key, self.size_bound = (
            lengths,
            stage,
            context.path,
            ENDLESS,
        )
        self.layout = upstream.layout.but(
            schema=self._schema(), row_bytes=stage.length * _BYTES_PER_TOKEN
        )
        # A Cache of version 1 holds a large separator wrapped around, and must not be found.
        self.content_key = [stage, 2] if (stage.separator or 0) >= 2**31 else stage
        options = {"length": stage.length, "strategy": stage.strategy, "overlong": stage.overlong}
        self.order_key = options | lengths.marks

    def pieces(self, packs: Ints) -> _Pieces:
        raise NotImplementedError

    def tokens(self) -> tuple[int, int]:
        """How many tokens are kept, and how many are lost."""
        raise NotImplementedError

    def last_pack_waste(self) -> float:
        """The share of all the packs' room that is empty because the documents end."""
        return min(1 - self.tokens()[0] / (self.size * self._stage.length), 1 / self.size)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        pieces = self.pieces(positions)
        needed, which = np.unique(pieces.documents, return_inverse=True)
        partly = np.bincount(which, pieces.lengths) < self._lengths.values(needed)
        work = fetcher.share(self._key, self.upstream, needed, partly)
        pieces, media = pieces._replace(documents=which), self.layout.media
        if media:
            return then(work, functools.partial(_join_with_media, self._stage, media, pieces))
        return then(work, functools.partial(_join, self._stage, pieces))

    def trace(self, positions: Ints) -> Origins:
        pieces = self.pieces(positions)
        origins = self.upstream.trace(pieces.documents)
        starts = pieces.starts[origins.at]
        return origins._replace(
            at=np.repeat(span(0, len(positions)), pieces.counts)[origins.at],
            start=starts.astype(object),
            stop=(starts + pieces.lengths[origins.at]).astype(object),
        )

    def notes(self) -> Mapping[str, int | str]:
        if self.size == ENDLESS:
            return {}
        kept, lost = self.tokens()
        notes = {
            "tokens kept": kept,
            "tokens lost": lost,
            "token slots": self.size * self._stage.length,
        }
        return {**notes, "why": "no tokens"} if self.dropped_here else notes

    def _schema(self) -> pa.Schema | None:
        if self.layout.schema is None:
            return None
        types = {}
        for field in self.layout.schema:
            if is_list(field.type) and self._stage._packs_column(field.name, field.type):
                dtype = np.dtype(field.type.value_type.to_pandas_dtype())
                dtype = packed_type(dtype, field.name, self._stage.separator)
                types[field.name] = pa.list_(pa.from_numpy_dtype(dtype))
        return pa.schema({**types, POSITIONS: pa.list_(pa.int32())})


class Concatenated(Packs):
    """The documents end to end, cut at every `length` tokens."""

    def __init__(self, lengths: CensusPlan, stage: Pack, context: Context) -> None:
        super().__init__(lengths, lengths, stage, context)
        self._counts, self._first_token = RemainingCounts(lengths, context), 0
        if context.pack_start and context.pack_start[0] == context.path:
            # The stream is endless and ends with this stage, so only `pieces` has to know.
            self._first_token = context.pack_start[1][context.rank]
            self.order_key = {**(self.order_key or {}), "length": None}  # which may change

    def count(self, limit: int) -> int:
        length = self._stage.length
        tokens = capped((limit - 1) * length + 1) if limit < ENDLESS else ENDLESS
        return ceil_div(self._counts.count(tokens), length) if limit else 0

    def tokens(self) -> tuple[int, int]:
        return self._counts.count(ENDLESS), 0

    @lazy
    def dropped_here(self) -> int:
        return self._counts.empty_rows()

    def seek_points(self) -> Ints | None:
        _ = self.size  # which takes the census at once, and not row by row
        return super().seek_points()

    def pieces(self, packs: Ints) -> _Pieces:
        starts = self._first_token + packs * self._stage.length
        ends = starts + self._stage.length
        ends = np.minimum(ends, self._counts.count(int(ends.max())))
        first, last = self._counts.find(starts)[0], self._counts.find(ends - 1)[0]
        counts = last - first + 1
        documents, pack = runs(first, counts), np.repeat(span(0, len(packs)), counts)
        begin, end = self._counts.before(documents), self._counts.before(documents + 1)
        low, high = np.maximum(begin, starts[pack]), np.minimum(end, ends[pack])
        skipped = self._counts.given(documents)
        real = high > low
        return _Pieces(
            documents[real],
            (low - begin + skipped)[real],
            (high - low)[real],
            np.bincount(pack[real]),
        )

    def outputs_before(self, items: Ints) -> Ints:
        return -(-self._counts.before(items) // self._stage.length)

    def consumed_upstream(self, consumed: Consumed) -> Consumed:
        tokens = consumed.items and self._counts.count(consumed.items * self._stage.length)
        return self._counts.consumed(Consumed(tokens))


class Fitted(Packs):
    """Each window's documents, packed whole."""

    def __init__(self, lengths: CensusPlan, stage: Pack, context: Context) -> None:
        # Enough documents for hundreds of packs, since a window's last pack may be nearly empty.
        self._window = stage.window or lengths.layout.window(max(4096, 4 * stage.length))
        self._sums: dict[int, tuple[int, int, int]] = {}  # tokens kept and lost, empty documents
        super().__init__(Windowed(lengths, self._window, context), lengths, stage, context)
        self._has_answers = bool(stage._upstream_traits(context).labelled)
        arrange = functools.partial(self._arrange, lengths, stage)
        self._groups = Groups(lengths, self._window, arrange, context)
        self.order_key = {**(self.order_key or {}), "window": self._window}

    def count(self, limit: int) -> int:
        return self._groups.count(limit)

    def tokens(self) -> tuple[int, int]:
        return self._totals[0], self._totals[1]

    @lazy
    def dropped_here(self) -> int:
        return 0 if self.size == ENDLESS else int(self._totals[2])

    @lazy
    def _totals(self) -> Any:
        _ = self.size
        return tuple(map(sum, zip((0, 0, 0), *self._sums.values(), strict=True)))

    def pieces(self, packs: Ints) -> _Pieces:
        counts = self._groups.sizes(packs)
        first, pieces = self._groups.members(np.repeat(packs, counts), runs(0, counts))
        return _Pieces(first + pieces[:, 0], pieces[:, 1], pieces[:, 2], counts)

    def seek_points(self) -> Ints | None:
        return None if self._lengths.seek_points() is None else distinct(self._groups.starts())

    def _arrange(
        self, plan: CensusPlan, stage: Pack, number: int, lengths: Ints
    ) -> tuple[Ints, Ints]:
        lengths = lengths.astype(np.int64)
        if stage.overlong == "error" and lengths.max() > stage.length:
            where = plan.where(number * self._window + int(lengths.argmax()))
            raise ValueError(
                f"{stage}: {where} has {lengths.max()} tokens. Raise length, or choose "
                "overlong='split' or 'truncate'."
            )
        if stage.overlong == "split" and self._has_answers and lengths.max() > stage.length:
            stage._warn_of_parting()
        kept = np.minimum(lengths, stage.length) if stage.overlong == "truncate" else lengths
        self._sums[number] = int(kept.sum()), int((lengths - kept).sum()), int((lengths == 0).sum())
        return best_fit(kept, stage.length)
