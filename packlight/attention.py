"""Attention over a prefix tree, registered with transformers so that stock models run it unpatched.

A CPU goes through the tree node by node (`cpu_attention.py`), and CUDA's kernel reads widely shared keys in place
(`cuda_attention.py`). Otherwise, and with a sliding window or dropout, each run of new tokens is a block of queries,
and its path gathers the keys and values that it may see. The causal mask is then aligned bottom-right. In every form,
memory is linear in the batch's token slots, however long its sequences are and however many of them share a prefix.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

import packlight
from packlight.cpu_attention import Node, NodeAttention, nodes_of
from packlight.cuda_attention import KEYS_PER_SLOT, InPlaceAttention, KernelCall, plan
from packlight.forward_patches import without_cudnn
from packlight.layouts import round_up
from packlight.model_lock import held_lock

TREE_ATTENTION = "packlight_tree"

# Keywords that models pass along to every attention function, and that do not change its result.
_IGNORED_KEYWORDS = {"position_ids", "cache_position", "use_cache", "is_causal", "return_dict"}
_IGNORED_KEYWORDS |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_MOST_GATHERED = 4
"""A layer holds at most this many gathered keys for each token slot."""
_QUERY_BLOCK = {"cpu": 256, "cuda": 1024}
"""The most queries in one call that needs a mask."""
_SHORT_PREFIX = 0.125
"""A run needs no mask if its prefix is given empty queries. That is faster while they add at most this share."""
_MASK_ALIGNMENT = {"cpu": 1, "cuda": 16}
"""CUDA's kernel reads a mask in place only if its rows start at multiples of this many elements."""


class Runs(NamedTuple):
    """Consecutive runs of a batch, with offsets that count from the first of them."""

    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    lengths: Any
    """[2, runs], on the host: the number of queries and of keys in each run."""
    longest: list[int]
    """The most queries, and the most keys, in any run."""


class Call(NamedTuple):
    """A record of one attention layer's call: its module, its sliding window and the shape of its heads."""

    module: torch.nn.Module
    window: int | None
    shape: tuple[int, int, int]
    """The number of query heads, the number of key heads, and the size of a head."""


class Block(NamedTuple):
    """The tokens of an image that all see each other."""

    start: int
    size: int
    keys: Tensor
    """The slots that the image's tokens attend to: their path, up to the image's last token."""


class Paths:
    """A batch's `paths`, and what the layers of one forward pass share.

    `Paths` is not a dataclass, because FSDP's mixed precision would give each layer a copy of one.
    """

    def __init__(
        self,
        keys: Tensor,
        query_offsets: Tensor,
        key_offsets: Tensor,
        lengths: Any,
        longest: int,
        fused: bool,
        in_place: bool = False,
    ) -> None:
        self.keys, self.query_offsets, self.key_offsets = keys, query_offsets, key_offsets
        self.lengths, self.longest, self.fused, self.in_place = lengths, longest, fused, in_place
        self.calls: list[Call] = []
        self.blocks: list[Block] = []
        self.strips: dict[Any, Tensor] = {}
        self.plans: dict[Any, Any] = {}
        """How attention, and a hybrid model's other layers, go through the tree on each device."""
        self.is_recomputing = False
        """Whether the forward pass is over, so that a further call comes from gradient checkpointing."""
        self.stock_attention: str | None = None
        """The attention implementation that is restored after gradient checkpointing has recomputed a layer."""
        self.lock = held_lock()

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_of(*self.lengths.tolist())

    def planned(self, make: Callable[["Paths", torch.device], Any], device: torch.device) -> Any:
        """Returns `make(self, device)`, which is computed once for all the layers on a device."""
        if (make, device) not in self.plans:
            self.plans[make, device] = make(self, device)
        return self.plans[make, device]

    def kernel_calls(self, device: torch.device) -> list[KernelCall]:
        return plan(self.nodes, device)

    def groups(self, device: torch.device) -> list[Runs]:
        """The runs, in groups whose keys are few enough to be gathered at one time. Most batches are one group."""
        query_lengths, key_lengths = self.lengths
        groups, ends, bounds = [], np.r_[0, key_lengths.cumsum()], [0]
        while bounds[-1] < len(key_lengths):  # No run has more keys than the batch has slots.
            bounds.append(int(ends.searchsorted(ends[bounds[-1]] + _MOST_GATHERED * query_lengths.sum(), "right")) - 1)
        for first, end in pairwise(bounds):
            keys = self.keys[int(key_lengths[:first].sum()) : int(key_lengths[:end].sum())]
            offsets = (bounds[first : end + 1] - bounds[first] for bounds in (self.query_offsets, self.key_offsets))
            keys, query_offsets, key_offsets = (tensor.to(device) for tensor in (keys, *offsets))
            lengths = self.lengths[:, first:end]
            groups.append(Runs(keys, query_offsets, key_offsets, lengths, lengths.max(1).tolist()))
        return groups


@torch.compiler.disable  # Its calls depend on the batch, so compiling it would mean compiling for every batch.
def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paths: Paths | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and gives [1, tokens, heads, dim], as transformers expects of an attention."""
    if paths is None:
        raise NotImplementedError("its layers do not pass extra arguments on to their attention")
    unknown = [
        name
        for name, given in others.items()
        if given is not None and given is not False and name not in _IGNORED_KEYWORDS
    ]
    if unknown or attention_mask is not None or others.get("is_causal") is False:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    paths.calls.append(Call(module, sliding_window, (query.shape[1], key.shape[1], query.shape[3])))
    output = _causal(query, key, value, paths, dropout, scaling, sliding_window)
    if not paths.blocks:
        return output, None
    pieces, done = [], 0
    for block in paths.blocks:
        again = _bidirectional(query, key, value, block, dropout, scaling, sliding_window)
        pieces += [output[:, done : block.start], again.to(output.dtype)]
        done = block.start + block.size
    return torch.cat([*pieces, output[:, done:]], 1), None


def _bidirectional(
    query: Tensor, key: Tensor, value: Tensor, block: Block, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    """Returns the output of an image's tokens, which all see each other. A window limits only how far back they see."""
    keys, mask = block.keys.to(key.device), None
    if window and window < len(keys):
        mask = keys.new_ones(block.size, len(keys), dtype=torch.bool).triu(len(keys) - block.size - window + 1)
    heads = query.narrow(2, block.start, block.size), key.index_select(2, keys), value.index_select(2, keys)
    with without_cudnn():
        return F.scaled_dot_product_attention(*heads, mask, dropout, scale=scale, enable_gqa=True).transpose(1, 2)


def _causal(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    paths: Paths,
    dropout: float,
    scaling: float | None,
    sliding_window: int | None,
) -> Tensor:
    """Computes causal attention along each token's path, with the implementation that suits the device."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    is_plain = not dropout and (sliding_window or paths.longest) >= paths.longest and key.shape == value.shape
    if device == "cpu" and is_plain and not paths.fused:
        heads = (
            tensor.to(dtype) if tensor.stride(3) == 1 else tensor.to(dtype).contiguous()
            for tensor in (query, key, value)
        )
        return NodeAttention.apply(*heads, paths.nodes, scaling).transpose(1, 2)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))

    is_wide = paths.in_place and is_plain and paths.keys.shape[0] > KEYS_PER_SLOT * key.shape[0]
    if is_wide and (calls := paths.planned(Paths.kernel_calls, query.device)):
        if not _VARLEN_GROUPS_HEADS:
            key, value = _repeat_kv(key, query), _repeat_kv(value, query)
        return InPlaceAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype), calls, scaling)[None]

    def attend(runs: Runs, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        is_shared = paths.keys.shape[0] > key.shape[0]
        if paths.fused and not dropout:
            if is_shared:
                key, value = key.index_select(0, runs.keys), value.index_select(0, runs.keys)
            return _fused(query.to(dtype), key.to(dtype), value.to(dtype), runs, scaling, sliding_window)
        query_lengths, key_lengths = runs.lengths.tolist()
        keys, values = (
            _GatherEach.apply(heads, *runs.keys.split(key_lengths)) if is_shared else heads.split(key_lengths)
            for heads in (key, value)
        )
        outputs: list[Tensor] = []
        with without_cudnn():
            for q, k, v in zip(query.split(query_lengths), keys, values, strict=True):
                outputs += _sdpa_blocks(q.to(dtype), k.to(dtype), v.to(dtype), paths, scaling, sliding_window, dropout)
        return torch.cat(outputs)

    if len(groups := paths.planned(Paths.groups, query.device)) == 1:
        return attend(groups[0], query, key, value)[None]
    # So many sequences share a prefix that its copies are not kept. The backward pass gathers them again.
    queries = query.split([int(runs.lengths[0].sum()) for runs in groups])
    outputs = [
        checkpoint(attend, runs, block, key, value, use_reentrant=False, preserve_rng_state=bool(dropout))
        for runs, block in zip(groups, queries, strict=True)
    ]
    return torch.cat(outputs)[None]


def _fused(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None, window: int | None) -> Tensor:
    """Makes one call of CUDA's variable-length kernel for all runs. That kernel takes only half precision."""
    options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}
    if not options:
        key, value = _repeat_kv(key, query), _repeat_kv(value, query)
    longest_query, longest_key = runs.longest
    reach = (window - 1 if window and window < longest_key else -1, 0)
    offsets = runs.query_offsets, runs.key_offsets
    output = varlen_attn(
        query, key, value, *offsets, longest_query, longest_key, scale=scale, window_size=reach, **options
    )
    assert isinstance(output, Tensor)
    return output


class _GatherEach(torch.autograd.Function):
    """Gives `heads[index]` for each of several indices, and adds up all their gradients in one tensor.

    With stock operations, the backward pass would copy all gradients once more, or make one of full size for each.
    """

    @staticmethod
    def forward(ctx: Any, heads: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
        ctx.shape, ctx.indices = heads.shape, indices
        return tuple(heads.index_select(0, index) for index in indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        total = gradients[0].new_zeros(ctx.shape)
        for index, gradient in zip(ctx.indices, gradients, strict=True):
            total.index_add_(0, index, gradient)
        return total, *[None] * len(gradients)


def _sdpa_blocks(
    query: Tensor, key: Tensor, value: Tensor, paths: Paths, scale: float | None, window: int | None, dropout: float
) -> Iterator[Tensor]:
    """Gives one run's output in blocks, with one SDPA call for each. That works on any device and in any precision."""
    if query.is_cuda:  # On CUDA, grouped heads with a mask would select the kernel that keeps all scores in memory.
        key, value = _repeat_kv(key, query), _repeat_kv(value, query)
    grouped = key.shape[1] != query.shape[1]

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (heads.transpose(0, 1)[None] for heads in (query, key, value))
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped
        )
        return output.squeeze(0).transpose(0, 1)

    prefix = len(key) - len(query)
    if prefix > _SHORT_PREFIX * len(query) or len(key) > (window or len(key)):
        yield from (attend(*block) for block in _blocks(query, key, value, paths, window))
    elif prefix:
        yield attend(F.pad(query, (0, 0, 0, 0, prefix, 0)), key, value, None)[prefix:]
    else:
        yield attend(query, key, value, None)


def _repeat_kv(heads: Tensor, query: Tensor) -> Tensor:
    """Repeats the heads of keys or values until there is one for each head of the query."""
    return heads[:, :, None].expand(-1, -1, query.shape[1] // heads.shape[1], -1).flatten(1, 2)


def _blocks(query: Tensor, key: Tensor, value: Tensor, paths: Paths, window: int | None) -> Iterator[tuple[Any, ...]]:
    """Cuts a run into blocks of queries, each with the keys and values that it can see, and its mask."""
    size = _QUERY_BLOCK.get(query.device.type, _QUERY_BLOCK["cpu"])
    end = len(key) - len(query)
    for block in query.split(size) if len(query) > size else [query]:
        start, end = max(0, end - window + 1) if window else 0, end + len(block)
        seen = (key, value) if end - start == len(key) else (key[start:end], value[start:end])
        yield block, *seen, _mask(paths, block, end - start, window, size)


def _mask(paths: Paths, block: Tensor, keys: int, window: int | None, size: int) -> Tensor:
    """The mask of a block whose queries are the last of its keys, [queries, keys].

    It depends only on how far a key lies behind a query, so all blocks' masks are views of one strip. It is additive,
    because each layer would convert a boolean mask and keep its own copy for the backward pass.
    """
    alignment, earlier = _MASK_ALIGNMENT.get(block.device.type, 1), keys - len(block)
    longest_query, longest_key = paths.lengths.max(1).tolist()
    diagonal = round_up(longest_key, alignment) + earlier % alignment
    name = (diagonal, window, block.dtype, block.device)
    if name not in paths.strips:
        height = min(size, longest_query)
        strip = block.new_full((height, round_up(diagonal + height, alignment)), -torch.inf).triu_(diagonal + 1)
        if window:
            strip += torch.full_like(strip, -torch.inf).tril_(diagonal - window)
        paths.strips[name] = strip
    return paths.strips[name][: len(block), diagonal - earlier : diagonal + len(block)]


AttentionInterface.register(TREE_ATTENTION, tree_attention)


@contextmanager
def using_tree_attention(config: Any) -> Iterator[None]:
    """transformers picks the attention function by a name in the config, which has no public setter for one call."""
    configs = [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]
    before = [part._attn_implementation for part in configs]
    config._attn_implementation = TREE_ATTENTION
    try:
        yield
    finally:
        for part, name in zip(configs, before, strict=True):
            part._attn_implementation = name


def follow_recomputation(paths: Paths) -> None:
    """Keeps tree attention under checkpointing that `forward_patches.changed` misses. Call it after a forward pass."""
    for module, _, _ in paths.calls:
        if SWITCH_ON not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(SWITCH_ON, with_kwargs=True)
            module.register_forward_hook(SWITCH_BACK, with_kwargs=True, always_call=True)
    paths.is_recomputing = True


@dataclass(frozen=True)
class RecomputationHook:
    """A permanent hook that turns tree attention on or off when an attention layer is recomputed with our `paths`."""

    name: str

    def __call__(self, module: Any, args: Any, kwargs: dict[str, Any], *output: Any) -> None:
        if not _is_recomputed(kwargs):
            return
        paths, config = kwargs["paths"], module.config
        if self == SWITCH_ON:
            if paths.lock:
                paths.lock.acquire()
            paths.stock_attention, config._attn_implementation = config._attn_implementation, TREE_ATTENTION
        else:
            config._attn_implementation = paths.stock_attention
            if paths.lock:
                paths.lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return packlight.from_pickle, (self.name,)


SWITCH_ON, SWITCH_BACK = RecomputationHook("switch on"), RecomputationHook("switch back")


def _is_recomputed(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("paths"), Paths) and kwargs["paths"].is_recomputing
