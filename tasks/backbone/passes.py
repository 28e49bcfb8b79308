"""Changes how a model's modules run for one forward pass, and again wherever gradient checkpointing repeats that pass.

Nothing stays on the model. The change travels in the function that each checkpoint keeps for its second run.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable import _get_registry

from datamodules.core.patching import replaced

Change = Callable[[nn.Module], AbstractContextManager[Any]]
"""Takes a part of the model, and alters the modules in it for as long as the context lasts."""

_IN_PASS = "_packlight_pass"
OUR_CHECKPOINT = "_packlight_checkpoint"
_CHECKPOINT_FUNCTIONS = (OUR_CHECKPOINT, "checkpoint_fn", "_gradient_checkpointing_func")
"""The attributes through which Packlight, torch's checkpoint wrapper and a transformers layer start a checkpoint."""


@contextmanager
def changed(root: nn.Module, *changes: Change) -> Iterator[None]:
    """Applies the changes to one forward pass of `root`."""
    is_running = True

    def carry(layer: nn.Module, checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            if is_running:
                return function(*args, **kwargs)
            with changed(layer, *changes):
                return function(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(replaced(root, _IN_PASS, True))
        for module in root.modules():
            for name in vars(module).keys() & _CHECKPOINT_FUNCTIONS:
                stack.enter_context(replaced(module, name, partial(carry, module, vars(module)[name])))
        for change in changes:
            stack.enter_context(change(root))
        try:
            yield
        finally:
            is_running = False


def is_in_pass(root: nn.Module) -> bool:
    """Whether one of our routes is running this module."""
    return _IN_PASS in vars(root)


def checkpoint_function(layer: nn.Module) -> Any:
    """The function with which this layer's next call will be checkpointed, or None if it will not be."""
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    names = _CHECKPOINT_FUNCTIONS if is_on else _CHECKPOINT_FUNCTIONS[:-1]
    return next((vars(layer)[name] for name in names if name in vars(layer)), None)


def has_composable_checkpoint(module: nn.Module) -> bool:
    return "checkpoint" in (_get_registry(module) or ())


def changeable(root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The outermost wanted modules under `root`.

    torch's composable checkpointing keeps no function in which a change could travel, so its modules are left out.
    """
    if has_composable_checkpoint(root):
        return
    if is_wanted(root):
        yield root
        return
    for child in root.children():
        yield from changeable(child, is_wanted)


@contextmanager
def with_own_gradients() -> Iterator[None]:
    """For a check that may run during evaluation, or inside a checkpoint that would capture what the check saves."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keeps SDPA from choosing cuDNN, which it prefers on recent GPUs, and which plans anew for every shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def stock_attention_without_cudnn(root: nn.Module) -> AbstractContextManager[None]:
    """A `Change`. It cannot follow torch's composable checkpointing, whose two runs must choose the same kernel."""
    return nullcontext() if any(map(has_composable_checkpoint, root.modules())) else without_cudnn()
