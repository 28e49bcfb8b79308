"""Runs a model's layers through `torch.compile` during a Backbone's passes. The model itself is not wrapped.

What is compiled is a class's `forward`, with symbolic sizes, so one compilation serves every layer and every batch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from packlight.attribute_patches import replaced
from packlight.forward_patches import checkpoint_function
from packlight.module_index import changeable
from packlight.tokenwise import is_mlp

_SETTINGS = {
    "optimize_ddp": False,  # DDP already overlaps its work between layers, and need not split one.
    "recompile_limit": 64,  # Training, evaluation and each kind of layer take a compilation of their own.
}


def compiled_layers(root: nn.Module) -> AbstractContextManager[None]:
    """A `Change` that compiles each whole layer."""
    return _compiled(root, _is_layer)


def compiled_mlps(root: nn.Module) -> AbstractContextManager[None]:
    """A `Change` that compiles only the MLPs, for passes with hooks that a compiled layer would not notice."""
    return _compiled(root, is_mlp)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


@contextmanager
def _compiled(root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(_SETTINGS))
        for module in changeable(root, is_wanted):
            forward = partial(_compile(type(module).forward), module)
            if checkpoint := checkpoint_function(module):
                # The checkpoint has to be around the compiled code. Inside it, nothing would be compiled.
                forward = partial(_checkpointed, checkpoint, forward)
                stack.enter_context(replaced(module, "gradient_checkpointing", False))
            stack.enter_context(replaced(module, "forward", forward))
        yield


@cache
def _compile(forward: Any) -> Any:
    return torch.compile(forward, dynamic=True)


def _checkpointed(checkpoint: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args)
