"""The shape of a stream: its columns, its weight, and how its rows form items."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from pipeline.data.media import Media
from pipeline.data.rows import Item, Rows, require_columns
from pipeline.util.integers import Ints, span
from pipeline.util.memo import Record
from pipeline.util.sizes import SIZES

Batches = Callable[[slice, Any], Item]
"""Makes the batch for a run of some rows, given which of them are real."""

WINDOW_ROWS = 65_536
_PIECE_BYTES = 4 * 2**20


def piece_rows(row_bytes: int) -> int:
    """How many rows of this size to decode at a time."""
    return min(max(_PIECE_BYTES // max(row_bytes, 1), 1), SIZES.piece_rows)


class Padding(NamedTuple):
    """How a tokenizer pads and frames a sequence."""

    id: int | None
    side: str | None
    opening: tuple[int, ...] = ()  # the special tokens that it has put before each sequence
    closing: tuple[int, ...] = ()  # and after it
    eos: int | None = None  # the EOS, if each sequence is made to end in it


class LazyFiles(Protocol):
    """The files of a source that counts them only as they are read."""

    file_bytes: Ints

    def has_rows(self, index: Ints) -> np.ndarray:
        """Which of these are the `index` of a row."""

    def share_of(self, index: Ints) -> float:
        """The part of all the files' bytes that these rows stand for."""


@dataclasses.dataclass(frozen=True)
class Layout(Record):
    """What is known about a plan's items without reading them."""

    # The rows.
    schema: pa.Schema | None = None  # None if a function has made it unknown
    known_columns: frozenset[str] = frozenset()  # those that some of the source's rows may have
    padding: Padding | None = None  # that of the tokenizer upstream
    media: Media | None = None  # what a processor upstream gives besides tokens
    struct_fields: frozenset[str] = frozenset()  # the keys that Arrow may have added as nulls
    python: bool = False  # whether a built-in stage does slow work in Python for each row
    is_plain: bool = True  # whether each row stands for one source row, and has no source's name
    split: bool = False  # whether each rank has other rows

    # Their source.
    files_of: Callable[[Ints], Any] | None = None  # from rows' `index` to the names of their files
    source_rows: int = 0  # an estimate if the source is lazy
    source_blocks: int = 0
    lazy_files: LazyFiles | None = None
    index_limit: int = 0  # if `index` has gaps, a number above all its values
    row_bytes: int = 1  # of source data that has to be held for one row
    widest_row_bytes: int = 0  # the same, if all of the files' columns were read
    remote: bool = False
    whole_blocks: bool = False  # whether it is costly to begin reading inside a row group
    window_parts: int = 1  # see `Context.window_parts`
    takes_share: bool = False  # whether the last shuffle can be handed a split's share
    shuffled_rows: int = 0  # the window of the last shuffle
    moving: str | None = None  # if the next run may have other rows, the option that prevents it
    blocks_vary: bool = False  # whether the blocks would be others if all columns were read
    unsteady: str | None = None  # why a fixed shuffle's order depends on the columns that are read

    # How rows form items.
    width: int = 1  # the most rows in an item
    remainder: Literal["keep", "pad", "drop", "ragged"] | None = None  # None if items are rows
    usual_rows: int | None = None  # in an item, where the width is only a loose bound
    collate: Callable[[Rows], Batches] | None = None
    counts_filler: Callable[[Rows], bool] | None = None  # whether a batch should shed its filler
    kinds: Callable[[Ints], Iterable[tuple[Layout, Ints]]] | None = None  # see `by_kind`
    source: str | None = None  # in a mix of batches, the name of the source with this layout

    @property
    def batched(self) -> bool:
        """Whether the items are batches."""
        return self.remainder is not None

    @property
    def uniform(self) -> bool:
        """Whether every item fills its width."""
        return self.remainder in (None, "drop")

    @property
    def most_row_bytes(self) -> int:
        """The size of a source row with all its columns, whichever of them are read."""
        return max(self.widest_row_bytes, self.row_bytes)

    @property
    def indices(self) -> int:
        """A number above the `index` of every source row."""
        return self.index_limit or self.source_rows

    def has_rows(self, index: Ints) -> np.ndarray:
        """Which of these are the `index` of a source row."""
        found = (index >= 0) & (index < self.indices)
        if self.lazy_files:
            found[found] = self.lazy_files.has_rows(index[found])
        return np.asarray(found)

    def by_kind(self, items: Ints) -> Iterable[tuple[Layout, Ints]]:
        """The layouts of some items, each with its items' places. A mix of batches has several."""
        return self.kinds(items) if self.kinds else [(self, span(0, len(items)))]

    def require(self, stage: object, names: Iterable[str]) -> None:
        """Raise if the schema is known and lacks one of these columns."""
        if self.schema is not None:
            require_columns(stage, names, self.schema.names)

    def items_in(self, rows: int) -> int:
        """How many items fit in so many rows, and at least one."""
        return max(rows // (self.usual_rows or self.width), 1)

    def window(self, most: int = WINDOW_ROWS) -> int:
        """How many rows to hold at once. It goes by powers of two, so rough sizes agree."""
        rows = min(most, 1 << max(SIZES.window_bytes // self.row_bytes, 1).bit_length() - 1)
        return max(rows // self.window_parts, 1)
