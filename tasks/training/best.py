"""Keeps the best checkpoint of a run beside its last one."""

import os
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import BaseDM, PacklightError
from datamodules.base import pipeline_of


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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning would forget the best score of a run whose folder has been moved, and overwrite its checkpoint."""
        path = self.format_checkpoint_name({})
        if state_dict["dirpath"] != self.dirpath and state_dict["best_k_models"] and os.path.exists(path):
            moved = {"dirpath": self.dirpath, "best_model_path": path, "kth_best_model_path": path}
            state_dict = state_dict | moved | {"best_k_models": {path: state_dict["best_model_score"]}}
        super().load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        if not trainer.enable_validation or (isinstance(data, BaseDM) and not pipeline_of(data).catalog.has("val")):
            raise PacklightError(
                "The best checkpoint is chosen by validation, and there is none. Give --data.val_data."
            )
        super().on_train_start(trainer, pl_module)
