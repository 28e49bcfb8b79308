"""Holds a frozen model's linear layers in four bits, through bitsandbytes, and turns them back into plain weights."""

from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, modeling_utils
from transformers.pytorch_utils import Conv1D

from datamodules.core.errors import PacklightError
from tasks.backbone.loading import MAMBA_PROJECTIONS, load_config, load_model
from tasks.backbone.passes import replaced

QUANTIZATIONS = ("nf4",)
_HEADS = ("score", "classifier", "pre_classifier", "head", "pooler")
"""What transformers calls the layers of a classifier's head. They are trained, so they stay unquantized."""


def load_quantized(name: str, outputs: int | None, device: torch.device) -> tuple[Any, bool]:
    """Does what `load_model` does, but quantizes the body's linear layers one by one as they reach the device.

    They are quantized from the dtype of the files, so that every precision gets the same four bits.
    """
    if find_spec("bitsandbytes") is None:
        raise PacklightError('quantize needs bitsandbytes. Install it with: pip install "packlight[quantize]"')
    kept = [] if outputs is None else [*_HEADS]  # Given no list, transformers finds a language model's head by itself.
    settings = load_config(name).to_dict()
    if any("mamba" in word for word in (settings["model_type"], *settings)):
        kept += ["lm_head", *MAMBA_PROJECTIONS]
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=kept or None
    )
    mapped = modeling_utils.safe_open

    def unmapped(*args: Any, **kwargs: Any) -> Any:
        """On a CPU, the embeddings would keep a mapped file in memory, with all the unquantized weights in it."""
        return mapped(*args, **kwargs | {"backend": "pread"})

    with replaced(modeling_utils, "safe_open", unmapped) if device.type == "cpu" else nullcontext():
        model, has_new_head = load_model(name, outputs, "auto", quantization_config=config, device_map={"": device})
    for layer in _quantized_layers(model).values():
        layer.support_avx512bf16_for_cpu = False  # Evaluation would repack the weights in a form that cannot train.
    return model, has_new_head


def set_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    for layer in _quantized_layers(model).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype


def dequantized_weights(model: Any) -> dict[str, Tensor]:
    """The float32 values that the quantized weights stand for, by name, on the CPU."""
    weights = {}
    for name, layer in _quantized_layers(model).items():
        from bitsandbytes.functional import dequantize_4bit

        with replaced(layer.weight.quant_state, "dtype", torch.float32):
            weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).cpu()
        weights[f"{name}.weight"] = weight.T.contiguous() if issubclass(layer.source_cls, Conv1D) else weight
    return weights


def _quantized_layers(model: Any) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if type(m).__module__.startswith("bitsandbytes.")}
