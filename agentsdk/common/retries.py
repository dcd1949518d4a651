"""Tries a failed call to a service again."""

import random
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import anyio

from agentsdk.errors import EngineError

T = TypeVar("T")
FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 15.0


async def with_retries(
    call: Callable[..., Awaitable[T]], *args: object, retries: int, first_wait: float | None = None
) -> T:
    """Repeat `call(*args)` after a retryable `EngineError`, waiting twice as long each time."""
    for attempt in range(retries):
        try:
            return await call(*args)
        except EngineError as error:
            if not error.retryable:
                raise
            asked = error.retry_after or 0.0
        wait = min((first_wait or FIRST_BACKOFF_SECONDS) * 2**attempt, _LONGEST_BACKOFF_SECONDS)
        # Jitter, so that calls that failed together do not come back together.
        await anyio.sleep(asked + wait * (0.5 + random.SystemRandom().random()))
    return await call(*args)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a `Retry-After` header asks for, as a number or as a date."""
    value = headers.get("retry-after", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return max(0.0, mktime_tz(date) - time.time()) if date else None
