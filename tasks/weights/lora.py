"""Adds LoRA adapters and single trained token rows to a model through PEFT, and merges them into its weights."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packlight.errors import PacklightError, first_line
from packlight.model_view import body_of
from tasks.weights.loading import MAMBA_PROJECTIONS
from tasks.weights.token_embeddings import is_tied, token_layers, untie

ADAPTER = "default"
"""PEFT's name for a model's only adapter."""
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def add_lora(
    model: Any, rank: int, alpha: float, modules: list[str] | None, tokens: Collection[int], also: Collection[str] = ()
) -> None:
    """Adds adapters, and freezes all but them, a classifier's head and the embedding rows of the `tokens`.

    The layers in `also` get adapters whatever `modules` says.
    """
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

    linear, layers, is_classifier = _default_layers(model), list(token_layers(model)), not model.get_output_embeddings()
    targets = list(dict.fromkeys([*(modules or linear), *also]))
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    rows = {name: sorted(tokens) for name in (layers[:1] if is_tied(model) else layers)} if tokens else None
    if rows and any(f".{name}".endswith(f".{target}") for name in layers for target in targets):
        # A layer cannot have both an adapter and trained rows. Adapters on both layers reach the new tokens too.
        targets, rows = [*targets, *layers], None
    config = LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=targets, fan_in_fan_out=transposed, trainable_token_indices=rows
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")  # `merge_lora` handles both.
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise PacklightError(
            "LoRA could not be added; check lora_modules. Name layers that can take an adapter, or leave the option "
            f"out. {first_line(error)}"
        ) from None
    for child in model.children():
        if is_classifier and child is not model.base_model:
            child.requires_grad_(True)


def has_frozen_experts(model: Any) -> bool:
    """Whether a mixture of experts keeps its experts in fused weights that have no adapters."""
    fused = (name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name)
    return any("base_layer" not in name for name in fused)


def plain_name(name: str) -> str:
    """A weight's name as it would be with no adapters."""
    return name.replace(".base_layer", "").replace(".token_adapter", "")


def untie_if_adapted(model: Any) -> None:
    """Unties the embeddings and the head if either has an adapter, because that belongs to its layer alone."""
    if any(hasattr(layer, "lora_A") for layer in token_layers(model).values()):
        untie(model)


@torch.no_grad()
def merge_lora(model: Any) -> None:
    """Adds the adapters into the weights, and removes them.

    Each merged weight gets new memory, because a model that is still training may share the old.
    """
    untie_if_adapted(model)
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "lora_A"):
            weight = _adapted_weight(module)
            weight.data = (weight + module.get_delta_weight(ADAPTER)).to(weight.dtype)
            model.set_submodule(name, module.base_layer)
        elif hasattr(module, "token_adapter"):
            module.token_adapter.merge()
            model.set_submodule(name, module.token_adapter.base_layer)
    vars(model).pop("peft_config", None)


def lora_updates(model: Any) -> dict[nn.Parameter, Callable[[], Tensor]]:
    """Maps each adapted weight to a function that returns its LoRA delta. The functions still work after a merge."""
    untie_if_adapted(model)
    layers = (module for module in model.modules() if hasattr(module, "lora_A"))
    return {_adapted_weight(layer): partial(layer.get_delta_weight, ADAPTER) for layer in layers}


def _adapted_weight(layer: Any) -> nn.Parameter:
    """The weight that an adapter changes. PEFT adapts fused experts by name, and other layers through `weight`."""
    return layer.get_param() if hasattr(layer, "parameter_name") else layer.get_parameter("base_layer.weight")


def _default_layers(model: Any) -> dict[str, nn.Module]:
    is_multimodal = model.config.get_text_config() is not model.config
    body = set((model.get_decoder() if is_multimodal else body_of(model)).modules())
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, nn.Linear | Conv1D)}
    # A router returns more than its product, and PEFT refuses the layers whose weights Mamba uses directly.
    direct = MAMBA_PROJECTIONS if model.config.model_type in _MAMBAS else ()
    return {k: m for k, m in linear.items() if not type(m).__name__.endswith("Router") and not k.endswith(direct)}
