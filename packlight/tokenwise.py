"""Saves work in the modules that treat each token by itself, such as MLPs and linear layers, by skipping tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from packlight.batch_helpers import to_device
from packlight.module_index import changeable


def is_tokenwise(module: nn.Module) -> bool:
    """Whether a module treats each token by itself, judging by its class. An adapter counts as its base layer.

    The proof catches a class that is not what its name says.
    """
    is_linear = isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D)
    return is_linear or type(module).__name__.endswith(("MLP", "MoeBlock"))


def is_mlp(module: nn.Module) -> bool:
    return type(module).__name__.endswith("MLP")


class DistinctTokens:
    """A `Change` under which each token-wise module computes only the distinct tokens of a padded batch.

    Its input is gathered from the first copy of each token, and its output is spread to all copies. The gradients of
    all copies therefore flow back through the first, which is exact because they are the same function of the weights.
    """

    def __init__(self, slots: Tensor, device: torch.device) -> None:
        """`slots`, [sequences, width] on the host, holds equal numbers wherever tokens have the same prefix."""
        self._shape = slots.shape
        _, *places = np.unique(slots.flatten().numpy(), return_index=True, return_inverse=True)
        self._firsts, self._copies = (to_device(torch.from_numpy(array), device) for array in places)
        self._is_gathered = False

    @contextmanager
    def __call__(self, root: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in changeable(root, is_tokenwise):
                stack.enter_context(module.register_forward_pre_hook(self._gather, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._spread))
            yield

    def _gather(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def gather(tensor: Tensor) -> Tensor:
            if tensor.shape[:2] != self._shape:
                return tensor
            return tensor.flatten(0, 1).index_select(0, self._firsts.to(tensor.device))[None]

        # A module that is given anything but one vector for each token runs as it is.
        self._is_gathered = bool(args) and isinstance(args[0], Tensor) and args[0].shape[:-1] == self._shape
        return tree_map_only(Tensor, gather, (args, kwargs)) if self._is_gathered else None

    def _spread(self, module: nn.Module, args: Any, output: Any) -> Any:
        def spread(tensor: Tensor) -> Tensor:
            if tensor.shape[:2] != (1, len(self._firsts)):
                return tensor
            return tensor.squeeze(0).index_select(0, self._copies.to(tensor.device)).unflatten(0, self._shape)

        return tree_map_only(Tensor, spread, output) if self._is_gathered else None
