"""Writes the short `--help` of each command, and shortens jsonargparse's error messages."""

import argparse
import re
import textwrap
from typing import get_args

from jsonargparse import DefaultHelpFormatter

from datamodules.options import DataOptions
from tasks.cli.top_level_help import CLASSES
from tasks.options import TaskOptions
from tasks.runs.program_name import program

SHORT = "--help-short"
"""What the user's `--help` becomes on its way to the parser."""
_WIDTH = 120
_SPLITS = {"validate": "val", "test": "test", "predict": "predict", "generate": "predict"}
_LEFT_OUT = ("--help", "--print_config", "--trainer", "--data", "--model", "--weights_only", "--verbose")
_DATA = [f"--data.{name}" for name in ("model_name", "columns", "where", "chat_template", "max_length", "batch_size")]
_TRAINING_DATA = [f"--data.{name}" for name in ("val_data", "val_fraction", "overlong", "max_tokens")]
_TRAINING = [f"--model.{name}" for name in ("lr", "schedule", "lora_rank", "quantize", "gradient_checkpointing")]
_TRAINING += [f"--trainer.{name}" for name in ("max_epochs", "accumulate_grad_batches", "default_root_dir", "logger")]
_DEVICES = ["--trainer.devices", "--trainer.precision"]
_HELP_OVERRIDES = {
    "--config": "A YAML file, or a bundled one by name, such as lora, best, ddp_bf16 or fsdp. It may be repeated.",
    "--seed_everything": "The seed of the order of examples, of new weights and of sampling. "
    "(default: 0, but samples are seeded by the model's weights)",
    "--ckpt_path": "The checkpoint or run's folder to resume or to use. It brings its DataModule, its model and their "
    "options.",
    "--trainer.logger": "tensorboard, wandb or mlflow, beside the run's metrics.csv.",
    "--trainer.max_epochs": "The length of the run. (default: 1)",
    "--trainer.accumulate_grad_batches": "The batches in each optimizer step. (default: 1)",
    "--trainer.default_root_dir": "The run's folder; by default a new one under runs/.",
    "--trainer.devices": "How many devices to use; by default all GPUs.",
    "--trainer.precision": "32-true, bf16-mixed, bf16-true or 16-mixed; by default bf16-mixed on a GPU that has it.",
}
"""Help for the flags whose descriptions in Lightning run to many lines, or give other defaults than ours."""
_UNION_NOISE = re.compile("Union subtypes|Subtypes:|Errors:|NoneType|Given value type|NestedArg|given class_path")


class Formatter(DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def print_short(command: str, parser: argparse.ArgumentParser) -> None:
    """Prints the short help: the command's flags, those that the task adds, and the most used of the others."""
    common = {f"--data.{name}" for name in DataOptions.names()}
    common |= {f"--model.{name}" for name in TaskOptions.names()}
    actions = {flag: action for action in parser._actions for flag in action.option_strings if flag[-1] != "+"}
    is_fit, split = command == "fit", _SPLITS.get(command, "train")
    of_command = [flag for flag in actions if re.fullmatch(r"--\w+", flag) and flag not in _LEFT_OUT]
    data, model = ([f for f in actions if f.startswith(p) and f not in common] for p in ("--data.", "--model."))
    shown = [
        *of_command,
        f"--data.{split}_data",
        *["--data.prepared"] * is_fit,
        *["--data.val_data", "--data.deduplicate", "--data.exclude"] * (command == "prepare"),
        *_DATA,
        *_TRAINING_DATA * is_fit,
        *["--data.metrics_by"] * (split != "predict"),
    ]
    shown += [*data, *model, *_TRAINING * is_fit, *_DEVICES]
    print(f"usage: {program()} {command} --data DATAMODULE [--model MODEL] [options]\n")
    for flag in (flag for flag in shown if flag in actions and not flag.endswith(".help")):
        text, default = (
            _HELP_OVERRIDES.get(flag) or " ".join(str(actions[flag].help or "").split()),
            actions[flag].default,
        )
        text += (
            ""
            if default is False or default in (None, argparse.SUPPRESS) or flag in _HELP_OVERRIDES
            else f" (default: {default})"
        )
        choices = [str(word) for word in get_args(getattr(actions[flag], "_typehint", None)) if isinstance(word, str)]
        text += f" One of: {', '.join(choices)}." * bool(choices)
        print(
            textwrap.fill(text.replace("%%", "%"), _WIDTH, initial_indent=f"  {flag:33} ", subsequent_indent=" " * 36)
        )
    print("" if "--data.model_name" in actions else f"\n{CLASSES}")
    print("--help-all lists every option, with those of Lightning's Trainer.")


def plain_error(message: str) -> str:
    """Shortens a parser error by dropping what it says about each member of a union type."""
    lines = [line.strip(" -:.") for line in message.splitlines() if not _UNION_NOISE.search(line)]
    text = re.sub(r"<class '([\w.]+)'>|typing\.Literal", r"\1", ": ".join(lines))
    return text.replace("Parser key ", "").replace("Expected a [", "Expected one of [") + ". See --help-all."
