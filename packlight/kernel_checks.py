"""Checks kernels against plain torch before they are trusted: those from the hub, and the fused attention.

Packlight's own loading leaves the hub's kernels off, but a model that a user has loaded may have them, and they change
with its mode. Some have no backward pass, which raises no error: gradients are then missing or wrong.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from packlight.attention import Paths, tree_attention
from packlight.attribute_patches import replaced
from packlight.batch_helpers import to_device
from packlight.errors import first_line
from packlight.forward_patches import with_isolated_gradients
from packlight.layouts import arrange
from packlight.model_view import is_out_of_memory
from packlight.module_index import module_index_of

_TOLERANCE = 0.05
"""The greatest relative error of a gradient. It allows for half precision."""
_PREFIX, _REPLIES, _OTHER = 301, (1, 127, 129, 270), 256
_WINDOWS = (None, 70)
_SYSTEM_PROMPT, _PROMPTS, _ANSWERS = 200, (130, 131, 140), (1, 3, 9, 20, 30, 129)
_FUSED_TOLERANCE = 0.05
"""The greatest error at any one token, relative to that token's size and the mean size."""


class Kernel(NamedTuple):
    """A kernel that stands in for the `forward` of one module."""

    module: nn.Module
    attribute: str
    """The attribute that holds the kernel. accelerate moves the kernel aside when it wraps `forward`."""

    @property
    def function(self) -> Any:
        """The kernel's plain function, which is the same for all modules that have this kernel."""
        forward = vars(self.module)[self.attribute]
        return getattr(forward, "__func__", forward)

    def remove(self) -> None:
        """Gives the module its plain torch code back, as the `kernels` library does for one that it cannot use."""
        if self.attribute == "forward":
            del vars(self.module)["forward"]
        else:
            vars(self.module)[self.attribute] = MethodType(type(self.module).forward, self.module)


def kernels_in(model: nn.Module) -> list[Kernel]:
    """Finds the hub kernels in use, including functions such as the rotary embedding, which a layer holds in a dict."""
    module_index = module_index_of(model)
    functions = [
        held for layer in module_index.having("_kernel_funcs") for held in vars(layer)["_kernel_funcs"].values()
    ]
    modules = [*module_index.of_kind(_may_have_kernel), *functions]
    found = [
        Kernel(module, "_old_forward" if "_old_forward" in vars(module) else "forward")
        for module in modules
        if "forward" in vars(module) and _may_have_kernel(module)
    ]
    return [kernel for kernel in found if kernel.function is not type(kernel.module).forward]


def _may_have_kernel(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


@contextmanager
def checking(kernels: list[Kernel]) -> Iterator[dict[Any, bool]]:
    """Gives a dict that says, for each kernel's `function`, whether its gradients are those of the plain code.

    The block must run the model with gradients. A kernel is tried on the inputs of its first call there, and one that
    is never called counts as wrong.
    """
    is_right = dict.fromkeys((kernel.function for kernel in kernels), False)
    untried = set(is_right)

    def trying(function: Any, forward: Any) -> Callable[..., Any]:
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            plain = partial(type(module).forward, module)
            if function in untried:
                untried.remove(function)
                is_right[function] = _agree(module, forward, plain, (args, kwargs))
            return plain(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for kernel in kernels:
            module, name = kernel
            stack.enter_context(replaced(module, name, MethodType(trying(kernel.function, vars(module)[name]), module)))
        yield is_right


def _agree(module: nn.Module, kernel: Any, plain: Any, inputs: Any) -> bool:
    expected = _gradients(module, plain, inputs)
    try:
        got = _gradients(module, kernel, inputs)
    except RuntimeError as error:  # An operation with no derivative, or an output with no gradient at all.
        if is_out_of_memory(error):
            raise
        return False
    return all((ours - right).norm() <= _TOLERANCE * right.norm() for ours, right in zip(got, expected, strict=True))


def _gradients(module: nn.Module, forward: Any, inputs: Any) -> list[Tensor]:
    """The gradients of a random sum of the outputs, for the module's weights and inputs that need one."""
    leaves: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]

    def copied(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            leaves.append(tensor := tensor.detach().requires_grad_())
        return tensor.clone()  # A kernel may write into its inputs.

    args, kwargs = tree_map_only(Tensor, copied, inputs)
    if not leaves:
        return []
    outputs = [output for output in tree_leaves(forward(*args, **kwargs)) if isinstance(output, Tensor)]
    generator = torch.Generator().manual_seed(0)
    factors = [torch.randn(output.shape, generator=generator, device="cpu").to(output.device) for output in outputs]
    total: Any = sum((output * factor).sum() for output, factor in zip(outputs, factors, strict=True))
    gradients = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
    return [gradient.float() for gradient in gradients]


def kernel_fault(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> str:
    """What the fused attention kernel gets wrong for a `Call`'s shape of heads, or empty if nothing.

    Kernels work in blocks of 128 tokens, so the proof's short probe would never leave the first block. These runs cross
    several blocks, and are tried forward and backward, with and without a sliding window.
    """
    sequences = [np.r_[np.zeros(_PREFIX), np.full(length, length)] for length in _REPLIES] + [np.ones(_OTHER)]
    return _fused_fault(sequences, _WINDOWS, False, shape, dtype, device)


def in_place_fault(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> str:
    """What reading shared keys in place, with private operators, gets wrong on a two-level tree, or empty."""
    sequences = [np.r_[np.zeros(_SYSTEM_PROMPT), np.full(p, p), np.full(a, a)] for p in _PROMPTS for a in _ANSWERS]
    try:
        return _fused_fault([*sequences, np.ones(9)], [None], True, shape, dtype, device)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__} ({first_line(error)[:200]})"


def _fused_fault(
    sequences: list[Any],
    windows: Any,
    in_place: bool,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    with with_isolated_gradients(), torch.autocast(device.type, enabled=False):
        arranged = arrange([ids.astype(np.int32) for ids in sequences], "shared")
        (heads, key_heads, size), slots = shape, arranged.shape[1]
        paths, generator = to_device(arranged.inputs["paths"], device), torch.Generator().manual_seed(0)
        tensors = [
            torch.randn(1, count, slots, size, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
            for count in (heads, key_heads, key_heads, heads)
        ]
        for window in windows:
            got = _results(tensors, Paths(**paths, fused=True, in_place=in_place), window)
            expected = _results([tensor.float() for tensor in tensors], Paths(**paths, fused=False), window)
            for name in expected:
                sizes = expected[name].norm(dim=1)
                error = ((got[name] - expected[name]).norm(dim=1) / (sizes + sizes.mean())).max()
                if not error <= _FUSED_TOLERANCE:
                    return f"its {name} is wrong by {error:.0%}" + (" with a sliding window" if window else "")
    return ""


def _results(tensors: list[Tensor], paths: Paths, window: int | None) -> dict[str, Tensor]:
    """Attention's output and gradients, each as [slots, heads * size]. The last tensor is the output's gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = tree_attention(torch.nn.Module(), *inputs, None, paths=paths, sliding_window=window)[0].transpose(1, 2)
    found = output.detach(), *torch.autograd.grad(output, inputs, tensors[3])
    names = ("output", "gradient for the queries", "gradient for the keys", "gradient for the values")
    return {name: tensor[0].transpose(0, 1).flatten(1).float() for name, tensor in zip(names, found, strict=True)}
