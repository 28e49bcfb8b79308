"""Switches a model to tree attention for exactly as long as it needs it, so that it is stock at all other times.

transformers picks the attention function by a name in the model's config, which has no public setter for one call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tasks.backbone.attention import TREE_ATTENTION, Paths


@contextmanager
def using_tree_attention(config: Any) -> Iterator[None]:
    configs = [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]
    before = [own._attn_implementation for own in configs]
    config._attn_implementation = TREE_ATTENTION
    try:
        yield
    finally:
        for own, name in zip(configs, before, strict=True):
            own._attn_implementation = name


def follow_recomputation(paths: Paths) -> None:
    """Call this after a forward pass. It covers kinds of gradient checkpointing that `passes.changed` cannot reach."""
    for module, _, _ in paths.calls:
        if _switch_on not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_switch_on, with_kwargs=True)
            module.register_forward_hook(_switch_back, with_kwargs=True, always_call=True)
    paths.is_recomputing = True


# These two hooks stay on the attention layers. They do nothing unless a layer is being run again with our `paths`.


def _switch_on(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if _is_recomputed(kwargs):
        config: Any = module.config
        kwargs["paths"].stock_attention, config._attn_implementation = config._attn_implementation, TREE_ATTENTION


def _switch_back(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if _is_recomputed(kwargs):
        config: Any = module.config
        config._attn_implementation = kwargs["paths"].stock_attention


def _is_recomputed(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("paths"), Paths) and kwargs["paths"].is_recomputing
