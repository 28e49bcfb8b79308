"""The only module that touches the private state of Lightning's loops, such as the counters of a run's progress.

Lightning's own restart logic depends on the hook in which a checkpoint was saved, counts micro-batches where a
change of ranks needs optimizer steps, and drifts over repeated resumptions. So it is bypassed: the run starts as a
fresh one would, with the counters set to the saved position.
"""

import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.saving import _load_state


def peek_at_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint that the running Trainer is going to restore, or an empty dict.

    Lightning says which one that is only after `setup` and sharding, which is too late to load the weights as the
    stored run had them. So the path is read from the Trainer's running call. A local file's tensors are not read.
    """
    call = _running_call(Trainer._run, "self", trainer)
    if not (path := call.get("ckpt_path")):
        return {}
    weights_only = call["weights_only"]
    file = Path(path, "meta.pt") if Path(path).is_dir() else Path(path)  # A folder holds a checkpoint in shards.
    try:
        if file.is_file():
            return torch.load(file, "cpu", weights_only=weights_only, mmap=True)
        return trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        return {}  # Lightning will report this when it reads the checkpoint itself.


def checkpoint_being_loaded(module: LightningModule) -> dict[str, Any]:
    """The checkpoint of a running `load_from_checkpoint`, which calls `configure_model` before it shows that."""
    return _running_call(_load_state, "obj", module).get("checkpoint", {})


def _running_call(function: Any, name: str, value: object) -> dict[str, Any]:
    """The local variables of the call of `function` that led here, if its variable `name` is that value."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code is function.__code__ and frame.f_locals.get(name) is value):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def avoid_inference_mode(trainer: Trainer) -> None:
    """Makes evaluation run under `no_grad`, as `Trainer(inference_mode=False)` does."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def save_position(trainer: Trainer) -> dict[str, Any]:
    """Where the run would go on. A checkpoint from the middle of an optimizer step repeats that step."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.total
    epoch, batch = divmod(batches.processed, max(1, int(min(trainer.num_training_batches, 2**62))))  # type: ignore[attr-defined]
    return {
        "epoch": epoch,
        "step": batch // trainer.accumulate_grad_batches,
        "epoch_end_pending": trainer.current_epoch < epoch,
        "validation_pending": batches.completed < batches.processed,  # type: ignore[attr-defined]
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
        if position["validation_pending"] and loop._should_check_val_fx(fit_loop._data_fetcher):
            loop._batches_that_stepped -= 1
            trainer.validating = True
            loop.val_loop.run()
            trainer.training = True
            loop._batches_that_stepped += 1

    loop.reset = reset_to_position
