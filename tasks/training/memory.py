"""The default of `forward_tokens`: the token slots whose activations fit in what the weights leave of the device."""

from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer
from torch.distributed.tensor import DTensor

from tasks.backbone.heads import most_logits
from tasks.backbone.view import ModelView

_USABLE = {"cuda": 0.85, "host": 0.4}
"""The share of memory that is planned for. The rest is for the allocator's gaps and, on the host, other programs."""
_AT_LEAST = 1024
ADAMW_COPIES = 4
"""A trained weight, its gradient and AdamW's two moments. DDP's buckets are one more copy."""
_BYTES_FOR_A_LOGIT = 12
"""A logit's log-prob and gradient are float32, and each has a copy in half precision."""
_SMALL_PART = 1 << 23
"""Token slots times layers times hidden size, from which a larger part is hardly faster on a CPU."""


def default_limit(view: ModelView, trainer: Trainer) -> int:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total // trainer.num_devices
    has_buckets = trainer.world_size > 1 and not view.is_sharded
    copies = ADAMW_COPIES + has_buckets if trainer.state.fn == "fit" else 1
    return max(_AT_LEAST, slots_that_fit(view, trainer.precision, device, memory, copies))


def slots_that_fit(
    view: ModelView, precision: str, device: torch.device, memory: int, copies: int = ADAMW_COPIES
) -> int:
    """The estimate for a device of so many bytes that holds `copies` of each trained weight. It may be negative."""
    room = memory * _USABLE["cuda" if device.type == "cuda" else "host"]
    room -= _BYTES_FOR_A_LOGIT * most_logits(device) + bytes_for_weights(view, precision, copies)
    return int(room / bytes_for_a_slot(view, precision))


def part_size(view: ModelView, trainer: Trainer, limit: int) -> int:
    """The slots of a part where cutting costs nothing. A GPU is kept busy by large parts, and a CPU by small ones."""
    if trainer.strategy.root_device.type != "cpu":
        return limit
    size = _SMALL_PART // (_setting(view, "num_hidden_layers") * _setting(view, "hidden_size"))
    return min(limit, max(512, size))


def bytes_for_weights(view: ModelView, precision: str, copies: int) -> int:
    """This rank's weights. A trained one takes two more bytes for autocast's copy, or for its remainder in bf16."""
    total = 0
    for weight in view.model.parameters():
        size = weight.element_size()
        if weight.requires_grad:
            size = size * copies + 2 * (precision.endswith("-mixed") or weight.dtype == torch.bfloat16)
        total += size * (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
    return total


def bytes_for_a_slot(view: ModelView, precision: str) -> int:
    """An estimate of one token slot's activations, from what a layer of the Llama kind keeps for its backward pass."""
    layers, hidden = _setting(view, "num_hidden_layers"), _setting(view, "hidden_size")
    inner = _setting(view, "intermediate_size", 4 * hidden)
    if experts := _setting(view, "num_experts_per_tok", 0):
        inner = max(inner, experts * _setting(view, "moe_intermediate_size", inner))
    size = {"32-true": 4, "64-true": 8}.get(precision, 2)
    # Norms keep float32 in any precision. Attention keeps queries, outputs, and up to four gathered copies of keys.
    layer = 16 * hidden + size * (9 * hidden + 4 * inner)
    if not view.base.is_gradient_checkpointing:
        return (layers + 1) * layer
    inputs = view.base.get_input_embeddings().weight.element_size() * hidden
    return layers * inputs + 3 * layer // 2


def _setting(view: ModelView, name: str, default: int = 1) -> int:
    value: Any = getattr(view.config, name, None)
    return max(value) if isinstance(value, list | tuple) else value or default
