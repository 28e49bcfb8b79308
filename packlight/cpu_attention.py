"""Attention over a prefix tree on a CPU, with no mask and no copy of any key.

A node is a stretch of slots that the same sequences pass through. Slots are in depth-first order, so a node is
followed by all that descend from it. One causal call therefore gives a node's keys to every query that sees them. A
query gets one result for each node on its path, and those are merged by their log-sum-exp.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packlight.errors import PacklightError

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Node(NamedTuple):
    """A node of the prefix tree: a stretch of slots that the same sequences pass through."""

    start: int
    stop: int
    """The node's own slots are [start, stop)."""
    end: int
    """The slots of the node's descendants are [stop, end)."""
    depth: int
    """The number of tokens before the node in its sequences."""


def nodes_of(query_lengths: list[int], key_lengths: list[int]) -> list[Node]:
    """The nodes of a batch's runs, parents first. Each run branches off the path of the run before it."""
    nodes: list[Node] = []
    path: list[Node] = []
    slot = 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        depth = keys - queries
        while path and path[-1].depth >= depth:
            nodes.append(path.pop()._replace(end=slot))
        if path and (fork := path[-1].start + depth - path[-1].depth) < path[-1].stop:
            nodes.append(Node(fork, path[-1].stop, slot, depth))
            path[-1] = path[-1]._replace(stop=fork)
        path.append(Node(slot, slot + queries, 0, depth))
        slot += queries
    return sorted([*nodes, *(node._replace(end=slot) for node in path)])


def parents_of(nodes: list[Node]) -> dict[Node, Node]:
    """Maps each node to its parent. A node that begins a sequence is left out."""
    parents: dict[Node, Node] = {}
    ancestors: list[Node] = []
    for node in nodes:
        while ancestors and ancestors[-1].end <= node.start:
            ancestors.pop()
        if ancestors:
            parents[node] = ancestors[-1]
        ancestors.append(node)
    return parents


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph=True`. torch's `once_differentiable` would let `autograd.grad` silently drop a term."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise PacklightError(
                "A gradient of a gradient, as create_graph=True asks for, cannot be taken through a shared pass. "
                "Compute that loss with the stock model."
            )
        return backward(*args)

    return checked


class NodeAttention(torch.autograd.Function):
    """Tree attention on a CPU, on [1, heads, slots, dim]. Keys and values may have fewer heads than queries.

    The kernel ignores the gradient of its log-sum-exp, so autograd cannot differentiate the merge. Instead, the
    backward pass gives each node's call the merged output and log-sum-exp, from which it finds the right weights.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, nodes: list[Node], scale: float | None) -> Tensor:
        output = _accumulator_like(query)
        total = _accumulator_like(query[..., :1])[..., 0]
        for start, stop, end, depth in nodes:
            queries, keys = (..., slice(start, end), slice(None)), (..., slice(start, stop), slice(None))
            part, logsumexp = _FORWARD(query[queries], key[keys], value[keys], is_causal=True, scale=scale)
            so_far = total[..., start:end]
            if depth:
                output[queries].lerp_(part.to(output.dtype), (logsumexp - so_far).sigmoid_()[..., None])
                logsumexp = torch.logaddexp(so_far, logsumexp)
            else:
                output[queries] = part
            so_far.copy_(logsumexp)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, total)
        ctx.nodes, ctx.scale = nodes, scale
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
        grad_query, grad_key, grad_value = map(_accumulator_like, (query, key, value))
        for start, stop, end, depth in ctx.nodes:
            queries, keys = (..., slice(start, end), slice(None)), (..., slice(start, stop), slice(None))
            inputs = gradient[queries], query[queries], key[keys], value[keys], output[queries], total[..., start:end]
            part, grad_key[keys], grad_value[keys] = _BACKWARD(*inputs, 0.0, True, scale=ctx.scale)
            if depth:
                grad_query[queries].add_(part)
            else:
                grad_query[queries] = part
        return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype), None, None


def _accumulator_like(heads: Tensor) -> Tensor:
    """Returns an empty accumulator in at least float32. Each slot's heads lie together, as in the kernel's results."""
    dtype = torch.promote_types(heads.dtype, torch.float32)
    return heads.new_empty(heads.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
