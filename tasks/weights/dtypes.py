"""Chooses the dtypes of a model's frozen and trained weights, casts them, and restores rounded ones from the files."""

import ctypes
import platform
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import PacklightError
from packlight.model_view import body_of
from tasks.weights.lora import plain_name
from tasks.weights.quantization import set_compute_dtype

STORED = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_HALF = (torch.bfloat16, torch.float16)
_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 1 << 22


class Dtypes(NamedTuple):
    frozen: torch.dtype
    trained: torch.dtype


def dtypes_for(precision: str, has_lora: bool) -> Dtypes:
    """The weights' dtypes under a Trainer's precision. Under LoRA only the trained weights need full precision."""
    stored = STORED.get(precision, torch.float32)
    if not has_lora:
        return Dtypes(stored, stored)
    return Dtypes(AUTOCAST.get(precision, stored), torch.promote_types(stored, torch.float32))


def cast_weights(model: Any, dtypes: Dtypes, exact: dict[nn.Parameter, Tensor]) -> None:
    """Casts each weight in place, from its `exact` value if it has one. Quantized weights stay quantized."""
    needs_float32 = [*(model._keep_in_fp32_modules_strict or ())]  # Some families name weights that need float32.
    needs_float32 += model._keep_in_fp32_modules or () if dtypes.frozen == torch.float16 else ()
    for name, weight in model.named_parameters():
        dtype = dtypes.trained if weight.requires_grad or any(part in name for part in needs_float32) else dtypes.frozen
        if weight.is_floating_point() and weight.dtype != dtype:
            weight.data, weight.grad = exact.get(weight, weight.data).to(weight.device, dtype), None
    set_compute_dtype(model, dtypes.frozen)
    body = set(body_of(model).modules())
    for module in model.modules() if dtypes.trained != dtypes.frozen else ():
        # Adapters cast their own inputs. A new head needs a hook for that, or it would work only under autocast.
        is_head = isinstance(module, nn.Linear) and module not in body and module.weight.requires_grad
        if is_head and _cast_input not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_cast_input)


def unrounded_weights(model: Any, load: Callable[[], Any]) -> dict[nn.Parameter, Tensor]:
    """Maps each weight that was rounded to half precision to its unrounded value in the model's files.

    A weight that has been changed in memory is left out, and so are all weights if the files are gone.
    """
    rounded = {key: p for key, p in model.named_parameters() if p.dtype in _HALF}
    stored: dict[str, Tensor] = {}
    with suppress(PacklightError), torch.random.fork_rng(devices=[]):
        stored = {plain_name(key): value for key, value in load().state_dict().items()} if rounded else {}
    pairs = ((weight, stored.get(plain_name(key))) for key, weight in rounded.items())
    return {
        weight: value
        for weight, value in pairs
        if value is not None and value.dtype != weight.dtype and torch.equal(value.to(weight.dtype), weight.cpu())
    }


def _cast_input(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return args[0].to(module.weight.dtype), *args[1:]


def release_large_blocks_at_once() -> None:
    """Makes glibc hand each large block back to the system when it is freed, from now on and in the whole process.

    By default it keeps blocks of up to 32 MB, and the holes between them can add up to more than a quantized model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
