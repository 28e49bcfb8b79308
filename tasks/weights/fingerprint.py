"""Identifies a model by what it would compute now, whatever name it was loaded under."""

import json
from collections.abc import Collection

import torch
import xxhash
from torch.distributed.tensor import DTensor

from packlight.model_view import ModelView

_IGNORED_CONFIG_KEYS = ("_name_or_path", "_token_id", "use_cache", "transformers_version", "dtype")
"""Config keys with these endings do not change a model's outputs, and trainers change some of them."""
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
"""These attributes of a PEFT layer change its output although its weights stay the same."""


def state_fingerprint(module: torch.nn.Module) -> str:
    """A digest of the weights in memory. If the model is sharded, all ranks must call this."""
    digest = xxhash.xxh3_128()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            _hash_tensor(digest, name, tensor)
    return digest.hexdigest()


def weight_fingerprints(module: torch.nn.Module, names: Collection[str]) -> dict[str, str]:
    """A digest of each weight in `names` that the module has. If the module is sharded, all ranks must call this."""
    weights = module.named_parameters()
    return {
        name: _hash_tensor(xxhash.xxh3_128(), name, weight.detach()).hexdigest()
        for name, weight in weights
        if name in names
    }


def base_fingerprint(view: ModelView) -> str:
    """A digest of the frozen weights and the config, which is the same whether they are held in float32 or bf16."""
    digest = xxhash.xxh3_128(json.dumps(_relevant_config(view), default=str, sort_keys=True).encode())
    for name, weight in view.model.named_parameters():
        if not weight.requires_grad:
            _hash_tensor(digest, name, weight.data.bfloat16() if weight.is_floating_point() else weight.data)
    return digest.hexdigest()


def _relevant_config(view: ModelView) -> dict[str, object]:
    return {
        name: value for name, value in view.base.config.to_dict().items() if not name.endswith(_IGNORED_CONFIG_KEYS)
    }


def _hash_tensor(digest: xxhash.xxh3_128, name: str, tensor: torch.Tensor) -> xxhash.xxh3_128:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    digest.update(f"{name} {whole.dtype} {list(whole.shape)}".encode())
    digest.update(whole.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest


def settings_fingerprint(view: ModelView) -> str:
    """A digest of what decides the outputs besides the weights: the config, any adapters' state and the precision."""
    config = _relevant_config(view)
    layers = [module for module in view.model.modules() if hasattr(module, "adapter_layer_names")]
    adapters = [[getattr(layer, name, None) for name in _ADAPTER_STATE] for layer in layers]
    return xxhash.xxh3_128_hexdigest(json.dumps([config, adapters, view.activation_dtype], default=str).encode())
