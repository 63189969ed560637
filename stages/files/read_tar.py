"""Reading WebDataset shards."""

from __future__ import annotations

import collections
import io
import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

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
from stages.files.tar_members import Member, members

KEY = "__key__"

_UNPACKED_BYTES = 2**20  # of a compressed file at a time


class _Sample(NamedTuple):
    key: str
    start: int
    extensions: list[str]
    members: list[Member]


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
        self._places = Recent(2**20)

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
        seen: dict[str, list[str]] = {}
        with opened(file) as stream:
            for sample in _samples(stream, whole=True):
                _require_sound(file, sample, seen.setdefault(sample.key, sample.extensions))
                if sample.start - edges[-1] >= GROUP_BYTES and stream.seekable():
                    sizes.append(0)
                    edges.append(sample.start)
                sizes[-1] += 1
                weights[KEY] += len(sample.key)
                for extension, member in zip(sample.extensions, sample.members, strict=True):
                    weights[extension] += member.size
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
            yield _piece(archive, list(_samples(io.BytesIO(archive))), names)
            return
        with opened(file) as stream:
            rest = b""
            while more := stream.read(max(_UNPACKED_BYTES, len(rest))):
                samples = list(_samples(io.BytesIO(rest := rest + more)))
                if len(samples) > 1:  # the last may go on
                    piece, rest = _piece(rest, samples[:-1], names), rest[samples[-1].start :]
                    yield piece
            yield _piece(rest, list(_samples(io.BytesIO(rest))), names)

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
            edges = self._places(_places, (file, *footer.offsets[block : block + 2]))
            for row in within[at].tolist():
                content = file.system.read(file, int(edges[row]), int(edges[row + 1]))
                samples += _samples(io.BytesIO(content), len(archive))
                archive += content
        yield _piece(archive, samples, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _samples(stream: Any, at: int = 0, whole: bool = False) -> Iterator[_Sample]:
    """Hidden files and those without an extension belong to none."""
    sample = None
    for member in members(stream, at, whole):
        folder, slash, base = member.name.rpartition("/")
        stem, _, extension = base.partition(".")
        if not stem or not extension:
            continue
        key = folder + slash + stem
        if sample is None or key != sample.key:
            if sample is not None:
                yield sample
            sample = _Sample(key, member.start, [], [])
        sample.extensions.append(extension.lower())
        sample.members.append(member)
    if sample is not None:
        yield sample


def _require_sound(file: File, sample: _Sample, earlier: list[str]) -> None:
    """`earlier` has the extensions of the first sample with this key, which may be this one."""
    for member in sample.members:
        if member.is_link:
            raise BadFileError(
                f"{file.name} has no content for {member.name}. Make it with "
                "tar -h --hard-dereference"
            )
    extensions = set(sample.extensions)
    if len(extensions) < len(sample.extensions):
        raise BadFileError(f"{file.name} has two members of one name in the sample {sample.key}")
    if extensions.isdisjoint(earlier):
        raise BadFileError(
            f"The members of {sample.key} lie apart in {file.name}. Make it with tar --sort=name"
        )


def _places(block: tuple[Any, ...]) -> Ints:
    """Where each sample of a block starts in its file, and where the last one stops."""
    file, start, stop = block
    with opened(file) as stream:
        stream.seek(start)
        starts = (sample.start for sample in _samples(stream, start))
        return np.array([*itertools.takewhile(lambda at: at < stop, starts), stop])


def _piece(archive: bytes | bytearray, samples: list[_Sample], names: Collection[str]) -> Piece:
    """Some samples of a part of an archive. Their bytes are copied once, and without the GIL."""
    if samples and (last := samples[-1].members[-1]).at + last.size > len(archive):
        raise pa.ArrowInvalid("it ends within a member")
    rows = [dict(zip(sample.extensions, sample.members, strict=True)) for sample in samples]
    return {
        name: pa.array([sample.key for sample in samples], pa.string())
        if name == KEY
        else _contents(archive, [row.get(name) for row in rows])
        for name in names
    }


def _contents(archive: bytes | bytearray, column: list[Member | None]) -> pa.Array:
    places = [(member.at, member.size) if member else (0, 0) for member in column]
    starts, sizes = np.array(places, np.int64).reshape(-1, 2).T
    joined = take_runs(np.frombuffer(archive, np.uint8), starts, sizes)
    present = pa.array(map(bool, column), pa.bool_())
    buffers = [present.buffers()[1], pa.py_buffer(offsets(sizes)), pa.py_buffer(joined)]
    return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
