"""LightningCLI, with defaults that make `fit --data X` a whole run."""

import logging
import os
import signal
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import lightning
import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules import PacklightError
from datamodules.core.atomic_writes import check_writable
from datamodules.core.urls import redacted
from datamodules.options import SOURCE_OPTIONS
from datamodules.resume import lightning_internals
from datamodules.resume.checkpoint_reading import run_folder_of
from datamodules.resume.option_resolver import GRADIENT_CLIP
from datamodules.sources.source import without_credentials
from packlight.errors import printable
from packlight.model_view import is_out_of_memory
from tasks.base import BaseTask
from tasks.checkpoints.files import AtomicCheckpointIO, SaveLast, last_checkpoint
from tasks.cli import argv_merging, help_text
from tasks.cli.compare import compare
from tasks.cli.loggers import finish_wandb, place_loggers
from tasks.cli.parsing import as_list, note_sources, plain_errors, trainer_defaults
from tasks.cli.top_level_help import CLASSES, COMMANDS
from tasks.commands.subcommands import Commands
from tasks.runs.folder import MetricsFile, PrintRunEnd, SaveConfig
from tasks.runs.folder_lock import (
    RemoveEarlierRun,
    check_replaceable,
    holds_run,
    is_from_run_in,
    is_requeued,
    locked,
    new_folder,
)
from tasks.runs.html_report import RunReport
from tasks.runs.program_name import program
from tasks.runs.run_summary import PrintRunStart, heading
from tasks.training.failures import advising_on_memory, memory_advice
from tasks.training.signals import SaveOnSigterm

_IGNORED_WARNINGS = (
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
_WHOLE_SPLIT = -1
"""The `num_sanity_val_steps` that validates the initial weights on the whole split, for the run's report."""


class _Parser(LightningArgumentParser):
    def dump(self, namespace: Any, *args: Any, **kwargs: Any) -> str:
        """The text of `config.yaml` and of `--print_config`, without any credentials in the sources' URLs."""
        config = namespace.clone()
        for key in (f"data.init_args.{name}" for name in SOURCE_OPTIONS):
            if key in config:
                config[key] = without_credentials(config[key])
        return super().dump(config, *args, **kwargs)


class _CLI(lightning_internals.FlagsBeatCheckpoint, LightningCLI):
    def __init__(self, command: str, completed: argv_merging.CompletedFlags) -> None:
        self._command, self._completed = command, completed
        with ExitStack() as self._cleanup, advising_on_memory(self):
            super().__init__(
                **completed.classes,
                args=[command, *completed.flags],
                parser_class=_Parser,
                trainer_class=Commands,
                trainer_defaults={
                    "log_every_n_steps": 1,
                    "num_sanity_val_steps": _WHOLE_SPLIT,
                    "gradient_clip_val": GRADIENT_CLIP,
                    "enable_model_summary": False,
                },
                seed_everything_default=0,
                save_config_callback=SaveConfig,
                parser_kwargs={"prog": program(), "epilog": CLASSES},
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the subcommand that was named, because each subcommand's parser takes a while to build."""
        return {self._command: LightningCLI.subcommands()["fit"] if self._command == "fit" else {"model", "datamodule"}}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(formatter_class=help_text.Formatter, exit_on_error=False, **kwargs)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_parser = parser
        if self._command == "fit":
            parser.add_argument("--overwrite", type=bool, default=False, help="Replace the run that the folder holds.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if args[1:] == [help_text.SHORT]:
            help_text.print_short(args[0], self._command_parser)
            sys.exit(0)
        with plain_errors():
            super().parse_arguments(parser, args)

    def instantiate_classes(self) -> None:
        given = self.config[self._command]
        self._folder = given.trainer.default_root_dir
        if self._command == "fit" and self._folder is None:
            self._folder = self._cleanup.enter_context(new_folder(given.data.class_path.rpartition(".")[2]))
        placed = self.config.clone()
        of_checkpoint = given.get("ckpt_path") and run_folder_of(given.ckpt_path)
        place_loggers(placed[self._command].trainer.logger, str(self._folder or of_checkpoint or "runs"))
        with plain_errors():
            self.config_init = self.parser.instantiate(placed)
            self.datamodule, self.model = (self.config_init[self._command][part] for part in ("data", "model"))
            note_sources(self._completed.settings, data=self.datamodule, model=self.model)
            self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self.subcommand == "prepare":  # It needs none of the devices that a config or SLURM describes.
            return Commands(accelerator="cpu", devices=1, logger=False, plugins=[LightningEnvironment()])
        config = self.config_init[self.subcommand].trainer
        given, is_fit = self.config[self.subcommand], self.subcommand == "fit"  # `config.yaml` is written from `given`.
        folder = self._folder
        if folder is not None and (is_fit or config.logger is not False):
            rank_zero_only(check_writable)(last_checkpoint(folder))
        is_requeue = is_fit and is_requeued(folder)
        is_taken = folder is not None and holds_run(folder) and not is_requeue
        is_another_run = is_taken and not is_from_run_in(folder, given.ckpt_path, self._completed.checkpoint)
        replaces = is_another_run and is_fit and not config.fast_dev_run
        if replaces:
            start = self.model.hparams.init_from if isinstance(self.model, BaseTask) else None
            check_replaceable(folder, given.overwrite, start)
        is_new = replaces or not (given.ckpt_path or is_requeue)
        saves = config.enable_checkpointing is not False and not config.barebones and not config.fast_dev_run
        if config.max_epochs is None and config.max_steps == -1 and config.max_time is None:
            kwargs["max_epochs"] = 1
        if not is_new and config.num_sanity_val_steps == _WHOLE_SPLIT:
            kwargs["num_sanity_val_steps"] = 0
        kwargs |= trainer_defaults(config, self._completed.checkpoint) | {
            "gradient_clip_val": config.gradient_clip_val or 0
        }
        if "precision" in kwargs:
            kwargs["precision"] = "32-true" if self.subcommand in ("export", "inspect") else kwargs["precision"]
            given.trainer.precision = kwargs["precision"]

        loggers = [logger for logger in as_list(config.logger) if isinstance(logger, Logger)]
        if any(isinstance(logger, WandbLogger) for logger in loggers):
            self._cleanup.push(finish_wandb)
        if folder is not None and config.logger is not False and (is_fit or not is_another_run):
            loggers.insert(0, MetricsFile(str(folder), is_fit, is_new))
        callbacks, plugins = _without_repeats(kwargs.pop("callbacks")), as_list(config.plugins)
        if replaces:
            callbacks.insert(0, RemoveEarlierRun(folder))
        if saves:
            callbacks.append(SaveLast())
        if not config.fast_dev_run:
            callbacks = [PrintRunStart(), *callbacks, RunReport(), PrintRunEnd()] if is_fit else callbacks
        if not any(isinstance(callback, SaveOnSigterm) for callback in callbacks):
            callbacks.append(SaveOnSigterm())
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        trainer = super().instantiate_trainer(
            default_root_dir=folder, logger=loggers or False, callbacks=callbacks, plugins=plugins, **kwargs
        )
        if is_fit and trainer.is_global_zero and not config.fast_dev_run:
            self._cleanup.enter_context(locked(folder))
        return trainer

    def before_inspect(self) -> None:
        self.datamodule.follow_run(self._completed.checkpoint)

    before_export = before_prepare = before_inspect

    def before_generate(self) -> None:
        self.trainer.is_seeded = self._completed.is_seeded  # type: ignore[attr-defined]

    def before_predict(self) -> None:
        """Gives the Trainer the model's options, which the journal needs and a user's module may not record."""
        self.trainer.model_options = repr(self.config[self.subcommand].model)  # type: ignore[attr-defined]

    def fit(self, **kwargs: Any) -> None:
        rank_zero_info(heading(self.model, self.datamodule))
        try:
            self.trainer.fit(**kwargs)
        except PacklightError:
            # Ranks that wait for a checkpoint which this one could not write would end with tracebacks.
            if self.trainer.strategy.launcher and self.trainer.is_global_zero:
                self.trainer.strategy.launcher.kill(signal.SIGKILL)
            raise
        except RuntimeError as error:
            if lightning_internals.is_missing_metric(self.trainer, error):
                raise PacklightError(str(error)) from None
            raise


def run(words: list[str]) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # So that `--data module.Class` finds a file in the working folder.
    _silence_libraries()
    command, *rest = words
    try:
        if command not in COMMANDS:
            raise PacklightError(f"There is no command '{command}'. Begin with one of: {', '.join(COMMANDS)}.")
        compare(rest) if command == "compare" else _CLI(command, argv_merging.complete(command, rest))
    except (PacklightError, MisconfigurationException) as error:
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(f"Error: {printable(redacted(str(error)))}", file=sys.stderr, flush=True)
        else:
            time.sleep(2)  # Launchers end all ranks when one exits, and the first must print the error.
        sys.exit(1)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # Any one rank may run out of memory, so each prints its error.
        print(f"Error: {printable(memory_advice(error, None, None))}", file=sys.stderr, flush=True)
        sys.exit(1)


def _without_repeats(callbacks: list[Any]) -> list[Any]:
    """Drops duplicate callbacks. If both the checkpoint and the command give one, the command's is kept."""
    keys = [c.state_key if isinstance(c, EarlyStopping | ModelCheckpoint) else id(c) for c in callbacks]
    return list(dict(zip(keys, callbacks, strict=True)).values())


def _silence_libraries() -> None:
    """Hides the libraries' progress bars, notices and irrelevant warnings. Download bars and other warnings stay."""
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", f".*{message}")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_is_worth_reading)
    if not huggingface_hub.utils.are_progress_bars_disabled():
        transformers.logging.disable_progress_bar()
        huggingface_hub.utils.enable_progress_bars()


def _is_worth_reading(record: logging.LogRecord) -> bool:
    """A log filter that drops Lightning's info messages, except those of callbacks and of the choice of precision."""
    path = Path(record.pathname)
    is_notice = record.levelno <= logging.INFO and path.is_relative_to(Path(lightning.__file__).parent)
    return not is_notice or "callbacks" in path.parts[-3:] or path.stem == "accelerator_connector"
