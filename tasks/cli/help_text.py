"""The parts of `--help` that jsonargparse does not write."""

import argparse
import inspect

from jsonargparse import DefaultHelpFormatter

from datamodules import BaseDM
from tasks.base import BaseTask
from tasks.pairing import classes_in

DESCRIPTION = "Exact, fast data for LLM post-training. Start with: fit --data PreferenceDM"


class Formatter(DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def classes() -> str:
    lines = ["DataModules (--data), with their models; the first is the default:"]
    for name, data in classes_in("datamodules", BaseDM).items():
        lines.append(f"  {name:20}{_summary(data)} [{', '.join(data.models)}]")  # type: ignore[attr-defined]
    lines += ["", "Models (--model):"]
    lines += [f"  {name:20}{_summary(model)}" for name, model in classes_in("tasks", BaseTask).items()]
    return "\n".join([*lines, "", "To see the options of a DataModule and its model: fit --data PreferenceDM --help"])


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]
