"""A format of files, and finding out what each of them holds."""

from __future__ import annotations

import base64
import functools
import sys
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.stage.source import Piece
from pipeline.storage.files import File
from pipeline.storage.fingerprint import digest
from pipeline.storage.listing import BESIDE_SHARDS, Found, find_files
from pipeline.util import jobs
from pipeline.util.distributed import Team
from pipeline.util.integers import find, groups, offsets
from stages.files.footer_store import Footer, FooterStore
from stages.files.foreign import BadFileError, diagnosis
from stages.files.schemas import unify

_SAMPLE_BYTES = 4096


class Format:
    """How to index and read one kind of file. `FileSource` does the rest."""

    name: str  # for messages
    reader: str  # the stage that takes it
    ignored = BESIDE_SHARDS
    key: Any = None  # the options that its footers depend on
    most_columns = sys.maxsize  # over all files, where any row may lack any column
    all_partition_keys = True  # whether those that `columns` does not name become columns too
    may_have_no_bytes = False  # whether a file without any is one without rows, and no fault
    typed_when_empty = False  # writers often do not know the types when there are no rows
    is_columnar = False  # whether a column can be read without the others
    indexed = False  # whether a footer takes a pass over the file, which ranks should share
    indexed_in_python = True  # whether that needs processes to use several cores

    def footer(self, file: File) -> Footer:
        """Describe a file, or raise a `BadFileError` or one of pyarrow's errors."""
        raise NotImplementedError

    def batches(
        self, file: File, footer: Footer, group: int, names: Collection[str], rows: int
    ) -> Generator[Piece, None, None]:
        """At least the named columns of a row group, about `rows` at a time."""
        raise NotImplementedError

    def find(self, patterns: Sequence[str], options: Mapping[str, Any]) -> list[Found]:
        """The shards that some paths mean."""
        return find_files(patterns, options, self.ignored)

    def examine(self, files: Sequence[File], store: FooterStore, team: Team) -> Sequence[Any]:
        """Each file's footer, or a `BadFileError`."""
        return read_footers(files, self, store, team)

    def value_key(self, footer: Footer) -> list[Any]:
        """The options that change a file's values, unless its footer's digest has them already."""
        return []

    def lengths(self, file: File, footer: Footer, group: int) -> Any:
        """The length of each list in a row group of one column, if an index tells."""
        return None

    def has_whole_blocks(self, footer: Footer) -> bool:
        """Whether a file can be read only from its start."""
        return False

    def can_take(self, file: File, footer: Footer) -> bool:
        """Whether `take` works for a local file."""
        return False

    def take(
        self, file: File, footer: Footer, rows: list[int], names: Collection[str]
    ) -> Iterator[Piece]:
        """At least the named columns of the rows with these ascending numbers."""
        raise NotImplementedError

    def unify(self, named: Any, names: Sequence[str] | None) -> pa.Schema:
        """The schema for files with these names and types."""
        return unify(named, names)

    def cast(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        """A column of one file, in the type that it has among all of them."""
        if column.type == kind:
            return column
        if pa.types.is_null(column.type):
            return pa.nulls(len(column), kind)
        if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(kind):
            column = column.dictionary_decode()
        return column.cast(kind)


def encode_schema(schema: pa.Schema) -> str:
    """A schema as text, without its writer's notes."""
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


@functools.lru_cache(64)
def decode_schema(text: str) -> pa.Schema:
    """The inverse of `encode_schema`."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def sample_digest(file: File, *facts: Any) -> str:
    """Stands for the content of a file that has no footer: some of its bytes, and some facts."""
    size = file.size or 0
    starts = (0, size // 2, max(size - _SAMPLE_BYTES, 0))
    samples = [
        file.system.read(file, at, min(at + _SAMPLE_BYTES, size)) if size else b"" for at in starts
    ]
    return digest([size, *facts, list(map(digest, samples))])


def by_group(footer: Footer, rows: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Each row group that holds some of a file's rows, with those rows' places in it."""
    if len(footer.groups) == 1:
        yield 0, rows
        return
    numbers, within = find(offsets(footer.groups), np.array(rows))
    for group, at in groups(numbers):
        yield group, within[at].tolist()


def is_damage(error: Exception) -> bool:
    """Whether an error is about a file's content. pyarrow raises a bare OSError for some."""
    if type(error) is OSError:
        return error.errno is None
    return isinstance(error, pa.ArrowException) and not isinstance(error, MemoryError)


def read_footers(
    files: Sequence[File], kind: Format, store: FooterStore, team: Team
) -> list[Footer | BadFileError]:
    """Each file's footer, or what is wrong with the file.

    The ranks of a team divide the files that have to be read in full for that.
    """
    identities = [file.identity for file in files]
    results: dict[str, Footer | BadFileError] = {**store.recall(identities)}
    new = {key: file for key, file in zip(identities, files, strict=True) if key not in results}
    shared = _divided(list(new.values()), kind, team) if kind.indexed else {}
    results |= {key: shared[file.name] for key, file in new.items() if file.name in shared}
    left = {key: file for key, file in new.items() if key not in results}
    with team.together():
        results |= zip(left, _examine_all(list(left.values()), kind), strict=True)
    if any(isinstance(results[key], Footer) for key in new):
        store.replace(_good(results))
    return [results[identity] for identity in identities]


def read_some_footers(files: Sequence[File], kind: Format, store: FooterStore) -> list[Any]:
    """`read_footers` for a few of a source's files. What is stored of the others stays."""
    identities = [file.identity for file in files]
    known = store.recall(identities)
    new = {key: file for key, file in zip(identities, files, strict=True) if key not in known}
    # They are wanted in mid-run, too often and too few to start processes or to show progress.
    is_remote = any(file.system.remote for file in files)
    helpers = jobs.REQUESTS if is_remote else jobs.cores() - 1
    examined = jobs.mapped(functools.partial(_examine, kind), new.values(), helpers)
    results = dict(zip(new, examined, strict=True))
    store.add(_good(results))
    return [known.get(identity) or results[identity] for identity in identities]


def _good(results: Mapping[str, Footer | BadFileError]) -> dict[str, Footer]:
    return {key: each for key, each in results.items() if isinstance(each, Footer)}


def with_few_columns(
    files: Sequence[File], footers: Sequence[Footer | BadFileError], kind: Format
) -> list[Footer | BadFileError]:
    """The footers, with an error for each file that would bring the columns past their limit.

    Every row has every column, so memory would grow with the square of the rows.
    """
    results, names, accepted = list(footers), set[str](), set[str]()
    for at, footer in enumerate(footers):
        if isinstance(footer, Footer) and footer.schema not in accepted:
            new = set(decode_schema(footer.schema).names) - names
            if len(names) + len(new) > kind.most_columns:
                results[at] = BadFileError(
                    f"{files[at].name} brings the number of columns to {len(names) + len(new)}, "
                    f"such as {min(new)!r}, and the limit is {kind.most_columns}. Name those to "
                    "read in columns"
                )
            else:
                names.update(new)
                accepted.add(footer.schema)
    return results


def _divided(files: list[File], kind: Format, team: Team) -> dict[str, Footer | BadFileError]:
    """By name, the footers of the files that no rank knows, each of them read by one rank."""
    if team.size == 1:
        return {}
    lacking = team.share({(file.name, file.size) for file in files})
    nobody = sorted(set.intersection(*lacking))
    mine = set(team.divide(nobody, [size or 0 for _, size in nobody]))
    own = [file for file in files if (file.name, file.size) in mine]
    with team.together():
        found = dict(zip((file.name for file in own), _examine_all(own, kind), strict=True))
    return {name: footer for each in team.share(found) for name, footer in each.items()}


def _examine_all(files: list[File], kind: Format) -> list[Footer | BadFileError]:
    examine, sizes = functools.partial(_examine, kind), [file.size or 0 for file in files]
    remote = any(file.system.remote for file in files)
    if remote or not kind.indexed:
        return list(jobs.mapped(examine, files, jobs.REQUESTS * remote))
    found = jobs.mapped(examine, files, jobs.cores() - 1, kind.indexed_in_python)
    return list(jobs.with_progress(found, sizes, f"Indexing {kind.name}", unit="B"))


def _examine(kind: Format, file: File) -> Footer | BadFileError:
    if not file.size and kind.may_have_no_bytes:
        return Footer([], [], encode_schema(pa.schema([])), sample_digest(file), [])
    try:
        return kind.footer(file)
    except BadFileError as error:
        return error
    except Exception as error:
        if not is_damage(error):
            raise
        return diagnosis(file, kind.name, kind.reader, error)
