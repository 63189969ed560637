"""Which files make one version of a Delta table. `deltalake` reads the log, and Evenfeed the files.

The log is copied to a local folder first. So it is fetched with the same credentials and retries as
any other file, on any store that fsspec has.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from pipeline.storage.files import File, System
from pipeline.util.jobs import REQUESTS, mapped

_LOG = "_delta_log"
_NUMBERED = re.compile(r"(\d{20})\.(json|checkpoint\..*)")
_PART_OF_CHECKPOINT = re.compile(r"checkpoint\.\d+\.(\d+)\.parquet")


class DeltaTable(NamedTuple):
    """One version of a table."""

    system: System
    folder: str
    version: int
    schema: pa.Schema
    files: list[File]
    partitions: Mapping[str, Mapping[str, Any]]  # the values of each file, by its path

    @classmethod
    def at(cls, system: System, folder: str, version: int | None) -> DeltaTable:
        """A version of a folder's table, by default the latest. Raises unless it is all there."""
        name, log = system.show(folder), system.children(f"{folder}/{_LOG}")
        version, needed = _needed(name, log, version)
        sidecars = (file.path for file in log if file.path.endswith("/_sidecars"))
        needed += [file for path in sidecars for file in system.children(path)]
        with tempfile.TemporaryDirectory() as local:
            for file, content in zip(
                needed, mapped(_content, needed, REQUESTS * system.remote), strict=True
            ):
                copy = Path(local, file.path.removeprefix(folder).lstrip("/"))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            schema, added = _read_log(name, local, version)

        partitions = {
            f"{folder}/{unquote(each['path'])}": each.get("partition") or {} for each in added
        }
        paths = sorted(partitions)
        files = list(mapped(system.info, paths, REQUESTS * system.remote))
        if None in files:
            raise FileNotFoundError(
                f"Version {version} of the Delta table {name} has been vacuumed: "
                f"{system.show(paths[files.index(None)])} is gone."
            )
        return cls(system, folder, version, schema, [file for file in files if file], partitions)


def _content(file: File) -> bytes:
    return file.system.read(file, 0, file.size or 0)


def _needed(name: str, log: list[File], version: int | None) -> tuple[int, list[File]]:
    """A version's number, and its files in the log: the last checkpoint, and the commits since."""
    commits: dict[int, File] = {}
    checkpoints: dict[int, list[File]] = {}
    for file in log:
        if found := _NUMBERED.fullmatch(file.path.rpartition("/")[2]):
            if found[2] == "json":
                commits[int(found[1])] = file
            else:
                checkpoints.setdefault(int(found[1]), []).append(file)
    latest = max([*commits, *checkpoints], default=-1)
    version = latest if version is None else version
    if not 0 <= version <= latest:
        raise ValueError(f"The Delta table {name} has no version {max(version, 0)} yet.")
    whole = [
        number for number, parts in checkpoints.items() if number <= version and _is_whole(parts)
    ]
    start = max(whole, default=-1)
    if not all(number in commits for number in range(start + 1, version + 1)):
        raise FileNotFoundError(
            f"Version {version} of the Delta table {name} has been vacuumed: its log is gone."
        )
    later = [file for number, file in commits.items() if start <= number <= version]
    return version, [*checkpoints.get(start, ()), *later]


def _is_whole(checkpoint: list[File]) -> bool:
    """Whether a checkpoint that is written in parts has all of them."""
    parts = _PART_OF_CHECKPOINT.search(checkpoint[0].path)
    return not parts or len(checkpoint) >= int(parts[1])


def _read_log(name: str, folder: str, version: int) -> tuple[pa.Schema, list[dict[str, Any]]]:
    """A table's schema, and an entry for each file. Raises unless those hold just its rows."""
    try:
        import deltalake
    except ImportError:
        raise ImportError(
            f"{name} is a Delta table, which needs deltalake: pip install 'evenfeed[delta]'."
        ) from None
    try:
        table = deltalake.DeltaTable(folder, version=version)
        actions = pa.table(table.get_add_actions())
    except deltalake.exceptions.DeltaError as error:
        raise ValueError(f"The log of the Delta table {name} cannot be read: {error}") from None
    wanted = [
        each for each in ("path", "partition", "deletion_vector") if each in actions.schema.names
    ]
    added = actions.select(wanted).to_pylist()

    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        why, fix = "maps its columns to other names", "Copy it to a table without column mapping"
    elif any(each.get("deletion_vector") for each in added):
        why, fix = "marks deleted rows in deletion vectors", "Run REORG TABLE ... APPLY (PURGE)"
    elif any("://" in each["path"] or each["path"].startswith("/") for each in added):
        why, fix = "has files outside its folder, as a shallow clone has", "Make a deep clone"
    else:
        return pa.schema(table.schema().to_arrow()), added
    raise ValueError(f"The Delta table {name} {why}, which ReadParquet cannot follow. {fix}.")
