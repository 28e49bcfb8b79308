"""Loads a stock model by name, identifies its weight files, and prepares it for training."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError, first_line
from datamodules.core.ranks import rank_and_count
from tasks.backbone.stock import is_encoder

MAMBA_PROJECTIONS = ("dt_proj", "x_proj", "out_proj")
"""Mamba's layers multiply by the weights of these without calling them, so the modules must stay plain."""
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_SAME_TOKENIZER = 0.9
"""Two tokenizers count as variants of one if at least this share of their tokens have the same ids."""


def load_config(name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from None


def _not_loaded(name: str, error: Exception) -> PacklightError:
    return PacklightError(f"The model '{name}' could not be loaded: {first_line(error)}")


def load_model(name: str, outputs: int | None, dtype: torch.dtype | str, **options: Any) -> tuple[Any, bool]:
    """Loads a language model or, given a number of `outputs`, a classifier. Also says whether its head is new.

    The `options` are passed to `from_pretrained`.
    """
    config, verbosity = load_config(name), transformers_logging.get_verbosity()
    try:
        if outputs is None and (is_encoder(config) or config.is_encoder_decoder):
            raise ValueError("this task predicts tokens, so it needs a decoder-only model")
        is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())
        has_new_head = outputs is not None and not (is_classifier and config.num_labels == outputs)
        if outputs is None:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
        else:
            transformers_logging.set_verbosity_error()  # It would report the new head at length.
            model = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, num_labels=outputs, ignore_mismatched_sizes=True, **options
            )
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from None
    finally:
        transformers_logging.set_verbosity(verbosity)
    if model.config.get_text_config() is not model.config:
        # A vision or audio tower gets no gradient from text, and DDP would wait for one.
        model.base_model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
    return model, has_new_head


def check_embeddings(model: Any, name: str, tokenizer: Any, tokenizer_name: str) -> None:
    """Refuses a tokenizer that can give ids for which the model has no embedding."""
    size = len(next(model.get_input_embeddings().parameters()))
    if max(tokenizer.get_vocab().values()) >= size:
        raise PacklightError(
            f"The tokenizer of {tokenizer_name} has more tokens than the {size} embeddings of {name}. "
            "Use the model's own tokenizer."
        )


def warn_of_other_tokenizer(name: str, tokenizer: Any, tokenizer_name: str) -> None:
    """The ids that a DataModule makes must mean to the model what they meant in its own training."""
    with suppress(OSError):  # The model has no tokenizer to compare with.
        if name != tokenizer_name and rank_and_count()[0] == 0 and (file := cached_file(name, "tokenizer.json")):
            own, used = Tokenizer.from_file(file).get_vocab(), tokenizer.get_vocab()
            if len(own.items() & used.items()) < _SAME_TOKENIZER * min(len(own), len(used)):
                message = f"{name} has another tokenizer than {tokenizer_name}, whose ids mean nothing to it."
                warnings.warn(message, stacklevel=1)


def weights_digest(name: str) -> str:
    """Identifies a folder's weights by the content of their files, and a hub model's by its commit."""
    if Path(name).is_dir():
        files = [file for file in sorted(Path(name).iterdir()) if file.suffix in (".safetensors", ".bin")]
        return digest_of(map(file_digest, [*files, Path(name, "config.json")]))
    try:
        return Path(cached_file(name, "config.json")).parent.name
    except OSError as error:
        raise PacklightError(f"The model '{name}' could not be found: {first_line(error)}") from None


def add_lora(model: Any, rank: int, alpha: float, modules: list[str] | None, has_head: bool) -> None:
    """Freezes the model, except for the adapters and a classifier's head."""
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.
    from transformers.pytorch_utils import Conv1D

    is_multimodal = model.config.get_text_config() is not model.config
    body = set((model.get_decoder() if is_multimodal else model.base_model).modules())
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, nn.Linear | Conv1D)}
    # A router returns more than its product, and PEFT refuses the layers whose weights Mamba uses directly.
    direct = MAMBA_PROJECTIONS if model.config.model_type in _MAMBAS else ()
    linear = {k: m for k, m in linear.items() if not type(m).__name__.endswith("Router") and not k.endswith(direct)}
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules or list(linear), fan_in_fan_out=transposed)
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise PacklightError(f"LoRA could not be added; check lora_modules. {first_line(error)}") from None
    for child in model.children():
        if has_head and child is not model.base_model:
            child.requires_grad_(True)


def merge_lora(model: Any) -> None:
    """Adds the adapters into the weights, and removes them. Each merged weight gets new memory."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            weight = module.get_base_layer().weight
            weight.data = weight.data.clone()  # A model that is still training may share the old memory.
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    vars(model).pop("peft_config", None)


def remove_dropout(model: nn.Module) -> None:
    """Switches dropout off in the modules. The config stays as it is, because an export saves it."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
        if any(name.endswith("jitter_noise") for name in vars(module)):
            # A router's noise level may also be used in evaluation, so it stays. Only training mode draws noise.
            module.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(module: nn.Module, inputs: Any) -> None:
    module.training = False
