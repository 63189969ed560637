"""From a path or URL to the kind of storage that it is on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pipeline.storage.files import System
from pipeline.storage.remote import Amazon, Google, Hub, Remote, Web
from pipeline.storage.retry import redact, retrying

_LOCAL = System()
_KINDS = {"http": Web, "https": Web, "gs": Google, "gcs": Google, "s3": Amazon, "s3a": Amazon}


def locate(
    url: str, options: Mapping[str, Any] | None = None, for_reading: bool = False
) -> tuple[System, str]:
    """The system that a path or URL is on, and the path there.

    `for_reading` says that nothing will be written, so a repository can be pinned to a commit.
    """
    if "://" not in url or url.startswith("file://"):
        return _LOCAL, os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    protocol, _, rest = url.partition("://")
    kind = _KINDS.get(protocol, Remote)
    if protocol == "hf" and for_reading and not rest.startswith("buckets/"):
        kind = Hub
    remote = kind(url, options or {})
    return remote, retrying(remote.connect, redact(url), options or {})[1]
