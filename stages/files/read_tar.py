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
from stages.files.tar_members import Member, members

KEY = "__key__"

_Sample = tuple[str, list[tuple[str, Member]]]  # a key, and each member with its extension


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
        sizes, edges, weights = [0], [0], collections.Counter({KEY: 0})
        seen: dict[str, list[str]] = {}
        with opened(file) as stream:
            for key, parts in _samples(stream, (), whole=True):
                extensions = [extension for extension, _ in parts]
                _require_sound(file, (key, parts), seen.setdefault(key, extensions))
                if stream.seekable() and parts[0][1].start - edges[-1] >= GROUP_BYTES:
                    sizes.append(0)
                    edges.append(parts[0][1].start)
                sizes[-1] += 1
                weights.update({KEY: len(key), **{name: member.size for name, member in parts}})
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
            start, stop = footer.offsets[group : group + 2]
            yield _piece_of(file.system.read(file, start, stop), names)
            return
        with opened(file) as stream:
            samples = _samples(stream, names)
            while some := list(itertools.islice(samples, rows)):
                yield _piece(some, names)

    def has_whole_blocks(self, footer: Footer) -> bool:
        return not footer.offsets

    def can_take(self, file: File, footer: Footer) -> bool:
        return bool(footer.offsets)

    def take(
        self, file: File, footer: Footer, rows: Ints, names: Collection[str]
    ) -> Iterator[Piece]:
        blocks, within = find(offsets(footer.groups), rows)
        found: list[_Sample] = []
        for block, at in groups(blocks):
            edges = self._places(_places, (file, *footer.offsets[block : block + 2]))
            for row in within[at].tolist():
                content = file.system.read(file, int(edges[row]), int(edges[row + 1]))
                found += _samples(io.BytesIO(content), names)
        yield _piece(found, names)

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        return union(named, names)


def _split(name: str) -> tuple[str, str]:
    """A member's key and extension. Hidden files and those without an extension have none."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower() if stem else ""


def _samples(stream: Any, names: Collection[str], whole: bool = False) -> Iterator[_Sample]:
    key, parts = "", list[tuple[str, Member]]()
    wanted = (lambda name: _split(name)[1] in names) if names else None
    for member in members(stream, wanted, whole):
        own, extension = _split(member.name)
        if not extension:
            continue
        if own != key and parts:
            yield key, parts
            parts = []
        key = own
        parts.append((extension, member))
    if parts:
        yield key, parts


def _require_sound(file: File, sample: _Sample, earlier: list[str]) -> None:
    """`earlier` has the extensions of the first sample with this key, which may be this one."""
    key, parts = sample
    extensions = {extension for extension, _ in parts}
    if link := next((member.name for _, member in parts if member.is_link), None):
        raise BadFileError(
            f"{file.name} has no content for {link}. Make it with tar -h --hard-dereference"
        )
    if len(extensions) < len(parts):
        raise BadFileError(f"{file.name} has two members of one name in the sample {key}")
    if extensions.isdisjoint(earlier):
        raise BadFileError(
            f"The members of {key} lie apart in {file.name}. Make it with tar --sort=name"
        )


def _places(block: tuple[Any, ...]) -> Ints:
    """Where each sample of a block starts in its file, and where the last one stops."""
    file, start, stop = block
    with opened(file) as stream:
        stream.seek(start)
        starts = (start + parts[0][1].start for _, parts in _samples(stream, ()))
        return np.array([*itertools.takewhile(lambda at: at < stop, starts), stop])


def _piece_of(archive: bytes, names: Collection[str]) -> Piece:
    """The samples in a part of an archive. Their bytes are copied once, and without the GIL."""
    samples = list(_samples(io.BytesIO(archive), ()))
    if any(parts[-1][1].at + parts[-1][1].size > len(archive) for _, parts in samples[-1:]):
        raise pa.ArrowInvalid("it ends within a member")
    return _piece(samples, names, np.frombuffer(archive, np.uint8))


def _piece(samples: list[_Sample], names: Collection[str], archive: Any = None) -> Piece:
    rows, keys = [dict(parts) for _, parts in samples], [key for key, _ in samples]
    return {
        name: pa.array(keys, pa.string())
        if name == KEY
        else _contents([row.get(name) for row in rows], archive)
        for name in names
    }


def _contents(column: list[Member | None], archive: np.ndarray | None) -> pa.Array:
    """The bytes of some members, which lie in an archive, or else have been read."""
    places = [(member.at, member.size) if member else (0, 0) for member in column]
    starts, sizes = np.array(places, np.int64).reshape(-1, 2).T
    joined: Any
    if archive is None:
        joined = b"".join(member.content or b"" for member in column if member)
    else:
        joined = take_runs(archive, starts, sizes)
    present = pa.array(map(bool, column), pa.bool_())
    buffers = [present.buffers()[1], pa.py_buffer(offsets(sizes)), pa.py_buffer(joined)]
    return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
