"""Keeps SDPA from choosing cuDNN, which it prefers on recent GPUs, and which plans anew for every shape of batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from tasks.backbone.passes import has_composable_checkpoint


@contextmanager
def without_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def stock_attention_without_cudnn(root: nn.Module) -> AbstractContextManager[None]:
    """A `Change`. It cannot follow torch's composable checkpointing, whose two runs must choose the same kernel."""
    return nullcontext() if any(map(has_composable_checkpoint, root.modules())) else without_cudnn()
