"""Makes the backward pass compute some layers again, so that a pass which cannot be cut keeps fewer activations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from tasks.backbone.passes import OUR_CHECKPOINT, changeable, checkpoint_function, replaced
from tasks.backbone.stock import Stock

_INPUT_SHARE = 1 / 16
"""A layer that is computed again still keeps its input, which is about this share of its activations."""


@contextmanager
def keeping_share(stock: Stock, share: float) -> Iterator[None]:
    """Passes in this block keep about this share of their activations, or as few as they can.

    The last layers keep theirs, because the backward pass has freed those by the time it computes another layer again.
    """
    with ExitStack() as stack:
        if share < 1 and torch.is_grad_enabled():
            layers = _layers(stock)
            kept = int(len(layers) * max(0, share - _INPUT_SHARE) / (1 - _INPUT_SHARE))
            for layer in layers[: len(layers) - kept]:
                stack.enter_context(replaced(layer, OUR_CHECKPOINT, partial(checkpoint, use_reentrant=False)))
                stack.enter_context(replaced(layer, "forward", partial(_checkpointed, layer, layer.forward)))
        yield


def _layers(stock: Stock) -> list[nn.Module]:
    """The text model's layers that gradient checkpointing does not cover. A layer is an item of a ModuleList."""
    body = stock.base.base_model if stock.config is stock.base.config else stock.base.get_decoder()
    listed = {layer for module in body.modules() if isinstance(module, nn.ModuleList) for layer in module}
    return [layer for layer in changeable(body, listed.__contains__) if not checkpoint_function(layer)]


def _checkpointed(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)  # Prefix tuning gives layers a cache, which a second run would fill twice.
    return vars(layer)[OUR_CHECKPOINT](partial(forward, **kwargs), *args)
