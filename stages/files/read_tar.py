"""Reading WebDataset shards."""

from __future__ import annotations

import collections
import io
import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.spans import take_runs
from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.listing import Found
from pipeline.util.integers import Ints, find, groups, offsets
from pipeline.util.memo import Recent
from stages.files.footers import Footer, Format, encode_schema, sample_digest
from stages.files.foreign import BadFileError
from stages.files.schemas import union
from stages.files.source import FileSource
from stages.files.streams import GROUP_BYTES, opened
from stages.files.tar_members import members

KEY = "__key__"

_UNPACKED_BYTES = 2**20  # of a compressed file at a time

_Place = tuple[int, int]  # where a member's content is, and its size
_Sample = tuple[str, int, dict[str, _Place]]  # its key, its first byte, and its extensions' places


class ReadTar(FileSource):
    """The samples of WebDataset shards, which may be compressed. Options as `ReadParquet`.

    Neighbouring members whose names agree up to the first dot make a row. It has that part as
    `__key__`, and each member's bytes under the rest of its name, such as `jpg` or `seg.png`.
    """

    def _format(self) -> Format:
        return _Tar()


class _Tar(Format):
    """`Footer.offsets` has each block's first byte, then the end. A compressed file has none."""

    name = "a tar archive"
    reader = "ReadTar"
    indexed = True

    def __init__(self) -> None:
        self._edges = Recent(2**20)

    def among(self, found: list[Found]) -> list[Found]:
        """Tools leave a table or an index under the name of each shard."""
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
            for key, start, places in _samples(file, stream, whole=True):
                if places.keys().isdisjoint(seen.setdefault(key, tuple(places))):
                    raise BadFileError(
                        f"The members of {key} lie apart in {file.name}. Make it with "
                        "tar --sort=name"
                    )
                if start - edges[-1] >= GROUP_BYTES and stream.seekable():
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
            archive = file.system.read(file, *footer.offsets[group : group + 2])
            yield _piece(archive, _samples_in(file, archive), names)
            return
        with opened(file) as stream:
            rest = b""
            while more := stream.read(max(_UNPACKED_BYTES, len(rest))):
                samples = _samples_in(file, rest := rest + more)
                if len(samples) > 1:
                    _, start, _ = samples.pop()  # the last may go on
                    piece, rest = _piece(rest, samples, names), rest[start:]
                    yield piece
            yield _piece(rest, _samples_in(file, rest), names)

    def has_whole_blocks(self, footer: Footer) -> bool:
        return not footer.offsets

    def can_take(self, file: File, footer: Footer) -> bool:
        return bool(footer.offsets)

    def take(
        self, file: File, footer: Footer, rows: Ints, names: Collection[str]
    ) -> Iterator[Piece]:
        blocks, within = find(offsets(footer.groups), rows)
        archive, samples = bytearray(), list[_Sample]()
        for block, at in groups(blocks):
            edges = self._edges(_edges, (file, *footer.offsets[block : block + 2]))
            for row in within[at].tolist():
                content = file.system.read(file, int(edges[row]), int(edges[row + 1]))
                samples += _samples_in(file, content, len(archive))
                archive += content
        yield _piece(archive, samples, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _samples(file: File, stream: Any, at: int = 0, whole: bool = False) -> Iterator[_Sample]:
    """Hidden files and those without an extension belong to none. Arguments as `members`."""
    key, first, places = "", at, dict[str, _Place]()
    for start, name, content, size, is_link in members(stream, at, whole):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        if not stem or not extension:
            continue
        if (own := folder + slash + stem) != key:
            if places:
                yield key, first, places
            key, first, places = own, start, {}
        if is_link:
            raise BadFileError(
                f"{file.name} has no content for {name}. Make it with tar -h --hard-dereference"
            )
        if (extension := extension.lower()) in places:
            raise BadFileError(f"{file.name} has two members of one name in the sample {key}")
        places[extension] = content, size
    if places:
        yield key, first, places


def _samples_in(file: File, content: bytes, at: int = 0) -> list[_Sample]:
    return list(_samples(file, io.BytesIO(content), at))


def _edges(block: tuple[Any, ...]) -> Ints:
    """Where each sample of a block starts in its file, and where the last one stops."""
    file, start, stop = block
    with opened(file) as stream:
        stream.seek(start)
        starts = (first for _, first, _ in _samples(file, stream, start))
        return np.array([*itertools.takewhile(lambda at: at < stop, starts), stop])


def _piece(archive: bytes | bytearray, samples: list[_Sample], names: Collection[str]) -> Piece:
    """Some samples of a part of an archive. Their bytes are copied once, and without the GIL."""
    return {
        name: pa.array([key for key, _, _ in samples], pa.string())
        if name == KEY
        else _contents(archive, [places.get(name) for _, _, places in samples])
        for name in names
    }


def _contents(archive: bytes | bytearray, places: list[_Place | None]) -> pa.Array:
    numbers = itertools.chain.from_iterable(place or (0, 0) for place in places)
    starts, sizes = np.fromiter(numbers, np.int64).reshape(-1, 2).T
    if (starts + sizes > len(archive)).any():
        raise pa.ArrowInvalid("it ends within a member")
    joined = take_runs(np.frombuffer(archive, np.uint8), starts, sizes)
    present = pa.array(map(bool, places), pa.bool_()).buffers()[1] if None in places else None
    buffers = [present, pa.py_buffer(offsets(sizes)), pa.py_buffer(joined)]
    return pa.Array.from_buffers(pa.large_binary(), len(places), buffers)
