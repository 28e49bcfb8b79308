"""Convolution and recurrence over a prefix tree, for the hybrid models that mix tokens in those ways too.

transformers has no registry for these, as it has for attention. Its layers call two plain functions and hand them the
pass's extra arguments. So each function gets a wrapper, which steps in only when it is handed our `paths`, and which
has the stock function do the arithmetic. If a release of transformers goes another way, the proof finds the leak.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from packlight.attention import Paths
from packlight.batch_helpers import to_device
from packlight.cpu_attention import Node, parents_of

_HYBRIDS = ("lfm2", "lfm2_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")
_CHUNK = 64
"""The recurrence works on this many tokens at a time, so shorter nodes all cost the same."""


def follow_paths() -> None:
    """Wraps the functions of the hybrids that are loaded. The wrappers stay, for any kind of checkpointing."""
    for family in _HYBRIDS:
        code = sys.modules.get(f"transformers.models.{family}.modeling_{family}")
        for name, on_tree in (("causal_conv1d_fn", _convolve), ("torch_chunk_gated_delta_rule", _delta_rule)):
            stock = getattr(code, name, None)
            if stock is not None and not hasattr(stock, "follows_paths"):
                setattr(code, name, _wrapped(stock, on_tree))


def _wrapped(stock: Any, on_tree: Callable[..., Any]) -> Callable[..., Any]:
    class Either:
        follows_paths = True

        def __new__(cls) -> Any:
            """transformers unpickles a model's own copy of the function by calling the type that it finds here."""
            return type(stock)()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if isinstance(kwargs.get("paths"), Paths):
                return on_tree(stock, kwargs.pop("paths"), *args, **kwargs)
            return stock(*args, **kwargs)

    return object.__new__(Either)


class _Gather(NamedTuple):
    """A rearrangement of a batch's slots, with repeats and with gaps that are filled with zeros."""

    slots: Tensor
    """The slot at each place. A gap has the number that follows the last slot."""
    places: Tensor
    """For each slot, the place at which its result is found."""

    def apply(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, 0) * (values.dim() - 1) + (0, 1)).index_select(0, self.slots)


def _gather(slots: list[NDArray[np.int64]], places: NDArray[np.int64], device: torch.device) -> _Gather:
    return _Gather(*(to_device(torch.from_numpy(array), device) for array in (np.concatenate(slots), places)))


@torch.compiler.disable
def _convolve(stock: Any, paths: Paths, hidden: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The causal convolution on [1, channels, slots]. Each run is preceded by the last tokens of its own path."""
    reach = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    if (key := ("convolution", reach, hidden.device)) not in paths.plans:
        slots, path, start = [], np.full(reach, hidden.shape[2]), 0
        for queries, keys in paths.lengths.T.tolist():
            path = np.r_[path[: reach + keys - queries], start : start + queries]
            slots.append(path[-reach - queries :])
            start += queries
        runs_so_far = np.repeat(np.arange(len(slots)) + 1, paths.lengths[0])
        paths.plans[key] = _gather(slots, np.arange(start) + reach * runs_so_far, hidden.device)
    gather = paths.plans[key]
    output = stock(gather.apply(hidden[0].T).T[None], weight, *args, **kwargs)
    return output[0].T.index_select(0, gather.places).T[None]


@torch.compiler.disable
def _delta_rule(
    stock: Any, paths: Paths, query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """The gated delta rule on [1, slots, heads, dim]. Each node starts from the state in which its parent ended.

    Nodes go through in padded batches. A token of zeros neither decays the state nor writes to it.
    """
    if (name := ("recurrence", query.device)) not in paths.plans:
        paths.plans[name] = _node_batches(paths.nodes, query.shape[1], query.device)
    node_batches, parents, gather = paths.plans[name]
    sizes = [len(node_batch) * _length(node_batch[0]) for node_batch in node_batches]
    pieces = (gather.apply(tensor[0]).split(sizes) for tensor in (query, key, value, g, beta))
    outputs: list[Tensor] = []
    states: dict[Node, Tensor] = {}
    for node_batch, *inputs in zip(node_batches, *pieces, strict=True):
        q, k, v, decay, strength = (tensor.unflatten(0, (len(node_batch), -1)) for tensor in inputs)
        start = torch.stack([states[parents[node]] for node in node_batch]) if node_batch[0].depth else None
        settings = kwargs | {"initial_state": start, "output_final_state": True}
        output, ends = stock(q, k, v, g=decay, beta=strength, **settings)
        outputs.append(output.flatten(0, 1))
        states.update(zip(node_batch, ends.unbind(), strict=True))
    return torch.cat(outputs).index_select(0, gather.places)[None], None


def _node_batches(
    nodes: list[Node], size: int, device: torch.device
) -> tuple[list[list[Node]], dict[Node, Node], _Gather]:
    """Batches of nodes, longest first, that have equally many ancestors and similar lengths. Parents come earlier."""
    levels: dict[int, list[Node]] = defaultdict(list)
    parents, ancestors = parents_of(nodes), dict[Node, int]()
    for node in nodes:
        ancestors[node] = ancestors[parents[node]] + 1 if node in parents else 0
        levels[ancestors[node]].append(node)

    node_batches: list[list[Node]] = []
    for level in levels.values():
        longest = 0
        for node in sorted(level, key=_length, reverse=True):
            if not longest or longest > max(_CHUNK, 2 * _length(node)):
                longest = _length(node)
                node_batches.append([])
            node_batches[-1].append(node)

    slots, places, place = [], np.empty(size, np.int64), 0
    for node_batch in node_batches:
        steps = np.arange(_length(node_batch[0]))
        for node in node_batch:
            slots.append(np.where(steps < _length(node), node.start + steps, size))
            places[node.start : node.stop] = place + steps[: _length(node)]
            place += len(steps)
    return node_batches, parents, _gather(slots, places, device)


def _length(node: Node) -> int:
    return node.stop - node.start
