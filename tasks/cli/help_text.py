"""The parts of `--help` that jsonargparse does not write, and its errors in fewer words."""

import argparse
import inspect
import os
import re
import sys

from jsonargparse import DefaultHelpFormatter

from tasks.suite.classes import MODEL_CLASSES
from tasks.training.pairing import data_classes

DESCRIPTION = "Exact, fast data for LLM post-training. Start with: fit --data PreferenceDM"
_UNION_NOISE = re.compile("Union subtypes|Subtypes:|Errors:|NoneType|Given value type|NestedArg|given class_path")


class Formatter(DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def program() -> str:
    """The command as the user typed it."""
    if not sys.argv[0].endswith("train.py"):
        return "packlight"
    python = os.path.relpath(sys.executable)
    return f"{'python' if python.startswith('..') else python} {sys.argv[0]}"


def classes() -> str:
    lines = ["DataModules (--data), with their models; the first is the default:"]
    for name, data in data_classes().items():
        lines.append(f"  {name:20}{_summary(data)} [{', '.join(data.models)}]")
    lines += ["", "Models (--model):"]
    lines += [f"  {name:20}{_summary(model)}" for name, model in MODEL_CLASSES.items()]
    return "\n".join([*lines, "", "To see the options of a DataModule and its model: fit --data PreferenceDM --help"])


def plain_error(message: str) -> str:
    """The parser's message without its account of each member of a union."""
    lines = [line.strip(" -:.") for line in message.splitlines() if not _UNION_NOISE.search(line)]
    text = re.sub(r"<class '([\w.]+)'>|typing\.Literal", r"\1", ": ".join(lines))
    return text.replace("Parser key ", "").replace("Expected a [", "Expected one of [") + ". See --help."


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]
