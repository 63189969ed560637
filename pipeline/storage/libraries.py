"""Telling a library's modules from a user's own, wherever those are installed.

A stored key describes a user's code by its contents, and a library by its name and version. That
is safe only for code that cannot change without a new version number.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.metadata
import json
import sys
import sysconfig
from pathlib import Path

_EVENFEED = ("pipeline", "stages")
_ROOT = Path(sys.modules["pipeline"].__file__ or "").parents[1]
_SYSTEM_PACKAGES = Path("/usr/lib/python3/dist-packages")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.cache
def is_evenfeed(file: str | None) -> bool:
    """Whether a module's file is one of Evenfeed's."""
    return file is not None and any(Path(file).is_relative_to(_ROOT / name) for name in _EVENFEED)


def library_version(name: str, file: str | None) -> str | None:
    """The version of the library that a module belongs to, or None for a user's own module."""
    package = sys.modules.get(name.partition(".")[0])
    stated = str(vars(package).get("__version__", "")) if package else ""
    if file is None:
        return None if name == "__main__" else stated
    if is_evenfeed(file):
        return ""
    site = next((p for p in Path(file).parents if p.name.endswith("-packages")), None)
    if site is None or site == _SYSTEM_PACKAGES:
        return stated if site or file.startswith(_STANDARD_LIBRARY) else None
    release = _release(site, Path(file))
    if release is None:
        return None
    # `stated` misses a version that is computed on demand, but stored keys were made with it.
    true = not release or str(getattr(package, "__version__", "")).startswith(release)
    return stated if true else f"{stated} {release}"


@functools.cache
def _release(site: Path, file: Path) -> str | None:
    """The version or commit that pins a file's content, or None if nothing does.

    It is empty for a compiled or conda package, which is taken for a library on sight.
    """
    relative = file.relative_to(site).as_posix()
    for distribution, record in _distributions(site):
        _, listed, rest = record.partition(f"\n{relative},")
        if not listed:
            continue
        compiled = "Root-Is-Purelib: false" in (distribution.read_text("WHEEL") or "")
        if compiled or (distribution.read_text("INSTALLER") or "").strip() == "conda":
            return ""
        if not rest.startswith(f"sha256={_record_hash(file)},"):  # edited where it is installed
            return None
        origin = distribution.read_text("direct_url.json")  # absent if it came from an index
        if origin is None:
            return distribution.version
        commit: str | None = json.loads(origin).get("vcs_info", {}).get("commit_id")
        return commit
    return None


@functools.cache
def _distributions(site: Path) -> list[tuple[importlib.metadata.Distribution, str]]:
    found = importlib.metadata.distributions(path=[str(site)])
    return [(each, f"\n{each.read_text('RECORD') or ''}") for each in found]


def _record_hash(file: Path) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
