"""Turns a command line and its resolved options into objects, with jsonargparse, which knows every option's type."""

from argparse import ArgumentError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules import BaseDM, PacklightError
from datamodules.resume.init_args import RecordsArguments, Setting, arguments_of
from datamodules.resume.option_resolver import part_of
from datamodules.resume.run_record import RunRecord
from tasks.cli.help_text import plain_error
from tasks.commands.subcommands import Commands


@contextmanager
def plain_errors() -> Iterator[None]:
    """Reports a mistake in an option without the text that jsonargparse wraps it in."""
    try:
        yield
    except ArgumentError as error:
        raise PacklightError(plain_error(str(error))) from None
    except (ValueError, MisconfigurationException) as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, PacklightError):
            cause = cause.__cause__
        raise PacklightError(str(cause)) from None


def note_sources(settings: Mapping[str, Setting], **objects: Any) -> None:
    """Records where each option's value came from. The objects cannot tell, as the parser passes them every option."""
    for part, instance in objects.items():
        if isinstance(instance, RecordsArguments):
            arguments_of(instance).sources |= {name: found.source for name, found in part_of(settings, part).items()}


def trainer_defaults(config: Any, stored: RunRecord) -> dict[str, Any]:
    """The arguments that every command adds to the Trainer's `config`, in which objects have been built.

    The default precision is that of the `stored` run, or else the fastest that the device supports.
    """
    callbacks, plugins = as_list(config.callbacks), as_list(config.plugins)
    if config.enable_progress_bar is not False and not any(isinstance(callback, ProgressBar) for callback in callbacks):
        callbacks.append(TQDMProgressBar())
    if config.precision is not None or any(isinstance(plugin, Precision) for plugin in plugins):
        return {"callbacks": callbacks}
    wants_gpu = config.accelerator in ("auto", "gpu", "cuda") or isinstance(config.accelerator, CUDAAccelerator)
    # Asking the GPU starts CUDA, after which a process cannot fork.
    can_ask = wants_gpu and CUDAAccelerator.is_available() and config.strategy not in ("ddp_fork", "ddp_notebook")
    has_bf16 = can_ask and torch.cuda.is_bf16_supported(including_emulation=False)
    return {
        "callbacks": callbacks,
        "precision": stored.trainer.get("precision", "bf16-mixed" if has_bf16 else "32-true"),
    }


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


class Evaluations:
    """Builds the objects of one evaluation after another, for a command that runs several."""

    def __init__(self) -> None:
        self._parser = parser = LightningArgumentParser(exit_on_error=False)
        parser.add_argument("--config", action="config")
        parser.add_argument("--seed_everything", type=int, default=0)
        parser.add_argument("--weights_only", type=bool | None)
        parser.add_lightning_class_args(Commands, "trainer")
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
        parser.add_lightning_class_args(BaseDM, "data", subclass_mode=True)

    def build(
        self, flags: list[str], settings: Mapping[str, Setting], stored: RunRecord
    ) -> tuple[Commands, Any, BaseDM]:
        """Builds the Trainer, the model and the DataModule of one evaluation. The Trainer logs and saves nothing."""
        with plain_errors():
            config = self._parser.parse_args(flags)
            config.trainer.logger = False
            seed_everything(config.seed_everything, workers=True, verbose=False)
            built = self._parser.instantiate(config)
            trainer = Commands(**{**built.trainer, **trainer_defaults(built.trainer, stored)})
        note_sources(settings, data=built.data, model=built.model)
        return trainer, built.model, built.data
