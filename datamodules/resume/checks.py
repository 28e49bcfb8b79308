"""Refuses, or warns of, the Trainer settings that cannot work with a planned epoch."""

from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.core.errors import PacklightError


def check_trainer(trainer: Any, batches: int) -> None:
    """`batches` is the length of a training epoch on one rank."""
    if trainer.overfit_batches:
        raise PacklightError("overfit_batches would replace the sampler. Give a few rows as train_data and val_data.")
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise PacklightError("The global batch cannot change in a run. Use accumulate_grad_batches, not a schedule.")
    interval = trainer.val_check_interval
    if (
        isinstance(interval, int)
        and interval > batches
        and trainer.check_val_every_n_epoch
        and trainer.limit_val_batches
    ):
        raise PacklightError(f"val_check_interval is {interval}, and an epoch has {batches} batches. Lower it.")
    if trainer.reload_dataloaders_every_n_epochs:
        rank_zero_warn(
            "reload_dataloaders_every_n_epochs does not read the files again: the data is fixed for a run, so that it "
            "can be resumed. To train on new data, call fit again."
        )
