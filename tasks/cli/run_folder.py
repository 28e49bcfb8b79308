"""Chooses a run's folder, and finds out before any work whether it can be written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from datamodules.core.writing import check_writable, explained


@contextmanager
def new_folder(name: str) -> Iterator[str]:
    """A folder under `runs/` that no other run has. It is removed again if the run leaves nothing in it."""
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    if rank_zero_only.rank != 0:  # type: ignore[attr-defined]
        yield stem  # Only the first rank writes there.
        return
    check_writable(f"{stem}/last.ckpt")
    for number in count(1):
        folder = Path(stem if number == 1 else f"{stem}-{number}")
        with explained(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)  # Of two runs that ask at once, this succeeds for only one.
            break
    try:
        yield str(folder)
    finally:
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


def is_requeued(folder: str) -> bool:
    """Whether Lightning will resume by itself, from the checkpoint that it saved when SLURM requeued the job."""
    return SLURMEnvironment.detect() and any(Path(folder).expanduser().glob("hpc_ckpt_*.ckpt"))
