"""The one logger of all three packages."""

import functools
import logging

logger = logging.getLogger("agentsdk")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
