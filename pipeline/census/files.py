"""The stored form of a census. Every byte is checked when it is read.

A shard whose facts are all known has one file: a header with running totals, then blocks of facts
that can be read singly. Until then it has a folder of pieces, each with the facts of some rows.

If the functions read files or variables as they ran, all that is in a subfolder. A list beside the
subfolder has hashes of what they read, and the subfolder is used only while those hold.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.storage import reads
from pipeline.storage.arrays import decode, digest_of, encode
from pipeline.storage.fingerprint import digest
from pipeline.storage.folder import Folder, census_folder
from pipeline.storage.reads import Hashes
from pipeline.storage.seals import seal, seal_json, unseal, unseal_json
from pipeline.util.integers import Ints, distinct, offsets, span
from pipeline.util.sizes import SIZES
from pipeline.util.warning import CostWarning, warn

FORMAT = 2
_LIST = ".json"
_LENGTH_BYTES = 4
_USUAL_HEADER_BYTES = 8192


class Header(NamedTuple):
    """What can be known of a shard's facts without reading them."""

    digest: str  # of the values
    offsets: Ints  # of the blocks in the file, then its end
    edges: Ints  # the first row of each row group and block, then the number of rows
    totals: Ints  # `running_totals` at those rows


def running_totals(facts: pa.Array) -> Ints:
    """Before each fact and after the last: their sum, and how many are not 0."""
    counts = _counts(facts)
    return np.column_stack([offsets(counts), offsets(counts != 0)])


def total_of(facts: pa.Array) -> tuple[int, int]:
    """The last of `running_totals`."""
    counts = _counts(facts)
    return int(counts.sum(dtype=np.int64)), int(np.count_nonzero(counts))


def _counts(facts: pa.Array) -> np.ndarray:
    if not pa.types.is_integer(facts.type):
        return np.zeros(len(facts), np.int64)
    return np.asarray((facts.fill_null(0) if facts.null_count else facts).to_numpy())


class CensusFiles:
    """The files of one fact. Without a key, or a folder that can be written, they are in memory."""

    def __init__(
        self, key: str | None, read: Callable[[], Hashes] = dict, then: Hashes | None = None
    ) -> None:
        """`read` gives what the functions have read. `then` stands in for the present content."""
        self._root = None if key is None else census_folder() / f"census-v{FORMAT}" / key
        self._in_memory: dict[str, bytes] = {}
        self._read_so_far, self._then = read, then
        self._lists: dict[str, Hashes] = {}  # those that hold, by the name of their subfolder
        self.writable = key is not None
        self.remote = bool(self._root and self._root.remote)
        self.refresh()

    def refresh(self) -> None:
        """See what other processes have stored meanwhile."""
        found: dict[str, Any] = {}  # the folder that has each shard's file or pieces
        if self._root is not None:
            found = dict.fromkeys(self._root.names(), self._root)
            for name in sorted(n.removesuffix(_LIST) for n in found if n.endswith(_LIST)):
                hashes = unseal_json(self._root.read(name + _LIST), name)
                if hashes is not None and not reads.changed(hashes, self._then):
                    self._lists[name] = hashes
                    found |= dict.fromkeys((self._root / name).names(), self._root / name)
        self._names = found

    def reads(self) -> dict[str, str]:
        """The files and variables that the known facts depend on."""
        return reads.merged([*self._lists.values(), self._read_so_far()])

    def has(self, shard: str) -> bool:
        """Whether any of a shard's facts are stored."""
        return shard in self._names or f"{shard}.facts" in self._names

    def show(self, shard: str) -> str:
        """Where a shard's facts are, for a message."""
        return f"{self._names.get(f'{shard}.facts', self._root)}/{shard}.facts"

    def header(self, shard: str) -> Header | None:
        """The header of a shard whose facts are all there."""
        name = f"{shard}.facts"
        if name not in self._names and name not in self._in_memory:
            return None
        head = self._read(name, 0, _USUAL_HEADER_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
        if len(head) == _USUAL_HEADER_BYTES < end:
            head = self._read(name, 0, end)
        if (content := unseal(head[_LENGTH_BYTES:end], shard)) is None:
            return None
        mark, bounds, edges, *totals = json.loads(content)
        return Header(mark, np.array(bounds) + end, np.array(edges), np.array(totals).T)

    def block(self, shard: str, header: Header, number: int) -> pa.Array | None:
        """One block of a shard's facts, or None if it is damaged or gone."""
        sealed = self._read(f"{shard}.facts", *header.offsets[number : number + 2].tolist())
        content = unseal(sealed, f"{shard} {number}")
        return None if content is None else decode(content).column(0)

    def write_whole(self, shard: str, facts: pa.Array, group_starts: Ints) -> None:
        """Store all of a shard's facts, in place of its pieces."""
        starts = span(0, len(facts), SIZES.census_block_rows)
        blocks = [
            seal(encode(fact=facts.slice(start, SIZES.census_block_rows)), f"{shard} {number}")
            for number, start in enumerate(starts.tolist())
        ]
        edges = distinct(np.concatenate([starts, group_starts, [len(facts)]]))
        bounds, totals = offsets(list(map(len, blocks))), running_totals(facts)[edges]
        fields = [digest_of(facts), bounds.tolist(), edges.tolist(), *totals.T.tolist()]
        header = seal(json.dumps(fields).encode(), shard)
        content = b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *blocks])
        folder = self._target()
        if not self._write(folder, f"{shard}.facts", content):
            self._in_memory[f"{shard}.facts"] = content
        elif shard in self._names:
            (self._names[shard] / shard).clear()
        self._names[f"{shard}.facts"] = folder

    def discard_whole(self, shard: str) -> None:
        """Delete a shard's file, which is damaged."""
        if folder := self._names.pop(f"{shard}.facts", None):
            folder.delete(f"{shard}.facts")

    def pieces(self, shard: str) -> dict[str, pa.RecordBatch]:
        """The intact pieces of a shard by name, each with the columns `row` and `fact`."""
        found = {}
        if shard in self._names:
            folder = self._names[shard] / shard
            for name in sorted(folder.names()):
                if (content := unseal(folder.read(name), f"{shard} {name}")) is None:
                    folder.delete(name)
                else:
                    found[name] = decode(content)
        return found

    def write_piece(self, shard: str, content: bytes, replaced: list[str]) -> str | None:
        """Store a piece, and delete others that it includes. Returns its name if that worked."""
        target = self._target()
        name, folder = f"{uuid.uuid4().hex}.piece", target and target / shard
        if not folder or not self._write(folder, name, seal(content, f"{shard} {name}")):
            return None
        self._names[shard] = target
        for old in replaced:
            folder.delete(old)
        return name

    def _read(self, name: str, start: int, end: int) -> bytes:
        folder = self._names.get(name)
        if name in self._in_memory or folder is None:
            return self._in_memory.get(name, b"")[start:end]
        return folder.read(name, start, end) or b""

    def _target(self) -> Folder | None:
        """The folder for facts that depend on all that has been read so far."""
        if self._root is None or not (hashes := self.reads()):
            return self._root
        name = f"reads-{digest(hashes)}"
        if name not in self._lists:
            self._write(self._root, name + _LIST, seal_json(hashes, name))
            self._lists[name] = hashes
        return self._root / name

    def _write(self, folder: Folder | None, name: str, content: bytes) -> bool:
        if folder is None or not self.writable:
            return False
        try:
            folder.write(name, content)
        except FileNotFoundError:  # another process has just cleared the folder of pieces
            return False
        except OSError as error:
            self.writable = False
            warn(
                CostWarning,
                f"The census is kept in memory only, since {census_folder()} cannot be written "
                f"({error.strerror or type(error).__name__}). Set EVENFEED_CACHE to another place.",
            )
        return self.writable
