"""This process's rank and the world size, and a log that only rank 0 writes."""

import logging
import sys

import torch.distributed as dist

from packlight.errors import printable

_LOGGER = logging.getLogger("lightning.pytorch.packlight")  # Where Lightning is loaded, it shows this logger.


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Log:
    """Logs each message only once, because a run finds out the same thing many times."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def once(self, message: str) -> None:
        """Logs the message on the first rank, unless it has been logged before."""
        if message not in self._seen and rank_and_count()[0] == 0:
            if "lightning" in sys.modules or _LOGGER.level or _LOGGER.isEnabledFor(logging.INFO):
                _LOGGER.info(printable(message))
            else:
                print(printable(message), file=sys.stderr, flush=True)
        self._seen.add(message)
