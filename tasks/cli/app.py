"""LightningCLI, with defaults that make `fit --data X` a whole run."""

import logging
import os
import signal
import sys
import time
import warnings
from argparse import ArgumentError
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.callbacks.progress import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules import PacklightError
from datamodules.core.errors import printable
from datamodules.core.urls import redacted
from datamodules.core.writing import check_writable
from datamodules.options import SOURCE_OPTIONS
from datamodules.resume import lightning_internals
from datamodules.resume.record import RunRecord
from datamodules.sources.source import without_credentials
from tasks.backbone.view import is_out_of_memory
from tasks.base import BaseTask
from tasks.checkpoints.files import AtomicCheckpointIO, SaveLast, is_missing_metric, last_checkpoint
from tasks.cli import flags, help_text
from tasks.cli.commands import Commands
from tasks.cli.compare import compare
from tasks.cli.ownership import (
    RemoveEarlierRun,
    check_replaceable,
    holds_run,
    is_from_run_in,
    is_requeued,
    locked,
    new_folder,
)
from tasks.cli.run_folder import ClosingWords, MetricsFile, SaveConfig
from tasks.cli.run_report import RunReport
from tasks.training.failures import memory_advice
from tasks.training.signals import SaveOnSigterm

_NOISE = (
    "does not have many workers",
    "It is recommended to use `self.log",  # The metrics are reduced over the ranks already.
    "LightningCLI's args parameter",
    "Total length of `list` across ranks is zero",  # There is no validation data, as the log has said.
    "`gradient_checkpointing_enable` is deprecated",  # Its successor is missing in the oldest supported release.
    "You have overridden `transfer_batch_to_device`",  # The DataModule has no such hook that it could displace.
    "LeafSpec",
    "exists and is not empty",  # The best checkpoint is kept in the run's folder.
    "Metric `SpearmanCorrcoef`",
)
_OUR_COMMANDS = ("validate", "test", "predict", "generate", "inspect", "export", "prepare")
_COMMANDS = LightningCLI.subcommands() | {name: {"model", "datamodule"} for name in _OUR_COMMANDS}


class _Parser(LightningArgumentParser):
    def dump(self, namespace: Any, *args: Any, **kwargs: Any) -> str:
        """This is the text of `config.yaml` and of `--print_config`. It has no credential that a source's URL holds."""
        config = namespace.clone()
        for key in (f"data.init_args.{name}" for name in SOURCE_OPTIONS):
            if key in config:
                config[key] = without_credentials(config[key])
        return super().dump(config, *args, **kwargs)


class _CLI(lightning_internals.FlagsBeatCheckpoint, LightningCLI):
    def __init__(self, args: list[str], stored: RunRecord, is_seeded: bool, **kwargs: Any) -> None:
        # Each subcommand's parser takes a while to build, so only the one that is named gets one.
        self._commands = {args[0]: _COMMANDS[args[0]]} if args[0] in _COMMANDS else _COMMANDS
        self._stored, self._is_seeded = stored, is_seeded
        try:
            with ExitStack() as self._cleanup:
                super().__init__(args=args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # Any one rank may run out of memory, so each speaks for itself.
            advice = memory_advice(error, getattr(self, "model", None), getattr(self, "trainer", None))
            print(f"Error: {printable(advice)}", file=sys.stderr, flush=True)
            sys.exit(1)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return self._commands

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(formatter_class=help_text.Formatter, exit_on_error=False, **kwargs)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_parser = parser
        if list(self._commands) == ["fit"]:
            parser.add_argument("--overwrite", type=bool, default=False, help="Replace the run that the folder holds.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if args[1:] == [help_text.SHORT]:
            help_text.print_short(args[0], self._command_parser)
            sys.exit(0)
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            raise PacklightError(help_text.plain_error(str(error))) from None

    def instantiate_classes(self) -> None:
        """Reports a constructor's complaint about an option without the text that jsonargparse wraps it in."""
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, PacklightError):
                cause = cause.__cause__
            raise PacklightError(str(cause)) from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self.subcommand == "prepare":  # It needs none of the devices that a config or SLURM describes.
            return Commands(accelerator="cpu", devices=1, logger=False, plugins=[LightningEnvironment()])
        config = self.config_init[self.subcommand].trainer
        given, is_fit = self.config[self.subcommand], self.subcommand == "fit"  # `config.yaml` is written from `given`.
        folder = config.default_root_dir
        if is_fit and folder is None:
            folder = self._cleanup.enter_context(new_folder(type(self.datamodule).__name__))
        elif folder is not None and (is_fit or config.logger is not False):
            rank_zero_only(check_writable)(last_checkpoint(folder))
        is_requeue = is_fit and is_requeued(folder)
        is_taken = folder is not None and holds_run(folder) and not is_requeue
        is_others = is_taken and not is_from_run_in(folder, given.ckpt_path, self._stored)
        replaces = is_others and is_fit and not config.fast_dev_run
        if replaces:
            start = self.model.hparams.init_from if isinstance(self.model, BaseTask) else None
            check_replaceable(folder, given.overwrite, start)
        is_new = replaces or not (given.ckpt_path or is_requeue)
        saves = config.enable_checkpointing is not False and not config.barebones and not config.fast_dev_run
        if config.max_epochs is None and config.max_steps == -1 and config.max_time is None:
            kwargs["max_epochs"] = 1

        loggers = [logger for logger in _as_list(config.logger) if isinstance(logger, Logger)]
        if folder is not None and config.logger is not False and (is_fit or not is_others):
            loggers.insert(0, MetricsFile(str(folder), is_fit, is_new))
        callbacks, plugins = _without_repeats(_as_list(config.callbacks)), _as_list(config.plugins)
        if replaces:
            callbacks.insert(0, RemoveEarlierRun())
        if saves:
            callbacks.append(SaveLast())
        if not config.fast_dev_run:
            callbacks += [RunReport(), ClosingWords()] if is_fit else []
        if not any(isinstance(callback, SaveOnSigterm) for callback in callbacks):
            callbacks.append(SaveOnSigterm())
        if config.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(TQDMProgressBar())
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        if config.precision is None and not any(isinstance(plugin, Precision) for plugin in plugins):
            precision = _default_precision(str(self.subcommand), self._stored, config.accelerator, config.strategy)
            kwargs["precision"] = given.trainer.precision = precision
        trainer = super().instantiate_trainer(
            default_root_dir=folder, logger=loggers or False, callbacks=callbacks, plugins=plugins, **kwargs
        )
        if is_fit and trainer.is_global_zero and not config.fast_dev_run:
            self._cleanup.enter_context(locked(folder))
        return trainer

    def before_inspect(self) -> None:
        self.datamodule.follow_run(self._stored)

    before_export = before_prepare = before_inspect

    def before_generate(self) -> None:
        self.trainer.is_seeded = self._is_seeded  # type: ignore[attr-defined]

    def before_predict(self) -> None:
        """A user's module need not record its options, and a journal must know them."""
        self.trainer.model_options = repr(self.config[self.subcommand].model)  # type: ignore[attr-defined]

    def fit(self, **kwargs: Any) -> None:
        try:
            self.trainer.fit(**kwargs)
        except PacklightError:
            # Ranks that wait for a checkpoint which this one could not write would end with tracebacks.
            if self.trainer.strategy.launcher and self.trainer.is_global_zero:
                self.trainer.strategy.launcher.kill(signal.SIGKILL)
            raise
        except RuntimeError as error:
            if is_missing_metric(error):
                raise PacklightError(str(error)) from None
            raise


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else list(args)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that `--data module.Class` finds a file in the working folder.
    for message in _NOISE:
        warnings.filterwarnings("ignore", f".*{message}")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_not_chatter)
    try:
        if args[:1] == ["compare"]:
            compare(args[1:], _run_command)
        else:
            _run_command(args)
    except (PacklightError, MisconfigurationException) as error:
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(f"Error: {printable(redacted(str(error)))}", file=sys.stderr, flush=True)
        else:
            time.sleep(2)  # Launchers end all ranks when one exits, and the first has yet to speak.
        sys.exit(1)


def _run_command(args: list[str]) -> LightningCLI:
    is_command = bool(args) and args[0] in _COMMANDS
    completed = flags.complete(args[0], args[1:]) if is_command else flags.Completed(args[1:])
    args[1:], classes, stored, is_seeded = completed
    return _CLI(
        **classes,
        stored=stored,
        is_seeded=is_seeded,
        parser_class=_Parser,
        trainer_class=Commands,
        trainer_defaults={
            "log_every_n_steps": 1,
            "num_sanity_val_steps": 0,
            "gradient_clip_val": 1.0,
            "enable_model_summary": False,
        },
        seed_everything_default=0,
        save_config_callback=SaveConfig,
        parser_kwargs={
            "prog": help_text.program(),
            "description": help_text.DESCRIPTION,
            "epilog": help_text.classes(),
        },
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        args=args or ["--help"],
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def _without_repeats(callbacks: list[Any]) -> list[Any]:
    """A callback that both the checkpoint and the command give is kept once, in the command's form."""
    keys = [c.state_key if isinstance(c, EarlyStopping | ModelCheckpoint) else id(c) for c in callbacks]
    return list(dict(zip(keys, callbacks, strict=True)).values())


def _is_not_chatter(record: logging.LogRecord) -> bool:
    return not any(word in record.getMessage() for word in ("Tip:", "TPU available"))


def _default_precision(command: str, stored: RunRecord, accelerator: Any, strategy: Any) -> str:
    """That of the command's checkpoint, or else the fastest that the device has."""
    if command in ("export", "inspect"):
        return "32-true"
    if precision := stored.trainer.get("precision"):
        return precision
    wants_gpu = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    # Asking the GPU starts CUDA, after which a process cannot fork.
    can_ask = wants_gpu and CUDAAccelerator.is_available() and strategy not in ("ddp_fork", "ddp_notebook")
    return "bf16-mixed" if can_ask and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"
