"""Lets `--trainer.logger` take `tensorboard`, `wandb` and `mlflow` by name."""

import os
import sys
from importlib.util import find_spec
from typing import Any

from jsonargparse import Namespace

from datamodules import PacklightError

RUN_FOLDER, RUN_NAME = "RUN_FOLDER", "RUN_NAME"
"""Placeholders, in a logger's arguments, for the path and the name of the run's folder."""
_LOGGERS = {
    "tensorboard": ("TensorBoardLogger", {"save_dir": RUN_FOLDER, "name": "tensorboard", "version": ""}),
    "wandb": ("WandbLogger", {"save_dir": RUN_FOLDER, "name": RUN_NAME}),
    "mlflow": ("MLFlowLogger", {"run_name": RUN_NAME}),
}


def with_logger_classes(value: Any) -> Any:
    """A value of `trainer.logger`, with a class and its arguments in place of each name."""
    if isinstance(value, list):
        return list(map(with_logger_classes, value))
    if not isinstance(value, str) or (name := value.lower()) not in _LOGGERS:
        if isinstance(value, str) and value.isalnum() and not value.endswith("Logger"):
            raise PacklightError(f"There is no logger '{value}'. Choose one of {', '.join(_LOGGERS)}, or give a class.")
        return value
    if find_spec(name) is None:
        raise PacklightError(f"The logger {name} needs its library. Install it with: pip install {name}")
    cls, arguments = _LOGGERS[name]
    if name == "wandb":
        arguments = arguments | {"project": os.environ.get("WANDB_PROJECT", "packlight")}
    if name == "mlflow":
        arguments = arguments | {"experiment_name": os.environ.get("MLFLOW_EXPERIMENT_NAME", "packlight")}
    return {"class_path": f"lightning.pytorch.loggers.{cls}", "init_args": arguments}


def finish_wandb(error: type[BaseException] | None, *details: Any) -> None:
    """Finishes the W&B run as a command exits. Lightning leaves it open, and the next command would join it."""
    if (wandb := sys.modules.get("wandb")) and wandb.run:
        wandb.finish(exit_code=int(error is not None))


def place_loggers(loggers: Any, folder: str) -> None:
    """Fills in the run's folder and name, in the parsed config of one logger or of several."""
    words = {RUN_FOLDER: folder, RUN_NAME: os.path.basename(os.path.abspath(folder))}
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        arguments = logger.get("init_args", Namespace()) if isinstance(logger, Namespace) else Namespace()
        if arguments.get("run_name") == RUN_NAME and not arguments.get("tracking_uri"):
            import mlflow  # Lightning would choose a store of files, which MLflow no longer opens by default.

            arguments["tracking_uri"] = mlflow.get_tracking_uri()
        for key, value in list(arguments.items()):
            if isinstance(value, str) and value in words:
                arguments[key] = words[value]
