"""The plans of `Pack`: which parts of which documents make each pack, and joining them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.census.counts import RemainingCounts, SteeredCounts
from pipeline.census.facts import CensusPlan
from pipeline.census.groups import Groups
from pipeline.data import columns
from pipeline.data.datatypes import is_list
from pipeline.data.fields import IDS, IGNORED, LABELS, LOSS_MASKS, POSITIONS
from pipeline.data.media import Joined, Media
from pipeline.data.ragged import Ragged
from pipeline.data.rows import SOURCE, Rows
from pipeline.data.spans import take_runs
from pipeline.planning.context import Context
from pipeline.planning.order import value_of
from pipeline.planning.origins import Origins, Tally
from pipeline.planning.plan import Consumed, Plan, RowFetcher, Work
from pipeline.planning.plans import Selection, then
from pipeline.planning.steering import Blocklist, Cut, left_out
from pipeline.scanning.windows import Windowed
from pipeline.util.integers import ENDLESS, Ints, capped, ceil_div, distinct, offsets, runs, span
from pipeline.util.memo import lazy
from pipeline.util.warning import SkipWarning, warn
from stages.pack.best_fit import best_fit
from stages.pack.packer import Packer, packed_type

_BYTES_PER_TOKEN = 8  # an id, and the text that it came from


class _Pieces(NamedTuple):
    """The parts of documents that some packs are made of."""

    documents: Ints
    starts: Ints
    lengths: Ints
    counts: Ints  # per pack


def _join_with_media(packer: Packer, media: Media, pieces: _Pieces, documents: Rows) -> Rows:
    documents, fields = media.apart(documents, packer.stage)
    fix = "Use strategy='best_fit' with a length that holds it"
    lengths = Ragged.of(documents, IDS, packer.stage).lengths[
        pieces.documents
    ]  # without a separator
    starts, stops = (
        np.minimum(n, lengths) for n in (pieces.starts, pieces.starts + pieces.lengths)
    )
    shown = media.kept_by(documents, pieces.documents, starts, stops - starts, packer.stage, fix)
    each = np.split(np.where(shown, pieces.documents, -1), offsets(pieces.counts)[1:-1])
    joined = {
        name: [Joined.of(values[n] for n in numbers if n >= 0) for numbers in each]
        for name, values in fields.items()
    }
    packs = _join(packer, pieces, documents, media.token_fields)
    return packs.holding({**packs.columns, **joined})


def _join(packer: Packer, pieces: _Pieces, documents: Rows, more: Collection[str] = ()) -> Rows:
    fields = packer.tokens(documents, more)
    if packer.stage.strategy is None and packer.strategy == "concat":
        _require_no_prompts(packer, fields, pieces, documents)
    firsts, edges = offsets(pieces.counts), offsets(pieces.lengths)
    starts = fields[IDS].bounds[pieces.documents] + pieces.starts
    if (starts - edges[:-1] == starts[0]).all():  # they lie end to end already
        packed = {name: field.values[starts[0] :][: edges[-1]] for name, field in fields.items()}
    else:
        packed = {n: take_runs(field.values, starts, pieces.lengths) for n, field in fields.items()}
    if LABELS in packed:  # or the end of one document would be taught to predict the next
        packed[LABELS] = packed[LABELS].copy()
        packed[LABELS][edges[:-1]] = IGNORED
        if packer.strategy == "best_fit" and packer.overlong == "truncate":
            _warn_of_lost_labels(packer, fields[LABELS], pieces)
    counting = np.arange(pieces.lengths.max(), dtype=np.int32)
    packed[POSITIONS] = take_runs(counting, starts * 0, pieces.lengths)
    lengths = np.diff(edges[firsts])
    leading = firsts[:-1]
    origin = documents.holding({}).take(pieces.documents[leading]).salted(pieces.starts[leading])
    if SOURCE in documents.marks:
        origin = origin.marked(SOURCE, _sources_of(pieces, documents))
    return origin.holding({name: columns.as_lists(v, lengths) for name, v in packed.items()})


def _sources_of(pieces: _Pieces, documents: Rows) -> list[str]:
    """For each pack, the names of all the sources that it has documents of, joined by `+`."""
    names = np.split(documents.marks[SOURCE][pieces.documents], offsets(pieces.counts)[1:-1])
    return ["+".join(sorted(set(each))) for each in names]


def _warn_of_lost_labels(packer: Packer, labels: Ragged, pieces: _Pieces) -> None:
    cut = pieces.documents[labels.lengths[pieces.documents] > pieces.lengths]
    each = (labels.values[labels.bounds[n] : labels.bounds[n + 1]] != IGNORED for n in cut)
    if any(learnt.any() and not learnt[: packer.length].any() for learnt in each):
        warn(
            SkipWarning,
            f"{packer.stage} cuts away every label of some documents. Raise length, or drop them "
            "with Filter.",
        )


def _require_no_prompts(
    packer: Packer, fields: Mapping[str, Ragged], pieces: _Pieces, documents: Rows
) -> None:
    """Raise if rows that were tokenized elsewhere have a prompt, and are cut from it."""
    cut = pieces.documents[pieces.starts > 0]
    for name in fields.keys() & {LABELS, *LOSS_MASKS}:
        field, unlearnt = fields[name], IGNORED if name == LABELS else 0
        for number in cut.tolist():
            is_learnt = field.values[field.bounds[number] : field.bounds[number + 1]] != unlearnt
            if is_learnt.any() and not is_learnt[:2].any():  # the first token is never learnt
                raise ValueError(
                    f"{packer.stage} would part the answer in {documents.where(number)} from its "
                    "question. State strategy='best_fit' and overlong='truncate', or "
                    "strategy='concat' if that is meant."
                )


class Packs(Selection):
    """The packs of some documents. A strategy says which `pieces` each pack is made of."""

    def __init__(
        self, upstream: Plan, lengths: CensusPlan, packer: Packer, context: Context
    ) -> None:
        super().__init__(upstream)
        self._lengths, self._packer = lengths, packer
        self._context, self._key, self.size_bound = context, context.path, ENDLESS
        self.layout = upstream.layout.but(
            schema=self._schema(), row_bytes=packer.length * _BYTES_PER_TOKEN, is_plain=False
        )
        # A Cache of version 1 holds a large separator wrapped around, and must not be found.
        self.content_key = packer.settled
        if (packer.separator or 0) >= 2**31:
            self.content_key = [packer.settled, 2]
        options = {
            "length": packer.length,
            "strategy": packer.strategy,
            "overlong": packer.overlong,
        }
        self.order_key = options | lengths.marks

    def pieces(self, packs: Ints) -> _Pieces:
        raise NotImplementedError

    def tokens(self) -> tuple[int, int]:
        """How many tokens are kept, and how many are lost."""
        raise NotImplementedError

    def last_pack_waste(self) -> float:
        """The share of all the packs' room that is empty because the documents end."""
        return min(1 - self.tokens()[0] / (self.size * self._packer.length), 1 / self.size)

    def read(self, positions: Ints, fetcher: RowFetcher) -> Work:
        pieces = self.pieces(positions)
        needed, which = np.unique(pieces.documents, return_inverse=True)
        partly = np.bincount(which, pieces.lengths) < self._lengths.values(needed)
        work = fetcher.share(self._key, self.upstream, needed, partly)
        pieces, media = pieces._replace(documents=which), self.layout.media
        if media:
            return then(work, functools.partial(_join_with_media, self._packer, media, pieces))
        return then(work, functools.partial(_join, self._packer, pieces))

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
            "token slots": self.size * self._packer.length,
        }
        return {**notes, "why": "no tokens"} if self.dropped_here else notes

    def _schema(self) -> pa.Schema | None:
        if self.layout.schema is None:
            return None
        types = {}
        for field in self.layout.schema:
            if is_list(field.type) and self._packer.packs_column(field.name, field.type):
                dtype = np.dtype(field.type.value_type.to_pandas_dtype())
                dtype = packed_type(dtype, field.name, self._packer.separator)
                types[field.name] = pa.list_(pa.from_numpy_dtype(dtype))
        return pa.schema({**types, POSITIONS: pa.list_(pa.int32())})


class Concatenated(Packs):
    """The documents end to end, cut at every `length` tokens."""

    def __init__(self, lengths: CensusPlan, packer: Packer, context: Context) -> None:
        super().__init__(lengths, lengths, packer, context)
        self._counts, self._first_token = RemainingCounts(lengths, context), 0
        if context.path in context.given_tokens:
            # The stream is endless and ends with this stage, so only `pieces` has to know.
            self._first_token = context.given_tokens[context.path][context.rank]
            self.order_key = {**(self.order_key or {}), "length": None}  # which may change

    def steered(self, cuts: Sequence[Cut]) -> tuple[Plan, Sequence[Cut]]:
        """A blocked document has no tokens, unless it begins before the cut."""
        if any(cut.blocked for cut in cuts):
            length, first = self._packer.length, self._first_token
            blocklist = Blocklist.of(cuts, lambda packs: first + packs * length)
            self._counts = SteeredCounts(self._lengths, self._context, blocklist)
        return self, ()

    def count(self, limit: int) -> int:
        length = self._packer.length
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
        starts = self._first_token + packs * self._packer.length
        ends = starts + self._packer.length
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

    def _tally_of_parts(self, stop: int) -> Tally | None:
        if not self.upstream.layout.is_plain or self._first_token or self.upstream.partly_given():
            return None
        tokens = self._counts.count(stop * self._packer.length)
        return Tally({(None, "rows"): self._counts.begun(tokens), (None, "tokens"): tokens})

    def reach(self, stop: int) -> int:
        return int(self.pieces(span(stop - 1, stop)).documents[-1]) + 1

    def inverse(self, there: Ints, stop: int) -> Ints:
        starts, ends = (self._counts.before(n) - self._first_token for n in (there, there + 1))
        firsts = (starts // self._packer.length).clip(0, stop)
        stops = (-(-ends // self._packer.length)).clip(0, stop)
        return distinct(runs(firsts, (stops - firsts) * (ends > starts)))

    def outputs_before(self, items: Ints) -> Ints:
        return -(-self._counts.before(items) // self._packer.length)

    def consumed_upstream(self, consumed: Consumed) -> Consumed:
        tokens = consumed.items and self._counts.count(consumed.items * self._packer.length)
        return self._counts.consumed(Consumed(tokens))


class Fitted(Packs):
    """Each window's documents, packed whole."""

    def __init__(self, lengths: CensusPlan, packer: Packer, context: Context) -> None:
        # Enough documents for hundreds of packs, since a window's last pack may be nearly empty.
        usual = lengths.layout.window(max(4096, 4 * packer.length))
        option = context.window(packer.stage.window, usual)
        self._window: int = value_of(option)
        self._sums: dict[int, tuple[int, int, int]] = {}  # tokens kept and lost, empty documents
        super().__init__(Windowed(lengths, self._window, context), lengths, packer, context)
        arrange = functools.partial(self._arrange, lengths, packer)
        self._groups = Groups(lengths, self._window, arrange, context)
        self.order_key = {**(self.order_key or {}), "window": option}
        self._blocklist: Blocklist | None = None
        self._firsts = [0]  # each window's first pack

    def steered(self, cuts: Sequence[Cut]) -> tuple[Plan, Sequence[Cut]]:
        """Packs are fitted as ever. Those after a cut then lose their blocked documents."""
        if any(cut.blocked for cut in cuts):
            self._blocklist = Blocklist.of(cuts)
        return self, ()

    def _unblocked(self, number: int, pieces: Ints, counts: Ints) -> tuple[Ints, Ints]:
        if self._blocklist is None or not len(pieces):
            self._firsts[number + 1 : number + 2] = [self._firsts[number] + len(counts)]
            return pieces, counts
        first, pack = self._firsts[number], np.repeat(span(0, len(counts)), counts)
        places = self._blocklist.places(self._lengths.trace(number * self._window + pieces[:, 0]))
        last_places = np.maximum.reduceat(places, offsets(counts)[:-1])
        stays = ~left_out(last_places, np.ones_like(counts), first)
        kept = places > first + offsets(stays)[pack]
        self._firsts[number + 1 : number + 2] = [first + int(stays.sum())]
        return pieces[kept], np.bincount(pack[kept], minlength=len(counts))[stays]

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

    def reach(self, stop: int) -> int:
        return (int(self._groups.windows(span(stop - 1, stop))[0]) + 1) * self._window

    def inverse(self, there: Ints, stop: int) -> Ints:
        packs = span(0, stop)
        packs = packs[np.isin(self._groups.windows(packs), there // self._window)]
        if not len(packs):
            return packs
        pieces = self.pieces(packs)
        return distinct(np.repeat(packs, pieces.counts)[np.isin(pieces.documents, there)])

    def seek_points(self) -> Ints | None:
        return None if self._lengths.seek_points() is None else distinct(self._groups.starts())

    def _arrange(
        self, plan: CensusPlan, packer: Packer, number: int, lengths: Ints
    ) -> tuple[Ints, Ints]:
        lengths = lengths.astype(np.int64)
        if packer.overlong == "error" and lengths.max() > packer.length:
            where = plan.where(number * self._window + int(lengths.argmax()))
            raise ValueError(
                f"{packer.stage}: {where} has {lengths.max()} tokens. Raise length, or choose "
                "overlong='split' or 'truncate'."
            )
        kept = np.minimum(lengths, packer.length) if packer.overlong == "truncate" else lengths
        self._sums[number] = int(kept.sum()), int((lengths - kept).sum()), int((lengths == 0).sum())
        return self._unblocked(number, *best_fit(kept, packer.length))
