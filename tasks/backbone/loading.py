"""Stock models from a name, and what identifies their weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from datamodules.digests import digest_of, file_digest
from datamodules.errors import PacklightError, first_line


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)


def load_model(name: str, outputs: int | None, dtype: torch.dtype) -> Any:
    """A language model or, given a number of `outputs`, a sequence classifier."""
    verbosity = transformers_logging.get_verbosity()
    try:
        config = AutoConfig.from_pretrained(name)
        if outputs is None and (is_encoder(config) or config.is_encoder_decoder):
            raise ValueError("this task predicts tokens, so it needs a decoder-only model")
        if outputs is None:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        else:
            transformers_logging.set_verbosity_error()  # It would report the new head at length.
            model = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, num_labels=outputs, ignore_mismatched_sizes=True
            )
    except (OSError, ValueError) as error:
        raise PacklightError(f"The model '{name}' could not be loaded: {first_line(error)}") from None
    finally:
        transformers_logging.set_verbosity(verbosity)
    if model.config.get_text_config() is not model.config:
        # A vision or audio tower gets no gradient from text, and DDP would wait for one.
        model.base_model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
    return model


def weights_digest(name: str) -> str:
    """A folder's weight files by content, or a hub model by its commit."""
    if Path(name).is_dir():
        files = [file for file in sorted(Path(name).iterdir()) if file.suffix in (".safetensors", ".bin")]
        return digest_of(map(file_digest, [*files, Path(name, "config.json")]))
    try:
        return Path(cached_file(name, "config.json")).parent.name
    except OSError as error:
        raise PacklightError(f"The model '{name}' could not be found: {first_line(error)}") from None


def add_lora(model: Any, rank: int, alpha: float, modules: list[str] | None, has_new_head: bool) -> None:
    """Freezes the model, except for the adapters and a classifier's head."""
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.
    from transformers.pytorch_utils import Conv1D

    body = {m for m in model.base_model.modules() if any(p.requires_grad for p in m.parameters(recurse=False))}
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, nn.Linear | Conv1D)}
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules or list(linear), fan_in_fan_out=transposed)
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise PacklightError(f"LoRA could not be added; check lora_modules. {first_line(error)}") from None
    for child in model.children():
        if has_new_head and child is not model.base_model:
            child.requires_grad_(True)


def merge_lora(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    vars(model).pop("peft_config", None)


def remove_dropout(model: nn.Module) -> None:
    """On the modules and not in the config, which is exported."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
        if any(name.endswith("jitter_noise") for name in vars(module)):
            # Routers draw random numbers in training mode, and may use their noise level in evaluation too.
            module.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(module: nn.Module, inputs: Any) -> None:
    module.training = False
