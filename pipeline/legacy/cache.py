"""The parts of a `Cache` of version 1 or 2. They are read where they are, from a new list.

Version 1 has no checksums. Version 2 has JSON for values that Arrow would change, and both have
arrays as nested lists.
"""

from __future__ import annotations

import base64
import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from pipeline.keys import Keys, Part
from pipeline.legacy import tokens
from pipeline.legacy.keys import Version1, Version2
from pipeline.planning.plan import Plan, ancestry
from pipeline.storage.arrays import decode
from pipeline.storage.fingerprint import FingerprintError
from pipeline.storage.folder import Folder
from pipeline.storage.seals import unseal_json
from pipeline.util.memo import lazy

Entries = list[dict[str, Any]]
"""A part's list of its files."""


class EarlierParts:
    """Finds a plan's parts below a Cache's folder. `batches` reads the files in a list."""

    def __init__(
        self,
        root: Folder,
        plan: Plan,
        name_parts: Callable[[Keys], list[Part]],
        batches: Callable[[Entries], Iterable[pa.RecordBatch]],
    ) -> None:
        self._root, self._plan, self._name_parts, self._batches = root, plan, name_parts, batches

    def entries(self, number: int) -> Entries | None:
        """A part's list. Each entry gains its `folder`, and a list to delete if it is damaged."""
        for part in self._second[number : number + 1]:
            if listed := unseal_json((self._root / "v2").read(f"{part.name}.json"), part.name):
                origin = f"v2/{part.name}.json"
                return [
                    {**entry, "folder": "v2" if "checksums" in entry else "v1", "origin": origin}
                    for entry in listed
                ]
        for part in self._first[number : number + 1]:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                return self._checked(
                    json.loads((self._root / "v1").read(f"{part.name}.json") or ""), part
                )
        return None

    def _checked(self, listed: Entries, part: Part) -> Entries | None:
        """A list of version 1 has no checksum, so it is checked against what is known."""
        rows = sum(sum(entry["footer"]["groups"]) for entry in listed)
        plain = all(entry.keys() == {"name", "size", "footer"} for entry in listed)
        if not plain or rows != part.stop - part.start:
            return None
        entries = [{**entry, "folder": "v1"} for entry in listed]
        for setup in tokens.setups_with_eos(plan.content_key for plan in ancestry(self._plan)):
            if any(tokens.end_twice(setup, batch) for batch in self._batches(entries)):
                return None
        return entries

    @lazy
    def _first(self) -> list[Part]:
        return self._named("v1", Version1())

    @lazy
    def _second(self) -> list[Part]:
        return self._named("v2", Version2())

    def _named(self, folder: str, keys: Keys) -> list[Part]:
        with contextlib.suppress(FingerprintError):
            return self._name_parts(keys) if (self._root / folder).names() else []
        return []


def from_json(column: pa.Array) -> list[Any]:
    """The values of a column that version 2 stored as JSON."""
    return [json.loads(text, object_hook=_restored) for text in column.storage.to_pylist()]


def _restored(value: dict[str, Any]) -> Any:
    if "__arrow__" in value:
        return decode(base64.b64decode(value["__arrow__"])).column(0)[0].as_py()
    if "__pairs__" in value:
        return {tuple(k) if isinstance(k, list) else k: each for k, each in value["__pairs__"]}
    return value
