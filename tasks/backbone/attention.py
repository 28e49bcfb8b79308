"""Attention over a prefix tree, registered with transformers so that stock models run it unpatched.

Each run of new tokens is a block of queries, and its path gathers the keys and values that it may see. The causal
mask is aligned bottom-right. Nothing is quadratic in the batch.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

TREE_ATTENTION = "packlight_tree"

# Keywords that models pass along to every attention function, and that do not change its result.
_INERT = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits", "is_causal"}
_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass
class Paths:
    """A batch's `paths`, and what the layers of one forward pass share."""

    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    lengths: Any
    """[2, runs], on the host: the number of queries and of keys in each run."""
    longest: int
    fused: bool
    callers: list[torch.nn.Module] = field(default_factory=list)
    """The attention layers that have been called so far."""
    windows: list[int | None] = field(default_factory=list)
    """The sliding window of each call so far."""
    masks: dict[Any, Tensor] = field(default_factory=dict)
    is_recomputing: bool = False
    """Whether the forward pass is over, so that a further call comes from gradient checkpointing."""
    stock_attention: str | None = None
    """The attention to which such a call has to switch the model back."""


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paths: Paths,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and gives [1, tokens, heads, dim], as transformers expects of an attention."""
    unknown = [
        name for name, given in others.items() if given is not None and given is not False and name not in _INERT
    ]
    if unknown or attention_mask is not None or others.get("is_causal") is False:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    paths.callers.append(module)
    paths.windows.append(sliding_window)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if len(paths.keys) > len(query):
        key, value = key.index_select(0, paths.keys), value.index_select(0, paths.keys)
    if paths.fused and not dropout:
        return _fused(query, key, value, paths, scaling, sliding_window)[None], None
    return _portable(query, key, value, paths, scaling, sliding_window, dropout)[None], None


def _fused(query: Tensor, key: Tensor, value: Tensor, paths: Paths, scale: float | None, window: int | None) -> Tensor:
    """Makes one call of CUDA's variable-length kernel for all runs. That kernel takes only half precision."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}
    if not options:
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    longest_query, longest_key = paths.lengths.max(1).tolist()
    reach = (window - 1 if window and window < longest_key else -1, 0)
    offsets = paths.query_offsets, paths.key_offsets
    output = varlen_attn(
        query, key, value, *offsets, longest_query, longest_key, scale=scale, window_size=reach, **options
    )
    assert isinstance(output, Tensor)
    return output


def _portable(
    query: Tensor, key: Tensor, value: Tensor, paths: Paths, scale: float | None, window: int | None, dropout: float
) -> Tensor:
    """Makes one SDPA call for each run, which works on any device and in any precision."""
    if query.is_cuda:  # On CUDA, grouped heads with a mask would select the kernel that keeps all scores in memory.
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    query_lengths, key_lengths = paths.lengths.tolist()
    grouped = key.shape[1] != query.shape[1]
    outputs = []
    for run in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in run)
        mask = _mask(paths, q.shape[2], k.shape[2], window, q.dtype)
        output = F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _ungrouped(heads: Tensor, query: Tensor) -> Tensor:
    """Repeats the heads of keys or values until there is one for each head of the query."""
    return heads[:, :, None].expand(-1, -1, query.shape[1] // heads.shape[1], -1).flatten(1, 2)


def _mask(paths: Paths, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor | None:
    """The mask of one run, or None where plain causal attention is right.

    It is additive, because each layer would convert a boolean mask and keep its own copy for the backward pass.
    """
    reach = min(window or keys, keys)
    if queries == keys == reach:
        return None
    if (queries, keys, reach) not in paths.masks:
        hidden = torch.full((queries, keys), -torch.inf, dtype=dtype, device=paths.keys.device)
        paths.masks[queries, keys, reach] = hidden.triu(keys - queries + 1) + hidden.tril(keys - queries - reach)
    return paths.masks[queries, keys, reach]


AttentionInterface.register(TREE_ATTENTION, tree_attention)
