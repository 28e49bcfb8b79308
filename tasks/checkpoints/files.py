"""Writes checkpoint files atomically, with a record of the run, and keeps `last.ckpt` and `best.ckpt`."""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM, PacklightError
from datamodules.core.atomic_writes import replacing
from datamodules.core.option_fields import plain
from datamodules.core.ranks import global_seed
from datamodules.resume.checkpoint_reading import LAST_FILE
from datamodules.resume.lightning_internals import is_missing_metric
from datamodules.resume.migrations import KEY
from datamodules.resume.option_resolver import BATCH_SETTINGS
from datamodules.resume.run_record import ClassConfig, RunRecord

_TRAINER_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "check_val_every_n_epoch", "limit_val_batches"),
    *("gradient_clip_val", "precision", *BATCH_SETTINGS),
)


def describe_run(module: LightningModule) -> RunRecord:
    """The classes, options and Trainer settings from which a command can set the run up again."""
    trainer, data = module.trainer, getattr(module.trainer, "datamodule", None)
    settings = {name: plain(getattr(trainer, name)) for name in _TRAINER_SETTINGS}
    if not isinstance(trainer.val_check_interval, int | float):
        del settings["val_check_interval"]
    if trainer.gradient_clip_algorithm:
        settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm.value
    data_config = None if data is None else ClassConfig.of(data)
    record = data.record_of_rows() if isinstance(data, BaseDM) else RunRecord()
    record = replace(record, model=ClassConfig.of(module), data=data_config, seed=global_seed(), trainer=settings)
    if isinstance(data, BaseDM):
        record = replace(record, commits=dict(data.hub_commits), is_on_sample=not data.base_options.has_data)
    return record


def rebuild_datamodule(data_config: ClassConfig) -> BaseDM:
    """The DataModule of a stored run. It reads no data until a split is asked for."""
    module, _, name = data_config.class_path.rpartition(".")
    try:
        cls = getattr(import_module(module), name)
    except (ImportError, AttributeError):
        cls = None
    if not (isinstance(cls, type) and issubclass(cls, BaseDM)):
        raise PacklightError(
            f"The checkpoint's {data_config.class_path} cannot be imported. Pass one as `datamodule=`."
        )
    return cls(**data_config.arguments_for(cls))


def last_checkpoint(folder: str) -> str:
    """The path of `last.ckpt` in a folder. It is a string, because the folder may be a URL, which `Path` changes."""
    return os.path.join(folder, LAST_FILE)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, so that a crash or a full disk leaves the previous checkpoint whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


class SaveLast(Checkpoint):
    """Writes `last.ckpt` at the end of each epoch."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(last_checkpoint(trainer.default_root_dir), weights_only=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Saves the run if a callback's metric is missing, since that shows only after a whole epoch."""
        if is_missing_metric(trainer, exception):
            self.on_train_epoch_end(trainer, pl_module)
            rank_zero_info(f"\nThe run so far is in {last_checkpoint(trainer.default_root_dir)}")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Describes the run for a user's own module. A BaseTask then replaces this with a fuller description."""
        checkpoint[KEY] = describe_run(pl_module).as_dict()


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
        """Keeps the best score if the run's folder has moved. Lightning would forget it, and overwrite `best.ckpt`."""
        path = self.format_checkpoint_name({})
        if state_dict["dirpath"] != self.dirpath and state_dict["best_k_models"] and os.path.exists(path):
            moved = {"dirpath": self.dirpath, "best_model_path": path, "kth_best_model_path": path}
            state_dict = state_dict | moved | {"best_k_models": {path: state_dict["best_model_score"]}}
        super().load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        if not trainer.enable_validation or (isinstance(data, BaseDM) and not data.validates):
            raise PacklightError(
                "The best checkpoint is chosen by validation, and there is none. Give --data.val_data."
            )
        super().on_train_start(trainer, pl_module)
