"""Quantizes a frozen model's linear layers to four bits with bitsandbytes, and dequantizes them."""

import sys
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, modeling_utils
from transformers.pytorch_utils import Conv1D

from datamodules.text.model_files import ModelFiles
from packlight.attribute_patches import replaced
from packlight.errors import PacklightError
from tasks.weights.loading import MAMBA_PROJECTIONS, load_config, load_model

_HEADS = ("score", "classifier", "pre_classifier", "head", "pooler")
"""What transformers calls the layers of a classifier's head. They are trained, so they stay unquantized."""


def is_stored_quantized(source: ModelFiles) -> bool:
    return bool(source.base.read_json("config.json").get("quantization_config"))


def load_quantized(
    source: ModelFiles, outputs: int | None, device: torch.device, with_tower: bool
) -> tuple[Any, set[str]]:
    """Loads a model as `load_model` does, but quantizes the body's linear layers one by one as they reach the device.

    Layers are quantized from the dtype of the files, so that every precision gets the same four bits. A model that is
    stored quantized stays as it is.
    """
    is_stored = is_stored_quantized(source)
    if not is_stored and find_spec("bitsandbytes") is None:
        raise PacklightError('quantize needs bitsandbytes. Install it with: pip install "packlight[quantize]"')
    # Given no list, transformers finds a language model's head by itself.
    unquantized_layers = [] if outputs is None else [*_HEADS]
    settings = load_config(source).to_dict()
    if any("mamba" in word for word in (settings["model_type"], *settings)):
        unquantized_layers += ["lm_head", *MAMBA_PROJECTIONS]
    options: dict[str, Any] = {"device_map": {"": device}}
    if not is_stored:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=unquantized_layers or None,
        )
    elif outputs is not None and (stored := settings["quantization_config"]).get("quant_method") == "bitsandbytes":
        options["config"] = config = load_config(source)
        skipped = [*(stored.get("llm_int8_skip_modules") or ()), *unquantized_layers]
        config.quantization_config = {**stored, "llm_int8_skip_modules": skipped}
        config.num_labels = outputs
    mapped = modeling_utils.safe_open

    def unmapped(*args: Any, **kwargs: Any) -> Any:
        """Opens without mmap. On a CPU, the embeddings would keep the whole unquantized file mapped in memory."""
        return mapped(*args, **kwargs | {"backend": "pread"})

    with replaced(modeling_utils, "safe_open", unmapped) if device.type == "cpu" else nullcontext():
        model, new = load_model(source, outputs, "auto", with_tower, **options)
    for layer in _quantized_layers(model).values():
        layer.support_avx512bf16_for_cpu = False  # Evaluation would repack the weights in a form that cannot train.
    return model, new


def set_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    for layer in filter(_has_four_bits, _quantized_layers(model).values()):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype


def plain_layers(model: Any) -> dict[int, nn.Linear]:
    """Maps the `id` of each quantized layer to a dequantized float32 copy on the CPU."""
    layers = _quantized_layers(model).values()
    if getattr(model, "is_quantized", False) and not layers:
        raise PacklightError("Only bitsandbytes' quantization can be undone, so export with --adapter true.")
    plain = {}
    for layer in layers:
        linear = plain[id(layer)] = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, "meta")
        linear.weight = nn.Parameter(_dequantized(layer).cpu(), requires_grad=False)
        if layer.bias is not None:
            linear.bias = nn.Parameter(layer.bias.detach().to("cpu", torch.float32), requires_grad=False)
        vars(linear)["source_cls"] = getattr(layer, "source_cls", nn.Linear)
    return plain


def forget_quantization(model: Any) -> None:
    """Makes a dequantized model save as an ordinary one. It must have `plain_layers`, and no adapters left."""
    for name, layer in list(model.named_modules()):
        if vars(layer).get("source_cls") is Conv1D:  # GPT-2's layers hold their weights transposed.
            with torch.device("meta"):
                conv = Conv1D(layer.out_features, layer.in_features)
            conv.weight, conv.bias = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False), layer.bias
            model.set_submodule(name, conv)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
        vars(model).pop("_weight_conversions", None)  # They would quantize the weights again as they are saved.


def _has_four_bits(layer: Any) -> bool:
    return hasattr(layer.weight, "quant_state")


def _dequantized(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    if not _has_four_bits(layer):
        return int8_vectorwise_dequant(
            layer.weight.data, layer.weight.SCB if layer.state.SCB is None else layer.state.SCB
        )
    with replaced(layer.weight.quant_state, "dtype", torch.float32):
        return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def _quantized_layers(model: Any) -> dict[str, Any]:
    library = sys.modules.get("bitsandbytes")  # No model has its layers unless it has been imported.
    kinds = (library.nn.Linear4bit, library.nn.Linear8bitLt) if library else ()
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
