"""Saves a run between two steps: when it is told to stop, and now and then in case it is killed."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM
from datamodules.resume import lightning_internals
from tasks.checkpoints.periodic_saving import LastCheckpoint

Handler = Callable[[int, Any], Any]


class SaveOnSigterm(Callback):
    """When any rank gets SIGTERM or Ctrl-C, saves `last.ckpt` and exits with status 143 or 130.

    Unless checkpointing is off, it also saves every so many `minutes`, or less often if that would take over 5% of the
    time. If `last.ckpt` is another run's, the file gets a version in its name.

    Saving waits for the end of the optimizer step or, in validation, of the batch. A second Ctrl-C stops at once.
    Lightning's own handler saves nothing, exits with 0 and can hang under DDP, so this one replaces it. A handler that
    your program has set is still called. The built-in models add this callback themselves; give it to the Trainer of
    your own module.
    """

    def __init__(self, minutes: float = 15) -> None:
        self._minutes, self._received, self._exit_signal = minutes, 0, 0
        self._last: LastCheckpoint | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received = self._exit_signal = 0
        self._last = LastCheckpoint(trainer, self._minutes, self._last.path if self._last else None)
        _replace_lightnings_handler(self._receive)
        if threading.current_thread() is threading.main_thread():
            # Lightning puts the original handler back when the run ends.
            signal.signal(signal.SIGINT, partial(self._interrupt, signal.getsignal(signal.SIGINT), trainer.world_size))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_step(trainer, batch_idx):
            self._save_if_asked(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # Only Packlight's loaders are known to give every rank the same number of batches.
        is_even = trainer.world_size == 1 or isinstance(getattr(trainer, "datamodule", None), BaseDM)
        if trainer.state.fn == "fit" and not trainer.sanity_checking and is_even:
            self._save_if_asked(trainer)
            self._exit_if_saved()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._last and self._last.is_stale:
            self._last.save()

    def _save_if_asked(self, trainer: Trainer) -> None:
        # At `max_steps` the run is about to end, and a resumed one would skip its end.
        if self._last is None or trainer.global_step == trainer.max_steps:
            return
        received, is_due = self._received, int(self._last.is_due)
        if trainer.world_size > 1:
            on_device = torch.tensor([received, is_due], device=trainer.strategy.root_device)
            received, is_due = trainer.strategy.reduce(on_device, reduce_op="max").tolist()
        if received or is_due:
            self._last.save()
        if received:
            name, path = "Ctrl-C" if received == signal.SIGINT else "SIGTERM", self._last.path
            rank_zero_info(f"\nStopped by {name} after step {trainer.global_step}. Continue with --ckpt_path {path}")
            self._exit_signal = received

    def _exit_if_saved(self, *args: Any, **kwargs: Any) -> None:
        if self._exit_signal:
            raise SystemExit(128 + self._exit_signal)

    # Exit in whichever hook comes next, so that the step's metrics are logged first.
    on_train_batch_start = on_validation_start = on_train_epoch_end = _exit_if_saved

    def _receive(self, signum: int, frame: Any) -> None:
        self._received = int(signum)

    def _interrupt(self, before: Any, ranks: int, signum: int, frame: Any) -> None:
        self._received = int(signum)
        # A rank that waits for another runs no Python, so only the system can stop it. That would end a notebook.
        signal.signal(signal.SIGINT, signal.SIG_DFL if ranks > 1 else signal.default_int_handler)
        rank_zero_info("\nSaving after this step. Press Ctrl-C again to stop at once.")
        if callable(before) and before is not signal.default_int_handler:
            with suppress(KeyboardInterrupt):
                before(signum, frame)


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or batch_idx + 1 == trainer.num_training_batches


def stop_at_once_on_sigterm() -> None:
    """Makes SIGTERM stop work with nothing to save, such as evaluation. Lightning's handler would let it finish."""
    _replace_lightnings_handler(None)


def _replace_lightnings_handler(ours: Handler | None) -> None:
    """Replaces Lightning's SIGTERM handler, and keeps the user's. Lightning restores the original when the run ends."""
    if threading.current_thread() is not threading.main_thread():
        return
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, partial) and current.func is _call_all:
        found = current.args[0]
    else:
        found = lightning_internals.others_signal_handlers(current)
    handlers = [handler for handler in (ours, *found) if callable(handler)]
    otherwise = signal.SIG_IGN if signal.SIG_IGN in found else signal.SIG_DFL
    signal.signal(signal.SIGTERM, partial(_call_all, handlers) if handlers else otherwise)


def _call_all(handlers: list[Handler], signum: int, frame: Any) -> None:
    for handler in handlers:
        handler(signum, frame)
