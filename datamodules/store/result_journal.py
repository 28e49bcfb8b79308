"""Streams the results of a long pass to disk, so that memory stays flat and an interrupted pass can resume."""

import json
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from datamodules.core.atomic_writes import claiming, explained
from datamodules.core.ranks import from_first_rank, gathered, together
from packlight.rank_logging import rank_and_count

Result = dict[str, Any]
"""Plain data about one example, with its `index` in the split."""
_SYNC_SECONDS = 20


class Journal:
    """A file of JSON lines: a key, and then a result for each example that is done. Only the first rank has it.

    Every rank must make the journal and call `add`, so the ranks need no shared disk.
    """

    def __init__(self, path: Path, key: str, examples: int) -> None:
        """Opens the journal, and resumes from the results in an existing file if that file has the same key."""
        self._path, self._offsets = path, np.full(examples, -1, np.int64)
        self._file: IO[bytes] | None = None
        self._claim, self._is_named, self._synced = ExitStack(), False, time.monotonic()
        with together(), explained(path):
            if rank_and_count()[0] == 0:
                self._open(f"{key}\n".encode())
        self.done = from_first_rank(self._offsets >= 0)
        """Which examples were done when the journal was opened."""

    def add(self, results: list[Result]) -> None:
        lines = [(result["index"], json.dumps(result).encode() + b"\n") for result in results]
        lines_by_rank = gathered(lines)
        with together(), explained(self._path):
            if file := self._file:
                for index, line in (entry for from_rank in lines_by_rank for entry in from_rank):
                    self._offsets[index] = file.tell()
                    file.write(line)
                file.flush()
                if time.monotonic() > self._synced + _SYNC_SECONDS:
                    os.fsync(file.fileno())
                    self._synced = time.monotonic()

    def get(self, index: int) -> Result | None:
        """An example's result. Call this on the first rank, once all results have been added."""
        if self._file is None or self._offsets[index] < 0:
            return None
        self._file.seek(self._offsets[index])
        return json.loads(self._file.readline())

    def close(self, keep: bool) -> None:
        if self._file is not None:
            if self._is_named and not (keep and (self._offsets >= 0).any()):
                self._path.unlink(missing_ok=True)
            with suppress(OSError):  # After a full disk, closing tries the last write again.
                self._file.close()
            self._file = None
        self._claim.close()

    def _open(self, header: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._is_named = self._claim.enter_context(claiming(self._path))
        if self._is_named:
            self._path.touch()
        # If another job is doing the same work, the named file is that job's.
        file = self._path.open("r+b") if self._is_named else tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
        self._file, end = file, 0
        if file.readline() == header:
            end = len(header)
            with suppress(ValueError, LookupError, TypeError):  # A kill may have cut the last line short.
                while (line := file.readline()).endswith(b"\n"):
                    self._offsets[json.loads(line)["index"]] = end
                    end += len(line)
        file.seek(end)
        file.truncate()
        file.write(b"" if end else header)
