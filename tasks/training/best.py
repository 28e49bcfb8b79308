"""Keeps the best checkpoint of a run beside its last one."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import PacklightError


class SaveBest(ModelCheckpoint):
    """After each validation that is the best so far, writes `best.ckpt` in the Trainer's `default_root_dir`."""

    def __init__(self, monitor: str = "val/loss", mode: str = "min") -> None:
        """
        Args:
            monitor: The metric that decides.
            mode: Whether its `min` or its `max` is best.
        """
        super().__init__(None, "best", monitor, mode=mode, save_on_train_epoch_end=False, enable_version_counter=False)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.dirpath = ModelCheckpoint(trainer.default_root_dir).dirpath  # This gives the form that Lightning compares.
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due_now = trainer.check_val_every_n_epoch in (None, 1)  # Otherwise the loader has yet to be made.
        if not trainer.enable_validation or (is_due_now and not sum(trainer.num_val_batches)):
            raise PacklightError(
                "The best checkpoint is chosen by validation, and there is none. Give --data.val_data."
            )
        super().on_train_start(trainer, pl_module)
