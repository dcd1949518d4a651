"""Tries a failed call to a service again."""

import random
from collections.abc import Awaitable, Callable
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
        wait = min((first_wait or FIRST_BACKOFF_SECONDS) * 2**attempt, _LONGEST_BACKOFF_SECONDS)
        # Jitter, so that calls that failed together do not come back together.
        await anyio.sleep(wait * (0.5 + random.SystemRandom().random()))
    return await call(*args)
