"""Decides when and where a run is saved as it goes, so that a kill or a power cut loses little."""

import os
import time
from itertools import count

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from datamodules.core.ranks import from_first_rank
from datamodules.resume.lightning_internals import asked_last_file
from tasks.checkpoints.files import AtomicCheckpointIO, SaveLast, last_checkpoint

_TRAINING_PER_SAVING = 20
"""A run trains at least this many times as long as it takes to save, so saving stays below 5% of its time."""


class LastCheckpoint:
    """Saves one run's `last.ckpt`. All ranks must create this object, and call `save` together."""

    def __init__(self, trainer: Trainer, minutes: float, earlier_path: str | None) -> None:
        """`earlier_path` is a file that the run may overwrite, as it may the one that it has resumed from."""
        self._trainer, self._seconds, self._earlier_path = trainer, 60 * minutes, earlier_path
        self._due = time.monotonic() + self._seconds
        self._is_cli_run = any(isinstance(callback, SaveLast) for callback in trainer.checkpoint_callbacks)
        """Whether the CLI started the run, which then has the folder to itself and saves at the end of each epoch."""
        self.path = asked_last_file(trainer)
        """Where the run has been saved or, if it was given "last" or a folder, where it will be looked for."""

    @property
    def is_due(self) -> bool:
        """Whether it is time to save, by this rank's clock. A Trainer that keeps no checkpoints is never due."""
        return bool(self._trainer.checkpoint_callbacks) and time.monotonic() >= self._due

    @property
    def is_stale(self) -> bool:
        """Whether the file would be left with earlier weights than the run's last, if nothing more were saved."""
        return self.path is not None and not self._is_cli_run

    def save(self) -> None:
        trainer, start = self._trainer, time.monotonic()
        if self.path is None:
            self.path = from_first_rank(self._free_path())
        before = trainer.strategy.checkpoint_io
        if type(before) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = before
        end = time.monotonic()
        self._due = end + max(self._seconds, _TRAINING_PER_SAVING * (end - start))

    def _free_path(self) -> str:
        """A path that overwrites no other run's checkpoint, since programs often share a `default_root_dir`."""
        usual = last_checkpoint(self._trainer.default_root_dir)
        if self._is_cli_run:
            return usual
        replaceable = [os.path.realpath(path) for path in (self._earlier_path, self._trainer.ckpt_path) if path]
        paths = (usual.removesuffix(".ckpt") + f"-v{number}" * bool(number) + ".ckpt" for number in count())
        path = next(path for path in paths if not os.path.exists(path) or os.path.realpath(path) in replaceable)
        if path != usual:
            rank_zero_info(f"\n{usual} is another run's, so this one is saved as {path}")
        return path
