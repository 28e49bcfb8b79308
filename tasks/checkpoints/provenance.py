"""What an exported model remembers of its run, since other options would make the same weights score differently."""

import json
import shlex
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM
from datamodules.base import pipeline_of
from tasks.checkpoints.format import class_path

CONFIG_KEY = "packlight"


def describe_scoring(module: Any, data: BaseDM) -> dict[str, Any]:
    """The classes, and the flags that decide what the model's outputs mean."""
    pipeline = pipeline_of(data)
    text = pipeline.tokenization.encoder
    flags = {f"model.{name}": module.hparams[name] for name in module.scoring_options}
    flags |= {f"data.{k}": value for k, value in pipeline.task_options.items() if k not in data.non_scoring_options}
    flags |= {"data.max_length": text.max_length, "data.chat_template": "none" if text.verbatim else None}
    classes = [class_path(type(part)) for part in (module, data)]
    return {"classes": classes, "flags": json.loads(json.dumps(flags, default=str))}


def warn_of_other_options(module: Any, data: BaseDM) -> None:
    then, now = getattr(module.backbone.model.config, CONFIG_KEY, None), describe_scoring(module, data)
    if then and then["classes"] == now["classes"]:
        others = {flag: value for flag, value in then["flags"].items() if now["flags"].get(flag) != value}
        if others:
            rank_zero_warn(
                f"{module.hparams['model_name']} was trained with other options, and scores as it did only with them: "
                + " ".join(f"--{flag} {_spelled(value)}" for flag, value in others.items())
            )


def _spelled(value: Any) -> str:
    return shlex.quote(value if isinstance(value, str) else json.dumps(value))
