"""From a file, folder or glob to the shards that it means."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from braceexpand import UnbalancedBracesError, braceexpand

from pipeline.storage.files import File, System
from pipeline.storage.remote import Remote
from pipeline.storage.retry import redact
from pipeline.storage.systems import locate
from pipeline.util.jobs import REQUESTS, mapped


class Ignored(NamedTuple):
    """The names that a search passes over, unless its pattern asks for them."""

    hidden: tuple[str, ...]  # how the names of such files and folders begin
    companions: str  # a regular expression for files


_DESKTOP = r"thumbs\.db|desktop\.ini|.*_\$folder\$"
_NOTES = (
    r".*\.(md|ya?ml|toml|crc|lock|py|ipynb|sql|png|jpe?g|pdf|md5|sha\d*)"
    rf"|(readme|licen[cs]e|notice|manifest)(\.txt)?|{_DESKTOP}"
)

_TEXTS = r".*\.(txt|log)"
_DELTA_LOG = "_delta_log"
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")

# What writers and repositories leave beside their shards. Anything else is taken for a shard, so
# that an unusual name gives an error and not a silent loss of rows.
BESIDE_SHARDS = Ignored((".", "_"), rf"{_NOTES}|{_TEXTS}|.*\.json")
BESIDE_TEXT = Ignored((".", "_"), rf"{_NOTES}|.*\.json")
BESIDE_JSON = Ignored(
    (".", "_"), rf"{_NOTES}|{_TEXTS}|(dataset_(infos?|dict)|state|manifest)\.json"
)
BESIDE_ANY = Ignored((".", "__MACOSX"), _DESKTOP)


class DeltaTableError(ValueError):
    """A search has come to a Delta table, in which only the log tells which files count."""

    def __init__(self, system: System, path: str) -> None:
        super().__init__(
            f"{system.show(path)} is a Delta table, whose folder also keeps rows that were "
            "deleted. Give ReadParquet that folder alone, and choose partitions with Filter."
        )
        self.system, self.path = system, path


class Found(NamedTuple):
    """A shard, and the folder that was searched for it, if one was."""

    file: File
    root: str | None


def find_files(
    patterns: Sequence[str],
    options: Mapping[str, Any],
    ignored: Ignored = BESIDE_SHARDS,
    broken_links: bool = False,
) -> list[Found]:
    """The files of each pattern in turn, each pattern's in sorted order.

    A link to nothing is an error, or with `broken_links` a file without a size.
    """
    remote = any("://" in pattern for pattern in patterns)
    find = functools.partial(_find, options, ignored, broken_links)
    patterns = [each for pattern in patterns for each in _expanded(pattern, options)]
    if len(patterns) > 1 and all(pattern.startswith("hf://") for pattern in patterns):
        listed = _listed_by_folder(patterns, options)
        return [each for one in patterns for each in listed.get(one) or find(one)]
    return [found for files in mapped(find, patterns, REQUESTS * remote) for found in files]


def _expanded(pattern: str, options: Mapping[str, Any]) -> list[str]:
    """The patterns that braces stand for, as in `shard-{000..127}.tar`, unless that name exists."""
    if not (braced := re.match(r".*\{.*\}[^/]*", pattern)):
        return [pattern]
    try:
        patterns = list(braceexpand(pattern, escape=False))
    except UnbalancedBracesError:
        return [pattern]
    system, path = locate(braced[0], options, for_reading=True)
    with contextlib.suppress(PermissionError):  # which is how some stores say that it is absent
        if patterns == [pattern] or system.info(path):
            return [pattern]
    return patterns


def _listed_by_folder(urls: Sequence[str], options: Mapping[str, Any]) -> dict[str, list[Found]]:
    """The files beside those that some URLs name. The hub limits the number of requests."""
    listed = {}
    for folder in {url.rpartition("/")[0] for url in urls if not glob.has_magic(url)}:
        with contextlib.suppress(FileNotFoundError, ValueError):
            system, path = locate(folder, options, for_reading=True)
            for file in system.children(path) if folder.count("/") > 3 else ():
                if not file.is_folder:
                    listed[f"{folder}/{file.path.rpartition('/')[2]}"] = [Found(file, None)]
    return listed


def _find(
    options: Mapping[str, Any], ignored: Ignored, broken_links: bool, pattern: str
) -> list[Found]:
    system, path = locate(pattern, options, for_reading=True)
    web = isinstance(system, Remote) and system.is_web
    parts = (path.partition("?")[0] if web else path).split("/")
    magic = [n for n, part in enumerate(parts) if glob.has_magic(part)]
    # A name that exists is meant literally, brackets and all.
    exact = None if magic and system.remote else system.info(path)
    if exact and not exact.is_folder and not (web and not parts[-1]):
        return [Found(_sized(exact), None)]
    root = "/".join(parts[: magic[0]]) if magic and not exact else path
    rest = parts[magic[0] :] if magic and not exact else ["**"]

    def matching(ignored: Ignored) -> list[File]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if exact or magic or web:
                return _match(system, root.rstrip("/") or "/", rest, ignored)
        return []

    if not (files := matching(ignored)):
        advice = "Check the path and the pattern."
        if exact and (others := matching(BESIDE_ANY)):
            reader = "ReadJson" if matching(BESIDE_JSON) else "ReadFiles"
            advice = f"For files such as {others[0].name}, use {reader}."
        raise FileNotFoundError(f"No shard matches {redact(pattern)!r}. {advice}")
    unique = sorted({file.path: file for file in files}.values(), key=lambda file: file.path)
    if ignored is not BESIDE_ANY and not web:
        _require_no_table_above(system, root.rstrip("/"))
    paths = [file.path.removeprefix(root).lstrip("/") for file in unique]
    _require_one_split(redact(pattern), paths, by_folders=ignored is BESIDE_ANY)
    sized = functools.partial(_sized, may_be_broken=broken_links)
    return [Found(file, root) for file in mapped(sized, unique, REQUESTS * web)]


def _require_one_split(pattern: str, paths: list[str], by_folders: bool) -> None:
    """Raise if files are named for both training and evaluation, as in a hub's repository.

    Where any file is a row, names such as `train.jpg` mean nothing, and only top folders count.
    """
    splits: dict[str, list[str]] = {}
    for path in paths:
        found = _SPLIT.fullmatch(path.partition("/")[0]) if by_folders else _SPLIT.search(path)
        if found:
            splits.setdefault(found[1], []).append(path)
    if len(splits) < 2 or ("train" not in splits and splits.keys() <= {"dev", "test"}):
        return
    patterns = {name: _pattern_for(name, own, paths) for name, own in sorted(splits.items())}
    raise ValueError(
        f"{pattern} has the splits {sorted(splits)}, which would be read as one. Below that "
        f"folder, their patterns are {patterns}. Give one of them, or a list of those that are "
        "meant."
    )


def _pattern_for(split: str, own: list[str], paths: list[str]) -> str:
    start = os.path.commonprefix(own)  # noqa: RUF071 (a part of a name is wanted)
    if sum(path.startswith(start) for path in paths) == len(own):
        return start if own == [start] else f"{start}*"
    return f"**/*{split}*"


def _require_no_table(system: System, folder: str, children: Sequence[File]) -> None:
    """Raise if a folder is that of a table, and so may hold files that no longer belong to it."""
    names = {child.path.rpartition("/")[2] for child in children if child.is_folder}
    if _DELTA_LOG in names:
        raise DeltaTableError(system, folder)
    metadata = system.children(f"{folder}/metadata") if "metadata" in names else []
    if any(file.path.endswith(".metadata.json") for file in metadata):
        kind, way = "an Iceberg", "[task.file.file_path for task in table.scan().plan_files()]"
    elif ".hoodie" in names:
        kind, way = "a Hudi", "inputFiles() of a read-optimized query in Spark"
    else:
        return
    raise ValueError(
        f"{system.show(folder)} is {kind} table, whose folder also keeps rows that were deleted. "
        f"Compact it, and pass a list of its current files, such as {way}."
    )


def _require_no_table_above(system: System, folder: str) -> None:
    """The same for a partition of a table, or for the `data` folder of one."""
    parent, _, name = folder.rpartition("/")
    while parent and ("=" in name or (name == "data" and not system.remote)):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _require_no_table(system, parent, system.children(parent))
        parent, _, name = parent.rpartition("/")


def _match(system: System, root: str, pattern: list[str], ignored: Ignored) -> list[File]:
    """Search level by level, listing the folders of a level at the same time."""
    files: list[File] = []
    level = [(root, pattern)]
    while level:
        listings = list(mapped(lambda at: system.children(at[0]), level, REQUESTS * system.remote))
        for (folder, _), children in zip(level, listings, strict=True):
            if ignored is not BESIDE_ANY:
                _require_no_table(system, folder, children)
        steps = [
            step
            for (_, rest), children in zip(level, listings, strict=True)
            for step in _steps(children, rest, ignored)
        ]
        files += [file for file, rest in steps if not file.is_folder and not rest]
        level = [(file.path, rest or ["**"]) for file, rest in steps if file.is_folder]
    return files


def _steps(
    children: list[File], pattern: list[str], ignored: Ignored
) -> list[tuple[File, list[str]]]:
    """The children that the pattern's first part matches, each with the rest of the pattern."""
    part, *rest = pattern
    named = {child.path.rpartition("/")[2]: child for child in children}
    if part in named:
        return [(named[part], rest)]
    if "dataset_dict.json" in named and part in ("*", "**"):
        splits = sorted(name for name, child in named.items() if child.is_folder)
        if len(splits) > 1:
            raise ValueError(
                f"The splits {splits} beside {named['dataset_dict.json'].name} would be read as "
                "one. Give the folder of one split, or a list of those that are meant."
            )
    listed = _saved_dataset(named)

    def wanted(name: str, child: File) -> bool:
        is_partition = "=" in name and not name.startswith("._")
        if name.startswith(ignored.hidden) and not is_partition and name[0] != part[0]:
            return False
        if child.is_folder:
            return True
        companion = not part.rpartition("*")[2] and re.fullmatch(ignored.companions, name, re.I)
        return not companion and (listed is None or name in listed)

    visible = {name: child for name, child in named.items() if wanted(name, child)}
    if part != "**":
        return [(child, rest) for name, child in visible.items() if fnmatch.fnmatchcase(name, part)]
    deeper = [(child, pattern) for child in visible.values() if child.is_folder]
    if rest:
        return deeper + _steps(children, rest, ignored)
    return deeper + [(child, []) for child in visible.values() if not child.is_folder]


def _saved_dataset(named: Mapping[str, File]) -> set[str] | None:
    """The shards of a folder that `datasets` saved, if this is one.

    Beside them may lie the results of its maps, and the shards of an earlier save.
    """
    if "state.json" not in named or "dataset_info.json" not in named:
        return None
    file = _sized(named["state.json"])
    try:
        state = json.loads(file.system.read(file, 0, file.size or 0))
        listed = {entry["filename"] for entry in state["_data_files"]}
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file.name} does not list a saved dataset's files: {error!r}") from None
    if missing := sorted(listed - named.keys()):
        raise FileNotFoundError(f"{file.name} lists {missing[0]}, which does not exist.")
    return listed


def _sized(file: File, may_be_broken: bool = False) -> File:
    """A web page's links come without sizes."""
    found = file if file.size is not None else file.system.info(file.path)
    if found is None and may_be_broken:
        return file
    if found is None:
        raise FileNotFoundError(f"{file.name} is listed, but does not exist. Is it a broken link?")
    if found.size is None:
        raise OSError(f"The server gives no size for {file.name}, so it cannot be read in parts.")
    return found
