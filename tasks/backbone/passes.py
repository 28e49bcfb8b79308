"""Changes how a model's modules run for one forward pass, and again wherever gradient checkpointing repeats that pass.

Nothing stays on the model. The change travels in the function that each checkpoint keeps for its second run.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

Change = Callable[[nn.Module], AbstractContextManager[Any]]
"""Takes a part of the model, and alters the modules in it for as long as the context lasts."""

_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
"""The attributes through which a transformers layer, and torch's checkpoint wrapper, start a checkpoint."""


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
        for module in root.modules():
            for name in vars(module).keys() & _CHECKPOINT_FUNCTIONS:
                stack.enter_context(replaced(module, name, partial(carry, module, vars(module)[name])))
        for change in changes:
            stack.enter_context(change(root))
        try:
            yield
        finally:
            is_running = False


def changeable(root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The outermost wanted modules under `root`.

    torch's composable checkpointing keeps no function in which a change could travel, so its modules are left out.
    """
    if any("checkpoint" in getattr(hook, "__module__", "") for hook in root._forward_pre_hooks.values()):
        return
    if is_wanted(root):
        yield root
        return
    for child in root.children():
        yield from changeable(child, is_wanted)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an object an attribute of its own for the length of the block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
