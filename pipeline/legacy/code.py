"""What a state of version 3 holds of the functions that decide the order: a hash of their keys."""

from __future__ import annotations

from typing import Any

from pipeline.planning.order import Code
from pipeline.storage.fingerprint import digest, fingerprint_if_possible


def is_the_same(saved: str, now: Code, census: Any) -> bool:
    """Whether the hash is that of today's functions. `census` is their `CensusPlan`, if any.

    A built-in stage gets a new key where its results were corrected. That is no edit of the user's,
    so the key that it had counts too.
    """
    if saved == digest(now.keys)[:8]:
        return True
    contents = [_as_it_was(fact.content_key) for _, fact in census.sources] if census else []
    return saved == digest(list(map(fingerprint_if_possible, contents)))[:8]


def _as_it_was(content: Any) -> Any:
    if hasattr(content, "uncorrected"):
        return content.uncorrected()
    return tuple(map(_as_it_was, content)) if type(content) is tuple else content
