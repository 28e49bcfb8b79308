"""Changes how a model's modules run for one forward pass, and again wherever gradient checkpointing repeats that pass.

No change stays on the model. Each is carried in the function that a checkpoint keeps for its recomputation.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from packlight.attribute_patches import replaced
from packlight.model_lock import held_lock, holding
from packlight.module_index import has_composable_checkpoint, module_index_of

Change = Callable[[nn.Module], AbstractContextManager[Any]]
"""A function that takes a part of the model, and returns a context in which that part's modules are patched."""

_IN_PASS = "_packlight_pass"
OUR_CHECKPOINT = "_packlight_checkpoint"
_CHECKPOINT_FUNCTIONS = (OUR_CHECKPOINT, "checkpoint_fn", "_gradient_checkpointing_func")
"""The attributes through which Packlight, torch's checkpoint wrapper and a transformers layer start a checkpoint."""


@contextmanager
def changed(root: nn.Module, *changes: Change) -> Iterator[None]:
    """Applies the changes to one forward pass of `root`."""
    is_running, lock = True, held_lock()

    def carry(layer: nn.Module, checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            if is_running:
                return function(*args, **kwargs)
            with holding(lock), changed(layer, *changes):
                return function(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(replaced(root, _IN_PASS, True))
        module_index = module_index_of(root)
        for name in _CHECKPOINT_FUNCTIONS:
            for module in [root] * (name in vars(root)) + module_index.having(name):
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


@contextmanager
def with_isolated_gradients() -> Iterator[None]:
    """Enables gradients for a check, even in evaluation or inside a checkpoint that would capture its saved tensors."""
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
    """A `Change` that turns cuDNN off, except under composable checkpointing, whose two runs need the same kernel."""
    is_composable = has_composable_checkpoint(root) or module_index_of(root).composably_checkpointed()
    return nullcontext() if is_composable else without_cudnn()
