"""Compares the fused attention kernel with the portable form, forward and backward, before the kernel is trusted.

Kernels work in blocks of 128 tokens, so the proof's short probe would never leave the first block. These runs cross
several blocks, and are tried with and without a sliding window.
"""

import numpy as np
import torch
from torch import Tensor

from datamodules.batching.layouts import arrange
from tasks.backbone.attention import Paths, tree_attention
from tasks.backbone.passes import with_own_gradients
from tasks.backbone.sequences import to_device

_PREFIX, _REPLIES, _OTHER = 301, (1, 127, 129, 270), 256
_WINDOWS = (None, 70)
_TOLERANCE = 0.05
"""The greatest error at any one token, relative to that token's size and the mean size."""


def kernel_fault(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> str:
    """What the kernel gets wrong for a `Call`'s shape of heads. It is empty if the kernel is right."""
    sequences = [np.r_[np.zeros(_PREFIX), np.full(length, length)] for length in _REPLIES] + [np.ones(_OTHER)]
    with with_own_gradients(), torch.autocast(device.type, enabled=False):
        arranged = arrange([ids.astype(np.int32) for ids in sequences], "shared")
        (heads, key_heads, size), slots = shape, arranged.shape[1]
        paths, generator = to_device(arranged.inputs["paths"], device), torch.Generator().manual_seed(0)
        tensors = [
            torch.randn(1, count, slots, size, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
            for count in (heads, key_heads, key_heads, heads)
        ]
        for window in _WINDOWS:
            got = _results(tensors, Paths(**paths, fused=True), window)
            expected = _results([tensor.float() for tensor in tensors], Paths(**paths, fused=False), window)
            for name in expected:
                sizes = expected[name].norm(dim=1)
                error = ((got[name] - expected[name]).norm(dim=1) / (sizes + sizes.mean())).max()
                if not error <= _TOLERANCE:
                    return f"its {name} is wrong by {error:.0%}" + (" with a sliding window" if window else "")
    return ""


def _results(tensors: list[Tensor], paths: Paths, window: int | None) -> dict[str, Tensor]:
    """Attention's output and gradients, each as [slots, heads * size]. The last tensor is the output's gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = tree_attention(torch.nn.Module(), *inputs, None, paths=paths, sliding_window=window)[0].transpose(1, 2)
    found = output.detach(), *torch.autograd.grad(output, inputs, tensors[3])
    names = ("output", "gradient for the queries", "gradient for the keys", "gradient for the values")
    return {name: tensor[0].transpose(0, 1).flatten(1).float() for name, tensor in zip(names, found, strict=True)}
