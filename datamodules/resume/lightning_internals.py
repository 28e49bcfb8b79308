"""Saves where a run is, and makes Lightning's loops go on from exactly there. This touches their private state.

Lightning's own restart logic depends on the hook in which a checkpoint was saved, counts micro-batches where a
change of ranks needs optimizer steps, and drifts over repeated resumptions. So it is bypassed: the run starts as a
fresh one would, with the counters set to the saved position, and does what was still to be done there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from lightning.pytorch.trainer.call import _call_callback_hooks
from lightning.pytorch.utilities import rank_zero_info

from datamodules.resume.loop_state import running_call

_VALIDATION_END, _EPOCH_END = "on_validation_end", "on_train_epoch_end"


def save_position(trainer: Trainer) -> dict[str, Any]:
    """Where the run would go on. A checkpoint from the middle of an optimizer step repeats that step."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    epoch, batch = divmod(batches.processed, max(1, int(min(trainer.num_training_batches, 2**62))))
    call = running_call(_call_callback_hooks, "trainer", trainer)
    hook, callbacks = call.get("hook_name", ""), call.get("callbacks", [])
    is_after_batch = batches.completed < batches.processed or (trainer.validating and batches.processed > 0)
    repeated = batch % trainer.accumulate_grad_batches
    is_past_step = is_after_batch and not repeated
    later = callbacks[callbacks.index(call["callback"]) + 1 :] if call else []
    # EarlyStopping and the savers come last at an epoch's end. If an earlier callback saves, all of it runs again.
    epochs: Any = trainer.fit_loop.epoch_progress.current
    has_ended = epochs.processed > epochs.completed and (not call or call["monitoring_callbacks"])
    return {
        "epoch": epoch,
        "step": batch // trainer.accumulate_grad_batches,
        "epoch_end_pending": trainer.current_epoch < epoch,
        "validation_pending": is_past_step and hook != _VALIDATION_END,
        "plateau_pending": is_past_step,
        "repeated": [repeated - (is_after_batch and hook != _VALIDATION_END), trainer.accumulate_grad_batches],
        "hook": _EPOCH_END if has_ended else hook * (hook == _VALIDATION_END),
        "waiting": [callback.state_key for callback in later],
        "metrics": {k: v.detach().cpu() for k, v in trainer.callback_metrics.items() if isinstance(v, torch.Tensor)},
    }


def restore_position(trainer: Trainer, position: dict[str, Any], on_start: Callable[[], None]) -> None:
    """Makes training continue at `position`, and calls `on_start` then. Call it while the checkpoint is restored."""
    fit_loop: Any = trainer.fit_loop
    loop = fit_loop.epoch_loop
    saved = trainer._checkpoint_connector._loaded_checkpoint.pop("loops")["fit_loop"]
    loop.automatic_optimization.optim_progress.load_state_dict(
        saved["epoch_loop.automatic_optimization.optim_progress"]
    )
    loop.manual_optimization.optim_step_progress.load_state_dict(
        saved["epoch_loop.manual_optimization.optim_step_progress"]
    )
    position = _with_later_keys(position, saved["epoch_progress"]["current"])
    closing = position["epoch_end_pending"]
    fit_loop.epoch_progress.reset()
    fit_loop.epoch_progress.increment_by(position["epoch"] - closing)

    def reset_to_position() -> None:
        del loop.reset
        loop.reset()
        on_start()
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        done = position["step"] * accumulation
        loop.batch_progress.reset()
        loop.batch_progress.total.increment_by(position["epoch"] * batches + done)
        loop.batch_progress.current.increment_by(batches if closing else done)
        loop._batches_that_stepped = position["epoch"] * -(-batches // accumulation) + position["step"]
        if trainer.current_epoch == 0:
            iter(fit_loop._data_fetcher)  # A loader of the user's may have started before the position was known.
        loop.batch_progress.is_last_batch = closing
        _finish_step(trainer, position)
        _validate_only_once(trainer, *position.get("repeated", (0, 0)))
        _stay_stopped(trainer)
        if position["hook"] == _EPOCH_END and loop.done:
            _end_epoch_for_only(trainer, position["waiting"])

    loop.reset = reset_to_position


def _with_later_keys(position: dict[str, Any], epochs: dict[str, int]) -> dict[str, Any]:
    """The first release saved no metrics and no hook. Lightning's own counters show if the epoch was being ended."""
    hook = _EPOCH_END * (epochs["processed"] > epochs["completed"])
    return {"hook": hook, "waiting": [], "plateau_pending": position["validation_pending"], "metrics": None} | position


def _finish_step(trainer: Trainer, position: dict[str, Any]) -> None:
    """Does what follows an optimizer step and had not been done: validation, its callbacks, and plateau schedules."""
    loop: Any = trainer.fit_loop.epoch_loop
    device, is_due = trainer.strategy.root_device, loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.callback_metrics.update({name: value.to(device) for name, value in (position["metrics"] or {}).items()})
    is_monitored = trainer.early_stopping_callbacks or any(
        own.reduce_on_plateau for own in trainer.lr_scheduler_configs
    )
    loop._batches_that_stepped -= 1
    trainer.validating = True
    if position["validation_pending"] and is_due:
        loop.val_loop.run()
    elif position["hook"] == _VALIDATION_END:
        with _only(trainer, position["waiting"]):
            _call_callback_hooks(trainer, _VALIDATION_END)
    elif position["metrics"] is None and position["epoch_end_pending"] and is_due and is_monitored:
        with _only(trainer, []):
            loop.val_loop.run()
    trainer.training = True
    loop._batches_that_stepped += 1
    if position["plateau_pending"]:
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)


def _validate_only_once(trainer: Trainer, batches: int, accumulation: int) -> None:
    """The first batches of a step that is run again get no validation, as the callbacks have counted theirs."""
    loop: Any = trainer.fit_loop.epoch_loop
    if batches > 0 and accumulation == trainer.accumulate_grad_batches:
        last = loop.batch_progress.total.processed + batches

        def is_due(fetcher: Any) -> bool:
            if loop.batch_progress.total.processed >= last:
                del loop._should_check_val_fx
            return False

        loop._should_check_val_fx = is_due


def _stay_stopped(trainer: Trainer) -> None:
    stoppers: list[EarlyStopping] = trainer.early_stopping_callbacks
    if not trainer.should_stop and any(own.stopping_reason != EarlyStoppingReason.NOT_STOPPED for own in stoppers):
        trainer.should_stop = True
        rank_zero_info("This run had stopped early, and stays stopped. To train on, resume it without EarlyStopping.")


def _end_epoch_for_only(trainer: Trainer, waiting: list[str]) -> None:
    """Ends the epoch once more, for the schedulers and for those callbacks that had not had their turn."""
    fit_loop: Any = trainer.fit_loop
    module = trainer.lightning_module

    def on_advance_end() -> None:
        del fit_loop.on_advance_end
        vars(module)[_EPOCH_END] = lambda: None
        try:
            with _only(trainer, waiting):
                fit_loop.on_advance_end()
        finally:
            del vars(module)[_EPOCH_END]

    fit_loop.on_advance_end = on_advance_end


@contextmanager
def _only(trainer: Trainer, keys: list[str]) -> Iterator[None]:
    """Keeps the other callbacks from the hooks that end a validation or an epoch. Their state is still saved."""
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    others = [callback for callback in callbacks if callback.state_key not in keys]
    before = [dict(vars(callback)) for callback in others]
    for callback in others:
        vars(callback).update(dict.fromkeys((_VALIDATION_END, _EPOCH_END), lambda *args: None))
    try:
        yield
    finally:
        for callback, own in zip(others, before, strict=True):
            for hook in (_VALIDATION_END, _EPOCH_END):
                del vars(callback)[hook]
                vars(callback).update({hook: own[hook]} if hook in own else {})
