"""Messages that would otherwise repeat for every layer and step."""

import functools
import logging

logger = logging.getLogger("mm_fsdp_ops")


@functools.cache
def log_once(level: int, message: str) -> None:
    logger.log(level, message)


def warn_once(message: str) -> None:
    log_once(logging.WARNING, message)
