"""Stopping on SIGTERM with nothing lost."""

import signal
import threading
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from tasks.checkpoints import last_checkpoint


class SaveOnSigterm(Callback):
    """When any rank gets SIGTERM, saves `last.ckpt` at the next optimizer step and exits with status 143.

    Lightning's own handler saves nothing, exits with 0 and can hang under DDP. The reference models add this callback
    themselves; give it to the Trainer of your own module.
    """

    def __init__(self) -> None:
        self._received = self._is_saved = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received = self._is_saved = False
        _set_handler(self._receive)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not ends_step(trainer, batch_idx):
            return
        received = self._received
        if trainer.world_size > 1:
            received = bool(
                trainer.strategy.reduce(torch.tensor(int(received), device=pl_module.device), reduce_op="sum")
            )
        if received:
            path = last_checkpoint(trainer.default_root_dir)
            trainer.save_checkpoint(path, weights_only=False)
            rank_zero_info(f"\nStopped by SIGTERM after step {trainer.global_step}. Continue with --ckpt_path {path}")
            self._is_saved = True

    def _exit_if_saved(self, *args: Any, **kwargs: Any) -> None:
        if self._is_saved:
            raise SystemExit(128 + signal.SIGTERM)

    # Whichever hook comes next, so that the step's metrics are logged first.
    on_train_batch_start = on_validation_start = on_train_epoch_end = _exit_if_saved

    def _receive(self, signum: int, frame: Any) -> None:
        self._received = True


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or batch_idx + 1 == trainer.num_training_batches


def stop_at_once_on_sigterm() -> None:
    """For whatever is not training, where there is nothing to save."""
    if not isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), SaveOnSigterm):
        _set_handler(signal.SIG_DFL)


def _set_handler(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
