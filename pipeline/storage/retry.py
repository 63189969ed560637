"""Trying a network call again, and reporting its failure without a credential in the text."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from pipeline.util.jobs import LOG

T = TypeVar("T")

FIRST_WAIT = 0.1  # seconds; it doubles
_LONGEST_WAIT = 30
_DEFAULT_OUTAGE_SECONDS = 420  # the hub's rate limits last five minutes
_UNKNOWN_HOST_SECONDS = 10  # more likely a misspelt name than an outage
_QUIET_SECONDS = 3

_SIGNING = re.compile(
    r"(?i)(x-(amz|goog|oss)-[\w-]+|signature|expires|policy|key-pair-id|token|\w*accessid|\w*keyid"
    r"|sig|s[epvtr]|spr|sk\w+)="
)
_LASTING_NAMES = re.compile("Certificate|CertVerification|UnsupportedProtocol")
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

    def give_up(state: tenacity.RetryCallState) -> bool:
        unknown = any(isinstance(cause, socket.gaierror) for cause in _causes(_error_of(state)))
        most = min(patience, _UNKNOWN_HOST_SECONDS) if unknown else patience
        return (state.seconds_since_start or 0) + state.upcoming_sleep > most

    def wait(state: tenacity.RetryCallState) -> float:
        return max(backoff(state), _asked_to_wait(_error_of(state)))

    def tell(state: tenacity.RetryCallState) -> None:
        if (state.seconds_since_start or 0) + state.upcoming_sleep >= _QUIET_SECONDS:
            detail = _detail(_error_of(state), options)
            LOG.warning(
                f"{name} cannot be reached ({detail}). Trying again in "
                f"{state.upcoming_sleep:.0f} s, for up to {patience:g} s (EVENFEED_OUTAGE_SECONDS)."
            )

    patience = _patience()
    backoff = tenacity.wait_exponential(FIRST_WAIT, _LONGEST_WAIT) + tenacity.wait_random(
        0, FIRST_WAIT
    )
    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=wait,
            stop=give_up,
            before_sleep=tell,
            sleep=sleep,
            reraise=True,
        )(call)
    except (CancelledError, FileChangedError, ImportError):
        raise
    except Exception as error:
        failure = _describe(error, name, options)
    raise failure  # out here it has no context, whose text could hold a signed URL


def _patience() -> float:
    setting = os.environ.get("EVENFEED_OUTAGE_SECONDS") or _DEFAULT_OUTAGE_SECONDS
    try:
        return float(setting)
    except ValueError:
        raise ValueError(f"EVENFEED_OUTAGE_SECONDS must be a number, not {setting!r}.") from None


def _error_of(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _asked_to_wait(error: BaseException) -> float:
    """The seconds in a response's `Retry-After`, or until the end of its `RateLimit`."""
    for cause in _causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):  # botocore's
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        else:
            headers = getattr(response, "headers", None) or {}
        after = str(headers.get("retry-after", "")).strip()
        with contextlib.suppress(ValueError):
            return float(after)
        with contextlib.suppress(ValueError):
            return parsedate_to_datetime(after).timestamp() - time.time()
        if limit := re.search(r"\br=0\b.*\bt=(\d+)", headers.get("ratelimit", "")):
            return float(limit[1])
    return 0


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
    kinds = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    status = _status(error) or 0
    if status in (408, 429) or (status >= 500 and status not in (501, 505)):
        return True
    return bool(_TRANSIENT_NAMES.search(kinds)) and not _LASTING_NAMES.search(kinds)


def _detail(error: BaseException, options: Mapping[str, Any]) -> str:
    cause = list(_causes(error))[-1]
    detail = redact(f"{type(cause).__name__}: {cause}")
    for secret in _secrets(options):
        detail = detail.replace(secret, "***")
    return detail


def _describe(error: Exception, name: str, options: Mapping[str, Any]) -> OSError:
    status, detail = _status(error), _detail(error, options)
    if _is_transient(error):
        return ConnectionError(
            f"{name} could not be reached ({detail}). EVENFEED_OUTAGE_SECONDS, now "
            f"{_patience():g}, says how long an outage may last."
        )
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
