"""Packlight's part of a checkpoint: its format version, and all that is needed to build both classes again."""

import os
import pickle
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules import BaseDM
from datamodules.base import pipeline_of
from datamodules.core.arguments import arguments_to_rebuild, plain, without_trust
from datamodules.core.errors import PacklightError, first_line
from datamodules.core.format_version import FORMAT_VERSION, KEY
from datamodules.core.ranks import global_seed
from datamodules.core.writing import replacing
from tasks.checkpoints.migration import migrate

BATCH_SETTINGS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")
"""Trainer settings that count batches, and so hold only for the same devices and batch size."""
_TRAINER_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "check_val_every_n_epoch", "limit_val_batches"),
    *("gradient_clip_val", "precision", *BATCH_SETTINGS),
)


def class_path(cls: type) -> str:
    """The path by which a checkpoint names a class. For ours it is the public name, which survives a file's move."""
    package = cls.__module__.partition(".")[0]
    return f"{package if package in ('datamodules', 'tasks') else cls.__module__}.{cls.__qualname__}"


def describe_run(module: LightningModule) -> dict[str, Any]:
    """The classes, options and Trainer settings from which a command can set the run up again."""
    trainer = module.trainer
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "seed": global_seed(),
        "trainer": {name: plain(getattr(trainer, name)) for name in _TRAINER_SETTINGS},
    }
    if not isinstance(trainer.val_check_interval, int | float):
        del description["trainer"]["val_check_interval"]
    if trainer.gradient_clip_algorithm:
        description["trainer"]["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm.value
    for key, part in (("model", module), ("data", getattr(trainer, "datamodule", None))):
        if part is not None:
            description[key] = {"class_path": class_path(type(part)), "init_args": arguments_to_rebuild(part)}
    if isinstance(data := getattr(trainer, "datamodule", None), BaseDM):
        description["commits"] = dict(pipeline_of(data).commits)
        if pipeline_of(data).option("trust_remote_code"):
            description["data"]["init_args"].pop("trust_remote_code", None)
    return description


def rebuild_datamodule(saved: dict[str, Any]) -> BaseDM:
    """The DataModule that `describe_run` described. It reads no data until a split is asked for."""
    module, _, name = saved["class_path"].rpartition(".")
    try:
        cls = getattr(import_module(module), name)
    except (ImportError, AttributeError):
        cls = None
    if not (isinstance(cls, type) and issubclass(cls, BaseDM)):
        raise PacklightError(f"The checkpoint's {saved['class_path']} cannot be imported. Pass one as `datamodule=`.")
    return cls(**without_trust(cls, BaseDM, saved["init_args"]))


def last_checkpoint(folder: str) -> str:
    """The folder may be a URL, which `Path` would change."""
    return os.path.join(folder, "last.ckpt")


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Opens a checkpoint in the present format. It is memory-mapped, so weights are read only if they are used."""
    try:
        checkpoint = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise PacklightError(f"{path} cannot be read as a checkpoint: it is not only tensors and plain data.") from None
    except (OSError, RuntimeError) as error:
        raise PacklightError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise PacklightError(f"{path} is not a Lightning checkpoint.")
    if KEY in checkpoint:
        migrate(checkpoint[KEY])
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, so that a crash or a full disk leaves the previous checkpoint whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)
