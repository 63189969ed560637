"""Reading WebDataset shards."""

from __future__ import annotations

import collections
import io
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import Found
from pipeline.util.integers import Ints
from pipeline.util.memo import Recent
from pipeline.util.sizes import SIZES
from stages.files.footer_store import Footer
from stages.files.footers import Format, by_group, encode_schema, sample_digest
from stages.files.foreign import BadFileError
from stages.files.schemas import union
from stages.files.source import LazyOrNot
from stages.files.streams import opened
from stages.files.tar_samples import KEY, Sample, piece_of, pieces_in, samples_in

_MOST_BYTES_READ_WHOLE = 8 * 2**20


class ReadTar(LazyOrNot):
    """The samples of WebDataset shards, which may be compressed. Options as `ReadParquet`.

    Neighbouring members whose names agree up to the first dot make a row. It has that part as
    `__key__`, and each member's bytes under the rest of its name, such as `jpg` or `seg.png`.
    """

    def _format(self) -> Format:
        return Tar()


class Tar(Format):
    """`Footer.offsets` has each block's first byte, then the end. A compressed file has none."""

    name = "a tar archive"
    reader = "ReadTar"
    key = "without notes"  # older footers count members such as `__meta__/a.json` as samples
    indexed = True
    most_columns = 2000  # each name with a dot before its extension makes another

    def __init__(self) -> None:
        self._edges = Recent(2**20)

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        """Tools leave a table or an index under the name of each shard."""
        found = super().find(patterns, options)
        stems = {
            each.file.path.removesuffix(".tar") for each in found if each.file.path.endswith(".tar")
        }

        def is_companion(path: str) -> bool:
            stem, _, suffix = path.rpartition(".")
            return suffix in ("parquet", "idx", "index") and stem.removesuffix(".tar") in stems

        return [each for each in found if each.root is None or not is_companion(each.file.path)]

    def footer(self, file: File) -> Footer:
        sizes, edges, weights = [0], [0], collections.defaultdict(int, {KEY: 0})
        seen: dict[str, tuple[str, ...]] = {}  # the extensions of each key's first sample
        with opened(file) as stream:
            for key, start, places in samples_in(file, stream, whole=True):
                if places.keys().isdisjoint(seen.setdefault(key, tuple(places))):
                    raise BadFileError(
                        f"The members of {key} lie apart in {file.name}. Make it from a folder, "
                        "with tar --sort=name"
                    )
                if start - edges[-1] >= SIZES.block_bytes and stream.seekable():
                    sizes.append(0)
                    edges.append(start)
                sizes[-1] += 1
                weights[KEY] += len(key)
                for extension, (_, size) in places.items():
                    weights[extension] += size
            edges = [*edges, file.size or 0] if stream.seekable() else []
        schema = pa.schema(
            {name: pa.string() if name == KEY else pa.large_binary() for name in weights}
        )
        each = [-(-weight // max(sum(sizes), 1)) for weight in weights.values()]
        return Footer(sizes, each, encode_schema(schema), sample_digest(file, sizes), edges)

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        if footer.offsets:
            yield _piece_between(file, [footer.offsets[group : group + 2]], names)
            return
        with opened(file) as stream:
            yield from pieces_in(file, stream, names)

    def has_whole_blocks(self, footer: Footer) -> bool:
        return not footer.offsets

    def can_take(self, file: File, footer: Footer) -> bool:
        return bool(footer.offsets)

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        ranges = []
        for block, within in by_group(footer, rows):
            edges = self._edges(_edges, (file, *footer.offsets[block : block + 2]))
            ranges += [edges[row : row + 2].tolist() for row in within]
        yield _piece_between(file, ranges, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _piece_between(file: File, ranges: list[list[int]], names: Collection[str]) -> Piece:
    """The samples in some ranges of bytes. Of a long range, only the wanted members are read."""
    parts, samples, size = list[bytes](), list[Sample](), 0
    for start, stop in ranges:
        if stop - start <= _MOST_BYTES_READ_WHOLE:
            parts.append(file.system.read(file, start, stop))
            samples += samples_in(file, io.BytesIO(parts[-1]), size)
            size += len(parts[-1])
            continue
        for key, first, places in _samples_between(file, start, stop):
            samples.append((key, first, {}))
            for name in places.keys() & names:
                at, length = places[name]
                parts.append(file.system.read(file, at, at + length) if length else b"")
                samples[-1][2][name], size = (size, length), size + length
    return piece_of(b"".join(parts), samples, names)


def _samples_between(file: File, start: int, stop: int) -> list[Sample]:
    """The samples in a range of bytes, from their headers alone."""
    with opened(file) as stream:
        stream.seek(start)
        return list(
            itertools.takewhile(lambda each: each[1] < stop, samples_in(file, stream, start))
        )


def _edges(block: tuple[Any, ...]) -> Ints:
    """Where each sample of a block starts in its file, and where the last one stops."""
    return np.array([*(first for _, first, _ in _samples_between(*block)), block[-1]])
