"""Files that are counted as they are read.

Rows have their positions in the order in which this process has come to their files, so those mean
nothing outside it. A row's `index` is its file's number times 2**32, plus its place there.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data.datatypes import SchemaConflictError
from pipeline.data.rows import Rows
from pipeline.planning.context import Context
from pipeline.planning.order import files_mark
from pipeline.planning.origins import Origins
from pipeline.stage.source import BlockSource, Piece
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import Found
from pipeline.util.integers import ENDLESS, Ints, find, generator, offsets, span
from pipeline.util.memo import Guard, Recent
from stages.files.file_set import Files, Shard
from stages.files.file_shards import FileShards

FILE_ROWS = 2**32
"""How many values of `index` each file has."""


class LazyListing(Files):
    """The files that have been counted so far, each with the columns and types of the first.

    `count` gives the shard of each of some files, by their numbers, or None if it has no rows.
    `table` makes one table of some shards.
    """

    def __init__(
        self,
        found: Sequence[Found],
        count: Callable[[Sequence[int]], list[Shard | None]],
        table: Callable[[list[Shard]], Any],
    ) -> None:
        self.found, self._count, self._table = found, count, table
        self.numbers: list[int] = []  # of the counted files that have rows
        self.counted: list[Shard] = []
        self.places: dict[int, int | None] = {}  # for each counted file, its place in those lists
        self._first_blocks, self._tables, self._guard = offsets([]), Recent(64), Guard()
        self.skipped = list[str]()
        for number in range(len(found)):
            if not self.counted:
                self.count_files([number])

    def count_files(self, numbers: Iterable[int]) -> None:
        """Count those of some files that have not been."""
        with self._guard:
            new = [number for number in dict.fromkeys(numbers) if number not in self.places]
            for number, shard in zip(new, self._count(new) if new else (), strict=True):
                if shard is not None:
                    self._require_fit(shard)
                    self.numbers.append(number)
                    self.counted.append(shard)
                    blocks = self._first_blocks[-1] + len(shard.footer.groups)
                    self._first_blocks = np.append(self._first_blocks, blocks)
                self.places[number] = None if shard is None else len(self.counted) - 1

    @property
    def names(self) -> list[str]:
        """The columns."""
        return list(self._with_first(0).names)

    def sizes(self) -> Sequence[int]:
        return self.counted[0].footer.groups

    def describe(self) -> Mapping[str, Any]:
        """The first file stands for all."""
        first = self._with_first(0).describe()
        return {
            **first,
            "files": first["files"][:1],
            "contents": first["contents"][:1],
            "take": False,
        }

    def widest_row_bytes(self) -> int:
        return int(self._with_first(0).widest_row_bytes())

    def read(self, block: int, columns: Sequence[str] | None) -> Iterable[Piece]:
        place, group = (int(each[0]) for each in find(self._first_blocks, span(block, block + 1)))
        pieces: Iterable[Piece] = self._with_first(place).read(len(self.sizes()) + group, columns)
        return pieces

    def version(self, block: int) -> str:
        return self.identity(int(find(self._first_blocks, span(block, block + 1))[0][0]))

    def identity(self, number: int) -> str:
        return str(self._with_first(number).identity(1))

    def _with_first(self, place: int) -> Any:
        """A table of the first file and another, in which that has the first one's columns."""
        return self._tables(self._pair, place)

    def _pair(self, place: int) -> Any:
        return self._table([self.counted[0], self.counted[place]])

    def _require_fit(self, shard: Shard) -> None:
        if not self.counted or shard.footer.schema == self.counted[0].footer.schema:
            return
        first, both = self._with_first(0), self._table([self.counted[0], shard])
        for name, kind in both.types.items():
            if name not in first.types:
                problem = f"has a column {name!r}"
            elif kind != first.types[name]:
                problem = f"needs the type {kind} for {name!r}"
            else:
                continue
            raise SchemaConflictError(
                f"{shard.file.name} {problem}, but with lazy=True all files have the columns and "
                f"types of the first, {self.counted[0].file.name}. Name those to read in columns, "
                "or leave lazy out."
            )


class LazyShards(FileShards):
    """It gains a shard for each file that is counted."""

    index_is_position = False
    files: LazyListing

    def __init__(self, source: BlockSource, files: LazyListing) -> None:
        super().__init__(source, files)
        self._guard, self.sample_rows = Guard(), int(self.shard_bounds[-1])
        self._all_names = np.array([found.file.name for found in files.found], object)
        self.file_bytes = np.array([found.file.size or 0 for found in files.found], np.int64)
        rows_a_byte = self.sample_rows / self.file_bytes[files.numbers[0]]
        self.expected_rows = np.ceil(self.file_bytes * rows_a_byte).astype(np.int64).clip(min=1)
        self.size_bound, self.first_indices = ENDLESS, np.array(files.numbers[:1]) * FILE_ROWS
        self.layout = self.layout.but(
            source_rows=int(self.expected_rows.sum()),
            source_blocks=len(files.found),
            lazy_files=self,
            index_limit=len(files.found) * FILE_ROWS,
            is_plain=False,
        )
        # Only the first file's content is known without reading all of them.
        marks = [digest(size) for size in self.file_bytes.tolist()]
        marks[files.numbers[0]] = files.counted[0].footer.digest
        self.order_key = {"lazy": True, "files": files_mark(self._all_names.tolist(), marks)}

    def count(self, limit: int) -> int:
        return min(int(self.shard_bounds[-1]), limit)

    def count_files(self, numbers: Sequence[int], context: Context | None = None) -> None:
        """Give some files their places among the rows."""
        if context and any(number not in self.files.places for number in numbers):
            context.about_to_read()
        self.files.count_files(numbers)
        with self._guard:
            known = len(self.shard_bounds) - 1
            if new := self.files.counted[known:]:
                sizes = np.concatenate([shard.footer.groups for shard in new]).astype(np.int64)
                groups = np.cumsum([len(shard.footer.groups) for shard in new])
                numbers = self.files.numbers[: known + len(new)]
                self.first_indices, self._names = (
                    np.array(numbers) * FILE_ROWS,
                    self._all_names[numbers],
                )
                self.group_bounds = np.append(
                    self.group_bounds, self.count(ENDLESS) + sizes.cumsum()
                )
                self.first_groups = np.append(self.first_groups, self.first_groups[-1] + groups)
                self.shard_bounds = self.group_bounds[self.first_groups]

    def places(self, numbers: Sequence[int]) -> tuple[Ints, Ints]:
        """Where the rows of some counted files begin, and how many each has."""
        shards = [self.files.places[number] for number in numbers]
        edges = [(0, 0) if n is None else self.shard_bounds[n : n + 2] for n in shards]
        starts, stops = np.array(edges, np.int64).reshape(-1, 2).T
        return starts, stops - starts

    def dealt(self, draw: tuple[Any, ...]) -> Ints:
        """Each file's rank: in a random order, it goes to the one that has the fewest bytes.

        `draw` is the number of ranks, followed by seeds.
        """
        loads, sizes = [(0, rank) for rank in range(draw[0])], self.file_bytes.tolist()
        ranks = np.empty(len(sizes), np.int64)
        for file in generator("deal", *draw[1:]).permutation(len(sizes)).tolist():
            load, ranks[file] = loads[0]
            heapq.heapreplace(loads, (load + sizes[file], loads[0][1]))
        return ranks

    def has_rows(self, index: Ints) -> np.ndarray:
        """See `LazyFiles`."""
        return np.asarray(index % FILE_ROWS < self._rows_in_files_of(index))

    def share_of(self, index: Ints) -> float:
        """See `LazyFiles`."""
        each = self.file_bytes[index // FILE_ROWS] / self._rows_in_files_of(index)
        return float(each.sum() / self.file_bytes.sum())

    def labelled(self, rows: Rows) -> Rows:
        return super().labelled(Rows.at(self._index(rows.index), rows.columns))

    def trace(self, positions: Ints) -> Origins:
        index = self._index(positions)
        return Origins.of(index, self._files_of(index), index % FILE_ROWS)

    def notes(self) -> Mapping[str, int | str]:
        return {"files": f"{len(self.file_bytes):,}, counted as they are read"}

    def _rows_in_files_of(self, index: Ints) -> Ints:
        numbers, which = np.unique(index // FILE_ROWS, return_inverse=True)
        self.count_files(numbers.tolist())
        return self.places(numbers.tolist())[1][which]

    def _index(self, positions: Ints) -> Ints:
        shards, rows = find(self.shard_bounds, positions)
        return np.asarray(self.first_indices[shards] + rows)

    def _files_of(self, index: Ints) -> Any:
        return self._all_names[index // FILE_ROWS]
