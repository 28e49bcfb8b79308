"""Stops a run on SIGTERM without losing its progress."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from tasks.checkpoints.format import last_checkpoint

Handler = Callable[[int, Any], Any]


class SaveOnSigterm(Callback):
    """When any rank gets SIGTERM, saves `last.ckpt` at the next optimizer step and exits with status 143.

    Lightning's own handler saves nothing, exits with 0 and can hang under DDP, so this one replaces it. A handler that
    your program has set is still called. The reference models add this callback themselves; give it to the Trainer of
    your own module.
    """

    def __init__(self) -> None:
        self._received = self._is_saved = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received = self._is_saved = False
        _replace_lightnings_handler(self._receive)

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
    """For work that has nothing to save, such as evaluation. Lightning's handler would let all of it run first."""
    _replace_lightnings_handler(None)


def _replace_lightnings_handler(ours: Handler | None) -> None:
    """Keeps the handlers of the user's program. Lightning puts back the original handler when the run ends."""
    if threading.current_thread() is not threading.main_thread():
        return
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, partial) and current.func is _call_all:
        found = current.args[0]
    else:
        found = getattr(current, "signal_handlers", [current])  # Lightning keeps the earlier handler in this list.
    handlers = [handler for handler in (ours, *found) if callable(handler) and not _is_lightnings(handler)]
    otherwise = signal.SIG_IGN if signal.SIG_IGN in found else signal.SIG_DFL
    signal.signal(signal.SIGTERM, partial(_call_all, handlers) if handlers else otherwise)


def _is_lightnings(handler: Handler) -> bool:
    return (getattr(handler, "__module__", None) or "").startswith("lightning.")


def _call_all(handlers: list[Handler], signum: int, frame: Any) -> None:
    for handler in handlers:
        handler(signum, frame)
