"""The only module that touches the private state of Lightning's loops: the counters that say how far a run has come.

Lightning's own restart logic depends on the hook in which a checkpoint was saved, counts micro-batches where a
change of ranks needs optimizer steps, and drifts over repeated resumptions. So it is bypassed: the run starts as a
fresh one would, with the counters set to the saved position.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer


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
