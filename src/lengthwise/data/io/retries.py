"""Asking a server again, and telling an outage from a bad file."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from lengthwise.errors import CorpusError, LengthwiseError

T = TypeVar("T")

ATTEMPTS = 10
FIRST_PAUSE_SECONDS = 0.1
# No attempt starts later than this. Clients such as s3fs make several of their own in each.
PATIENCE_SECONDS = 60.0
_QUIET_ATTEMPTS = 4
_QUIET_SECONDS = 5.0
_LASTING = (
    *(PermissionError, IsADirectoryError, NotADirectoryError),
    *(KeyError, TypeError, NotImplementedError),
)
_TRANSIENT_CLIENT_STATUSES = (408, 425, 429)

log = logging.getLogger("lengthwise")
_next_report = 0.0


class Outage(LengthwiseError):
    """A server that keeps failing. It is not a `CorpusError`, so nothing skips it as a bad file."""


@contextmanager
def outages_reported() -> Iterator[None]:
    """Turn an `Outage` into the `CorpusError` that users catch. Wraps each public entry point."""
    try:
        yield
    except Outage as outage:
        raise CorpusError(str(outage)) from None


def retry(url: str, action: Callable[[], T]) -> T:
    """Call `action` until it works, with doubling pauses. A lasting fault is an OSError."""
    started = time.monotonic()
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return action()
        except Exception as error:  # Every file system has exceptions of its own.
            if not _is_transient(error):
                if isinstance(error, OSError):
                    raise
                raise OSError(str(error)) from error
            cause = f"{type(error).__name__}: {error.__cause__ or error}"[:300]
        waited = time.monotonic() - started
        if attempt == ATTEMPTS or waited > PATIENCE_SECONDS:
            break
        if attempt > _QUIET_ATTEMPTS or waited > _QUIET_SECONDS:
            _report(url, cause)
        if attempt > 1:  # A connection that went stale needs no pause.
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 2))
    raise Outage(
        f"{url} cannot be reached: {attempt} attempts failed in {waited:.0f} s, the last with "
        f"{cause}. That is no fault of a file, so nothing is skipped. Check the URL, the network "
        "and the server, then start again from a checkpoint."
    )


def _report(url: str, cause: str) -> None:
    """Now and then: all of a batch's connections fail together."""
    global _next_report
    if time.monotonic() >= _next_report:
        _next_report = time.monotonic() + _QUIET_SECONDS
        log.warning("%s does not answer (%s). Trying again.", url, cause)


def _is_transient(error: BaseException) -> bool:
    status = _status(error) or _status(error.__cause__)
    if status is not None and 400 <= status < 500:
        return status in _TRANSIENT_CLIENT_STATUSES
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP client reports any failure of `info` as a missing file.
        cause = error.__cause__
        from_network = type(cause).__module__.startswith(("aiohttp", "asyncio"))
        from_network |= isinstance(cause, (ConnectionError, TimeoutError))
        return cause is not None and from_network and _is_transient(cause)
    return not isinstance(error, _LASTING)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status, from where aiohttp, the Hub's client and botocore keep it."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(response, dict):
        # S3 gives an idle connection the status 400.
        is_idle = response.get("Error", {}).get("Code") == "RequestTimeout"
        status = 408 if is_idle else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) else None
