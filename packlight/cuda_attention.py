"""Attention over a prefix tree on CUDA, which does not copy a widely shared prefix's keys for each of its sequences.

Some nodes of the tree are cut off. In one causal call of the variable-length kernel, every token sees its path back to
the nearest cut. In one more call for each level of cuts, all tokens under a cut see the keys that lead up to it. The
results are merged by their log-sum-exp, as in `cpu_attention.py`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packlight.batch_helpers import to_device
from packlight.cpu_attention import Node, first_order_only, parents_of

KEYS_PER_SLOT = 2
"""Prefixes are cut off, those that save the most first, until the kernel gets at most so many keys for each slot."""
Spans = list[tuple[int, int]]


class KernelCall(NamedTuple):
    """One call of the variable-length kernel. Contiguous queries or keys are a slice, so that nothing is copied."""

    queries: slice | Tensor
    keys: slice | Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int
    is_causal: bool

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.query_offsets, self.key_offsets, self.longest_query, self.longest_key, 0.0, self.is_causal


def plan(nodes: list[Node], device: torch.device) -> list[KernelCall]:
    """Returns the kernel calls: a causal one with every slot as a query, and then one for each level of cuts.

    The list is empty if the calls would copy more than gathering does, as for turns that each branch off the last.
    """
    parents = parents_of(nodes)
    copies = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):  # Children come first.
        copies[node] = copies[node] or 1
        if node in parents:
            copies[parents[node]] += copies[node]
    ranked = sorted(nodes, key=lambda node: -(node.stop - node.start) * (copies[node] - 1))
    ranked = [node for node in ranked if copies[node] > 1]

    def fits(count: int) -> bool:
        calls = _runs(nodes, parents, set(ranked[:count]))
        return sum(_size(keys) for runs in calls for _, keys in runs) <= KEYS_PER_SLOT * nodes[-1].end

    cuts = set(ranked[: bisect_left(range(len(ranked)), True, key=fits)])
    calls = _runs(nodes, parents, cuts)
    if _copied(calls) >= _copied(_runs(nodes, parents, ())):
        return []
    return [_call(runs, not level, device) for level, runs in enumerate(calls)]


def _runs(nodes: list[Node], parents: dict[Node, Node], cuts: Collection[Node]) -> list[list[tuple[Spans, Spans]]]:
    """For each call, the slots of each run's queries and keys."""
    calls: dict[int, list[tuple[Spans, Spans]]] = defaultdict(list)
    since_cut: dict[Node, Spans] = {}
    levels: dict[Node, int] = {}
    for node in nodes:
        parent, spans = parents.get(node), [(node.start, node.stop)]
        is_joined = parent is not None and parent not in cuts
        since_cut[node] = since_cut[parent] + spans if parent and is_joined else spans
        levels[node] = (levels[parent] if parent else 0) + (node in cuts)
        goes_on = parent and is_joined and parent.stop == node.start
        calls[0].append((calls[0].pop()[0] + spans if goes_on else spans, since_cut[node]))
        if node in cuts:
            calls[levels[node]].append(([(node.stop, node.end)], since_cut[node]))
    return [calls[level] for level in sorted(calls)]


def _copied(calls: list[list[tuple[Spans, Spans]]]) -> int:
    """Counts the slots that these calls copy. A key comes with its value, and a query with its output."""
    return sum(_size(queries) + _size(keys) for runs in calls for queries, keys in runs)


def _size(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def _call(runs: list[tuple[Spans, Spans]], is_causal: bool, device: torch.device) -> KernelCall:
    def slots(side: int) -> slice | Tensor:
        found = np.concatenate([np.arange(*span) for run in runs for span in run[side]])
        is_together = (np.diff(found) == 1).all()
        return slice(int(found[0]), int(found[-1]) + 1) if is_together else to_device(torch.from_numpy(found), device)

    lengths = np.array([(0, 0), *(tuple(map(_size, run)) for run in runs)]).T
    offsets = (to_device(torch.from_numpy(sizes.cumsum(dtype=np.int32)), device) for sizes in lengths)
    return KernelCall(slots(0), slots(1), next(offsets), next(offsets), *lengths.max(1).tolist(), is_causal)  # type: ignore[call-arg]


class InPlaceAttention(torch.autograd.Function):
    """Tree attention on CUDA, on [slots, heads, dim] in half precision, accumulated in float32.

    All calls are in one autograd function, because the kernel ignores the gradient of its log-sum-exp. Each backward
    call gets the merged output and log-sum-exp, from which it finds the right weights.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[KernelCall], scale: Any) -> Tensor:
        ctx.calls, ctx.scale, ctx.states = calls, scale, []
        for call in calls:
            heads = _at(query, call.queries), _at(key, call.keys), _at(value, call.keys)
            part, logsumexp, *state, _ = torch.ops.aten._flash_attention_forward(
                *heads, *call.arguments, False, scale=scale
            )
            ctx.states.append(state)
            if call.is_causal:
                output, total = part.float(), logsumexp.T.contiguous()
                continue
            so_far = _at(total, call.queries)
            share = (logsumexp.T - so_far).sigmoid_()[..., None]
            _put(output, call.queries, _at(output, call.queries).lerp(part.float(), share))
            _put(total, call.queries, torch.logaddexp(so_far, logsumexp.T))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, total)
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        gradient = gradient.contiguous()
        sums = [heads.new_zeros(heads.shape, dtype=torch.float32) for heads in (query, key, value)]
        for call, state in zip(ctx.calls, ctx.states, strict=True):
            at_queries, at_keys = partial(_at, slots=call.queries), partial(_at, slots=call.keys)
            inputs = (
                at_queries(gradient),
                at_queries(query),
                at_keys(key),
                at_keys(value),
                at_queries(output),
                at_queries(total).T.contiguous(),
            )
            parts = torch.ops.aten._flash_attention_backward(*inputs, *call.arguments, *state, scale=ctx.scale)
            for whole, slots, part in zip(sums, (call.queries, call.keys, call.keys), parts, strict=True):
                whole[slots].add_(part) if isinstance(slots, slice) else whole.index_add_(0, slots, part.float())
        return *(whole.to(query.dtype) for whole in sums), None, None


def _at(values: Tensor, slots: slice | Tensor) -> Tensor:
    return values[slots] if isinstance(slots, slice) else values.index_select(0, slots)


def _put(values: Tensor, slots: slice | Tensor, new: Tensor) -> None:
    values[slots].copy_(new) if isinstance(slots, slice) else values.index_copy_(0, slots, new)
