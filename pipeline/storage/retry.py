"""Trying a network call again, and reporting its failure without a credential in the text."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import tenacity

T = TypeVar("T")

ATTEMPTS = 8
FIRST_WAIT = 0.1  # seconds; it doubles, so the waits add up to about 13 s

_SIGNING = re.compile(
    r"(?i)(x-(amz|goog|oss)-[\w-]+|signature|expires|policy|key-pair-id|token|\w*accessid|\w*keyid"
    r"|sig|s[epvtr]|spr|sk\w+)="
)
_TRANSIENT_NAMES = re.compile("Timeout|Connect|Payload|Incomplete|Protocol|Transport|Streaming")


class RemoteError(OSError):
    """A store has failed in a way that has no name of its own. It says nothing about the file."""


class ShorterFileError(RemoteError):
    """A range was asked for that lies beyond a file's end."""


class FileChangedError(RuntimeError):
    """A file is no longer the one that was counted."""


def redact(text: str) -> str:
    """Text whose URLs have lost their password and query, where credentials go.

    >>> redact("https://me:hunter2@host/a.parquet?Signature=abc failed, and so did s3://b/?.arrow")
    'https://host/a.parquet failed, and so did s3://b/?.arrow'
    """
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^?\n]*)\?[^\s'\"]*", r"\1", text)


def unsigned(url: str) -> str:
    """A URL without the parts of its query that change each time it is signed.

    >>> unsigned("https://host/get?id=3&X-Amz-Date=1&X-Amz-Signature=abc")
    'https://host/get?id=3'
    """
    place, _, query = (
        url.partition("?") if url.startswith(("http://", "https://")) else (url, "", "")
    )
    kept = [pair for pair in query.split("&") if pair and not _SIGNING.match(pair)]
    return f"{place}?{'&'.join(kept)}" if kept else place


def retrying(
    call: Callable[[], T],
    name: str,
    options: Mapping[str, Any],
    stop: threading.Event | None = None,
) -> T:
    """The result of a call about the file `name`, however many passing faults come first."""
    stop = stop or threading.Event()

    def sleep(seconds: float) -> None:
        if stop.wait(seconds):
            raise CancelledError

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            sleep=sleep,
            reraise=True,
        )(call)
    except (CancelledError, FileChangedError, ImportError):
        raise
    except Exception as error:
        failure = _describe(error, name, options)
    raise failure  # out here it has no context, whose text could hold a signed URL


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, httpx, requests, gcsfs or botocore keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        described = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        found = (
            described.get("HTTPStatusCode")
            or getattr(response, "status_code", None)
            or getattr(cause, "status", None)
            or getattr(cause, "code", None)
        )
        if isinstance(found, int) and found >= 400:
            return found
    return None


def _is_transient(error: BaseException) -> bool:
    # fsspec reports any failure to ask about a URL as FileNotFoundError, from the real cause.
    kinds = (kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    status = _status(error) or 0
    return status in (408, 429) or status >= 500 or any(map(_TRANSIENT_NAMES.search, kinds))


def _describe(error: Exception, name: str, options: Mapping[str, Any]) -> OSError:
    status, cause = _status(error), list(_causes(error))[-1]
    detail = redact(f"{type(cause).__name__}: {cause}")
    for secret in _secrets(options):
        detail = detail.replace(secret, "***")
    if _is_transient(error):
        return ConnectionError(f"{name} could not be reached in {ATTEMPTS} attempts ({detail}).")
    if status in (401, 403) or isinstance(error, PermissionError):
        return PermissionError(f"Access to {name} is denied ({detail}). Check storage_options.")
    if status == 416:
        return ShorterFileError(
            f"{name} has changed since its rows were counted: it is shorter now."
        )
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{name} does not exist.")
    return RemoteError(f"{name} cannot be accessed ({detail}).")


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner in value.values():
            yield from _secrets(inner)
    elif isinstance(value, str) and len(value) >= 4:
        yield value
