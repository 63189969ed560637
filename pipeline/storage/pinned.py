"""How Evenfeed's own classes appear in stored keys. Nothing here may ever change.

Users' censuses and caches are found by a hash of their stages. These tables keep that hash the same
when a class moves to another file or gains an option.
"""

from __future__ import annotations

import dataclasses
from typing import Any

# For each class: the module that its key names, and the options that are always part of the key.
_PINNED = {
    "Stage": ("pipeline.stage", ""),
    "Pipeline": ("pipeline.core", ""),
    "Source": ("pipeline.core", ""),
    "Filter": ("stages.filter", "predicate batched format"),
    "FlatMap": ("stages.flat_map", "fn remove_columns"),
    "Map": ("stages.map", "fn batched format remove_columns with_rng seed_globals seed"),
    "Pack": ("stages.pack", "length strategy separator overlong columns window"),
}
REMEMBERED = (
    "_memory",
    "_schedules",
    "_activities",
    "_final_traits",
    "_listing",
    "_setup",
    "_reader",
    "_reads",
    "_delta",
)
"""The attributes in which stages keep what they have worked out."""


def pinned_module(name: str) -> str:
    """The module that keys name for one of Evenfeed's classes or functions."""
    return _PINNED[name][0] if name in _PINNED else "evenfeed"


def pinned_fields(value: Any, own_classes: list[type]) -> dict[str, Any]:
    """An object's attributes, without those of Evenfeed's options that do not count for its key.

    An option that is not pinned counts only when it is set, so adding one changes no existing key.
    One that cannot change the rows says so with `metadata={"key": False}`, and never counts.
    """
    left_out = set(REMEMBERED)
    for kind in own_classes:
        pinned = _PINNED.get(kind.__qualname__, ("", ""))[1].split()
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            given = getattr(value, field.name)
            unset = type(given) is type(field.default) and given == field.default
            if field.name not in pinned and (unset or not field.metadata.get("key", True)):
                left_out.add(field.name)
    return {name: each for name, each in vars(value).items() if name not in left_out}
