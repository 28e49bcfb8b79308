"""The precision of a command that is given none: that of its checkpoint, or else the fastest that the device has."""

from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from datamodules.core.format_version import KEY
from tasks.checkpoints.format import read_checkpoint

_IN_FLOAT32 = ("export", "inspect")


def default_precision(command: str, ckpt_path: str | None, accelerator: Any, strategy: Any) -> str:
    if command in _IN_FLOAT32:
        return "32-true"
    if ckpt_path and (precision := read_checkpoint(ckpt_path).get(KEY, {}).get("trainer", {}).get("precision")):
        return precision
    wants_gpu = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    # Asking the GPU starts CUDA, after which a process cannot fork.
    can_ask = wants_gpu and CUDAAccelerator.is_available() and strategy not in ("ddp_fork", "ddp_notebook")
    return "bf16-mixed" if can_ask and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"
