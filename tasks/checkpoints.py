"""Packlight's part of a checkpoint: its format version, and all that is needed to build both classes again."""

import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules.arguments import Arguments, accepted_arguments, plain
from datamodules.distributed import global_seed
from datamodules.errors import PacklightError, first_line
from datamodules.resume import FORMAT_VERSION, check_format
from datamodules.storage.atomic import replacing

KEY = "packlight"
BATCH_SETTINGS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")
"""Trainer settings that count batches, and so hold only for the same devices and batch size."""
_TRAINER_SETTINGS = ("max_epochs", "max_steps", "gradient_clip_val", "precision", *BATCH_SETTINGS)


def class_path(cls: type) -> str:
    """For our own classes the public name, which outlives any move between files."""
    package = cls.__module__.partition(".")[0]
    return f"{package if package in ('datamodules', 'tasks') else cls.__module__}.{cls.__qualname__}"


def describe_run(module: LightningModule) -> dict[str, Any]:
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
            arguments = getattr(part, "_arguments", None)
            options = arguments.again(part.hparams) if isinstance(arguments, Arguments) else plain(part.hparams)
            accepted = accepted_arguments(type(part))
            options = {name: value for name, value in options.items() if name in accepted}
            description[key] = {"class_path": class_path(type(part)), "init_args": options}
    return description


def last_checkpoint(folder: str) -> Path:
    return Path(folder, "last.ckpt")


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Memory-mapped, so weights are read only if they are used."""
    try:
        checkpoint = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise PacklightError(f"{path} cannot be read as a checkpoint: it is not only tensors and plain data.") from None
    except (OSError, RuntimeError) as error:
        raise PacklightError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise PacklightError(f"{path} is not a Lightning checkpoint.")
    if KEY in checkpoint:
        check_format(checkpoint[KEY]["format_version"])
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, so that a crash or a full disk leaves the previous checkpoint whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)
