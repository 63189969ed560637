"""What a shard says about itself, and remembering that between runs.

A source's footers are in one file. A lazy source adds pieces in a folder beside that, as it goes.
They are kept on this machine, and also in `EVENFEED_CACHE` if that is a URL.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pipeline.storage.downloads import local_root
from pipeline.storage.fingerprint import digest
from pipeline.storage.folder import Folder, census_folder
from pipeline.storage.seals import seal_json, unseal_json
from pipeline.util import jobs

FORMAT = 2

_MOST_PIECES = 16  # more are joined when they are read


class Footer(NamedTuple):
    """JSON values that describe one shard."""

    groups: list[int]  # the rows in each row group
    weights: list[int]  # about how many bytes a row takes in each column, decoded
    schema: str
    digest: str  # tells this content from other content, wherever the file is
    offsets: list[int]  # where the groups begin, in formats that have no index of their own


Footers = dict[str, Footer]
"""Footers by their files' `identity`."""


class FooterStore:
    """The footers of the files in some format that `label` names."""

    def __init__(self, kind: Any, label: Any) -> None:
        name = digest([kind.name, label, *([kind.key] if kind.key else [])])
        roots = [Folder.at(local_root()), *[each for each in [census_folder()] if each.remote]]
        self._places = [_Place(root / f"footers-v{FORMAT}", name) for root in roots]

    def recall(self, identities: Collection[str]) -> Footers:
        """Those of some footers that are stored. The shared folder is asked only if need be."""
        found: Footers = {}
        for place in self._places:
            if len(found) < len(identities):
                known = place.known()
                found |= {key: known[key] for key in identities if key in known}
        return found

    def replace(self, footers: Footers) -> None:
        """Store these in place of all others."""
        for place in self._places:
            place.replace(footers)

    def add(self, footers: Footers) -> None:
        """Store these beside the others."""
        for place in self._places if footers else ():
            place.add(footers)


class _Place:
    """One folder's copy. Whatever goes wrong with it, footers are only read again."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._pieces = folder, f"{name}.json", folder / name
        self._known: Footers | None = None
        self._read: list[str] = []  # the pieces that `_known` has
        self._written: list[tuple[str, Footers]] = []  # by this process, the largest first

    def known(self) -> Footers:
        if self._known is None:
            self._known = _load(self._folder, self._name)
            with contextlib.suppress(OSError):
                self._read = sorted(self._pieces.names())
            helpers = jobs.REQUESTS * self._folder.remote
            for piece in jobs.mapped(lambda name: _load(self._pieces, name), self._read, helpers):
                self._known |= piece
            if len(self._read) > _MOST_PIECES:
                self.replace(self._known)
        return self._known

    def replace(self, footers: Footers) -> None:
        if _save(self._folder, self._name, footers):
            for name in self._read:
                self._pieces.delete(name)
            self._read = []

    def add(self, footers: Footers) -> None:
        """A piece takes in those that are no larger, so that they stay few."""
        joined, replaced = dict(footers), []
        while self._written and len(self._written[-1][1]) <= len(joined):
            name, earlier = self._written.pop()
            joined |= earlier
            replaced.append(name)
        if _save(self._pieces, name := f"{uuid.uuid4().hex}.json", joined):
            self._written.append((name, joined))
            for old in replaced:
                self._pieces.delete(old)


def _load(folder: Folder, name: str) -> Footers:
    try:
        stored = unseal_json(folder.read(name), name)
        return {
            identity: Footer(groups, weights, stored["schemas"][schema], *rest)
            for identity, (groups, weights, schema, *rest) in stored["files"].items()
        }
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _save(folder: Folder, name: str, footers: Mapping[str, Footer]) -> bool:
    schemas: dict[str, int] = {}
    files = {
        identity: [*footer[:2], schemas.setdefault(footer.schema, len(schemas)), *footer[3:]]
        for identity, footer in footers.items()
    }
    try:
        folder.write(name, seal_json({"schemas": list(schemas), "files": files}, name))
    except OSError:
        return False
    return True
