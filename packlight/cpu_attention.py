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
    start: int
    stop: int
    """The node's own slots are [start, stop)."""
    end: int
    """Its descendants' slots are [stop, end)."""
    depth: int
    """The number of tokens before it in its sequences."""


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
    """A node that begins a sequence has none."""
    parents: dict[Node, Node] = {}
    line: list[Node] = []
    for node in nodes:
        while line and line[-1].end <= node.start:
            line.pop()
        if line:
            parents[node] = line[-1]
        line.append(node)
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
    """Takes and gives [1, heads, slots, dim]. Keys and values may have fewer heads than queries.

    The kernel ignores the gradient of its log-sum-exp, so autograd cannot differentiate the merge. Instead, the
    backward pass gives each node's call the merged output and log-sum-exp, from which it finds the right weights.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, nodes: list[Node], scale: float | None) -> Tensor:
        output = _sums_like(query)
        total = _sums_like(query[..., :1])[..., 0]
        for start, stop, end, depth in nodes:
            seeing, seen = (..., slice(start, end), slice(None)), (..., slice(start, stop), slice(None))
            part, logsumexp = _FORWARD(query[seeing], key[seen], value[seen], is_causal=True, scale=scale)
            so_far = total[..., start:end]
            if depth:
                output[seeing].lerp_(part.to(output.dtype), (logsumexp - so_far).sigmoid_()[..., None])
                logsumexp = torch.logaddexp(so_far, logsumexp)
            else:
                output[seeing] = part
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
        of_query, of_key, of_value = map(_sums_like, (query, key, value))
        for start, stop, end, depth in ctx.nodes:
            seeing, seen = (..., slice(start, end), slice(None)), (..., slice(start, stop), slice(None))
            inputs = gradient[seeing], query[seeing], key[seen], value[seen], output[seeing], total[..., start:end]
            part, of_key[seen], of_value[seen] = _BACKWARD(*inputs, 0.0, True, scale=ctx.scale)
            if depth:
                of_query[seeing].add_(part)
            else:
                of_query[seeing] = part
        return of_query.to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype), None, None


def _sums_like(heads: Tensor) -> Tensor:
    """Room for sums in at least float32. Each slot's heads lie together, as in the kernel's results."""
    dtype = torch.promote_types(heads.dtype, torch.float32)
    return heads.new_empty(heads.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
