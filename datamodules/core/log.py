"""The log through which Packlight tells the user what it has done or decided."""

import logging

from datamodules.core.errors import printable
from datamodules.core.ranks import rank_and_count

_LOGGER = logging.getLogger("lightning.pytorch.packlight")


class Log:
    """Remembers its messages, because Lightning asks for the same loader or split many times in a run."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def once(self, message: str) -> None:
        """Logs the message on the first rank, unless it has been logged before."""
        if message not in self._seen and rank_and_count()[0] == 0:
            _LOGGER.info(printable(message))
        self._seen.add(message)
