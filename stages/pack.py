"""Documents into rows of a fixed number of tokens."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline import columns
from pipeline.census import Surveyed
from pipeline.columns import ABSENT
from pipeline.context import Context
from pipeline.datatypes import is_list, is_numeric
from pipeline.integers import ENDLESS, Ints, ceil_div, distinct, offsets, runs, span
from pipeline.plan import Plan, Selection, Work
from pipeline.rows import Rows
from pipeline.scan import Store
from pipeline.stage import Stage, Traits
from pipeline.windows import Groups, Held, Tally
from stages._best_fit import best_fit
from stages._stacking import kind_of
from stages._tokens import IGNORED, Ragged, source_row

_IDS, _MASK = "input_ids", "attention_mask"
_REPLACED = (_MASK, "position_ids")
_BYTES_PER_TOKEN = 8  # an id, and the text that it came from


@dataclasses.dataclass(frozen=True, repr=False)
class Pack(Stage):
    """Rows of up to `length` tokens, with `position_ids` that restart at each document.

    `"concat"` joins the documents and cuts the result. `"best_fit"` keeps them whole, and will
    `"split"` or `"truncate"` those that are `overlong`, or raise an `"error"`. `separator` is a
    token id to put after each document. Every list of numbers, or those in `columns`, is packed
    along with `input_ids`; other columns are left behind.

    >>> from stages import FromIterable
    >>> documents = FromIterable(lambda: [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    >>> for pack in documents | Pack(4):
    ...     print(pack)
    {'input_ids': [1, 2, 3, 4], 'position_ids': [0, 1, 2, 0]}
    {'input_ids': [5], 'position_ids': [0]}
    """

    length: int
    strategy: Literal["concat", "best_fit"] = "concat"
    _: dataclasses.KW_ONLY
    separator: int | None = None
    overlong: Literal["split", "truncate", "error"] = "split"
    columns: Sequence[str] | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        self._require_count("length")
        self._require_count("separator", least=0, optional=True)
        self._require_count("window", optional=True)
        self._require_choice("strategy", ("concat", "best_fit"))
        self._require_choice("overlong", ("split", "truncate", "error"))
        self._require_names("columns")
        if self.strategy == "concat" and (self.overlong != "split" or self.window):
            raise ValueError("Pack: overlong and window apply to strategy='best_fit' only.")

    def _traits(self, upstream: Traits) -> Traits:
        self._require_census(upstream)
        return upstream.but(packed=self, uncountable=self, multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        upstream.layout.require(self, self.columns or ())
        schema = upstream.layout.schema
        reads = [_IDS, _MASK] if schema is None or _MASK in schema.names else [_IDS]
        recipe = ("tokens" if self.separator is None else "separated tokens", *reads)
        lengths = Surveyed(upstream, self, context, self._lengths, reads, recipe)
        return (_Concatenated if self.strategy == "concat" else _Fitted)(lengths, self, context)

    def _lengths(self, rows: Rows) -> pa.Array:
        lengths = self._unpadded(rows, {_IDS: Ragged.of(rows, _IDS, self)})[_IDS].lengths
        separators = 0 if self.separator is None else lengths > 0
        return pa.array((lengths + separators).astype(np.int32))

    def _unpadded(self, rows: Rows, fields: dict[str, Ragged]) -> dict[str, Ragged]:
        """The fields without the padding that an `attention_mask` marks, in rows that have one."""
        if _MASK not in rows.columns:
            return fields
        ids, masks = fields[_IDS], rows.arrow(_MASK, self)
        masked = np.flatnonzero(masks.is_valid().to_numpy(zero_copy_only=False))
        if not len(masked):
            return fields
        some = rows.holding({_IDS: rows.arrow(_IDS, self), _MASK: masks}).take(masked)
        mask = Ragged.of(some, _MASK, self)
        mask.require_like(Ragged.of(some, _IDS, self), (_MASK, _IDS), some, self, "Remove it.")
        real = np.ones(len(ids.values), bool)
        real[runs(ids.bounds[masked], mask.lengths)] = mask.values
        bounds = offsets(real)[ids.bounds]
        return {name: Ragged(field.values[real], bounds) for name, field in fields.items()}

    def _packs_column(self, name: str, kind: pa.DataType) -> bool:
        if name == _IDS or name in _REPLACED:
            return name == _IDS
        if self.columns is not None:
            return name in self.columns
        fixed = isinstance(kind, pa.FixedSizeListType) and name != "labels"
        return is_list(kind) and is_numeric(kind) and not is_list(kind.value_type) and not fixed

    def _tokens(self, documents: Rows) -> dict[str, Ragged]:
        """The per-token fields, with their separators."""
        ids, fields = Ragged.of(documents, _IDS, self), {}
        for name, column in documents.columns.items():
            if (
                isinstance(column, list)
                and kind_of([v for v in column if v is not ABSENT]) != "list"
            ):
                continue
            if self._packs_column(name, documents.arrow(name, self).type):
                fields[name] = field = Ragged.of(documents, name, self)
                fix = "If it is not per token, name those that are in Pack(columns=[...])."
                field.require_like(ids, (name, _IDS), documents, self, fix)
        fields = self._unpadded(documents, fields)
        return (
            fields
            if self.separator is None
            else {n: self._separated(n, f) for n, f in fields.items()}
        )

    def _separated(self, name: str, field: Ragged) -> Ragged:
        """The separator is learnt if the token before it is, and shares its other fields."""
        values, ends = _widened(field.values, name), field.bounds[1:]
        added = values[ends - 1]
        if name in (_IDS, "labels"):
            added = np.where(added == IGNORED, IGNORED, self.separator or 0)
        return Ragged(np.insert(values, ends, added, axis=0), offsets(field.lengths + 1))


def _widened(values: np.ndarray, name: str) -> np.ndarray:
    return values.astype(_wide_type(values.dtype, name), copy=False)


def _wide_type(dtype: np.dtype, name: str) -> np.dtype:
    """Ids and labels need room for any separator, and for -100."""
    return (
        np.promote_types(dtype, np.int32)
        if name in (_IDS, "labels") and dtype != np.uint64
        else dtype
    )


class _Pieces(NamedTuple):
    """The parts of documents that some packs are made of."""

    documents: Ints
    starts: Ints
    lengths: Ints
    counts: Ints  # per pack


class _Packs(Selection):
    tokens = 0  # that are kept
    tokens_lost = 0

    def __init__(
        self, upstream: Plan, size: int, lengths: Surveyed, stage: Pack, context: Context
    ) -> None:
        super().__init__(upstream, size)
        self._lengths, self._stage, self._key = lengths, stage, context.path
        self.layout = upstream.layout.but(
            schema=self._schema(), row_bytes=stage.length * _BYTES_PER_TOKEN
        )
        self.recipe, self.signature = (
            stage,
            [stage.length, stage.strategy, stage.overlong, lengths.digest],
        )

    def pieces(self, packs: Ints) -> _Pieces:
        raise NotImplementedError

    def read(self, positions: Ints, store: Store) -> Work:
        pieces = self.pieces(positions)
        needed, which = np.unique(pieces.documents, return_inverse=True)
        partly = np.bincount(which, pieces.lengths) < self._lengths.values(needed)
        work = store.share(self._key, self.upstream, needed, partly)
        return lambda: self._join(work(), pieces._replace(documents=which))

    def notes(self) -> Mapping[str, int | str]:
        if self.size == ENDLESS:
            return {}
        notes = {
            "tokens kept": self.tokens,
            "tokens lost": self.tokens_lost,
            "token slots": self.size * self._stage.length,
        }
        return {**notes, "why": "no tokens"} if self.lost else notes

    def _join(self, documents: Rows, pieces: _Pieces) -> Rows:
        fields = self._stage._tokens(documents)
        firsts, edges = offsets(pieces.counts), offsets(pieces.lengths)
        starts = fields[_IDS].bounds[pieces.documents] + pieces.starts
        # With a list for each piece, taking the lists copies whole runs of tokens.
        cuts = distinct(np.concatenate([[0], starts, starts + pieces.lengths]))
        packed = {}
        for name, field in fields.items():
            lists = columns.as_lists(_widened(field.values, name), np.diff(cuts))
            packed[name] = columns.flatten(columns.take(lists, np.searchsorted(cuts, starts)))[0]
        if "labels" in packed:  # or the end of one document would be taught to predict the next
            packed["labels"] = columns.to_numpy(packed["labels"])
            packed["labels"][edges[:-1]] = IGNORED
        packed["position_ids"] = np.arange(edges[-1], dtype=np.int32)
        packed["position_ids"] -= np.repeat(edges[:-1].astype(np.int32), pieces.lengths)
        lengths = np.diff(edges[firsts])
        origin = (
            documents.holding({})
            .take(pieces.documents[firsts[:-1]])
            .salted(pieces.starts[firsts[:-1]])
        )
        return origin.holding({name: columns.as_lists(v, lengths) for name, v in packed.items()})

    def _schema(self) -> pa.Schema | None:
        if self.layout.schema is None:
            return None
        types = {
            field.name: pa.from_numpy_dtype(
                _wide_type(np.dtype(field.type.value_type.to_pandas_dtype()), field.name)
            )
            for field in self.layout.schema
            if is_list(field.type) and self._stage._packs_column(field.name, field.type)
        }
        return pa.schema(
            {name: pa.list_(kind) for name, kind in {**types, "position_ids": pa.int32()}.items()}
        )


class _Concatenated(_Packs):
    def __init__(self, lengths: Surveyed, stage: Pack, context: Context) -> None:
        self._tally = Tally(lengths, context)
        super().__init__(
            lengths, ceil_div(self._tally.total, stage.length), lengths, stage, context
        )
        self.tokens, self.lost = self._tally.total, self._tally.empty_rows

    def pieces(self, packs: Ints) -> _Pieces:
        starts = packs * self._stage.length
        ends = np.minimum(starts + self._stage.length, self.tokens)
        first, last = self._tally.find(starts)[0], self._tally.find(ends - 1)[0]
        documents, pack = (
            runs(first, last - first + 1),
            np.repeat(span(0, len(packs)), last - first + 1),
        )
        begin, end = self._tally.before(documents), self._tally.before(documents + 1)
        low, high = np.maximum(begin, starts[pack]), np.minimum(end, ends[pack])
        real = high > low
        return _Pieces(
            documents[real], (low - begin)[real], (high - low)[real], np.bincount(pack[real])
        )

    def before(self, items: Ints) -> Ints:
        return -(-self._tally.before(items) // self._stage.length)


class _Fitted(_Packs):
    def __init__(self, lengths: Surveyed, stage: Pack, context: Context) -> None:
        # Enough documents for hundreds of packs, since a window's last pack may be nearly empty.
        self._window = stage.window or lengths.layout.window(max(4096, 4 * stage.length))
        self._sums: dict[
            int, tuple[int, int, int]
        ] = {}  # tokens kept and lost, and empty documents
        self._groups = Groups(
            lengths, self._window, functools.partial(self._arrange, lengths, stage), context
        )
        super().__init__(
            Held(lengths, self._window, context), self._groups.total, lengths, stage, context
        )
        self.tokens, self.tokens_lost, self.lost = (
            sum(sums[n] for sums in self._sums.values()) for n in range(3)
        )
        self.signature = [*(self.signature or ()), self._window]

    def pieces(self, packs: Ints) -> _Pieces:
        counts = self._groups.sizes(packs)
        first, pieces = self._groups.members(np.repeat(packs, counts), runs(0, counts))
        return _Pieces(first + pieces[:, 0], pieces[:, 1], pieces[:, 2], counts)

    def cuts(self) -> Ints | None:
        return None if self._lengths.cuts() is None else distinct(self._groups.starts())

    def _arrange(
        self, plan: Surveyed, stage: Pack, number: int, lengths: Ints
    ) -> tuple[Ints, Ints]:
        lengths = lengths.astype(np.int64)
        if stage.overlong == "error" and lengths.max() > stage.length:
            row = source_row(plan, number * self._window + int(lengths.argmax()))
            raise ValueError(
                f"{stage}: source row {row} has {lengths.max()} tokens. Raise length, or choose "
                "overlong='split' or 'truncate'."
            )
        kept = np.minimum(lengths, stage.length) if stage.overlong == "truncate" else lengths
        self._sums[number] = int(kept.sum()), int((lengths - kept).sum()), int((lengths == 0).sum())
        return best_fit(kept, stage.length)
