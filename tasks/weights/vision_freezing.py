"""Decides which parts of a vision-language model are trained."""

from contextlib import suppress
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel

from datamodules.text.model_files import ModelFiles

Vision = Literal["", "frozen", "projector", "all"]
"""Which of a model's vision modules a run trains. The value is empty if the run has no images, and so needs none."""


def is_for_whole_model(source: ModelFiles) -> bool:
    """Whether `source` is an adapter whose weights are named as in a model that has its vision tower."""
    if not (source.adapter_config and (file := source.file("adapter_model.safetensors"))):
        return False
    with suppress(SafetensorError), safe_open(file, "pt") as weights:  # Loading the adapter reports a damaged file.
        return any(".language_model." in name for name in weights.keys())  # noqa: SIM118
    return False


def trained_parts(model: Any, vision: Vision) -> list[nn.Module]:
    """The vision modules to train.

    The projector is all that lies between the vision tower and the language model. Qwen has it inside the tower.
    """
    if vision not in ("projector", "all"):
        return []
    decoder, parts = model.get_decoder(), []
    for name, child in model.base_model.named_children():
        if child is decoder or "audio" in name:
            continue
        is_tower = isinstance(child, PreTrainedModel) and vision != "all"
        parts += [part for name, part in child.named_children() if "merger" in name] if is_tower else [child]
    return parts
